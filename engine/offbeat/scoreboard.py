"""Adds scores up by variable and horizon."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from offbeat.arrays import Floats
from offbeat.durations import format_duration
from offbeat.scoring import Scores

RECENT = 1000  # scores of one variable and horizon, over which an old score's weight falls by e


@dataclass(frozen=True)
class Tally:
    count: float
    error: float  # sum of absolute errors
    naive_error: float  # the same for persistence
    covered: float
    wet: float  # for an amount: readings above zero
    brier: float  # and the sum of squared errors of the chance of that

    @property
    def mae(self) -> float:
        return self.error / self.count

    @property
    def relative_mae(self) -> float | None:
        """None where persistence made no error, so that the ratio is undefined."""
        return self.error / self.naive_error if self.naive_error > 1e-9 * self.error else None

    @property
    def coverage(self) -> float:
        return self.covered / self.count

    @property
    def brier_skill(self) -> float | None:
        """1 is perfect, and 0 is no better than always giving the share of these readings that were above zero."""
        climatology = self.wet * (1 - self.wet / self.count)
        return 1 - self.brier / climatology if climatology > 1e-6 else None


class Scoreboard:
    def __init__(self, horizons: Sequence[int]) -> None:
        self._labels = [format_duration(horizon) for horizon in horizons]
        self._totals: dict[str, Floats] = {}  # (horizons, 6) in Tally's order
        self._recent: dict[str, Floats] = {}
        self._updated: dict[str, int] = {}

    def add(self, scores: Scores, now: int = 0) -> None:
        width, nothing = len(self._labels), np.zeros(1)
        numbers, place = np.unique(scores.rows["variable"], return_inverse=True)
        key = place * width + scores.rows["horizon"]
        chance = scores.rows["chance"]
        wet = np.isfinite(chance) & (scores.rows["actual"] > 0)
        brier = (np.nan_to_num(chance) - wet) ** 2
        columns = (None, abs(scores.miss("value")), abs(scores.miss("naive")), scores.covered(), wet, brier)
        sums = np.stack([np.bincount(key, column, len(numbers) * width) for column in columns], axis=1)
        for number, added in zip(numbers, sums.reshape(-1, width, len(columns)), strict=True):
            name = scores.variables.names[number]
            self._totals[name] = self._totals.get(name, nothing) + added
            self._recent[name] = self._recent.get(name, nothing) * np.exp(-added[:, :1] / RECENT) + added
            self._updated[name] = now

    def forget_before(self, time: int) -> None:
        for name in [name for name, updated in self._updated.items() if updated < time]:
            del self._totals[name], self._recent[name], self._updated[name]

    def tallies(self, *, recent: bool = False) -> Iterator[tuple[str, str, Tally]]:
        """Variable, horizon and tally, where anything has been scored."""
        for name, sums in sorted((self._recent if recent else self._totals).items()):
            for label, row in zip(self._labels, sums.tolist(), strict=True):
                if row[0]:
                    yield name, label, Tally(*row)

    def overall(self, variable: str) -> Tally | None:
        return Tally(*self._totals[variable].sum(axis=0).tolist()) if variable in self._totals else None

    def relative_mae(self) -> float | None:
        """The geometric mean over variables, each pooled over horizons."""
        ratios = [tally.relative_mae for name in self._totals if (tally := self.overall(name)) and tally.relative_mae]
        return float(np.exp(np.log(np.array(ratios)).mean())) if ratios else None
