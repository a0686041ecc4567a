"""Answers queries about windows: a model or the baseline, blended and calibrated. Always finite and in range."""

import copy
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from offbeat.arrays import Flags, Floats, Records
from offbeat.baseline import NORMAL_SCORES, baselines
from offbeat.errors import UsageError
from offbeat.features import Queries, Series, describe
from offbeat.grid import Windows
from offbeat.settings import Settings
from offbeat.trained import TrainedModel
from offbeat.tuning import EXPERTS, Tuning
from offbeat.variables import STATIC, Variables
from offbeat_models import QUANTILES, Worker

BASELINE = "baseline"
MEDIAN = QUANTILES.index(0.5)
RIVAL_REACH = 1.0  # how far a rival may pull, in widths of the model's whole range of quantiles
DEAD_ZONE = 0.04  # in widths of the interval
_LEVELS = np.array(QUANTILES)
# Each quantile's share of the distribution's mean.
_SHARES = np.diff([0, *(_LEVELS[1:] + _LEVELS[:-1]) / 2, 1])

# What went into an answer before tuning, which is what the Learner learns from.
WORKINGS = np.dtype(
    [
        ("experts", np.float32, EXPERTS),  # each one's forecast, less the answer's value
        ("below", np.float32),  # half-widths of the interval, before stretching
        ("above", np.float32),
        ("chance", np.float32),
        ("modelled", np.bool_),
    ]
)


@dataclass(frozen=True)
class Answers:
    """One per query. NaN only where the window has no reading of a variable that the model does not know.

    An angle's interval runs clockwise from `lower` to `upper`, so `lower` is the greater where it crosses north.
    """

    value: Floats
    lower: Floats
    upper: Floats
    mean: Floats  # for amounts; otherwise NaN
    chance: Floats  # of an amount above zero; otherwise NaN
    workings: Records  # WORKINGS


class Forecaster:
    """Never changed once made, so swapping one for another is atomic."""

    def __init__(self, settings: Settings, model: TrainedModel | None = None) -> None:
        if model and (reason := model.misfit(settings)):
            raise UsageError(f"the model does not fit these settings: {reason}. Change that, or train again")
        self.forecast = settings.forecast
        self.model = model
        self.name = model.version if model else BASELINE
        self._tuning = Tuning()
        self._worker = Worker(model.network, settings.model.device) if model else None
        # Interpolating between quantiles on the normal scale makes each end a fixed mix of the grid.
        edge = NormalDist().inv_cdf(0.5 + settings.forecast.interval / 2)
        self._ends = np.array([np.interp([-edge, edge], NORMAL_SCORES, unit) for unit in np.eye(len(QUANTILES))])

    def tuned(self, tuning: Tuning) -> Self:
        tuned = copy.copy(self)
        tuned._tuning = tuning
        return tuned

    def describe(self, windows: Windows, variables: Variables) -> Series:
        return describe(windows, variables, self.forecast, self.model.encoder.fence(variables) if self.model else None)

    def answer(self, series: Series, queries: Queries) -> Answers:
        variables, variable = series.variables, queries.variable
        quantiles, rivals = baselines(series, queries, self.forecast.longest)
        modelled = self._consult_model(series, queries, quantiles)
        held = (variables.kind[variable] == STATIC) & np.isfinite(rivals[:, 0])
        quantiles[held] = rivals[held] = rivals[held, :1]

        amount = variables.is_amount(variable)
        mean, chance = np.full((2, len(variable)), np.nan)
        if amount.any():
            trace = self.model.encoder.traces(variables)[variable[amount]] if self.model else np.zeros(amount.sum())
            chance[amount] = _chance_above(quantiles[amount], trace)
            quantiles[amount] *= quantiles[amount] > trace[:, None]
            mean[amount] = quantiles[amount] @ _SHARES

        lead = queries.time - series.newest[queries.window]
        tuned = self._tuning.adjust(variables, variable, modelled, lead, chance)
        median = quantiles[:, MEDIAN]
        pulls = np.nan_to_num(np.column_stack([median, rivals]) - median[:, None])
        # A rival may be following a bad reading that the model has seen through.
        reach = np.where(modelled, RIVAL_REACH * (quantiles[:, -1] - quantiles[:, 0]), np.inf)[:, None]
        pulls = pulls.clip(-reach, reach)
        shift = (tuned.weights * pulls).sum(axis=1)
        below, above = np.maximum(abs((quantiles - median[:, None]) @ self._ends), tuned.floor[:, None]).T
        # A change that is tiny beside the interval is noise, which a variable that mostly repeats would pay for. It
        # fades out smoothly, since a threshold would turn rounding errors into visible differences.
        change, dead = np.nan_to_num(median + shift - rivals[:, 0]), DEAD_ZONE * (below + above) * modelled
        value = median + shift - change * dead**4 / (change**4 + dead**4 + 1e-300)
        lower, upper = value - tuned.stretch * below, value + tuned.stretch * above

        whole_circle = (variables.turn[variable] > 0) & (upper - lower >= variables.turn[variable])
        value, lower, upper, mean = (variables.confine(variable, column) for column in (value, lower, upper, mean))
        lower[whole_circle] = variables.low[variable[whole_circle]]
        upper[whole_circle] = variables.high[variable[whole_circle]]
        workings = np.empty(len(variable), WORKINGS)
        workings["experts"] = variables.change(variable, value, median)[:, None] + pulls
        workings["below"], workings["above"], workings["chance"], workings["modelled"] = below, above, chance, modelled
        return Answers(value, lower, upper, mean, tuned.chance, workings)

    def _consult_model(self, series: Series, queries: Queries, quantiles: Floats) -> Flags:
        """Overwrites `quantiles` where the model has a finite answer, and says where that is."""
        modelled = np.zeros(len(quantiles), bool)
        if self.model and self._worker:
            encoded = self.model.encoder.encode(series, queries)
            learned = encoded.zero[:, None] + self._worker.run(encoded.batch) * encoded.scale[:, None]
            if learned.shape[1] == 1:  # a point forecast borrows the baseline's spread
                spread = quantiles[encoded.known]
                learned = learned + np.nan_to_num(spread - spread[:, MEDIAN, None])
            modelled[encoded.known] = sound = (abs(learned) < 1e35).all(axis=1)
            quantiles[modelled] = learned[sound]
        return modelled


def _chance_above(quantiles: Floats, threshold: Floats) -> Floats:
    """Read off the quantiles, linearly between the two either side. Beyond the grid, half of the tail."""
    under = (quantiles <= threshold[:, None]).sum(axis=1)
    first = (under - 1).clip(0, len(QUANTILES) - 2)
    low, high = np.take_along_axis(quantiles, first[:, None] + [0, 1], 1).T
    level = _LEVELS[first] + np.diff(_LEVELS)[first] * (threshold - low) / np.where(high > low, high - low, 1)
    level = np.select([under == 0, under == len(QUANTILES)], [_LEVELS[0] / 2, (1 + _LEVELS[-1]) / 2], level)
    chance: Floats = np.where(np.isnan(low), np.nan, 1 - level)
    return chance
