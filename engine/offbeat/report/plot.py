"""Places data on an SVG canvas. The template draws it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from offbeat.arrays import Floats
from offbeat.durations import DAY, HOUR, SECOND
from offbeat.episodes import to_datetime

LEFT, RIGHT, TOP, BOTTOM = 52, 14, 14, 24  # margins
_TIME_STEPS = [SECOND * s for s in (1, 10, 60, 300, 900)] + [HOUR * h for h in (1, 3, 6, 12)]
_TIME_STEPS += [DAY * d for d in (1, 2, 7, 14, 30, 61, 183, 365, 3650, 365_000)]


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
        rough = (self.high - self.low) / 5
        step = min(step for step in 10 ** np.floor(np.log10(rough)) * np.array([1, 2, 5, 10]) if step >= rough)
        return [(value, f"{value + 0.0:.6g}") for value in step * np.arange(np.ceil(self.low / step), self.high / step)]

    def time_ticks(self) -> list[tuple[int, str]]:
        step = next(step for step in _TIME_STEPS if (self.end - self.start) / step <= self.width / 95)
        form = "%Y-%m-%d" if step >= DAY else "%b %d %H:%M" if step >= HOUR else "%H:%M:%S"
        ticks = range(-(-int(self.start) // step) * step, int(self.end), step)
        return [(time, to_datetime(time).strftime(form)) for time in ticks]


def _place(data: ArrayLike, limits: tuple[float, float], pixels: tuple[int, ...]) -> Floats:
    placed: Floats = np.round(np.interp(np.asarray(data, float), limits, pixels), 1)
    return placed
