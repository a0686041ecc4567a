"""Reads the alerts topic into the ledger, keeps that stored, and runs a courier for each webhook.

Reading never waits for a receiver, so the topic need keep a message only until the next save. After a crash, whatever
was sent since the last save is sent again, under the same identity.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from offbeat.base.episodes import Episode
from offbeat.intake.journal import partitions_of
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.outputs import first_ledger
from offbeat.service.outputs.ledger import MQTT, Erases, Ledger
from offbeat.service.outputs.ledger_store import LedgerStore, Overtaken
from offbeat.service.outputs.webhooks import Courier, key_of
from offbeat.settings import Settings
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.log.interface import OffsetsGone, Partition, Reader

BATCH = 1000
POLL_SECONDS = 0.25
SAVE_SECONDS = 0.05  # the least between two saves
PLACE_SECONDS = 2.0  # between two saves, if only the place in the topic has changed
SAVED_BYTES_PER_SECOND = 500_000
TIDY_SECONDS = 1.0
STOP_SECONDS = 2.0  # for the last save


class Delivery:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._began: dict[Partition, int] = {}  # the ends of the alerts topic, before this worker published anything
        self._store: LedgerStore
        self._routed_by: Settings | None = None
        self._couriers: dict[str, tuple[Courier, asyncio.Task[None]]] = {}
        self._delayed: set[str] = set()  # rules whose delay is shown as above zero
        self._saved: tuple[int, dict[int, int]] = (-1, {})  # the revision and the places last stored
        self.ledger: Ledger | None = None  # while this worker leads
        self.news = asyncio.Event()  # for the MQTT output, which clears it

    async def prepare(self) -> None:
        """Notes where a new receiver starts, so it must come before this worker forecasts anything."""
        cluster = self._context.cluster
        async with cluster.consumer() as asker:
            self._began = await asker.end_offsets(await cluster.partitions(self._context.kafka.alerts_topic))
            store = LedgerStore(self._context, asker)
            if not any(self._began.values()):  # a new deployment, which may crash before any worker has led it
                ledger = Ledger(places={partition.partition: 0 for partition in self._began})
                self._route(ledger)
                with suppress(Overtaken):
                    await store.save(ledger)

    async def run(self) -> None:
        """Delivers until it is cancelled. Only the leader may call it."""
        cluster = self._context.cluster
        async with cluster.consumer(fetch_max_wait_ms=250) as reader, cluster.consumer() as asker:
            self._store = LedgerStore(self._context, asker)  # the reader's requests would queue behind its fetches
            while True:
                try:
                    await self._lead(reader, await self._restore(reader))
                except* Overtaken:
                    await asyncio.sleep(POLL_SECONDS)

    async def erase(self, erases: Erases) -> tuple[int, set[str]]:
        """Takes what an erasure covers out of the ledger, once that has all that has been published.

        Returns the offset before which the deliveries topic may still hold it, and the entities still owed an end.
        """
        ends = await self._context.cluster.bounds(list(self._began))
        while True:
            ledger = self.ledger
            if ledger and all(ledger.places.get(part.partition, 0) >= held.stop for part, held in ends.items()):
                ledger.erase(erases)
                for courier, _ in self._couriers.values():
                    courier.erase(erases)
                with suppress(Overtaken):
                    await self._store.save(ledger)
                    owed = {one.entity for box in ledger.outboxes.values() for one in box.messages() if one.erased}
                    if ledger is self.ledger:
                        return self._store.start, owed
            await asyncio.sleep(SAVE_SECONDS)

    async def _restore(self, reader: Reader) -> Ledger:
        context = self._context
        ledger = await self._store.load()
        self._saved = (ledger.revision, dict(ledger.places)) if ledger else (-1, {})
        if ledger is None:
            ledger = Ledger()
            self._route(ledger)
            marks = {} if self._store.end else await first_ledger.group_marks(context, ledger, list(self._began))
            await first_ledger.fill(context, ledger, marks, self._began)
        reader.assign(list(self._began))
        for partition in self._began:
            reader.seek(partition, ledger.places.get(partition.partition, 0))
        await self._catch_up(reader, ledger, self._began)  # by the stored routes, so a new webhook is spared the past
        self._route(ledger)
        await self._catch_up(reader, ledger, await reader.end_offsets(list(self._began)))
        for outbox in ledger.outboxes.values():
            outbox.untried.clear()  # the last leader may have sent more than it stored
        if context.erased.receipts:
            ledger.erase(context.erased.hides_episode)
        await self._end_forgotten(reader, ledger)
        return ledger

    async def _end_forgotten(self, reader: Reader, ledger: Ledger) -> None:
        """Ends the alerts of a journal that has been deleted and made anew, which no Engine remembers."""
        context = self._context
        journal = [Partition(context.kafka.own("journal"), number) for number in range(context.partitions)]
        ends = await reader.end_offsets(journal)
        for last in list(ledger.open.values()):
            home = journal[int(partitions_of([last.entity], context.partitions)[0])]
            if last.episode.offset is not None and last.episode.offset >= ends[home]:
                ledger.end(last, "closed", "Offbeat was started afresh, and no longer follows this alert.")

    async def _lead(self, reader: Reader, ledger: Ledger) -> None:
        self.ledger = ledger
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_stored(ledger))
                tasks.create_task(self._keep_tidy(ledger))
                while True:
                    self._dispatch(ledger, tasks)
                    await self._read(reader, ledger)
        except asyncio.CancelledError:
            with suppress(TimeoutError, Overtaken, ConnectorError):  # the next leader then repeats a little
                async with asyncio.timeout(STOP_SECONDS):
                    await self._catch_up(reader, ledger, await reader.end_offsets(list(self._began)))
                    await self._save_changes(ledger)
            raise
        finally:
            self.ledger = None
            self._couriers = {}
            self._show_delays({})

    def _route(self, ledger: Ledger) -> None:
        settings = self._routed_by = self._context.settings
        webhooks = {name: key_of(rule) for name, rule in settings.alerts.items()}
        ledger.route(webhooks, mqtt=bool(settings.mqtt and settings.mqtt.rules))

    def _dispatch(self, ledger: Ledger, tasks: asyncio.TaskGroup) -> None:
        """Keeps one courier for each webhook, and wakes them."""
        for key in self._couriers.keys() - ledger.outboxes.keys():
            self._couriers.pop(key)[1].cancel()
        for key in ledger.outboxes.keys() - self._couriers.keys() - {MQTT}:
            courier = Courier(self._context, ledger, key)
            self._couriers[key] = courier, tasks.create_task(courier.run())
        for courier, _ in self._couriers.values():
            courier.wake()
        self.news.set()

    async def _catch_up(self, reader: Reader, ledger: Ledger, ends: Mapping[Partition, int]) -> None:
        for partition in ends:  # a read that was cancelled may have left the reader ahead
            reader.seek(partition, ledger.places.get(partition.partition, 0))
        while any(ledger.places.get(partition.partition, 0) < end for partition, end in ends.items()):
            await self._read(reader, ledger, ends)

    async def _read(self, reader: Reader, ledger: Ledger, ends: Mapping[Partition, int] | None = None) -> None:
        """Takes one batch into the ledger. With `ends` it goes no further than those, and leaves the routes alone."""
        context = self._context
        try:
            polled = await reader.poll(POLL_SECONDS, BATCH)
        except OffsetsGone as gone:
            polled = {}
            for partition, first in (await reader.beginning_offsets(list(gone.positions))).items():
                context.report_gap(partition, min(gone.positions[partition], first), first)
                reader.seek(partition, first)
        reached = {partition: await reader.position(partition) for partition in self._began}
        if ends is not None:
            for partition, end in ends.items():
                reached[partition] = min(reached[partition], max(end, ledger.places.get(partition.partition, 0)))
                reader.seek(partition, reached[partition])
        elif context.settings is not self._routed_by:
            self._route(ledger)
        for partition, place in reached.items():
            for record in polled.get(partition, ()):
                episode = Episode.from_message(record.value) if record.offset < place else None
                if episode and (episode.end is not None or not context.erased.hides_episode(episode, record.timestamp)):
                    receivers = ledger.receivers_of(episode.rule or "")
                    ledger.take(episode, record.timestamp, f"{record.partition}-{record.offset}", receivers)
            ledger.places[partition.partition] = place

    async def _keep_stored(self, ledger: Ledger) -> None:
        saved_at = time.monotonic()
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            least = self._store.size / SAVED_BYTES_PER_SECOND + (
                PLACE_SECONDS if ledger.revision == self._saved[0] else 0
            )
            if time.monotonic() - saved_at >= least and await self._save_changes(ledger):
                saved_at = time.monotonic()

    async def _save_changes(self, ledger: Ledger) -> bool:
        """Returns whether there were any."""
        state = ledger.revision, dict(ledger.places)
        if state == self._saved:
            return False
        await self._store.save(ledger)
        self._saved = state
        return True

    async def _keep_tidy(self, ledger: Ledger) -> None:
        """Keeps the outboxes bounded, and shows how long their messages have waited."""
        metrics = self._context.metrics
        while True:
            now = wall_clock()
            for (key, rule), count in ledger.shed(now).items():
                counter = metrics.mqtt_refused if key == MQTT else metrics.webhook_refused.labels(rule)
                counter.inc(count)
                log.error("%d messages of %s were given up: too many had waited, or for too long", count, rule)
            delays: dict[str, float] = {}
            for key in ledger.outboxes.keys() - {MQTT}:
                for message in ledger.outboxes[key].messages():
                    delays[message.rule] = max(delays.get(message.rule, 0), (now / 1000 - message.published) / 1000)
            self._show_delays(delays)
            await asyncio.sleep(TIDY_SECONDS)

    def _show_delays(self, delays: Mapping[str, float]) -> None:
        for rule in self._delayed | delays.keys():
            self._context.metrics.webhook_delay.labels(rule).set(delays.get(rule, 0))
        self._delayed = set(delays)
