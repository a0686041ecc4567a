"""Carries out erasures. It keeps no state: after a crash, the next leader does every step again.

1. Every Engine is told the names, and says what other names they went by, until there are no more.
2. The Engines take snapshots until the journal and the snapshots from before that have been trimmed away.
3. The same for the Learner, which by then has had all the evidence about them.
4. Retained MQTT messages are cleared, and on the embedded journal, what was published is deleted.
5. The receipts are written, and the requests are trimmed away.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress

import msgspec

from offbeat.base.durations import format_duration, to_datetime
from offbeat.intake.journal import ENTRIES, JournalBatch
from offbeat.service import audit
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.erasures import Found, Receipt, Request, receipts_in, requests_in
from offbeat.service.ingest.journal_writer import JournalWriter
from offbeat.service.learning.releases import send_erasure
from offbeat_connectors.log.interface import OffsetsGone, Outgoing, Partition, Polled, Reader, Record

POLL_SECONDS, FIRST_NUDGE_SECONDS, LAST_NUDGE_SECONDS, OVERDUE_SECONDS = 0.1, 0.3, 30.0, 120.0
MAX_PASSES = 8  # each follows one more merge that was still on its way
NAMES_PER_RECORD = 200
Clear = Callable[[Collection[str]], Awaitable[bool]]  # of MQTT's retained messages; says whether all went
_DECODE = msgspec.json.Decoder(Request | Found).decode


class Eraser:
    def __init__(self, context: Context, writer: JournalWriter, clear: Clear | None) -> None:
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
        context, done, removed = self._context, set[str](), set[str]()
        cleared, listed = True, set(context.table.rows["entity"])  # as it is before any snapshot is asked for
        await self._read()
        while not self._names() <= done:
            await self._remove(context.kafka.input, self._names() - done, removed)
            names = await self._tell_engines(done)
            await self._tell_learner(names)
            cleared = (await self._clear(names) if self._clear else True) and cleared
            for topic in (context.kafka.input, *context.kafka.published):
                await self._remove(topic, names, removed)
            done |= names
            await self._read()
        listed |= set(context.table.rows["entity"])
        receipts = [self._receipt(*request, removed, listed, cleared=cleared) for request in self._requests.items()]
        end, home = await self._reader.position(self._home), receipts_in(context.kafka)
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

    async def _tell_engines(self, done: set[str]) -> set[str]:
        """Gives the names. The last pass comes after any window that was on its way from one to another."""
        context, journal = self._context, dict[Partition, int]()
        names = self._names() - done
        for turn in range(MAX_PASSES):
            names, heard = self._names() - done, len(self._pairs)
            for part in _in_parts(names):
                journal = await self._writer.announce(JournalBatch(wall_clock(), ENTRIES.to_frame(), erase=part))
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
        return names

    async def _tell_learner(self, names: set[str]) -> None:
        cluster, kafka = self._context.cluster, self._context.kafka
        for part in _in_parts(names):
            await send_erasure(cluster, kafka, part)
        ends = await self._reader.end_offsets(
            [Partition(kafka.own(name), 0) for name in ("evidence", "learner-snapshots")]
        )
        await self._until_trimmed(ends, lambda _: send_erasure(cluster, kafka, []))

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

    async def _remove(self, topic: str, names: set[str], removed: set[str]) -> None:
        """Adds those that it had records of to `removed`."""
        owners = audit.owners(self._context.kafka, topic, names)

        def chosen(record: Record) -> bool:
            removed.update(own := owners(record))
            return bool(own)

        await self._context.cluster.remove(topic, chosen)

    def _receipt(self, number: str, entity: str, removed: set[str], listed: set[str], *, cleared: bool) -> Receipt:
        context, names = self._context, self._names(entity) - {""}
        settings, kafka = context.settings, context.kafka
        erased = [
            "its window, long memory, location and forecasts that awaited scoring",
            "neighbours' copies of its readings",
            "the journal and its snapshots",
            "the Learner's evidence, replay store and snapshots",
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
        if self._clear and cleared:
            erased.append("retained MQTT messages")
        elif self._clear:
            left.append("retained MQTT messages, since the broker refused or was away: mend that, and erase again")
        if not names.isdisjoint(listed):
            left.append("its row of the entity table, which is also in the journal: remove it, and erase again")
        left.append("what was published under an earlier name of its, if another entity has since used that name")
        left.append("whatever subscribers, webhooks and exports have been given, and any backup")
        left.append("readings under its name that have yet to be read, which will start a new entity")
        found = not names.isdisjoint({*removed, *(name for pair in self._pairs for name in pair)})
        marks = sorted(map(context.erased.fingerprint, names))
        return Receipt(number, to_datetime(wall_clock()), found, len(names), erased, left, marks)


def _in_parts(names: set[str]) -> list[list[str]]:
    ordered = sorted(names - {""})
    return [ordered[first : first + NAMES_PER_RECORD] for first in range(0, len(ordered), NAMES_PER_RECORD)]
