"""The whole service, as separate processes, through a real Apache Kafka."""

import asyncio
import json
import os
import re
import signal
import time

import polars as pl

from deployment import as_table, eventually
from helpers import WARD_TOML, assert_same_forecasts, at, frame, micros, offbeat, record
from offbeat import Pipeline, TrainedModel
from offbeat.backtest.running import run_backtest
from offbeat.demo import ward
from offbeat.history import History
from offbeat.metrics import Metrics
from offbeat.service.context import Context
from offbeat.service.ingest.intake_loop import IntakeLoop
from offbeat.service.ingest.journal_writer import MAX_BACKLOG, JournalWriter
from offbeat.service.learning.releases import ReleaseReader
from offbeat.training import train
from offbeat_connectors.columns import from_frame
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.group import Member
from offbeat_connectors.log.interface import Partition, Topic

MARKER = "patient-zx81"


def assert_ends_like_the_backtest(deployment, readings, model):
    table = pl.concat(run_backtest(Pipeline(deployment.settings, model), readings))
    expected = table.filter(pl.col("origin") == pl.col("origin").max().over("entity"))

    def settled():
        try:
            assert_same_forecasts(as_table(deployment.latest().values()), expected)
        except AssertionError:
            return False
        return True

    eventually(settled, "every entity's last forecast to equal the backtest's")


def test_readings_in_forecasts_out(deployment, ward_model, model_dir, tmp_path):
    readings = ward.readings(beds=6, hours=50, seed=5).with_columns(entity=MARKER + pl.col("entity"))
    readings.write_parquet(tmp_path / "ward.parquet")
    deployment.configure(f'log_level = "debug"\n{WARD_TOML}')
    worker = deployment.start("-m", model_dir)
    assert offbeat(deployment, "publish", tmp_path / "ward.parquet").returncode == 0
    assert_ends_like_the_backtest(deployment, from_frame(readings, None), ward_model)
    assert {message["model"] for message in deployment.latest().values()} == {ward_model.version}
    eventually(lambda: worker.metric("readings_total") == len(readings), "the readings to be counted")
    eventually(
        lambda: worker.metric("forecast_latency_seconds_count") == worker.metric("forecasts_total") > 0, "timings"
    )
    assert 0.5 < worker.metric("forecast_relative_mae", variable="HR", horizon="4h") < 1.1
    assert (
        worker.get("/api/forecast", entity=readings["entity"][-1], horizon="90m").json()["model"] == ward_model.version
    )

    bad = {
        "bad_json": b'{"entity": "' + MARKER.encode(),
        "missing_field": json.dumps({"entity": MARKER, "value": 1}).encode(),
        "bad_time": record(0, 1, entity=MARKER, time="noon"),
        "too_large": record(0, 1, entity=MARKER, padding="x" * 1_000_000),
        "clock_jump": record(100, 1, entity=MARKER),
    }
    good = [record(hour, 80, entity=MARKER) for hour in range(len(bad) + 2)]
    mixed = [one for pair in zip(good, [*bad.values(), record(0, float("nan"))], strict=False) for one in pair]
    deployment.send([*mixed, good[-1]], partition=0)
    eventually(lambda: deployment.latest().get(MARKER, {}).get("origin") == "2026-03-01T06:00:00Z", "the last reading")
    eventually(lambda: worker.metric("readings_total") == len(readings) + len(good), "the good ones to be counted")
    assert worker.metric("skipped_total", reason="missing_value") == 1
    assert [worker.metric("rejected_total", reason=reason) for reason in bad] == [1] * len(bad)
    letters = {
        dict(dead.headers)["offbeat.reason"].decode(): dead
        for dead in deployment.read(f"{deployment.name}.dead-letters")
    }
    assert letters.keys() == bad.keys()
    assert letters["bad_json"].value == bad["bad_json"]
    assert dict(letters["clock_jump"].headers)["offbeat.topic"].decode() == deployment.kafka.input
    eventually(lambda: worker.metric("consumer_lag") == 0, "the lag to clear")
    eventually(lambda: deployment.committed(4) == len(readings) + len(mixed) + 1, "offsets to pass the bad records")
    assert MARKER not in worker.get("/metrics").text
    assert worker.stop() == 0
    assert "DEBUG" in worker.log
    assert MARKER not in worker.log


def test_an_archive_beside_live_data_leaves_the_window_and_its_alert_alone_through_a_crash(deployment, tmp_path):
    rules = '[alerts.low]\nvariable = "MAP"\nbelow = 65\nwithin = "2h"\n'
    deployment.configure(WARD_TOML + rules + rules.replace("low]", "typo]").replace("MAP", "MPA"), learning=True)
    worker = deployment.start()

    def alerts():
        told = [json.loads(found.value) for found in deployment.read(deployment.kafka.alerts_topic)]
        return [(one["state"], one["cause"], one["value"]) for one in told if one.get("rule")]

    began = int(time.time() - micros(0) / 1e6) // 3600 - 18  # in hours, so that the readings are within the look-back

    def read(first, values):
        sent = [record(began + step / 2, value, "MAP") for step, value in enumerate(values, first)]
        deployment.send(sent, partition=0)
        origin = at(began + (first + len(values) - 1) / 2).strftime("%Y-%m-%dT%H:%M:%SZ")
        return eventually(lambda: (last := deployment.latest().get("a", {})).get("origin") == origin and last, origin)

    read(0, [82, 50])
    read(2, [82] * 30)
    eventually(lambda: len(alerts()) == 2, "an alert to open and end")
    read(32, [45])
    archive = [("a", began + hour, "MAP", 90 + hour % 5) for hour in range(-700, -400)]
    frame(archive).write_parquet(tmp_path / "old.parquet")
    assert offbeat(deployment, "publish", tmp_path / "old.parquet").returncode == 0
    eventually(lambda: worker.metric("archived_total") == 300, "the archive to be counted")
    eventually(lambda: worker.metric("replay_readings") == 333, "it to reach training")
    eventually(lambda: "alert typo cannot fire: no reading of MPA has arrived" in worker.log, "the rule to be named")
    assert [worker.metric("alert_rule_unable", rule=rule) for rule in ("low", "typo")] == [0, 1]

    worker.kill_and_wipe()
    worker = deployment.start()
    assert [(one["cause"], one["value"]) for one in read(33, [44])["alerts"]] == [("reading", 44)]
    assert worker.stop() == 0
    assert alerts() == [("open", "reading", 50), ("ended", "reading", 82), ("open", "reading", 45)]
    origins = [json.loads(found.value)["origin"] for found in deployment.read(deployment.kafka.output)]
    assert origins == sorted(origins)


def test_a_stop_with_the_broker_gone_fails_in_time_and_loses_no_forecast(deployment, broker):
    tables = '[forecast]\nlookback = "24h"\nhorizons = ["1h"]\nmin_interval = "1h"\n'
    deployment.configure(tables, kafka='session_timeout = "4s"\n')
    worker = deployment.start(environment={"OFFBEAT_KAFKA__STOP_TIMEOUT": "2s"})  # too short for the clean stop below
    for count in (1, 2):  # the second reading's forecast is throttled, so it is still owed
        deployment.send([record(count, count)])
        eventually(lambda count=count: worker.metric("readings_total") == count and deployment.latest(), "the reading")
    broker.process.send_signal(signal.SIGSTOP)
    try:
        assert worker.stop() == 1
    finally:
        broker.process.send_signal(signal.SIGCONT)
    assert "could not stop cleanly" in worker.log
    assert "Traceback" not in worker.log

    worker = deployment.start()
    eventually(lambda: deployment.latest()["a"]["origin"] == "2026-03-01T02:00:00Z", "the owed forecast")
    deployment.send([record(2.5, 2)])
    eventually(lambda: worker.metric("readings_total"), "one more reading")
    assert worker.metric("readings_total") == 1  # the others were replayed, and not counted again

    # A recreated input topic reuses offsets, which must not be taken for repeats.
    assert worker.stop() == 0
    deployment.on_cluster(lambda cluster: cluster._admin.delete_topics([deployment.kafka.input]))
    eventually(lambda: deployment.committed() == 0, "the old offsets to go")
    for partition in range(3):
        deployment.send([record(3 + partition, 3)], partition)
    worker = deployment.start()
    eventually(lambda: worker.metric("readings_total") == 3, "readings from the new topic")


def test_a_clean_stop_is_not_called_unclean_because_python_is_slow_to_exit(alone, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import atexit, time\natexit.register(time.sleep, 600)\n")
    worker = alone.start(environment={"PYTHONPATH": str(tmp_path)})
    assert worker.stop() == 0
    assert "could not stop cleanly" not in worker.log


def test_cold_start_reaches_a_promoted_model_which_outlives_the_worker(deployment):
    deployment.configure(WARD_TOML, learning=True)
    readings = ward.readings(beds=10, hours=24 * 12, seed=7)
    stuck = (pl.col("variable") == "HR") & pl.col("entity").str.contains("bed01") & (pl.col("time").dt.hour() >= 8)
    readings = readings.with_columns(value=pl.when(stuck).then(70).otherwise("value"), day=pl.col("time").dt.day())
    days = iter(readings.partition_by("day"))
    worker = deployment.start()

    def learn_from_a_day(worker):
        runs = worker.metric("training_runs_total")
        deployment.send(json_format.encode(from_frame(next(days), None)), partition=0)
        eventually(lambda: worker.metric("training_runs_total") > runs, "a training run")

    learn_from_a_day(worker)
    assert {message["model"] for message in deployment.latest().values()} == {"pretrained"}
    while not worker.metric("model_decisions_total", action="promoted"):
        learn_from_a_day(worker)
    eventually(lambda: not worker.metric("model_info", model="pretrained"), "the promoted model to be served")
    assert offbeat(deployment, "models", "pin").returncode == 0
    promoted = re.search(r"(\w+) +pinned +learned", offbeat(deployment, "models", "list").stdout)[1]
    alerts = [json.loads(found.value) for found in deployment.read(deployment.kafka.alerts_topic)]
    assert ("stuck", "HR", "open") in [(alert["kind"], alert["variable"], alert["state"]) for alert in alerts]
    assert worker.metric("drift_episodes_total", variable="HR", kind="stuck") >= 1

    worker.kill_and_wipe()
    worker = deployment.start()
    deployment.send([record(0, 80, entity="newcomer")])
    assert eventually(lambda: deployment.latest().get("newcomer"), "a forecast")["model"] == promoted
    eventually(lambda: worker.metric("replay_readings") > 5000, "the Learner to be restored")
    assert "there is no version" in offbeat(deployment, "models", "pin", "nonesuch").stderr
    assert f"Serving {promoted}, pinned" not in offbeat(deployment, "models", "rollback").stdout
    eventually(lambda: not worker.metric("model_info", model=promoted), "the rollback to be served")

    # A trainer that is killed shows in metrics, and forecasts go on.
    assert "not pinned" in offbeat(deployment, "models", "unpin").stdout
    deployment.send(json_format.encode(from_frame(next(days), None)), partition=0)
    os.kill(eventually(worker.trainer, "a trainer"), signal.SIGKILL)
    eventually(lambda: worker.metric("training_failures_total") == 1, "the failure to be counted")
    deployment.send([record(1, 80, entity="newcomer")])
    eventually(lambda: deployment.latest()["newcomer"]["origin"] == "2026-03-01T01:00:00Z", "another forecast")
    assert worker.stop() == 0, worker.log


def test_reimts_forecasts_and_is_fine_tuned_through_kafka(deployment, tmp_path):
    deployment.configure(f'{WARD_TOML}[model]\nname = "reimts"\n[training]\nmax_steps = 5\n', learning=True)
    readings = from_frame(ward.readings(beds=10, hours=24 * 8, seed=7), None)
    first, *days = readings.with_columns(day=pl.col("time").dt.day()).partition_by("day")
    given = train(History.of(readings[: 3 * len(first)], deployment.settings), deployment.settings)
    given.save(tmp_path / "model")
    worker = deployment.start("-m", tmp_path / "model")
    for runs, day in enumerate(days[2:]):
        deployment.send(json_format.encode(day), partition=0)
        eventually(lambda runs=runs: worker.metric("training_runs_total") > runs, "a training run")
        if worker.metric("model_decisions_total", action="promoted"):
            break
    eventually(lambda: not worker.metric("model_info", model=given.version), "the fine-tuned model to be served")
    deployment.send([record(0, 80, entity="newcomer")])
    latest = eventually(lambda: "newcomer" in deployment.latest() and deployment.latest(), "a forecast")
    release = deployment.on_cluster(lambda cluster: ReleaseReader(cluster, deployment.kafka).catch_up())
    assert given.version in {message["model"] for message in latest.values()}
    assert latest["newcomer"]["model"] == release.catalogue.serving != given.version
    assert TrainedModel.from_bytes(release.model).network.options == given.network.options
    assert (given.network.name, worker.metric("training_failures_total")) == ("reimts", 0)


def test_intake_holds_back_while_no_engine_keeps_up(deployment):
    deployment.configure(f"{WARD_TOML}[batch]\nsize = 1\n")
    kafka, total = deployment.kafka, MAX_BACKLOG + 20
    deployment.send([record(index / 100, index) for index in range(total)], partition=0)

    async def run(cluster):
        await cluster.ensure([Topic(kafka.own("journal"), 1)])
        context, stop = Context(deployment.settings, kafka, cluster, Metrics(deployment.settings), 1), asyncio.Event()
        journal = Partition(kafka.own("journal"), 0)
        async with cluster.consumer(kafka.group) as consumer, cluster.consumer(kafka.own("engine")) as engine:
            member = Member(consumer, [kafka.input], size=1, deadline=0)
            intake = IntakeLoop(context, member, JournalWriter(context))
            running = asyncio.create_task(member.run(intake, stop))
            await asyncio.to_thread(eventually, lambda: member.joined and consumer.paused(), "intake to pause")
            held_at = sum(intake.positions.values())
            engine.assign([journal])
            await engine.commit({journal: held_at})
            await asyncio.to_thread(eventually, lambda: sum(intake.positions.values()) == total, "intake to resume")
            stop.set()
            await running
        return held_at

    assert deployment.on_cluster(run) == MAX_BACKLOG + 1
    assert deployment.committed() == total
