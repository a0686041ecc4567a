"""Scores forecasts against the readings that follow them, beside persistence.

Event time is cut into strides, and one origin of each entity is scored in each: of the forecasts published in it, the
first from a moment that moves from stride to stride, or else the last. Where none was published, as in a backlog, one
is made at the stride's end, if its entity is in the Learner's sample.

It is matched with the reading nearest its target time, within a tolerance, once the
entity's clock has left the stride in which that tolerance ends. The reading is looked up in the window then, so late
readings, corrections and retractions count as they stand.
"""

from copy import copy
from dataclasses import dataclass
from itertools import count, repeat
from math import gcd

import numpy as np

from offbeat.base.arrays import FOREVER, NEVER, Flags, Floats, Ints, Records, joined, offsets, owners
from offbeat.base.durations import HOUR
from offbeat.features.series import Series
from offbeat.forecasting.forecaster import BLEND_INPUTS, Answers, Forecaster
from offbeat.monitoring.matching import match, tolerance_at
from offbeat.settings import ForecastSettings
from offbeat.windows.entities import Entities
from offbeat.windows.grid import Windows
from offbeat.windows.ticks import TICKS_PER_LOOKBACK
from offbeat.windows.variables import STATIC, Variables, renumbered
from offbeat_connectors.readings import CLOSE
from offbeat_models.runtime.compiled import compiled

ORIGINS_PER_HORIZON = 48  # at most, which bounds the forecasts that an entity has waiting
GOLDEN = (5**0.5 - 1) / 2  # its multiples fall evenly over any cycle
# `horizon` is a position in the settings' list, `time` the target time, and `naive` the last value.
_FORECAST = [
    ("time", np.int64),
    ("variable", np.int16),
    ("horizon", np.int16),
    *((name, np.float64) for name in ("value", "lower", "upper", "naive")),
    ("chance", np.float32),
    ("workings", BLEND_INPUTS),  # under the name that stored formats have
]
PENDING = np.dtype(_FORECAST)
SCORED = np.dtype([*_FORECAST, ("actual", np.float64), ("entity", np.int64)])  # with the entity's key
# The same bytes, so that a forecast can be copied without a look inside.
_SCORED_PARTS = np.dtype([("forecast", np.void, PENDING.itemsize), ("rest", np.void, 16)])


def stride(forecast: ForecastSettings) -> int:
    """Strides are epoch-aligned and include their end. A backtest publishes once in each.

    One of over an hour is a number of hours that divides neither a day nor a week, so it comes round to every hour.
    """
    length = max(min(forecast.horizons[0], forecast.lookback // TICKS_PER_LOOKBACK), 1)
    return length if length <= HOUR else HOUR * next(n for n in count(length // HOUR, -1) if gcd(n, 7 * 24) == 1)


def spacings(forecast: ForecastSettings) -> Floats:
    """By horizon: the mean time between the origins that are scored."""
    return np.array([max(horizon / ORIGINS_PER_HORIZON, stride(forecast)) for horizon in forecast.horizons], float)


def tolerances(forecast: ForecastSettings) -> Ints:
    return tolerance_at(np.array(forecast.horizons), forecast.lookback)


@dataclass(frozen=True)
class Scores:
    variables: Variables
    rows: Records  # SCORED

    def miss(self, column: str) -> Floats:
        """Actual minus forecast, by the shortest arc for angles."""
        return self.variables.change(self.rows["variable"], self.rows[column], self.rows["actual"])

    def naive_miss(self) -> Floats:
        """That of the forecast which needs no model: the last value, or for an amount, none."""
        return np.where(self.variables.is_amount(self.rows["variable"]), self.rows["actual"], self.miss("naive"))

    def covered(self) -> Flags:
        lower, upper, variable, actual = (self.rows[name] for name in ("lower", "upper", "variable", "actual"))
        slack = 1e-6 * abs(actual)
        actual = np.where(self.variables.turn[variable] > 0, self.variables.confine(variable, actual), actual)
        above, below = actual >= lower - slack, actual <= upper + slack
        inside: Flags = np.where(lower <= upper, above & below, above | below)
        return inside


class ForecastsBySlot(dict[int, bytes]):
    """PENDING rows by slot. NumPy takes microseconds to join or cut an array of records, and bytes do not."""

    def of(self, slots: Ints) -> tuple[Records, Ints]:
        """These slots' rows in turn, and how many each has."""
        return _rows(list(map(self.get, slots.tolist(), repeat(b""))))

    def keep(self, slots: Ints, rows: Records, counts: Ints) -> None:
        """Replaces what `of` would give."""
        data, edges = rows.tobytes(), (offsets(counts) * PENDING.itemsize).tolist()
        for slot, begin, end in zip(slots.tolist(), edges, edges[1:], strict=False):
            if begin < end:
                self[slot] = data[begin:end]
            else:
                self.pop(slot, None)

    def renumber(self, numbers: Ints) -> None:
        slots = np.fromiter(self, np.int64)
        rows, counts = self.of(slots)
        kept = owners(counts)[numbers[rows["variable"]] >= 0]
        self.keep(slots, renumbered(rows, numbers), np.bincount(kept, minlength=len(slots)))


def _rows(parts: list[bytes]) -> tuple[Records, Ints]:
    sizes = np.fromiter(map(len, parts), np.int64, len(parts))
    return np.frombuffer(b"".join(parts), PENDING), sizes // PENDING.itemsize


class Scorer:
    def __init__(self, forecast: ForecastSettings, entities: Entities, variables: Variables) -> None:
        self._stride, self._lookback = stride(forecast), forecast.lookback
        self._horizons, self._tolerances = np.array(forecast.horizons), tolerances(forecast)
        self._shares = self._stride / spacings(forecast)
        self._entities, self._variables = entities, variables
        self.pending = ForecastsBySlot()  # awaiting their readings
        self.standing = ForecastsBySlot()  # published in the entity's present stride

    def pauses(self, changes: Records) -> Flags:
        """Which changes must wait until `observe` has been given their entity's window as it stands."""
        crossing = (changes["clock"] - 1) // self._stride > (changes["before"] - 1) // self._stride
        closing = (changes["action"] == CLOSE) & (changes["time"] > changes["before"] - self._lookback)
        paused: Flags = (changes["before"] != NEVER) & (crossing | closing)
        return paused

    def note_published(self, slots: Ints, first: int, origins: Ints, series: Series, answers: Answers) -> None:
        """`slots` are those of the windows from `first` on, in a pass that may be shared with other Engines."""
        table, own = self._entities.table, origins[first : first + len(slots)]
        chosen = np.zeros(len(origins), bool)
        chosen[first : first + len(slots)] = replaced = _supplants(table, slots, own, self._stride)
        if replaced.any():
            rows, window = self._pending(series, origins, chosen, answers)
            if series.variables.names != self._variables.names:
                rows["variable"] = self._variables.find(series.variables.names)[rows["variable"]]
            self.standing.keep(slots[replaced], rows, np.bincount(window, minlength=len(chosen))[chosen])

    def withdraw(self, slots: Ints) -> list[bytes]:
        """Takes what stands for these entities, as they leave their stride."""
        self._entities.table["standing"][slots] = NEVER
        return list(map(self.standing.pop, slots.tolist(), repeat(b"")))

    def observe(
        self,
        changes: Records,
        windows: Windows,
        series: Series,
        published: list[bytes],
        sampled: Flags,
        forecaster: Forecaster,
    ) -> tuple[Scores, Ints]:
        """The scores now settled, and the change that settled each.

        `series` are of the `windows` that stood just before the paused `changes`, in order within each entity.
        `published` is what `withdraw` gave for each.
        """
        slots, closing = changes["slot"].astype(np.int64), changes["action"] == CLOSE
        distinct, first_window, entity = np.unique(slots, return_index=True, return_inverse=True)
        (old, counts), (told, told_counts) = self.pending.of(distinct), _rows(published)
        new, new_window = self._forecast(windows, sampled & ~closing & (told_counts == 0), forecaster)
        forecasts = joined((old, told, new), PENDING)
        window = np.concatenate([first_window.repeat(counts), owners(told_counts), new_window])

        tolerance, until = self._tolerances[forecasts["horizon"]], changes["time"].copy()
        target, complete_until = forecasts["time"].copy(), np.where(closing, FOREVER, until)
        settling = _first_complete(window, target + tolerance, complete_until, _next_of_same(slots))
        due, left = np.flatnonzero(settling >= 0), np.flatnonzero(settling < 0)
        owner = entity[window[left]]
        self.pending.keep(
            distinct, forecasts.take(left[np.argsort(owner, kind="stable")]), np.bincount(owner, None, len(distinct))
        )

        settling = settling[due]
        found = series.find(settling, forecasts["variable"][due].astype(np.int64))
        opened = np.full(len(due), NEVER)  # a window holds one stay
        cell = match(series.start, series.time, found, target[due], tolerance[due], opened, until[settling])
        matched = np.flatnonzero(cell >= 0)
        scored = np.empty(len(matched), SCORED)
        scored.view(_SCORED_PARTS)["forecast"] = forecasts.view(_SCORED_PARTS["forecast"]).take(due[matched])
        scored["actual"] = series.value[cell[matched]]
        scored["entity"] = self._entities.table["key"][slots[settling[matched]]]
        return Scores(copy(self._variables), scored), settling[matched]

    def renumber(self, numbers: Ints) -> None:
        """Drops the forecasts of variables whose number is -1."""
        self.pending.renumber(numbers)
        self.standing.renumber(numbers)

    def _forecast(self, windows: Windows, chosen: Flags, forecaster: Forecaster) -> tuple[Records, Ints]:
        if not len(places := np.flatnonzero(chosen)):
            return np.empty(0, PENDING), places
        windows = windows if chosen.all() else windows.take(places)
        series = forecaster.describe(windows, self._variables)
        answers = forecaster.answer(series, series.at_horizons(windows.origin, forecaster.forecast.horizons))
        rows, window = self._pending(series, windows.origin, chosen[places], answers)
        return rows, places[window]

    def _pending(self, series: Series, origins: Ints, chosen: Flags, answers: Answers) -> tuple[Records, Ints]:
        """The rows to score of the `chosen` windows, and each one's window. `answers` are by series, then horizon."""
        wanted = (
            chosen[series.window] & ((series.variables.kind != STATIC) & series.variables.published)[series.variable]
        )
        luck = (origins - 1) // self._stride % 2**32 * GOLDEN % 1
        places = np.flatnonzero(wanted[:, None] & (luck[series.window, None] < self._shares))
        rows, told = np.empty(len(places), PENDING), (answers.value, answers.lower, answers.upper, answers.chance)
        asked = origins[series.window], self._horizons, series.variable
        _note(rows, places, *asked, *told, answers.blend_inputs, series.features)
        return rows, series.window[places // len(self._horizons)]


@compiled
def _supplants(table: Records, slots: Ints, origins: Ints, stride: int) -> Flags:
    """Whether each forecast takes the place of the one that stands, and if so notes that it does."""
    replaced = np.zeros(len(slots), np.bool_)
    for i in range(len(slots)):
        entity, number = table[slots[i]], (origins[i] - 1) // stride
        moment = number * stride + int(stride * ((number + entity.key) % 2**32 * GOLDEN % 1))
        if entity.standing <= moment or entity.standing == origins[i]:
            replaced[i], entity.standing = True, origins[i]
    return replaced


@compiled
def _note(
    rows: Records,
    places: Ints,
    origin: Ints,
    horizons: Ints,
    variable: Ints,
    value: Floats,
    lower: Floats,
    upper: Floats,
    chance: Floats,
    blend_inputs: Records,
    features: Records,
) -> None:
    for i in range(len(rows)):
        row, q = rows[i], places[i]
        s, row.horizon = divmod(q, len(horizons))
        row.time, row.variable, row.naive = origin[s] + horizons[row.horizon], variable[s], features[s].last
        row.value, row.lower, row.upper, row.chance, row.workings = (
            value[q],
            lower[q],
            upper[q],
            chance[q],
            blend_inputs[q],
        )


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
