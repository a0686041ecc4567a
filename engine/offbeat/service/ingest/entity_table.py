"""Puts the entity table in the journal, at the start and whenever its file changes."""

import asyncio

from offbeat.intake.entity_table import EntityTable
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.ingest.journal_writer import JournalWriter
from offbeat_connectors.files.entity_file import EntityFile

POLL_SECONDS = 1.0


async def announce(context: Context, file: EntityFile, writer: JournalWriter) -> None:
    table = await asyncio.to_thread(EntityTable, file.rows)
    await writer.use_table(table, wall_clock())
    context.table = table  # only now, since an erasure takes a row that is not here to be gone from the journal
    log.info("the entity table lists %d entities", len(context.table))


async def follow(context: Context, file: EntityFile, writer: JournalWriter) -> None:
    while True:
        await asyncio.sleep(POLL_SECONDS)
        if await asyncio.to_thread(file.refresh):
            await announce(context, file, writer)
        context.metrics.table_faulty.set(file.faulty)
