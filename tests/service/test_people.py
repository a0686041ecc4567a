"""Acknowledging alerts and changing rules, in a running service."""

import json
import multiprocessing
import os
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from deployment import HTTP, eventually
from helpers import ALERT, WARD_TOML, full_disk, offbeat, record
from offbeat.service.learning.trainer import _start_deaf_to_hangups

HOSTILE = "=1+1 <b>\x1b[2J"
HIGH = '[alerts.high]\nvariable = "HR"\nabove = 130\nwithin = "1h"\n'


def reading(value, variable="MAP", entity="a", days_ago=0, **more):
    taken = datetime.now(UTC) - timedelta(days=days_ago)
    return record(0, value, variable, entity, time=taken.isoformat(), **more)


def acknowledge(worker, alert, **request):
    return HTTP.post(f"http://127.0.0.1:{worker.port}/api/alerts/{alert}/acknowledge", **request)


def open_alerts(worker):
    return {(one["rule"], one["entity"]): one for one in worker.get("/api/alerts").json()["open"]}


def published(deployment):
    messages = [json.loads(found.value) for found in deployment.read(deployment.kafka.alerts_topic)]
    return list({(one["id"], one["sequence"]): one for one in messages if one.get("rule")}.values())


def test_any_worker_and_the_command_line_acknowledge_an_alert_into_the_audit(deployment, tmp_path):
    deployment.configure(WARD_TOML + ALERT, 'session_timeout = "20s"\n')
    workers = [deployment.start(wait=False), deployment.start(wait=False)]
    eventually(lambda: all(one.ready() for one in workers), "both workers")
    eventually(lambda: workers[0].get("/api/overview").json().get("workers") == 2, "the partitions to be shared")
    deployment.send([reading(40, entity="a"), reading(40, entity="b"), reading(40, entity="old", days_ago=30)])
    eventually(lambda: len(published(deployment)) == 3 and len(open_alerts(workers[0])) == 2, "the alerts")
    first, second = (open_alerts(workers[0])["low", name]["id"] for name in "ab")

    silenced = acknowledge(workers[0], first, json={"by": "Sam", "for": "30m"}).json()
    assert (silenced["id"], silenced["notice"], silenced["acknowledged_by"]) == (first, "acknowledged", "Sam")
    issued_at, until = (datetime.fromisoformat(silenced[name]) for name in ("issued_at", "silenced_until"))
    assert until - issued_at == timedelta(minutes=30)
    assert acknowledge(workers[1], first, params={"by": "Ana"}).json()["acknowledged_by"] == "Ana"
    assert acknowledge(workers[1], "0" * 16, params={"by": "Ana"}).status_code == 404

    assert offbeat(deployment, "alerts", "acknowledge", second, "--by", HOSTILE, "--for", "1h").returncode == 0
    deployment.send([reading(None, None, "a", close=True)])
    eventually(lambda: len(open_alerts(workers[0])) == 1, "the close")
    ended = acknowledge(workers[0], first, params={"by": "Ana"})
    assert (ended.status_code, "closed" in ended.json()["detail"]) == (409, True)

    listed = offbeat(deployment, "alerts").stdout.splitlines()
    assert listed[0] == f"{second}  warning  low  b"
    assert listed[2].startswith(r"  Acknowledged by =1+1 <b>\x1b[2J, and silenced until ")
    assert len(listed) == 3
    assert offbeat(deployment, "export", "alerts", "-o", tmp_path / "alerts.csv").returncode == 0
    audit = pl.read_csv(tmp_path / "alerts.csv").filter(notice="acknowledged")
    assert audit["acknowledged_by"].to_list() == ["Sam", "Ana", "'" + HOSTILE]
    assert audit["silenced_until"].str.to_datetime(time_zone="UTC").to_list()[:2] == [until, None]

    def total(name, **labels):
        return sum(worker.metric(name, **labels) for worker in workers)

    eventually(lambda: total("alerts_open") == 1, "the gauge")
    assert (total("alerts_total"), total("alert_notices_total", rule="low", notice="acknowledged")) == (2, 3)


def test_rules_change_in_a_running_service_and_outlast_an_outage(alone, tmp_path):
    (table := tmp_path / "beds.csv").write_text("entity,alerts.low\na,80\nb,\n")
    alone.configure(f'{WARD_TOML}{ALERT}[entities]\ntable = "{table}"\n')
    worker = alone.start(wait=False)
    config = worker.folder.with_suffix(".toml")
    eventually(lambda: "page, metrics" in worker.log or hang_up_once_ignored(worker), "start-up")
    eventually(worker.ready, "the worker")
    worker.post(b"\n".join([reading(70), reading(140, "HR", "a"), reading(140, "HR", "b")]))
    low = eventually(lambda: open_alerts(worker).get(("low", "a")), "the first alert")

    config.write_text(alone.config + "[alerts.")
    worker.process.send_signal(signal.SIGHUP)
    eventually(lambda: worker.metric("alert_rules_faulty"), "the fault")
    assert "not valid TOML" in worker.get("/api/health").json()["rules_faults"][0]

    table.write_text("entity,alerts.low,alerts.high\na,80,200\nb,,\n")
    eventually(lambda: worker.metric("entity_table_faulty"), "the column with no rule")
    config.write_text("seed = 1\n" + alone.config + HIGH)
    eventually(lambda: worker.metric("alerts_open", rule="high"), "the new rule")
    assert (worker.metric("alert_rules_faulty"), worker.metric("entity_table_faulty")) == (0, 0)
    assert "need a restart: seed" in worker.log
    assert worker.log.count("forecasting to") == 1

    eventually(lambda: b"high" in b"".join(one.value for one in alone.read(alone.kafka.own("snapshots"))), "a snapshot")
    with full_disk(worker):
        table.write_text(table.read_text() + "e,,\n")  # which it cannot journal
        eventually(lambda: worker.status() == "waiting for its disk", "the outage")
    eventually(worker.ready, "the recovery")
    worker.post(reading(140, "HR", "c"))
    eventually(lambda: ("high", "c") in open_alerts(worker), "the new rule, after the outage")
    worker.process.send_signal(signal.SIGHUP)
    shown = offbeat(alone, "alerts", "acknowledge", low["id"], "--by", "Sam")
    assert (shown.returncode, shown.stdout.splitlines()[-1]) == (0, "  Acknowledged by Sam.")
    assert worker.stop() == 0

    table.write_text("entity,alerts.low,alerts.high\n")  # caught by a restart as it is being written
    alone.config_file.write_text(config.read_text())
    worker = alone.start()
    worker.post(reading(140, "HR", "d"))
    eventually(lambda: ("high", "d") in open_alerts(worker), "an alert after the restart")
    assert open_alerts(worker)["low", "a"]["below"] == 80
    eventually(lambda: len(published(alone)) >= 5, "its message")
    assert [(one["rule"], one["entity"], one["notice"]) for one in published(alone)] == [
        ("low", "a", "opened"),
        ("high", "b", "opened"),
        ("high", "c", "opened"),
        ("low", "a", "acknowledged"),
        ("high", "d", "opened"),
    ]


def hang_up_once_ignored(worker):
    """Sends SIGHUP, unless the interpreter itself is still starting."""
    if "pydantic" in Path(f"/proc/{worker.process.pid}/maps").read_text():
        worker.process.send_signal(signal.SIGHUP)
    assert worker.process.poll() is None, worker.log


def test_the_trainer_outlives_a_hangup_from_its_first_moment():
    process = multiprocessing.get_context("spawn").Process(target=signal.raise_signal, args=(signal.SIGHUP,))
    _start_deaf_to_hangups(process)
    os.kill(process.pid, signal.SIGHUP)
    process.join()
    assert process.exitcode == 0
    assert signal.SIGHUP not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
