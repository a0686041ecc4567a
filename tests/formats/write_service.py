"""Records what a release's running service leaves behind, on both journals, when it is killed after a snapshot.

Run it with that release's packages and its bench folder on PYTHONPATH: `python tests/formats/write_service.py 1`.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import polars as pl

from deployment import Deployment, LocalKafka, eventually
from offbeat.demo import ward

HERE = Path(__file__).parent
TABLES = """[forecast]
lookback = "6h"
horizons = ["1h"]
forget_after = "3650d"
[alerts.fast]
variable = "HR"
above = 30
within = "1h"
"""
KAFKA = 'partitions = 2\nsnapshot_interval = "1h"\nsession_timeout = "4s"\n'


def run(deployment):
    readings = ward.readings(beds=3, hours=5.5).filter(pl.col("variable").is_in(["HR", "Temp"]))
    lines = [line.encode() for line in readings.write_ndjson().splitlines()]
    deployment.configure(TABLES, KAFKA, learning=True)
    for part, end in ((lines[:40], 40), (lines[40:], len(lines))):
        worker = deployment.start("-m", HERE / "1" / "kafnet")
        subprocess.run([sys.executable, "-m", "offbeat", "models", "pin", "-c", deployment.config_file], check=True)
        deployment.send(part, partition=0) if deployment.bootstrap else worker.post(b"\n".join(part))
        eventually(lambda own=worker, end=end: own.metric("replay_readings") == end, "the Learner to have them all")
        eventually(lambda own=worker: own.metric("alerts_open") == 3, "the alerts")
        facts = {"readings": readings.with_columns(pl.col("time").dt.epoch("s")).rows()}
        facts["alerts"] = sorted(one["id"] for one in worker.get("/api/overview").json()["alerts"])
        facts["model"] = worker.get("/api/learning").json()["serving"]
        worker.stop() if end < len(lines) else worker.kill()
    return facts


def group_of(folder):
    """Returns a fixture's name on Kafka. Each has its own, so that one broker can hold them all."""
    return "old" if folder.name == "service-1" else folder.name


async def contents(log, group):
    partitions = [
        part for topic in await log.topics() if topic.startswith(group) for part in await log.partitions(topic)
    ]
    bounds = []
    async with log.consumer() as reader:
        first = await reader.beginning_offsets(partitions)
    for part in partitions:
        records = [(one.key, one.value, one.headers) async for one in log.read_all(part)]
        bounds.append((*part, first[part], records))
    marks = await log.committed(group, await log.partitions(f"{group}-in"))
    return {"partitions": bounds, "marks": [(*part, *mark) for part, mark in marks.items()]}


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, LocalKafka(Path(scratch) / "kafka") as broker:
        (Path(scratch) / "alone").mkdir()
        facts = {"embedded": run(Deployment(None, "offbeat", Path(scratch) / "alone"))}
        with closing(sqlite3.connect(Path(scratch) / "alone" / "state" / "offbeat.sqlite")) as database:
            database.execute("VACUUM INTO ?", [str(folder / "offbeat.sqlite")])
        facts["kafka"] = run(deployment := Deployment(broker.bootstrap, group_of(folder), Path(scratch)))
        topics = deployment.on_cluster(lambda log: contents(log, group_of(folder)))
        (folder / "topics.msgpack").write_bytes(msgspec.msgpack.encode(topics))
    (folder / "facts.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main(HERE / f"service-{sys.argv[1]}")
