import copy
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from helpers import biased, checked, frame, make_settings, micros, record
from offbeat import Engine, Intake, Pipeline, TrainedModel
from offbeat.backtest.running import run_backtest
from offbeat.base.archive import unpack
from offbeat.base.arrays import keys_of
from offbeat.base.durations import DAY
from offbeat.demo import ward
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history import History
from offbeat.history.log import ARCHIVED, LOGGED
from offbeat.learning import jobs, state
from offbeat.learning.jobs import Outcome
from offbeat.learning.learner import CANDIDATE, IN_TRAINING, Learner
from offbeat.learning.release import dump_release, load_release
from offbeat.learning.replay import ReplayStore
from offbeat.learning.trials import Comparison, Trial
from offbeat.learning.versions import Event
from offbeat.monitoring.evidence import Evidence
from offbeat.monitoring.scoreboard import Scoreboard
from offbeat.service.learning.active_model import ActiveModel
from offbeat.service.learning.trainer import Trainer
from offbeat.training import fine_tuning
from offbeat.windows.variables import Variables
from offbeat_models.checks import roughen
from offbeat_models.registry import widened

SETTINGS = make_settings(model={"device": "cpu"})
WARD = ward.readings(beds=10, hours=24 * 6, seed=7)
DAYS = WARD.with_columns(day=pl.col("time").dt.day()).partition_by("day", include_key=False)


@pytest.fixture(autouse=True)
def _brief_training(monkeypatch):
    monkeypatch.setattr(fine_tuning, "TUNING_STEPS", (5, 10))


def fed(pipeline, readings):
    pipeline.feed(readings, readings["time"].dt.epoch("us").max())
    return pipeline


def decisions(pipeline):
    return [(item.action, item.version) for item in pipeline.news if isinstance(item, Event)]


@pytest.mark.parametrize(("start", "first"), [("pretrained", "pretrained"), ("scratch", "baseline")])
def test_a_built_in_model_serves_until_one_from_the_stream_has_earned_its_place(start, first):
    """The feed has a habit that only its own past can teach: one variable repeats another, an hour later."""
    noise = np.random.default_rng(0).normal(size=(24 * 12 + 1, 20))
    days = [
        frame(
            (str(bed), hour, name, noise[hour + lead, bed])
            for hour in range(24 * day, 24 * day + 24)
            for bed in range(20)
            for name, lead in (("early", 1), ("late", 0))
        )
        for day in range(12)
    ]
    pipeline = fed(Pipeline(make_settings(horizons=["1h"], model={"start": start})), days[0])
    assert (pipeline.engine.forecaster.name, CANDIDATE in pipeline.learner.models) == (first, True)
    assert any(fed(pipeline, day).engine.forecaster.name != first for day in days[1:])
    assert decisions(pipeline)[-1] == ("promoted", pipeline.engine.forecaster.name)
    assert pipeline.learner.catalogue.line == [first, pipeline.engine.forecaster.name]
    assert pipeline.learner.catalogue.versions[0].relative_mae < 1


def test_only_a_model_born_from_the_stream_is_trained_afresh_as_its_data_doubles(ward_model):
    history = History.of(checked(WARD, SETTINGS), SETTINGS)
    history.row_cycle = np.arange(len(history.row_cycle)) % 100
    young, grown = (
        replace(ward_model, encoder=replace(ward_model.encoder, experience=share * history.origins()))
        for share in (0.33, 0.99)
    )
    assert (jobs._outgrown(young, history, 40), jobs._outgrown(grown, history, 99)) == (True, False)
    assert not jobs._outgrown(ward_model, history, 40)


def test_changing_later_data_changes_no_earlier_forecast(ward_model):
    cut = WARD["time"][int(0.6 * len(WARD))]
    later = pl.col("time") > cut
    altered = WARD.with_columns(value=pl.when(later).then(pl.col("value") * 1.5).otherwise("value"))
    altered = altered.filter(~later | (pl.col("variable") != "MAP"))
    # Origins fall anywhere in a period, and the cut falls inside one.
    queries = WARD.gather_every(17).select("entity", "variable", origin="time", time=pl.col("time").dt.offset_by("2h"))
    tables, worse = [], biased(ward_model, 1.0)
    for readings in (WARD, altered):
        pipeline = Pipeline(SETTINGS, worse)
        tables.append(pl.concat(run_backtest(pipeline, checked(readings, SETTINGS), queries)))
        events = [item for item in pipeline.news if isinstance(item, Event) and item.action == "promoted"]
        assert events[0].time < cut.timestamp() * 1e6
    first, second = (table.filter(pl.col("origin") <= cut) for table in tables)
    assert len(first) > 500
    assert first.select("entity", "origin", "variable").equals(second.select("entity", "origin", "variable"))
    np.testing.assert_allclose(*(table.select("value", "lower", "upper") for table in (first, second)), rtol=1e-5)
    assert not tables[0].equals(tables[1])


def test_fine_tuning_alone_takes_a_fifth_off_the_error_on_a_feed_that_has_drifted(ward_model, monkeypatch):
    """Every vital sign has gained a daily cycle, which the model has never seen and the last value cannot follow.

    Long memory is off. With it, the frozen model follows much of the cycle too, and there is less left to learn.
    """
    monkeypatch.undo()
    swing = pl.col("value").std().over("variable") * (pl.col("time").dt.epoch("s") * 2 * np.pi / 86_400).sin()
    drifted = WARD.with_columns(pl.col("value") + 2 * swing, day=pl.col("time").dt.day())
    *earlier, last = drifted.partition_by("day", include_key=False)
    errors = []
    tuning = make_settings(forecast={"memory": "0s"}, learning={"blend": False})
    for settings in (tuning, tuning.without_learning()):
        pipeline = Pipeline(settings, ward_model)
        for day in earlier:
            fed(pipeline, day)
        pipeline.scoreboard = Scoreboard(settings.forecast.horizons)
        errors.append(fed(pipeline, last).scoreboard.relative_mae())
    assert errors[0] < 0.8 * errors[1]


def test_learning_is_repeatable_and_frozen_means_frozen(ward_model):
    first, again, frozen = (Pipeline(own, ward_model) for own in (SETTINGS, SETTINGS, SETTINGS.without_learning()))
    for day in DAYS[:2]:
        for pipeline in (first, again, frozen):
            fed(pipeline, day)
    assert first.learner.models == again.learner.models
    assert (len(first.learner.models) > 1, list(frozen.learner.models)) == (True, [ward_model.version])
    assert (frozen.learner.replay.size, frozen.learner.release().calibration.variables) == (0, [])


@pytest.mark.parametrize("bias", [3.0, float("nan")])
def test_a_poisoned_candidate_is_refused_and_not_trained_further(ward_model, bias):
    pipeline, poisoned = fed(Pipeline(SETTINGS, ward_model), DAYS[0]), biased(ward_model, bias)
    pipeline.learner.models[CANDIDATE] = poisoned.to_bytes()
    fed(pipeline, DAYS[1])
    assert decisions(pipeline)[1:] == [("refused", poisoned.version)]
    assert pipeline.engine.forecaster.name == ward_model.version
    successor = TrainedModel.from_bytes(pipeline.learner.models[CANDIDATE])
    assert abs(successor.network.head.out.bias[2] - ward_model.network.head.out.bias[2]) < 0.1


def test_a_candidate_trained_on_a_poisoned_feed_is_refused_once_the_feed_is_sound(ward_model, monkeypatch):
    monkeypatch.setattr(fine_tuning, "TUNING_STEPS", (40, 40))
    monkeypatch.setattr(fine_tuning, "TUNING_RATE", 0.02)
    ramp = (pl.col("time") - pl.col("time").min()).dt.total_minutes() / 100 * pl.col("value").std().over("variable")
    pipeline = fed(
        Pipeline(SETTINGS, ward_model), DAYS[0].with_columns(pl.col("value") + ramp, entity="x" + pl.col("entity"))
    )
    fed(pipeline, DAYS[1])
    assert [action for action, _ in decisions(pipeline)] == ["given", "refused"]


def promote(pipeline, model, day):
    """As if it had been lucky in its trial."""
    pipeline.learner.models[CANDIDATE] = model.to_bytes()
    pipeline.apply(checked(day, SETTINGS), day["time"].dt.epoch("us").max())
    pipeline.learner.finish(pipeline.learner.next_job(), Outcome(Trial(0.1, 0.01, 0.8, 0.9)))
    pipeline.learn()
    assert pipeline.engine.forecaster.name == model.version


def test_a_promoted_model_that_does_worse_is_rolled_back(ward_model):
    pipeline, bad = Pipeline(SETTINGS, ward_model), biased(ward_model, 3.0)
    promote(pipeline, bad, DAYS[0])
    fed(pipeline, DAYS[1])
    assert decisions(pipeline)[-1] == ("rolled back", bad.version)
    assert pipeline.engine.forecaster.name == ward_model.version


def test_a_rollback_that_is_due_happens_though_training_would_fail(ward_model, monkeypatch):
    pipeline, bad = Pipeline(SETTINGS, ward_model), biased(ward_model, 3.0)
    promote(pipeline, bad, DAYS[0])
    monkeypatch.setattr(fine_tuning, "fit", lambda *arguments: 1 / 0)
    assert decisions(fed(pipeline, DAYS[1]))[-1] == ("rolled back", bad.version)


def test_an_equally_good_candidate_is_seldom_promoted(ward_model):
    """Each pair is the same model, with two draws of the same noise on its weights."""

    def shaken(seed):
        network, noise = copy.deepcopy(ward_model.network), torch.Generator().manual_seed(seed)
        network.head.query.weight.data += 0.02 * torch.randn(network.head.query.weight.shape, generator=noise)
        return replace(ward_model, network=network)

    pipeline, promotions = Pipeline(SETTINGS, ward_model), 0
    for seed, day in enumerate(DAYS):
        pipeline.apply(checked(day, SETTINGS), day["time"].dt.epoch("us").max())
        job = pipeline.learner.next_job()
        history = History(job.log, Variables({}, 10, job.variables), SETTINGS)
        for pair in range(10 * seed, 10 * seed + 10, 2):
            trial = Comparison(history, SETTINGS, job.cycle, Forecaster(SETTINGS, shaken(pair))).trial(shaken(pair + 1))
            promotions += Outcome(trial).promotes
        pipeline.learner.finish(job, Outcome())
    assert promotions <= 3  # of 30


def test_evidence_for_promotion_adds_up_over_runs_and_a_gain_of_nothing_is_none():
    record, outcomes = (0, 0), []
    for _ in range(3):
        outcomes.append(Outcome(Trial(0.013, 0.01, 0.8, 0.9), earlier=record))
        record = outcomes[-1].record
    assert [outcome.promotes for outcome in outcomes] == [False, False, True]
    assert not Outcome(Trial(1e-5, 1e-7, 0.8, 0.8)).promotes


@pytest.mark.parametrize("restarted_while_pinned", [False, True])
def test_a_given_model_serves_again_after_the_baseline_was_pinned_and_unpinned(ward_model, restarted_while_pinned):
    learner = Learner(SETTINGS)
    learner.give(ward_model)
    learner.pin("baseline")
    if restarted_while_pinned:
        learner.give(ward_model)
    learner.unpin()
    assert (learner.catalogue.serving, learner.catalogue.given) == ("baseline", None)  # so a worker sends it again
    learner.give(ward_model)
    assert learner.catalogue.serving == ward_model.version


def test_an_archive_beside_live_data_starts_a_run_and_is_never_taken_for_recent():
    pipeline = fed(Pipeline(SETTINGS), DAYS[5][:400])
    assert CANDIDATE not in pipeline.learner.models
    archive = pl.concat(DAYS[3:5]).filter(pl.col("entity").is_in(pipeline.engine.entities.names))
    pipeline.feed(archive.with_columns(pl.col("time").dt.offset_by("-30d")), DAYS[5]["time"].dt.epoch("us")[400])
    assert pipeline.archived == len(archive) == (pipeline.learner.replay.rows()["cycle"] == ARCHIVED).sum()
    assert TrainedModel.from_bytes(pipeline.learner.models[CANDIDATE]).encoder.experience > 200


def test_a_flood_from_one_entity_pushes_no_other_out_of_the_replay_store():
    store = ReplayStore(make_settings("1h", ["1h"], learning={"replay_readings": 10_000}), Variables({}, 1, ["x"]))
    for cycle, (entity, size) in enumerate([*((entity, 1000) for entity in range(5)), *[(99, 9000)] * 3]):
        rows = np.zeros(size, LOGGED)
        rows["entity"], rows["time"], rows["cycle"] = entity, (9000 * cycle + np.arange(size)) * DAY // 288, cycle
        store.add(rows)
    assert np.unique(store.rows()["entity"], return_counts=True)[1].tolist() == [1000] * 5 + [3000]


def test_versions_are_bounded_and_can_be_pinned_and_rolled_back(ward_model):
    pipeline = Pipeline(make_settings(learning={"keep_versions": 3}), ward_model)
    learner, models = pipeline.learner, [biased(ward_model, bias / 100) for bias in range(1, 5)]
    for model, day in zip(models, DAYS, strict=False):
        promote(pipeline, model, day)
    kept = [ward_model.version, models[2].version, models[3].version]
    assert (
        [version.name for version in learner.catalogue.versions]
        == kept
        == [n for n in learner.models if n not in IN_TRAINING]
    )
    for _ in range(2):  # a repeated command steps back once
        learner.roll_back(models[3].version)
    assert learner.catalogue.serving == models[2].version

    pipeline.apply(checked(DAYS[4], SETTINGS), DAYS[4]["time"].dt.epoch("us").max())
    job = learner.next_job()
    learner.pin(ward_model.version)
    learner.finish(job, Outcome(Trial(0.1, 0.01, 0.8, 0.9), candidate=models[0].to_bytes()))
    assert fed(pipeline, DAYS[5]).engine.forecaster.name == ward_model.version
    assert CANDIDATE not in learner.models
    learner.unpin()
    assert learner.next_job()


def test_a_diverging_trainer_leaves_serving_untouched(ward_model, monkeypatch):
    monkeypatch.setattr(fine_tuning, "TUNING_RATE", 1e30)
    pipeline = fed(Pipeline(SETTINGS, ward_model), DAYS[0])
    assert decisions(pipeline)[-1] == ("failed", ward_model.version)
    assert list(pipeline.learner.models) == [pipeline.engine.forecaster.name] == [ward_model.version]


def test_the_trainers_process_can_die_and_be_replaced(ward_model):
    pipeline, trainer = Pipeline(SETTINGS, ward_model), Trainer()
    pipeline.apply(checked(DAYS[0], SETTINGS), micros(0))
    job = pipeline.learner.next_job()
    try:
        doomed = trainer.submit(job)
        trainer._process.kill()
        assert "died" in doomed.result().failure
        assert TrainedModel.from_bytes(trainer.submit(job).result().candidate).version != ward_model.version
    finally:
        trainer.close()


def test_new_variables_are_taken_in_and_scalers_follow(ward_model):
    extra = DAYS[0].filter(variable="HR").with_columns(variable=pl.lit("Pulse"))
    pipeline = fed(Pipeline(SETTINGS, ward_model), pl.concat([DAYS[0].with_columns(pl.col("value") + 20), extra]))
    old, new = ward_model.encoder.scalers, TrainedModel.from_bytes(pipeline.learner.models[CANDIDATE]).encoder.scalers
    assert [scaler.variable for scaler in new] == [*(scaler.variable for scaler in old), "Pulse"]
    assert all(a.centre < b.centre < a.centre + 20 and b.fence[1] >= a.fence[1] for a, b in zip(old, new, strict=False))


def test_room_for_a_new_variable_changes_no_forecast(ward_model):
    rough = replace(ward_model, network=roughen(ward_model.network))
    scalers = (*rough.encoder.scalers, replace(rough.encoder.scalers[0], variable="new"))
    wider = TrainedModel(widened(rough.network, len(scalers)), replace(rough.encoder, scalers=scalers))
    before, after = (
        Pipeline(SETTINGS.without_learning(), m).feed(DAYS[0], micros(0))[0].answers.value for m in (rough, wider)
    )
    np.testing.assert_allclose(before, after, rtol=1e-5)


def test_trials_use_only_readings_that_no_model_has_trained_on(ward_model):
    pipeline = fed(Pipeline(SETTINGS, ward_model), DAYS[0].gather_every(2))
    # Stragglers from the first day arrive with the second.
    pipeline.apply(checked(pl.concat([DAYS[0][1::2], DAYS[1]]), SETTINGS), DAYS[1]["time"].dt.epoch("us").max())
    job = pipeline.learner.next_job()
    history = History(job.log, Variables({}, 10, job.variables), SETTINGS)
    queries = Comparison(history, SETTINGS, job.cycle, Forecaster(SETTINGS, ward_model))._examples.queries
    trained_on = set(job.log[job.log["cycle"] < job.cycle][["time", "variable"]].tolist())
    fresh = set(job.log[job.log["cycle"] == job.cycle][["time", "variable"]].tolist())
    assert trained_on
    assert set(zip(queries.time.tolist(), queries.variable.tolist(), strict=True)) <= fresh


def test_a_retraction_reaches_the_training_data():
    pipeline = Pipeline(SETTINGS)
    pipeline.feed([record(hour, hour) for hour in range(40)], micros(40))
    pipeline.feed([record(1, retract=True)], micros(40))  # long since out of the window
    history = History(pipeline.learner.replay.rows(), pipeline.learner.variables, SETTINGS)
    assert history.cells["value"].tolist() == [0, *range(2, 40)]


def test_the_replay_store_is_bounded_and_keeps_both_new_and_old():
    settings = make_settings("1h", ["1h"], learning={"replay_readings": 10_000})
    store, sizes = ReplayStore(settings, Variables({}, 1, ["x"])), []
    for day in range(400):
        rows = np.zeros(288, LOGGED)
        rows["entity"], rows["time"], rows["cycle"] = 12345, day * DAY + np.arange(288) * (DAY // 288), day
        store.add(rows)
        sizes.append(store.size)
    assert max(sizes) <= 10_000
    assert (store.rows()["cycle"] >= 390).sum() == 10 * 288
    assert (np.bincount(store.rows()["cycle"] // 100) > 400).all()


def evidence_of(*runs):
    """From one Engine, whose journal has a batch a day: a run is how many batches it applied at once."""
    engine, intake, days = Engine(SETTINGS), Intake(SETTINGS), iter(DAYS)
    return [
        engine.apply([intake.route(checked(next(days), SETTINGS), 0)[0] for _ in range(run)]).evidence for run in runs
    ]


def over_the_wire(evidence, max_bytes):
    records = evidence.encode(0, max_bytes)
    assert max(map(len, records)) <= max_bytes
    return [Evidence.from_packed(*unpack(data, "evidence")) for data in records]


def observed(pieces):
    learner = Learner(SETTINGS)
    for piece in pieces:
        learner.observe(piece)
        learner = state.load(state.dump(learner, 0), SETTINGS)
    history = History(learner.replay.rows(), learner.variables, SETTINGS)
    return sum(learner.progress.new_origins.values()), len(history.cells)


def test_evidence_counts_once_across_pieces_repeats_and_restarts():
    first, second, third = evidence_of(1, 1, 1)
    _, longer = evidence_of(1, 2)
    pieces = over_the_wire(second, 100_000)
    assert len(pieces) > 2
    once = observed([first, second])
    assert observed([first, *pieces[:2], *pieces, first, *pieces]) == once
    # A replay that overlaps what was counted adds its readings, and none of its sums.
    assert observed([first, second, *over_the_wire(longer, 100_000)]) == (once[0], observed([first, second, third])[1])
    # A crash between pieces loses no reading, even if the replay comes in shorter batches.
    assert observed([first, over_the_wire(longer, 100_000)[0], second, third])[1] == observed([first, longer])[1]


def test_a_recreated_journal_is_not_taken_for_a_repeat():
    first, second = evidence_of(1, 1)
    assert observed([first, replace(second, journal=1, first=0, last=0)]) == observed([first, second])


def test_a_worker_serves_its_own_model_only_until_the_learner_has_heard_of_it(ward_model):
    learner, newer = Learner(SETTINGS), biased(ward_model, 0.01)
    learner.give(ward_model)
    old, new, frozen = (
        ActiveModel(SETTINGS, ward_model),
        ActiveModel(SETTINGS, newer),
        ActiveModel(SETTINGS.without_learning(), ward_model),
    )

    def serving():
        for worker in (old, new, frozen):
            worker.update(learner.release())
        return [worker.forecaster.name for worker in (old, new, frozen)]

    assert serving() == [ward_model.version, newer.version, ward_model.version]
    learner.give(new.unheard)
    assert serving() == [newer.version, newer.version, ward_model.version]
    assert old.unheard is new.unheard is None
    learner.pin("baseline")
    assert serving() == ["baseline"] * 3


def test_a_restored_learner_releases_the_same_and_drops_what_new_settings_outdate(ward_model):
    learner = fed(Pipeline(SETTINGS, ward_model), DAYS[0]).learner
    data = state.dump(learner, 5)
    found, expected = (own.release() for own in (state.load(data, SETTINGS), learner))
    found = load_release(dump_release(found, with_model=False), expected)
    assert (found.catalogue, found.model) == (expected.catalogue, ward_model.to_bytes())
    assert found.calibration.table.tobytes() == expected.calibration.table.tobytes()
    changed = state.load(data, make_settings("12h", ["1h"]))
    assert (changed.catalogue.serving, changed.models, changed.replay.size) == ("pretrained", {}, learner.replay.size)
    assert changed.catalogue.events[-1].action == "dropped"


def during_a_run(ward_model):
    """A day's run is under way, and the next day's readings have come since."""
    pipeline = Pipeline(SETTINGS, ward_model)
    pipeline.apply(checked(DAYS[0], SETTINGS), micros(0))
    job = pipeline.learner.next_job()
    pipeline.apply(checked(DAYS[1], SETTINGS), micros(0))
    return pipeline.learner, job


def test_a_run_lost_with_its_worker_is_done_again_on_the_same_readings_and_only_once(ward_model):
    learner, job = during_a_run(ward_model)
    restored = state.load(state.dump(learner, 5), SETTINGS)
    again = restored.next_job()
    assert (again.cycle, again.log.tobytes()) == (job.cycle, job.log.tobytes())
    for own, run in ((learner, job), (restored, again)):
        own.finish(run, jobs.run(run))
    assert restored.models[CANDIDATE] == learner.models[CANDIDATE]
    assert state.load(state.dump(restored, 5), SETTINGS).next_job().cycle == job.cycle + 1


def test_an_erasure_during_a_run_costs_no_learning_and_no_later_run_has_the_entity(ward_model):
    (learner, job), bed = during_a_run(ward_model), DAYS[0]["entity"][0]
    assert learner.erase([bed]) == [bed]
    again = state.load(state.dump(learner, 5), SETTINGS).next_job()
    learner.finish(job, jobs.run(job))
    assert CANDIDATE in learner.models
    assert [keys_of([bed])[0] in run.log["entity"] for run in (job, again, learner.next_job())] == [True, False, False]


def test_restarting_with_the_same_model_keeps_what_was_learned(ward_model):
    pipeline, learned, newer = Pipeline(SETTINGS, ward_model), biased(ward_model, 0.01), biased(ward_model, 0.02)
    promote(pipeline, learned, DAYS[0])
    for given, serving in ((ward_model, learned), (newer, newer), (ward_model, ward_model)):
        pipeline.learner.give(given)
        assert pipeline.learner.catalogue.serving == serving.version
