"""Stays connected to an MQTT broker, in version 5 if it can and otherwise in 3.1.1."""

import asyncio
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from offbeat_connectors.tls import tls_context

KEEPALIVE_SECONDS, LONGEST_PAUSE_SECONDS = 20, 10
# A broker queues what it may not send yet, and Mosquitto drops all past 1,000 of those. Under 3.1.1 it may send 20.
UNACKNOWLEDGED = 60_000
_FOR_EVER = 2**32 - 1
_UNSUPPORTED_VERSION = 132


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

    def tls_context(self) -> ssl.SSLContext | None:
        return tls_context("mqtt", self.ssl_cafile, self.ssl_certfile, self.ssl_keyfile) if self.tls else None


class MqttClient:
    """Each connection has a new paho client, which so has nothing to send again of its own accord."""

    def __init__(self, access: MqttAccess, name: str, *, lasting: bool) -> None:
        """With a `lasting` session, the broker keeps messages while this client is away."""
        self._access, self._name, self._lasting, self._tls = access, name, lasting, access.tls_context()
        self._loop, self._where = asyncio.get_running_loop(), f"MQTT at {access.host}:{access.port}"
        self._version, self._settled = MQTTv5, False  # until a broker has accepted one
        self._client: Client | None = None  # while it is connected
        self._changed = asyncio.Event()
        self._closing = self.ready = False
        self.problem: str | None = None  # fit to show to a user

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._stay_connected())
        return self

    async def __aexit__(self, *error: object) -> None:
        self._closing = True
        self._task.cancel()
        await asyncio.wait([self._task])

    def _prepare(self, client: Client) -> None:
        """Sets a new client's other callbacks."""

    def _begin(self, client: Client, limits: Any) -> None:
        """On the client's own thread, once the broker has accepted it."""
        self.ready = True

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._changed.set)

    async def _change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def _stay_connected(self) -> None:
        pause = 0.0
        while True:
            await asyncio.sleep(pause)
            began, version = self._loop.time(), self._version
            accepted = await self._connect_once()
            # Soon after a connection that worked, though not so soon that two clients with one id would spin.
            brief = self._loop.time() - began < 1
            pause = min(max(2 * pause, 0.1), 1 if accepted else LONGEST_PAUSE_SECONDS) if brief or not accepted else 0.1
            pause = 0 if version == MQTTv5 != self._version else pause

    async def _connect_once(self) -> bool:
        """Returns when the connection has ended, and says whether the broker had accepted it."""
        access, modern, lost, answers = self._access, self._version == MQTTv5, asyncio.Event(), list[Any]()
        clean = None if modern else not self._lasting
        client = Client(
            CallbackAPIVersion.VERSION2,
            self._name,
            clean,
            protocol=self._version,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        if self._tls:
            client.tls_set_context(self._tls)
        client.username_pw_set(access.username, access.password)
        client.max_inflight_messages = 0  # the publisher keeps to the broker's own limit

        def connected(client: Client, data: Any, flags: Any, reason: Any, limits: Any) -> None:
            answers.append(reason)
            if not reason.is_failure:
                self._client, self._settled, self.problem = client, True, None
                self._begin(client, limits)
                self._wake()

        def disconnected(*details: Any) -> None:
            self._loop.call_soon_threadsafe(lost.set)

        client.on_connect, client.on_disconnect = connected, disconnected
        self._prepare(client)
        terms = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        terms.ReceiveMaximum, terms.SessionExpiryInterval = UNACKNOWLEDGED, _FOR_EVER if self._lasting else 0
        session: dict[str, Any] = {"clean_start": not self._lasting, "properties": terms} if modern else {}
        try:
            await asyncio.to_thread(client.connect, access.host, access.port, KEEPALIVE_SECONDS, **session)
        except ssl.SSLCertVerificationError as error:
            self.problem = (
                f"the certificate of {self._where} is not trusted: {error.verify_message}; check mqtt.ssl_cafile"
            )
            return False
        except OSError:
            self.problem = f"cannot reach {self._where}; check mqtt.host, mqtt.port and mqtt.tls"
            return False
        client.loop_start()
        try:
            await lost.wait()
        finally:
            self._client, self.ready = None, False
            self._changed.set()
            client.disconnect()
            await asyncio.to_thread(client.loop_stop)
        return self._account_for(answers[0] if answers else None)

    def _account_for(self, answer: Any) -> bool:
        if (answer is None and not self._settled) or answer == _UNSUPPORTED_VERSION:  # an older broker may just hang up
            self._version = MQTTv311 if self._version == MQTTv5 else MQTTv5
        if answer is not None and answer.is_failure and answer != _UNSUPPORTED_VERSION:
            self.problem = f"{self._where} refused the connection ({answer}); check mqtt.username and mqtt.password"
        elif answer != _UNSUPPORTED_VERSION:
            self.problem = self.problem or (
                f"{self._where} hung up; if this goes on, check mqtt.tls, "
                "and that no other client has this mqtt.client_id"
            )
        return answer is not None and not answer.is_failure
