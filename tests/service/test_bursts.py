"""MQTT and HTTP under bursts and refusals."""

import asyncio
import getpass
import json
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from deployment import HTTP, eventually
from helpers import ALERT, WARD_TOML, at, full_disk, record
from local_kafka import free_port
from offbeat_connectors.mqtt import client
from offbeat_connectors.mqtt.client import MqttAccess
from offbeat_connectors.mqtt.publisher import Outgoing, Publisher


@pytest.fixture
def mosquitto(tmp_path, program):
    """Starts one with its defaults, but for the lines given. Gives its port, and a way to run its own clients."""

    @contextmanager
    def running(*lines):
        port = free_port()
        head = [f"user {getpass.getuser()}", f"listener {port} 127.0.0.1", "allow_anonymous true"]
        (tmp_path / "m.conf").write_text("\n".join([*head, *lines, ""]))

        def run(name, *arguments, **options):
            command = [program(f"mosquitto_{name}"), "-h", "127.0.0.1", "-p", str(port), "-q", "1", *arguments]
            return subprocess.run(command, capture_output=True, timeout=120, check=False, **options)

        with subprocess.Popen([program("mosquitto"), "-c", tmp_path / "m.conf"], stderr=subprocess.DEVNULL) as broker:
            try:
                eventually(lambda: run("pub", "-t", "hello", "-n").returncode == 0, "Mosquitto")
                yield port, run
            finally:
                broker.terminate()

    return running


def test_ten_bursts_of_three_thousand_lose_none_on_mosquittos_defaults(alone, mosquitto):
    with mosquitto() as (port, run):
        alone.configure(f'{WARD_TOML}[mqtt]\nport = {port}\ninput = "in"\n')
        worker = alone.start()
        eventually(lambda: "connected to MQTT" in worker.log, "the subscription")
        for burst in range(10):
            run("pub", "-t", "in", "-l", input=b"".join(record(burst, 80, entity=f"e{n}") + b"\n" for n in range(3000)))
        eventually(lambda: worker.metric("readings_total") == 30_000, "every reading", 200)


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@pytest.mark.parametrize("limit", ["max_packet_size 500", "message_size_limit 500"])
def test_a_message_that_the_broker_refuses_costs_only_itself(mosquitto, version, limit):
    sent = [Outgoing(f"out/{n}", b"x" * (900 if n % 4 == 1 else 9)) for n in range(8)]

    async def publish(port):
        publisher = Publisher(MqttAccess("127.0.0.1", port), "test")
        publisher._version = client.MQTTv5 if version == "5" else client.MQTTv311
        async with publisher:
            return await publisher.publish(sent)

    with mosquitto(limit) as (port, run):
        run("sub", *(listen := ["-c", "-i", "listener", "-t", "out/#"]), "-E")
        refused = asyncio.run(publish(port))
        heard = set(run("sub", *listen, "-F", "%t", "-W", "1").stdout.decode().split())
    assert heard == {one.topic for one in sent if len(one.payload) < 500}
    assert refused == (0 if (version, limit) == ("3.1.1", "message_size_limit 500") else 2)  # which it cannot tell of


def test_output_that_is_switched_on_sends_only_what_is_current_and_its_refusals_stop_nothing(alone, mosquitto):
    alone.configure(WARD_TOML + ALERT)
    worker = alone.start()
    worker.post(record(0, 80, entity="old") + b"\n" + record(0, 50, "MAP", "ill"))
    eventually(lambda: len(alone.latest()) == 2 and alone.read(alone.kafka.alerts_topic), "forecasts and an alert")
    assert worker.stop() == 0
    with mosquitto("max_packet_size 2000") as (port, run):
        run("sub", *(listen := ["-c", "-i", "listener", "-t", "offbeat/#", "-T", "offbeat/rules/#"]), "-E")
        alone.configure(f'{WARD_TOML}{ALERT}[mqtt]\nport = {port}\ninput = "in"\n')
        worker = alone.start()
        eventually(lambda: "connected to MQTT" in worker.log, "the subscription")
        worker.post(json.dumps({"entity": "wide", "time": at(0).isoformat()} | {f"v{n}": n for n in range(50)}))
        eventually(lambda: worker.metric("mqtt_refused_total") == 1, "the large forecast to be skipped")
        run("pub", "-t", "in", "-m", record(0, 80, entity="new"))
        heard = run("sub", *listen, "-F", "%t", "-C", "2").stdout.decode().split()
    assert (heard[0].startswith("offbeat/alerts/"), heard[1]) == (True, "offbeat/forecasts/new")


def test_a_thousand_stations_post_at_once(alone):
    worker = alone.start()

    async def post(connection, body):
        reader, writer = connection
        writer.write(
            b"POST /api/readings HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        reply = await reader.read()
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])

    async def burst():
        connections = [await asyncio.open_connection("127.0.0.1", worker.port) for _ in range(1000)]
        bodies = (record(0, 80, entity=f"e{n}") + b"\n" + record(0, "bad") * (n % 2) for n in range(1000))
        return await asyncio.gather(*map(post, connections, bodies))

    replies = asyncio.run(burst())
    assert [(reply["accepted"], reply["rejected"]) for reply in replies] == [(1, {}), (1, {"bad_value": 1})] * 500
    assert len(alone.read(alone.kafka.own("journal"))) < 250  # they shared batches


def test_replies_are_true_forms_are_read_and_each_trouble_is_one_line(alone):
    gateway = '[sources.gateway]\nentity = "ID"\ntime = "dateutc"\nfields = "."\n'
    alone.configure(f'preset = "weather"\n{WARD_TOML}{gateway}')
    worker, readings = alone.start(), b"\n".join(record(hour, 80) for hour in range(9))
    assert worker.post(readings + b"\n" + record(9, close=True)).json()["accepted"] == 10
    again = worker.post(readings)
    assert (again.status_code, again.json()["accepted"], again.json()["rejected"]) == (422, 0, {"closed": 9})
    assert 'the unit "kg"' in worker.post(record(10, 1, "temperature", unit="kg")).json()["advice"]["bad_unit"]
    assert worker.post(record(0, 1), sorce="gateway").status_code == 422

    form, url = (
        {"ID": "roof", "dateutc": "2026-03-01 01:00:00", "tempf": "41"},
        f"http://127.0.0.1:{worker.port}/api/readings",
    )
    assert HTTP.post(url, params={"source": "gateway"}, data=form).json()["accepted"] == 1
    assert HTTP.get(url, params=form | {"source": "gateway", "humidity": "80"}).json()["accepted"] == 2
    assert (
        HTTP.get(url, params=form, headers={"Sec-Fetch-Dest": "document", "Sec-Fetch-Site": "cross-site"}).status_code
        == 403
    )
    assert worker.get("/api/forecast", entity="roof").json()["variables"]["temperature"]["value"] == pytest.approx(
        [5, 5], abs=0.5
    )

    with socket.create_connection(("127.0.0.1", worker.port)) as dropped:
        dropped.sendall(b"POST /api/readings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 99\r\n\r\n{")
    eventually(lambda: "hung up" in worker.log, "the dropped upload")
    assert "Traceback" not in worker.log


def test_a_full_disk_is_told_once(alone):
    worker = alone.start()
    before = len(worker.log.splitlines())
    with full_disk(worker, room=len(worker.log) + 4000):  # its log may grow a little, and its journal not at all
        for _ in range(4):
            assert worker.post(record(0, 80)).status_code == 503
            time.sleep(1.1)
    eventually(lambda: worker.post(record(0, 80)).status_code == 200, "it to go on")
    assert len(worker.log.splitlines()) - before <= 2
