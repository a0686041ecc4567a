"""A stay from admission to erasure: sent by HAPI over MLLP, paged through Alertmanager, on both journals."""

import csv
import itertools
import json
import random
import signal
import socket
import ssl
import time
from datetime import UTC, datetime, timedelta

import httpx
import polars as pl
import pytest

from deployment import HTTP, eventually
from helpers import ALERT, WARD_TOML, offbeat, record
from local_kafka import free_port
from offbeat import UsageError
from offbeat.base.arrays import key_of
from offbeat.intake.journal import JournalBatch, partitions_of
from offbeat.learning import state
from offbeat.service.erasures import Request, read_secrets
from offbeat.settings import OWN_TOPICS
from offbeat_connectors.log import chunks
from offbeat_connectors.log.database import Database
from offbeat_connectors.log.interface import Outgoing, Topic
from others import Alertmanager, Hapi, certificates
from wire import HEAD, adt, obx

PATIENT, UNKNOWN, OTHER = "MRN7730412", "TRAUMA0094", "MRN5550001"
NUMBERS = itertools.count(1)


def stamp(minutes_ago):
    return f"{datetime.now(UTC) - timedelta(minutes=minutes_ago):%Y%m%d%H%M%S}+0000"


def result(patient, minutes_ago, value):
    head = f"MSH|^~\\&|monitor|site|offbeat|site|{stamp(0)}||ORU^R01^ORU_R01|{next(NUMBERS)}|P|2.5.1\r"
    return f"{head}PID|||{patient}^^^site\rOBR|1|||vitals\r" + obx(
        "8478-0^MAP^LN", value, unit="mm[Hg]", time=stamp(minutes_ago)
    )


def notice(trigger, patient, minutes_ago, **more):
    return adt(trigger, stamp(minutes_ago), f"{patient}^^^site", number=next(NUMBERS), **more)


def mutual_tls(folder):
    files = {"certfile": "server.crt", "keyfile": "server.key", "cafile": "ca.crt"}
    return "".join(f'ssl_{key} = "{folder / name}"\n' for key, name in files.items())


def stored(deployment):
    """Every byte that can be read from its files or its state topics, with whatever is compressed opened."""
    found = [path.read_bytes() for path in deployment.settings.state_dir.glob("*")] if not deployment.bootstrap else []
    for name in OWN_TOPICS:
        for one in deployment.read(deployment.kafka.own(name)):
            found += [one.key or b"", one.value]
            if name == "journal":
                found.append(repr(JournalBatch.decode(one.value, 0).rows.rows()).encode())
    return b"\n".join(found)


def replayed(deployment):
    """The keys in each of the Learner's snapshots."""
    secrets = deployment.on_cluster(lambda cluster: read_secrets(cluster, deployment.settings))
    joiner, records = chunks.Joiner(), deployment.read(deployment.kafka.own("learner-snapshots"))
    wholes = filter(None, (joiner.add(one.offset, one.value) for one in records))
    return {key for _, data in wholes for key in state.load(data, deployment.settings, secrets).replay.rows()["entity"]}


@pytest.mark.parametrize("journal", ["alone", "deployment"])
def test_a_stay_from_admission_to_erasure(journal, request, tmp_path, program, java):
    running, manager, port = request.getfixturevalue(journal), Alertmanager(tmp_path, program), free_port()
    assert len(set(partitions_of([PATIENT, UNKNOWN], 4))) == 2
    certificates(tmp_path, "server", "sender")
    mllp = f"[mllp]\nport = {port}\n{mutual_tls(tmp_path)}"
    rule = f'{ALERT}severity = "critical"\nwebhook = "{manager.url}"\n'
    running.configure(f'preset = "icu"\n{WARD_TOML}{rule}{mllp}', kafka='session_timeout = "4s"\n', learning=True)
    worker = running.start()

    def shown(entity=PATIENT, **asked):
        return worker.get("/api/forecast", entity=entity, **asked)

    def readings():
        found = worker.get("/api/entity", entity=PATIENT).json()
        return [len(own["readings"]["time"]) for own in found.get("variables", ()) if own["name"] == "MAP"]

    def paged():
        return [(one["labels"]["entity"], one["labels"]["ward"], one["labels"]["bed"]) for one in manager.alerts()]

    with Hapi(tmp_path, port) as sender:
        sent = [notice("A01", UNKNOWN, 300, place="ED^^1"), result(OTHER, 200, 90), notice("A02", UNKNOWN, 250)]
        sent += [result(UNKNOWN, minutes, 85 + minutes % 4) for minutes in range(290, 40, -15)]
        sent += [
            notice("A40", PATIENT, 40, prior=f"{UNKNOWN}^^^site"),
            result(UNKNOWN, 35, 84),
            result(PATIENT, 30, 86),
        ]
        assert {sender.send(one) for one in sent} == {"AA"}
        assert sender.send(result(PATIENT, 25, 9000)) == "AE"
        eventually(lambda: readings() == [19], "the merge")
        assert shown(UNKNOWN).status_code == 404
        calm = eventually(lambda: (found := shown(at=datetime.now(UTC).isoformat())).is_success and found.json(), "one")
        assert calm["variables"]["MAP"]["unit"] == "mmHg"
        time.sleep(0.5)
        before, calm = (now := datetime.now(UTC).isoformat()), shown(at=now)

        assert sender.send(result(PATIENT, 20, 48)) == "AA"
        eventually(lambda: worker.metric("webhook_failures_total") > 1, "tries while Alertmanager is away")
        with manager:
            assert eventually(paged, "the page") == [(PATIENT, "ICU", "3-A")]
            (alert,) = manager.alerts()
            assert alert["labels"].items() >= {"alertname": "low", "severity": "critical"}.items()
            assert alert["annotations"]["summary"] == f"{PATIENT}, ICU, bed 3-A: MAP is 48 mmHg, below 65."
            assert alert["annotations"].keys() >= {"value", "unit", "forecast", "crossing_at", "model"}
            assert sender.send(notice("A02", PATIENT, 15, place="CCU^^9")) == "AA"
            eventually(lambda: paged() == [(PATIENT, "CCU", "9")], "the page to follow the patient")

            assert sender.send(notice("A03", PATIENT, 10, place="CCU^^9")) == "AA"
            eventually(lambda: not paged() and shown().status_code == 404, "the discharge")
            assert sender.send(notice("A13", PATIENT, 5, place="CCU^^9")) == "AA"
            eventually(lambda: readings() == [20] and paged() == [(PATIENT, "CCU", "9")], "the stay to come back")

            published = [one.value for one in running.read(running.kafka.output) if one.key == PATIENT.encode()]
            assert shown(at=before).content == calm.content in published[:-1]
            assert shown(at=calm.json()["issued_at"]).content == calm.content
            assert shown(at="2001-01-01T00:00Z").status_code == 404
            output = tmp_path / "audit.jsonl"
            assert (
                offbeat(running, "export", "forecasts", "--entity", PATIENT, "--to", before, "-o", output).returncode
                == 0
            )
            assert output.read_bytes().splitlines() == published[: published.index(calm.content) + 1]

            assert PATIENT.encode() in stored(running)
            assert PATIENT in worker.get("/api/alerts").text
            receipt = offbeat(running, "erase", PATIENT)
            assert "that name, and 1 more" in receipt.stdout, receipt.stderr
            assert ("your own topics" in receipt.stdout) == bool(running.bootstrap)
            eventually(lambda: not paged(), "the alert to end")
    left = stored(running)
    assert not any(
        name.encode() in left or key_of(name).to_bytes(8, "little", signed=True) in left for name in (PATIENT, UNKNOWN)
    )
    assert OTHER.encode() in left
    assert PATIENT not in worker.get("/api/alerts").text
    assert replayed(running) == {key_of(OTHER)}
    assert [shown().status_code, shown(at=before).status_code, shown(OTHER).status_code] == [404, 404, 200]
    for what in ("forecasts", "alerts", "dead-letters"):
        assert offbeat(running, "export", what, "-o", output).returncode == 0
        assert PATIENT not in output.read_text()
        assert UNKNOWN not in output.read_text()
    assert worker.stop() == 0
    assert not any(text in worker.log for text in ("MRN", "TRAUMA", "Traceback"))


def test_an_erasure_survives_a_crash_at_any_step_and_needs_no_running_service(alone):
    alone.configure(WARD_TOML, learning=True)
    worker, names = alone.start(), [f"patient-{number}" for number in range(5)]
    for name in names:
        (
            worker.post(record(0, 70, entity=name)),
            worker.post(record(1, "junk", entity=name)),
            worker.post(f"{{{name} ".encode()),
        )
    worker.post(record(0, 70, entity="patient-10")), worker.post(record(1, "junk", entity="patient-10"))
    for delay, name in zip((0.0, 0.5, 1.0, 1.6), names, strict=False):
        alone.send_to("erasures", Request(name[-1] * 16, name))
        time.sleep(delay)
        worker.kill()
        worker = alone.start()
    for name in names[:-1]:
        assert eventually(
            lambda name=name: worker.get("/api/erase", id=name[-1] * 16).json().get("erased"), "a receipt"
        )
    unknown = HTTP.post(f"http://127.0.0.1:{worker.port}/api/erase", params={"entity": "patinet"})
    assert (unknown.status_code, unknown.json()["found"]) == (200, False)
    worker.process.send_signal(signal.SIGKILL), worker.process.wait()
    assert "It covered that name." in offbeat(alone, "erase", f" {names[-1]}").stdout
    left = stored(alone).replace(b"patient-10", b"")
    assert b"patient-" not in left
    assert len(alone.read(alone.kafka.dead_letter_topic)) == 1
    assert list(alone.latest()) == ["patient-10"]


def test_no_copy_is_left_of_a_record_that_sqlite_had_moved_between_pages(tmp_path):
    rng, database = random.Random(0), Database(path := tmp_path / "journal")
    sizes = {"erased": 40, "kept": 40, "trimmed": 400}
    database.ensure([Topic(name, 1) for name in sizes])
    topics = rng.choices(list(sizes), [1, 8, 3], k=3000)
    database.append([Outgoing(topic, topic.upper().encode() * rng.randint(5, sizes[topic])) for topic in topics])
    database.trim("trimmed", 3000), database.trim("erased", 3000)
    database.rewrite("erased"), database.scrub()
    assert path.read_bytes().count(b"ERASED") == 0
    assert len(database.fetch("kept", 0, 3000)) == topics.count("kept")


class Line:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)

    def ask(self, data):
        """The reply's MSA-1, or None if the connection is dropped."""
        reply = b""
        try:
            self.socket.sendall(data)
            while not reply.endswith(b"\x1c\r") and (more := self.socket.recv(4096)):
                reply += more
        except ConnectionError:
            pass
        return reply.partition(b"\rMSA|")[2][:2].decode() or None


def test_a_bad_frame_costs_only_itself_and_a_stuck_sender_is_dropped(alone, tmp_path):
    certificates(tmp_path, "server")
    https = f'[http]\nssl_certfile = "{tmp_path}/server.crt"\nssl_keyfile = "{tmp_path}/server.key"\n'
    limits = 'frame_timeout = "1s"\nidle_timeout = "3s"\nmax_connections = 4\nallow = ["127.0.0.1"]\n'
    alone.configure(f"{WARD_TOML}{https}[mllp]\nport = {(port := free_port())}\n{limits}")
    worker, good = alone.start(wait=False), b"\x0b" + (HEAD + obx()).encode() + b"\x1c\r"
    eventually(lambda: "MLLP at" in worker.log, "the listener")
    line = Line(port)
    assert line.ask(good) == "AA"  # sent while the worker was starting
    assert line.ask(b"\x0bnot HL7\xff\x1c\r") == "AR"
    assert line.ask(b"junk\x1c\r\n\x0bMSH|cut short" + good) == "AA"
    line.socket.sendall(good[:30])
    assert line.ask(good[30:]) == "AA"
    assert line.ask(good[:30]) is None
    assert Line(port).ask(b"") is None
    assert Line(port).ask(b"POST / HTTP/1.1\r\n\r\n" + good) is None
    assert Line(port).ask(b"\x0bMSH|^~\\&|" + b"x" * 300_000) in ("AR", None)
    with socket.socket() as stranger:
        stranger.bind(("127.0.0.2", 0))
        stranger.connect(("127.0.0.1", port))
        assert stranger.recv(1) == b""
    lines = [Line(port) for _ in range(5)]
    assert [one.ask(good) for one in lines[::-1]] == [None, *["AA"] * 4]

    base, tls = f"https://127.0.0.1:{worker.port}", ssl.create_default_context(cafile=tmp_path / "ca.crt")
    with httpx.Client(base_url=base, verify=tls, trust_env=False) as client:
        assert "\rMSA|AA|1\r" in client.post("/api/hl7", content=HEAD + obx()).text
        assert "\rMSA|AE|1|rejected as bad_value" in client.post("/api/hl7", content=HEAD + obx(value="x1")).text
        metrics = client.get("/metrics").text
    for reason in ("slow_frame", "idle", "not_mllp", "too_large", "not_allowed", "too_many"):
        assert f'offbeat_mllp_dropped_total{{reason="{reason}"}}' in metrics
    assert "Traceback" not in worker.log


def test_mllp_lets_in_only_known_senders(alone, tmp_path):
    with pytest.raises(UsageError, match="beyond loopback"):
        alone.configure(f'{WARD_TOML}[mllp]\nhost = "0.0.0.0"\n')
    certificates(tmp_path, "server")
    files = mutual_tls(tmp_path)
    alone.configure(f"{WARD_TOML}[mllp]\nport = {(port := free_port())}\n{files}\n")
    worker, good = alone.start(), b"\x0b" + (HEAD + obx()).encode() + b"\x1c\r"
    assert Line(port).ask(good) is None
    line = Line(port)
    line.socket = ssl.create_default_context(cafile=tmp_path / "ca.crt").wrap_socket(
        line.socket, server_hostname="localhost"
    )
    try:
        assert line.ask(good) is None
    except ssl.SSLError as refusal:
        assert "CERTIFICATE_REQUIRED" in str(refusal) or "EOF" in str(refusal)  # noqa: PT017
    assert worker.get("/api/entities").json()["total"] == 0


def test_exports_are_exact_and_their_cells_stay_text(alone, tmp_path):
    alone.configure(f'{WARD_TOML}{ALERT}[variables.MAP]\nunit = "mmHg"\nspans = ["min"]\n')
    worker, names = alone.start(), ['=HYPERLINK("x")', "-3+4", "007", 'Zoë, "2"', "'quoted"]
    for name in names:
        worker.post(record(0, 50, "MAP", name)), worker.post(b"\xff=" + name.encode())
    eventually(lambda: len(alone.latest()) == len(alone.read(alone.kafka.alerts_topic)) == len(names), "forecasts")

    def exported(what, name, *options):
        done = offbeat(alone, "export", what, "-o", tmp_path / name, *options)
        assert done.returncode == 0, done.stderr
        return tmp_path / name

    table, latest = pl.read_parquet(exported("forecasts", "f.parquet")), alone.latest()
    for name, own in latest.items():
        rows, entry = table.filter(entity=name), own["variables"]["MAP"]
        assert rows.select("value", "min_upper", "unit").rows() == list(
            zip(entry["value"], entry["min"]["upper"], ["mmHg"] * 2, strict=True)
        )
    with exported("alerts", "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["entity"] for row in rows] == ['\'=HYPERLINK("x")', "'-3+4", "007", 'Zoë, "2"', "''quoted"]
    assert rows[0].items() >= {"value": "50.0", "start": "2026-03-01T00:00:00Z", "state": "open"}.items()
    (letter,) = map(json.loads, exported("dead-letters", "d.jsonl", "--entity", "007").read_text().splitlines())
    assert (letter["record"], letter["encoding"], letter["reason"]) == ("/z0wMDc=", "base64", "bad_json")
    assert pl.read_csv(exported("features", "w.csv", "--entity", "007"))["last"].to_list() == [50]
    span = "--from", "2026-03-01T00:00Z", "--to", "2026-03-01T00:00Z"
    assert [len(pl.read_csv(exported("forecasts", "f.csv", *span, *more))) for more in ([], ["--by-origin"])] == [0, 10]
    for options, message in ((["-o", "f.xls"], ".parquet"), (["-o", "f.csv", "--to", "2026-03-01 10:00"], "offset")):
        assert message in offbeat(alone, "export", "forecasts", *options).stderr
    assert worker.get("/api/forecast", entity="007", origin="2026-03-01T00:00Z").json() == latest["007"]
    assert [
        worker.get("/api/forecast", entity="007", **asked).status_code
        for asked in ({"at": "noon"}, {"at": "2026-03-01T00:00Z", "horizon": "1h"})
    ] == [422, 422]


def test_audit_keep_sets_the_retention_of_existing_topics_and_nothing_else(deployment):
    assert deployment.start().stop() == 0
    topic = deployment.kafka.output
    assert deployment.on_cluster(lambda cluster: cluster.configure(topic, {"compression.type": "lz4"}))
    deployment.configure(f'{WARD_TOML}[audit]\nkeep = "90d"\n')
    deployment.start()
    configs = deployment.on_cluster(lambda cluster: cluster.configs(topic))
    assert (configs["retention.ms"], configs["compression.type"]) == (str(90 * 86_400_000), "lz4")
