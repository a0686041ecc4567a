"""Places data for the template to draw: across in percent and up in pixels, so text keeps its size at any width."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from offbeat.backtest.wording import when
from offbeat.base.arrays import Floats
from offbeat.base.durations import DAY, HOUR

VALUE_STEPS = 4  # at most, from the bottom of a plot to its top


@dataclass(frozen=True)
class Plot:
    height: int
    knots: Floats  # times, which are spaced evenly however far apart they are
    low: float
    high: float

    @classmethod
    def around(cls, height: int, knots: ArrayLike, values: ArrayLike) -> Self:
        low, high = float(np.min(np.asarray(values))), float(np.max(np.asarray(values)))
        margin = 0.06 * (high - low) or max(abs(low) / 10, 0.5)
        return cls(height, np.asarray(knots, float), low - margin, high + margin)

    def x(self, time: ArrayLike) -> Floats:
        return _place(time, self.knots, np.linspace(0, 100, len(self.knots)))

    def y(self, value: ArrayLike) -> Floats:
        return _place(value, np.array([self.low, self.high]), np.array([self.height, 0]))

    def points(self, times: ArrayLike, values: ArrayLike) -> str:
        return " ".join(f"{x},{y}" for x, y in zip(self.x(times), self.y(values), strict=True))

    def value_ticks(self) -> list[tuple[float, str]]:
        """Round values on the vertical axis, with their labels."""
        least = (self.high - self.low) / VALUE_STEPS
        power = 10.0 ** math.floor(math.log10(least))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= least)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(multiple * step, f"{multiple * step:.5g}") for multiple in multiples]

    def time_ticks(self) -> list[tuple[int, str]]:
        """Percent across, and the time there."""
        span, even = self.knots[-1] - self.knots[0], np.linspace(0, 100, len(self.knots))
        form = "%Y-%m-%d" if span > 6 * DAY else "%d %b %H:%M" if span > HOUR else "%H:%M:%S"
        return [(across, when(int(np.interp(across, even, self.knots)), form)) for across in (0, 50, 100)]


def _place(data: ArrayLike, known: Floats, places: Floats) -> Floats:
    placed: Floats = np.round(np.interp(np.asarray(data, float), known, places), 2)
    return placed
