"""Between readings in their own units and a network's standardised inputs and outputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.features.series import TOTAL, VALUE, Queries, Series, describe
from offbeat.forecasting.guidance import Guidance
from offbeat.forecasting.inputs import absolute, relative, surroundings
from offbeat.forecasting.inputs.common import Times, cells_of
from offbeat.forecasting.novelty import EXPERIENCE
from offbeat.forecasting.scalers import Prior, Priors, Scaler
from offbeat.windows.grid import Windows
from offbeat.windows.screening import fences
from offbeat.windows.subwindows import Cuts, sub_window_of
from offbeat.windows.variables import Variables, number_names
from offbeat_models import Batch, Shape

TRACE_SHARE = 0.25  # of an amount's scale, below which a model with no scalers forecasts none


@dataclass(frozen=True)
class Encoded:
    """A batch for the network. An output `z` for query q stands for `zero[q] + z * scale[q]`."""

    batch: Batch
    known: Flags  # which of the queries are in the batch
    zero: Floats
    scale: Floats
    trace: Floats  # as in Scaler
    unaided: Flags  # as in Inputs


@dataclass(frozen=True)
class Encoder:
    lookback: int
    horizon: int  # the longest one trained for
    scalers: tuple[Scaler, ...]  # none for the pretrained model, which takes any variable
    experience: float  # how much data the model has learned from, in origins
    timescale: int | None = None  # of its features, where that is not `horizon`
    relative: bool = False  # see `Model.relative`
    priors: tuple[Prior, ...] = ()
    start: str | None = None  # the version of the pretrained weights that it began from
    neighbours: Literal["placed", "unplaced"] | None = None  # if it learned from any: whether they had coordinates
    constants: tuple[surroundings.Constant, ...] = ()
    guidance: Guidance | None = None

    @property
    def feature_timescale(self) -> int:
        return self.timescale or self.horizon

    @property
    def general(self) -> bool:
        return self.relative and not self.scalers

    @property
    def shape(self) -> Shape:
        shape = relative.SHAPE if self.relative else absolute.SHAPE
        return replace(
            shape,
            variables=len(self.scalers),
            priors=len(self.priors) + bool(self.priors),
            features=shape.features + bool(self.neighbours) * surroundings.NEARBY_FEATURES + len(self.constants),
            leans=shape.leans + bool(self.neighbours) * surroundings.NEARBY_LEANS,
        )

    @cached_property
    def _priors(self) -> Priors:
        return Priors(self.priors)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {scaler.variable: number for number, scaler in enumerate(self.scalers)}

    @cached_property
    def _table(self) -> Floats:
        """Centre, scale, step, fence and trace per variable. The extra last row, number -1, serves unknown ones."""
        rows = [(scaler.centre, scaler.scale, scaler.step, *scaler.fence, scaler.trace) for scaler in self.scalers]
        return np.array([*rows, (0, 1, 1, -np.inf, np.inf, 0)])

    @cached_property
    def _experience(self) -> Records:
        rows = [(own.step, *own.familiar, *own.seen, *(own.cadence or (0, np.inf))) for own in self.scalers]
        return np.array([(*row, self.experience) for row in (*rows, (1, *(-np.inf, np.inf) * 3))], EXPERIENCE)

    def describe(self, windows: Windows, variables: Variables, *, whole: bool = True) -> Series:
        return describe(
            windows, variables, self.feature_timescale, fences(variables, self.fence(variables)), whole=whole
        )

    def numbers(self, variables: Variables) -> Ints:
        """The model's number for each of `variables`, or -1."""
        return number_names(variables.names, self._numbers)

    def steps(self, variables: Variables) -> Floats:
        return self._table[:, 2].take(self.numbers(variables))

    def fence(self, variables: Variables) -> Floats:
        return self._table[self.numbers(variables), 3:5]

    def known(self, variables: Variables) -> Records:
        """The EXPERIENCE of each variable."""
        return self._experience.take(self.numbers(variables))

    def encode(
        self, series: Series, queries: Queries, cuts: Cuts = (), shown: Flags | None = None, nudge: Floats | None = None
    ) -> Encoded:
        """`cuts` are the network's `sub_windows`.

        Per series: `shown` hides some from the network, and `nudge` moves centres, in scales.
        """
        numbers = self.numbers(series.variables)
        usable = (numbers[series.variable] >= 0) | self.general
        chosen = np.flatnonzero(usable if shown is None else usable & shown)
        window, number = series.window[chosen], numbers[series.variable[chosen]]
        scalers, place = self._table.take(number, axis=0), np.full(len(series.window) + 1, -1)
        if nudge is not None:
            scalers[:, 0] += scalers[:, 1] * nudge[chosen]
        place[chosen] = np.arange(len(chosen))
        found = place[series.find(queries.window, queries.variable)]
        known = ((found >= 0) & self.relative) | ((numbers[queries.variable] >= 0) & (queries.span == VALUE))
        asked, found = (queries, found) if known.all() else (queries.keep(known), found[known])
        asked_number, times = numbers[asked.variable], Times(self.lookback, self.feature_timescale, self.horizon)
        own = self._table.take(asked_number, axis=0)

        prior = self._priors.of(series)[chosen]
        if self.relative:
            priors = np.where(prior[:, None] > 0, self._priors.table[prior], np.nan)
            made = relative.inputs(series, chosen, None if self.general else scalers, priors, asked, found, times)
        else:
            made = absolute.inputs(series, chosen, scalers, asked, times)
        if self.neighbours:
            made = surroundings.with_neighbours(made, series, chosen, placed=self.neighbours == "placed")
        if self.constants:
            made = surroundings.with_constants(made, series, chosen, self.constants)
        if self.general:  # a number then only tells a window's series apart
            number = np.arange(len(window)) - np.searchsorted(window, window)
            asked_number = number[found]
        cells = series.start, series.time, series.value, series.row, chosen, window, series.newest
        span, start, time, value, row = cells_of(*cells, made.zero, made.scale, self.lookback)
        arrays = {"span": span, "series_window": window, "series_variable": number, "series_start": start}
        arrays |= {"cell_time": time, "cell_value": value, "cell_row": row, "cell_part": sub_window_of(time, cuts)}
        arrays |= {"query_window": asked.window, "query_variable": asked_number, "series_prior": prior}
        batch = Batch(
            **{name: torch.from_numpy(array) for name, array in (arrays | made.fields).items()}, row_room=None
        )

        zero = np.where(found >= 0, np.append(made.zero, 0)[found], own[:, 0])
        scale = np.where(found >= 0, np.append(made.scale, 0)[found], own[:, 1])
        trace = TRACE_SHARE * scale if self.general else own[:, 5]
        if len(totals := np.flatnonzero(asked.span == TOTAL)):  # the network gives the mean per reading
            lead = asked.time[totals] - series.newest[asked.window[totals]]
            readings = series.readings_in(chosen[found[totals]], lead)
            zero[totals] *= readings
            scale[totals] *= readings
        return Encoded(batch, known, zero, scale, trace, np.append(made.unaided, False)[found])
