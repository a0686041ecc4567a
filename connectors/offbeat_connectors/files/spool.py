"""Rows that may not fit in memory, kept in scratch files."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, Self

import numpy as np
import polars as pl

from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.readings import READINGS
from offbeat_connectors.times import EARLIEST, LATEST

BLOCK_ROWS = 2_000_000
_MARK_EVERY = 1000


class Scratch:
    """Parts of one table. Their files have no names, so nothing is left of them however this process ends."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._parts = folder, list[IO[bytes]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()

    def add(self, part: pl.DataFrame) -> None:
        try:
            self._parts.append(tempfile.TemporaryFile(dir=self._folder, buffering=0))  # noqa: SIM115
            part.write_parquet(self._parts[-1], compression="lz4", row_group_size=20_000)
        except (OSError, pl.exceptions.PolarsError):
            where = self._folder or tempfile.gettempdir()
            raise ConnectorError(f"cannot write scratch files in {where}; is the disk full?") from None

    def parts(self) -> Iterator[pl.DataFrame]:
        for part in self._parts:
            part.seek(0)
            yield pl.read_parquet(part)

    def scan(self, empty: pl.DataFrame) -> pl.LazyFrame:
        for part in self._parts:
            part.seek(0)
        return pl.scan_parquet(self._parts) if self._parts else empty.lazy()


def gathered(frames: Iterable[pl.DataFrame], size: int) -> Iterator[pl.DataFrame]:
    """In blocks of about `size` rows, so that a great many small frames need few files."""
    waiting, rows = [], 0
    for frame in filter(len, frames):
        waiting.append(frame)
        if (rows := rows + len(frame)) >= size:
            yield pl.concat(waiting)
            waiting, rows = [], 0
    if waiting:
        yield pl.concat(waiting)


def with_arrival(readings: pl.DataFrame) -> pl.DataFrame:
    """When each reading of a file is taken to have come: at its `known_at`, or else at its time."""
    return readings.with_columns(arrival=pl.coalesce(*{"known_at"} & set(readings.columns), "time"))


class Spool(Scratch):
    """Readings. Each part is sorted by `arrival`, so that a range of those is a few row groups of each."""

    def __init__(self, folder: Path | None, frames: Iterable[pl.DataFrame]) -> None:
        super().__init__(folder)
        self._count, marks = 0, [np.empty(0, np.int64)]
        for frame in gathered(frames, BLOCK_ROWS // 2):
            part = with_arrival(frame).with_columns(place=pl.int_range(pl.len()) + self._count)
            part = part.sort("arrival", maintain_order=True)
            self.add(part)
            self._count += len(part)
            marks.append(part["arrival"].to_physical().gather_every(_MARK_EVERY).to_numpy(writable=True))
        self._marks = np.sort(np.concatenate(marks))

    def __len__(self) -> int:
        return self._count

    def readings(self) -> pl.LazyFrame:
        """In no useful order. `place` is each row's among those given."""
        return self.scan(with_arrival(READINGS.to_frame()).with_columns(place=pl.lit(0, pl.Int64)))

    def in_order_of_arrival(self, period: int = 1) -> Iterator[pl.DataFrame]:
        """Blocks of about BLOCK_ROWS. Each ends at a multiple of `period` microseconds, which it includes."""
        every, time = max(BLOCK_ROWS // _MARK_EVERY, 1), pl.col("arrival")
        ends = np.unique(-(-self._marks[every::every] // period) * period).tolist()
        for edges in pairwise([EARLIEST - 1, *ends, LATEST + period]):
            after, until = (pl.lit(edge).cast(READINGS["time"]) for edge in edges)
            inside = time.is_between(after, until, closed="right")
            if len(block := self.readings().filter(inside).collect().sort("arrival", "place")):
                yield block.drop("place")
