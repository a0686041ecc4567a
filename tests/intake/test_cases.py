"""Small files in the shapes that real monitors, loggers and gateways write. Their values are invented."""

import subprocess
import sys
import tomllib
from pathlib import Path

import polars as pl
import pytest

from offbeat import Pipeline, Settings, UsageError
from offbeat.cli.onboarding.proposal import propose
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.reading import read_readings
from offbeat_connectors.readings import SET

CASES = Path(__file__).parents[1] / "cases"
NAMES = sorted(path.stem for path in CASES.glob("*.toml"))
REJECTED = {"vscapture_short_rows": {"short_row": 1}}
TENTHS = {
    name: {"unit": unit, "sent_in": {name: f"0.1 {unit}"}, "missing": [code]}
    for name, unit, code in (("TMP", "°C", 9999), ("DEW", "°C", 9999), ("SLP", "hPa", 99999))
}


def input_of(name):
    (path,) = (path for path in CASES.glob(f"{name}.*") if not path.name.endswith((".toml", ".expected.csv")))
    return path


def settings_of(name):
    return tomllib.loads((CASES / f"{name}.toml").read_text("utf-8"))


def assert_read_as_expected(name, tables, rejected=None):
    pipeline = Pipeline(Settings.from_dict(tables).without_learning())
    rows = pipeline.check(pl.concat(read_readings(input_of(name), pipeline.settings.dialect()))).readings
    standing = rows.unique(["entity", "time", "variable"], keep="last").filter(action=SET)
    found = {row[:3]: row[3] for row in standing.select("entity", "time", "variable", "value").rows()}
    expected = pl.read_csv(CASES / f"{name}.expected.csv", infer_schema=False)
    expected = expected.with_columns(pl.col("time").str.to_datetime("%+", time_zone="UTC"), pl.col("value").cast(float))
    assert found == pytest.approx({row[:3]: row[3] for row in expected.rows()})
    pipeline.apply(rows, now := rows["time"].dt.epoch("us").max())
    pipeline.forecasts(now)
    assert pipeline.rejected == (rejected or {})
    return pipeline


@pytest.mark.parametrize("name", [name for name in NAMES if name != "isd_value_and_flag"])
def test_with_the_settings_that_a_user_would_give(name):
    assert_read_as_expected(name, settings_of(name), REJECTED.get(name))


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_value_and_its_flag_are_not_taken_for_a_decimal_and_the_advice_works(decimal):
    tables = settings_of(name := "isd_value_and_flag")
    tables["input"]["decimal"] = decimal
    with pytest.raises(ConnectorError, match="quality flag") as refusal:
        assert_read_as_expected(name, tables)
    assert "decimal" not in str(refusal.value)
    tables["input"]["cell"] = str(refusal.value).split("'")[1]
    assert_read_as_expected(name, tables | {"variables": TENTHS})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hobo_logger", []),
        ("home_assistant_history", []),
        ("davis_two_line_header", ["--timezone", "America/New_York"]),
        ("grafana_units_in_cells", ["--timezone", "UTC"]),
        ("toa5_logger", ["--timezone", "UTC"]),
        ("eicu_minute_offsets", ["--time", "observationoffset", "--epoch", "m"]),
    ],
)
def test_the_init_command_alone_gets_there(name, options):
    command = [sys.executable, "-m", "offbeat", "init", input_of(name), *options]
    assert_read_as_expected(
        name, tomllib.loads(subprocess.run(command, capture_output=True, check=True).stdout.decode())
    )


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        *((name, None) for name in ("asos_letter_codes", "knmi_hour_24", "ndbc_spaces", "ttn_list_of_measurements")),
        *((name, "icu") for name in ("connect_decimal", "debezium_delete", "pcd_arterial_codes", "philips_mdil_units")),
    ],
)
def test_init_needs_no_more_than_a_zone_and_a_preset(name, preset):
    assert_read_as_expected(name, tomllib.loads(propose(input_of(name), {"timezone": "UTC"}, preset)[0]))


def test_init_finds_a_monitors_code_for_no_value_and_offers_its_preset():
    text, notes = propose(input_of("mindray_minus_100"), {"timezone": "UTC"})
    assert tomllib.loads(text)["variables"]["101"]["missing"] == [-100]
    assert "--preset icu" in propose(input_of("philips_mdil_units"), {"timezone": "UTC"})[1][0]
    assert not any("Row" in note for note in notes)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("eicu_minute_offsets", "--time observationoffset --epoch m"),
        ("tempest_arrays", "the numbers in obs have no names"),
        ("isd_value_and_flag", "quality flag"),
    ],
)
def test_init_stops_with_the_true_cause(name, message):
    with pytest.raises((UsageError, ConnectorError), match=message):
        propose(input_of(name), {"timezone": "UTC"})


def test_a_mean_pressure_under_an_arterial_code_opens_the_guides_alert():
    pipeline = assert_read_as_expected("pcd_arterial_codes", settings_of("pcd_arterial_codes"))
    assert [(one.rule, one.cause) for one in pipeline.engine.alerts.episodes()] == [("low_map", "reading")]


def test_a_lifetime_total_needs_only_the_preset_and_forecasts_no_rain():
    tables = settings_of("rtl433_rain_total")
    del tables["variables"]
    forecast = next(
        assert_read_as_expected("rtl433_rain_total", tables).engine.peek("77", [3600 * 10**6], 0).messages()
    )
    assert forecast["variables"]["rain_total"]["value"] == [0]
