"""Receives MQTT messages, which the caller acknowledges once they are safe."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from paho.mqtt.client import Client, MQTTMessage

from offbeat_connectors.formats.rows import Message
from offbeat_connectors.mqtt.client import UNACKNOWLEDGED, MqttAccess, MqttClient

WAITING_BYTES = 2**26  # past which the connection is no longer read, and the broker holds the rest


class Received(NamedTuple):
    message: Message
    client: Client
    number: int
    qos: int


class Subscriber(MqttClient):
    """With a `session`, the broker sends again any message that was not acknowledged."""

    def __init__(self, access: MqttAccess, filters: Sequence[str], session: str | None = None) -> None:
        super().__init__(access, session or "", lasting=bool(session))
        self._filters, self._inbox = filters, deque[Received]()
        self._heard_bytes = self._taken_bytes = 0  # each is written by one thread only

    async def receive(self, most: int) -> list[Received]:
        """Waits for at least one."""
        while not self._inbox:
            await self._change()
        received = [self._inbox.popleft() for _ in range(min(len(self._inbox), most))]
        self._taken_bytes += sum(len(one.message.value or b"") for one in received)
        return received

    def acknowledge(self, received: Sequence[Received]) -> None:
        for one in received:
            if one.client is self._client:  # after a reconnection its number may be another message's
                one.client.ack(one.number, one.qos)

    # The rest run on the client's own thread.

    def _prepare(self, client: Client) -> None:
        client.on_subscribe, client.on_message = self._subscribed, self._heard

    def _begin(self, client: Client, limits: Any) -> None:
        client.subscribe([(wanted, 1) for wanted in self._filters])

    def _subscribed(self, client: Client, data: Any, number: int, reasons: Any, properties: Any) -> None:
        self.ready = all(reason.value == 1 for reason in reasons)
        self.problem = None if self.ready else f"{self._where} refused a subscription at QoS 1; check its access rules"

    def _heard(self, client: Client, data: Any, message: MQTTMessage) -> None:
        while self._heard_bytes - self._taken_bytes > WAITING_BYTES or len(self._inbox) > UNACKNOWLEDGED:
            if self._closing:
                return
            time.sleep(0.05)
        # Such a message was first sent at some time unknown, and a new one could make two readings of it.
        stamp = None if message.retain or message.dup else time.time_ns() // 10**6
        self._heard_bytes += len(message.payload)
        self._inbox.append(
            Received(Message(bytes(message.payload), message.topic, stamp), client, message.mid, message.qos)
        )
        if len(self._inbox) <= 1:  # or else it has been woken already
            self._wake()
