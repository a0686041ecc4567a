"""Readings ahead: when each issue counts, and what correcting an outside forecast gains."""

import numpy as np
import polars as pl
import pytest

from helpers import assert_same_forecasts, at, checked, make_settings, messages, micros, record
from offbeat import Engine, Intake, Pipeline, TrainedModel, UsageError, snapshot
from offbeat.backtest.running import run_backtest
from offbeat.cli.inputs import spooled
from offbeat.demo import stations
from offbeat.history import History
from offbeat.training import train
from offbeat.windows.grid import GUIDANCE
from offbeat_connectors.formats import json as json_format

TABLES = {"variables": {"outside_temperature": {"ahead": True}}, "entities": {"ahead_from": "region"}}
SETTINGS = make_settings("48h", ("1h", "12h"), training={"max_steps": 20}, **TABLES)
FROZEN, TRAINED_UNTIL = SETTINGS.without_learning(), at(20 * 24)
FEED = pl.concat([stations.readings(1, 28 * 24), stations.outside_forecasts(28 * 24)], how="diagonal")
ARRIVAL = pl.coalesce("known_at", "time")
STREAM = FEED.filter(ARRIVAL >= TRAINED_UNTIL)


@pytest.fixture(scope="module")
def model():
    past = checked(FEED.filter(ARRIVAL < TRAINED_UNTIL), SETTINGS)
    return TrainedModel.from_bytes(train(History.of(past, SETTINGS), SETTINGS).to_bytes())


def backtest(model, readings, queries=None, settings=FROZEN):
    return pl.concat(run_backtest(Pipeline(settings, model), checked(readings, settings), queries))


def judged(forecasts):
    rows = forecasts.join(FEED.select("entity", "time", actual="value"), ["entity", "time"])
    rows = rows.filter(pl.col("origin") > at(21 * 24), pl.col("time") - pl.col("origin") > pl.duration(hours=1))
    miss, inside = pl.col("value") - pl.col("actual"), pl.col("actual").is_between("lower", "upper")
    return rows.select(
        miss=miss.abs().mean(), inside=inside.mean(), width=(pl.col("upper") - pl.col("lower")).mean()
    ).row(0)


def test_it_beats_both_the_model_and_the_outside_forecast_and_falls_back_to_the_model(model):
    guided, absent = (backtest(model, rows) for rows in (STREAM, STREAM.filter(entity="s0")))
    raw = STREAM.filter(entity="region").join(FEED.filter(entity="s0"), "time")
    miss, coverage, width = judged(guided)
    assert miss < 0.4 * min(judged(absent)[0], (raw["value"] - raw["value_right"]).abs().mean())
    assert (coverage > 0.8, width < 0.5 * judged(absent)[2]) == (True, True)
    assert set(guided["entity"]) == {"s0"}
    plain = make_settings("48h", ("1h", "12h"), learning={"enabled": False})
    assert_same_forecasts(absent, backtest(model, STREAM.filter(entity="s0"), settings=plain))


def test_it_fades_out_past_the_last_issues_end_and_a_wild_issue_is_not_believed(model):
    own, last_issue = STREAM.filter(entity="s0"), STREAM.filter(known_at=at(22 * 24))
    times = pl.datetime_range(at(22 * 24 + 28), at(22 * 24 + 34), "10m", eager=True)
    queries = pl.DataFrame({"entity": "s0", "origin": at(22 * 24 + 24), "variable": "temperature", "time": times})
    late, absent, wild = (
        backtest(model, pl.concat([own, issue]), queries)
        for issue in (last_issue, last_issue.clear(), last_issue.with_columns(value=-999.0))
    )
    width = late["upper"] - late["lower"]
    assert width[0] < 0.6 * width[-1]
    assert width.diff().abs().max() < 0.1 * width[-1]
    assert_same_forecasts(late[-1:], absent[-1:])
    assert_same_forecasts(wild, absent)


@pytest.mark.parametrize("learning", [False, True])
@pytest.mark.parametrize("asked", [False, True])
def test_a_later_issue_changes_no_earlier_forecast(model, learning, asked):
    """Issues come ten minutes after the hour, and so within a backtest's period."""
    stream = STREAM.filter(at(25 * 24) > ARRIVAL).with_columns(pl.col("known_at") + pl.duration(minutes=10))
    cut, origins = at(24 * 24 + 6), stream.filter(entity="s0").select("entity", "variable", origin="time")
    queries = origins.with_columns(time=pl.col("origin") + pl.duration(hours=5)) if asked else None
    changed = stream.with_columns(pl.col("value") + 2 * (pl.col("known_at") > cut).fill_null(False))
    one, other = (backtest(model, rows, queries, SETTINGS if learning else FROZEN) for rows in (stream, changed))
    earlier = pl.col("origin") <= cut
    assert one.filter(earlier).equals(other.filter(earlier))
    assert (one.filter(~earlier)["value"] - other.filter(~earlier)["value"]).abs().head(2).max() > 0.3


def issue(hours, value, known=None, entity="a", **extra):
    return record(
        hours,
        value,
        "outside_temperature",
        entity,
        **extra | ({} if known is None else {"known_at": at(known).isoformat()}),
    )


def test_training_and_an_engine_see_each_issue_from_when_it_was_known():
    records = [issue(9, 1, 0), issue(9, 3, 6), issue(9, 2, 3), issue(8, 7, 0), issue(8, None, 5, retract=True)]
    records += [issue(9, 50, 0, "region"), *(record(hour, 1) for hour in (0, 1))]
    intake, engine, slot = Intake(SETTINGS), Engine(SETTINGS), np.array([0])
    readings = intake.check(intake.decode(records), micros(1)).readings
    assert engine.apply([intake.route(readings, micros(1))[0]]).accepted == len(records)
    engine, history = snapshot.load(snapshot.dump(engine), SETTINGS), History.of(readings, SETTINGS)
    assert (list(engine.entities.slots), engine.entities.table["clock"].tolist()) == (["a"], [micros(1)])
    for hour, expected in {1: [7, 1], 3: [7, 2], 5.5: [2], 6: [3]}.items():
        origin = np.array([micros(hour)])
        for windows in (history.windows(slot, origin), engine.outside.around(engine.store.cut(slot, origin), slot)):
            assert windows.outside[GUIDANCE].rows["value"].tolist() == expected


def test_live_an_issue_counts_from_its_arrival_and_brings_a_new_forecast(model):
    pipeline, now = Pipeline(SETTINGS, model), micros(22 * 24)
    [first] = messages(pipeline.feed(STREAM.filter(at(22 * 24) >= ARRIVAL), now))
    newer = STREAM.filter(known_at=at(22 * 24)).drop("known_at").with_columns(pl.col("value") + 2)
    [second] = messages(pipeline.feed(newer, now + 1))
    assert first["origin"] == second["origin"]
    assert second["variables"]["temperature"]["value"][1] - first["variables"]["temperature"]["value"][1] > 1
    stored = pipeline.learner.replay.rows()[-len(newer) :]
    assert set(stored["time"] + stored["delay"]) == {now + 1}


def test_old_issues_are_dropped_and_an_outside_forecast_keeps_no_entity_alive():
    pipeline = Pipeline(FROZEN)
    for day in range(12):
        rows = FEED.filter(ARRIVAL.is_between(at(24 * day), at(24 * day + 24), "left"))
        rows = rows.filter(entity="region") if day > 6 else rows
        pipeline.feed(rows.with_columns(entity=pl.lit("s0")), micros(24 * day + 24))
        if day == 6:
            assert sum(map(len, pipeline.engine.outside.ahead.issues.values())) < 250
    assert len(pipeline.engine.entities) == 0


def test_it_is_learned_from_the_stream_alone():
    settings = make_settings("48h", ("1h", "12h"), training={"max_steps": 20}, learning={"every": "3d"}, **TABLES)
    stream = FEED.filter(at(11 * 24) < ARRIVAL)
    assert judged(backtest(None, stream, None, settings))[0] < 0.5 * judged(backtest(None, stream))[0]


def read(path, settings=SETTINGS):
    with spooled(path, settings, Intake(settings).check) as spool:
        return pl.concat(spool.in_order_of_arrival()).select("entity", "time", "variable", "value", "known_at")


def test_every_kind_of_file_gives_known_at_and_one_without_it_is_refused(tmp_path):
    rows = FEED.filter(at(13) > ARRIVAL)
    rows.write_parquet(tmp_path / "long.parquet")
    rows.write_csv(tmp_path / "long.csv")
    rows.pivot("variable", index=["entity", "time", "known_at"]).write_csv(tmp_path / "wide.csv")
    (tmp_path / "own.jsonl").write_bytes(b"\n".join(json_format.encode(checked(rows, SETTINGS))))
    rows.pivot("variable", index=["entity", "time", "known_at"]).write_ndjson(tmp_path / "wide.jsonl")
    for path in sorted(tmp_path.iterdir()):
        assert read(path).sort(pl.all()).equals(rows.sort(pl.all())), path.name
    rows.drop("known_at").write_csv(tmp_path / "undated.csv")
    with pytest.raises(UsageError, match=r"row 15 gives outside_temperature, .* no known_at"):
        read(tmp_path / "undated.csv")


def test_an_ordinary_reading_is_used_only_from_its_known_at():
    own = stations.readings(1, 30).with_columns(known_at=pl.col("time") + pl.duration(minutes=90))
    queries = pl.DataFrame({"entity": "s0", "origin": at(20), "variable": "temperature", "time": [at(21)]})
    assert_same_forecasts(backtest(None, own, queries), backtest(None, own[:19].drop("known_at"), queries))
    window = History.of(checked(own, SETTINGS), SETTINGS).windows(np.array([0]), np.array([micros(20)]))
    assert window.cells["time"].max() == micros(18)
