"""A listener for HL7 v2 over MLLP. Each connection's messages are handled one at a time, in order."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.formats.hl7_ack import acknowledgement

START, END = b"\x0b", b"\x1c"
HANDSHAKE_SECONDS = 10.0
# A sender that has vanished is found by the system's probes, in a minute and a half.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
Dropped = Literal["not_allowed", "too_many", "not_mllp", "too_large", "slow_frame", "idle", "unavailable"]


class _Drop(Exception):
    """Its argument is a Dropped."""


@dataclass
class Listener:
    handle: Callable[[bytes], Awaitable[bytes | None]]  # gives the reply. An Outage ends the connection with none.
    on_drop: Callable[[Dropped], None]
    allowed: Sequence[ipaddress.IPv4Network | ipaddress.IPv6Network]  # if any are listed
    max_bytes: int
    max_connections: int
    frame_seconds: float
    idle_seconds: float

    def __post_init__(self) -> None:
        self.connections: set[asyncio.StreamWriter] = set()

    @asynccontextmanager
    async def listening(self, host: str, port: int, tls: ssl.SSLContext | None) -> AsyncIterator[int]:
        """Gives the port."""
        try:
            patience = HANDSHAKE_SECONDS if tls else None
            server = await asyncio.start_server(self._serve, host, port, ssl=tls, ssl_handshake_timeout=patience)
        except OSError as error:
            raise ConnectorError(f"cannot listen for MLLP on {host}:{port}: {error.strerror}") from None
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            for writer in list(self.connections):
                writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            self._admit(writer)
            async for frame in self._frames(reader, writer):
                if reply := await self.handle(frame):
                    await self._reply(writer, reply)
        except _Drop as drop:
            self.on_drop(drop.args[0])
        except Outage:
            self.on_drop("unavailable")
        except OSError:  # the sender has gone, and will send again what was not acknowledged
            pass
        finally:
            self.connections.discard(writer)
            (writer.transport.abort if writer.transport.get_write_buffer_size() else writer.close)()

    def _admit(self, writer: asyncio.StreamWriter) -> None:
        address = ipaddress.ip_address((writer.get_extra_info("peername") or ["0.0.0.0"])[0])
        address = getattr(address, "ipv4_mapped", None) or address
        if self.allowed and not any(address in network for network in self.allowed):
            raise _Drop("not_allowed")
        if len(self.connections) >= self.max_connections:
            raise _Drop("too_many")
        self.connections.add(writer)
        own = writer.get_extra_info("socket")
        own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in filter(vars(socket).__contains__, _PROBES):
            own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBES[name])

    async def _reply(self, writer: asyncio.StreamWriter, reply: bytes) -> None:
        if writer.is_closing():
            raise ConnectionResetError
        writer.write(START + reply + END + b"\r")
        try:
            await asyncio.wait_for(writer.drain(), self.frame_seconds)
        except TimeoutError:
            raise _Drop("slow_frame") from None

    async def _frames(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> AsyncIterator[bytes]:
        """What lies between frames is passed over. So is a frame that another cuts short: it gets no reply."""
        loop, waiting, searched, deadline = asyncio.get_running_loop(), bytearray(), 0, None
        while True:
            while (end := waiting.find(END, searched)) >= 0:
                before, started, frame = bytes(waiting[:end]).rpartition(START)
                del waiting[: end + 1]
                searched, deadline = 0, None
                # A page in a browser can send a frame to loopback too, but only after the line of an HTTP request.
                if b" HTTP/1." in (before if started else frame):
                    raise _Drop("not_mllp")
                if started:
                    yield frame
            if len(waiting) > self.max_bytes + 2:
                if reply := acknowledgement(bytes(waiting[:4000]), "R", "too_large", always=True):
                    await self._reply(writer, reply)
                raise _Drop("too_large")
            searched, begun = len(waiting), bool(waiting.strip(b"\r\n\0 "))
            deadline = (deadline or loop.time() + self.frame_seconds) if begun else None
            try:
                async with asyncio.timeout_at(deadline or loop.time() + self.idle_seconds):
                    if not (more := await reader.read(2**16)):
                        return
            except TimeoutError:
                raise _Drop("slow_frame" if begun else "idle") from None
            waiting += more
