"""What was stored opens whole; what is damaged or newer is refused by name; what settings outdate is rebuilt."""

import json
import logging
import os
import resource
import shutil
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from formats import write_stays
from formats.write import numbers
from helpers import make_settings, micros, record, window
from offbeat import Engine, Intake, Pipeline, Settings, TrainedModel, UsageError, snapshot
from offbeat.base import archive
from offbeat.base.archive import unpack
from offbeat.base.errors import StateError
from offbeat.forecasting.forecaster import Forecaster
from offbeat.intake import journal
from offbeat.intake.journal import JournalBatch
from offbeat.learning import state
from offbeat.learning.learner import Learner, forecaster_for
from offbeat.learning.release import load_release
from offbeat.monitoring.evidence import Evidence
from offbeat.service.learning.active_model import ActiveModel
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.writing import replacing
from offbeat_connectors.log import chunks, database
from offbeat_models import storage

FOLDERS = sorted(path.parent for path in Path(__file__).parents[1].glob("formats/*/expected.json"))


def joined(path):
    return chunks.Joiner().add(0, path.read_bytes())[1]


def assert_forecasts_as_stored(engine, stored, rel=1e-4):
    found = numbers(engine)
    if len(engine.forecaster.model.network.quantiles) > 1:
        # The last two are an interval at a level that the model has never seen, which may have grown more cautious.
        assert found[:-2] == pytest.approx(stored[:-2], rel=rel)
        assert found[-2] * (1 - rel) <= stored[-2] < stored[-1] <= found[-1] * (1 + rel)
    else:  # its interval is the baseline's, and so is the size of change that counts as noise
        assert found[::3] == pytest.approx(stored[::3], rel=0.02)


def test_the_current_formats_have_a_fixture():
    newest = FOLDERS[-1]
    assert unpack(joined(newest / "snapshot"), "snapshot")[0]["format"] == archive.FORMAT
    assert int.from_bytes((newest / "journal").read_bytes()[4:6]) == journal.FORMAT
    assert b'"format": %d' % storage.FORMAT in (newest / "kafnet" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_everything_stored_by_any_release_opens_whole(folder):
    expected = json.loads((folder / "expected.json").read_text())
    settings, batch = (
        Settings.from_dict(expected["settings"]),
        JournalBatch.decode((folder / "journal").read_bytes(), 0),
    )
    for name, forecast in expected["models"].items():
        engine = Engine(settings, Forecaster(settings, TrainedModel.load(folder / name)))
        assert engine.apply([batch]).accepted == expected["readings"]
        assert_forecasts_as_stored(engine, forecast)
        stored = (folder / name / "model.safetensors").read_bytes()
        assert engine.forecaster.name == TrainedModel.version_of(stored)

    learner = state.load(joined(folder / "learner"), settings)
    assert (learner.catalogue.serving, learner.catalogue.pinned) == (expected["version"], True)
    assert learner.replay.size == expected["readings"]
    # The Learner works its blend out afresh from its sums, by today's rules.
    for release, rel in ((load_release(joined(folder / "release"), None), 1e-4), (learner.release(), 2e-3)):
        engine = snapshot.load(
            joined(folder / "snapshot"), settings, forecaster_for(release, settings, Forecaster(settings))
        )
        assert_forecasts_as_stored(engine, expected["released"], rel)
    assert len(engine.scorer.pending.of(engine.entities.used())[0]) == expected["pending"] > 0
    assert engine.apply([replace(batch, offset=1)]).repeated == expected["readings"]

    evidence, fresh = Evidence.from_packed(*unpack((folder / "evidence").read_bytes(), "evidence")), Learner(settings)
    fresh.observe(evidence)
    assert fresh.calibrator.sums["count"].sum() == expected["scores"] > 0
    assert unpack((folder / "command").read_bytes(), "command")[0]["version"] == "baseline"


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_embedded_journal_of_any_release_opens_whole_and_a_newer_one_is_refused(folder, tmp_path, monkeypatch):
    opened = database.Database(path := shutil.copy(folder / "offbeat.sqlite", tmp_path))
    (found,) = opened.fetch("journal", 0, 10)
    assert (found.value, found.key, found.headers) == ((folder / "journal").read_bytes(), b"key", [("header", b"text")])
    assert (opened.bounds(), opened.marks("engine")) == ({"journal": (0, 1)}, {"journal": (1, "signed")})
    opened.close()
    monkeypatch.setattr(database, "FORMAT", 0)
    with pytest.raises(ConnectorError, match="upgrade"):
        database.Database(path)


def test_a_close_and_a_merge_that_an_earlier_release_began_are_carried_through():
    folder = Path(__file__).parents[1] / "formats" / "stays-4"
    settings = Settings.from_dict(write_stays.TABLES)
    intake = Intake(settings)
    engine = snapshot.load((folder / "snapshot").read_bytes(), settings)
    engine.apply([JournalBatch.decode((folder / "journal").read_bytes(), 1)])
    later = [write_stays.message("closed", write_stays.HOURS, reopen=True)]
    later += [write_stays.message(name, 19.5, variable="rain", value=4) for name in ("closed", "old")]
    (transfers,) = engine.apply([write_stays.batch(intake, later)]).transfers
    engine.apply([intake.route(transfers, micros(write_stays.HOURS))[0]])
    whole = Engine(settings)
    whole.apply([write_stays.batch(intake, [*write_stays.stay("closed"), later[1]])])
    (expected,) = whole.peek("closed", settings.forecast.horizons, 0).messages()
    for name, bed in (("closed", "closed"), ("survivor", "old")):
        assert window(engine, name) == window(whole, "closed")
        (found,) = engine.peek(name, settings.forecast.horizons, 0).messages()
        assert found["bed"] == bed
        assert found["variables"]["HR"]["value"] == pytest.approx(expected["variables"]["HR"]["value"], rel=1e-4)
        assert engine.windows(np.array([engine.entities.slots[name]])).memory["first"].tolist() == [micros(0)] * 3


def test_newer_formats_are_refused_by_name(monkeypatch):
    folder, settings = FOLDERS[-1], make_settings("6h", ["1h"])
    release = load_release(joined(folder / "release"), None)
    monkeypatch.setattr(storage, "FORMAT", 0)
    with pytest.raises(UsageError, match=r"kafnet.model\.safetensors.*upgrade"):
        TrainedModel.load(folder / "kafnet")
    with pytest.raises(StateError, match=f"{release.catalogue.serving}.*upgrade"):
        state.load(joined(folder / "learner"), settings)
    monkeypatch.setattr(archive, "FORMAT", 0)
    with pytest.raises(StateError, match=f"snapshot has format {folder.name}.*upgrade"):
        snapshot.load(joined(folder / "snapshot"), settings)
    monkeypatch.setattr(journal, "FORMAT", 0)
    with pytest.raises(StateError, match=r"journal record 7.*upgrade"):
        JournalBatch.decode((folder / "journal").read_bytes(), 7)


def test_a_damaged_release_is_refused_by_name_and_serving_goes_on(caplog):
    release, served = (
        load_release(joined(FOLDERS[-1] / "release"), None),
        ActiveModel(make_settings("6h", ["1h"]), None),
    )
    served.update(replace(release, model=release.model[:-9] + b"x" + release.model[-8:]))
    assert served.forecaster.name == "pretrained"
    assert f"{release.catalogue.serving}: it is damaged" in caplog.text


def test_a_file_is_private_and_replaced_whole_or_not_at_all(tmp_path, ward_model):
    umask, limit = os.umask(0), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        ward_model.save(tmp_path / "model")
        (saved,) = (tmp_path / "model").iterdir()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
        with pytest.raises(ConnectorError, match="cannot write"), replacing(saved) as (draft,):
            draft.write_bytes(bytes(2000))
    finally:
        os.umask(umask), resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (saved.parent, *saved.parent.iterdir())] == [0o700, 0o600]
    assert TrainedModel.load(saved.parent).version == ward_model.version


def test_compiled_code_survives_a_damaged_cache_and_a_full_disk(tmp_path):
    (tmp_path / "loops.py").write_text("def double(x):\n    return 2 * x\n")
    script = """
import pathlib, resource, loops
from offbeat_models.runtime.compiled import compiled

def was_cached():
    double = compiled(loops.double)
    assert double(2) == 4
    return bool(double.stats.cache_hits)

assert [was_cached(), was_cached()] == [False, True]
for kind in "ic":
    for file in pathlib.Path("cache").rglob(f"*.nb{kind}"):
        file.write_bytes(file.read_bytes()[:50])
    assert [was_cached(), was_cached()] == [False, True]
file.unlink()
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
assert [was_cached(), was_cached()] == [False, False]
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": "cache"}, check=True
    )


@pytest.fixture(scope="module")
def running():
    pipeline = Pipeline(make_settings(learning={"fine_tune": False}))
    pipeline.feed([record(hour, 100 * hour, name) for hour in range(10) for name in ("HR", "wind")], micros(10))
    return pipeline


@pytest.mark.parametrize(
    ("settings", "kept", "awaited", "notice"),
    [
        (make_settings(), 20, {"HR", "wind"}, ""),
        (make_settings("2h"), 4, set(), "forecast.lookback changed: windows were rebuilt with 4 of 20 readings"),
        (make_settings("48h", ["2h"]), 20, set(), "forecast.horizons, forecast.lookback changed"),
        (make_settings(variables={"HR": {"range": [0, 300], "missing": [0]}}), 13, {"wind"}, "variables.HR changed"),
        (make_settings(variables={"wind": {"kind": "angle"}}), 20, {"HR"}, "variables.wind changed"),
        (make_settings(variables={"HR": {}}, input={"only_declared": True}), 10, {"wind"}, "input.only_declared"),
    ],
)
def test_changed_settings_keep_what_is_valid_and_say_what_was_rebuilt(running, caplog, settings, kept, awaited, notice):
    with caplog.at_level(logging.INFO, "offbeat"):
        engine = snapshot.load(snapshot.dump(running.engine), settings)
    assert len(window(engine)) == kept
    assert window(engine).items() <= window(running.engine).items()
    assert {
        engine.variables.names[n] for n in engine.scorer.pending.of(engine.entities.used())[0]["variable"]
    } == awaited
    assert notice in caplog.text
    assert bool(caplog.text) == bool(notice)


def test_a_changed_kind_restarts_what_was_learned_of_that_variable_alone(running, caplog):
    with caplog.at_level(logging.INFO, "offbeat"):
        learner = state.load(state.dump(running.learner, 0), make_settings(variables={"wind": {"kind": "angle"}}))
    assert [bool(learner.calibrator.sums["count"][number].any()) for number in (0, 1)] == [True, False]
    assert list(learner.drift.watches) == ["HR"]
    assert "variables.wind.kind changed" in caplog.text


def test_a_longer_lookback_forgets_no_entity_early():
    pipeline = Pipeline(make_settings("1h", forecast={"forget_after": "30d"}))
    pipeline.feed([record(0, 1)], micros(0))
    pipeline.feed([], micros(31))
    settings = make_settings("24h", forecast={"forget_after": "30d"})
    engine = snapshot.load(snapshot.dump(pipeline.engine), settings)
    engine.apply([JournalBatch(micros(hour), journal.ENTRIES.to_frame()) for hour in range(32, 700)])
    assert len(engine.entities) == 1
