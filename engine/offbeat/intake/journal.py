"""The journal's unit: checked readings for one partition, with the wall-clock time at which they arrived."""

import io
import json
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from offbeat.base.arrays import Ints
from offbeat.base.errors import StateError
from offbeat_connectors.readings import NAMESAKE, PROVENANCE, READINGS

FORMAT = 5  # 4 added NOTES, COPY, the entity table, events after CLOSE, and erasures; 5 Acknowledgement, Share
_HEAD = struct.Struct(">4sHq")  # magic, format, arrival
_MAGIC = b"OBJL"
_TABLE_MAGIC = b"OBJT"
_ERASE_MAGIC = b"OBJE"
_ACKNOWLEDGE_MAGIC = b"OBJA"
_SHARE_MAGIC = b"OBJS"
_MAGICS = (_MAGIC, _TABLE_MAGIC, _ERASE_MAGIC, _ACKNOWLEDGE_MAGIC, _SHARE_MAGIC)
_PART = struct.Struct(">II")
# `record` is a row's position in its `source`, such as a Kafka offset. It rises within a source, which lets the
# Engine drop repeats. Rows with a null source are never taken for repeats.
ENTRIES = pl.Schema({**READINGS, "source": pl.String(), "record": pl.Int64()})
NOTES = pl.Schema({"unit": pl.String(), **PROVENANCE})  # a batch has only those of these that some row of it uses
COPY = "copy"  # a column, likewise: true for a reading that another partition owns, and an entity here needs
WINDOW = "window"  # and another: for an ABSORB, what one Engine tells another of a merge
COPY_TO = "copy_to"  # a column of rows on their way to the journal: the one partition that each is a copy for


def partitions_of(entities: Sequence[str], partitions: int) -> Ints:
    """Part of the journal's format: an entity must keep its partition in every release. Namesakes share one."""
    if NAMESAKE in "\n".join(entities):
        entities = [name.partition(NAMESAKE)[0] for name in entities]
    return np.fromiter(map(zlib.crc32, map(str.encode, entities)), np.int64, len(entities)) % partitions


class TablePart(NamedTuple):
    """Rows of the entity table. They replace those whose key leaves `number` when it is divided by `parts`."""

    rows: pl.DataFrame
    number: int
    parts: int


class Acknowledgement(NamedTuple):
    """A person has seen an alert. An Engine that has no open alert with this id ignores it."""

    alert: str  # its id
    by: str
    silence: int | None = None  # microseconds from the batch's arrival, for which only something worse is announced


class Share(NamedTuple):
    """Asks an entity's owner to copy its window to a partition that has begun to need it."""

    entity: str
    partition: int


@dataclass(frozen=True)
class JournalBatch:
    """With no rows, it only tells the Engine that time has passed."""

    arrival: int  # microseconds
    rows: pl.DataFrame  # ENTRIES, and any NOTES
    offset: int | None = None  # position in the journal; None means the next one
    table: TablePart | None = None  # only in a batch with no rows
    erase: Sequence[str] | None = None  # likewise. If it is empty, it asks for a snapshot at once.
    acknowledgement: Acknowledgement | None = None  # likewise
    shares: Sequence[Share] = ()  # likewise

    def encode(self, max_bytes: int) -> list[bytes]:
        """One record, or several if the rows do not fit in one."""
        if self.erase is not None:
            return [_HEAD.pack(_ERASE_MAGIC, FORMAT, self.arrival) + json.dumps(self.erase).encode()]
        if self.acknowledgement:
            return [_HEAD.pack(_ACKNOWLEDGE_MAGIC, FORMAT, self.arrival) + json.dumps(self.acknowledgement).encode()]
        if self.shares:
            return [_HEAD.pack(_SHARE_MAGIC, FORMAT, self.arrival) + json.dumps(self.shares).encode()]
        if self.table:
            return [
                _HEAD.pack(_TABLE_MAGIC, FORMAT, self.arrival) + _PART.pack(*self.table[1:]) + packed(self.table.rows)
            ]
        data = _HEAD.pack(_MAGIC, FORMAT, self.arrival) + packed(self.rows)
        if len(data) <= max_bytes or len(self.rows) == 1:
            return [data]
        half = len(self.rows) // 2
        return [
            part for rows in (self.rows[:half], self.rows[half:]) for part in replace(self, rows=rows).encode(max_bytes)
        ]

    @classmethod
    def decode(cls, data: bytes | None, offset: int) -> Self:
        if not data or len(data) < _HEAD.size or not data.startswith(_MAGICS):
            raise StateError(
                f"journal record {offset} was not written by Offbeat; nothing else may write to that topic"
            )
        magic, version, arrival = _HEAD.unpack_from(data)
        if version > FORMAT:
            raise StateError(f"journal record {offset} has format {version}, newer than this Offbeat; upgrade Offbeat")
        if magic == _ERASE_MAGIC:
            return cls(arrival, ENTRIES.to_frame(), offset, erase=json.loads(data[_HEAD.size :]))
        if magic == _ACKNOWLEDGE_MAGIC:
            acknowledgement = Acknowledgement(*json.loads(data[_HEAD.size :]))
            return cls(arrival, ENTRIES.to_frame(), offset, acknowledgement=acknowledgement)
        if magic == _SHARE_MAGIC:
            shares = [Share(*share) for share in json.loads(data[_HEAD.size :])]
            return cls(arrival, ENTRIES.to_frame(), offset, shares=shares)
        if magic == _TABLE_MAGIC:
            part = TablePart(unpacked(data[_HEAD.size + _PART.size :]), *_PART.unpack_from(data, _HEAD.size))
            return cls(arrival, ENTRIES.to_frame(), offset, part)
        return cls(arrival, unpacked(data[_HEAD.size :]), offset)


def packed(rows: pl.DataFrame) -> bytes:
    return rows.write_ipc_stream(None, compression="lz4").getvalue()


def unpacked(data: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(io.BytesIO(data))
