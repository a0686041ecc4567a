"""Adds scores up by variable and horizon."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints
from offbeat.base.durations import format_duration
from offbeat.monitoring.scoring import Scores

RECENT = 1000  # scores of one variable and horizon, over which an old score's weight falls by e
# A variable is in the headline if it has this many scores, or this share of those of the best scored.
AMPLE_SCORES, AMPLE_SHARE = 500, 0.25
UNUSUAL = 0.02  # of a variable's last values, at each end
SAMPLE, SAMPLE_MEMORY, LEAST_SAMPLE = 4000, 200_000, 200  # last values: kept, that those stand for, and needed


def error_ratio(error: float, naive_error: float) -> float | None:
    """Returns None where persistence made no error, so that the ratio is undefined."""
    return error / naive_error if naive_error > 1e-9 * error else None


@dataclass(frozen=True)
class Tally:
    count: float
    error: float  # sum of absolute errors
    naive_error: float  # the same for persistence, or for an amount, for always saying none
    covered: float
    wet: float  # for an amount: readings above zero
    brier: float  # and the sum of squared errors of the chance of that

    @property
    def mae(self) -> float:
        return self.error / self.count

    @property
    def relative_mae(self) -> float | None:
        return error_ratio(self.error, self.naive_error)

    @property
    def coverage(self) -> float:
        return self.covered / self.count

    @property
    def brier_skill(self) -> float | None:
        """1 is perfect, and 0 is no better than always giving the share of these readings that were above zero."""
        climatology = self.wet * (1 - self.wet / self.count)
        return 1 - self.brier / climatology if climatology > 1e-6 else None


def headline(tallies: Mapping[str, Tally], amounts: Collection[str]) -> dict[str, Tally]:
    """The variables that an overall figure rests on. Thin ones are mostly noise, and amounts have another yardstick."""
    levels = {name: tally for name, tally in tallies.items() if name not in amounts} or tallies
    least = min(AMPLE_SCORES, AMPLE_SHARE * max((tally.count for tally in levels.values()), default=0))
    return {name: tally for name, tally in levels.items() if tally.count >= least}


def relative_mae(tallies: Mapping[str, Tally]) -> float | None:
    """The geometric mean over variables."""
    ratios = [tally.relative_mae for tally in tallies.values() if tally.relative_mae]
    return float(np.exp(np.log(ratios).mean())) if ratios else None


def coverage(tallies: Mapping[str, Tally]) -> float | None:
    """The median over variables."""
    return float(np.median([tally.coverage for tally in tallies.values()])) if tallies else None


class _Usual:
    """The bounds of one variable's usual last values, from an even sample of them."""

    def __init__(self) -> None:
        self._sample, self._rng = np.empty(0), np.random.default_rng(0)
        self._seen = self._unsorted = 0
        self._bounds = -np.inf, np.inf

    def exceeded(self, values: Floats) -> Flags:
        room, self._seen = SAMPLE - len(self._sample), min(self._seen + len(values), SAMPLE_MEMORY)
        if room:
            self._sample = np.append(self._sample, values[:room])
        places = self._rng.integers(self._seen, size=len(values[room:]))
        self._sample[places[places < SAMPLE]] = values[room:][places < SAMPLE]
        self._unsorted += len(values)
        if self._seen >= LEAST_SAMPLE and self._unsorted >= self._seen / 20:
            self._bounds, self._unsorted = np.quantile(self._sample, [UNUSUAL, 1 - UNUSUAL]).tolist(), 0
        return (values < self._bounds[0]) | (values > self._bounds[1])


class Scoreboard:
    """Every tally has a twin, of the origins at which the last value was unusual."""

    def __init__(self, horizons: Sequence[int]) -> None:
        self._labels = [format_duration(horizon) for horizon in horizons]
        self._totals: dict[str, Floats] = {}  # (2, horizons, 6): all and unusual, in Tally's order
        self._recent: dict[str, Floats] = {}
        self._usual: dict[str, _Usual] = {}
        self._updated: dict[str, int] = {}
        self.amounts: set[str] = set()

    def add(self, scores: Scores, now: int = 0) -> None:
        width, nothing = len(self._labels), np.zeros(1)
        numbers, place = np.unique(scores.rows["variable"], return_inverse=True)
        key = (2 * place + self._unusual(scores, numbers, place)) * width + scores.rows["horizon"]
        chance = scores.rows["chance"]
        wet = np.isfinite(chance) & (scores.rows["actual"] > 0)
        brier = (np.nan_to_num(chance) - wet) ** 2
        columns = (None, abs(scores.miss("value")), abs(scores.naive_miss()), scores.covered(), wet, brier)
        sums = np.stack([np.bincount(key, column, len(numbers) * 2 * width) for column in columns], axis=1)
        sums = sums.reshape(-1, 2, width, len(columns))
        sums[:, 0] += sums[:, 1]
        for number, amount, added in zip(numbers, scores.variables.is_amount(numbers), sums, strict=True):
            name = scores.variables.names[number]
            self._totals[name] = self._totals.get(name, nothing) + added
            self._recent[name] = self._recent.get(name, nothing) * np.exp(-added[..., :1] / RECENT) + added
            self._updated[name] = now
            if amount:
                self.amounts.add(name)

    def forget_before(self, time: int) -> None:
        for name in [name for name, updated in self._updated.items() if updated < time]:
            del self._totals[name], self._recent[name], self._usual[name], self._updated[name]

    def tallies(self, *, recent: bool = False, unusual: bool = False) -> Iterator[tuple[str, str, Tally]]:
        """Variable, horizon and tally, where anything has been scored."""
        for name, sums in sorted((self._recent if recent else self._totals).items()):
            for label, row in zip(self._labels, sums[int(unusual)].tolist(), strict=True):
                if row[0]:
                    yield name, label, Tally(*row)

    def overall(self, variable: str, *, unusual: bool = False) -> Tally | None:
        sums = self._totals[variable][int(unusual)].sum(axis=0).tolist() if variable in self._totals else [0]
        return Tally(*sums) if sums[0] else None

    def headline(self, *, unusual: bool = False) -> dict[str, Tally]:
        """Each pooled over horizons."""
        pooled = {name: tally for name in self._totals if (tally := self.overall(name, unusual=unusual))}
        return headline(pooled, self.amounts)

    def relative_mae(self) -> float | None:
        return relative_mae(self.headline())

    def _unusual(self, scores: Scores, numbers: Ints, place: Ints) -> Flags:
        flags, last = np.zeros(len(place), bool), scores.rows["naive"].copy()
        for index, number in enumerate(numbers.tolist()):
            if (name := scores.variables.names[number]) not in self._usual:
                self._usual[name] = _Usual()
            if not scores.variables.turn[number]:
                own = np.flatnonzero(place == index)
                flags[own] = self._usual[name].exceeded(last[own])
        return flags
