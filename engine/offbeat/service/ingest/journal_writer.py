"""The one way into the journal, for records from Kafka, MQTT, HTTP and MLLP."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import owners
from offbeat.base.terminal import printable
from offbeat.intake.copies import share_batches
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.intake import Checked, Intake, advice_for, count_reasons, table_batches
from offbeat.intake.journal import ENTRIES, JournalBatch
from offbeat.intake.review import FeedReview
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.ingest.host_clock import HostClock
from offbeat_connectors.decoding import MAX_ROWS, decode
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats import influx
from offbeat_connectors.formats.rows import Payload
from offbeat_connectors.log.interface import MAX_RECORD_BYTES, Outgoing, Partition, Record
from offbeat_connectors.readings import MERGE, NAMESAKE

# Sources wait while any journal partition has this many records that no Engine has committed.
MAX_BACKLOG = 128
NAME_SECONDS = 600  # for which decoding may cache an entity's name, so that those of closed ones do not stay


class Delivery(NamedTuple):
    """Records from one place, in order: Kafka's, or Messages."""

    source: str  # "topic/partition/lineage" if its records have offsets, by which repeats can be told
    dialect: Dialect
    records: Sequence[Any]
    tickets: Sequence[int] = ()  # for those with no offsets: numbers below -1, by which an Engine's verdicts are known
    unwrap: Callable[[Any], Payload] | None = None  # takes a schema registry's framing off a record


class Written(NamedTuple):
    checked: Checked  # whose `place` counts the records of all the deliveries
    seconds: float  # of CPU time
    offsets: dict[Partition, int]  # the last in each journal partition


def origin(source: str, record: int | None) -> tuple[str, int, int]:
    """The topic, partition and offset of a journal row; the last two are -1 where it came by another way."""
    if record is None or record < 0:
        return source, -1, -1
    topic, partition, _ = source.split("/")
    return topic, int(partition), record // MAX_ROWS


class JournalWriter:
    def __init__(self, context: Context, offer: Callable[[Record], None] = lambda _: None) -> None:
        """`offer` is given each journal record once it is acknowledged."""
        self._context, self._intake, self._offer = context, Intake(context.settings, context.partitions), offer
        self._host_clock = HostClock()
        self._names_since = time.monotonic()
        self._advised: set[str] = set()
        self._review = FeedReview(context.settings)
        self._written: dict[Partition, int] = {}
        self._digested: dict[Partition, int] = {}

    async def admit(self, deliveries: Sequence[Delivery], arrival: int, patience: float | None = None) -> Written:
        """Returns once the readings are in the journal, and the bad records among the dead letters.

        `patience` is the seconds that the writing may take. Waiting for the CPU does not count.
        """
        outgoing, checked, seconds = await self._context.compute(self.prepare, deliveries, arrival)
        async with asyncio.timeout(patience):
            return Written(checked, seconds, await self._append(outgoing))

    async def mark_time(self, now: int) -> None:
        await self.announce(JournalBatch(now, ENTRIES.to_frame()))

    async def announce(self, batch: JournalBatch, partitions: Iterable[int] = ()) -> dict[Partition, int]:
        """A batch with no rows, to these partitions or else to all."""
        (record,), topic = batch.encode(MAX_RECORD_BYTES), self._context.kafka.own("journal")
        numbers = partitions or range(self._context.partitions)
        return await self._append([Outgoing(topic, record, None, number) for number in numbers])

    async def use_table(self, table: EntityTable, now: int, before: EntityTable | None = None) -> dict[Partition, int]:
        """Routes by this table and journals it. Returns its last offset in each partition.

        Each worker asks for the past of the neighbours that are new since `before`, as it has not been copying them.
        """
        context = self._context
        await asyncio.to_thread(self._intake.use_table, table)
        if before is not None:
            asks = await asyncio.to_thread(share_batches, context.settings, context.partitions, before, table, now)
            await context.compute(lambda: None)  # readings that are being routed by the old table go first
            for home, batch in asks:
                await self.announce(batch, [home])
        offsets = {}
        for batch in await asyncio.to_thread(table_batches, table, now):
            offsets = await self.announce(batch)
        return offsets

    async def backlogged(self) -> bool:
        """Back-pressure: a backlog waits at its source, so the journal stays small."""

        def behind() -> bool:
            return any(offset - self._digested.get(part, 0) >= MAX_BACKLOG for part, offset in self._written.items())

        if behind():
            marks = await self._context.cluster.committed(self._context.kafka.own("engine"), list(self._written))
            self._digested = {partition: mark.offset for partition, mark in marks.items()}
        return behind()

    def prepare(self, deliveries: Sequence[Delivery], arrival: int) -> tuple[list[Outgoing], Checked, float]:
        context, began = self._context, time.thread_time()
        if time.monotonic() - self._names_since >= NAME_SECONDS:
            influx.forget_names()
            self._names_since = time.monotonic()
        records: list[Any] = []
        frames = []
        for dialect, run in groupby(deliveries, lambda delivery: delivery.dialect):
            frames.append(_decode(list(run), dialect, records))
        checked = self._check(frames[0] if len(frames) == 1 else pl.concat(frames))
        outgoing = self.routed(checked.readings, arrival)
        named = _entities_named(checked) if len(checked.rejected) else {}
        for place, reason in dict.fromkeys(zip(checked.rejected["place"], checked.rejected["reason"], strict=True)):
            bad = records[place]
            where = bad.topic, getattr(bad, "partition", -1), getattr(bad, "offset", -1)
            outgoing.append(context.dead_letter(bad.value, reason, *where, key=bad.key, entities=named.get(place)))
        return outgoing, checked, time.thread_time() - began

    def routed(self, rows: pl.DataFrame, arrival: int) -> list[Outgoing]:
        return [
            Outgoing(self._context.kafka.own("journal"), data, partition=owner)
            for owner, batch in self._intake.route(rows, arrival).items()
            for data in batch.encode(MAX_RECORD_BYTES)
        ]

    def _check(self, decoded: pl.DataFrame) -> Checked:
        metrics, known = self._context.metrics, self._host_clock.fault
        checked = self._intake.check(decoded, self._host_clock.trusted(wall_clock()))
        self._host_clock.compare(checked)
        if (fault := self._host_clock.fault) and fault != known:
            log.error(fault)
        metrics.host_clock.set(fault is not None)
        metrics.count_checked(checked)
        for reason in count_reasons(checked.rejected).keys() - self._advised:
            self._advised.add(reason)
            advice = printable(advice_for(checked.rejected.filter(reason=reason).row(0, named=True)), 1000)
            log.warning("a record %s. It was dead-lettered as %s, as others will be without notice", advice, reason)
        for doubt in self._review.see(checked.readings):
            log.warning("%s", printable(doubt, 1000))
        log.debug("of %d rows, %d were good and %d bad", len(decoded), len(checked.readings), len(checked.rejected))
        return checked

    async def _append(self, outgoing: list[Outgoing]) -> dict[Partition, int]:
        offsets, now = {}, wall_clock() // 1000
        for one, offset in zip(outgoing, await self._context.cluster.send(outgoing), strict=True):
            if one.partition is not None:
                offsets[Partition(one.topic, one.partition)] = offset
                self._offer(Record(one.topic, one.partition, offset, now, None, one.value, []))
        self._written |= offsets
        return offsets


def _entities_named(checked: Checked) -> dict[int, list[str]]:
    """By record, for those with a rejected row, unless a row's entity is not known. A merge is of both names."""
    parts = (checked.rejected, checked.readings, checked.left_out.drop_nulls("entity"))
    survivor = pl.col("detail").str.split(NAMESAKE).list.first().alias("entity")
    merges = (part.filter(action=MERGE).select("place", survivor) for part in parts if "detail" in part.columns)
    rows = pl.concat([*(part.select("place", "entity") for part in parts), *merges])
    rows = rows.filter(pl.col("place").is_in(checked.rejected["place"].implode()))
    named = rows.group_by("place").agg(pl.col("entity").unique().sort())
    return {place: names for place, names in named.iter_rows() if all(names)}


def _decode(deliveries: list[Delivery], dialect: Dialect, earlier: list[Any]) -> pl.DataFrame:
    """With `source`, `record`, and `place` among the `earlier` records, to which these are added."""
    records = [record for delivery in deliveries for record in delivery.records]
    values = [one.unwrap(record) if one.unwrap else record.value for one in deliveries for record in one.records]
    decoded = decode(values, dialect, records)
    place, lengths = decoded["place"].to_numpy(), np.array([len(delivery.records) for delivery in deliveries])
    numbers = np.full(len(place), -1)
    if hasattr(records[0], "offset"):  # each row of a record needs a number of its own
        offsets = np.fromiter([record.offset for record in records], np.int64, len(records))
        numbers = offsets[place] * MAX_ROWS + np.arange(len(place)) - np.searchsorted(place, place)
    elif deliveries[0].tickets:
        numbers = np.array([ticket for delivery in deliveries for ticket in delivery.tickets])[place]
    sources = pl.Series("source", [delivery.source for delivery in deliveries])
    columns = [
        sources[pl.Series(owners(lengths)[place].astype(np.uint32))],
        pl.Series("record", numbers),
        pl.Series("place", place + len(earlier)),
    ]
    earlier += records
    return pl.DataFrame([*decoded.get_columns()[:-1], *columns])
