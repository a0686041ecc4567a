"""Tells the rows that a crash had journalled twice, by their position in their source."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Ints
from offbeat.intake.names import distinct
from offbeat.windows.variables import number_names
from offbeat_models.runtime.compiled import compiled


@dataclass
class Repeats:
    next_record: dict[str, int] = field(default_factory=dict)  # by source, in order of first appearance
    idle: dict[str, int] = field(default_factory=dict)  # running time since each was heard from, in microseconds

    def first_sightings(self, sources: pl.Series, records: Ints) -> tuple[Ints, Flags]:
        """Each row's source as a number (-1 for none), and whether its record is past all earlier ones from there."""
        names, place = distinct(sources)
        heard = dict.fromkeys(filter(None, names), 0)
        self.next_record |= {name: 0 for name in heard if name not in self.next_record}
        self.idle |= heard
        numbers = number_names(names, {name: number for number, name in enumerate(self.next_record)})[place]
        expected = np.fromiter(self.next_record.values(), np.int64)
        fresh = _advance(expected, numbers, records)
        self.next_record = dict(zip(self.next_record, expected.tolist(), strict=True))
        return numbers, fresh

    def age(self, passed: int, limit: int) -> Ints | None:
        """Forgets sources that are idle past the limit. If any went, gives each old number's new one, and then -1."""
        self.idle = {name: idle for name in self.next_record if (idle := self.idle.get(name, 0) + passed) <= limit}
        if len(self.idle) == len(self.next_record):
            return None
        numbers = number_names([*self.next_record, ""], {name: number for number, name in enumerate(self.idle)})
        self.next_record = {name: self.next_record[name] for name in self.idle}
        return numbers


@compiled
def _advance(expected: Ints, source: Ints, record: Ints) -> Flags:
    """Moves each source's `expected` record on. Rows with no source or no record are never repeats."""
    fresh = np.ones(len(record), np.bool_)
    for i in range(len(record)):
        if source[i] >= 0 and record[i] >= 0:
            fresh[i] = record[i] >= expected[source[i]]
            expected[source[i]] = max(expected[source[i]], record[i] + 1)
    return fresh
