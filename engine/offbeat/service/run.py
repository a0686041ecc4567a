"""Starts the service's parts, watches them, and stops them in order."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack

import polars as pl
from aiokafka import TopicPartition, errors

from offbeat.api import Backend, serving
from offbeat.durations import SECOND
from offbeat.engine import Engine
from offbeat.errors import StateError
from offbeat.forecaster import Forecaster
from offbeat.forecasts import Forecasts
from offbeat.intake import Intake
from offbeat.metrics import Metrics
from offbeat.service.context import Context, log
from offbeat.service.engine_loop import EngineLoop
from offbeat.service.intake_loop import IntakeLoop
from offbeat.service.learner_loop import LearnerLoop
from offbeat.service.releases import ReleaseReader, Served
from offbeat.service.topics import ensure_topics
from offbeat.settings import KafkaSettings, Settings
from offbeat.trained import TrainedModel
from offbeat_connectors.columns import from_frame
from offbeat_connectors.group import Member
from offbeat_connectors.kafka import connect

JOURNAL_RECORDS_PER_BATCH = 32
EVIDENCE_RECORDS_PER_BATCH = 64
EVIDENCE_DEADLINE_SECONDS = 0.25
WATCH_SECONDS = 1.0
BROKER_PATIENCE_SECONDS = 5.0


async def run(settings: Settings, kafka: KafkaSettings, model: TrainedModel | None) -> None:
    """Serves until SIGTERM or SIGINT. Raises if anything fails, or if the stop overruns `kafka.stop_timeout`."""
    served, stop = Served(settings, model), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    metrics = Metrics(settings)
    backend = Backend(settings, metrics)
    async with serving(backend) as address:
        log.info("metrics and API at %s", address)
        working = asyncio.create_task(_work(backend, kafka, served, stop))
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        try:
            await asyncio.wait_for(working, kafka.stop_timeout / SECOND)
        except TimeoutError:
            raise StateError("could not stop cleanly in time; what was unsent is uncommitted, and is redone") from None
    log.info("stopped")


async def _work(backend: Backend, kafka: KafkaSettings, served: Served, stop: asyncio.Event) -> None:
    settings = backend.settings
    async with AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(connect(kafka.bootstrap))
        context = Context(settings, kafka, cluster, backend.metrics, await ensure_topics(cluster, kafka))
        await context.compute(_warm_up, settings, served.forecaster)
        session = kafka.session_timeout // 1000
        timing = {"session_timeout_ms": session, "heartbeat_interval_ms": min(session // 3, 1000)}
        inputs = await stack.enter_async_context(cluster.consumer(kafka.group, **timing))
        journal = await stack.enter_async_context(cluster.consumer(kafka.own("engine"), **timing))
        reader = Member(inputs, kafka.input, settings.batch.size, settings.batch.deadline / SECOND)
        owner = Member(journal, kafka.own("journal"), JOURNAL_RECORDS_PER_BATCH, deadline=0)
        evidence = await stack.enter_async_context(cluster.consumer(kafka.own("learner"), **timing))
        student = Member(evidence, kafka.own("evidence"), EVIDENCE_RECORDS_PER_BATCH, EVIDENCE_DEADLINE_SECONDS)
        releases = ReleaseReader(cluster, kafka)
        if release := await releases.catch_up():
            served.update(release)
        intake, engines = IntakeLoop(context, reader), EngineLoop(context, owner, served)
        learner = LearnerLoop(context, student, served)
        stack.callback(learner.close)

        async def peek(entity: str, horizons: Sequence[int]) -> Forecasts | None:
            return await context.compute(engines.peek, entity, horizons)

        broker = asyncio.Event()
        backend.peek = peek
        backend.ready = lambda: reader.joined and engines.ready and broker.is_set() and not stop.is_set()
        log.info('forecasting from "%s" to "%s" with the model %s', kafka.input, kafka.output, served.forecaster.name)
        try:
            async with asyncio.TaskGroup() as tasks:
                helpers = [
                    tasks.create_task(_watch(context, intake, engines, broker)),
                    tasks.create_task(releases.follow(served.update)),
                ]
                loops = (reader.run(intake, stop), owner.run(engines, stop), student.run(learner, stop))
                await asyncio.wait([tasks.create_task(loop) for loop in loops])
                for helper in helpers:
                    helper.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def _warm_up(settings: Settings, forecaster: Forecaster) -> None:
    """Compiles the hot loops on a throw-away Engine, so that the first real batch does not wait for the compiler."""
    times = pl.Series([0, settings.forecast.lookback]).cast(pl.Datetime("us", "UTC"))
    readings = from_frame(pl.DataFrame({"entity": "e", "time": times, "variable": "v", "value": 0.0}), None)
    engine = Engine(settings, forecaster)
    engine.apply([Intake(settings).route(readings, 0)[0]])
    engine.forecast(0)


async def _watch(context: Context, intake: IntakeLoop, engines: EngineLoop, broker: asyncio.Event) -> None:
    """Measures lag by asking the broker, since a paused consumer stops hearing of new records."""
    async with context.cluster.consumer() as asker:
        while True:
            inputs = dict(intake.positions)
            journal = {partition: owned.engine.offset + 1 for partition, owned in engines.owned.items()}
            try:
                async with asyncio.timeout(BROKER_PATIENCE_SECONDS):
                    ends = await asker.end_offsets(list({*inputs, *journal, TopicPartition(context.kafka.input, 0)}))
            except (TimeoutError, errors.KafkaError):
                if broker.is_set():
                    log.warning("Kafka is not answering")
                broker.clear()
            else:
                broker.set()
                for gauge, positions in ((context.metrics.lag, inputs), (context.metrics.journal_lag, journal)):
                    gauge.set(sum(max(ends[partition] - offset, 0) for partition, offset in positions.items()))
            await asyncio.sleep(WATCH_SECONDS)
