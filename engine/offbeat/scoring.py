"""Scores forecasts against the readings that follow them, beside persistence.

Origins are sampled by event time: the forecast standing at the end of each stride is the one scored. It is matched
with the reading nearest its target time, within a tolerance, once the entity's clock has left the stride in which
that tolerance ends. The reading is looked up in the window then, so late readings, corrections and retractions
count as they stand. None of this depends on batching or on how often forecasts are published.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np

from offbeat.arrays import NEVER, Flags, Floats, Ints, Records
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
        self.pending: dict[int, Records] = {}  # by slot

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
        new, new_window = self._forecast(series, changes["before"], closing, forecaster)
        distinct, first_window = np.unique(slots, return_index=True)
        old = [self.pending.pop(slot, new[:0]) for slot in distinct.tolist()]
        forecasts = np.concatenate([*old, new], dtype=PENDING)
        window = np.concatenate([first_window.repeat([len(rows) for rows in old]), new_window])

        tolerance = self._tolerances[forecasts["horizon"]]
        complete_until = np.where(closing, FOREVER, changes["time"])
        settling = _first_complete(window, forecasts["time"] + tolerance, complete_until, _next_of_same(slots))
        due = settling >= 0
        self._keep(forecasts[~due], slots[window[~due]])

        forecasts, settling, tolerance = forecasts[due], settling[due], tolerance[due]
        # Readings after a close belong to whoever comes next.
        latest = np.minimum(forecasts["time"] + tolerance, changes["time"][settling])
        found = series.find(settling, forecasts["variable"].astype(np.int64))
        cell = _nearest(
            series.start, series.time, found, forecasts["time"].copy(), forecasts["time"] - tolerance, latest
        )
        scored = np.empty((cell >= 0).sum(), SCORED)
        scored[list(PENDING.names or ())], scored["actual"] = forecasts[cell >= 0], series.value[cell[cell >= 0]]
        return Scores(copy(self._variables), scored), settling[cell >= 0]

    def renumber(self, numbers: Ints) -> None:
        """Drops the forecasts of variables whose number is -1."""
        self.pending = {slot: kept for slot, rows in self.pending.items() if len(kept := renumbered(rows, numbers))}

    def _forecast(self, series: Series, origins: Ints, closing: Flags, forecaster: Forecaster) -> tuple[Records, Ints]:
        queries = series.at_horizons(origins, forecaster.forecast.horizons)
        answers = forecaster.answer(series, queries)
        rows = np.empty(len(queries.time), PENDING)
        rows["time"], rows["variable"] = queries.time, queries.variable
        rows["horizon"] = np.tile(np.arange(len(self._tolerances)), len(series.window))
        rows["value"], rows["lower"], rows["upper"] = answers.value, answers.lower, answers.upper
        rows["naive"] = series.features["last"].repeat(len(self._tolerances))
        rows["chance"], rows["workings"] = answers.chance, answers.workings
        wanted = ~closing[queries.window] & (self._variables.kind[queries.variable] != STATIC)
        return rows[wanted], queries.window[wanted]

    def _keep(self, forecasts: Records, slots: Ints) -> None:
        order = np.argsort(slots, kind="stable")
        distinct, starts = np.unique(slots[order], return_index=True)
        for slot, rows in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
            self.pending[slot] = forecasts.take(rows)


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
