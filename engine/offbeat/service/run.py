"""Starts the service's parts, starts them again after a Kafka failure, and stops them in time."""

import asyncio
import logging
import os
import signal
import threading
import time
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any

from offbeat import warm_up
from offbeat.base.durations import SECOND
from offbeat.base.episodes import Episode
from offbeat.base.errors import StateError
from offbeat.base.garbage import calm_collector
from offbeat.forecasting.trained import TrainedModel
from offbeat.intake.journal import Acknowledgement
from offbeat.metrics import Metrics
from offbeat.service import acknowledging, alerts, erasures, lag
from offbeat.service.audit import ForecastArchive
from offbeat.service.context import Context, log, wall_clock, while_leading
from offbeat.service.eraser import Eraser
from offbeat.service.ingest import mllp
from offbeat.service.ingest.intake_loop import IntakeLoop
from offbeat.service.ingest.journal_writer import JournalWriter
from offbeat.service.ingest.posts import Posts
from offbeat.service.ingest.schemas import open_registry
from offbeat.service.ingest.sources import Sources, mqtt_access
from offbeat.service.learning.active_model import ActiveModel
from offbeat.service.learning.learner_loop import LearnerLoop
from offbeat.service.learning.releases import ReleaseReader
from offbeat.service.mqtt_bridge import MqttBridge
from offbeat.service.outputs.delivery import Delivery
from offbeat.service.outputs.mqtt_output import MqttOutput
from offbeat.service.outputs.webhooks import webhook_for, with_webhooks
from offbeat.service.reloading import Reloader
from offbeat.service.rule_file import RuleFile
from offbeat.service.serving.engine_loop import EngineLoop
from offbeat.service.serving.owners import Owner
from offbeat.service.storage import open_log
from offbeat.service.topics import ensure_topics
from offbeat.settings import KafkaSettings, Settings
from offbeat.web.backend import Backend, Status, Waiting
from offbeat.web.server import serving
from offbeat_connectors.errors import Outage
from offbeat_connectors.log.group import Member
from offbeat_connectors.log.interface import Record
from offbeat_models.runtime.devices import choose_device, device_name

JOURNAL_RECORDS_PER_BATCH = 32
EVIDENCE_RECORDS_PER_BATCH = 64
EVIDENCE_DEADLINE_SECONDS = 0.25
RETRY_SECONDS = 1.0
REMIND_SECONDS, RECOVERED_SECONDS = 60.0, 10.0
UNCLEAN = "could not stop cleanly in time; what was unsent is uncommitted, and is redone"


async def run(
    settings: Settings, model: TrainedModel | None, stop: asyncio.Event | None = None, rule_file: RuleFile | None = None
) -> None:
    """Serves until SIGTERM or SIGINT. A stop that overruns `kafka.stop_timeout` ends the process, with status 1."""
    active, stop, kafka = ActiveModel(settings, model), stop or asyncio.Event(), settings.topics
    backend = Backend(settings, Metrics(settings))
    reloader = Reloader(backend, rule_file, check_webhooks)
    if settings.mqtt:
        mqtt_access(settings.mqtt).tls_context()  # so that a file that cannot be read stops start-up
    check_webhooks(settings)
    # On a thread, and with no clean-up: whatever is stuck could hold up either.
    stopped = threading.Event()
    deadline = threading.Timer(kafka.stop_timeout / SECOND, _abandon, [stopped])
    deadline.daemon = True

    def on_signal() -> None:
        if not stop.is_set():
            stop.set()
            deadline.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    outages = _Outages()
    log.addFilter(outages)
    async with serving(backend) as address, mllp.listening(backend, settings.mllp) if settings.mllp else nullcontext():
        log.info("page, metrics and API at %s", address)
        log.info("models run on %s", device_name(choose_device(settings.model.device)))
        await asyncio.to_thread(warm_up.for_serving, settings, active.forecaster)
        calm_collector()
        while True:
            try:
                await _work(backend, kafka, active, Owner.here(settings.http, address), reloader, stop)
                break
            except Outage as error:  # all state is in Kafka, so starting again is the same as recovering from a crash
                backend.status = lambda: Status(status=_waiting(settings))
                outages.note(error)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), RETRY_SECONDS)
                raise StateError(UNCLEAN)
    stopped.set()
    log.info("stopped")


def check_webhooks(settings: Settings) -> None:
    """Raises if a webhook's secret or certificates cannot be read."""
    for name, rule in with_webhooks(settings).items():
        webhook_for(name, rule)


class _Outages(logging.Filter):
    """While the service starts again every second, the log gives each line only once a minute."""

    def __init__(self) -> None:
        self._failed_at = -RECOVERED_SECONDS
        self._told: dict[str, float] = {}

    def note(self, error: Outage) -> None:
        self._failed_at = time.monotonic()
        log.warning("%s. Waiting for it.", error)

    def filter(self, record: logging.LogRecord) -> bool:
        now, text = time.monotonic(), record.getMessage()
        self._told = {line: when for line, when in self._told.items() if now - when < REMIND_SECONDS}
        if text in self._told and now - self._failed_at < RECOVERED_SECONDS:
            return False
        if record.levelno > logging.DEBUG:
            self._told[text] = now
        return True


def _waiting(settings: Settings) -> Waiting:
    return "waiting for Kafka" if settings.kafka else "waiting for its disk"


def _abandon(stopped: threading.Event) -> None:
    if stopped.is_set():  # only the interpreter's own exit is left, which can take a second
        os._exit(0)
    log.error(UNCLEAN)
    os._exit(1)


async def _work(
    backend: Backend,
    kafka: KafkaSettings,
    active: ActiveModel,
    owner: Owner,
    reloader: Reloader,
    stop: asyncio.Event,
) -> None:
    await reloader.catch_up()
    settings, broker = backend.settings, asyncio.Event()
    async with AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(open_log(settings))
        context = Context(settings, kafka, cluster, backend.metrics, await ensure_topics(cluster, settings))
        context.erased = await erasures.Erased.read(cluster, settings)
        registry = await stack.enter_async_context(open_registry(settings))
        session = kafka.session_timeout // 1000
        timing = {"session_timeout_ms": session, "heartbeat_interval_ms": min(session // 3, 1000)}
        inputs = await stack.enter_async_context(cluster.consumer(kafka.group, **timing))
        journal = await stack.enter_async_context(cluster.consumer(kafka.own("engine"), **timing))
        evidence = await stack.enter_async_context(cluster.consumer(kafka.own("learner"), **timing))
        stack.callback(broker.clear)
        reader = Member(inputs, Sources(settings).subscription, size=1, deadline=0)  # until its loop sets the pace
        keeper = Member(journal, [kafka.own("journal")], JOURNAL_RECORDS_PER_BATCH, deadline=0)
        student = Member(evidence, [kafka.own("evidence")], EVIDENCE_RECORDS_PER_BATCH, EVIDENCE_DEADLINE_SECONDS)
        releases = ReleaseReader(cluster, kafka)
        if release := await releases.catch_up():
            active.update(release)
        await active.introduce(cluster, kafka, release)
        journal_writer = JournalWriter(context, keeper.offer)
        await reloader.announce(context, journal_writer)
        posts, intake = Posts(context, journal_writer), IntakeLoop(context, reader, journal_writer, registry)
        engines = EngineLoop(context, keeper, active, owner, posts, journal_writer)
        delivery = Delivery(context)
        await delivery.prepare()
        bridge = None
        if settings.mqtt:
            output = MqttOutput(context, settings.mqtt, delivery)
            await output.note_ends()
            bridge = MqttBridge(context, settings.mqtt, journal_writer, intake.leading, output)
        retained = bridge.output.clear if bridge and settings.mqtt and settings.mqtt.prefixes else None
        leaders = [Eraser(context, journal_writer, delivery, retained).run, delivery.run]
        learner = LearnerLoop(context, student, active, lambda: backend.status().status in ("joining", "restoring"))
        stack.callback(learner.close)
        stack.callback(engines.close)

        def on_episode(episode: Episode, record: Record) -> None:
            backend.book.add(episode, record.timestamp)
            engines.overhear(episode, record)

        def status() -> Status:
            if stop.is_set() or not broker.is_set():
                return Status(status="stopping" if stop.is_set() else _waiting(settings))
            progress = engines.progress()
            return progress if progress.status != "ready" or reader.joined else Status(status="joining")

        broker.set()
        backend.status, backend.visit, backend.visit_all = status, engines.visit, engines.visit_all
        backend.submit, backend.peers, backend.catalogue = (
            posts.submit,
            partial(owner.peers, context),
            lambda: active.catalogue,
        )
        backend.published = ForecastArchive(cluster, kafka, context.erased).newest
        backend.book.hides, context.erased.on_receipt = partial(_gone, context), backend.book.drop_hidden
        backend.book.drop_hidden()  # of erasures that ended during an outage
        backend.erase, backend.receipt = partial(_erase, context), partial(_receipt, context)
        backend.acknowledge = partial(_acknowledge, context)
        log.info('forecasting to "%s" in %s, with the model %s', kafka.output, cluster.name, active.forecaster.name)
        try:
            async with asyncio.TaskGroup() as tasks:
                helpers = [
                    tasks.create_task(lag.watch(context, intake, engines, broker)),
                    tasks.create_task(posts.run()),
                    tasks.create_task(reloader.follow(context, journal_writer)),
                    tasks.create_task(releases.follow(active.update)),
                    tasks.create_task(alerts.follow(context, on_episode)),
                    tasks.create_task(context.erased.follow(cluster, kafka)),
                    *(tasks.create_task(while_leading(intake.leading, work)) for work in leaders),
                ]
                if bridge:
                    helpers.append(tasks.create_task(bridge.run()))
                loops = (reader.run(intake, stop), keeper.run(engines, stop), student.run(learner, stop))
                await asyncio.wait([tasks.create_task(loop) for loop in loops])
                for helper in helpers:
                    helper.cancel()
        except ExceptionGroup as failures:
            raise _first(failures) from None


async def _acknowledge(context: Context, acknowledgement: Acknowledgement, seconds: float) -> Episode | None:
    return await acknowledging.acknowledge(context.cluster, context.kafka, acknowledgement, wall_clock(), seconds)


async def _erase(context: Context, entity: str, seconds: float) -> dict[str, Any]:
    number, receipt = await erasures.erase(context.cluster, context.kafka, entity, seconds)
    if receipt:
        context.erased.add(receipt)
    return receipt.shown() if receipt else {"id": number}


def _gone(context: Context, episode: Episode, written: float) -> bool:
    return 1000 * written < wall_clock() - context.settings.audit.keep or context.erased.hides_episode(episode, written)


def _receipt(context: Context, number: str) -> dict[str, Any] | None:
    return receipt.shown() if (receipt := context.erased.receipts.get(number)) else None


def _first(failure: Exception) -> Exception:
    return _first(failure.exceptions[0]) if isinstance(failure, ExceptionGroup) else failure
