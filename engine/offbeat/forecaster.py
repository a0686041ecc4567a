"""Answers queries about windows, from a model or from the baseline. Every answer is finite, ordered and in range."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from offbeat.arrays import Floats
from offbeat.errors import UsageError
from offbeat.features import Queries, Series, describe
from offbeat.grid import Windows
from offbeat.settings import Settings
from offbeat.trained import TrainedModel
from offbeat.variables import Variables
from offbeat_models import QUANTILES, Worker

BASELINE = "baseline"
MEDIAN = QUANTILES.index(0.5)
_SCORES = np.array([NormalDist().inv_cdf(level) for level in QUANTILES])


@dataclass(frozen=True)
class Answers:
    """One per query. NaN only where the window has no reading of a variable that the model does not know.

    An angle's interval runs clockwise from `lower` to `upper`, so `lower` is the greater where it crosses north.
    """

    value: Floats
    lower: Floats
    upper: Floats


class Forecaster:
    def __init__(self, settings: Settings, model: TrainedModel | None = None) -> None:
        if model and (reason := model.misfit(settings)):
            raise UsageError(f"the model does not fit these settings: {reason}. Change that, or train again")
        self.forecast = settings.forecast
        self.model = model
        self.name = model.version if model else BASELINE
        self._worker = Worker(model.network, settings.model.device) if model else None
        # Interpolating between quantiles on the normal scale makes each end a fixed mix of the grid.
        edge = NormalDist().inv_cdf(0.5 + settings.forecast.interval / 2)
        self._ends = np.array([np.interp([-edge, edge], _SCORES, unit) for unit in np.eye(len(QUANTILES))])

    def describe(self, windows: Windows, variables: Variables) -> Series:
        return describe(windows, variables, self.forecast, self.model.encoder.fence(variables) if self.model else None)

    def answer(self, series: Series, queries: Queries) -> Answers:
        quantiles = self._baseline(series, queries)
        if self.model and self._worker:
            encoded = self.model.encoder.encode(series, queries)
            learned = encoded.zero[:, None] + self._worker.run(encoded.batch) * encoded.scale[:, None]
            fallback = quantiles[encoded.known]
            if learned.shape[1] == 1:  # a point forecast borrows the baseline's spread
                learned = learned + np.nan_to_num(fallback - fallback[:, MEDIAN, None])
            quantiles[encoded.known] = np.where(np.isfinite(learned).all(axis=1, keepdims=True), learned, fallback)

        value = quantiles[:, MEDIAN]
        below, above = ((quantiles - value[:, None]) @ self._ends).T
        variables, variable = series.variables, queries.variable
        lower, upper = variables.confine(variable, value + below), variables.confine(variable, value + above)
        whole_circle = (variables.turn[variable] > 0) & (above - below >= variables.turn[variable])
        lower[whole_circle], upper[whole_circle] = (
            end[variable[whole_circle]] for end in (variables.low, variables.high)
        )
        return Answers(variables.confine(variable, value), lower, upper)

    def _baseline(self, series: Series, queries: Queries) -> Floats:
        """The last value, with a normal spread that grows like a random walk's, up to the window's own spread."""
        found = series.find(queries.window, queries.variable)
        last, age, spread, roughness, extent, count = (
            np.append(series.features[name], np.nan)[found]
            for name in ("last", "age", "spread", "roughness", "extent", "count")
        )
        lead = (queries.time - series.newest[queries.window]).clip(0) + age
        walked = 1.25 * roughness * np.sqrt((lead * (count - 1) / extent.clip(1)).clip(1))
        deviation = np.minimum(walked, 2 * spread) + 0.1 * abs(last) / count**2
        quantiles: Floats = last[:, None] + deviation[:, None] * _SCORES
        return quantiles
