"""Readings that may not fit in memory, kept in a scratch folder."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from offbeat_connectors.readings import READINGS, ConnectorError
from offbeat_connectors.times import EARLIEST, LATEST

BLOCK_ROWS = 2_000_000
_MARK_EVERY = 1000


class Spool:
    """Each part is sorted by time, so that a range of times is a few row groups of each."""

    def __init__(self, folder: Path, frames: Iterable[pl.DataFrame]) -> None:
        self._parts: list[Path] = []
        self._count, marks = 0, [np.empty(0, np.int64)]
        for frame in filter(len, frames):
            part = frame.with_columns(arrived=pl.int_range(pl.len()) + self._count).sort("time", maintain_order=True)
            self._parts.append(folder / f"readings-{len(self._parts)}.parquet")
            try:
                part.write_parquet(self._parts[-1], compression="lz4", row_group_size=20_000)
            except (OSError, pl.exceptions.PolarsError):
                raise ConnectorError(f"cannot write scratch files in {folder}; is the disk full?") from None
            self._count += len(part)
            marks.append(part["time"].to_physical().gather_every(_MARK_EVERY).to_numpy(writable=True))
        self._marks = np.sort(np.concatenate(marks))

    def __len__(self) -> int:
        return self._count

    def scan(self) -> pl.LazyFrame:
        """In no useful order. `arrived` is each row's place among those given."""
        if not self._parts:
            return READINGS.to_frame().lazy().with_columns(arrived=pl.lit(0, pl.Int64))
        return pl.scan_parquet(self._parts, glob=False)

    def in_time_order(self, period: int = 1) -> Iterator[pl.DataFrame]:
        """Blocks of about BLOCK_ROWS. Each ends at a multiple of `period` microseconds, which it includes."""
        every, time = max(BLOCK_ROWS // _MARK_EVERY, 1), pl.col("time")
        ends = np.unique(-(-self._marks[every::every] // period) * period).tolist()
        for edges in pairwise([EARLIEST - 1, *ends, LATEST + period]):
            after, until = (pl.lit(edge).cast(READINGS["time"]) for edge in edges)
            inside = time.is_between(after, until, closed="right")
            if len(block := self.scan().filter(inside).collect().sort("time", "arrived")):
                yield block.drop("arrived")
