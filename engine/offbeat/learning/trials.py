"""Compares a challenger with the serving model, on readings that neither has been trained on."""

from dataclasses import dataclass

import numpy as np

from offbeat.base.arrays import Floats
from offbeat.base.fairness import fair_weights
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.trained import TrainedModel
from offbeat.history import Examples, History
from offbeat.settings import Settings
from offbeat.training.batches import nearness

TRIAL_WINDOWS = 1024
TRIAL_CELLS = 1_000_000
MIN_GROUPS = 8  # separate stretches of an entity's time, below which a trial decides nothing
INTERVAL_WEIGHT = 0.1  # of the interval score, which is about six times the absolute error
LOSS_LEAD = 2.0  # an entity's losses stand out past this multiple of the next one's


@dataclass(frozen=True)
class Trial:
    """A challenger against the serving model."""

    gain: float  # the share by which its loss is lower
    uncertainty: float  # the standard error of that
    challenger: float | None  # mean absolute errors over persistence's
    serving: float | None


class Comparison:
    """Tries models on the same windows, whose origins and targets all arrived in one cycle."""

    def __init__(self, history: History, settings: Settings, cycle: int, serving: Forecaster) -> None:
        self._settings, self._variables = settings, history.variables
        rng = np.random.default_rng([settings.seed, cycle, 1])
        count, chances = history.recent(rng, cycle, TRIAL_WINDOWS, TRIAL_CELLS)
        examples = history.draw(rng, count, chances, since=cycle)
        series = serving.describe(examples.windows, self._variables)
        found = series.find(examples.queries.window, examples.queries.variable)
        queries, actual = examples.queries.keep(found >= 0), examples.actual[found >= 0]
        self._examples = Examples(examples.windows, examples.life, queries, actual)
        self._naive = abs(self._variables.change(queries.variable, series.features["last"][found[found >= 0]], actual))
        # Windows of one entity within a timescale of each other share their targets, so they count as one.
        blocks = np.stack([examples.life, examples.windows.origin // settings.forecast.timescale])
        self._entity = history.entity[examples.life[queries.window]]
        self._nearness = nearness(queries.time - examples.windows.origin[queries.window], history.forecast)
        self._group = np.unique(blocks[:, queries.window], axis=1, return_inverse=True)[1]
        self._serving = self._losses(serving)

    def trial(self, challenger: TrainedModel | None) -> Trial | None:
        if self._group.max(initial=0) + 1 < MIN_GROUPS:
            return None
        if challenger and not all(weights.isfinite().all() for weights in challenger.network.parameters()):
            return Trial(-1.0, 0.0, None, None)
        (loss, error), (serving_loss, serving_error) = (
            self._losses(Forecaster.of(self._settings, challenger)),
            self._serving,
        )
        variable = self._examples.queries.variable
        share = self._shares(size := loss + serving_loss + self._naive)
        # Each variable counts by the square root of its targets, whatever its unit. Persistence's error is in the
        # divisor so that a variable which both models all but nail, like rain in a dry week, cannot decide.
        weight = np.sqrt(np.bincount(variable, share)) / np.bincount(variable, share * size).clip(1e-30)
        weight = share * (weight * (np.bincount(variable, share * self._naive) > 0))[variable]
        gains = np.bincount(self._group, weight * (serving_loss - loss)) / max(float(weight @ serving_loss), 1e-30)
        # As for Student's t, few groups understate it.
        uncertainty = float(gains.std(ddof=3) * np.sqrt(len(gains)))
        return Trial(
            float(gains.sum()), uncertainty, self._relative(error, share), self._relative(serving_error, share)
        )

    def _shares(self, size: Floats) -> Floats:
        """Each target's weight within its variable. An entity whose losses stand out has next to no say."""
        shares, variable = self._nearness.copy(), self._examples.queries.variable
        for number in np.unique(variable):
            own = np.flatnonzero(variable == number)
            shares[own] *= fair_weights(self._entity[own], size[own], LOSS_LEAD) ** 2
        return shares

    def _losses(self, forecaster: Forecaster) -> tuple[Floats, Floats]:
        """Per target: the loss that decides, and the absolute error within it."""
        examples, variable = self._examples, self._examples.queries.variable
        answers = forecaster.answer(forecaster.describe(examples.windows, self._variables), examples.queries)
        miss = self._variables.change(variable, answers.value, examples.actual)
        below, above = answers.blend_inputs["below"], answers.blend_inputs["above"]
        outside = (miss - above).clip(0) + (-miss - below).clip(0)
        interval_score = below + above + 2 / (1 - self._settings.forecast.interval) * outside
        return abs(miss) + INTERVAL_WEIGHT * interval_score, abs(miss)

    def _relative(self, error: Floats, share: Floats) -> float | None:
        variable = self._examples.queries.variable
        counts, errors, naive = (np.bincount(variable, share * column) for column in (1, error, self._naive))
        defined = (errors > 0) & (naive > 0)
        if not defined.any():
            return None
        return float(np.exp(np.average(np.log(errors[defined] / naive[defined]), weights=np.sqrt(counts[defined]))))
