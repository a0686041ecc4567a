"""Which worker owns a journal partition. Each signs its offset commits, which the group accepts only from the owner."""

import asyncio
import secrets
import socket
from typing import Self

import msgspec

from offbeat.service.context import Context
from offbeat.settings import HttpSettings
from offbeat.settings.links import is_loopback
from offbeat.web.backend import Elsewhere, Unavailable
from offbeat_connectors.errors import Outage
from offbeat_connectors.log.interface import Partition

LOOKUP_SECONDS = 5.0


async def signatures(context: Context, partitions: list[Partition]) -> dict[Partition, str]:
    try:
        async with asyncio.timeout(LOOKUP_SECONDS):
            marks = await context.cluster.committed(context.kafka.own("engine"), partitions)
    except (TimeoutError, Outage):
        raise Unavailable(f"{context.cluster.name} is not answering") from None
    return {partition: mark.metadata for partition, mark in marks.items()}


class Owner(msgspec.Struct, frozen=True):
    process: str
    url: str
    only_from: str | None  # the host's name, if the URL is on its loopback
    promised: int = -1  # the journal offset up to which evidence may have been sent

    @classmethod
    def here(cls, http: HttpSettings, url: str) -> Self:
        local = is_loopback(http.host) and not http.advertise
        return cls(
            secrets.token_hex(8), str(http.advertise or url).rstrip("/"), socket.gethostname() if local else None
        )

    @classmethod
    def of(cls, signature: str) -> Self | None:
        try:
            return msgspec.json.decode(signature, type=cls)
        except msgspec.DecodeError:
            return None

    def signature(self, promised: int = -1) -> str:
        return msgspec.json.encode(msgspec.structs.replace(self, promised=promised)).decode()

    async def peers(self, context: Context) -> list[str]:
        """The URLs of the others that own journal partitions, where they can be reached from here."""
        journal = [Partition(context.kafka.own("journal"), number) for number in range(context.partitions)]
        owners = filter(None, map(Owner.of, (await signatures(context, journal)).values()))
        return sorted({owner.url for owner in owners if owner.only_from in (None, self.only_from)} - {self.url})

    def insist_on(self, signature: str) -> None:
        """Raises what the API should answer, unless the signature is this worker's."""
        if (owner := Owner.of(signature)) is None:
            raise Unavailable("no worker has taken on that entity's partition yet")
        if owner.only_from not in (None, self.only_from):
            raise Unavailable(f"the worker on {owner.only_from} owns that entity, and listens only on its loopback")
        if owner.url != self.url:
            raise Elsewhere(owner.url)
        if owner.process != self.process:
            raise Unavailable("that entity's partition is moving, or two workers have the same http.advertise")
