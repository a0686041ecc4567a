"""An MQTT client for asyncio: QoS 1 both ways, acknowledgement by the caller, and reconnection."""

import asyncio
import queue
import ssl
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from offbeat_connectors.access import tls_context
from offbeat_connectors.formats.rows import Message

WAITING_MESSAGES = 2000  # past which the connection is no longer read, and the broker holds the rest
KEEPALIVE_SECONDS = 20


@dataclass(frozen=True)
class MqttAccess:
    host: str
    port: int
    tls: bool = False
    ssl_cafile: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)


class Received(NamedTuple):
    message: Message
    connection: int
    number: int
    qos: int


class Link:
    """With a `session`, the broker keeps messages while this client is away, and sends again any not acknowledged."""

    def __init__(self, access: MqttAccess, filters: Sequence[str], session: str | None = None) -> None:
        self._access, self._filters, self._loop = access, filters, asyncio.get_running_loop()
        self._where = f"MQTT at {access.host}:{access.port}"
        self._inbox: queue.Queue[Received] = queue.Queue(WAITING_MESSAGES)
        self._arrived, self._delivered = asyncio.Event(), asyncio.Event()
        self._connection = self._undelivered = 0
        self._closing = self.ready = False
        self.problem: str | None = None  # fit to show to a user
        self._client = client = Client(CallbackAPIVersion.VERSION2, session or "", not session, manual_ack=True)
        if access.tls:
            client.tls_set_context(tls_context("mqtt", access.ssl_cafile, access.ssl_certfile, access.ssl_keyfile))
        client.username_pw_set(access.username, access.password)
        client.reconnect_delay_set(1, 10)
        client.on_connect, client.on_connect_fail, client.on_disconnect = self._connected, self._failed, self._lost
        client.on_subscribe, client.on_message = self._subscribed, self._heard
        client.on_publish = self._published

    async def __aenter__(self) -> Self:
        self._client.connect_async(self._access.host, self._access.port, KEEPALIVE_SECONDS)
        self._client.loop_start()
        return self

    async def __aexit__(self, *error: object) -> None:
        self._closing = True
        self._client.disconnect()
        await asyncio.to_thread(self._client.loop_stop)

    async def receive(self, most: int) -> list[Received]:
        """Waits for at least one."""
        while self._inbox.empty():
            await self._arrived.wait()
            self._arrived.clear()
        return [self._inbox.get() for _ in range(min(self._inbox.qsize(), most))]

    def acknowledge(self, received: Sequence[Received]) -> None:
        for one in received:
            if one.connection == self._connection:  # after a reconnection its number may be another message's
                self._client.ack(one.number, one.qos)

    async def publish(self, messages: Sequence[tuple[str, bytes]]) -> None:
        """Returns once the broker has them all, however many reconnections that takes."""
        self._undelivered += len(messages)
        for topic, payload in messages:
            self._client.publish(topic, payload, qos=1)
        while self._undelivered > 0:
            await self._delivered.wait()
            self._delivered.clear()

    def _note_delivery(self) -> None:
        self._undelivered -= 1
        self._delivered.set()

    # The rest run on the client's own thread.

    def _connected(self, client: Client, data: Any, flags: Any, reason: Any, properties: Any) -> None:
        self._connection += 1
        self.ready, self.problem = not (reason.is_failure or self._filters), None
        if reason.is_failure:
            self.problem = f"{self._where} refused the connection ({reason}); check mqtt.username and mqtt.password"
        elif self._filters:
            client.subscribe([(wanted, 1) for wanted in self._filters])

    def _subscribed(self, client: Client, data: Any, number: int, reasons: Any, properties: Any) -> None:
        self.ready = all(reason.value == 1 for reason in reasons)
        self.problem = None if self.ready else f"{self._where} refused a subscription at QoS 1; check its access rules"

    def _published(self, *details: Any) -> None:
        self._loop.call_soon_threadsafe(self._note_delivery)

    def _failed(self, client: Client, data: Any) -> None:
        if isinstance(error := sys.exception(), ssl.SSLCertVerificationError):
            self.problem = (
                f"the certificate of {self._where} is not trusted: {error.verify_message}; check mqtt.ssl_cafile"
            )
        else:
            self.problem = f"cannot reach {self._where}; check mqtt.host, mqtt.port and mqtt.tls"

    def _lost(self, client: Client, *details: Any) -> None:
        self.ready = False
        self.problem = self.problem or (
            f"{self._where} hung up; if this goes on, check mqtt.tls, and that no other client has this mqtt.client_id"
        )

    def _heard(self, client: Client, data: Any, message: MQTTMessage) -> None:
        # Such a message was first sent at some time unknown, and a new one could make two readings of it.
        stamp = None if message.retain or message.dup else time.time_ns() // 10**6
        received = Received(
            Message(bytes(message.payload), message.topic, stamp), self._connection, message.mid, message.qos
        )
        while not self._closing:
            with suppress(queue.Full):
                self._inbox.put(received, timeout=0.1)
                self._loop.call_soon_threadsafe(self._arrived.set)
                return
