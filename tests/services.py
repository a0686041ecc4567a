"""Drives real `offbeat run` processes against the real broker."""

import asyncio
import json
import shutil
import subprocess
import sys
import time

import httpx
import polars as pl
from aiokafka import TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from local_kafka import free_port
from offbeat import Settings
from offbeat.forecasts import FORECAST_TABLE
from offbeat_connectors.kafka import Outgoing, Topic, connect

PATIENCE_SECONDS = 180


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


class Worker:
    def __init__(self, folder, config, arguments):
        self.folder, self.port = folder, free_port()
        folder.mkdir()
        (folder / "offbeat.toml").write_text(f"{config}\n[http]\nport = {self.port}\n")
        with (folder / "log").open("w") as log:
            command = [sys.executable, "-m", "offbeat", "run", "-c", "offbeat.toml", *map(str, arguments)]
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def get(self, path, **params):
        assert self.process.poll() is None, self.log
        return httpx.get(f"http://127.0.0.1:{self.port}{path}", params=params, timeout=60, trust_env=False)

    def ready(self):
        try:
            return self.get("/readyz").status_code == 200
        except httpx.TransportError:
            return False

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

    def kill_and_wipe(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


class Deployment:
    """One group with its own topics."""

    def __init__(self, bootstrap, name, folder):
        self.bootstrap, self.name, self.folder = bootstrap, name, folder
        self.workers = []
        self.configure('[forecast]\nlookback = "24h"\nhorizons = ["1h", "4h"]\nmin_interval = "200ms"\n')

    def configure(self, tables, kafka='snapshot_interval = "500ms"\nsession_timeout = "4s"\n', learning=False):
        self.config = (
            f'{tables}\n[kafka]\nbootstrap = "{self.bootstrap}"\ngroup = "{self.name}"\n'
            f'input = "{self.name}-in"\noutput = "{self.name}-out"\n{kafka}'
        )
        if not learning:
            self.config += "[learning]\nenabled = false\n"
        self.config_file = self.folder / "offbeat.toml"
        self.config_file.write_text(self.config)
        self.settings = Settings.load(self.config_file)
        self.kafka = self.settings.kafka

    def start(self, *arguments, wait=True):
        worker = Worker(self.folder / f"worker{len(self.workers)}", self.config, arguments)
        self.workers.append(worker)
        if wait:
            eventually(worker.ready, "the worker to be ready")
        return worker

    def close(self):
        for worker in self.workers:
            worker.process.kill()
            worker.process.wait()

    def on_cluster(self, action):
        async def run():
            async with connect(self.bootstrap) as cluster:
                return await action(cluster)

        return asyncio.run(run())

    def send(self, records, partition=None):
        """With no key: by default, an entity's readings are scattered over the input's partitions."""

        async def send(cluster):
            await cluster.ensure([Topic(self.kafka.input, 3)])
            await cluster.send(Outgoing(self.kafka.input, data, partition=partition) for data in records)

        self.on_cluster(send)

    def read(self, topic):
        async def read(cluster):
            count = (await cluster.ensure([Topic(topic, self.kafka.partitions)]))[topic]
            return [found for n in range(count) async for found in cluster.read_all(TopicPartition(topic, n))]

        return self.on_cluster(read)

    def committed(self):
        """Input records whose offsets are committed."""
        partitions = [TopicPartition(self.kafka.input, n) for n in range(3)]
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
