"""Readings from HTTP and MLLP. Requests that wait together share one batch, and each is told what became of its own."""

import asyncio
import secrets
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count, groupby

import polars as pl

from offbeat.engine.engine import Applied, Engine
from offbeat.intake.intake import ADVICE, Receipt, advice_for
from offbeat.intake.journal import partitions_of
from offbeat.service.context import Context, wall_clock
from offbeat.service.ingest.journal_writer import Delivery, JournalWriter, Written
from offbeat.web.backend import Unavailable, Way
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.errors import Outage
from offbeat_connectors.formats.rows import Message
from offbeat_connectors.log.interface import Partition

SOURCE = "http"
MAX_WAITING, MAX_WAITING_BYTES, BATCH_BYTES = 20_000, 2**26, 2**21
WAIT_SECONDS, WRITE_SECONDS, VERDICT_SECONDS = 30.0, 10.0, 5.0
STOPPING = "this worker is stopping, or starting again"
OVERLOADED = "this worker is overloaded: readings are arriving faster than it can apply them"


@dataclass(eq=False)
class _Post:
    message: Message
    dialect: Dialect
    ticket: int
    reply: asyncio.Future[Receipt]
    rejected: Counter[str] = field(default_factory=Counter)  # by an Engine


class Posts:
    def __init__(self, context: Context, writer: JournalWriter) -> None:
        self._context, self._writer = context, writer
        self._dialect, self._hl7_dialect = cache(context.settings.dialect), cache(context.settings.hl7_dialect)
        self._waiting, self._waiting_bytes, self._arrived = deque[_Post](), 0, asyncio.Event()
        self._tickets = count(-2 - secrets.randbelow(2**62), -1)  # which no other worker has
        self._journalled: dict[int, _Post] = {}  # by ticket
        self._engines: dict[Partition, tuple[Engine, int]] = {}  # this worker's, and the offsets that they have applied
        self._applied, self._ended = asyncio.Event(), False

    async def submit(self, body: bytes, source: str | None, way: Way) -> Receipt:
        if self._ended:
            raise Unavailable(STOPPING)
        if len(self._waiting) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES:
            raise Unavailable(OVERLOADED)
        message, reply = (
            Message(body, source or way, wall_clock() // 1000),
            asyncio.get_running_loop().create_future(),
        )
        dialect = (self._dialect if way == "http" else self._hl7_dialect)(source)
        self._waiting.append(_Post(message, dialect, next(self._tickets), reply))
        self._waiting_bytes += len(body)
        self._arrived.set()
        receipt: Receipt = await reply
        return receipt

    def note(self, applied: Applied) -> None:
        """On the Engines' thread, for every batch that they apply."""
        if self._journalled and len(applied.rejected):
            for ticket, reason in applied.rejected.filter(source=SOURCE).select("record", "reason").iter_rows():
                if post := self._journalled.get(ticket):
                    post.rejected[reason] += 1

    def show_engines(self, engines: dict[Partition, Engine]) -> None:
        """Between their steps."""
        self._engines = {partition: (engine, engine.offset) for partition, engine in engines.items()}
        self._applied.set()
        self._applied = asyncio.Event()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._arrived.wait()
                    if (posts := await self._next_batch()) and (written := await self._write(posts)):
                        tasks.create_task(self._answer(posts, written))
        finally:
            self._ended = True
            self._refuse([*self._waiting, *self._journalled.values()], STOPPING)

    async def _next_batch(self) -> list[_Post]:
        while self._waiting and await self._writer.backlogged():
            overdue = wall_clock() // 1000 - 1000 * WAIT_SECONDS
            while self._waiting and (self._waiting[0].message.timestamp or 0) < overdue:
                self._refuse([self._take()], OVERLOADED)
            await asyncio.sleep(0.05)
        posts, floor = list[_Post](), self._waiting_bytes - BATCH_BYTES
        while self._waiting and (self._waiting_bytes > floor or not posts):
            posts.append(self._take())
        if not self._waiting:
            self._arrived.clear()
        return sorted(posts, key=lambda post: id(post.dialect))

    def _take(self) -> _Post:
        self._waiting_bytes -= len(self._waiting[0].message.value or b"")
        return self._waiting.popleft()

    async def _write(self, posts: list[_Post]) -> Written | None:
        self._journalled |= {post.ticket: post for post in posts}
        runs = [list(run) for _, run in groupby(posts, lambda post: post.dialect)]
        deliveries = [
            Delivery(SOURCE, run[0].dialect, [one.message for one in run], [one.ticket for one in run]) for run in runs
        ]
        try:
            return await self._writer.admit(deliveries, wall_clock(), WRITE_SECONDS)
        except (TimeoutError, Outage):
            self._refuse(posts, "the journal cannot be written")
            return None

    async def _answer(self, posts: list[_Post], written: Written) -> None:
        """Only this worker's Engines can be waited for. What another's will make of a reading is not known here."""

        def unapplied() -> set[Partition]:
            return {part for part, offset in written.offsets.items() if self._engines.get(part, (None, -1))[1] < offset}

        with suppress(TimeoutError):
            async with asyncio.timeout(VERDICT_SECONDS):
                while unapplied() & self._engines.keys():
                    await self._applied.wait()
        readings, rejected, skipped = written.checked.readings, written.checked.rejected, written.checked.left_out
        accepted, unconfirmed = Counter(readings["place"]), Counter[int]()
        if unknown := [partition.partition for partition in unapplied()]:
            homes = pl.Series(partitions_of(readings["entity"].to_list(), self._context.partitions))
            unconfirmed.update(readings["place"].filter(homes.is_in(unknown)))
        holding = [engine for engine, _ in self._engines.values() if engine.clocks.held_count]
        held = await self._context.compute(_held, holding) if holding else Counter()
        refusals, advice, skips = (
            [Counter[str]() for _ in posts],
            [dict[str, str]() for _ in posts],
            [Counter[str]() for _ in posts],
        )
        for row in rejected.select("place", "reason", "unit").iter_rows(named=True):
            refusals[row["place"]][row["reason"]] += 1
            advice[row["place"]].setdefault(row["reason"], advice_for(row))
        for place, reason in skipped.select("place", "reason").iter_rows():
            skips[place][reason] += 1
        for place, post in enumerate(posts):
            del self._journalled[post.ticket]
            told = {reason: ADVICE[reason] for reason in post.rejected} | advice[place]
            kept = accepted[place] - post.rejected.total()
            unsure = min(unconfirmed[place] + held[post.ticket], kept)
            if not post.reply.done():
                post.reply.set_result(Receipt(kept, refusals[place] + post.rejected, skips[place], unsure, told))

    def _refuse(self, posts: list[_Post], reason: str) -> None:
        for post in posts:
            self._journalled.pop(post.ticket, None)
            if not post.reply.done():
                post.reply.set_exception(Unavailable(reason))


def _held(engines: list[Engine]) -> Counter[int]:
    """Readings that await a second to bear out their time, by ticket."""
    return Counter(row.record for engine in engines for rows in engine.clocks.held.values() for row in rows)
