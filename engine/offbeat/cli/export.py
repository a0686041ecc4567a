"""`offbeat export`."""

import base64
import json
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from offbeat.base.arrays import FOREVER, NEVER
from offbeat.base.episodes import Episode
from offbeat.base.errors import UsageError
from offbeat.base.terminal import console
from offbeat.cli.inputs import nearest_folder, time_option
from offbeat.forecasting import renditions
from offbeat.service import audit
from offbeat.service.erasures import Erased, entity_named
from offbeat.service.storage import open_used_log
from offbeat.service.topics import insist_on_topics
from offbeat.settings import Settings
from offbeat_connectors.files.exports import FORMS, write_table
from offbeat_connectors.files.spool import Scratch
from offbeat_connectors.files.writing import replacing
from offbeat_connectors.log.interface import Record
from offbeat_connectors.readings import TIME

BLOCK_ROWS = 50_000
_TIMES = ("origin", "issued_at", "last_seen", "time", "start", "end", "crossing_at", "silenced_until", "published_at")
_NUMBERS = (*renditions.ROW_NUMBERS, "probability", "below", "above", "forecast", "worst", "worse_at")
_TYPES: dict[str, Any] = dict.fromkeys(_TIMES, TIME) | dict.fromkeys(_NUMBERS, pl.Float64)
_TYPES |= dict.fromkeys(("offset", "partition", "size", "sequence"), pl.Int64)
_TYPES |= dict.fromkeys(("stale", "update", "historic"), pl.Boolean)
_FACTS = ("reason", "topic", "partition", "offset", "size", "entities")  # a dead letter's headers
Rows = Iterable[dict[str, Any]]


def _forecast_rows(record: Record) -> Rows:
    return renditions.rows(msgspec.json.decode(record.value or b""))


def _alert_rows(record: Record) -> Rows:
    episode = Episode.from_message(record.value)
    return [episode.message() | vars(episode) | {"published_at": 1000 * record.timestamp}] if episode else []


def _dead_letter_rows(record: Record) -> Rows:
    """Bytes that are not UTF-8 are in base64."""
    headers = {name.removeprefix("offbeat."): text.decode(errors="replace") for name, text in record.headers}
    row = {name: int(own) if name in _TYPES else own for name in _FACTS if (own := headers.get(name))}
    try:
        text = {"record": (record.value or b"").decode(), "encoding": "utf-8"}
    except UnicodeDecodeError:
        text = {"record": base64.b64encode(record.value or b"").decode(), "encoding": "base64"}
    return [
        row
        | text
        | {"published_at": 1000 * record.timestamp, "key": record.key and record.key.decode(errors="replace")}
    ]


_TABLES: dict[str, tuple[Callable[[Record], Rows], tuple[str, ...]]] = {
    "forecasts": (_forecast_rows, renditions.ROW_COLUMNS),
    "alerts": (_alert_rows, tuple(dict.fromkeys(("published_at", "id", "state", *Episode.__dataclass_fields__)))),
    "dead-letters": (_dead_letter_rows, ("published_at", *_FACTS, "key", "record", "encoding")),
}


async def export(
    what: str,
    settings: Settings,
    output: Path,
    entity: str | None,
    ends: tuple[str | None, str | None],
    *,
    by_origin: bool,
    fhir: bool,
) -> None:
    kafka, times, form = settings.topics, _times(ends, settings), output.suffix.lower()
    if form not in FORMS:
        raise UsageError(f"the output's name must end in {', '.join(FORMS[:-1])} or {FORMS[-1]}")
    if fhir and (what, form) != ("forecasts", ".jsonl"):
        raise UsageError("--fhir is for forecasts, in a .jsonl file")
    if (what == "features" and any(ends)) or (by_origin and what in ("features", "dead-letters")):
        raise UsageError("features are those of the present, and dead letters have only the time they were published")
    folder, entity = nearest_folder(output.parent), None if entity is None else entity_named(entity)
    async with open_used_log(settings) as cluster:
        await insist_on_topics(cluster, settings)
        with replacing(output) as (draft,), Scratch(folder) as scratch:
            if what == "features":
                from offbeat.service.serving.features import stored_features

                write_table((table := await stored_features(cluster, settings, entity)).lazy(), form, draft)
                count = len(table)
            else:
                topic = {"forecasts": kafka.output, "alerts": kafka.alerts_topic}.get(what, kafka.dead_letter_topic)
                erased, by = await Erased.read(cluster, settings), "origin" if by_origin else "issued_at"
                records = audit.published(cluster, kafka, erased, topic, entity, times, by)  # type: ignore[arg-type]
                if form == ".jsonl" and what != "dead-letters":
                    count = await _write_lines(records, draft, settings if fhir else None)
                else:
                    count = await _tabulate(records, what, scratch)
                    write_table(scratch.scan(_frame([], what)), form, draft)
    console.print(
        f"Wrote {count:,} {'rows of features' if what == 'features' else what.replace('-', ' ')} to {output}."
    )
    if not count and any(ends) and not by_origin and what != "dead-letters":
        console.print("--from and --to are times of publication. For the readings' own times, add --by-origin.")


def _times(ends: tuple[str | None, str | None], settings: Settings) -> range:
    since = NEVER if ends[0] is None else time_option("--from", ends[0], settings)
    until = FOREVER - 1 if ends[1] is None else time_option("--to", ends[1], settings)
    if since > until:
        raise UsageError("--from is after --to")
    return range(since, until + 1)


async def _write_lines(records: AsyncIterator[Record], path: Path, as_fhir: Settings | None) -> int:
    count = 0
    with path.open("wb") as file:
        async for record in records:
            data, count = record.value or b"", count + 1
            file.write(msgspec.json.encode(renditions.fhir_bundles(json.loads(data), as_fhir)[0]) if as_fhir else data)
            file.write(b"\n")
    return count


async def _tabulate(records: AsyncIterator[Record], what: str, scratch: Scratch) -> int:
    count, size, rows = 0, 0, list[dict[str, Any]]()
    async for record in records:
        rows += _TABLES[what][0](record)
        count, size = count + 1, size + len(record.value or b"")
        if len(rows) >= BLOCK_ROWS or size >= 2**26:
            scratch.add(_frame(rows, what))
            rows, size = [], 0
    scratch.add(_frame(rows, what))
    return count


def _frame(rows: list[dict[str, Any]], what: str) -> pl.DataFrame:
    """A forecast's times are text, and the others' are microseconds."""
    columns = []
    for name in _TABLES[what][1]:
        cells, kind = [row.get(name) for row in rows], _TYPES.get(name, pl.String)
        if kind == TIME and what == "forecasts":
            columns.append(pl.Series(name, cells, pl.String).str.to_datetime("%+", time_unit="us", time_zone="UTC"))
        else:
            columns.append(pl.Series(name, cells, pl.Int64 if kind == TIME else kind).cast(kind))
    return pl.DataFrame(columns)
