import pytest

from helpers import WARD_TOML
from offbeat import Settings, UsageError
from offbeat.base.durations import HOUR, format_duration, parse_duration


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "offbeat.toml").write_bytes(text.encode())
        return Settings.load(tmp_path / "offbeat.toml")

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "forecast is required, with lookback and horizons"),
        ('[forecast]\nlookbak = "1h"\nhorizons = ["1h"]', "^unknown setting forecast.lookbak; .* is forecast.lookback"),
        ('lookback = "1h"\n' + WARD_TOML, "unknown setting lookback; .* is forecast.lookback"),
        (WARD_TOML + "[kafak]", "unknown setting kafak; .* is kafka$"),
        (WARD_TOML + '[kafka]\nboostrap = "x"', "is kafka.bootstrap"),
        (WARD_TOML + "[variables.HR]\nrnge = [1, 2]", "is variables.HR.range"),
        ('[forecast]\nlookback = 24\nhorizons = ["1h"]', "forecast.lookback: expected a duration with a unit"),
        ('[forecast]\nlookback = "0s"\nhorizons = ["1h"]', "forecast.lookback: .* greater than 0"),
        ('[forecast]\nlookback = "1h"\nhorizons = "1h"', "forecast.horizons: expected a list"),
        ('[forecast]\nlookback = "1h"\nhorizons = []', "forecast.horizons: give from 1"),
        (WARD_TOML + 'forget_after = "1h"', "at least the lookback"),
        (WARD_TOML + '[input]\ntimezone = "Mars/Olympus"', "input.timezone"),
        (WARD_TOML + '[input]\ntimezone = "localtime"', "input.timezone"),
        (WARD_TOML + '[input]\ntime_format = "%d/%m %H:%M"', "input.time_format"),
        (WARD_TOML + '[sources.a]\nmqtt = "a/#"', r"needs an \[mqtt\] table"),
        (WARD_TOML + '[mqtt]\ninput = "a/#/b"', "mqtt.input"),
        (WARD_TOML + "[sources.a]\nfromat = 1", "is sources.a.format"),
        (WARD_TOML + "[variables.HR]\nrange = [2, 1]", "variables.HR: range"),
        (WARD_TOML + '[variables.dir]\nkind = "angle"\nrange = [0, inf]', "variables.dir: .*full circle"),
        (WARD_TOML + '[kafka]\noutput = "readings"', "two jobs"),
        (WARD_TOML + '[kafka]\nbootstrap = "kafka://x:9092"', "host:port"),
        ("[forecast", "not valid TOML"),
    ],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_the_environment_overrides_single_keys(load, monkeypatch):
    monkeypatch.setenv("OFFBEAT_KAFKA__BOOTSTRAP", "broker:1")
    monkeypatch.setenv("OFFBEAT_FORECAST__HORIZONS", '["2h", "30m"]')
    monkeypatch.setenv("OFFBEAT_VARIABLES__HR__RANGE", "[0, 300]")
    monkeypatch.setenv("OFFBEAT_HTTP__TOKEN", "12345")
    monkeypatch.setenv("OFFBEAT_DATA", "not a setting")
    settings = load(
        "\ufeff" + WARD_TOML.replace("\n", "\r\n") + '[kafka]\ninput = "in"\n[variables.HR]\nmissing = [-1]'
    )
    assert (settings.kafka.bootstrap, settings.kafka.input) == ("broker:1", "in")
    assert (settings.forecast.lookback, settings.forecast.horizons) == (24 * HOUR, (HOUR // 2, 2 * HOUR))
    assert (settings.variables["HR"].range, settings.variables["HR"].missing) == ((0, 300), (-1,))
    assert settings.http.token.get_secret_value() == "12345"
    assert "12345" not in repr(settings)


def test_a_misspelt_environment_key_is_named(load, monkeypatch):
    monkeypatch.setenv("OFFBEAT_KAFKA__BOOSTRAP", "x")
    with pytest.raises(UsageError, match=r"nearest valid one is kafka\.bootstrap"):
        load(WARD_TOML)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("1h30m", "90m"),
        ("1.5 h", "90m"),
        ("2d", "48h"),
        ("250ms", "250ms"),
        ("90 min", "90m"),
        ("1 Hour 30 mins", "90m"),
    ],
)
def test_durations(text, shown):
    assert format_duration(parse_duration(text)) == shown
