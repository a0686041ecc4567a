"""Reading the alert rules again from the settings file."""

import logging
from types import SimpleNamespace

import pytest

from helpers import WARD_TOML
from offbeat import Settings
from offbeat.service import rule_file
from offbeat.service.rule_file import GRACE_SECONDS, RETRY_SECONDS, SETTLED_SECONDS, RuleFile
from offbeat.service.run import check_webhooks

LOW = '[alerts.low]\nvariable = "MAP"\nwithin = "1h"\nbelow = 65\nseverity = "critical"\n'
HIGH = '[alerts.high]\nvariable = "HR"\nwithin = "1h"\nabove = 130\n'


class Watched:
    """A settings file, its follower, and their clock."""

    def __init__(self, path):
        self.seconds = 0.0
        self.path = path

    def start(self, text):
        self.path.write_text(text)
        self.file = RuleFile(self.path, Settings.load(self.path))

    def after(self, seconds):
        """Looks now and that much later. Returns each rule's threshold."""
        self.file.refresh(check_webhooks)
        self.seconds += seconds
        self.file.refresh(check_webhooks)
        return {name: rule.threshold for name, rule in self.file.settings.alerts.items()}


@pytest.fixture
def watched(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "offbeat")
    watched = Watched(tmp_path / "offbeat.toml")
    monkeypatch.setattr(rule_file, "time", SimpleNamespace(monotonic=lambda: watched.seconds))
    watched.start(WARD_TOML + LOW)
    return watched


def test_a_file_may_be_written_in_place_replaced_or_swapped_behind_a_link(watched, tmp_path):
    watched.path.write_text(WARD_TOML + LOW.replace("65", "64"))
    assert watched.after(SETTLED_SECONDS) == {"low": 64}

    (tmp_path / "draft").write_text(WARD_TOML + LOW.replace("65", "63"))
    (tmp_path / "draft").replace(watched.path)
    assert watched.after(SETTLED_SECONDS) == {"low": 63}

    watched.path.unlink()
    watched.path.symlink_to("..data/offbeat.toml")
    for threshold in (62, 61):
        (folder := tmp_path / f"..{threshold}").mkdir()
        (folder / "offbeat.toml").write_text(WARD_TOML + LOW.replace("65", str(threshold)))
        (tmp_path / "..next").symlink_to(folder.name)
        (tmp_path / "..next").replace(tmp_path / "..data")
        assert watched.after(SETTLED_SECONDS) == {"low": threshold}


def test_a_file_cut_at_any_byte_changes_no_rule_even_when_it_is_asked_for(watched):
    watched.start(whole := WARD_TOML + LOW + HIGH)
    before = watched.file.settings
    for length in range(len(whole)):
        watched.path.write_text(whole[:length])
        watched.file.ask()
        watched.after(GRACE_SECONDS - 1)
        assert watched.file.settings == before, whole[:length]


def test_a_rule_is_added_at_once_when_asked_and_removed_once_it_has_stayed_away(watched, caplog):
    watched.path.write_text(WARD_TOML + LOW + HIGH)
    watched.file.ask()
    assert watched.after(0) == {"low": 65, "high": 130}
    watched.path.write_text(WARD_TOML)
    assert watched.after(SETTLED_SECONDS) == {"low": 65, "high": 130}
    assert watched.after(GRACE_SECONDS) == {}
    assert "added high" in caplog.text
    assert "removed low, high" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WARD_TOML + LOW + "[alerts.", "not valid TOML"),
        (WARD_TOML + LOW.replace("below", "belwo"), "the nearest valid one is alerts.low.below"),
        (WARD_TOML.replace("4h", "8h") + LOW.replace("1h", "6h"), "past the longest horizon, 4h"),
        (WARD_TOML + LOW + 'webhook = "https://127.0.0.1/"\nwebhook_cafile = "no.pem"\n', "webhook_cafile"),
    ],
)
def test_a_faulty_file_leaves_the_last_rules_and_says_why_once(watched, caplog, text, cause):
    before = watched.file.settings
    watched.path.write_text(text)
    for _ in range(3):
        watched.after(RETRY_SECONDS)
    assert watched.file.settings == before
    assert cause in watched.file.fault
    assert caplog.text.count(cause) == 1
    watched.path.write_text(WARD_TOML + LOW)
    watched.after(SETTLED_SECONDS)
    assert watched.file.fault is None


def test_a_rule_waits_for_its_webhooks_secret(watched, tmp_path):
    hook = f'webhook = "http://127.0.0.1/"\nwebhook_secret_file = "{tmp_path / "secret"}"\n'
    watched.path.write_text(WARD_TOML + LOW + HIGH + hook)
    assert watched.after(SETTLED_SECONDS) == {"low": 65}
    assert "cannot read webhook_secret_file" in watched.file.fault
    (tmp_path / "secret").write_text("whsec_" + "a2V5" * 11)
    assert watched.after(RETRY_SECONDS) == {"low": 65, "high": 130}


def test_other_changes_are_named_without_their_values_and_wait_for_a_restart(watched, caplog):
    watched.path.write_text(WARD_TOML.replace("24h", "48h") + LOW + HIGH + '[http]\ntoken = "sesame"\n')
    assert watched.after(SETTLED_SECONDS) == {"low": 65, "high": 130}
    assert (watched.file.settings.forecast.lookback, watched.file.settings.http.token) == (24 * 3600 * 10**6, None)
    assert "need a restart: forecast.lookback, http.token\n" in caplog.text
    assert "sesame" not in caplog.text
