"""Takes on changes to the alert rules and the entity table while the service runs.

One loop follows both files, since a rule's thresholds may be in the table, and must reach the Engines before it does.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from offbeat.intake.entity_table import EntityTable, entity_file
from offbeat.intake.journal import ENTRIES, JournalBatch
from offbeat.service.acknowledging import engines_have_passed
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.ingest.journal_writer import JournalWriter
from offbeat.service.rule_file import RuleFile
from offbeat.service.serving.features import rebuilt
from offbeat.settings import Settings
from offbeat.web.backend import Backend
from offbeat_connectors.files.entity_file import SETTLED_SECONDS
from offbeat_connectors.log.interface import Partition

POLL_SECONDS = 0.5
THRESHOLDS_SECONDS = 5.0  # the longest that new rules wait for the Engines to have their thresholds


class Reloader:
    """It outlives the service's starting again after an outage, and so does `backend.settings`, which it keeps."""

    def __init__(self, backend: Backend, rule_file: RuleFile | None, check: Callable[[Settings], None]) -> None:
        self._backend = backend
        self._rule_file = rule_file
        self._check = check
        self._table = entity_file(backend.settings)
        self._journalled: EntityTable | None = None  # the last one, where that is known

    async def catch_up(self) -> None:
        """Takes on what has changed in either file, while no Engine runs."""
        await self._refresh()
        self._use_rules()

    async def announce(self, context: Context, writer: JournalWriter) -> None:
        """Puts the entity table in the journal, before this worker's Engines start."""
        if self._table and self._journalled is None and (self._table.is_fresh() or context.settings.neighbours):
            # Only the table that the Engines have shows which neighbours are new, and whether a file that is being
            # written just now is short.
            engine = await rebuilt(context, Partition(context.kafka.own("journal"), 0))
            if len(engine.outside.table) and self._table.is_fresh():
                await asyncio.to_thread(self._table.resume_from, engine.outside.table.rows)
            if engine.offset >= 0:
                self._journalled = engine.outside.table
        await self._journal_table(context, writer)

    async def follow(self, context: Context, writer: JournalWriter) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            table_changed = await self._refresh()
            offsets = await self._journal_table(context, writer) if table_changed else {}
            if not self._has_new_rules():
                continue
            if offsets:
                await _await_engines(context, offsets)
            self._use_rules()
            context.settings = self._backend.settings
            # A snapshot, or recovery would judge by the new rules the readings and the table from before them.
            await writer.announce(JournalBatch(wall_clock(), ENTRIES.to_frame(), erase=[]))

    async def _refresh(self) -> bool:
        """Reads both files if they have changed, and returns whether the table's rows did."""
        rule_file = self._rule_file
        metrics = self._backend.metrics
        if rule_file:
            await asyncio.to_thread(rule_file.refresh, self._check)
            if self._table and self._has_new_rules():
                self._table.use_rules(rule_file.settings.alerts)
                if self._table.is_settling():  # both files were changed together
                    await asyncio.sleep(SETTLED_SECONDS)
            self._backend.rules_fault = rule_file.fault
            metrics.rules_faulty.set(rule_file.fault is not None)
        if not self._table:
            return False
        changed = await asyncio.to_thread(self._table.refresh)
        metrics.table_faulty.set(self._table.faulty)
        return changed

    def _has_new_rules(self) -> bool:
        return self._rule_file is not None and self._rule_file.settings.alerts != self._backend.settings.alerts

    def _use_rules(self) -> None:
        if self._rule_file and self._has_new_rules():
            self._backend.settings = self._rule_file.settings
            self._backend.metrics.use_rules(self._rule_file.settings)

    async def _journal_table(self, context: Context, writer: JournalWriter) -> dict[Partition, int]:
        if not self._table:
            return {}
        table = await asyncio.to_thread(EntityTable, self._table.rows)
        offsets = await writer.use_table(table, wall_clock(), self._journalled)
        context.table = table  # only now, since an erasure takes a row that is not here to be gone from the journal
        self._journalled = table
        log.info("the entity table lists %d entities", len(table))
        return offsets


async def _await_engines(context: Context, offsets: dict[Partition, int]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(THRESHOLDS_SECONDS):
            while not await engines_have_passed(context.cluster, context.kafka, offsets):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
