"""Feeds a deployment, inflicts faults on it, and gathers what it did."""

import asyncio
import json
import queue
import random
import resource
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import httpx
import msgspec
import polars as pl

from deployment import Deployment, LocalKafka, Worker, eventually
from faults.audit import TEMPORARY, Trace
from faults.pages import RULES, SECOND, SILENT_FOR
from faults.receiver import Receiver
from faults.script import Step, script
from offbeat.base.archive import unpack
from offbeat.learning import state
from offbeat.service.context import Context
from offbeat.service.erasures import Erased, Request, read_secrets, requests_in
from offbeat.service.outputs.ledger_store import LedgerStore
from offbeat.settings import OWN_TOPICS
from offbeat_connectors.errors import Outage
from offbeat_connectors.log import chunks
from offbeat_connectors.log.interface import Outgoing, Partition

SESSION_SECONDS = 2
KAFKA = f'snapshot_interval = "3s"\nsession_timeout = "{SESSION_SECONDS}s"\n'
DECK = {"kill": 6, "wipe": 6, "stall": 10, "full_disk": 4, "join_or_leave": 10, "receiver_down": 3, "broker": 1}
BROKER_FAULTS = ("broker_restart", "broker_kill", "broker_full_disk")
SENDS_PER_SECOND = 4


class Run:
    def __init__(
        self, broker: LocalKafka, deployment: Deployment, receiver: Receiver, model: Path | None, seed: int, rest: float
    ) -> None:
        """`rest` is the mean seconds from a worker's serving to the next fault."""
        self.broker, self.deployment, self.receiver, self.rest = broker, deployment, receiver, rest
        self.arguments = ("-m", model.resolve()) if model else ()
        self.events, self.erasures, self.models = Counter(), queue.Queue(), []  # the last as served at each fault
        self.erased: list[str] = []
        self.rng, self.done = random.Random(seed), Counter()
        self.workers: list[Worker] = []
        self.busy: dict[Worker, threading.Timer] = {}  # stalled, or with a full disk
        self.leaving: list[Worker] = []
        self.journal: dict[int, dict[int, bytes]] = defaultdict(dict)
        self.written: dict[tuple[int, int], int] = {}
        self.bad: set[bytes] = set()
        self.sent = 0  # readings
        self.learner = None  # as it ended

    def play(self, readings: pl.DataFrame, rate: int, faults: list[str], count: int | None = None) -> Trace:
        """Feeds for as long as the faults last, or with none, the first `count` readings."""
        self.join(), self.join()
        eventually(lambda: all(worker.ready() for worker in self.workers), "the workers to start")
        calm, over = threading.Event(), threading.Event()
        lookback = self.deployment.settings.forecast.lookback
        records = islice(script(readings, lookback, self.bad, self.rng.getrandbits(32), self.events), count)
        feeder, follower = self._persist(self._feed(records, rate, calm)), self._persist(self._follow(over))
        eraser = self._persist(self._erase())
        try:
            for number, fault in enumerate(faults, 1):
                if not feeder.is_alive():
                    sys.exit("the readings ran out before the faults did; lower --rate")
                self._inflict(fault)
                print(f"{time.strftime('%X')} fault {number}: {fault}", file=sys.stderr)
            if faults:
                calm.set()
            feeder.join()
            self.erasures.put(None), eraser.join()
            for timer in self.busy.values():
                timer.join()
            return self._collect(over, follower)
        finally:
            calm.set(), over.set()

    def join(self, folder: Path | None = None) -> None:
        self.workers.append(self.deployment.start(*self.arguments, wait=False, folder=folder))

    def _inflict(self, fault: str) -> None:
        """On a worker that is serving, while others may still be recovering from the faults before."""

        def serving() -> list[Worker]:
            self.busy = {worker: timer for worker, timer in self.busy.items() if timer.is_alive()}
            return [worker for worker in self.workers if worker not in self.busy and worker.ready()]

        luck, pause = self.rng.random(), self.rng.uniform(0.2, 1.5)
        candidates = eventually(serving, "a worker to serve")
        victim = candidates[int(luck * len(candidates))]
        time.sleep(2 * self.rest * self.rng.random())
        with suppress(httpx.TransportError):
            self.models.append(victim.get("/api/learning").json()["serving"])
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
        elif fault == "receiver_down":
            self.receiver.down_until = time.monotonic() + 3 * pause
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

    def _feed(self, steps: Iterator[Step], rate: int, calm: threading.Event) -> Callable:
        unsent, kafka, doomed, ends = [], self.deployment.kafka, [], {}

        last_words = []

        async def feed(cluster) -> None:
            while True:
                if not unsent:
                    room = 0 if calm.is_set() else rate // SENDS_PER_SECOND
                    while room and (step := next(steps, None)):
                        last_words[:] = step.last_words
                        unsent.extend(Outgoing(kafka.input, data, key.encode()) for key, data in step.records)
                        doomed.extend(step.erase)
                        self.sent, room = self.sent + 1, room - (not step.hurried)
                    if not unsent:
                        unsent.extend(Outgoing(kafka.input, data, key.encode()) for key, data in last_words)
                        last_words.clear()
                    if not unsent:
                        return
                offsets, _ = await asyncio.gather(cluster.send(unsent), asyncio.sleep(1 / SENDS_PER_SECOND))
                for one, offset in zip(unsent, offsets, strict=True):
                    ends[Partition(kafka.input, cluster.partition_of(one.key, kafka.partitions))] = offset
                while doomed:
                    self.erasures.put((doomed.pop(), dict(ends)))
                unsent.clear()

        return feed

    def _erase(self) -> Callable:
        kafka, waiting = self.deployment.kafka, []

        async def erase(cluster) -> None:
            while waiting or (task := await asyncio.to_thread(self.erasures.get)):
                name, ends = waiting[0] if waiting else task
                waiting[:] = [(name, ends)]
                marks = await cluster.committed(kafka.group, list(ends))
                if all(part in marks and marks[part].offset > end for part, end in ends.items()):
                    request = msgspec.json.encode(Request(str(len(self.erased)), name))
                    await cluster.send([Outgoing(requests_in(kafka).topic, request, partition=0)])
                    self.erased.append(waiting.pop()[0])
                await asyncio.sleep(0.2)

        return erase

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
                        now = time.time_ns() // 1000
                        self.written |= {(partition.partition, record.offset): now for record in records}

        return follow

    def _drain(self) -> dict[tuple[int, int], bytes]:
        """Waits until the Engines have applied all that was sent, and returns that."""
        deployment, kafka = self.deployment, self.deployment.kafka
        inputs = {(found.partition, found.offset): found.value for found in deployment.read(kafka.input)}
        eventually(lambda: deployment.committed(kafka.partitions) == len(inputs), "all input to be journalled")
        eventually(lambda: not deployment.read(requests_in(kafka).topic), "the erasures")
        for _ in range(2):  # lag is measured once a second
            time.sleep(2)
            eventually(lambda: all(w.ready() and not w.metric("journal_lag") for w in self.workers), "the Engines")
        return inputs

    def _close_all(self, inputs: dict[tuple[int, int], bytes]) -> None:
        """Closes every stay that is left, so that every alert must end."""
        sent = [json.loads(data) for data in inputs.values() if data not in self.bad]
        merged = {one["entity"] for one in sent if "merge_into" in one}
        names = ({one["entity"] for one in sent} - merged) | {name.removesuffix(TEMPORARY) for name in merged}
        now = datetime.now(UTC).isoformat()
        closes = {name: json.dumps({"entity": name, "time": now, "close": True}) for name in names - set(self.erased)}
        records = [Outgoing(self.deployment.kafka.input, data.encode(), name.encode()) for name, data in closes.items()]
        self.deployment.on_cluster(lambda cluster: cluster.send(records))

    def _collect(self, over: threading.Event, follower: threading.Thread) -> Trace:
        deployment, kafka = self.deployment, self.deployment.kafka
        inputs = self._drain()
        drained_at = time.monotonic()
        group, evidence = kafka.own("learner"), Partition(kafka.own("evidence"), 0)

        async def learner_is_done(cluster) -> bool:
            async with cluster.consumer() as asker:
                end = (await asker.end_offsets([evidence]))[evidence]
            return (await cluster.committed(group, [evidence]))[evidence].offset == end

        # Read before the stays are closed and the workers stop, since a stop publishes whatever is still owed.
        forecasts = [json.loads(found.value) for found in deployment.read(kafka.output)]
        calm_at = time.time_ns() // 1000
        time.sleep(max(drained_at + SILENT_FOR / SECOND - time.monotonic(), 0))  # so every monitor is silent
        self._close_all(inputs)
        inputs = self._drain()
        eventually(lambda: deployment.on_cluster(learner_is_done), "the Learner")
        alerts = {found.offset: json.loads(found.value) for found in deployment.read(kafka.alerts_topic)}

        async def all_are_delivered(cluster) -> bool:
            context = Context(deployment.settings, kafka, cluster, None, 0)
            context.erased = await Erased.read(cluster, deployment.settings)
            async with cluster.consumer() as asker:
                ledger = await LedgerStore(context, asker).load()
            return ledger.places.get(0, 0) > max(alerts, default=-1) and not any(
                box.waiting for box in ledger.outboxes.values()
            )

        eventually(lambda: deployment.on_cluster(all_are_delivered), "alerts")
        for worker in self.workers:
            assert worker.stop() == 0, worker.log
        for worker in self.leaving:  # 1 if the broker went away meanwhile
            assert worker.process.wait(60) == 0 or "could not stop cleanly" in worker.log, worker.log
        over.set(), follower.join()
        applied = sum(header["accepted"] for header, _ in self._snapshots("snapshots"))
        ((_, data),) = self._snapshots("learner-snapshots")
        secrets = deployment.on_cluster(lambda cluster: read_secrets(cluster, deployment.settings))
        self.learner = state.load(data, deployment.settings, secrets)
        stored = [found.value for name in OWN_TOPICS for found in deployment.read(kafka.own(name))]
        receipts = {json.loads(found.value)["id"] for found in deployment.read(kafka.own("receipts"))}
        letters = [dict(found.headers) for found in deployment.read(kafka.dead_letter_topic)]
        dead = {(int(letter["offbeat.partition"]), int(letter["offbeat.offset"])) for letter in letters}
        learned = set(self.learner.replay.rows()["entity"].tolist())
        erasure = self.erased, receipts, stored, learned
        pages = list(alerts.values()), self.receiver.taken, calm_at
        return Trace(inputs, self.bad, self.journal, self.written, forecasts, dead, applied, *pages, *erasure)

    def _snapshots(self, topic: str) -> list[tuple[dict, bytes]]:
        """The latest in each partition, with its header."""
        joiner, found = chunks.Joiner(), defaultdict(list)
        for record in self.deployment.read(self.deployment.kafka.own(topic)):
            if whole := joiner.add(record.offset, record.value):
                found[record.partition].append((unpack(whole[1], "snapshot", "learner")[0], whole[1]))
        return [max(own[::-1], key=lambda one: (one[0].get("term"), one[0]["offset"])) for own in found.values()]


def alert_tables(receiver: Receiver) -> str:
    """The settings of the rules that the audit checks."""
    lines = []
    for name, rule in RULES.items():
        lines.append(f"[alerts.{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in (rule | {"webhook": receiver.url}).items()]
    return "\n".join(lines) + "\n"


def _limit_files(process: int, size: int) -> None:
    resource.prlimit(process, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def deal(count: int, seed: int) -> list[str]:
    rng, faults = random.Random(seed), []
    while len(faults) < count:
        faults += rng.sample(list(DECK), sum(DECK.values()), counts=DECK.values())
    brokers = iter(BROKER_FAULTS * count)
    return [next(brokers) if fault == "broker" else fault for fault in faults[:count]]
