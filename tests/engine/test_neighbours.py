"""Neighbours and the entity table: what they add, and that partitions, later readings and faults change nothing."""

import os

import numpy as np
import polars as pl
import pytest

from helpers import assert_same_forecasts, at, checked, make_settings, messages, micros
from offbeat import Engine, Intake, Pipeline, TrainedModel, snapshot
from offbeat.backtest.running import run_backtest
from offbeat.base.arrays import keys_of
from offbeat.base.episodes import Episode
from offbeat.demo import stations
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history import History
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.intake import table_batches
from offbeat.intake.journal import JournalBatch
from offbeat.training import train
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.entities import read_entities
from offbeat_connectors.log.interface import MAX_RECORD_BYTES

TABLE, FEED = stations.table(25), stations.readings(25, 24 * 24)
STREAM = FEED.filter(pl.col("time") >= at(20 * 24))


def network_settings(path=None, count=8, **tables):
    tables |= {"entities": {"table": str(path)}} if path else {}
    tables |= {"neighbours": {"count": count}} if count else {}
    return make_settings("48h", ("1h", "3h"), training={"max_steps": 400}, **tables).without_learning()


def trained(settings):
    past = checked(FEED.filter(pl.col("time") < at(20 * 24)), settings)
    return TrainedModel.from_bytes(train(History.of(past, settings), settings).to_bytes())


@pytest.fixture(scope="module", params=["placed", "unplaced"])
def network(request, tmp_path_factory):
    TABLE.write_csv(path := tmp_path_factory.mktemp("table") / "stations.csv")
    settings = network_settings(path if request.param == "placed" else None)
    return settings, trained(settings)


def backtest(settings, model, readings, queries=None):
    return pl.concat(run_backtest(Pipeline(settings, model), checked(readings, settings), queries))


def error(forecasts):
    rows = forecasts.filter(pl.col("origin") > at(21 * 24), pl.col("entity") != "s12")
    rows = rows.join(FEED, ["entity", "time"], suffix="_actual")
    return (rows["value"] - rows["value_actual"]).abs().mean()


@pytest.fixture(scope="module")
def error_alone():
    settings = network_settings(count=0)
    return error(backtest(settings, trained(settings), STREAM))


def test_they_help_and_a_silent_or_broken_one_does_no_harm(network, error_alone):
    whole, own = error(backtest(*network, STREAM)), pl.col("entity") == "s12"
    assert whole < (0.85 if network[0].entities.table else 0.99) * error_alone
    broken, errors = own & (pl.col("time") > at(22 * 24)), []
    for value in (None, -999, 11.0, pl.col("value") * 1.8 + 32, pl.col("value") + 1e4 * (pl.col("time").dt.hour() % 2)):
        stream = STREAM.with_columns(value=pl.when(broken).then(value).otherwise("value")).drop_nulls()
        errors.append(error(backtest(*network, stream)) / whole)
    assert max(errors) < 1.03


def test_a_neighbours_later_reading_changes_no_earlier_forecast(network):
    cut, later = at(22 * 24 + 1), pl.col("time") > at(22 * 24 + 1)
    changed = STREAM.with_columns(pl.col("value") + 3 * (later & (pl.col("entity") != "s12")))
    origins = pl.datetime_range(at(22 * 24), at(22 * 24 + 3), "30m", eager=True)
    queries = pl.DataFrame({"entity": "s12", "origin": origins, "variable": "temperature", "time": at(22 * 24 + 4)})
    for asked in (None, queries):
        one, other = (backtest(*network, rows, asked).filter(entity="s12") for rows in (STREAM, changed))
        assert one.filter(pl.col("origin") <= cut).equals(other.filter(pl.col("origin") <= cut))
        assert (one["value"] - other["value"]).abs().max() > 0.1

    pipeline = Pipeline(*network)
    pipeline.feed(STREAM.filter(~later), micros(23 * 24))
    before = pipeline.engine.peek("s12", [micros(1) - micros(0)], 0).table()
    pipeline.feed(changed.filter(later, pl.col("time") < at(22 * 24 + 9), pl.col("entity") != "s12"), micros(23 * 24))
    assert pipeline.engine.peek("s12", [micros(1) - micros(0)], 0).table().equals(before)


def test_partitions_and_restarts_change_nothing_and_training_sees_the_same(network):
    (settings, model), found = network, []
    table, readings = EntityTable(TABLE if settings.entities.table else None), checked(STREAM, settings)
    for partitions in (1, 5):
        intake, forecaster, accepted = Intake(settings, partitions), Forecaster(settings, model), 0
        intake.use_table(table)
        engines = [Engine(settings, forecaster) for _ in range(partitions)]
        for engine in engines:
            engine.apply([JournalBatch.decode(*one.encode(MAX_RECORD_BYTES), 0) for one in table_batches(table, 0)])
        for rows in readings.iter_slices(700):
            for home, batch in intake.route(rows, 0).items():
                accepted += engines[home].apply([JournalBatch.decode(*batch.encode(MAX_RECORD_BYTES), 1)]).accepted
            engines = [snapshot.load(snapshot.dump(engine), settings, forecaster) for engine in engines]
        assert (accepted, sum(len(engine.entities) for engine in engines)) == (len(readings), len(TABLE))
        found.append(pl.concat(own.table() for engine in engines if (own := engine.forecast(0))))
    assert_same_forecasts(*found)

    history, origins = History.of(readings, settings), np.full(len(TABLE), micros(24 * 24 - 1))
    series = forecaster.describe(history.windows(np.arange(len(TABLE)), origins), history.variables)
    answers = forecaster.answer(series, series.at_horizons(origins, settings.forecast.horizons))
    np.testing.assert_allclose(np.sort(answers.value), found[0]["value"].sort(), rtol=1e-4)


def test_without_the_setting_no_entity_informs_another(network):
    settings, model = network
    apart = settings.model_copy(update={"neighbours": None})
    together, alone = (
        backtest(apart, model, rows).filter(entity="s12") for rows in (STREAM, STREAM.filter(entity="s12"))
    )
    assert_same_forecasts(together, alone)


def test_neighbours_are_found_across_the_date_line_and_in_one_place():
    rows = {"entity": list("abcde"), "latitude": [0, 0, 1, 0, None], "longitude": [179.9, -179.9, 179.9, 179.9, None]}
    near = EntityTable(pl.DataFrame(rows, strict=False).cast({"latitude": pl.Float64})).nearest(keys_of("aez"), 4)
    assert near.keys.tolist() == [[*keys_of("dbc"), 0], [0] * 4, [0] * 4]
    np.testing.assert_allclose(near.offsets[0, :3], [[0, 0], [22.2, 0], [0, 111.2]], atol=0.1)


def test_a_large_table_travels_in_parts_that_replace_the_old(tmp_path):
    engine, large = (
        Engine(network_settings(tmp_path)),
        stations.table(30_000).with_columns(label=pl.col("entity") + "x" * 40),
    )
    for rows in (large, TABLE):
        records = [data for one in table_batches(EntityTable(rows), 0) for data in one.encode(MAX_RECORD_BYTES)]
        assert max(map(len, records)) < MAX_RECORD_BYTES
        engine.apply([JournalBatch.decode(data, 0) for data in records])
        assert engine.outside.table.rows.sort("entity").equals(rows.sort("entity"))


def test_the_table_is_read_again_when_it_changes_unless_it_is_faulty(tmp_path, caplog):
    path, labels = tmp_path / "beds.csv", []
    path.write_text("entity,label\ns0,Bed 1\n")
    pipeline = Pipeline(network_settings(path, 0))
    for hour, text in enumerate(["entity,label\ns0,Bed 2\n", "entity,label\ns0,Bed 3\ns0,Bed 4\n", "entity\ns0\n"]):
        path.write_text(text)
        os.utime(path, (hour, hour))
        labels += [one.get("label") for one in messages(pipeline.feed(FEED.filter(entity="s0")[hour], micros(hour)))]
    assert labels == ["Bed 2", "Bed 2", None]
    assert "row 3 lists an entity again" in caplog.text


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    text = (
        "\ufeffEntity;Name;Lat;Lon;Elevation;ward\r\n007; Het Zand ;52,465;\u22124,518;1,5;A\r\n8;;;;NA;B\r\n;;;;;\r\n"
    )
    (path := tmp_path / "stations.csv").write_text(text, newline="")
    table = read_entities(path, Dialect(), 10)
    assert table.columns == ["entity", "label", "latitude", "longitude", "elevation", "ward"]
    assert table.rows() == [("007", "Het Zand", 52.465, -4.518, 1.5, "A"), ("8", None, None, None, None, "B")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("station,latitude\na,1", "no column named entity"),
        ("entity,latitude\na,1", "both latitude and longitude"),
        ("entity,latitude,longitude\na,1,", "row 2 has only one"),
        ("entity,latitude,longitude\na,1,2\nb,95,2", "row 3 has a latitude outside"),
        ("entity,latitude,longitude\na,5.2E+01,4.5\nb,1,4.5E", "row 3 has .* plain number under longitude"),
        ("entity,latitude,longitude\na,1,4.5 W", "row 2 has .* plain number under longitude"),
        ("entity,age\na,1\nb,2\nc,old", "row 4 has .* plain number under age"),
        ("entity,age\n,1", "row 2 has no entity"),
        ("entity\na\nb\nc\nd", "more rows than limits.entities"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "stations.csv").write_text(text)
    with pytest.raises(ConnectorError, match=cause):
        read_entities(path, Dialect(), 3)


def creeping(readings, entity, begins=25 * 24, ends=50 * 24):
    days = (pl.col("time") - at(begins)).dt.total_hours().clip(0) / 24
    return readings.with_columns(
        pl.col("value") + 0.15 * days * (pl.col("entity") == entity) * (pl.col("time") < at(ends))
    )


def bias_episodes(pipeline, readings):
    for day in range(60):
        today = pl.coalesce(*{"known_at"} & set(readings.columns), "time").is_between(
            at(24 * day), at(24 * day + 24), "left"
        )
        pipeline.feed(readings.filter(today), micros(24 * day + 24))
        if day == 40:
            pipeline.engine = snapshot.load(
                snapshot.dump(pipeline.engine), pipeline.settings, pipeline.engine.forecaster
            )
    return [one for one in pipeline.news if isinstance(one, Episode) and one.kind == "bias"]


def test_a_station_that_creeps_from_its_neighbours_opens_one_episode_that_ends_when_it_is_mended(tmp_path):
    TABLE.write_csv(path := tmp_path / "stations.csv")
    opened, ended = bias_episodes(Pipeline(network_settings(path)), creeping(stations.readings(25, 60 * 24), "s7"))
    assert (opened.entity, opened.variable, opened.id) == ("s7", "temperature", ended.id)
    assert micros(25 * 24) < opened.start < micros(40 * 24)
    assert micros(50 * 24) < ended.end
    assert "risen" in opened.description


def test_so_does_one_that_creeps_from_its_outside_forecast():
    tables = {"variables": {"outside_temperature": {"ahead": True}}, "entities": {"ahead_from": "region"}}
    settings, feed = (
        network_settings(count=0, **tables),
        [stations.readings(1, 60 * 24), stations.outside_forecasts(60 * 24)],
    )
    feed = pl.concat(feed, how="diagonal")
    model = train(History.of(checked(feed.filter(pl.col("time") < at(20 * 24)), settings), settings), settings)
    opened, _ = bias_episodes(Pipeline(settings, model), creeping(feed, "s0"))
    assert "its outside forecast" in opened.description
