"""Carries out erasures. It keeps no state: after a crash, the next leader does every step again.

1. Every Engine is told the names, and says what other names they went by, until there are no more.
2. The Engines take snapshots until the journal and the snapshots from before that have been trimmed away.
3. The same for the Learner, which by then has had all the evidence about them.
4. Delivery drops what it holds about them, but for the ends that receivers are still owed.
5. Retained MQTT messages are cleared, and on the embedded journal, what was published is deleted.
6. The receipts are written, and the requests are trimmed away.

An entity that still reports starts anew after the last batch of step 1. What it publishes from there on is left alone.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from offbeat.base.durations import format_duration, to_datetime
from offbeat.base.episodes import Episode
from offbeat.intake.journal import ENTRIES, JournalBatch, partitions_of
from offbeat.service import audit
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.erasures import Cut, Found, Receipt, Request, Run, joined, offset_of, receipts_in, requests_in
from offbeat.service.ingest.journal_writer import JournalWriter
from offbeat.service.learning.releases import send_erasure
from offbeat.service.outputs.delivery import Delivery
from offbeat.service.outputs.ledger_store import deliveries_in
from offbeat_connectors.log.interface import OffsetsGone, Outgoing, Partition, Polled, Reader, Record

POLL_SECONDS, FIRST_NUDGE_SECONDS, LAST_NUDGE_SECONDS, OVERDUE_SECONDS = 0.1, 0.3, 30.0, 120.0
MAX_PASSES = 8  # each follows one more merge that was still on its way
NAMES_PER_RECORD = 200
MAX_RUNS = 10_000  # of dead letters in a receipt; beyond that, others' that lie between them are hidden too
Clear = Callable[[Mapping[str, Cut], int], Awaitable[bool]]  # of MQTT's retained messages; says whether all went
_DECODE = msgspec.json.Decoder(Request | Found).decode


@dataclass
class _Outcome:
    """What a round of erasures has done, for their receipts."""

    listed: set[str]  # in the entity table
    cuts: dict[str, Cut] = field(default_factory=dict)  # of the names that are done
    removed: set[str] = field(default_factory=set)  # names of which records were deleted
    owed: set[str] = field(default_factory=set)  # names whose alerts' ends a receiver has yet to take
    letters: dict[str, list[Run]] = field(default_factory=dict)  # by name, dead letters that could not be deleted
    cleared: bool = True  # of all retained MQTT messages


class Eraser:
    def __init__(self, context: Context, writer: JournalWriter, delivery: Delivery, clear: Clear | None) -> None:
        self._delivery = delivery
        self._context, self._writer, self._clear, self._home = context, writer, clear, requests_in(context.kafka)
        self._requests: dict[str, str] = {}
        self._pairs: list[tuple[str, str]] = []
        self._reader: Reader

    async def run(self) -> None:
        cluster = self._context.cluster
        try:
            await cluster.scrub(self._home)
            async with cluster.consumer(fetch_max_wait_ms=250) as self._reader:
                self._reader.assign([self._home])
                self._reader.seek(self._home, (await self._reader.beginning_offsets([self._home]))[self._home])
                self._requests, self._pairs = {}, []
                while True:
                    if self._take(await self._reader.poll(0.5)):
                        await self._erase_all()
        except OffsetsGone:  # another worker has been the leader meanwhile
            await self.run()
        finally:
            self._context.metrics.erasures.set(0)

    async def _erase_all(self) -> None:
        """Requests that come meanwhile join in, since the topic can be trimmed only from its start."""
        context = self._context
        outcome = _Outcome(listed=set(context.table.rows["entity"]))  # as it is before any snapshot is asked for
        await self._read()
        while unerased := self._names() - outcome.cuts.keys():
            asked = Cut(None, wall_clock() // 1000)
            outcome.removed |= await self._remove(context.kafka.input, dict.fromkeys(unerased, asked))
            offsets, erased_at = await self._tell_engines(set(outcome.cuts))
            await self._tell_learner(set(offsets))
            cuts = {name: Cut(offset, wall_clock() // 1000) for name, offset in offsets.items()}
            outcome.owed |= await self._tell_delivery(cuts)
            if self._clear and not await self._clear(cuts, erased_at):
                outcome.cleared = False
            outcome.removed |= await self._remove(context.kafka.input, dict.fromkeys(cuts, Cut(None, erased_at)))
            for topic in context.kafka.published:
                outcome.removed |= await self._remove(topic, cuts)
            outcome.letters |= await self._letters_left(cuts)
            outcome.cuts |= cuts
            await self._read()
        outcome.listed |= set(context.table.rows["entity"])
        receipts = [self._receipt(number, entity, outcome) for number, entity in self._requests.items()]
        end, home = await self._reader.position(self._home), receipts_in(context.kafka)
        await context.erased.trim(context.cluster, context.kafka, wall_clock())
        await context.cluster.send(Outgoing(home.topic, msgspec.json.encode(one), partition=0) for one in receipts)
        for receipt in receipts:
            context.erased.add(receipt)
        await self._until_trimmed({self._home: end}, lambda _: context.cluster.trim(self._home, end))
        await context.cluster.scrub(self._home)
        if receipts:
            log.info("%d erasures are complete", len(receipts))
        self._requests, self._pairs = {}, []
        context.metrics.erasures.set(0)

    def _take(self, polled: Polled) -> bool:
        for record in polled.get(self._home, ()):
            with suppress(msgspec.MsgspecError):
                if isinstance(told := _DECODE(record.value or b""), Found):
                    self._pairs += told.pairs
                elif told.id not in self._context.erased.receipts:
                    self._requests[told.id] = told.entity
        self._context.metrics.erasures.set(len(self._requests))
        return bool(polled)

    async def _read(self) -> None:
        end = (await self._reader.end_offsets([self._home]))[self._home]
        while await self._reader.position(self._home) < end:
            self._take(await self._reader.poll(0.5))

    def _names(self, entity: str | None = None) -> set[str]:
        """All that one request is of, or that any is."""
        names = {entity} if entity else set(self._requests.values())
        while more := {name for pair in self._pairs if not names.isdisjoint(pair) for name in pair} - names:
            names |= more
        return names

    async def _tell_engines(self, done: set[str]) -> tuple[dict[str, int], int]:
        """Returns the journal offset at which each name was last erased, and the time in milliseconds.

        The last pass comes after any window that was on its way from one name to another.
        """
        context, journal = self._context, dict[Partition, int]()
        offsets: dict[str, int] = {}
        for turn in range(MAX_PASSES):
            names, heard = self._names() - done, len(self._pairs)
            for part in _in_parts(names):
                journal = await self._writer.announce(JournalBatch(wall_clock(), ENTRIES.to_frame(), erase=part))
                by_number = {partition.partition: offset for partition, offset in journal.items()}
                homes = partitions_of(part, context.partitions).tolist()
                offsets |= {name: by_number[home] for name, home in zip(part, homes, strict=True)}
            erased_at = wall_clock() // 1000
            while True:
                marks = await context.cluster.committed(context.kafka.own("engine"), list(journal))
                if all(part in marks and marks[part].offset > offset for part, offset in journal.items()):
                    break
                await asyncio.sleep(POLL_SECONDS)
            await self._read()
            if turn and len(self._pairs) == heard and self._names() - done == names:
                break

        async def ask_for_snapshots(left: list[Partition]) -> None:
            batch = JournalBatch(wall_clock(), ENTRIES.to_frame(), erase=[])
            await self._writer.announce(batch, {part.partition for part in left})

        snapshots = [Partition(context.kafka.own("snapshots"), part.partition) for part in journal]
        ends = await self._reader.end_offsets(snapshots) | {part: offset + 1 for part, offset in journal.items()}
        await self._until_trimmed(ends, ask_for_snapshots)
        return offsets, erased_at

    async def _tell_learner(self, names: set[str]) -> None:
        cluster, kafka = self._context.cluster, self._context.kafka
        for part in _in_parts(names):
            await send_erasure(cluster, kafka, part)
        ends = await self._reader.end_offsets(
            [Partition(kafka.own(name), 0) for name in ("evidence", "learner-snapshots")]
        )
        await self._until_trimmed(ends, lambda _: send_erasure(cluster, kafka, []))

    async def _tell_delivery(self, cuts: Mapping[str, Cut]) -> set[str]:
        """Returns the names whose alerts' ends a receiver has yet to take."""

        def erases(episode: Episode, published: int) -> bool:
            cut = cuts.get(episode.entity or "")
            return cut is not None and cut.covers(published, offset_of(episode))

        home = deliveries_in(self._context.kafka)
        start, owed = await self._delivery.erase(erases)
        await self._until_trimmed({home: start}, lambda _: self._context.cluster.trim(home, start))
        return owed

    async def _until_trimmed(
        self, ends: Mapping[Partition, int], nudge: Callable[[list[Partition]], Awaitable[None]]
    ) -> None:
        began, nudged, told = time.monotonic(), -LAST_NUDGE_SECONDS, False
        while True:
            first = await self._reader.beginning_offsets(ends)
            if not (left := [partition for partition, end in ends.items() if first[partition] < end]):
                return
            now = time.monotonic()
            if now - nudged >= min(FIRST_NUDGE_SECONDS + (now - began) / 10, LAST_NUDGE_SECONDS):
                nudged = now
                await nudge(left)
            if now - began >= OVERDUE_SECONDS and not told:
                told = True
                log.error('an erasure is waiting for "%s" to be trimmed; workers need Delete on it', left[0].topic)
            await asyncio.sleep(POLL_SECONDS)

    async def _remove(self, topic: str, cuts: Mapping[str, Cut]) -> set[str]:
        """Deletes each name's records from before its cut, if the topic allows. Returns the names that had any."""
        kafka = self._context.kafka
        owners = audit.owners(kafka, topic, cuts.keys())
        removed: set[str] = set()

        def chosen(record: Record) -> bool:
            names = owners(record)
            offset = audit.journal_offset(kafka, record) if names else None
            covered = {name for name in names if cuts[name].covers(record.timestamp, offset)}
            removed.update(covered)
            return bool(covered)

        await self._context.cluster.remove(topic, chosen)
        return removed

    async def _letters_left(self, cuts: Mapping[str, Cut]) -> dict[str, list[Run]]:
        """Finds each name's dead letters now, since with only its fingerprint they could not be searched for."""
        cluster = self._context.cluster
        topic = self._context.kafka.dead_letter_topic
        owners = audit.owners(self._context.kafka, topic, cuts.keys())
        letters: dict[str, list[Run]] = {name: [] for name in cuts}
        for partition in await cluster.partitions(topic):
            async for record in cluster.read_all(partition):
                for name in owners(record):
                    if cuts[name].covers(record.timestamp):
                        letters[name].append(Run(record.partition, record.offset, record.offset + 1))
                    if len(letters[name]) > 2 * MAX_RUNS:
                        letters[name] = _few(letters[name])
        return letters

    def _receipt(self, number: str, entity: str, outcome: _Outcome) -> Receipt:
        context, names = self._context, self._names(entity) - {""}
        settings, kafka = context.settings, context.kafka
        erased = [
            "its window, long memory, location and forecasts that awaited scoring",
            "neighbours' copies of its readings",
            "the journal and its snapshots",
            "the Learner's evidence, replay store and snapshots",
            "its alerts that were waiting for a receiver",
        ]
        left = ["what models, blends and drift monitors have learned from it, which holds no name and no reading"]
        if settings.kafka:
            sources = {kafka.input, *(own.topic or own.pattern or "" for own in settings.sources.values())} - {""}
            left += [
                f"your own topics: {', '.join(sorted(sources))}",
                f"{', '.join(kafka.published)}, from which Kafka cannot delete single records. They lapse with the "
                f"topics' retention, which audit.keep gives as {format_duration(settings.audit.keep)}, and Offbeat "
                "no longer shows them",
                "the brokers' disks, until they delete the segments that were trimmed",
            ]
        else:
            erased.append("its input, forecasts, alerts and dead letters, and their bytes in the embedded journal")
        if self._clear and outcome.cleared:
            erased.append("retained MQTT messages")
        elif self._clear:
            left.append("retained MQTT messages, since the broker refused or was away: mend that, and erase again")
        if not names.isdisjoint(outcome.owed):
            left.append(
                "its name and bed, sealed, until a receiver that is down takes its alerts' ends: a week at most"
            )
        if not names.isdisjoint(outcome.listed):
            left.append("its row of the entity table, which is also in the journal: remove it, and erase again")
        left.append("what was published under an earlier name of its, if another entity has since used that name")
        left.append("whatever subscribers, webhooks and exports have been given, and any backup")
        left.append("readings under its name that have yet to be read, which will start a new entity")
        found = not names.isdisjoint({*outcome.removed, *(name for pair in self._pairs for name in pair)})
        offsets = {context.erased.fingerprint(name): outcome.cuts[name].offset for name in names}
        cuts = {mark: offset for mark, offset in offsets.items() if offset is not None}
        letters = _few([run for name in names for run in outcome.letters[name]])
        return Receipt(
            number, to_datetime(wall_clock()), found, len(names), erased, left, sorted(offsets), cuts, letters
        )


def _few(runs: list[Run]) -> list[Run]:
    """Returns at most MAX_RUNS runs that cover them all."""
    gap = 0
    while len(runs := joined(runs, gap)) > MAX_RUNS:
        gap = 2 * gap + 1
    return runs


def _in_parts(names: set[str]) -> list[list[str]]:
    ordered = sorted(names - {""})
    return [ordered[first : first + NAMES_PER_RECORD] for first in range(0, len(ordered), NAMES_PER_RECORD)]
