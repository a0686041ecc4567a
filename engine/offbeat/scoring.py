"""Scores forecasts against the readings that follow them, beside persistence.

Origins are sampled by event time: the forecast standing at the end of each stride is the one scored. It is matched
with the reading nearest its target time, within a tolerance, once the entity's clock has left the stride in which
that tolerance ends. The reading is looked up in the window then, so late readings, corrections and retractions
count as they stand. None of this depends on batching or on how often forecasts are published.
"""

from copy import copy
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from offbeat.arrays import NEVER, Flags, Floats, Ints, Records, joined, offsets, owners
from offbeat.clocks import FOREVER
from offbeat.features import Series
from offbeat.forecaster import WORKINGS, Forecaster
from offbeat.settings import ForecastSettings
from offbeat.variables import STATIC, Variables, renumbered
from offbeat_connectors.readings import CLOSE
from offbeat_models.compiled import compiled

# `horizon` is a position in the settings' list, `time` the target time, and `naive` persistence's answer.
_FORECAST = [
    ("time", np.int64),
    ("variable", np.int16),
    ("horizon", np.int16),
    *((name, np.float64) for name in ("value", "lower", "upper", "naive")),
    ("chance", np.float32),
    ("workings", WORKINGS),
]
PENDING = np.dtype(_FORECAST)
SCORED = np.dtype([*_FORECAST, ("actual", np.float64)])
_SCORED_PARTS = np.dtype(
    [("forecast", np.void, PENDING.itemsize), ("actual", np.float64)]
)  # copied without a look inside


def stride(forecast: ForecastSettings) -> int:
    """Strides are epoch-aligned and include their end.

    One is at most half a look-back, so that a matching reading is still in the window when it is looked up.
    """
    return max(min(forecast.longest // 4, forecast.lookback // 2), 1)


def tolerances(forecast: ForecastSettings) -> Ints:
    return np.minimum(forecast.horizons, forecast.lookback) // 4


@dataclass(frozen=True)
class Scores:
    variables: Variables
    rows: Records  # SCORED

    def miss(self, column: str) -> Floats:
        """Actual minus forecast, by the shortest arc for angles."""
        return self.variables.change(self.rows["variable"], self.rows[column], self.rows["actual"])

    def covered(self) -> Flags:
        lower, upper, variable, actual = (self.rows[name] for name in ("lower", "upper", "variable", "actual"))
        slack = 1e-6 * abs(actual)
        actual = np.where(self.variables.turn[variable] > 0, self.variables.confine(variable, actual), actual)
        above, below = actual >= lower - slack, actual <= upper + slack
        inside: Flags = np.where(lower <= upper, above & below, above | below)
        return inside


class Scorer:
    def __init__(self, forecast: ForecastSettings, variables: Variables) -> None:
        self._stride = stride(forecast)
        self._tolerances = tolerances(forecast)
        self._variables = variables
        # PENDING rows by slot. NumPy takes microseconds to join or cut an array of records, and bytes do not.
        self.pending: dict[int, bytes] = {}

    def pauses(self, changes: Records) -> Flags:
        """Which changes must wait until `observe` has been given their entity's window as it stands."""
        crossing = (changes["clock"] - 1) // self._stride > (changes["before"] - 1) // self._stride
        paused: Flags = (changes["before"] != NEVER) & (crossing | (changes["action"] == CLOSE))
        return paused

    def observe(self, changes: Records, series: Series, forecaster: Forecaster) -> tuple[Scores, Ints]:
        """The scores now settled, and the change that settled each.

        `series` are of the windows that stood just before the paused `changes`, in order within each entity.
        """
        slots, closing = changes["slot"].astype(np.int64), changes["action"] == CLOSE
        distinct, first_window, entity = np.unique(slots, return_index=True, return_inverse=True)
        old, counts = self.waiting(distinct)
        new, new_window = self._forecast(series, changes["before"], closing, forecaster)
        forecasts = joined((old, new), PENDING)
        window = np.concatenate([first_window.repeat(counts), new_window])

        tolerance, until = self._tolerances[forecasts["horizon"]], changes["time"].copy()
        target, complete_until = forecasts["time"].copy(), np.where(closing, FOREVER, until)
        settling = _first_complete(window, target + tolerance, complete_until, _next_of_same(slots))
        due, left = np.flatnonzero(settling >= 0), np.flatnonzero(settling < 0)
        owner = entity[window[left]]
        self.keep(
            distinct, forecasts.take(left[np.argsort(owner, kind="stable")]), np.bincount(owner, None, len(distinct))
        )

        settling, target, tolerance = settling[due], target[due], tolerance[due]
        # Readings after a close belong to whoever comes next.
        latest = np.minimum(target + tolerance, until[settling])
        found = series.find(settling, forecasts["variable"][due].astype(np.int64))
        cell = _nearest(series.start, series.time, found, target, target - tolerance, latest)
        matched = np.flatnonzero(cell >= 0)
        scored = np.empty(len(matched), SCORED)
        scored.view(_SCORED_PARTS)["forecast"] = forecasts.view(_SCORED_PARTS["forecast"]).take(due[matched])
        scored["actual"] = series.value[cell[matched]]
        return Scores(copy(self._variables), scored), settling[matched]

    def waiting(self, slots: Ints) -> tuple[Records, Ints]:
        """These slots' PENDING rows in turn, and how many each has."""
        parts = list(map(self.pending.get, slots.tolist(), repeat(b"")))
        sizes = np.fromiter(map(len, parts), np.int64, len(parts))
        return np.frombuffer(b"".join(parts), PENDING), sizes // PENDING.itemsize

    def keep(self, slots: Ints, rows: Records, counts: Ints) -> None:
        """Replaces what `waiting` would give."""
        data, edges = rows.tobytes(), (offsets(counts) * PENDING.itemsize).tolist()
        for slot, begin, end in zip(slots.tolist(), edges, edges[1:], strict=False):
            if begin < end:
                self.pending[slot] = data[begin:end]
            else:
                self.pending.pop(slot, None)

    def renumber(self, numbers: Ints) -> None:
        """Drops the forecasts of variables whose number is -1."""
        slots = np.fromiter(self.pending, np.int64)
        rows, counts = self.waiting(slots)
        kept = owners(counts)[numbers[rows["variable"]] >= 0]
        self.keep(slots, renumbered(rows, numbers), np.bincount(kept, minlength=len(slots)))

    def _forecast(self, series: Series, origins: Ints, closing: Flags, forecaster: Forecaster) -> tuple[Records, Ints]:
        queries = series.at_horizons(origins, forecaster.forecast.horizons)
        answers = forecaster.answer(series, queries)
        wanted = np.flatnonzero(~closing[queries.window] & (self._variables.kind[queries.variable] != STATIC))
        rows, asked = np.empty(len(wanted), PENDING), (queries.time, queries.variable, len(self._tolerances))
        _note(
            rows,
            wanted,
            *asked,
            answers.value,
            answers.lower,
            answers.upper,
            answers.chance,
            answers.workings,
            series.features,
        )
        return rows, queries.window[wanted]


@compiled
def _note(
    rows: Records,
    wanted: Ints,
    time: Ints,
    variable: Ints,
    horizons: int,
    value: Floats,
    lower: Floats,
    upper: Floats,
    chance: Floats,
    workings: Records,
    features: Records,
) -> None:
    for i in range(len(rows)):
        row, q = rows[i], wanted[i]
        row.time, row.variable, row.horizon, row.naive = (
            time[q],
            variable[q],
            q % horizons,
            features[q // horizons].last,
        )
        row.value, row.lower, row.upper, row.chance, row.workings = value[q], lower[q], upper[q], chance[q], workings[q]


def _next_of_same(slots: Ints) -> Ints:
    order = np.argsort(slots, kind="stable")
    following = np.full(len(slots), -1)
    following[order[:-1]] = np.where(np.diff(slots[order]) == 0, order[1:], -1)
    return following


@compiled
def _first_complete(window: Ints, needed: Ints, complete_until: Ints, following: Ints) -> Ints:
    """From each starting window on, the entity's first that has every reading up to `needed`; or -1."""
    found = window.copy()
    for i in range(len(found)):
        while found[i] >= 0 and complete_until[found[i]] <= needed[i]:
            found[i] = following[found[i]]
    return found


@compiled
def _nearest(start: Ints, time: Ints, series: Ints, target: Ints, earliest: Ints, latest: Ints) -> Ints:
    """The cell of each series that is nearest its target, within bounds; or -1. A tie goes to the later cell."""
    found = np.full(len(series), -1)
    for i in range(len(series)):
        if series[i] >= 0:
            begin, after = start[series[i]], start[series[i] + 1]
            while after > begin and time[after - 1] >= min(target[i], latest[i] + 1):
                after -= 1
            for cell in range(max(after - 1, begin), min(after + 1, start[series[i] + 1])):
                closer = found[i] < 0 or abs(time[cell] - target[i]) <= abs(time[found[i]] - target[i])
                if earliest[i] <= time[cell] <= latest[i] and closer:
                    found[i] = cell
    return found
