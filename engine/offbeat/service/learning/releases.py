"""The versions topic, which carries the Learner's releases to every worker; and operators' commands to the Learner."""

from collections.abc import Callable
from typing import Literal

from offbeat.base.archive import pack
from offbeat.learning.release import Release, dump_release, load_release
from offbeat.settings import KafkaSettings
from offbeat_connectors.log import chunks
from offbeat_connectors.log.interface import Log, Outgoing, Partition

RELEASES_PER_MODEL_COPY = 100
Command = Literal["pin", "unpin", "rollback"]


def _home(kafka: KafkaSettings) -> Partition:
    return Partition(kafka.own("versions"), 0)


class ReleaseWriter:
    """Most releases change only the calibration, and leave the model out.

    The topic is trimmed to the last two with it.
    """

    def __init__(self, cluster: Log, kafka: KafkaSettings) -> None:
        self._cluster, self._home = cluster, _home(kafka)
        self._copy: tuple[str, int] | None = None  # the model last sent, and where
        self._since_copy = 0

    async def claim(self) -> int:
        """A term that is higher than any claimed before, and never the same as another: the offset of a marker."""
        (offset,) = await self._cluster.send([Outgoing(self._home.topic, b"claim", partition=0)])
        return offset

    async def publish(self, release: Release) -> None:
        name = release.catalogue.serving
        with_model = self._copy is None or self._copy[0] != name or self._since_copy >= RELEASES_PER_MODEL_COPY
        parts = chunks.split(dump_release(release, with_model=with_model))
        positions = await self._cluster.send(Outgoing(self._home.topic, part, partition=0) for part in parts)
        self._since_copy += 1
        if with_model:
            if self._copy:
                await self._cluster.trim(self._home, self._copy[1])
            self._copy, self._since_copy = (name, positions[0]), 0


class ReleaseReader:
    def __init__(self, cluster: Log, kafka: KafkaSettings) -> None:
        self._cluster, self._home = cluster, _home(kafka)
        self._joiner, self._next = chunks.Joiner(), 0
        self.latest: Release | None = None

    async def catch_up(self) -> Release | None:
        async for record in self._cluster.read_all(self._home):
            self._take(record.offset, record.value)
        return self.latest

    async def follow(self, on_release: Callable[[Release], None]) -> None:
        async for record in self._cluster.tail(self._home, self._next):
            if self._take(record.offset, record.value) and self.latest:
                on_release(self.latest)

    def _take(self, offset: int, record: bytes | None) -> bool:
        self._next = offset + 1
        whole = self._joiner.add(offset, record or b"")
        release = load_release(whole[1], self.latest) if whole else None
        # A Learner that stalled and lost its place may publish once more, from an earlier term.
        if release is None or (self.latest and release.term < self.latest.term):
            return False
        self.latest = release
        return True


async def send_erasure(cluster: Log, kafka: KafkaSettings, entities: list[str]) -> None:
    """Even with none, the Learner then takes a snapshot."""
    record = pack("command", {"command": "erase", "entities": entities}, {})
    await cluster.send([Outgoing(kafka.own("evidence"), record, partition=0)])


async def send_command(cluster: Log, kafka: KafkaSettings, command: Command, version: str) -> None:
    """It queues with the evidence, so it takes effect once, in order, even if no Learner is running now."""
    record = pack("command", {"command": command, "version": version}, {})
    await cluster.send([Outgoing(kafka.own("evidence"), record, partition=0)])
