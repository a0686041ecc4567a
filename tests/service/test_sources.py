"""Several Kafka topics, MQTT through a real Mosquitto, HTTP, and the embedded journal."""

import asyncio
import json
import signal
import stat

import pytest

from deployment import eventually
from helpers import ALERT, WARD_TOML, full_disk, make_settings, offbeat, record
from offbeat import UsageError
from offbeat.cli.onboarding.check import check
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.log.embedded import open_embedded
from offbeat_connectors.log.interface import OffsetsGone, Outgoing, Partition, Topic
from wire import HEAD, obx


def test_stations_on_mqtt_need_no_kafka_and_lose_nothing(alone, mosquitto):
    source = '[sources.weewx]\nmqtt = "weather/+/loop"\nentity = "$topic[1]"\ntime = "dateTime"\nfields = "."\n'
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in mosquitto.table.items())
    alone.configure(f'preset = "weather"\n{WARD_TOML}{source}[mqtt]\n{table}')
    listen = ["-c", "-i", "listener", "-t", "offbeat/forecasts/#"]
    mosquitto.client("sub", *listen, "-E")
    minutes = iter(range(1000))

    def report(count):
        mosquitto.send(
            "weather/roof 1/loop",
            [{"dateTime": 1772323200 + 120 * next(minutes), "outTemp_F": "68"} for _ in range(count)],
        )

    def holds(worker, count):
        eventually(lambda: worker.metric("window_readings") == count, f"{count} readings")

    worker = alone.start()
    eventually(lambda: "connected to MQTT" in worker.log, "the subscription")
    report(30)
    holds(worker, 30)
    topic, message = mosquitto.client("sub", *listen, "-v", "-C", "1").split(" ", 1)
    # That forecast is from however many readings had come by then.
    assert topic == "offbeat/forecasts/roof%201"
    assert json.loads(message) in [json.loads(one.value) for one in alone.read(alone.kafka.output)]
    present = worker.get("/api/forecast", entity="roof 1").json()
    assert present["variables"]["temperature"]["value"] == pytest.approx([20, 20], abs=0.5)
    assert "several workers need Kafka" in offbeat(alone, "run").stderr

    # These reach the worker, and cannot be stored. Had it acknowledged them, they would be gone.
    with full_disk(worker):
        report(10)
        eventually(lambda: worker.status() == "waiting for its disk", "the write to fail")
        worker.kill()
    report(10)
    worker = alone.start()
    holds(worker, 50)

    mosquitto.stop()
    eventually(lambda: worker.metric("mqtt_disconnected"), "the loss to show")
    assert worker.post(record(0, 1, entity="meanwhile")).json()["accepted"] == 1
    mosquitto.start()
    report(10)
    mosquitto.send("weather/roof 1/loop", ["junk"])
    holds(worker, 61)
    assert "meanwhile" in mosquitto.client(
        "sub", "-c", "-i", "listener", "-t", "none", "-v", "-W", "60", "-T", "offbeat/forecasts/roof%201", "-C", "1"
    )
    (letter,) = eventually(lambda: alone.read(alone.kafka.dead_letter_topic), "the dead letter")
    assert (letter.value, dict(letter.headers)["offbeat.topic"]) == (b'"junk"', b"weather/roof 1/loop")
    assert worker.stop() == 0
    assert "hush" not in worker.log
    assert "roof" not in worker.log
    assert {stat.S_IMODE(path.stat().st_mode) for path in alone.settings.state_dir.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"password": "wrong"}, "mqtt.password"),
        ({"ssl_cafile": None, "tls": True}, "not trusted"),
        ({"ssl_cafile": None}, "mqtt.tls"),
    ],
)
def test_check_says_why_mqtt_refuses(mosquitto, tmp_path, change, message):
    settings = make_settings(mqtt=mosquitto.table | change | {"input": "#"}, state_dir=tmp_path)
    with pytest.raises(UsageError, match=message):
        asyncio.run(check(settings, None, 1.5))


def test_posted_readings_and_open_alerts_survive_sigkill(alone, tmp_path):
    alone.configure(
        f'{WARD_TOML}{ALERT}[sources.monitors]\nformat = "hl7"\n[variables.HR]\naliases = ["8867-4"]\n', learning=True
    )
    worker = alone.start()
    reply = worker.post(b"[%s,%s,%s]" % (record(0, 50, "MAP", "p1"), record(0, "high"), record(0, None)))
    assert (reply.status_code, reply.json()["accepted"], reply.json()["rejected"]) == (200, 1, {"bad_value": 1})
    assert [worker.post(*given).status_code for given in ([b"{"], [b" " * 300_000])] == [422, 413]
    assert worker.post(b"", source="other").status_code == 404
    eventually(lambda: worker.get("/api/alerts").json()["historic"], "the alert")  # as its reading is old
    assert worker.post((HEAD + obx()).encode(), source="monitors").json()["accepted"] == 1
    worker.process.send_signal(signal.SIGKILL)

    (tmp_path / "later.csv").write_text(
        "entity,time,MAP\n" + "".join(f"p1,2026-03-01T{hour:02}:00Z,95\n" for hour in range(2, 23))
    )
    assert offbeat(alone, "publish", tmp_path / "later.csv").returncode == 0
    worker = alone.start()
    eventually(lambda: len(alone.read(alone.kafka.alerts_topic)) == 2, "the alert to end")
    opened, ended = (json.loads(found.value) for found in alone.read(alone.kafka.alerts_topic))
    assert (opened["id"], opened["state"], opened["rule"], ended["state"]) == (ended["id"], "open", "low", "ended")
    assert worker.get("/api/forecast", entity="p1").json()["variables"]["HR"]["value"] == pytest.approx(
        [84, 84], abs=0.5
    )
    assert "Serving pretrained, pinned" in offbeat(alone, "models", "pin").stdout


def test_embedded_topics_are_bounded_report_gaps_and_refuse_damage(tmp_path):
    async def scene():
        async with open_embedded(tmp_path) as log, log.consumer() as reader:
            await log.ensure([Topic("small", 1, {"retention.bytes": "5000"}), Topic("kept", 1)])
            await log.send(
                Outgoing(topic, b"secret-name" + bytes(939)) for topic in ("small", "kept") for _ in range(20)
            )
            await log.call(log.database.expire)
            assert await log.call(log.database.bounds) == {"small": (15, 20), "kept": (0, 20)}
            reader.assign([Partition("small", 0)])
            with pytest.raises(OffsetsGone):
                await reader.poll(0)
            for topic in ("small", "kept"):
                await log.trim(Partition(topic, 0), 20)

    asyncio.run(scene())
    assert b"secret-name" not in (tmp_path / "offbeat.sqlite").read_bytes()
    (tmp_path / "offbeat.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(ConnectorError, match="is damaged"):
        asyncio.run(scene())


def test_several_topics_and_a_pattern_each_in_its_own_format(deployment, tmp_path):
    name = deployment.name
    sources = f'[sources.hl7]\ntopic = "{name}-hl7"\nformat = "hl7"\n'
    sources += f'[sources.rest]\npattern = "{name}.*"\nformat = "influx"\n'
    deployment.configure(f'preset = "icu"\n{WARD_TOML}[input]\nentity = "$key"\n{sources}')

    def send(topic, value, key=None):
        async def act(cluster):
            await cluster.ensure([Topic(topic, 1)])
            await cluster.send([Outgoing(topic, value, key)])

        deployment.on_cluster(act)

    send(f"{name}-hl7", (HEAD + obx() + obx("8478-0", "70") + obx(value="x", time="20260301+0000")).encode())
    send(deployment.kafka.input, record(1, 97, "SpO2", "not used"), b"p1")
    shown = offbeat(deployment, "check")
    assert "2 readings of 1 entities understood" in shown.stdout
    assert "1 rejected as bad_value" in shown.stdout
    assert deployment.committed(1) == 0

    worker = deployment.start()
    send(f"{name}.later", b"m,bed=p1 RR=12 1772326800000000000")
    (tmp_path / "p1.csv").write_text("time,Temp\n2026-03-01T01:00Z,37\n")
    deployment.configure(f'{WARD_TOML}[input]\nentity = "$file"\n')
    assert offbeat(deployment, "publish", tmp_path / "p1.csv").returncode == 0
    wanted = {"HR", "MAP", "any_map", "SpO2", "RespRate", "Temp"}
    eventually(lambda: deployment.latest().get("p1", {}).get("variables", {}).keys() == wanted, "every variable")
    # The pattern matches Offbeat's own topics too, and must not read them.
    assert (worker.metric("rejected_total"), worker.metric("repeated_total")) == (1, 0)
