"""Runs two and three workers on real readings through seeded faults, and audits the result. Exits 1 on any fault.

It starts its own Kafka on loopback, and stops by itself. With --learning it makes an undisturbed run too, and compares
their errors over the last third of the readings. A full disk is a file size limit of zero, which needs Linux.
"""

import argparse
import asyncio
import json
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import torch

import task_files
from accuracy import trained
from audit import ARCHIVED, STALE, Trace, audit
from deployment import Deployment, LocalKafka, Worker, as_table, eventually
from offbeat import Settings, TrainedModel
from offbeat.base.archive import unpack
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history.log import settle
from offbeat.learning import state
from offbeat.windows.thinning import thinning_period
from offbeat_connectors.errors import Outage
from offbeat_connectors.log import chunks
from offbeat_connectors.log.interface import Outgoing, Partition

SESSION_SECONDS = 3
KAFKA = f'snapshot_interval = "3s"\nsession_timeout = "{SESSION_SECONDS}s"\n'
DECK = {"kill": 3, "wipe": 3, "stall": 5, "full_disk": 2, "join_or_leave": 5, "broker": 2}
BROKER_FAULTS = ("broker_restart", "broker_kill", "broker_full_disk")
SENDS_PER_SECOND = 4


def script(readings: pl.DataFrame, bad: set[bytes], seed: int) -> Iterator[list[tuple[str, bytes]]]:
    """Keyed records, a reading's worth at a time. Some are corrected or retracted later, so a repeat would show."""
    rng, later, met = random.Random(seed), defaultdict(list), set()
    endings = set(readings["entity"].is_last_distinct().arg_true())
    for place, row in enumerate(readings.iter_rows(named=True)):
        entity, sent, luck = row["entity"], row | {"time": row["time"].isoformat()}, rng.random()
        faulty = None
        if luck < 0.02:
            later[place + rng.randint(1, 200)].append(sent)
            sent = sent | {"value": 2 * sent["value"] + 1}
        elif luck < 0.025:
            later[place + rng.randint(1, 200)].append(sent | {"value": None, "retract": True})
        elif luck < 0.03:
            faulty = rng.choice([{"time": "noon"}, {"value": "high"}, {"entity": None}, {"time": "2999-01-01T00:00Z"}])
        elif luck < 0.032 and entity in met:
            later[place].append(sent | {"variable": ARCHIVED, "time": "1999-01-01T00:00:00Z"})
        if place in endings and rng.random() < 0.3:  # a close, and later a straggler that it must bar
            later[place + 201].append({"entity": entity, "time": sent["time"], "close": True})
            later[place + rng.randint(202, 3000)].append(straggler := sent | {"variable": STALE})
            bad.add(json.dumps(straggler).encode())
        records = [(one["entity"], json.dumps(one).encode()) for one in (sent, *later.pop(place, ()))]
        if faulty:
            records.insert(0, (entity, json.dumps(sent | faulty).encode()[: rng.choice([None, None, 40])]))
            bad.add(records[0][1])
        met.add(entity)
        yield records


def plain(readings: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Leaves out what thinning and the rules for clock jumps would act on: the audit's windows have neither."""
    lookback, time = settings.forecast.lookback, pl.col("time")
    readings = readings.sort("time", maintain_order=True).with_columns(
        time.dt.truncate(f"{thinning_period(lookback)}us")
    )
    return readings.filter((time.diff().dt.total_microseconds().fill_null(0).max() < lookback // 8).over("entity"))


class Run:
    def __init__(self, broker: LocalKafka, deployment: Deployment, model: Path, seed: int) -> None:
        self.broker, self.deployment, self.model = broker, deployment, model.resolve()
        self.rng, self.done = random.Random(seed), Counter()
        self.workers: list[Worker] = []
        self.busy: dict[Worker, threading.Timer] = {}  # stalled, or with a full disk
        self.leaving: list[Worker] = []
        self.journal: dict[int, dict[int, bytes]] = defaultdict(dict)
        self.bad: set[bytes] = set()
        self.sent = 0  # readings
        self.learner = None  # as it ended

    def play(self, readings: pl.DataFrame, rate: int, faults: list[str], count: int | None = None) -> Trace:
        """Feeds for as long as the faults last, or with none, the first `count` readings."""
        self.join(), self.join()
        eventually(lambda: all(worker.ready() for worker in self.workers), "the workers to start")
        calm, over = threading.Event(), threading.Event()
        records = islice(script(readings, self.bad, self.rng.getrandbits(32)), count)
        feeder, follower = self._persist(self._feed(records, rate, calm)), self._persist(self._follow(over))
        try:
            for number, fault in enumerate(faults, 1):
                if not feeder.is_alive():
                    sys.exit("the readings ran out before the faults did; lower --rate")
                self._inflict(fault)
                print(f"{time.strftime('%X')} fault {number}: {fault}", file=sys.stderr)
            if faults:
                calm.set()
            feeder.join()
            for timer in self.busy.values():
                timer.join()
            return self._collect(over, follower)
        finally:
            calm.set(), over.set()

    def join(self, folder: Path | None = None) -> None:
        self.workers.append(self.deployment.start("-m", self.model, wait=False, folder=folder))

    def _inflict(self, fault: str) -> None:
        """On a worker that is serving, while others may still be recovering from the faults before."""

        def serving() -> list[Worker]:
            self.busy = {worker: timer for worker, timer in self.busy.items() if timer.is_alive()}
            return [worker for worker in self.workers if worker not in self.busy and worker.ready()]

        luck, pause = self.rng.random(), self.rng.uniform(0.2, 1.5)
        candidates = eventually(serving, "a worker to serve")
        victim = candidates[int(luck * len(candidates))]
        time.sleep(pause)
        if fault == "join_or_leave":
            fault = "join" if len(self.workers) == 2 else "leave"
        self.done[fault] += 1
        if fault in ("kill", "wipe"):
            victim.kill() if fault == "kill" else victim.kill_and_wipe()
            self.workers.remove(victim)
            self.join(victim.folder)
        elif fault == "join":
            self.join()
        elif fault == "leave":
            victim.process.terminate()
            self.workers.remove(victim)
            self.leaving.append(victim)
        elif fault == "stall":
            victim.process.send_signal(signal.SIGSTOP)
            self._undo(victim, SESSION_SECONDS + 2 * pause, lambda: victim.process.send_signal(signal.SIGCONT))
        elif fault == "full_disk":
            _limit_files(victim.process.pid, 0)
            self._undo(victim, 2 + pause, lambda: _limit_files(victim.process.pid, resource.RLIM_INFINITY))
        else:
            if fault == "broker_full_disk":  # Kafka halts when it cannot write
                _limit_files(self.broker.process.pid, 0)
                time.sleep(2)
            if fault != "broker_restart":
                self.broker.process.kill()
            self.broker.stop()
            self.broker.start()

    def _undo(self, worker: Worker, seconds: float, action: Callable[[], None]) -> None:
        self.busy[worker] = threading.Timer(seconds, action)
        self.busy[worker].start()

    def _persist(self, action: Callable) -> threading.Thread:
        def run() -> None:
            while True:
                with suppress(Outage):
                    return self.deployment.on_cluster(action)
                time.sleep(0.2)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _feed(self, records: Iterator[list[tuple[str, bytes]]], rate: int, calm: threading.Event) -> Callable:
        unsent: list[Outgoing] = []

        async def feed(cluster) -> None:
            while unsent or not calm.is_set():
                if not unsent:
                    for _, group in zip(range(rate // SENDS_PER_SECOND), records, strict=False):
                        unsent.extend(Outgoing(self.deployment.kafka.input, data, key.encode()) for key, data in group)
                        self.sent += 1
                    if not unsent:
                        return
                await asyncio.gather(cluster.send(unsent), asyncio.sleep(1 / SENDS_PER_SECOND))
                unsent.clear()

        return feed

    def _follow(self, over: threading.Event) -> Callable:
        """The workers trim their journal, so the audit keeps its own copy."""
        kafka = self.deployment.kafka

        async def follow(cluster) -> None:
            partitions = [Partition(kafka.own("journal"), number) for number in range(kafka.partitions)]
            async with cluster.consumer() as reader:
                reader.assign(partitions)
                for partition in partitions:
                    reader.seek(partition, len(self.journal[partition.partition]))
                while (found := await reader.poll(1)) or not over.is_set():
                    for partition, records in found.items():
                        self.journal[partition.partition] |= {record.offset: record.value for record in records}

        return follow

    def _collect(self, over: threading.Event, follower: threading.Thread) -> Trace:
        deployment, kafka = self.deployment, self.deployment.kafka
        inputs = {(found.partition, found.offset): found.value for found in deployment.read(kafka.input)}
        eventually(lambda: deployment.committed(kafka.partitions) == len(inputs), "all input to be journalled")
        for _ in range(2):  # lag is measured once a second
            time.sleep(2)
            eventually(lambda: all(w.ready() and not w.metric("journal_lag") for w in self.workers), "the Engines")
        group, evidence = kafka.own("learner"), Partition(kafka.own("evidence"), 0)

        async def learner_is_done(cluster) -> bool:
            async with cluster.consumer() as asker:
                end = (await asker.end_offsets([evidence]))[evidence]
            return (await cluster.committed(group, [evidence]))[evidence].offset == end

        eventually(lambda: deployment.on_cluster(learner_is_done), "the Learner")
        # Read before the workers stop, since a stop publishes whatever is still owed.
        forecasts = [json.loads(found.value) for found in deployment.read(kafka.output)]
        for worker in self.workers:
            assert worker.stop() == 0, worker.log
        for worker in self.leaving:  # 1 if the broker went away meanwhile
            assert worker.process.wait(60) == 0 or "could not stop cleanly" in worker.log, worker.log
        over.set(), follower.join()
        applied = sum(header["accepted"] for header, _ in self._snapshots("snapshots"))
        ((_, data),) = self._snapshots("learner-snapshots")
        self.learner = state.load(data, deployment.settings)
        letters = [dict(found.headers) for found in deployment.read(kafka.dead_letter_topic)]
        dead = {(int(letter["offbeat.partition"]), int(letter["offbeat.offset"])) for letter in letters}
        return Trace(inputs, self.bad, self.journal, forecasts, dead, applied)

    def _snapshots(self, topic: str) -> list[tuple[dict, bytes]]:
        """The latest in each partition, with its header."""
        joiner, found = chunks.Joiner(), defaultdict(list)
        for record in self.deployment.read(self.deployment.kafka.own(topic)):
            if whole := joiner.add(record.offset, record.value):
                found[record.partition].append((unpack(whole[1], "snapshot", "learner")[0], whole[1]))
        return [max(own[::-1], key=lambda one: (one[0].get("term"), one[0]["offset"])) for own in found.values()]


def _limit_files(process: int, size: int) -> None:
    resource.prlimit(process, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def deal(count: int, seed: int) -> list[str]:
    rng, faults = random.Random(seed), []
    while len(faults) < count:
        faults += rng.sample(list(DECK), sum(DECK.values()), counts=DECK.values())
    brokers = iter(BROKER_FAULTS * count)
    return [next(brokers) if fault == "broker" else fault for fault in faults[:count]]


def awaiting_amends(trace: Trace) -> pl.DataFrame:
    """Entity, and its clock's `first` and `last` times, while a reading stood that was then corrected or retracted."""
    sent = [json.loads(data) for _, data in sorted(trace.inputs.items()) if data not in trace.bad]
    rows = pl.DataFrame(sent, {"entity": pl.String, "variable": pl.String, "time": pl.String, "value": pl.Float64})
    rows = rows.with_columns(pl.col("time").str.to_datetime("%+", time_unit="us", time_zone="UTC"))
    rows = rows.with_columns(last=pl.col("time").cum_max().over("entity"))
    each = rows.group_by("entity", "variable", "time").agg(pl.max("last"), pl.col("value").n_unique())
    return each.filter(pl.col("value") > 1).select("entity", "last", first="time")


def errors(readings: pl.DataFrame, runs: list[list[dict]], since, spans: pl.DataFrame) -> tuple[int, list[float]]:
    """Relative MAE of each run, on the forecasts that all of them made from an origin after `since` and in no span."""
    keys, series = ["entity", "origin", "variable", "time"], ["entity", "variable"]
    tables = [as_table(run).filter(pl.col("origin") > since).unique(keys, keep="last") for run in runs]
    known = readings.sort("time").select(*series, read=pl.col("time"), actual="value")
    inside = (
        tables[0].select(keys[:2]).unique().join(spans, "entity").filter(pl.col("origin").is_between("first", "last"))
    )
    rows = tables[0].select(keys).join(inside, keys[:2], how="anti")
    for number, table in enumerate(tables):
        rows = rows.join(table.select(*keys, pl.col("value").alias(f"run{number}")), on=keys)
    matching = {"right_on": "read", "by": series, "check_sortedness": False}
    rows = rows.sort("origin").join_asof(known.rename({"actual": "last"}), left_on="origin", **matching).drop("read")
    rows = rows.sort("time").join_asof(known, left_on="time", strategy="nearest", **matching)
    rows = rows.filter(4 * (pl.col("read") - pl.col("time")).abs() <= pl.col("time") - pl.col("origin"))
    each = rows.group_by("variable").agg((pl.col("^run.*$", "last") - pl.col("actual")).abs().mean(), pl.len())
    each = each.filter(pl.col("len") >= 100, pl.col("last") > 0)
    ratios = [float(np.exp((each[f"run{number}"] / each["last"]).log().mean())) for number in range(len(runs))]
    return each["len"].sum(), ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="icu-rolling")
    parser.add_argument("-m", "--model", type=Path, help="by default, the one that accuracy.py trains for the task")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate", type=int, default=400, help="readings per second")
    parser.add_argument("--learning", action="store_true")
    task_files.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder = task_files.make(options, options.task)
    model, settings = options.model or trained(folder, "default")[0], Settings.load(folder / "offbeat.toml")
    readings = plain(pl.read_parquet(folder / "stream.parquet"), settings)
    scratch = Path(tempfile.mkdtemp(prefix="chaos-", dir=options.work.resolve()))
    print(f"Logs are in {scratch}, and are kept if anything fails.", file=sys.stderr)
    result, traces, learned, sent = {}, [], {}, None
    with LocalKafka(scratch / "kafka") as broker:
        plans = {"disturbed": deal(options.faults, options.seed)} | ({"undisturbed": []} if options.learning else {})
        for name, faults in plans.items():
            (scratch / name).mkdir()
            deployment, began = Deployment(broker.bootstrap, name, scratch / name), time.monotonic()
            deployment.configure((folder / "offbeat.toml").read_text(), KAFKA, options.learning)
            run = Run(broker, deployment, model, options.seed)
            try:
                traces.append(run.play(readings, options.rate, faults, sent))
            finally:
                deployment.close()
            sent, models = run.sent, {forecast["model"] for forecast in traces[-1].forecasts}
            result[name] = {"inflicted": run.done, "seconds": round(time.monotonic() - began), "models": len(models)}
            learner = run.learner
            stored = settle(learner.replay.rows(), learner.variables, settings.forecast.lookback)
            learned[name] = {"runs": learner.progress.cycle, "scores": learner.progress.scores, "stored": len(stored)}
            result[name] |= audit(
                traces[-1], Forecaster(settings, TrainedModel.load(model)), recompute=not options.learning
            )
    failed = any(count for found in result.values() for count in found["faults"].values())
    if options.learning:
        # Whether a forecast came before or after a correction is luck, and a few planted values outweigh any model.
        spans, since = awaiting_amends(traces[0]), readings["time"][2 * sent // 3]
        for name, left_out in (("relative_mae_with_planted_values", spans.clear()), ("relative_mae", spans)):
            scored, (disturbed, calm) = errors(readings, [trace.forecasts for trace in traces], since, left_out)
            result[name] = {"scored": scored, "disturbed": disturbed, "undisturbed": calm, "ratio": disturbed / calm}
        # Both Learners must have trained and stored the same readings, and the faults must have added no score.
        hurt, unhurt = learned.values()
        failed |= not (hurt["runs"] and hurt["stored"] == unhurt["stored"] and 0 < hurt["scores"] <= unhurt["scores"])
        failed |= abs(disturbed / calm - 1) > 0.01
        result["learned"] = learned
    print(json.dumps(result, indent=2))
    if failed:
        sys.exit(1)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
