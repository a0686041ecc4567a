"""Answers queries about windows: a model or the baseline, blended and calibrated. Always finite and in range."""

import copy
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.base.errors import UsageError
from offbeat.features.regrouping import fences
from offbeat.features.series import Queries, Series, describe
from offbeat.forecasting.baseline import NORMAL_SCORES, baselines
from offbeat.forecasting.calibration import BASELINE, EXPERTS, Calibration
from offbeat.forecasting.novelty import EXPERIENCE, MEDIAN, widen_for_novelty
from offbeat.forecasting.trained import TrainedModel
from offbeat.settings import Settings
from offbeat.windows.grid import Windows
from offbeat.windows.variables import STATIC, Variables, confined
from offbeat_models import QUANTILES, Worker
from offbeat_models.runtime import vector
from offbeat_models.runtime.compiled import compiled

RIVAL_REACH = 1.0  # how far a rival may pull, in widths of the model's whole range of quantiles
DEAD_ZONE = 0.04  # in widths of the interval
_LEVELS = np.array(QUANTILES)
# Each quantile's share of the distribution's mean.
_SHARES = np.diff([0, *(_LEVELS[1:] + _LEVELS[:-1]) / 2, 1])

# What went into an answer before calibration, which is what the Learner learns from.
BLEND_INPUTS = np.dtype(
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
    blend_inputs: Records  # BLEND_INPUTS
    quantiles: Floats  # (queries, QUANTILES) as blended and calibrated, but not brought into range

    def first(self, count: int) -> "Answers":
        return Answers(*(column[:count] for column in vars(self).values()))


class Forecaster:
    """Never changed once made, so swapping one for another is atomic."""

    def __init__(self, settings: Settings, model: TrainedModel | None = None) -> None:
        if model and (reason := model.misfit(settings)):
            raise UsageError(f"the model does not fit these settings: {reason}. Change that, or train again")
        self.forecast = settings.forecast
        self.model = model
        self.name = model.version if model else BASELINE
        self._calibration = Calibration()
        self._worker = Worker(model.network, settings.model.device) if model else None
        self._cuts = model.network.sub_windows() if model else ()
        # Interpolating between quantiles on the normal scale makes each end a fixed mix of the grid.
        edge = NormalDist().inv_cdf(0.5 + settings.forecast.interval / 2)
        self._ends = np.array([np.interp([-edge, edge], NORMAL_SCORES, unit) for unit in np.eye(len(QUANTILES))])

    def calibrated(self, calibration: Calibration) -> Self:
        tuned = copy.copy(self)
        tuned._calibration = calibration
        return tuned

    def describe(self, windows: Windows, variables: Variables) -> Series:
        if self.model:
            return self.model.encoder.describe(windows, variables)
        return describe(windows, variables, self.forecast.timescale, fences(variables))

    def answer(self, series: Series, queries: Queries) -> Answers:
        variables, variable = series.variables, queries.variable
        found, lead = series.find(queries.window, variable), queries.time - series.newest[queries.window]
        quantiles, rivals = baselines(series.features, found, variables, variable, lead, self.forecast.timescale)
        plain = quantiles.copy() if self.model else quantiles
        modelled = self._consult_model(series, queries, quantiles)
        # Of the model's own interval: caution about a forecast is no reason to drop it.
        dead_zone = np.where(modelled, DEAD_ZONE * (quantiles @ (self._ends[:, 1] - self._ends[:, 0])), 0)
        encoder = self.model.encoder if self.model else None
        kinds = variables.is_amount(np.arange(len(variables))), variables.turn
        known = (encoder.known(variables), 2 * encoder.horizon) if encoder else (np.empty(0, EXPERIENCE), 1)
        widen_for_novelty(quantiles, plain, series.features, found, lead, modelled, variable, *kinds, *known)
        if (static := variables.kind[variable] == STATIC).any():
            held = static & np.isfinite(rivals[:, 0])
            quantiles[held] = rivals[held] = rivals[held, :1]

        amount = variables.is_amount(variable)
        mean, chance = np.full((2, len(variable)), np.nan)
        if amount.any():
            trace = self.model.encoder.traces(variables)[variable[amount]] if self.model else np.zeros(amount.sum())
            chance[amount] = chance_above(quantiles[amount], trace)
            quantiles[amount] *= quantiles[amount] > trace[:, None]
            mean[amount] = variables.confine(variable[amount], quantiles[amount] @ _SHARES)

        tuned = self._calibration.adjust(variables, variable, modelled, lead, chance)
        blend_inputs, limits = np.empty(len(variable), BLEND_INPUTS), (variables.low, variables.high, variables.turn)
        blend_inputs["chance"], blend_inputs["modelled"] = chance, modelled
        # Whatever has been learned, a level that keeps being read is inside the interval, up to the shortest horizon.
        holding = np.where(amount | static, 0, (2 - lead / self.forecast.horizons[0]).clip(0, 1))
        steady = series.features, found, holding
        value, lower, upper = _blend(
            quantiles, rivals, tuned, dead_zone, self._ends, variable, *limits, *steady, blend_inputs
        )
        return Answers(value, lower, upper, mean, tuned["chance"].copy(), blend_inputs, quantiles)

    def _consult_model(self, series: Series, queries: Queries, quantiles: Floats) -> Flags:
        """Overwrites `quantiles` where the model has a finite answer, and says where that is."""
        modelled = np.zeros(len(quantiles), bool)
        if self.model and self._worker:
            encoded = self.model.encoder.encode(series, queries, self._cuts)
            outputs = self._worker.run(encoded.batch)
            _adopt(outputs, encoded.zero, encoded.scale, np.flatnonzero(encoded.known), quantiles, modelled)
        return modelled


@compiled
def _adopt(
    outputs: vector.Floats, zero: Floats, scale: Floats, places: Ints, quantiles: Floats, modelled: Flags
) -> None:
    point = outputs.shape[1] == 1
    for i in range(len(places)):
        q, sound = places[i], True
        for k in range(outputs.shape[1]):
            sound &= abs(zero[i] + outputs[i, k] * scale[i]) < 1e35
        modelled[q], median = sound, quantiles[q, MEDIAN]
        for k in range(len(QUANTILES) if sound else 0):
            borrowed = quantiles[q, k] - median if point and not np.isnan(median) else 0.0  # the baseline's spread
            quantiles[q, k] = zero[i] + outputs[i, 0 if point else k] * scale[i] + borrowed


@compiled
def _blend(
    quantiles: Floats,
    rivals: Floats,
    tuned: Records,
    dead_zone: Floats,
    ends: Floats,
    variable: Ints,
    low: Floats,
    high: Floats,
    turn: Floats,
    features: Records,
    found: Ints,
    holding: Floats,
    blend_inputs: Records,
) -> Floats:
    """Value, lower and upper. Fills in the rest of `blend_inputs`, and moves and stretches `quantiles` to match."""
    answers = np.empty((3, len(variable)))
    for q in range(len(variable)):
        inputs, calibration, median, v = blend_inputs[q], tuned[q], quantiles[q, MEDIAN], variable[q]
        steady = found[q] >= 0 and features[found[q]].steady > 0
        # A rival may be following a bad reading that the model has seen through, or a level that has been left.
        reach = RIVAL_REACH * (quantiles[q, -1] - quantiles[q, 0]) if inputs.modelled or steady else np.inf
        seen, shift, below, above = not np.isnan(rivals[q, 0]), 0.0, 0.0, 0.0
        for k in range(EXPERTS - 1 if seen else 0):
            shift += calibration.weights[k + 1] * min(max(rivals[q, k] - median, -reach), reach)
        for k in range(len(QUANTILES)):
            below += (quantiles[q, k] - median) * ends[k, 0]
            above += (quantiles[q, k] - median) * ends[k, 1]
        inputs.below, inputs.above = below, above = (
            max(abs(below), calibration.floor),
            max(abs(above), calibration.floor),
        )
        # A change that is tiny beside the interval is noise, which a variable that mostly repeats would pay for. It
        # fades out smoothly, since a threshold would turn rounding errors into visible differences.
        change = median + shift - rivals[q, 0] if seen else 0.0
        dead = dead_zone[q]
        value = median + shift - change * dead**4 / (change**4 + dead**4 + 1e-300)
        lower, upper = value - calibration.stretch * below, value + calibration.stretch * above
        down = up = calibration.stretch
        if steady and holding[q]:
            run = features[found[q]]
            level = run.last + run.level
            least, most = min(level - run.scatter, lower), max(level + run.scatter, upper)
            lower, upper = least + (1 - holding[q]) * (lower - least), most + (1 - holding[q]) * (upper - most)
            down, up = (value - lower) / below if below else down, (upper - value) / above if above else up
        for k in range(len(QUANTILES)):
            quantiles[q, k] = value + (down if k < MEDIAN else up) * (quantiles[q, k] - median)
        answers[0, q] = value = confined(value, low[v], high[v], turn[v])
        answers[1, q], answers[2, q] = (
            confined(lower, low[v], high[v], turn[v]),
            confined(upper, low[v], high[v], turn[v]),
        )
        if 0 < turn[v] <= upper - lower:
            answers[1, q], answers[2, q] = low[v], high[v]
        inputs.experts[0] = own = (median - value + turn[v] / 2) % turn[v] - turn[v] / 2 if turn[v] else median - value
        for k in range(EXPERTS - 1):
            inputs.experts[k + 1] = own + (min(max(rivals[q, k] - median, -reach), reach) if seen else 0.0)
    return answers


@compiled
def chance_above(quantiles: Floats, threshold: Floats) -> Floats:
    """Read off the quantiles, linearly between the two either side. Beyond the grid, half of the tail."""
    chance = np.empty(len(threshold))
    for q in range(len(threshold)):
        own, under = quantiles[q], 0
        for k in range(len(own)):
            under += own[k] <= threshold[q]
        if under in (0, len(own)):
            level = (1 + _LEVELS[-1]) / 2 if under else _LEVELS[0] / 2
        else:
            share = (threshold[q] - own[under - 1]) / (own[under] - own[under - 1])
            level = _LEVELS[under - 1] + share * (_LEVELS[under] - _LEVELS[under - 1])
        chance[q] = np.nan if np.isnan(own[0]) else 1 - level
    return chance
