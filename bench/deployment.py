"""Drives real `offbeat run` processes against the real broker, for the benchmarks and the tests."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import msgspec
import polars as pl
from prometheus_client.parser import text_string_to_metric_families

from offbeat import Settings
from offbeat.forecasting.forecasts import FORECAST_TABLE
from offbeat.service.storage import open_log
from offbeat_connectors.log.interface import Outgoing, Partition, Topic

sys.path.append(str(Path(__file__).resolve().parent.parent / "deploy"))
from local_kafka import LocalKafka, free_port

__all__ = ["Deployment", "LocalKafka", "Worker", "as_table", "eventually"]
PATIENCE_SECONDS = 600  # a trainer gets only idle time, so it may have to wait for whatever else is running
HTTP = httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"})


def eventually(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


class Worker:
    """`folder` is its disk: its working directory, with its state_dir and temporary files."""

    def __init__(self, folder, config, arguments, log, environment, launch=subprocess.Popen):
        self.folder, self.port, self._log = folder, int(environment.get("OFFBEAT_HTTP__PORT") or free_port()), log
        folder.mkdir(exist_ok=True)
        environment = os.environ | environment | {"TMPDIR": str(folder), "OFFBEAT_HTTP__PORT": str(self.port)}
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # Python 3.11 would keep a .pyc that a full disk cut short
        with log.open("w") as output:
            command = [sys.executable, "-m", "offbeat", "run", "-c", *map(str, [config, *arguments])]
            self.process = launch(command, cwd=folder, env=environment, stdout=output, stderr=output)

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path, follow=False, **params):
        assert self.process.poll() is None, self.log
        return HTTP.get(f"http://127.0.0.1:{self.port}{path}", params=params, follow_redirects=follow)

    def post(self, body, **params):
        return HTTP.post(f"http://127.0.0.1:{self.port}/api/readings", content=body, params=params)

    def status(self):
        try:
            return self.get("/readyz").json()["status"]
        except httpx.TransportError:
            return None

    def ready(self):
        return self.status() == "ready"

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples)
        return sum(s.value for s in samples if s.name == f"offbeat_{name}" and labels.items() <= s.labels.items())

    def trainer(self):
        """The process id of this worker's own trainer, if it has one."""
        listing = ["pgrep", "-P", str(self.process.pid), "-f", "spawn_main"]
        return int(subprocess.run(listing, capture_output=True, text=True, check=False).stdout or 0)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def kill_and_wipe(self):
        self.kill()
        shutil.rmtree(self.folder)


class Deployment:
    """One group with its own topics, which with no `bootstrap` are embedded."""

    def __init__(self, bootstrap, name, folder, launch=subprocess.Popen):
        self.bootstrap, self.name, self.folder, self._launch = bootstrap, name, folder, launch
        self.workers = []
        self.configure('[forecast]\nlookback = "24h"\nhorizons = ["1h", "4h"]\nmin_interval = "200ms"\n')

    def configure(self, tables, kafka='snapshot_interval = "500ms"\nsession_timeout = "4s"\n', learning=False):
        self.config = (
            f'{tables}\n[kafka]\nbootstrap = "{self.bootstrap}"\ngroup = "{self.name}"\n'
            f'input = "{self.name}-in"\noutput = "{self.name}-out"\n{kafka}'
        )
        if self.bootstrap is None:
            self.config = f'state_dir = "{self.folder / "state"}"\n{tables}\n'
        if not learning:
            self.config += "[learning]\nenabled = false\n"
        self.config_file = self.folder / "offbeat.toml"
        self.config_file.write_text(self.config)
        self.settings = Settings.load(self.config_file)
        self.kafka = self.settings.topics

    def start(self, *arguments, wait=True, folder=None, environment=None):
        own = self.folder / f"worker{len(self.workers)}"
        config = shutil.copy(self.config_file, own.with_suffix(".toml"))
        worker = Worker(folder or own, config, arguments, own.with_suffix(".log"), environment or {}, self._launch)
        self.workers.append(worker)
        if wait:
            eventually(worker.ready, "the worker to be ready")
        return worker

    def close(self):
        for worker in self.workers:
            worker.kill()

    def on_cluster(self, action):
        async def run():
            async with open_log(self.settings) as cluster:
                return await action(cluster)

        return asyncio.run(run())

    def send(self, records, partition=None):
        """With no key: by default, an entity's readings are scattered over the input's partitions."""

        async def send(cluster):
            await cluster.ensure([Topic(self.kafka.input, 3)])
            await cluster.send(Outgoing(self.kafka.input, data, partition=partition) for data in records)

        self.on_cluster(send)

    def send_to(self, own_topic, message):
        record = Outgoing(self.kafka.own(own_topic), msgspec.json.encode(message), partition=0)
        self.on_cluster(lambda cluster: cluster.send([record]))

    def read(self, topic):
        async def read(cluster):
            count = (await cluster.ensure([Topic(topic, self.kafka.partitions)]))[topic]
            return [found for n in range(count) async for found in cluster.read_all(Partition(topic, n))]

        return self.on_cluster(read)

    def committed(self, count=3):
        """Input records whose offsets are committed."""
        partitions = [Partition(self.kafka.input, n) for n in range(count)]
        marks = self.on_cluster(lambda cluster: cluster.committed(self.kafka.group, partitions))
        return sum(mark.offset for mark in marks.values())

    def latest(self):
        """What a subscriber keeps: each entity's forecast with the highest offset."""
        published = [json.loads(found.value) for found in self.read(self.kafka.output)]
        return {message["entity"]: message for message in sorted(published, key=lambda message: message["offset"])}


def as_table(published):
    rows = [
        (message["entity"], message["origin"], name, *row)
        for message in published
        for name, entry in message["variables"].items()
        for row in zip(message["times"], entry["value"], entry["lower"], entry["upper"], strict=True)
    ]
    table = pl.DataFrame(rows, dict(FORECAST_TABLE) | {"origin": pl.String, "time": pl.String}, orient="row")
    return table.with_columns(pl.col("origin", "time").str.to_datetime("%+", time_unit="us", time_zone="UTC"))
