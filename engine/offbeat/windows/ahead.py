"""Readings known in advance, such as a weather model's forecasts, with each issue that is still needed."""

from collections.abc import Iterable, Mapping

import numpy as np

from offbeat.base.arrays import Flags, Ints, Ragged, Records, joined, offsets
from offbeat.settings import ForecastSettings
from offbeat_models.runtime.compiled import compiled

# A retraction's value is NaN. One that is `live` said nothing of when it was known, so `known` is when it arrived.
AHEAD = np.dtype(
    [("time", np.int64), ("value", np.float64), ("known", np.int64), ("variable", np.int32), ("live", np.bool_)]
)
_NONE = np.empty(0, AHEAD)


def in_order(rows: Records) -> Records:
    """By time, variable and issue. Of those that agree in all three, only the last given stays."""
    rows = rows.take(np.lexsort((rows["known"], rows["variable"], rows["time"])))
    return rows.compress(~np.append(_same_cell(rows) & (np.diff(rows["known"]) == 0), False)[: len(rows)])


def _same_cell(rows: Records) -> Flags:
    same: Flags = (np.diff(rows["time"]) == 0) & (np.diff(rows["variable"]) == 0)
    return same


def as_known(
    issues: Mapping[int, Records],
    keys: Ints,
    sources: Ints,
    origins: Ints,
    closed: Ints,
    forecast: ForecastSettings,
    *,
    live: bool,
) -> Ragged:
    """For each window and time, the newest issue that was known at its origin or, if `live`, has come since.

    An entity's own count from after it was last `closed`. For a variable of which it has none, its source's do.
    """
    distinct, place = np.unique(np.concatenate([keys, sources]), return_inverse=True)
    since, until = origins - forecast.lookback, origins + 2 * forecast.longest + forecast.timescale
    parts = [issues.get(key, _NONE) for key in distinct.tolist()]
    edges, rows = offsets(np.array(list(map(len, parts)), np.int64)), joined(parts, AHEAD)
    start, chosen = _choose(rows, edges, place.reshape(2, -1), since, until, origins, closed, live)
    return Ragged(start, rows.take(chosen))


@compiled
def _choose(
    rows: Records, edges: Ints, whose: Ints, since: Ints, until: Ints, origins: Ints, closed: Ints, live: bool
) -> tuple[Ints, Ints]:
    start, chosen, owned = np.zeros(len(origins) + 1, np.int64), [np.int64(0)][:0], np.full(2**15, -1)
    for w in range(len(origins)):
        for shared in range(2):
            low, high = edges[whose[shared, w]], edges[whose[shared, w] + 1]
            end, first = high, len(chosen)
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if rows[middle].time <= since[w] else (low, middle)
            for i in range(low, end):
                row = rows[i]
                if row.time > until[w]:
                    break
                known = row.known <= origins[w] or (live and row.live)
                if not known or (owned[row.variable] == w if shared else row.known <= closed[w]):
                    continue
                if (
                    len(chosen) > first
                    and rows[chosen[-1]].time == row.time
                    and rows[chosen[-1]].variable == row.variable
                ):
                    chosen.pop()
                if not np.isnan(row.value):
                    chosen.append(np.int64(i))
            for at in range(first, len(chosen)):
                owned[rows[chosen[at]].variable] = w
        start[w + 1] = len(chosen)
    return start, np.array(chosen, np.int64)


class AheadStore:
    """By entity key, apart from the windows: an outside forecast that keeps coming keeps no entity alive."""

    def __init__(self, entities: int, most: int) -> None:
        self._entities, self._most = entities, most
        self.issues: dict[int, Records] = {}  # `in_order`
        self.idle: dict[int, int] = {}  # ticks since each was heard from

    def of(self, key: int) -> Records:
        return self.issues.get(key, _NONE)

    def drop(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.issues.pop(key, None)
            self.idle.pop(key, None)

    def add(self, keys: Ints, rows: Records) -> tuple[Flags, int]:
        """Which found no room for their entity, and how many of the oldest issues' rows made way."""
        refused, thinned, order = np.zeros(len(keys), bool), 0, np.argsort(keys, kind="stable")
        runs = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        for own in sorted(filter(len, runs), key=lambda run: run[0]):
            if (key := int(keys[own[0]])) not in self.issues and len(self.issues) >= self._entities:
                refused[own] = True
                continue
            kept = in_order(joined([self.issues.get(key, _NONE), rows.take(own)], AHEAD))
            if (excess := len(kept) - self._most) > 0:
                kept, thinned = kept.take(np.sort(np.argsort(kept["known"], kind="stable")[excess:])), thinned + excess
            self.issues[key], self.idle[key] = kept, 0
        return refused, thinned

    def age(self, clocks: Mapping[int, int], lookback: int, patience: int) -> None:
        """Drops what no forecast can need. `clocks` has, for each that is in use, the earliest of its users'.

        One that is not in use goes after so many ticks of `patience`.
        """
        for key, rows in list(self.issues.items()):
            self.idle[key] += 1
            if (clock := clocks.get(key)) is not None:
                replaced = np.append(_same_cell(rows) & ((rows["known"] <= clock) | rows["live"])[1:], False)
                self.issues[key] = rows = rows.compress(~replaced & (rows["time"] > clock - lookback))
            if not len(rows) or (clock is None and self.idle[key] > patience):
                del self.issues[key], self.idle[key]

    def renumber(self, numbers: Ints) -> None:
        """`numbers` must keep the variables' order. Those with -1 go."""
        for key, rows in list(self.issues.items()):
            rows["variable"] = numbers[rows["variable"]]
            self.issues[key] = rows.compress(rows["variable"] >= 0)
            if not len(self.issues[key]):
                del self.issues[key], self.idle[key]
