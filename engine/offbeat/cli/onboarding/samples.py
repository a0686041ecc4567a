"""The start of a file as plain columns, before anything is known of what they mean."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.files.opening import RECORDS, explained, files_in, kind_of
from offbeat_connectors.files.reading import holds_records, read_records
from offbeat_connectors.files.sheets import REASON, read_sheets
from offbeat_connectors.formats.changes import plain_payload
from offbeat_connectors.formats.documents import items, leaves, load
from offbeat_connectors.formats.rows import Unreadable

SAMPLE_RECORDS = 5000
Columns = dict[str, pl.Series]
_HEADINGS = ("time", "timestamp", "datetime", "date")
_SENML = {"bn", "bt", "bu", "bv", "bs", "bver", "n", "u", "v", "vs", "vb", "vd", "s", "t", "ut"}


@dataclass
class Sample:
    file: Path
    keys: dict[str, Any] = field(default_factory=dict)  # of [input], as far as the file's form settles them
    columns: Columns = field(default_factory=dict)  # none, for a format that fixes what its fields mean
    own: set[str] = field(default_factory=set)  # those of the columns that are an item's, and not its parent's
    arrays: list[str] = field(default_factory=list)  # paths of arrays of numbers, which have no names
    sheets: int = 1
    dismissed: tuple[str, ...] = ()  # columns that the user has said to ignore


def take_sample(path: Path, given: Dialect) -> Sample:
    file = files_in(path)[0]
    if implied := RECORDS.get(kind_of(file)) or (given.format != "json" and given.format):
        return Sample(file, {"format": implied})
    with explained(file, given):
        if holds_records(file, given):
            return _of_documents(file, list(islice(_documents(file, given), SAMPLE_RECORDS)), given)
        sheets = read_sheets(file, given, (*_HEADINGS, *(given.time or ())))
        if (sheet := next(sheets, None)) is None:
            return Sample(file)
        sound = sheet.cells.filter(pl.col(REASON).is_null())
        cells = zip(map(str.strip, sheet.names), sound if len(sound) else sheet.cells, strict=False)
        columns = {name: own for name, own in cells if name and folded(name) != folded(given.known_at)}
        titles = {sheet.title, *(other.title for other in (sheets if sheet.title else ()))}
        return Sample(file, {}, columns, set(columns), sheets=len(titles))


def _documents(file: Path, given: Dialect) -> Iterator[dict[str, Any]]:
    for _, record in islice(read_records(file, given), SAMPLE_RECORDS):
        with suppress(Unreadable):
            yield from (plain_payload(one) for one in load(record or b" ") if leaves(one))


def _of_documents(file: Path, documents: list[dict[str, Any]], given: Dialect) -> Sample:
    labels = {label for one in documents for label in one}
    if "resourceType" in labels or (labels & {"n", "bn"} and labels <= _SENML):
        return Sample(file, {"format": "fhir" if "resourceType" in labels else "senml"})
    batches, arrays = Counter[str](), dict[str, None]()
    for name, member in (pair for one in documents for pair in leaves(one).items() if type(pair[1]) is list):
        if all(type(item) is dict for item in member):
            batches[name] += len(member)
        elif any(type(item) in (int, float, list) for item in member):
            arrays[name] = None
    parallel = Counter(name.rpartition(".")[0] for name in arrays if "." in name)
    # A list that mostly has one item, beside other numbers, is likelier a note on the message than its readings.
    records = given.records or max(batches, key=batches.__getitem__, default=None) or next(iter(parallel), None)
    if records and not given.records and "metadata" in records.lower():
        records = max(
            (name for name in batches if "metadata" not in name.lower()), key=batches.__getitem__, default=None
        )
    rows, own = [], set[str]()
    for scopes in islice((scopes for one in documents for scopes in items(one, records)), SAMPLE_RECORDS):
        rows.append({name: value for scope in reversed(scopes) for name, value in leaves(scope).items()})
        own.update(leaves(scopes[0]))
    columns = {
        name: pl.Series([None if row.get(name) is None else str(row[name]) for row in rows], dtype=pl.String)
        for name in dict.fromkeys(name for row in rows for name, value in row.items() if type(value) is not list)
        if name != given.known_at
    }
    unread = [name for name in arrays if not (records and f"{name}.".startswith(f"{records}."))]
    return Sample(file, {"records": records} if records else {}, columns, own, unread)
