"""Publishes MQTT messages. One that the broker will not take costs only itself."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from offbeat_connectors.mqtt.client import MqttAccess, MqttClient

IN_FLIGHT = 20  # unless the broker says otherwise
STRIKES = 2  # times that a broker must hang up on a message sent alone
SHUN_SECONDS, MAX_SHUNNED = 60, 10_000


class Outgoing(NamedTuple):
    topic: str
    payload: bytes
    retain: bool = False
    seconds: int | None = None  # after which an MQTT 5 broker drops it, if it is retained


class Publisher(MqttClient):
    def __init__(self, access: MqttAccess, name: str) -> None:
        super().__init__(access, name, lasting=False)
        self._answers: deque[tuple[Client, int, bool]] = deque()  # each message's number, and whether it was refused
        self._in_flight, self._largest, self._retains = IN_FLIGHT, 2**28, True
        # Topics that were lately hung up on, with the size and the time. Each discovery costs reconnections.
        self._shunned: dict[str, tuple[int, float]] = {}

    async def publish(self, messages: Sequence[Outgoing]) -> int:
        """Returns once the broker has answered for them all, however many reconnections that takes.

        It gives the number refused: in words, or by hanging up, which is all that MQTT 3.1.1 can do.
        """
        refused, waiting = 0, deque(messages)
        while waiting:
            count, suspects = await self._send(waiting, self._in_flight)
            refused += count
            for suspect in suspects:
                refused += await self._send_alone(suspect)
        return refused

    async def _send_alone(self, message: Outgoing) -> int:
        strikes = 0
        while strikes < STRIKES:
            refused, unanswered = await self._send(deque([message]), 1)
            if not unanswered:
                return refused
            lost_at = time.monotonic()
            await self._connection()
            strikes = strikes + 1 if time.monotonic() - lost_at < 2 else 0  # or else the broker itself was away
        self._shunned[message[0]] = len(message[1]), time.monotonic()
        if len(self._shunned) > MAX_SHUNNED:
            del self._shunned[next(iter(self._shunned))]
        return 1

    async def _send(self, waiting: deque[Outgoing], at_once: int) -> tuple[int, list[Outgoing]]:
        """Until all are answered or the connection ends. Gives the number refused, and those left unanswered."""
        client, refused, sent = await self._connection(), 0, dict[int, Outgoing]()
        while True:
            while self._answers:
                source, number, failed = self._answers.popleft()
                refused += source is client and sent.pop(number, None) is not None and failed
            if self._client is not client or not (sent or waiting):
                return refused, list(sent.values())
            while waiting and len(sent) < at_once:
                if self._hopeless(message := waiting.popleft()):
                    refused += 1
                else:
                    sent[self._start(client, message)] = message
            if sent:
                await self._change()

    def _start(self, client: Client, message: Outgoing) -> int:
        retain, terms = message.retain and self._retains, None
        if retain and message.seconds and self._version == MQTTv5:
            terms = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
            terms.MessageExpiryInterval = message.seconds
        return client.publish(message.topic, message.payload, 1, retain, terms).mid

    def _hopeless(self, message: Outgoing) -> bool:
        size, when = self._shunned.get(message[0], (0, -SHUN_SECONDS))
        shunned = time.monotonic() - when < SHUN_SECONDS and len(message[1]) >= 0.9 * size
        return shunned or len(message[0]) + len(message[1]) + 16 > self._largest

    async def _connection(self) -> Client:
        while (client := self._client) is None or not self.ready:
            await self._change()
        return client

    # The rest run on the client's own thread.

    def _prepare(self, client: Client) -> None:
        client.on_publish = self._answered

    def _begin(self, client: Client, limits: Any) -> None:
        self._in_flight = min(getattr(limits, "ReceiveMaximum", IN_FLIGHT), 1000)
        self._retains = bool(getattr(limits, "RetainAvailable", True))
        self._largest, self.ready = getattr(limits, "MaximumPacketSize", 2**28), True

    def _answered(self, client: Client, data: Any, number: int, reason: Any, properties: Any) -> None:
        self._answers.append((client, number, reason.is_failure))
        self._wake()
