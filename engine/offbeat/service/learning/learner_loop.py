"""From the evidence topic to releases and alerts. The topic has one partition, so one worker hosts the Learner.

Its state is its latest snapshot plus the evidence after it. A job's outcome is in no topic, so a snapshot follows
each one, before the release: no worker serves a model that a crash could make the Learner forget. Snapshots and
releases name their term, so those of a Learner that stalled and was replaced count for nothing.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future

from offbeat.base.archive import unpack
from offbeat.base.durations import SECOND
from offbeat.base.episodes import Episode
from offbeat.forecasting.trained import TrainedModel
from offbeat.learning import state
from offbeat.learning.jobs import Job, Outcome
from offbeat.learning.learner import Learner
from offbeat.monitoring.evidence import Evidence
from offbeat.service import erasures
from offbeat.service.alerts import outgoing
from offbeat.service.context import Compute, Context, log, wall_clock
from offbeat.service.learning.active_model import ActiveModel
from offbeat.service.learning.releases import ReleaseWriter
from offbeat.service.learning.trainer import Trainer
from offbeat.service.snapshots import Snapshots
from offbeat_connectors.log import chunks
from offbeat_connectors.log.group import Member
from offbeat_connectors.log.interface import Partition, Polled, Record
from offbeat_models import ModelError

RELEASE_SECONDS = 2.0  # between releases that change only the calibration
REST_SECONDS = 5.0  # between jobs, which bounds what a backlog costs in snapshots
DEFER_SECONDS = 20.0  # forecasts do not need the Learner, so it lets this worker's Engines recover first
SNAPSHOT_INTERVALS = 5  # its state is larger than an Engine's, and less urgent to restore


class LearnerLoop:
    def __init__(self, context: Context, member: Member, active: ActiveModel, recovering: Callable[[], bool]) -> None:
        self._context, self._member, self._active, self._recovering = context, member, active, recovering
        self._compute = Compute("learner")  # its own thread: Engines must not queue behind it
        self._trainer, self._gifts = Trainer(), chunks.Joiner()
        self._partition = Partition(context.kafka.own("evidence"), 0)
        self._learner: Learner | None = None
        self._parked: Learner | None = None  # during a rebalance, so that a training run can outlast one
        self._erased: list[str] = []  # whose readings it had, and has yet to say so
        self._saves_owed = 0  # until no snapshot holds a stay that has lapsed

    def patience(self) -> float:
        return 0.5

    async def adopt(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        context, consumer, partition = self._context, self._member.consumer, self._partition
        if not partitions:
            self.close()
            return {}
        marks = await context.cluster.committed(context.kafka.own("learner"), [partition])
        learner = self._parked if self._parked and await self._snapshots.untouched(consumer) else await self._restore()
        end = (await consumer.end_offsets([partition]))[partition]
        self._caught_up_at, self._committed = end - 1, min(marks[partition].offset, end) if marks else 0
        # Nothing goes out under this term until a commit has shown that the claim came from the rightful owner.
        self._term = max(await self._writer.claim(), self._active.term + 1, self._snapshots.term + 1)
        self._learner = learner
        self._parked = None
        self._settled = False  # until its first release has gone out
        return {partition: self._offset + 1}

    async def _restore(self) -> Learner:
        context, settings = self._context, self._context.settings
        self.close()
        until = time.monotonic() + DEFER_SECONDS
        while self._recovering() and time.monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self._snapshots = Snapshots(context, self._compute, self._partition, context.kafka.own("learner-snapshots"))
        restored = await self._snapshots.restore(self._member.consumer)
        self._offset = restored.resume_at - 1
        self._writer = ReleaseWriter(context.cluster, context.kafka)
        self._running: tuple[Job, Future[Outcome]] | None = None
        self._released, self._released_at, self._finished_at = self._offset, 0.0, 0.0
        log.info("this worker now hosts the Learner")
        return (
            await self._compute(state.load, restored.data, settings, context.erased.secrets)
            if restored.data
            else Learner(settings)
        )

    async def handle(self, polled: Polled) -> None:
        learner = self._learner
        if learner is None:
            return
        learner.settings = self._context.settings  # whose rules may have changed; its next job calibrates them
        if records := polled.get(self._partition):
            await self._compute(self._observe, learner, records)
        if self._offset < self._caught_up_at:
            return
        if self._active.unheard and not learner.catalogue.has(self._active.unheard.version):  # lost on its way
            learner.give(self._active.unheard)
        if self._running and self._running[1].done():
            learner.finish(self._running[0], self._running[1].result())
            self._context.metrics.training_runs.inc()
            self._running, self._finished_at, self._settled = None, time.monotonic(), False
        if await self._compute(learner.expire, wall_clock()):
            self._saves_owed = 2  # the topic keeps the snapshot before the latest too
        await self._report(learner)
        rested = not self._running and time.monotonic() - self._finished_at >= REST_SECONDS
        if rested and (job := await self._compute(learner.next_job, self._context.table)):
            self._running = job, self._trainer.submit(job)
        self._context.metrics.show_learner(learner)

    async def release(self, *, stopping: bool) -> None:
        try:
            if self._learner and self._offset > max(self._snapshots.offset, self._caught_up_at - 1):
                await self._report(self._learner, leaving=True)
        finally:
            self._parked, self._learner = self._learner, None

    def close(self) -> None:
        self._learner = self._parked = None
        self._trainer.close()
        self._context.metrics.show_learner(None)

    def _observe(self, learner: Learner, records: list[Record]) -> None:
        for record in records:
            header, arrays = unpack(record.value or b"", "evidence", "command")
            heard = len(learner.news)
            if header["kind"] == "evidence":
                learner.observe(Evidence.from_packed(header, arrays), header["partition"])
            elif header["command"] == "give":
                if whole := self._gifts.add(record.offset, arrays["chunk"].tobytes()):
                    self._give(learner, whole[1])
            elif header["command"] == "erase":
                self._settled = False
                self._erased += learner.erase(header["entities"]) if header["entities"] else []
            elif header["command"] == "unpin":
                learner.unpin()
            else:
                (learner.pin if header["command"] == "pin" else learner.roll_back)(header["version"])
            if record.offset < self._committed:  # reported before
                del learner.news[heard:]
            self._offset = record.offset

    def _give(self, learner: Learner, data: bytes) -> None:
        try:
            model = TrainedModel.from_bytes(data)
            reason = model.misfit(self._context.settings)
        except ModelError as error:
            reason = str(error)
        if reason:
            log.error("not taking on the model %s from another worker: %s", TrainedModel.version_of(data), reason)
        else:
            learner.give(model)

    async def _report(self, learner: Learner, *, leaving: bool = False) -> None:
        """Alerts, then the commit, then a snapshot if one is due, then a release if one is due."""
        context, news, now = self._context, list(learner.news), time.monotonic()
        await context.cluster.send(alerts := outgoing(context, (item for item in news if isinstance(item, Episode))))
        await context.cluster.send(erasures.found(context.kafka, ((name, name) for name in self._erased)))
        learner.news.clear()
        self._erased = []
        context.metrics.count_news(news, wall_clock())
        for event in news:
            if not isinstance(event, Episode):
                log.info("model %s %s: %s", event.version, event.action, event.reason)

        decided = not self._settled or len(alerts) < len(news)
        overdue = self._snapshots.age() >= SNAPSHOT_INTERVALS * context.kafka.snapshot_interval / SECOND
        save = leaving or decided or self._saves_owed or (overdue and self._offset > self._snapshots.offset)
        release = decided or (self._offset > self._released and now - self._released_at >= RELEASE_SECONDS)
        if not (save or release or alerts) or not await self._member.consumer.commit(
            {self._partition: self._offset + 1}
        ):
            return
        if save:
            await self._snapshots.save(
                lambda: state.dump_in_place(learner, self._offset, self._term, context.erased.secrets[0]),
                self._offset,
                urgent=leaving,
            )
            self._saves_owed = max(self._saves_owed - 1, 0)
        if release:
            await self._writer.publish(await self._compute(learner.release, self._term))
            self._released, self._released_at, self._settled = self._offset, now, True
