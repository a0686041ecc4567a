"""Reads a sample of each source, commits nothing, and shows what Offbeat would make of it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import Console
from rich.table import Table

from offbeat.base.errors import UsageError
from offbeat.base.terminal import printable
from offbeat.cli.inputs import refuse_undated_issues
from offbeat.cli.onboarding.trial import sample_file
from offbeat.intake.entity_table import entity_file
from offbeat.intake.intake import ADVICE, Intake, advice_for
from offbeat.intake.reconcile import Reconciler
from offbeat.intake.review import review
from offbeat.monitoring.rules import unable_to_fire, unread_inputs, with_derived
from offbeat.service.ingest.schemas import open_registry
from offbeat.service.ingest.sources import Sources, mqtt_access
from offbeat.service.storage import open_log
from offbeat.settings import Settings
from offbeat_connectors.decoding import decode
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats.rows import Message, Payload
from offbeat_connectors.log.embedded import FILE_NAME
from offbeat_connectors.mqtt.subscriber import Subscriber
from offbeat_connectors.readings import SET

_value = attrgetter("value")
SAMPLE_RECORDS, MAX_LISTED = 1000, 40
Sample = tuple[str, pl.DataFrame | None]  # its name; decoded rows, with an `example` that says where each is


async def check(settings: Settings, file: Path | None, seconds: float) -> bool:
    """Whether anything was understood."""
    screen, intake, understood = Console(markup=False, highlight=False, emoji=False), Intake(settings), []
    intake.normaliser.check_units()
    table = entity_file(settings)
    if file:
        rows = sample_file(file, settings.dialect()).with_columns(example=pl.format("{} row {}", "file", "row"))
        refuse_undated_issues(rows, settings)
        understood.append(_show(screen, intake, str(file), rows, settings, None))
    elif not (settings.kafka or settings.mqtt or (settings.state_dir / FILE_NAME).exists()):
        raise UsageError("these settings have no live source: add [kafka] or [mqtt], or give a file to check")
    for samples in () if file else (_from_log(settings), _from_mqtt(settings, seconds)):
        async for name, found in samples:
            if found is None:
                screen.print(f"{printable(name)}: nothing to read.")
            else:
                understood.append(_show(screen, intake, name, found, settings, time.time_ns() // 1000))
    read = {name for readings in understood for name in readings.filter(action=SET)["variable"].unique()}
    for name, reason in unable_to_fire(settings, with_derived(settings, read) or None).items():
        screen.print(f"Alert {name} cannot fire on this sample: {printable(reason)}.", soft_wrap=True)
    for doubt in unread_inputs(settings, read) if read else ():
        screen.print(f"Check: {printable(doubt, 1000)}.", soft_wrap=True)
    if table:
        _show_table(screen, table.rows, {name for own in understood for name in own["entity"].unique()})
    return any(map(len, understood))


async def _from_log(settings: Settings) -> AsyncIterator[Sample]:
    if not (settings.kafka or (settings.state_dir / FILE_NAME).exists()):
        return
    sources = Sources(settings)
    async with open_log(settings) as log, open_registry(settings) as registry:
        existing, wanted = await log.topics(), sources.subscription
        for topic in sorted(
            {*sources.topics, *(name for name in existing if not isinstance(wanted, list) and wanted.match(name))}
        ):
            partitions = await log.partitions(topic) if topic in existing else []
            if lost := await log.leaderless(partitions) if partitions else None:
                yield (
                    f'The topic "{topic}", partitions {sorted(part.partition for part in lost)}, which have no leader',
                    None,
                )
                partitions = [partition for partition in partitions if partition not in lost]
            each = SAMPLE_RECORDS // max(len(partitions), 1) + 1
            records = [record for partition in partitions async for record in log.read_all(partition, -each)]
            while registry and (ready := registry.ready(records))[1]:
                if registry.problem:
                    raise UsageError(registry.problem)
                await asyncio.sleep(0.05)
            yield f'The topic "{topic}"', _decoded(list(sources.runs(topic, records)), ready[2] if registry else _value)


async def _from_mqtt(settings: Settings, seconds: float) -> AsyncIterator[Sample]:
    """As a client with no session, so the service's own queue is left alone."""
    sources, messages = Sources(settings), list[Message]()
    if not (settings.mqtt and sources.filters):
        return
    async with Subscriber(mqtt_access(settings.mqtt), filters := [wanted for wanted, _ in sources.filters]) as link:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(messages) < SAMPLE_RECORDS:
                    received = await link.receive(SAMPLE_RECORDS)
                    link.acknowledge(received)
                    messages += [one.message for one in received]
        if link.problem and not messages:
            raise UsageError(link.problem)
    runs = groupby(messages, lambda message: sources.of_mqtt(message.topic))
    yield (
        f"MQTT {', '.join(filters)}, for up to {seconds:g} s",
        _decoded([(own, list(run)) for own, run in runs if own], _value),
    )


def _decoded(runs: Sequence[tuple[Dialect, Sequence[Any]]], unwrap: Callable[[Any], Payload]) -> pl.DataFrame | None:
    """Examples say where a record is and not what it holds, since stations send passwords in theirs."""
    frames = []
    for dialect, records in runs:
        decoded = decode(list(map(unwrap, records)), dialect, records)
        places = [
            f"partition {one.partition} offset {one.offset}" if hasattr(one, "offset") else one.topic for one in records
        ]
        frames.append(decoded.with_columns(example=pl.Series(places, dtype=pl.String).gather(decoded["place"])))
    return pl.concat(frames) if sum(map(len, frames)) else None


def _show_table(screen: Console, table: pl.DataFrame, read: set[str]) -> None:
    columns = ", ".join(table.columns[1:]) or "no other column"
    screen.print(printable(f"The entity table lists {len(table):,} entities, with {columns}.", 2000), soft_wrap=True)
    if unlisted := sorted(read - {*table["entity"], *table.get_column("ahead_from", default=[])}):
        screen.print(printable(f"It lacks {len(unlisted):,} of this sample's, such as {unlisted[0]}.", 1000))


def _show(
    screen: Console, intake: Intake, name: str, rows: pl.DataFrame, settings: Settings, now: int | None
) -> pl.DataFrame:
    """Returns the readings that were understood."""
    reconciler, value = Reconciler(settings.limits.entities, settings.limits.variables), pl.col("value")
    checked = intake.check(rows, now).then(reconciler.reconcile)
    good, others = checked.readings.filter(action=SET), checked.readings.filter(pl.col("action") != SET)
    screen.print(
        f"{printable(name)}: {len(good):,} readings of {good['entity'].n_unique():,} entities understood, "
        f"{len(others):,} retractions and events, {len(checked.rejected):,} rejected, "
        f"{checked.skipped.total():,} left out.",
        soft_wrap=True,
    )
    if len(good):
        newest = good.sort("time").row(-1, named=True)
        screen.print(f"The newest is of {printable(newest['entity'])}, at {newest['time']:%Y-%m-%d %H:%M:%S} UTC.\n")
        table = Table("variable", "kind", "readings", "lowest", "highest", "unit", box=None, pad_edge=False)
        counts = good.group_by("variable").agg(
            pl.len(), low=value.min(), high=value.max(), unit=pl.col("unit").drop_nulls().first()
        )
        for variable, count, low, high, unit in counts.sort("len", "variable", descending=[True, False])[
            :MAX_LISTED
        ].rows():
            own = settings.variables.get(variable)
            cells = (
                variable,
                own.kind if own else "not declared",
                f"{count:,}",
                f"{low:.6g}",
                f"{high:.6g}",
                (own and own.unit) or unit or "",
            )
            table.add_row(*map(printable, cells))
        screen.print(table)
        if len(counts) > MAX_LISTED:
            screen.print(f"and {len(counts) - MAX_LISTED:,} more variables")
    reasons = checked.rejected.group_by("reason").agg(pl.len(), pl.col("example", "variable", "unit").first())
    for first in reasons.sort("len", "reason", descending=True).rows(named=True):
        where = f"The first is at {first['example']}" + (f", for {first['variable']}" if first["variable"] else "")
        advice = printable(advice_for(first), 1000)
        screen.print(
            f"\n{first['len']:,} rejected as {first['reason']}: a record {advice}. {printable(where)}.", soft_wrap=True
        )
    for reason, count in checked.skipped.most_common():
        names = checked.left_out.filter(reason=reason)["variable"].drop_nulls().unique().sort()[:MAX_LISTED]
        which = f" Of {printable(', '.join(names), 2000)}." if len(names) else ""
        screen.print(f"\n{count:,} left out as {reason}: a record {ADVICE[reason]}.{which}", soft_wrap=True)
    for doubt in review(checked.readings, settings):
        screen.print(f"\nCheck: {printable(doubt, 1000)}.", soft_wrap=True)
    screen.print()
    return checked.readings
