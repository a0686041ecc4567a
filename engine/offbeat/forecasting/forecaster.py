"""Answers queries about windows: a model or the baseline, blended and calibrated. Always finite and in range."""

import copy
import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.base.errors import UsageError
from offbeat.features.series import TOTAL, VALUE, Queries, Series, describe
from offbeat.forecasting.amounts import sustained
from offbeat.forecasting.baseline import NORMAL_SCORES, baselines
from offbeat.forecasting.calibration import BASELINE, EXPERTS, Calibration
from offbeat.forecasting.encoding import TRACE_SHARE
from offbeat.forecasting.novelty import EXPERIENCE, MEDIAN, bound_guesses, widen_for_novelty
from offbeat.forecasting.pretrained import pretrained
from offbeat.forecasting.spans import limits, published, span_queries, wanted_spans
from offbeat.forecasting.trained import TrainedModel
from offbeat.settings import Settings
from offbeat.windows.grid import Windows
from offbeat.windows.screening import fences
from offbeat.windows.variables import STATIC, Variables, confined
from offbeat_models import QUANTILES, Worker
from offbeat_models.runtime import vector
from offbeat_models.runtime.compiled import compiled

RIVAL_REACH = 1.0  # how far a rival may pull, in widths of the model's whole range of quantiles
DEAD_ZONE, REPEAT_REACH = 0.04, 0.15  # in widths of the interval
BESIDE = ("mean", "chance", "last", "outside")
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
    spans: Floats  # (queries, the Forecaster's `spans`, 3) value, lower and upper; NaN for those not published

    def first(self, count: int) -> "Answers":
        return Answers(*(column[:count] for column in vars(self).values()))


class Forecaster:
    """Never changed once made, so swapping one for another is atomic."""

    def __init__(self, settings: Settings, model: TrainedModel | None = None, *, plain: bool = False) -> None:
        """The pretrained model answers what `model` cannot. If `plain`, or starting from scratch, the baseline does."""
        self.forecast, self.spans, self.calibration = settings.forecast, wanted_spans(settings), Calibration()
        general = settings.model.start == "pretrained" and not plain
        if model and model.encoder.general:
            model, general = None, True
        if model and (reason := model.misfit(settings)):
            raise UsageError(f"the model does not fit these settings: {reason}. Change that, or train again")
        self.timescale = model.encoder.feature_timescale if model else self.forecast.timescale  # of its features
        models = [model] if model else []
        if general:
            models.append(pretrained(self.forecast, self.timescale))
        self.model = models[0] if models else None
        self.guidance = self.model.encoder.guidance if self.model else None
        self.name = self.model.version if self.model else BASELINE
        self._networks = [
            (own.encoder, own.network.sub_windows(), Worker(own.network, settings.model.device)) for own in models
        ]
        # Interpolating between quantiles on the normal scale makes each end a fixed mix of the grid.
        edge = NormalDist().inv_cdf(0.5 + settings.forecast.interval / 2)
        self._ends = np.array([np.interp([-edge, edge], NORMAL_SCORES, unit) for unit in np.eye(len(QUANTILES))])

    @classmethod
    def of(cls, settings: Settings, version: TrainedModel | None) -> Self:
        """For one of the Learner's versions, among which None is the baseline."""
        return cls(settings, version, plain=not version)

    def calibrated(self, calibration: Calibration) -> Self:
        tuned = copy.copy(self)
        tuned.calibration = calibration
        return tuned

    def describe(self, windows: Windows, variables: Variables, *, whole: bool = True) -> Series:
        if self.model:
            return self.model.encoder.describe(windows, variables, whole=whole)
        return describe(windows, variables, self.forecast.timescale, fences(variables), whole=whole)

    def answer(self, series: Series, queries: Queries, spanned: int = 0) -> Answers:
        """So many of the first queries also get the spans that their variables publish."""
        if not (self.spans and spanned):
            return self._answer(series, queries)
        count = len(queries.time)
        place, column, asked = span_queries(self.spans, series.variables, queries.keep(np.arange(count) < spanned))
        answers = self._answer(series, Queries.concat([queries, asked]))
        numbers = np.stack([answers.value, answers.lower, answers.upper], axis=1)
        spans, lead = np.full((count, len(self.spans), 3), np.nan), asked.time - series.newest[asked.window]
        spans[place, column] = published(
            numbers[count:], numbers[place], asked, lead, series.variables, self.calibration
        )
        return replace(answers.first(count), spans=spans)

    def beside(self, series: Series, queries: Queries, answers: Answers) -> dict[str, Floats]:
        """BESIDE, by query: what a backtest keeps with each forecast."""
        last = np.append(series.features["last"], np.nan)[series.find(queries.window, queries.variable)]
        outside = self.guidance.as_issued(series, queries) if self.guidance else np.full(len(last), np.nan)
        return dict(zip(BESIDE, (answers.mean, answers.chance, last, outside), strict=True))

    def unguided(self, series: Series, queries: Queries) -> Floats:
        """The quantiles that guidance corrects."""
        return self._consult(series, queries, series.find(queries.window, queries.variable))[0]

    def _consult(self, series: Series, queries: Queries, found: Ints) -> tuple[Floats, Floats, Flags, Floats, Floats]:
        """Quantiles, rivals, whether a model answered, what is a mere trace, and the width of its own interval."""
        variables, lead = series.variables, queries.time - series.newest[queries.window]
        quantiles, rivals = baselines(series, queries, found, lead, self.forecast.timescale)
        plain = quantiles.copy() if self.model else quantiles
        modelled, traces = self._consult_models(series, queries, found, quantiles, plain)
        width, encoder = self._width(quantiles), self.model.encoder if self.model else None
        kinds = variables.is_amount(np.arange(len(variables))), variables.turn
        known = (encoder.known(variables), 2 * encoder.horizon) if encoder else (np.empty(0, EXPERIENCE), 1)
        readings = np.ones((len(found), 1))
        if (held := np.append(sustained(series), False)[found]).any():
            # A trace is judged from all entities, and may be more than this one's whole amount.
            traces[held] = np.minimum(traces[held], TRACE_SHARE * series.features["last"][found[held]])
            totals = held & (queries.span == TOTAL)
            readings[totals, 0] = series.readings_in(found[totals], lead[totals])
            quantiles, plain = quantiles / readings, plain / readings  # novelty compares them with single readings
        widen_for_novelty(quantiles, plain, series.features, found, lead, modelled, queries.variable, *kinds, *known)
        quantiles *= readings
        return quantiles, rivals, modelled, traces, width

    def _width(self, quantiles: Floats) -> Floats:
        return quantiles @ (self._ends[:, 1] - self._ends[:, 0])

    def _answer(self, series: Series, queries: Queries) -> Answers:
        variables, variable, span = series.variables, queries.variable, queries.span != VALUE
        found, lead = series.find(queries.window, variable), queries.time - series.newest[queries.window]
        quantiles, rivals, modelled, traces, width = self._consult(series, queries, found)
        if self.guidance:
            self.guidance.correct(series, queries, found, quantiles)
            width = np.minimum(width, self._width(quantiles))
        # Of the model's own interval: caution about a forecast is no reason to drop it.
        dead_zone = np.where(modelled & ~span, DEAD_ZONE * width, 0)
        if (static := variables.kind[variable] == STATIC).any():
            held = static & np.isfinite(rivals[:, 0])
            quantiles[held] = rivals[held] = rivals[held, :1]

        amount = variables.is_amount(variable)
        mean, chance = np.full((2, len(variable)), np.nan)
        if amount.any():
            trace = traces[amount]
            chance[amount] = chance_above(quantiles[amount], trace)
            quantiles[amount] *= quantiles[amount] > trace[:, None]
            mean[amount] = variables.confine(variable[amount], quantiles[amount] @ _SHARES)

        tuned = self.calibration.adjust(variables, variable, modelled, lead, chance)
        tuned["weights"][span] = np.eye(EXPERTS)[0]  # the rivals forecast no spans
        blend_inputs, ranges = (
            np.empty(len(variable), BLEND_INPUTS),
            (*limits(variables, queries), variables.turn[variable]),
        )
        blend_inputs["chance"], blend_inputs["modelled"] = chance, modelled
        # Whatever has been learned, a level that keeps being read is inside the interval, up to the shortest horizon.
        holding = np.where(amount | static | span, 0, (2 - lead / self.forecast.horizons[0]).clip(0, 1))
        steady = series.features, found, holding
        value, lower, upper = _blend(quantiles, rivals, tuned, dead_zone, self._ends, *ranges, *steady, blend_inputs)
        spans = np.broadcast_to(np.nan, (len(variable), len(self.spans), 3))
        return Answers(value, lower, upper, mean, tuned["chance"].copy(), blend_inputs, quantiles, spans)

    def _consult_models(
        self, series: Series, queries: Queries, found: Ints, quantiles: Floats, plain: Floats
    ) -> tuple[Flags, Floats]:
        """Overwrites `quantiles` where a model has a finite answer. Says where that is, and what is a mere trace."""
        modelled, traces = np.zeros(len(found), bool), np.zeros(len(found))
        places, shown = np.arange(len(found)), None
        for encoder, cuts, worker in self._networks:
            encoded = encoder.encode(series, queries, cuts, shown)
            known = places[encoded.known]
            _adopt(worker.run(encoded.batch), encoded.zero, encoded.scale, known, quantiles, modelled)
            traces[known] = encoded.trace
            if len(own := known[encoded.unaided]):
                quantiles[own] = bound_guesses(quantiles[own], plain[own], series.features.take(found[own]))
            if not (left := ~encoded.known & (found[places] >= 0)).any():
                break
            places, queries = places[left], queries.keep(left)
            shown = np.isin(series.window, queries.window)
        return modelled, traces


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
    low: Floats,
    high: Floats,
    turn: Floats,
    features: Records,
    found: Ints,
    holding: Floats,
    blend_inputs: Records,
) -> Floats:
    """Value, lower and upper. Fills in the rest of `blend_inputs`, and moves and stretches `quantiles` to match."""
    answers = np.empty((3, len(found)))
    for q in range(len(found)):
        inputs, calibration, median = blend_inputs[q], tuned[q], quantiles[q, MEDIAN]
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
        if dead and seen:  # an end that just misses a value which keeps being repeated would miss every repeat
            near = REPEAT_REACH * (upper - lower) * (1 - features[found[q]].moving)
            lower -= max(min(lower - rivals[q, 0], 2 * near - (lower - rivals[q, 0])), 0.0)
            upper += max(min(rivals[q, 0] - upper, 2 * near - (rivals[q, 0] - upper)), 0.0)
        for k in range(len(QUANTILES)):
            quantiles[q, k] = value + (down if k < MEDIAN else up) * (quantiles[q, k] - median)
        answers[0, q] = value = confined(value, low[q], high[q], turn[q])
        answers[1, q], answers[2, q] = (
            confined(lower, low[q], high[q], turn[q]),
            confined(upper, low[q], high[q], turn[q]),
        )
        if 0 < turn[q] <= upper - lower:
            answers[1, q], answers[2, q] = low[q], high[q]
        inputs.experts[0] = own = (median - value + turn[q] / 2) % turn[q] - turn[q] / 2 if turn[q] else median - value
        for k in range(EXPERTS - 1):
            inputs.experts[k + 1] = own + (min(max(rivals[q, k] - median, -reach), reach) if seen else 0.0)
    return answers


@compiled
def chance_above(quantiles: Floats, threshold: Floats) -> Floats:
    """Read off the quantiles, on the normal scale. Beyond them the tail is long, since real ones are."""
    chance = np.empty(len(threshold))
    for q in range(len(threshold)):
        own, under = quantiles[q], 0
        for k in range(len(own)):
            under += own[k] <= threshold[q]
        k = min(max(under, 1), len(own) - 1)
        width = own[k] - own[k - 1]
        share = (threshold[q] - own[k - 1]) / width if width > 0 else 1.5 if under else -0.5
        share = 1 + np.log(share) if share > 1 else -np.log(1 - share) if share < 0 else share
        score = NORMAL_SCORES[k - 1] + share * (NORMAL_SCORES[k] - NORMAL_SCORES[k - 1])
        chance[q] = np.nan if np.isnan(own[0]) else math.erfc(score / np.sqrt(2)) / 2
    return chance
