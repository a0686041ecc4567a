"""Learns blend weights, interval calibration and chance calibration, per variable and horizon, from scores.

Everything rests on decayed sums of quantities that do not depend on the calibration in force when a forecast was made.
So feedback may come a horizon late, in batches of any size, without the calibration overshooting.

No sum is in a variable's unit. Losses are shares of the mean, as `standings` bounds them, and the rest are counts.
"""

import zlib
from itertools import product

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records, with_room
from offbeat.forecasting.calibration import CHANCE_EDGES, EXPERTS, Calibration, uncalibrated
from offbeat.learning.influence import RECORD, RECORDS, review
from offbeat.monitoring.scoring import Scores, spacings
from offbeat.settings import ForecastSettings
from offbeat.windows.variables import Variables

# The blends that are tried on every score: all weights in fifths.
BLENDS = np.array([fifths for fifths in product(range(6), repeat=EXPERTS) if sum(fifths) == 5]) / 5
BLEND_MEMORY = 3000  # scores
BLEND_TRUST = 0.25  # one score's worth as evidence: neighbouring forecasts miss together
BLEND_PRIOR = 10.0  # log-odds for the model alone against no model at all
ORIGINS_PER_HORIZON = 4  # closer forecasts say much the same, and share this weight
POOLING = 0.5  # weight of a variable's other horizons

STRETCHES = 2 ** np.arange(-1, 5.01, 1 / 16)  # the factors by which an interval may be stretched
STRETCH_MEMORY = 3000  # scores
STRETCH_PRIOR = 30  # scores' worth of belief that the raw interval is right
# Adaptive conformal inference (Gibbs and Candes, 2021): each score moves the level at which misses are read.
LEVEL_RATE = 0.0004
# An interval is narrowed only if it misses this share less often than it should. A variable that mostly repeats
# over-covers at no cost, and narrowing its interval would only make its real moves miss by more.
TOLERATED_EXCESS = 0.25
FLOORS = np.array([0.5, 0.02])  # least half-width of a baseline's and a model's interval, in mean errors
ERROR_EDGES = 2 ** np.arange(-32, 48, 0.5)  # an error below the first counts as none

SUMS = np.dtype(
    [
        ("count", np.float64),
        ("losses", np.float64, len(BLENDS)),
        ("needed", np.float64, len(STRETCHES) + 1),  # histogram of the stretch that each reading needed
        ("errors", np.float32, len(ERROR_EDGES) + 1),  # histogram of the usual error of each score's entity
        ("surplus", np.float64, 2),  # added to the least and the most coverage wanted
        ("trials", np.float64, len(CHANCE_EDGES) + 1),
        ("wet", np.float64, len(CHANCE_EDGES) + 1),
    ]
)


class Calibrator:
    def __init__(self, forecast: ForecastSettings, variables: Variables, *, blend: bool) -> None:
        self._forecast, self._variables, self._blend = forecast, variables, blend
        self._calibration: Calibration | None = None
        self._wanted = _wanted(forecast.interval)
        self.sums: Records = np.zeros((0, 2, len(forecast.horizons)), SUMS)  # variable, whether modelled, horizon
        self.records: Records = np.zeros(RECORDS, RECORD)
        self._worth = np.minimum(ORIGINS_PER_HORIZON * spacings(forecast) / forecast.horizons, 1)

    def add(self, scores: Scores, weights: Floats | float = 1.0) -> None:
        self._calibration = None
        self.sums = with_room(self.sums, len(self._variables))
        rows, flat = scores.rows, self.sums.reshape(-1)
        blend_inputs, miss, covered = rows["workings"], scores.miss("value"), scores.covered()
        place = np.ravel_multi_index((rows["variable"], blend_inputs["modelled"], rows["horizon"]), self.sums.shape)
        touched, group, sizes = np.unique(place, return_inverse=True, return_counts=True)
        weight = weights * self._worth[rows["horizon"]]
        count = np.bincount(group, weight)

        def histogram(bins: Records, width: int, shares: Records | float = 1.0) -> Floats:
            totals = np.bincount(group * width + bins, weight * shares, len(touched) * width)
            return totals.reshape(-1, width).astype(float)

        def accumulate(column: str, added: Floats, memory: int) -> None:
            flat[column][touched] = (flat[column][touched].T * np.exp(-count / memory)).T + added

        losses = abs(miss[:, None] - blend_inputs["experts"] @ BLENDS.T)
        # With the interval in the measure of a loss, a variable that mostly repeats has one too.
        worst = losses.max(axis=1) + (blend_inputs["below"].astype(float) + blend_inputs["above"]) / 2
        miss_rate = 1 - self._forecast.interval
        whose = rows["entity"], self._kinds(rows)
        trust, usual_error, factor = review(self.records, *whose, abs(miss), worst, ~covered, miss_rate)
        losses *= (weight * factor)[:, None]
        order = np.argsort(group, kind="stable")
        accumulate("losses", np.add.reduceat(losses[order], sizes.cumsum() - sizes), BLEND_MEMORY)
        accumulate("count", count.astype(float), BLEND_MEMORY)
        accumulate("errors", histogram(np.searchsorted(ERROR_EDGES, usual_error), len(ERROR_EDGES) + 1), STRETCH_MEMORY)

        needed, measurable = stretch_needed(miss, blend_inputs["below"], blend_inputs["above"])
        accumulate("needed", histogram(needed, len(STRETCHES) + 1, measurable * trust), STRETCH_MEMORY)
        # A large batch counts for no more than a memory's worth: all of it was forecast under one calibration.
        trusted = np.bincount(group, weight * trust)
        shortfall = self._wanted - (np.bincount(group, weight * trust * covered) / trusted.clip(1e-300))[:, None]
        surplus = flat["surplus"][touched] - np.expm1(-LEVEL_RATE * trusted)[:, None] * shortfall
        flat["surplus"][touched] = surplus.clip(-miss_rate / 4, miss_rate / 2)

        amount = np.isfinite(blend_inputs["chance"])
        bins = np.searchsorted(CHANCE_EDGES, np.nan_to_num(blend_inputs["chance"]))
        accumulate("trials", histogram(bins, len(CHANCE_EDGES) + 1, amount), BLEND_MEMORY)
        accumulate("wet", histogram(bins, len(CHANCE_EDGES) + 1, amount & (rows["actual"] > 0)), BLEND_MEMORY)

    def renumber(self, numbers: Ints) -> None:
        self.sums, self._calibration = with_room(self.sums, len(numbers))[np.flatnonzero(numbers >= 0)], None

    def calibration(self) -> Calibration:
        self._calibration = self._calibration or self._solve()
        return self._calibration

    def _kinds(self, rows: Records) -> Ints:
        """A number for each score's variable and horizon. Variables go by name, since their numbers can change."""
        numbers, place = np.unique(rows["variable"], return_inverse=True)
        names = np.array([zlib.crc32(self._variables.names[number].encode()) for number in numbers.tolist()])
        kinds: Ints = names[place] * 101 + rows["horizon"]
        return kinds

    def _solve(self) -> Calibration:
        sums = self.sums[: len(self._variables)]
        table, losses = uncalibrated(sums.shape), sums["losses"]
        error = losses.min(axis=-1) / sums["count"].clip(1)

        # The posterior mean over blends, taking errors as Laplace-distributed.
        regret = (losses - losses.min(axis=-1, keepdims=True)) / np.maximum(error, 1e-9 * losses.max(-1) + 1e-300)[
            ..., None
        ]
        regret = (1 - POOLING) * regret + POOLING * regret.sum(axis=2, keepdims=True)
        prior = np.array([0.25, 1])[:, None, None] * BLEND_PRIOR * (1 - BLENDS[:, 0])
        exponent = BLEND_TRUST * regret + prior
        belief = np.exp(exponent.min(axis=-1, keepdims=True) - exponent)
        scored = (sums["count"].sum(axis=2) > 0) & self._blend
        table["weights"][scored] = (belief @ BLENDS / belief.sum(axis=-1, keepdims=True))[scored]

        table["stretch"] = stretch_for(sums["needed"], self._forecast.interval, sums["surplus"])
        table["floor"] = FLOORS[:, None] * _median_error(sums["errors"])
        table["floor"][self._variables.is_amount(np.arange(len(table)))] = 0  # a dry spell's interval has no width
        table["trials"], table["wet"] = sums["trials"], sums["wet"]
        return Calibration(self._variables.names[: len(table)], self._forecast.horizons, table)


def _wanted(level: float) -> Floats:
    """The least and the most coverage."""
    return np.array([level, level + TOLERATED_EXCESS * (1 - level)])


def stretch_needed(miss: Floats, below: Floats, above: Floats) -> tuple[Ints, Flags]:
    """Each one's place among STRETCHES, and whether it counts: no stretch could mend an interval with no width."""
    half_width = np.where(miss < 0, below, above).astype(float)
    needed = np.searchsorted(STRETCHES, abs(miss) / np.where(half_width > 0, half_width, 1))
    return needed, (half_width > 0) | (miss == 0)


def stretch_for(needed: Floats, level: float, surplus: Floats | float = 0.0) -> Floats:
    """From histograms of the stretch that readings needed."""
    # A raw interval that is right has this share of readings within each stretch of it.
    believed = 1 - (1 - level) ** np.append(STRETCHES, np.inf)
    within = needed.cumsum(axis=-1) + STRETCH_PRIOR * believed
    enough = within[..., None, :] >= ((_wanted(level) + surplus - 1e-9) * within[..., -1:])[..., None]
    least, most = np.moveaxis(STRETCHES[enough.argmax(axis=-1).clip(max=len(STRETCHES) - 1)], -1, 0)
    stretch: Floats = np.maximum(least, np.minimum(most, 1))
    return stretch


def _median_error(histograms: Floats) -> Floats:
    within = histograms.cumsum(axis=-1)
    place = (within >= within[..., -1:] / 2).argmax(axis=-1)[..., None]
    beyond = np.take_along_axis(within, place, -1) - within[..., -1:] / 2
    share = beyond / np.take_along_axis(histograms, place, -1).clip(1e-30)
    median: Floats = np.where(place > 0, ERROR_EDGES[0] * 2 ** ((place - share) / 2), 0)[..., 0]
    return median
