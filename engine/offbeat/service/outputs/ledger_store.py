"""Keeps the ledger in the deliveries topic: whole, sealed, and with every earlier copy trimmed away."""

import asyncio
import zlib

import msgspec

from offbeat.base.errors import StateError
from offbeat.base.sealing import seal, unseal
from offbeat.service.context import Context, log
from offbeat.service.outputs.ledger import Ledger
from offbeat.settings import KafkaSettings
from offbeat_connectors.log import chunks
from offbeat_connectors.log.interface import Partition, Reader

FORMAT = 1  # the first byte of a copy


class Overtaken(Exception):
    """Another worker has stored the ledger since this one read it, so this one must read it again."""


def deliveries_in(kafka: KafkaSettings) -> Partition:
    return Partition(kafka.own("deliveries"), 0)


class LedgerStore:
    def __init__(self, context: Context, asker: Reader) -> None:
        self._context = context
        self._asker = asker
        self._home = deliveries_in(context.kafka)
        self._turn = asyncio.Lock()
        self.end = 0  # of the topic, as this worker last read or left it
        self.start = 0  # of the copy that it last stored
        self.size = 0  # of that copy, in bytes

    async def load(self) -> Ledger | None:
        """Returns the latest copy, if there is one that this deployment's secrets open."""
        while True:
            self.end = await self._end_now()
            joiner = chunks.Joiner()
            latest = None
            async for record in self._context.cluster.read_all(self._home, 0, self.end):
                latest = joiner.add(record.offset, record.value or b"") or latest
            if self.end == await self._end_now():
                return self._decode(latest[1]) if latest else None

    async def save(self, ledger: Ledger) -> None:
        """Stores a copy, and then lets the alerts that it reflects lapse from their topic. Raises Overtaken."""
        cluster = self._context.cluster
        async with self._turn:
            if self.end != await self._end_now():
                raise Overtaken
            places = dict(ledger.places)
            data = await asyncio.to_thread(self._encode, msgspec.msgpack.encode(ledger))
            # Once begun it is finished, or else a save at a stop would take this one's chunks for another worker's.
            writing = asyncio.ensure_future(self._write(data))
            try:
                await asyncio.shield(writing)
            except asyncio.CancelledError:
                await asyncio.wait([writing], timeout=1)
                writing.cancel()
                raise
            await cluster.trim(self._home, self.start)
            for number, offset in places.items():
                await cluster.hold(Partition(self._context.kafka.alerts_topic, number), offset)

    async def _write(self, data: bytes) -> None:
        offsets = [await self._context.cluster.send_bulk(self._home, part) for part in chunks.split(data)]
        self.start = offsets[0]
        self.end += len(offsets)
        self.size = len(data)

    async def _end_now(self) -> int:
        return (await self._asker.end_offsets([self._home]))[self._home]

    def _encode(self, packed: bytes) -> bytes:
        return bytes([FORMAT]) + seal(self._context.erased.secrets[0], [zlib.compress(packed, 1)])

    def _decode(self, data: bytes) -> Ledger | None:
        if data[0] > FORMAT:
            raise StateError(f"{self._home.topic} has format {data[0]}, newer than this Offbeat; upgrade Offbeat")
        try:
            compressed = unseal(self._context.erased.secrets, data[1:])
        except StateError:
            log.error("%s was stored under another secret, so open alerts are sent again", self._home.topic)
            return None
        return msgspec.msgpack.decode(zlib.decompress(compressed), type=Ledger)
