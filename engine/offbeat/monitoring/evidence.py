"""What an Engine tells the Learner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from offbeat.base.archive import pack, upgraded
from offbeat.base.arrays import FOREVER, NEVER, Flags, Floats, Ints, Records, joined, key_of
from offbeat.features.series import Series
from offbeat.history import origin_gap
from offbeat.history.log import ARCHIVED, LOGGED
from offbeat.monitoring.bias import BiasWatch
from offbeat.monitoring.scoring import SCORED, Scores, stride
from offbeat.monitoring.sensors import SensorChange, Sensors
from offbeat.settings import Settings
from offbeat.windows.entities import Entities
from offbeat.windows.variables import STATIC, Variables, renumbered
from offbeat_connectors.readings import CLOSE, RETRACT, SET
from offbeat_models.runtime.compiled import compiled

# Past this many entities in one partition, evidence comes from a fixed sample of them, so the Learner keeps up.
SAMPLED_ENTITIES = 512
# One variable's readings in one entity's stride, as sums. For an angle, `sum` and `other` are of cosines and sines.
STRETCH = np.dtype(
    [("time", np.int64), ("entity", np.int64), ("variable", np.int16)]
    + [(name, np.int32) for name in ("count", "pairs", "repeats")]
    + [(name, np.float64) for name in ("sum", "other", "squares", "moves", "gaps", "gap_squares")]
)
_PLAIN = ("journal", "first", "last", "horizons", "origins", "piece", "pieces", "arrival")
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
    origins: list[int]  # the entity's key, for each quarter of a timescale that one completed
    sensors: list[SensorChange]
    piece: int = 0
    pieces: int = 1
    arrival: int = 0  # roughly when its last batch arrived

    def encode(self, partition: int, max_bytes: int) -> list[bytes]:
        """One record, or numbered pieces that each stand alone."""
        records = [self._pack(partition)]
        while max(map(len, records)) > max_bytes:
            count = 2 * len(records)
            records = [self._piece(place, count)._pack(partition) for place in range(count)]
        return records

    @classmethod
    def from_packed(cls, header: dict[str, Any], arrays: Mapping[str, Records]) -> Self:
        """Returns the stored evidence, in today's format."""
        header = {"arrival": 0} | header  # which format 1 lacks
        fields = {name: header[name] for name in (*_PLAIN, "variables")}
        fields |= {name: upgraded(arrays[name], layout) for name, layout in TABLES.items()}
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


class EvidenceCollector:
    """Gathers one Engine's evidence."""

    def __init__(
        self, settings: Settings, entities: Entities, variables: Variables, lots: Callable[[Ints], Ints]
    ) -> None:
        """`lots` gives, from entities' keys, the numbers by which they are sampled."""
        self._lots, self.biases = lots, BiasWatch(settings.forecast, entities, variables)
        self._forecast, self._entities, self._variables = settings.forecast, entities, variables
        self._trains = settings.learning.enabled and settings.learning.fine_tune
        self._stride, self._origin_gap = stride(settings.forecast), origin_gap(settings.forecast)
        self.sensors = Sensors(entities, variables, self._origin_gap)
        self._tables: dict[str, list[Records]] = {name: [] for name in TABLES}
        self._origins: list[int] = []

    def see_changes(self, changes: Records) -> None:
        # Retractions and closes always go: the entity's readings may have gone before.
        changes = changes.compress(
            (self.sampled(self._entities.table["key"][changes["slot"]]) & self._trains) | (changes["action"] != SET)
        )
        rows = np.zeros(len(changes), LOGGED)
        rows["entity"] = self._entities.table["key"][changes["slot"]]
        rows["time"] = np.where(changes["time"] == FOREVER, changes["before"], changes["time"])
        for column in ("value", "variable", "action"):
            rows[column] = changes[column]
        rows["cycle"] = np.where(changes["past"], ARCHIVED, 0)
        self._tables["readings"].append(rows.compress(rows["time"] != NEVER))

    def see_event(self, action: int, slot: int, survivor: str | None) -> None:
        """A REOPEN or a MERGE. The survivor's key goes in `delay`."""
        row = np.zeros(1, LOGGED)
        row["entity"], row["action"], row["delay"] = self._entities.table["key"][slot], action, key_of(survivor or "")
        self._tables["readings"].append(row)

    def see_ahead(self, keys: Ints, issued: Records, arrival: Ints) -> None:
        """`issued` are AHEAD. Each was known no earlier than it came, unless it is from an old file being replayed."""
        rows, waited = np.zeros(len(keys), LOGGED), arrival - issued["known"]
        for column in ("time", "value", "variable"):
            rows[column] = issued[column]
        rows["delay"] = issued["known"] - issued["time"] + np.where(waited < self._forecast.lookback, waited.clip(0), 0)
        rows["entity"], rows["action"] = keys, np.where(np.isnan(issued["value"]), RETRACT, SET)
        self._tables["readings"].append(rows.compress(self.sampled(keys) & self._trains))

    def see_strides(
        self, changes: Records, series: Series, scores: Scores, settling: Ints, now: int, guided: Floats | None
    ) -> None:
        """Takes what `Scorer.observe` was given and gave. `now` is arrival time, and `guided` as in BiasWatch."""
        closing, slots = changes["action"] == CLOSE, changes["slot"].astype(np.int64)
        keys, opens = self._entities.table["key"][slots], (changes["before"] - 1) // self._stride * self._stride
        sampled = self.sampled(keys)
        self.sensors.inspect(slots, series, opens + 1, closing, now)
        if series.outside:
            self.sensors.changes += self.biases.inspect(slots, series, guided)
            self.sensors.changes += self.biases.drop(slots[closing]) if closing.any() else []
        self._tables["scores"].append(scores.rows.compress(sampled[settling]))
        self._tables["stretches"].append(_stretches(series, keys, opens + 1, sampled))
        # A gap in the readings is no time to learn from.
        left = np.minimum(
            (changes["clock"] - 1) // self._stride * self._stride, opens + max(self._stride, self._origin_gap)
        )
        completed = np.where(sampled & ~closing, left // self._origin_gap - opens // self._origin_gap, 0)
        self._origins += keys.repeat(completed).tolist()

    def renumber(self, numbers: Ints) -> None:
        """Gives new numbers to the variables in the evidence that is still to be collected."""
        self._tables = {name: [renumbered(rows, numbers) for rows in parts] for name, parts in self._tables.items()}

    def collect(self, journal: int, first: int, last: int, arrival: int) -> Evidence | None:
        """Everything since the last call, if there is anything."""
        tables = {name: joined(parts, TABLES[name]) for name, parts in self._tables.items()}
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
            arrival=arrival,
        )
        self._tables, self._origins, self.sensors.changes = {name: [] for name in TABLES}, [], []
        return evidence if evidence.sensors or any(map(len, tables.values())) else None

    def sampled(self, keys: Ints) -> Flags:
        """The sample halves each time the entities double, and a smaller one lies within a larger."""
        bits = (max(len(self._entities) - 1, 0) // SAMPLED_ENTITIES).bit_length()
        sampled: Flags = (self._lots(keys) if bits else keys) % (1 << bits) == 0
        return sampled


def _stretches(series: Series, keys: Ints, opens: Ints, wanted: Flags) -> Records:
    """Sums over each series' cells from `opens` on, in the `wanted` windows. All three are per window."""
    variables = series.variables
    chosen = np.flatnonzero(wanted[series.window] & (variables.kind[series.variable] != STATIC))
    rows, variable = np.zeros(len(chosen), STRETCH), series.variable[chosen]
    rows["variable"], rows["entity"] = variable, keys[series.window[chosen]]
    _add_up(
        series.start, series.time, series.value, chosen, opens[series.window[chosen]], variables.turn[variable], rows
    )
    return rows.compress(rows["count"] > 0)


@compiled
def _add_up(start: Ints, time: Ints, value: Floats, chosen: Ints, opens: Ints, turn: Floats, rows: Records) -> None:
    for i in range(len(rows)):
        row, first, cell = rows[i], start[chosen[i]], start[chosen[i] + 1] - 1
        row["time"] = time[cell]
        while cell >= first and time[cell] >= opens[i]:
            before, here = max(cell - 1, first), value[cell]
            gap, move = float(time[cell] - time[before]), here - value[before]
            if turn[i]:
                bearing, move = 2 * np.pi * here / turn[i], (move + turn[i] / 2) % turn[i] - turn[i] / 2
                row["sum"], row["other"] = row["sum"] + np.cos(bearing), row["other"] + np.sin(bearing)
            else:
                row["sum"] += here
            row["squares"] += 1 if turn[i] else here * here
            row["count"], row["pairs"] = row["count"] + 1, row["pairs"] + (before < cell)
            row["repeats"] += before < cell and value[before] == here
            row["moves"], row["gaps"] = row["moves"] + abs(move), row["gaps"] + gap
            row["gap_squares"] += gap * gap
            cell -= 1
