"""Neighbours, a shared outside forecast and the entity table, across three workers on a real broker."""

import json
import time
from collections import defaultdict
from functools import partial

import polars as pl

from deployment import as_table, eventually
from helpers import assert_same_forecasts, at, checked
from offbeat import Engine, Pipeline
from offbeat.demo import stations
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history import History
from offbeat.intake.journal import JournalBatch
from offbeat.service.acknowledging import engines_have_passed
from offbeat.training import train
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.interface import Partition

TABLES = """
[forecast]
lookback = "48h"
horizons = ["1h", "3h"]
min_interval = "0s"
[training]
max_steps = 60
[entities]
table = "stations.csv"
ahead_from = "region"
[neighbours]
count = 4
[variables.outside_temperature]
ahead = true
[variables.fahrenheit]
derive = "temperature * 1.8 + 32"
"""
ARRIVAL = pl.coalesce("known_at", "time")


def test_three_workers_with_one_killed_publish_what_their_journals_imply(deployment, tmp_path):
    stations.table(16).write_csv(tmp_path / "stations.csv")
    deployment.configure(TABLES, 'snapshot_interval = "1s"\nsession_timeout = "4s"\n')
    settings, journal = deployment.settings, defaultdict(dict)
    feed = pl.concat([stations.readings(16, 400), stations.outside_forecasts(400)], how="diagonal").sort(ARRIVAL)
    model = train(History.of(checked(feed.filter(at(360) > ARRIVAL), settings), settings), settings)
    assert model.encoder.neighbours
    assert model.encoder.guidance.corrections
    model.save(tmp_path / "model")
    workers = [deployment.start("-m", tmp_path / "model", wait=False) for _ in range(3)]
    eventually(lambda: all(worker.ready() for worker in workers), "the workers")

    def copy_journal():
        for record in deployment.read(settings.topics.own("journal")):
            journal[record.partition][record.offset] = record.value
        return {Partition(settings.topics.own("journal"), number): max(held) for number, held in journal.items()}

    def has_new_table(worker, count):
        copy_journal()
        return worker.log.count("lists 16") > count

    def engines_have_read(offsets):
        copy_journal()
        return deployment.on_cluster(lambda cluster: engines_have_passed(cluster, settings.topics, offsets))

    def reached(hour):
        copy_journal()
        origins = [one["origin"] for one in deployment.latest().values()]
        return origins == [at(hour).isoformat().replace("+00:00", "Z")] * 16

    stream = feed.filter(at(360) <= ARRIVAL)
    for hour in range(360, 400, 4):
        copy_journal()
        rows = stream.filter(ARRIVAL.is_between(at(hour), at(hour + 4), "left"))
        deployment.send(json_format.encode(checked(rows, settings)), partition=0)
        if hour == 372:
            eventually(lambda: reached(375), "forecasts before the kill")
            next(worker for worker in workers if worker.metric("entities")).kill_and_wipe()
        if hour == 384:
            # It moves far away, so those that were near it each gain a new neighbour.
            moved = pl.col("latitude") - 20 * (pl.col("entity") == "s0")
            table = stations.table(16).with_columns(moved, label=pl.col("entity").replace("s0", None))
            alive = {worker: worker.log.count("lists 16") for worker in workers if worker.process.poll() is None}
            table.write_csv(tmp_path / "stations.csv")
            for worker, count in alive.items():
                eventually(partial(has_new_table, worker, count), "the new table")
            eventually(partial(engines_have_read, copy_journal()), "the new neighbours' windows")
        time.sleep(0.1)
    eventually(lambda: reached(399), "the last forecasts")

    published = [json.loads(record.value) for record in deployment.read(settings.topics.output)]
    copy_journal()
    implied, matched, final, copies = [], [], [], 0
    for records in journal.values():
        engine = Engine(settings, Forecaster(settings, model))
        assert sorted(records) == list(range(len(records)))
        for offset, data in sorted(records.items()):
            engine.apply([JournalBatch.decode(data, offset)])
            own = {
                one["entity"]: one
                for one in published
                if one["offset"] == offset and one["entity"] in engine.entities.slots
            }
            matched += own.values()
            implied += [engine.peek(name, settings.forecast.horizons, 0).table() for name in own]
        final += [engine.peek(name, settings.forecast.horizons, 0).table() for name in engine.entities.slots]
        copies += len(engine.outside.copies.entities)
    assert len(matched) == len({(one["entity"], one["offset"]) for one in published}) > 3 * 16
    pairs = zip(map(as_table, ([one] for one in matched)), implied, strict=True)
    for found, expected in pairs:
        assert_same_forecasts(found, expected)
    assert copies > 16
    assert any(JournalBatch.decode(data, 0).shares for records in journal.values() for data in records.values())

    (whole,), latest = Pipeline(settings, model).feed(stream, 2**61), deployment.latest()
    assert_same_forecasts(pl.concat(final), whole.table())
    assert (latest["s1"]["label"], "label" in latest["s0"]) == ("s1", False)
