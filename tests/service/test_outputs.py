"""Webhooks, retained MQTT messages, Home Assistant's discovery, and FHIR."""

import asyncio
import json
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import jinja2
import msgspec
import pytest
from fhir.resources.R4B.bundle import Bundle
from standardwebhooks import Webhook

from deployment import HTTP, eventually
from helpers import ALERT, EPOCH, WARD_TOML, at, offbeat, record
from local_kafka import free_port
from offbeat.base.durations import DAY
from offbeat.service import erasures
from offbeat.service.context import wall_clock
from offbeat.service.outputs.mqtt_messages import MqttMessages
from offbeat.service.storage import open_used_log
from offbeat.service.topics import ensure_topics
from offbeat_connectors.log.database import Database
from offbeat_connectors.log.interface import Outgoing, Partition, Record
from others import web_server
from wire import read

SECRET = "whsec_b2ZmYmVhdCB0ZXN0IGtleSBvbmx5ISEh"


def live(value, entity, variable="MAP"):
    """A reading of this moment."""
    return record((datetime.now(UTC) - EPOCH) / timedelta(hours=1), value, variable, entity)


def close(entity):
    return json.dumps({"entity": entity, "time": datetime.now(UTC).isoformat(), "close": True}).encode()


def mqtt_table(mosquitto):
    return "[mqtt]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in mosquitto.table.items())


def by_entity(taken):
    return sorted(taken, key=lambda one: one[0])


def test_alerts_arrive_in_order_and_signed_whatever_other_receivers_do(alone):
    taken, tries, late_port = {"/good": [], "/late": []}, Counter(), free_port()

    def receive(request):
        alert = json.loads(request.body)
        tries[request.path] += 1
        if request.path == "/hangs":
            time.sleep(3)
            return request.wfile.write(b"not HTTP") and None
        if alert["entity"] == "poison":
            return 400, {}
        if request.path == "/good":
            Webhook(SECRET).verify(request.body, dict(request.headers))
            if tries["/good"] % 3 == 0:
                return 503, b"\xff"
        taken[request.path].append((alert["entity"], alert["state"]))
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 5_000_000)  # a reply need not be sensible

    with web_server(receive) as url:
        hooks = {"good": f'{url}/good"\nwebhook_secret = "{SECRET}', "hangs": f"{url}/hangs"}
        hooks["late"] = f"http://user:hush-11@127.0.0.1:{late_port}/late"
        alone.configure(
            WARD_TOML + "".join(f'{ALERT.replace("low", name, 1)}webhook = "{hook}"\n' for name, hook in hooks.items())
        )
        worker, expected = alone.start(), []
        for name in ("a", "poison", "b"):
            worker.post(live(50, name))
            worker.post(close(name))
            expected += [(name, "open"), (name, "ended")] * (name != "poison")
        eventually(lambda: by_entity(taken["/good"]) == expected, "the good receiver's alerts")
        assert worker.metric("webhook_failures_total", rule="good") > 0
        eventually(lambda: worker.metric("webhook_delay_seconds", rule="late") > 0, "the delay to show")
        assert "hush" not in worker.log
        worker.kill()
        with web_server(receive, late_port):
            worker = alone.start()
            eventually(lambda: by_entity(taken["/late"]) == expected, "those that waited through a crash")
        assert by_entity(dict.fromkeys(taken["/good"])) == expected
        assert "Traceback" not in worker.log


def test_a_new_webhook_gets_what_is_open_and_not_the_past(alone):
    alone.configure(WARD_TOML + ALERT)
    worker, taken = alone.start(), []
    worker.post(b"[%s,%s,%s]" % (live(50, "past"), close("past"), live(50, "present")))
    assert worker.stop() == 0
    with web_server(lambda request: taken.append(json.loads(request.body)["entity"]) or (204, b"")) as url:
        alone.configure(f'{WARD_TOML}{ALERT}webhook = "{url}"\n')
        alone.start().post(live(50, "next"))
        eventually(lambda: len(taken) > 1, "alerts")
    assert taken == ["present", "next"]


def test_an_alert_that_outlasts_its_topics_records_still_reaches_alertmanager_after_a_restart(alone):
    taken = []
    with web_server(lambda request: taken.extend(json.loads(request.body)) or (200, b"")) as url:
        alone.configure(f'{WARD_TOML}{ALERT}webhook = "{url}/api/v2/alerts"\n[audit]\nkeep = "1ms"\n')
        (worker := alone.start()).post(live(50, "a"))
        first = eventually(lambda: taken, "the opening")[0]
        assert worker.stop() == 0
        taken.clear()
        alone.on_cluster(lambda log: log.call(log.database.expire))
        assert not alone.read(alone.kafka.alerts_topic)
        alone.start()
        eventually(lambda: taken, "the alert")
    assert (taken[0]["labels"], taken[0]["startsAt"]) == (first["labels"], first["startsAt"])


def erase(worker, entity):
    return HTTP.post(f"http://127.0.0.1:{worker.port}/api/erase", params={"entity": entity}, timeout=120).json()


def test_a_receiver_that_was_down_during_an_erasure_gets_ends_and_nothing_new_even_after_a_crash(alone):
    taken, refused, down = [], [], False

    def receive(request):
        (refused if down else taken).append(json.loads(request.body))
        return 503 if down else 204, b""

    with web_server(receive) as url:
        alone.configure(f'{WARD_TOML}{ALERT}webhook = "{url}"\n')
        (worker := alone.start()).post(live(50, "told"))
        eventually(lambda: taken, "the first alert")
        down = True
        worker.post(live(50, "untold"))
        eventually(lambda: refused, "a try at the second")
        for receipt in (erase(worker, name) for name in ("told", "untold")):
            assert receipt["found"]
            assert any("receiver that is down" in line for line in receipt["out_of_reach"])
        worker.kill()
        down = False
        alone.start()
        eventually(lambda: len({one["id"] for one in taken if one["end"]}) == 2, "both ends")
    assert [one["entity"] for one in taken if not one["end"]] == ["told"]


def test_an_erasure_clears_a_renamed_rules_topic_and_does_not_wait_for_ever_for_mqtt(alone, mosquitto):
    table = mqtt_table(mosquitto)
    alone.configure(WARD_TOML + ALERT + table)
    (worker := alone.start()).post(b"[%s,%s]" % (live(50, "a"), live(50, "b")))
    eventually(lambda: len(retained(mosquitto)) == 4, "retained messages")
    assert worker.stop() == 0
    alone.configure(WARD_TOML + ALERT.replace("low", "renamed", 1) + table)
    worker = alone.start()
    assert "retained MQTT messages" in erase(worker, "a")["erased"]
    assert {topic[-1] for topic in retained(mosquitto)} == {"b"}
    mosquitto.stop()
    assert any("MQTT" in line for line in erase(worker, "b")["out_of_reach"])
    assert not alone.latest()
    mosquitto.start()
    eventually(lambda: not retained(mosquitto), "the broker to be told once it is back")


def test_a_dead_letter_is_of_the_entities_that_it_names_whatever_its_values_spell(alone):
    alone.configure(WARD_TOML)
    worker, merge = alone.start(), json.dumps({"entity": "t", "time": "noon", "merge_into": "100234"}).encode()
    for sent in (record(0, "100234 or so", entity="555001"), record(0, "junk", entity="100234-2"), merge):
        worker.post(sent)
    erase(worker, "100234")
    assert [json.loads(one.value)["entity"] for one in alone.read(alone.kafka.dead_letter_topic)] == [
        "555001",
        "100234-2",
    ]


def retained(mosquitto):
    try:
        listing = mosquitto.client("sub", "-t", "#", "-v", "--retained-only", "-W", "1")
    except subprocess.CalledProcessError as timeout:
        listing = timeout.stdout
    return {topic: json.loads(text) for topic, text in (line.split(" ", 1) for line in listing.splitlines())}


def test_mqtt_keeps_each_entitys_state_for_home_assistant_until_it_is_erased(alone, mosquitto):
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in mosquitto.table.items())
    alone.configure(
        f'{WARD_TOML}{ALERT}[variables.MAP]\nunit = "mmHg"\n[mqtt]\n{table}input = "#"\ndiscovery = "homeassistant"\n'
    )
    worker, odd = alone.start(), 'it\'s {{ 7 }} "é" 🌱'
    sent = live(50, "bed/1"), live(0.003, "bed/1", odd), live(90, "b")
    sent += (record(0, 50, "MAP", "past"),)
    worker.post(b"[%s]" % b",".join(sent))
    kept = eventually(lambda: len(found := retained(mosquitto)) == 7 and found, "retained messages")
    assert kept["offbeat/rules/low/bed%2F1"]["state"] == "open"
    states = {}
    for config in (own for topic, own in kept.items() if topic.startswith("homeassistant/device/")):
        assert config["origin"]["name"]
        for part in config["components"].values():
            template = jinja2.Template(part["value_template"], undefined=jinja2.StrictUndefined)
            shown = template.render(value_json=kept[part["state_topic"]])
            assert template.render() == "None"  # as for the empty message of an erasure
            states[config["device"]["name"], part["name"]] = shown, part.get("unit_of_measurement")
    assert [states[name, "low"][0] for name in ("bed/1", "b", "past")] == ["ON", "OFF", "OFF"]
    assert [one["historic"] for one in kept["offbeat/forecasts/past"]["alerts"]] == [True]
    assert [topic for topic in kept if topic.startswith("offbeat/rules/")] == ["offbeat/rules/low/bed%2F1"]
    assert (float(states["b", "MAP in 4h"][0]), states["b", "MAP in 4h"][1]) == (pytest.approx(90, abs=5), "mmHg")
    assert float(states["bed/1", f"{odd} in 1h"][0]) == pytest.approx(0.003, rel=0.2)

    receipt = erase(worker, "bed/1")
    assert "retained MQTT messages" in receipt["erased"]
    assert len(left := retained(mosquitto)) == 4
    assert "bed" not in json.dumps(left)
    assert not worker.metric("rejected_total")


def test_a_home_assistant_device_follows_the_rules_and_lapses_once_forecasts_stop(alone):
    mqtt = '[mqtt]\ndiscovery = "homeassistant"\n'
    alone.configure(WARD_TOML + ALERT + mqtt)
    messages = MqttMessages(alone.settings, alone.settings.mqtt)

    def announced(hours):
        forecast = Record("forecasts", 0, 0, hours * 3_600_000, b"a", b'{"entity": "a", "variables": {}}', [])
        return [one for one in messages.of_forecast(forecast) if one.topic.startswith("homeassistant/")]

    assert [[one.seconds for one in announced(hours)] for hours in (0, 3, 4)] == [[8 * 3600], [], [8 * 3600]]
    alone.configure(f'{WARD_TOML}[alerts.quiet]\nsilent_for = "10m"\n{mqtt}')
    messages.use(alone.settings)
    quiet, removed = json.loads(announced(5)[0].payload)["components"].values()
    assert removed == {"platform": "binary_sensor"}
    assert quiet["state_topic"] == "offbeat/rules/quiet/a"
    template = jinja2.Template(quiet["value_template"], undefined=jinja2.StrictUndefined)
    assert [template.render(value_json={"state": state}) for state in ("open", "ended")] == ["ON", "OFF"]


@pytest.mark.parametrize("journal", ["alone", "deployment"])
def test_an_entity_that_still_reports_loses_only_what_came_before_its_erasure(journal, request, mosquitto, tmp_path):
    running, taken = request.getfixturevalue(journal), []

    def learner_snapshots():
        topic = Partition(running.kafka.own("learner-snapshots"), 0)
        return running.on_cluster(lambda log: log.bounds([topic]))[topic].stop

    with web_server(lambda request: taken.append(json.loads(request.body)) or (204, b"")) as url:
        running.configure(f'{WARD_TOML}{ALERT}webhook = "{url}"\n{mqtt_table(mosquitto)}', kafka="")
        worker = running.start()
        for sent in (live(51, "stay-17"), b"{stay-17 cut short", b"{stay-170 cut short"):
            worker.post(sent)
        eventually(lambda: len(retained(mosquitto)) == 2, "the first forecast and alert")
        before = learner_snapshots()
        mosquitto.stop()  # for which the erasure waits, after its cut
        with ThreadPoolExecutor(1) as pool:
            erasing = pool.submit(erase, worker, "stay-17")
            eventually(lambda: any(one["end"] for one in taken), "the first alert's end")
            eventually(lambda: learner_snapshots() > before, "the step after the cut")
            worker.post(live(42, "stay-17"))
            eventually(lambda: len(taken) == 3, "the next alert")
            mosquitto.start()
            receipt = erasing.result()
        assert receipt["finished"] > taken[-1]["issued_at"]
        kept = eventually(lambda: len(found := retained(mosquitto)) == 2 and "51.0" not in str(found) and found, "MQTT")
    assert [(one["notice"], one["value"]) for one in taken] == [("opened", 51), ("ended", None), ("opened", 42)]
    assert kept["offbeat/rules/low/stay-17"]["id"] == taken[-1]["id"]
    assert worker.get("/api/forecast", entity="stay-17", at=receipt["finished"]).json()["alerts"][0]["value"] == 42

    def exported(what):
        assert offbeat(running, "export", what, "-o", tmp_path / "out.jsonl").returncode == 0
        return list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))

    assert exported("alerts") == taken[-1:]
    assert [one["record"] for one in exported("dead-letters")] == ["{stay-170 cut short"]


def test_a_receipt_is_kept_for_as_long_as_a_topic_has_records_from_before_it(alone):
    async def a_year_later(cluster):
        await ensure_topics(cluster, alone.settings)
        home, forecasts = erasures.receipts_in(alone.kafka), Partition(alone.kafka.output, 0)
        assert (await cluster.configs(home.topic))["retention.ms"] == "-1"
        await cluster.send([Outgoing(forecasts.topic, b"{}", b"a")])
        mark = (await erasures.Erased.read(cluster, alone.settings)).fingerprint("a")
        for number, days in (("first", 0), ("later", 360)):
            finished = datetime.now(UTC) + timedelta(days)
            receipt = erasures.Receipt(number, finished, True, 1, [], [], [mark] if number == "first" else [])
            await cluster.send([Outgoing(home.topic, msgspec.json.encode(receipt))])
        for hidden in (True, False):
            erased = await erasures.Erased.read(cluster, alone.settings)
            await erased.trim(cluster, alone.kafka, wall_clock() + 365 * DAY)
            erased = await erasures.Erased.read(cluster, alone.settings)
            assert (erased.hides("a", 0), "later" in erased.receipts) == (hidden, True)
            await cluster.trim(forecasts, 1)

    alone.on_cluster(a_year_later)


def test_the_erase_command_leaves_the_embedded_journals_checkpoints_to_the_worker(alone, monkeypatch):
    alone.configure(WARD_TOML)
    alone.start().post(record(0, 70, entity="patient-5"))
    for method in ("scrub", "rewrite"):
        monkeypatch.delattr(Database, method)

    async def as_the_command_does():
        async with open_used_log(alone.settings) as log:
            assert await log.call(lambda: log.database._sql.execute("PRAGMA wal_autocheckpoint").fetchone()) == (0,)
            return await erasures.erase(log, alone.kafka, "patient-5", 120)

    assert asyncio.run(as_the_command_does())[1].found
    assert not any(b"patient-5" in path.read_bytes() for path in alone.settings.state_dir.iterdir())


def test_forecasts_as_fhir_are_valid_and_are_never_read_back(deployment):
    deployment.configure(f'preset = "icu"\n{WARD_TOML}', kafka=f'fhir = "{deployment.name}-fhir"\n')
    worker = deployment.start()
    worker.post(record(0, 70, "HR", "p1"))
    (sent,) = eventually(lambda: deployment.read(deployment.kafka.fhir), "a bundle")
    asked = worker.get("/api/forecast", entity="p1", origin=at(0).isoformat(), format="fhir")
    assert asked.json() == json.loads(sent.value)
    first, _ = (entry.resource for entry in Bundle.model_validate_json(sent.value).entry)
    (message,) = deployment.latest().values()
    assert (float(first.valueQuantity.value), first.effectiveDateTime) == (
        message["variables"]["HR"]["value"][0],
        at(1),
    )
    assert read(sent.value, preset="icu", format="fhir") == ([], {"own_forecast": 2})
    rows = worker.get("/api/forecast", entity="p1", format="rows").json()
    assert [(row["variable"], row["time"], row["upper"]) for row in rows] == [
        ("HR", time, pytest.approx(upper))
        for time, upper in zip(message["times"], message["variables"]["HR"]["upper"], strict=True)
    ]
