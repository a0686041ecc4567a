"""Between readings in their own units and a network's standardised inputs and outputs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from offbeat.arrays import Flags, Floats, Ints, offsets, ranges
from offbeat.durations import DAY
from offbeat.features import DECAYS, Queries, Series
from offbeat.variables import Variables
from offbeat_models import Batch, Shape

_DIFFERENCES = ("previous", "mean", "median", *DECAYS, "slope", "lowest", "highest")
_LEANS = ("previous", "median", *DECAYS, "slope")
SHAPE = Shape(variables=0, features=len(_DIFFERENCES) + 14, leans=len(_LEANS) + 1, query_features=9)


@dataclass(frozen=True)
class Scaler:
    """What a model knows of one variable, in the variable's unit."""

    variable: str
    kind: int
    centre: float
    scale: float  # a typical distance from the centre
    step: float  # persistence's mean error
    fence: tuple[float, float]  # far outside everything seen in training
    trace: float  # for an amount, half a small real one: less than this is forecast as none


@dataclass(frozen=True)
class Encoded:
    """A batch for the network. An output `z` for query q stands for `zero[q] + z * scale[q]`."""

    batch: Batch
    known: Flags  # which of the queries are in the batch: those whose variable the model knows
    zero: Floats
    scale: Floats


@dataclass(frozen=True)
class Encoder:
    lookback: int
    horizon: int  # the longest one trained for
    scalers: tuple[Scaler, ...]
    experience: float  # how much data the model has learned from, in origins

    @property
    def shape(self) -> Shape:
        return replace(SHAPE, variables=len(self.scalers))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {scaler.variable: number for number, scaler in enumerate(self.scalers)}

    @cached_property
    def _table(self) -> Floats:
        """Centre, scale, step, fence and trace per variable. The extra last row, number -1, serves unknown ones."""
        rows = [(scaler.centre, scaler.scale, scaler.step, *scaler.fence, scaler.trace) for scaler in self.scalers]
        return np.array([*rows, (0, 1, 1, -np.inf, np.inf, 0)])

    def numbers(self, variables: Variables) -> Ints:
        """The model's number for each of `variables`, or -1."""
        return np.array([self._numbers.get(name, -1) for name in variables.names], np.int64)

    def steps(self, variables: Variables) -> Floats:
        return self._table[:, 2].take(self.numbers(variables))

    def fence(self, variables: Variables) -> Floats:
        return self._table[self.numbers(variables), 3:5]

    def traces(self, variables: Variables) -> Floats:
        return self._table[:, 5].take(self.numbers(variables))

    def encode(
        self, series: Series, queries: Queries, shown: Flags | None = None, nudge: Floats | None = None
    ) -> Encoded:
        """For training, and per series: `shown` hides some from the network, and `nudge` moves centres, in scales."""
        numbers = self.numbers(series.variables)
        usable = numbers[series.variable] >= 0
        chosen = np.flatnonzero(usable if shown is None else usable & shown)
        window, variable = series.window[chosen], series.variable[chosen]
        features = {name: column[chosen] for name, column in series.features.items()}
        # An amount is never carried forward: its forecast starts from none, and what it has been fades with age.
        amount = series.variables.is_amount(variable)
        for name in ("last", *_DIFFERENCES, "spread", "roughness"):
            features[name][amount] *= np.exp(-features["age"][amount] / self.horizon)
        centre, scale, step, low, high, _ = self._table[numbers[variable]].T
        turn = series.variables.turn[variable]
        if nudge is not None:
            centre = centre + scale * nudge[chosen]
        # Inputs stop at the fence, but `zero` absorbs the excess: a forecast still starts from the true last value.
        level = np.where(turn > 0, 0, (features["last"].clip(low, high) - centre) / scale)
        zero = np.where(amount, centre, features["last"] - level * scale)
        anchor = np.where(amount, -centre / scale, level)
        width = (high - low).clip(max=1e4 * scale) / scale

        lengths = np.diff(series.start)[chosen]
        cells = ranges(series.start[chosen], lengths)
        cell_value = 3 * _compress((series.value[cells] - np.repeat(zero, lengths)) / np.repeat(3 * scale, lengths))
        cell_time = self._position(series.time[cells] - np.repeat(series.newest[window], lengths))
        start = offsets(lengths)
        span = np.tile([1.0, 0.0], (len(series.newest), 1))
        np.minimum.at(span[:, 0], window, cell_time[start[:-1]])
        np.maximum.at(span[:, 1], window, cell_time[start[1:] - 1])
        leans = np.stack([*(features[name] / scale for name in _LEANS), -level], axis=1)
        leans[amount] += (level - anchor)[amount, None]

        known = numbers[queries.variable] >= 0
        asked = queries.keep(known)
        lead = (asked.time - series.newest[asked.window]).clip(0, 2 * self.horizon)
        query_zero, query_scale = self._table[numbers[asked.variable], :2].T
        zeros = np.full(len(series.window) + 1, np.nan)
        zeros[chosen] = zero
        anchored = zeros[series.find(asked.window, asked.variable)]
        batch = Batch(
            span=_floats(span),
            series_window=torch.from_numpy(window),
            series_variable=torch.from_numpy(numbers[variable]),
            series_start=torch.from_numpy(start),
            features=_floats(self._inputs(features, level, step, turn, series.newest[window])),
            anchor=_floats(anchor),
            step=_floats(step / scale),
            leans=_floats(leans.clip(-width[:, None], width[:, None])),
            cell_time=_floats(cell_time),
            cell_value=_floats(cell_value),
            cell_row=torch.from_numpy(series.row[cells]),
            query_window=torch.from_numpy(asked.window),
            query_variable=torch.from_numpy(numbers[asked.variable]),
            query_time=_floats(self._position(lead)),
            query_features=_floats(self._query_inputs(lead, asked.time)),
        )
        return Encoded(batch, known, np.where(np.isnan(anchored), query_zero, anchored), query_scale)

    def _position(self, after_newest: Ints) -> Floats:
        return (1 + after_newest / self.lookback).clip(0)

    def _inputs(self, features: dict[str, Floats], level: Floats, step: Floats, turn: Floats, newest: Ints) -> Floats:
        bearing = 2 * np.pi * features["last"] / np.where(turn > 0, turn, np.inf)
        age = features["age"].clip(max=self.lookback)
        columns = [
            *(_compress(features[name] / step) for name in (*_DIFFERENCES, "spread", "roughness")),
            np.where(turn > 0, np.sin(bearing), _compress(level)),
            np.where(turn > 0, np.cos(bearing), level.clip(-3, 3) / 2),
            age / self.lookback,
            np.exp(-4 * age / self.horizon),
            np.log1p(4 * age / self.horizon) / 2,
            np.log1p(4 * features["gap"].clip(max=self.lookback) / self.horizon) / 2,
            (features["extent"] / self.lookback).clip(max=1),
            np.log(features["count"]) / 3,
            features["count"] == 1,
            features["moving"],
            *_time_of_day(newest, 1),
        ]
        return np.stack(columns, axis=1)

    def _query_inputs(self, lead: Ints, time: Ints) -> Floats:
        """The last four say how far each daily harmonic moves over the lead, so a daily cycle is linear in them."""
        ahead = lead / self.horizon
        then, now = (np.array([*_time_of_day(at, 1), *_time_of_day(at, 2)]) for at in (time, time - lead))
        return np.stack([2 * ahead - 1, np.log(ahead + 0.03) + 1, *then[:2], ahead, *(then - now)], axis=1)


def _time_of_day(time: Ints, harmonic: int) -> tuple[Floats, Floats]:
    angle = (time % DAY) * (2 * np.pi * harmonic / DAY)
    return np.sin(angle), np.cos(angle)


def _compress(values: Floats) -> Floats:
    """Linear near zero and logarithmic beyond, up to a bound."""
    return np.asarray(np.arcsinh(values.clip(-100, 100)))


def _floats(values: Floats) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32))
