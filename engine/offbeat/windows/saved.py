"""One entity's window, apart from any store: kept in case its close is undone, or on its way to another entity."""

from collections.abc import Collection, Iterator
from typing import Self

import msgspec
import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Records
from offbeat.windows.grid import CELL
from offbeat.windows.memory_rows import FORMAT_4_MEMORY, MEMORY, upgraded_memory
from offbeat.windows.variables import Variables, renumbered

CLOCK_FIELDS = ("clock", "arrived", "arrived_before", "support", "gap", "lull", "doubted")  # of ENTITY
_LAYOUTS = {"memory": MEMORY, "inputs": CELL, "cells": CELL}  # in the order in which they must be written back
PIECE_BYTES = 2**18


class SavedWindow(msgspec.Struct, frozen=True):
    """Its arrays number variables by their place in `variables`."""

    clocks: dict[str, int]  # CLOCK_FIELDS
    variables: list[str] = []
    memory: bytes = msgspec.field(default=b"", name="history")
    inputs: bytes = b""  # the Deriver's cells
    cells: bytes = b""
    format_4_memory: bytes = msgspec.field(default=b"", name="memory")  # becomes `memory` as it is opened

    def __post_init__(self) -> None:
        if self.format_4_memory:
            rows = upgraded_memory(np.frombuffer(self.format_4_memory, FORMAT_4_MEMORY))
            msgspec.structs.force_setattr(self, "memory", rows.tobytes())
            msgspec.structs.force_setattr(self, "format_4_memory", b"")

    @classmethod
    def of(cls, clocks: dict[str, int], names: list[str], arrays: dict[str, Records]) -> Self:
        used = np.unique(np.concatenate([rows["variable"] for rows in arrays.values()]))
        for rows in arrays.values():
            rows["variable"] = np.searchsorted(used, rows["variable"])
        return cls(clocks, [names[number] for number in used], **{key: rows.tobytes() for key, rows in arrays.items()})

    def arrays(self, variables: Variables) -> dict[str, Records]:
        numbers = variables.admit(pl.Series(self.variables, dtype=pl.String))
        return {key: renumbered(np.frombuffer(getattr(self, key), kind), numbers) for key, kind in _LAYOUTS.items()}

    def without(self, time: int, variables: Collection[str]) -> Self:
        inputs, cells = (np.frombuffer(data, CELL) for data in (self.inputs, self.cells))
        kept = np.array([name not in variables for name in self.variables], bool)
        inputs, cells = (own[(own["time"] != time) | kept[own["variable"]]] for own in (inputs, cells))
        newest_went = time == self.clocks["clock"] and cells.nbytes < len(self.cells)
        clocks = self.clocks | {"clock": int(cells["time"].max(initial=NEVER))} if newest_went else self.clocks
        return msgspec.structs.replace(self, clocks=clocks, inputs=inputs.tobytes(), cells=cells.tobytes())

    def pieces(self) -> Iterator["SavedWindow"]:
        """Each small enough for a journal record. Taken on in order, they do what the whole would."""
        if len(self.memory) + len(self.inputs) + len(self.cells) + sum(map(len, self.variables)) <= PIECE_BYTES:
            yield self
            return
        for key, kind in _LAYOUTS.items():
            rows = np.frombuffer(getattr(self, key), kind)
            for first in range(0, len(rows), count := PIECE_BYTES // MEMORY.itemsize):
                yield self.of(self.clocks, self.variables, {key: rows[first : first + count].copy()})
