"""The whole service through a Kafka of its own on loopback: throughput beside its rivals, and latency."""

import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from confluent_kafka import Consumer, Producer, TopicPartition

from deployment import Deployment, LocalKafka, Worker, eventually
from local_kafka import SHORT_PAUSES, Extra
from offbeat.forecasting.calibration import BUILT_IN
from offbeat.service.learning.releases import send_command
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.interface import Outgoing, Topic
from scale import cpu_seconds
from speeds.feed import FORECAST, Feed, brief_model

ENTITIES = 10_000
READINGS = 2_000_000
# Throughput's throttle. It must be short enough for one forecast per 100 readings, and the result says what it gave.
MIN_INTERVAL = "4s"
RIVAL_RECORDS = {"bare": 1_000_000, "quix-window": 150_000, "quix-state": 30_000, "quix-deque": 300_000, "diy": 4000}
TICK_SECONDS = 0.002
SHARES = {"tenth": 0.1, "nine_tenths": 0.9}
ROUNDS = 3  # at half load, whose median counts: on a shared host, one bad second can set a 99th percentile
SETTLE_SECONDS = 3  # of each latency run, left out


class Bench:
    def __init__(self, deployment: Deployment, seconds: float) -> None:
        self.deployment, self.feed, self.seconds = deployment, Feed(ENTITIES), seconds
        self.model = brief_model()
        self.model.save(deployment.folder / "model")
        self.worker: Worker | None = None

    def start(self, min_interval: str | None) -> None:
        """Default settings, with the trainer paused by a pin. Once that is lifted, it trains as often as it may."""
        if self.worker:
            assert self.worker.stop() == 0
        forecast = "".join(f"{key} = {json.dumps(value)}\n" for key, value in FORECAST.items())
        throttle = f'min_interval = "{min_interval}"\n' if min_interval else ""
        tables = f'[forecast]\n{forecast}{throttle}[learning]\nevery = "1s"\n'
        self.deployment.configure(tables, kafka="", learning=True)
        self.worker = self.deployment.start("-m", self.deployment.folder / "model")
        eventually(lambda: self.learning()["serving"] not in BUILT_IN, "the model to be released")
        self.command("pin")
        self.applied = 0

    def learning(self) -> dict:
        return self.worker.get("/api/learning").json()

    def command(self, command: str) -> None:
        kafka, serving = self.deployment.kafka, self.learning()["serving"]
        self.deployment.on_cluster(lambda cluster: send_command(cluster, kafka, command, serving))
        eventually(lambda: self.learning()["pinned"] == (command == "pin"), f"the {command}")

    def send(self, feed: Feed, count: int, topic: str | None = None) -> None:
        async def send(cluster) -> None:
            for done in range(0, count, 100_000):
                readings = feed.take(min(count - done, 100_000))
                pairs = zip(json_format.encode(readings), readings["entity"].cast(pl.Binary).to_list(), strict=True)
                await cluster.send([Outgoing(topic or self.deployment.kafka.input, *pair) for pair in pairs])

        self.deployment.on_cluster(send)

    def digest(self, count: int) -> tuple[float, float]:
        """CPU seconds for `count` more readings, and the forecasts made meanwhile."""
        worker, self.applied = self.worker, self.applied + count
        before = cpu_seconds(worker), worker.metric("forecasts_total")
        self.send(self.feed, count)
        while worker.metric("readings_total") < self.applied:
            time.sleep(0.5)
        return cpu_seconds(worker) - before[0], worker.metric("forecasts_total") - before[1]

    def _rival_command(self, name: str) -> list:
        arguments = [name, self.deployment.bootstrap, "rivals", str(RIVAL_RECORDS.get(name, 0))]
        return [sys.executable, Path(__file__).with_name("rivals.py"), *arguments]

    def rival(self, name: str) -> int:
        done = subprocess.run(self._rival_command(name), check=True, stdout=subprocess.PIPE, timeout=600)
        return int(done.stdout.split()[0])

    def relay_latency(self, rate: float, seconds: float) -> dict[str, float]:
        with subprocess.Popen(self._rival_command("relay"), stdout=subprocess.PIPE) as relay:
            try:
                assert relay.stdout.readline()
                return self._latency(Feed(ENTITIES), "rivals", "rivals-forecasts", relay.pid, rate, seconds)
            finally:
                relay.kill()

    def one_each(self, rounds: int) -> float:
        """Forecasts per CPU second. An entity's next record is sent only after its forecast, so none is merged."""
        worker, sent = self.worker, 0
        began, before = cpu_seconds(worker), worker.metric("forecasts_total")
        for sent in range(ENTITIES, (rounds + 1) * ENTITIES, ENTITIES):
            self.send(self.feed, ENTITIES)
            eventually(
                lambda sent=sent: time.sleep(0.3) or worker.metric("forecasts_total") >= before + sent, "forecasts"
            )
        return sent / (cpu_seconds(worker) - began)

    def latency(self, rate: float, seconds: float) -> dict[str, float]:
        kafka = self.deployment.kafka
        return self._latency(self.feed, kafka.input, kafka.output, self.worker, rate, seconds)

    def _latency(self, feed: Feed, source: str, sink: str, process, rate: float, seconds: float) -> dict[str, float]:
        """From when each record was due to be sent, to the first forecast consumed that reflects it."""
        kafka, address = self.deployment.kafka, {"bootstrap.servers": self.deployment.bootstrap}
        readings = feed.take(count := int(rate * (seconds + SETTLE_SECONDS)))
        values, keys = json_format.encode(readings), readings["entity"].cast(pl.Binary).to_list()
        producer = Producer(address | {"linger.ms": 0.5, "partitioner": "murmur2_random"})
        producer.list_topics(source)
        consumer = Consumer(address | {"group.id": "latency", "enable.auto.commit": False, "fetch.wait.max.ms": 10})
        partitions = [TopicPartition(sink, number) for number in range(kafka.partitions)]
        ends = [consumer.get_watermark_offsets(partition)[1] for partition in partitions]
        consumer.assign([TopicPartition(sink, number, end) for number, end in enumerate(ends)])
        consumer.consume(1, 0.5)
        gc.freeze()  # or this process would stop to go through torch's objects, and blame the service
        heard, sent, began, cpu = [], 0, time.monotonic(), cpu_seconds(process)
        while (now := time.monotonic() - began) < count / rate or now < heard[-1][0] + 2:
            for place in range(sent, sent := min(int(now * rate) + 1, count)):
                producer.produce(source, values[place], keys[place])
            producer.poll(0)
            found = consumer.consume(10_000, TICK_SECONDS)
            now = time.monotonic() - began
            heard += [(now, message.key(), message.value()[:90]) for message in found]
        load = (cpu_seconds(process) - cpu) / (count / rate)
        consumer.close()
        answers = pl.DataFrame(heard, ["heard", "entity", "head"], orient="row").cast({pl.Binary: pl.String})
        origin = pl.col("head").str.extract('"(?:origin|time)":"([^"]+)"')
        origin = origin.str.to_datetime("%+", time_unit="us", time_zone="UTC")
        answers = (
            answers.with_columns(time=origin)
            .sort("time", "heard")
            .unique(["entity", "time"], keep="first", maintain_order=True)
        )
        waits = readings.with_columns(due=np.arange(count) / rate).sort("time")
        waits = waits.join_asof(answers, on="time", by="entity", strategy="forward", check_sortedness=False)
        assert not waits["heard"].has_nulls(), "a record got no forecast"
        waits = (
            waits.filter(pl.col("due") >= SETTLE_SECONDS).select(1000 * (pl.col("heard") - pl.col("due"))).to_series()
        )
        figures = {"served_per_second": answers["heard"].is_between(SETTLE_SECONDS, count / rate).sum() / seconds}
        figures |= {"p50_ms": waits.quantile(0.5), "p99_ms": waits.quantile(0.99), "max_ms": waits.max()}
        return {"per_second": round(rate), "cores": round(load, 2)} | {name: round(x, 1) for name, x in figures.items()}


def throughput(bench: Bench) -> dict[str, object]:
    seconds, forecasts = bench.digest(READINGS)
    assert READINGS / forecasts <= 100, "too few forecasts were made; shorten MIN_INTERVAL"
    bench.deployment.on_cluster(lambda cluster: cluster.ensure([Topic("rivals", 4), Topic("rivals-forecasts", 4)]))
    bench.send(Feed(ENTITIES), max(RIVAL_RECORDS.values()), "rivals")
    rates = {"offbeat": round(READINGS / seconds)} | {
        name: bench.rival(name) for name in RIVAL_RECORDS if name != "diy"
    }
    return {
        "engine_vs_quix": round(rates["offbeat"] / max(rates["quix-window"], rates["quix-state"]), 2),
        "engine_vs_quix_with_plain_deques": round(rates["offbeat"] / rates["quix-deque"], 2),
        "share_of_bare_aiokafka": round(rates["offbeat"] / rates["bare"], 2),
        "readings_per_cpu_second": rates,
        "readings_per_forecast": round(READINGS / forecasts, 1),
    }


def forecasting(bench: Bench) -> dict[str, object]:
    bench.one_each(1)
    peak, diy = bench.one_each(6), bench.rival("diy")
    result = {
        "forecasts_vs_diy": round(peak / diy, 2),
        "forecasts_per_cpu_second": {"offbeat": round(peak), "diy": diy},
    }
    # Peak load is what it serves when offered more than it can, with the broker, sender and reader on the same cores.
    peak = result["peak_per_second"] = bench.latency(1.2 * peak, 10)["served_per_second"]
    runs = {name: bench.latency(share * peak, bench.seconds / 3) for name, share in SHARES.items()}
    relay, idle, training = zip(*(half_load(bench, peak) for _ in range(ROUNDS)), strict=True)
    floor, p99, p99_training = (statistics.median(run["p99_ms"] for run in own) for own in (relay, idle, training))
    ratios = {"p99_vs_relay": round(p99 / floor, 2), "p99_training_ratio": round(p99_training / p99, 2)}
    runs |= {"half": idle, "half_while_training": training, "relay": relay}
    return result | ratios | {"p99_ms": p99, "latency": runs}


def half_load(bench: Bench, peak: float) -> tuple[dict[str, float], ...]:
    """The relay's latency, then Offbeat's with the trainer paused, and with it running."""
    relay = bench.relay_latency(peak / 2, bench.seconds)
    worker, idle = bench.worker, bench.latency(peak / 2, bench.seconds)
    before = worker.metric("training_runs_total")
    bench.command("unpin")
    eventually(lambda: worker.metric("training_runs_total") > before, "the trainer to start", 600)
    before, cpu = worker.metric("training_runs_total"), cpu_seconds(trainer := worker.trainer())
    training = bench.latency(peak / 2, bench.seconds) | {
        "trainer_cpu_seconds": round(cpu_seconds(trainer) - cpu, 1),
        "training_runs": worker.metric("training_runs_total") - before,
    }
    bench.command("pin")
    eventually(lambda: resting(trainer), "the last training run to end", 600)
    return relay, idle, training


def resting(process: int) -> bool:
    before = cpu_seconds(process)
    time.sleep(2)
    return cpu_seconds(process) == before


def measure(seconds: float) -> dict[str, object]:
    extra = Extra(java=SHORT_PAUSES)
    with tempfile.TemporaryDirectory() as folder, LocalKafka(Path(folder) / "kafka", extra=extra) as broker:
        deployment = Deployment(broker.bootstrap, "speed", Path(folder))
        try:
            bench = Bench(deployment, seconds)
            bench.start(MIN_INTERVAL)
            bench.digest(ENTITIES * bench.feed.per_window)
            result = throughput(bench)
            bench.start(None)
            result["once_a_minute"] = bench.latency(ENTITIES / 60, seconds)  # since entities take turns
            bench.start("0s")
            return result | forecasting(bench)
        finally:
            deployment.close()
