"""The manual's examples run, and its tables are complete."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from helpers import make_settings
from offbeat import Intake, Settings, TrainedModel
from offbeat.intake.intake import ADVICE
from offbeat.metrics import Metrics
from offbeat.settings import _keys
from offbeat.web.api import ForecastReply
from offbeat_connectors.readings import CLOSE, MERGE, MOVE, REOPEN, RETRACT, SET

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page("python.md"), "python")), {})
    assert TrainedModel.load("model").encoder.scalers


def test_the_example_messages_and_settings_are_valid(tmp_path):
    readings, forecast, _ = blocks(page("messages.md"), "json")
    intake = Intake(make_settings())
    assert intake.check(intake.decode(readings.encode().splitlines())).readings["action"].to_list() == [
        SET,
        RETRACT,
        CLOSE,
        REOPEN,
        MOVE,
        MERGE,
    ]
    assert ForecastReply(**json.loads(forecast), stale=False).variables["HR"].value == [85.1, 84.2]
    (tmp_path / "example.toml").write_text(blocks(page("settings.md"), "toml")[0])
    assert Settings.load(tmp_path / "example.toml").kafka == Settings.load(ROOT / "deploy/offbeat.toml").kafka


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_piece_of_settings_is_valid(path):
    needed = {"forecast": {"lookback": "24h", "horizons": ["4h"]}, "kafka": {}, "mqtt": {}}
    for tables in map(tomllib.loads, blocks(path.read_text(encoding="utf-8"), "toml")):
        if "project" not in tables:  # a plug-in's pyproject.toml
            assert Settings.from_dict(needed | tables).model_fields_set >= tables.keys()


def test_every_setting_reason_and_metric_is_documented():
    keys = {key for key in _keys(Settings, "NAME") if "." in key} | {"seed", "state_dir", "log_level", "preset"}
    keys -= {key.replace("input.", "sources.NAME.") for key in keys if key.startswith("input.")}
    assert set(re.findall(r"^\| `([\w.]+)` \|", page("settings.md"), re.MULTILINE)) == keys
    assert [reason for reason in ADVICE if f"`{reason}`" not in page("messages.md")] == []
    families = [family.name for family in Metrics(make_settings()).registry.collect() if "offbeat" in family.name]
    assert [name for name in families if f"`{name.removeprefix('offbeat_')}" not in page("monitoring.md")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        target = path.parent / (file or path.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
