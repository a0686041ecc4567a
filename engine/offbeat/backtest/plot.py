"""Places data on an SVG canvas. The template draws it."""

from dataclasses import dataclass
from datetime import UTC
from typing import Self

import numpy as np
from matplotlib.dates import AutoDateLocator
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from offbeat.base.arrays import Floats
from offbeat.base.durations import DAY, SECOND, to_datetime

LEFT, RIGHT, TOP, BOTTOM = 52, 14, 14, 24  # margins


@dataclass(frozen=True)
class Plot:
    """Time across, a value up."""

    width: int
    height: int
    start: float
    end: float
    low: float
    high: float

    @classmethod
    def around(cls, width: int, height: int, times: ArrayLike, values: ArrayLike) -> Self:
        start, end, low, high = (float(end(np.asarray(data))) for data in (times, values) for end in (np.min, np.max))
        margin = 0.06 * (high - low) or max(abs(low) / 10, 0.5)
        return cls(width, height, start, max(end, start + 1), low - margin, high + margin)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Left, right, top and bottom of the data's area."""
        return LEFT, self.width - RIGHT, TOP, self.height - BOTTOM

    def x(self, time: ArrayLike) -> Floats:
        return _place(time, (self.start, self.end), self.box[:2])

    def y(self, value: ArrayLike) -> Floats:
        return _place(value, (self.low, self.high), self.box[:1:-1])

    def points(self, times: ArrayLike, values: ArrayLike) -> str:
        return " ".join(f"{x},{y}" for x, y in zip(self.x(times), self.y(values), strict=True))

    def value_ticks(self) -> list[tuple[float, str]]:
        ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        return [(value, f"{value + 0.0:.6g}") for value in ticks[(self.low <= ticks) & (ticks <= self.high)].tolist()]

    def time_ticks(self) -> list[tuple[int, str]]:
        locator = AutoDateLocator(UTC, minticks=2, maxticks=max(self.width // 95, 5))
        days = locator.tick_values(
            to_datetime(int(self.start)), to_datetime(int(max(self.end, self.start + 10 * SECOND)))
        )
        form = (
            "%Y-%m-%d" if (step := np.diff(days).min(initial=1)) >= 1 else "%b %d %H:%M" if step > 0.04 else "%H:%M:%S"
        )
        ticks = (round(day * DAY / SECOND) * SECOND for day in days)
        return [(time, to_datetime(time).strftime(form)) for time in ticks if self.start <= time <= self.end]


def _place(data: ArrayLike, limits: tuple[float, float], pixels: tuple[int, ...]) -> Floats:
    placed: Floats = np.round(np.interp(np.asarray(data, float), limits, pixels), 1)
    return placed
