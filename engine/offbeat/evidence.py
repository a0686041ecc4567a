"""What an Engine tells the Learner."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from offbeat.arrays import NEVER, Flags, Ints, Records, owners, ranges
from offbeat.clocks import FOREVER
from offbeat.entities import Entities
from offbeat.features import Series
from offbeat.history import LOGGED
from offbeat.packing import pack
from offbeat.scoring import SCORED, Scores, stride
from offbeat.sensors import SensorChange, Sensors
from offbeat.settings import ForecastSettings
from offbeat.variables import STATIC, Variables, renumbered
from offbeat_connectors.readings import CLOSE, SET

# Past this many entities in one partition, evidence comes from a fixed sample of them, so the Learner keeps up.
SAMPLED_ENTITIES = 512
# One variable's readings in one entity's stride, as sums. For an angle, `sum` and `other` are of cosines and sines.
STRETCH = np.dtype(
    [("time", np.int64), ("variable", np.int16), ("count", np.int32), ("pairs", np.int32), ("repeats", np.int32)]
    + [(name, np.float64) for name in ("sum", "other", "squares", "moves", "gaps", "gap_squares")]
)
_PLAIN = ("journal", "first", "last", "horizons", "origins", "piece", "pieces")
TABLES = {"readings": LOGGED, "scores": SCORED, "stretches": STRETCH}


@dataclass(frozen=True)
class Evidence:
    """From the journal offsets `first` to `last`. Arrays number variables by their place in `variables`."""

    journal: int  # when the journal began. A recreated one reuses offsets.
    first: int
    last: int
    variables: list[str]
    horizons: Sequence[int]
    readings: Records  # LOGGED
    scores: Records  # SCORED
    stretches: Records  # STRETCH
    origins: list[int]  # the entity's key, for each stride that one completed
    sensors: list[SensorChange]
    piece: int = 0
    pieces: int = 1

    def encode(self, partition: int, max_bytes: int) -> list[bytes]:
        """One record, or numbered pieces that each stand alone."""
        records = [self._pack(partition)]
        while max(map(len, records)) > max_bytes:
            count = 2 * len(records)
            records = [self._piece(place, count)._pack(partition) for place in range(count)]
        return records

    @classmethod
    def from_packed(cls, header: dict[str, Any], arrays: Mapping[str, Records]) -> Self:
        fields = {name: header[name] for name in (*_PLAIN, "variables")}
        fields |= {name: arrays[name] for name in TABLES}
        return cls(**fields, sensors=[SensorChange(**change) for change in header["sensors"]])

    def _piece(self, place: int, count: int) -> Self:
        parts = {name: getattr(self, name) for name in (*TABLES, "origins", "sensors")}
        cut = {
            name: part[place * len(part) // count : (place + 1) * len(part) // count] for name, part in parts.items()
        }
        return replace(self, piece=place, pieces=count, **cut)

    def _pack(self, partition: int) -> bytes:
        """Names only the variables that it mentions."""
        arrays = {name: getattr(self, name).copy() for name in TABLES}
        used = np.unique(np.concatenate([array["variable"] for array in arrays.values()]))
        used = used[used < len(self.variables)]
        for array in arrays.values():
            array["variable"] = np.searchsorted(used, array["variable"])
        header = {name: getattr(self, name) for name in _PLAIN}
        header |= {"partition": partition, "variables": [self.variables[number] for number in used]}
        return pack("evidence", header | {"sensors": [asdict(change) for change in self.sensors]}, arrays)


class Witness:
    """Gathers one Engine's evidence."""

    def __init__(self, forecast: ForecastSettings, entities: Entities, variables: Variables) -> None:
        self._forecast, self._entities, self._variables = forecast, entities, variables
        self.sensors = Sensors(entities, variables, stride(forecast))
        self._tables: dict[str, list[Records]] = {name: [] for name in TABLES}
        self._origins: list[int] = []

    def see_changes(self, changes: Records) -> None:
        # Retractions and closes always go: the entity may have been in the sample before.
        changes = changes.compress(self._sampled(changes) | (changes["action"] != SET))
        rows = np.zeros(len(changes), LOGGED)
        rows["entity"] = self._entities.table["key"][changes["slot"]]
        rows["time"] = np.where(changes["time"] == FOREVER, changes["before"], changes["time"])
        for column in ("value", "variable", "action"):
            rows[column] = changes[column]
        self._tables["readings"].append(rows.compress(rows["time"] != NEVER))

    def see_strides(self, changes: Records, series: Series, scores: Scores, settling: Ints) -> None:
        """Takes what `Scorer.observe` was given, and what it gave."""
        sampled, closing, length = self._sampled(changes), changes["action"] == CLOSE, stride(self._forecast)
        self.sensors.inspect(changes["slot"].astype(np.int64), series, closing)
        self._tables["scores"].append(scores.rows.compress(sampled[settling]))
        self._tables["stretches"].append(_stretches(series, (changes["before"] - 1) // length * length + 1, sampled))
        self._origins += self._entities.table["key"][changes["slot"][sampled & ~closing]].tolist()

    def renumber(self, numbers: Ints) -> None:
        self.sensors.renumber(numbers)
        self._tables = {name: [renumbered(rows, numbers) for rows in parts] for name, parts in self._tables.items()}

    def testify(self, journal: int, first: int, last: int) -> Evidence | None:
        """Everything since the last call, if there is anything."""
        tables = {name: np.concatenate([np.empty(0, TABLES[name]), *parts]) for name, parts in self._tables.items()}
        names, horizons = list(self._variables.names), self._forecast.horizons
        evidence = Evidence(
            journal,
            first,
            last,
            names,
            horizons,
            tables["readings"],
            tables["scores"],
            tables["stretches"],
            self._origins,
            self.sensors.changes,
        )
        self._tables, self._origins, self.sensors.changes = {name: [] for name in TABLES}, [], []
        return evidence if evidence.sensors or any(map(len, tables.values())) else None

    def _sampled(self, changes: Records) -> Flags:
        """The sample halves each time the entities double, and a smaller one lies within a larger."""
        bits = (max(len(self._entities) - 1, 0) // SAMPLED_ENTITIES).bit_length()
        sampled: Flags = self._entities.table["key"][changes["slot"]] % (1 << bits) == 0
        return sampled


def _stretches(series: Series, opens: Ints, wanted: Flags) -> Records:
    """Sums over each series' cells from `opens` on, in the `wanted` windows. Both are per window."""
    lengths = np.diff(series.start)
    fresh = series.time >= opens[series.window].repeat(lengths)
    counts = np.bincount(owners(lengths)[fresh], minlength=len(lengths))
    chosen = np.flatnonzero((counts > 0) & wanted[series.window] & (series.variables.kind[series.variable] != STATIC))
    counts, variable = counts[chosen], series.variable[chosen]
    cell, owner = ranges(series.start[chosen + 1] - counts, counts), owners(counts)
    before = np.maximum(cell - 1, series.start[chosen][owner])
    value, turn = series.value[cell], series.variables.turn[variable][owner]
    bearing = 2 * np.pi * value / np.where(turn > 0, turn, np.inf)
    level = np.where(turn > 0, np.cos(bearing), value)
    gap = (series.time[cell] - series.time[before]).astype(float)
    columns = {
        "pairs": before < cell,
        "sum": level,
        "other": np.sin(bearing),
        "squares": np.where(turn > 0, 1, value**2),
        "moves": abs(series.variables.change(variable[owner], series.value[before], value)),
        "repeats": (before < cell) & (series.value[before] == value),
        "gaps": gap,
        "gap_squares": gap**2,
    }
    rows = np.empty(len(chosen), STRETCH)
    rows["time"], rows["variable"], rows["count"] = series.time[series.start[chosen + 1] - 1], variable, counts
    for name, column in columns.items():
        rows[name] = np.bincount(owner, column, len(chosen))
    return rows
