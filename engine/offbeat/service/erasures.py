"""Asking for an erasure, and its receipt. Both are records, so neither depends on who asked or who carries it out.

The erasures topic has the requests, and what Engines and the Learner say they found. It is trimmed once they are done.
A receipt names nobody: it has keyed hashes, by which what Kafka cannot delete is at least kept out of sight. It is kept
until the last record that it hides has lapsed.
"""

import asyncio
import secrets
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
import polars as pl

from offbeat.base.durations import DAY
from offbeat.base.episodes import Episode
from offbeat.base.errors import UsageError
from offbeat.base.sealing import fingerprint
from offbeat.intake.normaliser import MAX_NAME_BYTES
from offbeat.settings import KafkaSettings, Settings
from offbeat_connectors.columns import tidy_names
from offbeat_connectors.log.interface import Log, Outgoing, Partition

POLL_SECONDS = 0.25
LEAST_KEPT = 21 * DAY  # for which a receipt can be asked for again
SKEW_MS = 60_000  # by which one worker's clock may be ahead of another's
ENTITIES = (
    "offbeat.entities"  # a dead letter's header, by which it is found: a JSON list, if each of its rows named one
)


_UNSHOWN = ("fingerprints", "cuts", "letters")


class Request(msgspec.Struct, tag=True):
    id: str
    entity: str


class Found(msgspec.Struct, tag=True):
    """Pairs of names of one entity. A name is paired with itself where it was known, and empty ones mean "not yet"."""

    pairs: list[tuple[str, str]]


class Run(NamedTuple):
    """Consecutive records of a partition."""

    partition: int
    start: int
    stop: int


class Receipt(msgspec.Struct):
    id: str
    finished: datetime
    found: bool  # whether anything was held under that name
    names: int  # with those that it was merged from or into
    erased: list[str]
    out_of_reach: list[str]
    fingerprints: list[str]
    cuts: dict[str, int] = {}  # by fingerprint, the journal offset at which it was erased
    letters: list[Run] = []  # its dead letters that could not be deleted, which need not list it

    def shown(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.to_builtins(self).items() if name not in _UNSHOWN}


class Cut(NamedTuple):
    """Parts what came before an erasure from what a new entity of that name has done since."""

    offset: int | None  # of the last batch that erased the name, in its partition of the journal
    time: float  # in milliseconds, by which all that came before had been published

    def covers(self, written: float, offset: int | None = None) -> bool:
        """Whether a record is from before it: by the journal offset that it reflects, or else by its time."""
        if offset is None or self.offset is None:
            return written <= self.time
        return offset <= self.offset and written <= self.time + SKEW_MS  # a journal that is made anew counts from 0


def offset_of(episode: Episode) -> int | None:
    """Returns the journal offset by which a message is cut. The end that an erasure gives belongs to before it."""
    return -1 if episode.reason == "erased" else episode.offset


def joined(runs: Iterable[Run], gap: int = 0) -> list[Run]:
    """Returns them in order, with those that are no further apart than `gap` made one."""
    result: list[Run] = []
    for run in sorted(runs):
        if result and result[-1].partition == run.partition and run.start <= result[-1].stop + gap:
            result[-1] = result[-1]._replace(stop=max(result[-1].stop, run.stop))
        else:
            result.append(run)
    return result


def requests_in(kafka: KafkaSettings) -> Partition:
    return Partition(kafka.own("erasures"), 0)


def receipts_in(kafka: KafkaSettings) -> Partition:
    return Partition(kafka.own("receipts"), 0)


def found(kafka: KafkaSettings, pairs: Iterable[tuple[str, str]]) -> list[Outgoing]:
    pairs = list(pairs)
    return [Outgoing(kafka.own("erasures"), msgspec.json.encode(Found(pairs)), partition=0)] if pairs else []


async def read_secrets(cluster: Log, settings: Settings) -> list[bytes]:
    """The one to use, and then any that was used before it. Unless one is given, the first worker draws it."""
    home = Partition(settings.topics.own("secret"), 0)
    given = settings.learning.secret("secret_key")
    stored = [record.value async for record in cluster.read_all(home) if record.value]
    if not (stored or given):
        await cluster.send([Outgoing(home.topic, secrets.token_bytes(32), partition=0)])
        stored = [record.value async for record in cluster.read_all(home) if record.value]
    return [*([given.encode()] if given else []), *stored[:1]]


class Erased:
    """The receipts that are still kept."""

    def __init__(self, keys: Iterable[bytes] = ()) -> None:
        self.secrets = list(keys)
        self.receipts: dict[str, Receipt] = {}
        self._cuts: dict[str, Cut] = {}  # by fingerprint, the latest
        self._letters: list[Run] = []  # of all the receipts, in order and with no overlap
        self._offsets: dict[str, int] = {}  # by id, in the receipts topic
        self._next = 0
        self.on_receipt: Callable[[], None] = lambda: None

    @classmethod
    async def read(cls, cluster: Log, settings: Settings) -> "Erased":
        erased = cls(await read_secrets(cluster, settings))
        async for record in cluster.read_all(receipts_in(settings.topics)):
            erased._take(record.offset, record.value)
        return erased

    async def follow(self, cluster: Log, kafka: KafkaSettings) -> None:
        home = receipts_in(kafka)
        async for record in cluster.tail(home, self._next):
            self._take(record.offset, record.value)
            self._forget_before((await cluster.bounds([home]))[home].start)

    async def trim(self, cluster: Log, kafka: KafkaSettings, now: int) -> None:
        """Deletes the old receipts that have nothing left to hide, whatever the topics' retention has been."""
        oldest = (now - LEAST_KEPT) // 1000
        if not any(1000 * receipt.finished.timestamp() < oldest for receipt in self.receipts.values()):
            return
        for topic in kafka.published:
            for partition in await cluster.partitions(topic):
                async with aclosing(cluster.read_all(partition)) as records:
                    if first := await anext(records, None):
                        oldest = min(oldest, first.timestamp - SKEW_MS)
        times = {offset: 1000 * self.receipts[number].finished.timestamp() for number, offset in self._offsets.items()}
        needed = (offset for offset, time in times.items() if time >= oldest)
        await cluster.trim(receipts_in(kafka), min(needed, default=self._next))

    def add(self, receipt: Receipt) -> None:
        self.receipts[receipt.id] = receipt
        self._index([receipt])
        self.on_receipt()

    def fingerprint(self, entity: str) -> str:
        return fingerprint(self.secrets[0], entity)

    def hides(self, entity: str | None, written: float, offset: int | None = None) -> bool:
        """Whether a record of this entity is from before its erasure. `written` is in milliseconds."""
        if not entity or not self._cuts:
            return False
        cuts = (self._cuts.get(fingerprint(secret, entity)) for secret in self.secrets)
        return any(cut.covers(written, offset) for cut in cuts if cut)

    def hides_episode(self, episode: Episode, written: float) -> bool:
        return self.hides(episode.entity, written, offset_of(episode))

    def hides_letter(self, partition: int, offset: int) -> bool:
        place = bisect_right(self._letters, (partition, offset), key=lambda run: (run.partition, run.start))
        return place > 0 and self._letters[place - 1].partition == partition and offset < self._letters[place - 1].stop

    def _index(self, receipts: Collection[Receipt]) -> None:
        for receipt in receipts:
            time = 1000 * receipt.finished.timestamp()
            self._cuts |= {mark: Cut(receipt.cuts.get(mark), time) for mark in receipt.fingerprints}
        if letters := [run for receipt in receipts for run in receipt.letters]:
            self._letters = joined([*self._letters, *letters])

    def _forget_before(self, start: int) -> None:
        if trimmed := [number for number, offset in self._offsets.items() if offset < start]:
            for number in trimmed:
                del self.receipts[number], self._offsets[number]
            self._cuts = {}
            self._letters = []
            self._index(self.receipts.values())

    def _take(self, offset: int, record: bytes | None) -> None:
        self._next = offset + 1
        with suppress(msgspec.MsgspecError):
            receipt = msgspec.json.decode(record or b"", type=Receipt)
            self._offsets[receipt.id] = offset
            self.add(receipt)


def entity_named(text: str) -> str:
    """As Intake would have it."""
    if not (name := tidy_names(pl.Series([text.encode(errors="replace").decode()]))[0].strip()):
        raise UsageError("give an entity's name")
    if len(name.encode()) > 2 * MAX_NAME_BYTES + 100:  # a namesake's has its authority's too
        raise UsageError("no entity has so long a name")
    return str(name)


async def erase(cluster: Log, kafka: KafkaSettings, entity: str, seconds: float) -> tuple[str, Receipt | None]:
    """The request's id, and its receipt if that comes in time. It is carried out all the same."""
    request, home = Request(secrets.token_hex(8), entity_named(entity)), requests_in(kafka)
    start = (await cluster.bounds([receipts_in(kafka)]))[receipts_in(kafka)].stop
    (offset,) = await cluster.send([Outgoing(home.topic, msgspec.json.encode(request), partition=0)])
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not await cluster.is_scrubbed(home, offset):  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            receipts = [record.value or b"" async for record in cluster.read_all(receipts_in(kafka), start)]
            own = (data for data in receipts if request.id.encode() in data)
            return request.id, next((msgspec.json.decode(data, type=Receipt) for data in own), None)
    return request.id, None
