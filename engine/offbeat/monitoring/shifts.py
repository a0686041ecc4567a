"""Watches one signal for a lasting shift.

River's ADWIN raises the suspicion. By itself it would alarm on any correlated signal, so it is fed block means,
normalised by a slow scale and always finite; and its alarm stands only if the shift is large in practice, and far
beyond how much this signal has been seen to wander.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.base.fairness import QUORUM, pooled_mean
from offbeat_models.runtime.compiled import compiled

BLOCK = 50  # observations
RECENT = 10  # blocks that are compared with the rest
WARM_UP = 30  # blocks before the scale is set
KEPT = 600  # blocks; then the older half goes and the scale is set again
SUSPICION = 2 * RECENT  # blocks for which an alarm can still be confirmed
DEVIATIONS = 5.0
MIN_RATIO = 1.4  # for a positive signal
MIN_SPREADS = 1.0  # for a level, in standard deviations of single readings
CLIP = 6.0  # so that one wild block is not a shift


@dataclass(frozen=True)
class Shift:
    start: int
    before: float
    after: float


@dataclass
class Blocks:
    """A monitor's whole state. ADWIN's is rebuilt from it."""

    means: list[float] = field(default_factory=list)
    squares: list[float] = field(default_factory=list)  # each block's mean square
    times: list[int] = field(default_factory=list)
    scale_from: int = WARM_UP  # how many of the first blocks set the scale
    # The open block: its first time, and each entity's count, sum and squares.
    opened: int = 0
    parts: dict[int, list[float]] = field(default_factory=dict)


class ShiftDetector:
    def __init__(self, blocks: Blocks, *, positive: bool, span: int) -> None:
        """A `positive` signal is judged by ratios. A block covers at least `span` of event time."""
        self.blocks, self._positive, self._span = blocks, positive, span
        self._restart()

    def add(self, time: Ints, entity: Ints, count: Floats, total: Floats, squares: Floats) -> Shift | None:
        """Sums of observations, in order. Stops at a shift."""
        usable, blocks = np.isfinite(total) & np.isfinite(squares) & (count > 0), self.blocks
        keys, number = np.unique(np.append(np.fromiter(blocks.parts, np.int64), entity[usable]), return_inverse=True)
        carried, parts = number[: len(blocks.parts)], np.zeros((3, len(keys)))
        parts[:, carried] = np.reshape(list(blocks.parts.values()), (-1, 3)).T
        rows = time[usable], number[len(carried) :], np.stack([count, total, squares], axis=1)[usable].astype(float)
        firsts, means, present = _cut_blocks(*rows, parts, carried, blocks.opened, self._span)
        blocks.opened, blocks.parts = (
            int(firsts[-1]),
            dict(zip(keys[present].tolist(), parts.T[present].tolist(), strict=True)),
        )
        for first, (mean, square) in zip(firsts.tolist(), means.tolist(), strict=False):
            if shift := self._close(mean, square, first):
                blocks.parts = {}
                return shift
        return None

    def recent(self) -> float | None:
        return float(np.median(self.blocks.means[-RECENT:])) if len(self.blocks.means) >= RECENT else None

    def _close(self, mean: float, square: float, time: int) -> Shift | None:
        blocks = self.blocks
        for column, item in ((blocks.means, mean), (blocks.squares, square), (blocks.times, time)):
            column.append(item)  # type: ignore[arg-type]
        if len(blocks.means) >= KEPT:
            del blocks.means[: KEPT // 2], blocks.squares[: KEPT // 2], blocks.times[: KEPT // 2]
            blocks.scale_from = len(blocks.means) - SUSPICION
        if len(blocks.means) in (blocks.scale_from, blocks.scale_from + SUSPICION):
            self._restart()
        elif len(blocks.means) > blocks.scale_from:
            self._feed(mean)
        return self._confirm() if self._suspicion > 0 else None

    def _restart(self) -> None:
        means, count, self._suspicion = np.array(self.blocks.means), self.blocks.scale_from, 0
        if len(means) >= count:
            from river.drift import ADWIN  # takes a second, which a start or a short backtest should not wait for

            self._detector = ADWIN(clock=1)
            self._cushion = 0.05 * means[:count].mean() + 1e-300  # keeps the logarithm of a zero block in reach
            steady = self._steadied(means[:count])
            self._centre, self._scale = np.median(steady), steady.std() + 1e-3 * self._least_shift(count) + 1e-300
            for mean in self.blocks.means:
                self._feed(mean)

    def _steadied(self, means: Floats | float) -> Any:
        return np.log(means + self._cushion) if self._positive else means

    def _least_shift(self, count: int) -> float:
        if self._positive:
            return float(np.log(MIN_RATIO))
        mean, square = np.mean(self.blocks.means[:count]), np.mean(self.blocks.squares[:count])
        return float(MIN_SPREADS * np.sqrt(max(square - mean**2, 1e-12 * square)))

    def _feed(self, mean: float) -> None:
        offset, bound = self._steadied(mean) - self._centre, CLIP * self._scale
        self._detector.update(float(min(max(offset, -bound), bound) / self._scale))
        self._suspicion = SUSPICION if self._detector.drift_detected else self._suspicion - 1

    def _confirm(self) -> Shift | None:
        means = np.array(self.blocks.means)
        steady, count = self._steadied(means), max(len(means) - RECENT - SUSPICION, WARM_UP)
        if len(means) < count + RECENT:
            return None
        before = steady[:count] - steady[:count].mean()
        # Correlated blocks are fewer than they look, and understate how far the signal can wander.
        correlation = np.clip(before[1:] @ before[:-1] / (before @ before + 1e-300), 0, 0.999)
        independent = count * (1 - correlation) / (1 + correlation)
        wander = max(np.convolve(before, np.ones(RECENT) / RECENT, "valid").std(), before.std() / np.sqrt(RECENT))
        needed = max(DEVIATIONS * wander * (1 + 20 / independent), self._least_shift(count))
        offsets = steady - steady[:count].mean()
        shift = np.median(offsets[-RECENT:])
        # Nearly every recent block must have moved, so that the shift's whole size is known when it is reported.
        moved = offsets * np.sign(shift) > abs(shift) / 2
        if abs(shift) <= needed or moved[-RECENT:].mean() < 0.9:
            return None
        onset = count + int(np.argmax(np.cumsum(np.where(moved[count:], 1, -1)[::-1])[::-1]))
        return Shift(self.blocks.times[onset], float(means[:count].mean()), float(np.median(means[-RECENT:])))


@compiled
def _cut_blocks(
    time: Ints, entity: Ints, sums: Floats, parts: Floats, carried: Ints, opened: int, span: int
) -> tuple[Ints, Floats, Ints]:
    """Adds rows to the open block's `parts` (3, entities), which are those of the `carried` entities so far.

    Gives every block's first time, each closed one's mean and mean square, and the open one's entities.
    """
    firsts, means = np.full(len(time) + 1, opened), np.empty((len(time), 2))
    present, size, closed, held = np.empty(parts.shape[1], np.int64), 0, 0, parts[0].sum()
    for own in carried:
        present[size], size = own, size + 1
    for i in range(len(time)):
        own = entity[i]
        # A block waits for enough entities to outvote one, unless the same ones are coming round again.
        if held >= BLOCK and abs(time[i] - firsts[closed]) >= span and (size > QUORUM or parts[0, own] > 0):
            counts = parts[0][present[:size]]
            for k in range(2):
                means[closed, k] = pooled_mean(counts, parts[k + 1][present[:size]])
            for done in present[:size]:
                parts[0, done] = parts[1, done] = parts[2, done] = 0
            size, closed, held = 0, closed + 1, 0.0
        if not size:
            firsts[closed] = time[i]
        if not parts[0, own]:
            present[size], size = own, size + 1
        for k in range(3):
            parts[k, own] += sums[i, k]
        held += sums[i, 0]
    return firsts[: closed + 1], means[:closed], present[:size]
