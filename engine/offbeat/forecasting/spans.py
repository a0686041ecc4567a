"""Spans: the lowest, highest or total of a variable's readings, from the origin up to a time."""

from collections.abc import Mapping

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.features.series import HIGHEST, LOWEST, SPANS, TOTAL, Queries
from offbeat.forecasting.calibration import Calibration, span_key
from offbeat.settings import Settings
from offbeat.windows.variables import Variables

Wanted = Mapping[str, tuple[str, ...]]  # the variables that publish each span, in the order of SPANS


def wanted_spans(settings: Settings) -> Wanted:
    tables = settings.variables.items()
    wanted = {span: tuple(name for name, own in tables if span in own.published_spans) for span in SPANS}
    return {span: names for span, names in wanted.items() if names}


def span_queries(wanted: Wanted, variables: Variables, queries: Queries) -> tuple[Ints, Ints, Queries]:
    """Those that go with `queries`. Before them: each one's place among `queries`, and that of its span in `wanted`."""
    publishes = np.zeros((len(variables) + 1, len(wanted)), bool)
    for number, names in enumerate(wanted.values()):
        publishes[variables.find(names), number] = True
    place, column = np.nonzero(publishes[queries.variable])
    span = np.array([SPANS[name] for name in wanted], np.int64)[column]
    return place, column, Queries(queries.window[place], queries.variable[place], queries.time[place], span)


def published(
    numbers: Floats, at_end: Floats, asked: Queries, lead: Ints, variables: Variables, calibration: Calibration
) -> Floats:
    """Value, lower and upper of spans: calibrated, in range, and in keeping with the forecast `at_end` of each."""
    stretch = np.ones(len(numbers))
    for variable, span in set(zip(asked.variable.tolist(), asked.span.tolist(), strict=True)):
        name, own = variables.names[variable], (asked.variable == variable) & (asked.span == span)
        keys = (span_key(name, list(SPANS)[span - 1], horizon) for horizon in calibration.horizons)
        stretch[own] = np.interp(lead[own], calibration.horizons, [calibration.stretches.get(key, 1) for key in keys])
    numbers, kind = numbers[:, :1] + stretch[:, None] * (numbers - numbers[:, :1]), asked.span[:, None]
    numbers = np.where(kind == LOWEST, np.minimum(numbers, at_end), numbers)
    numbers = np.where(kind == HIGHEST, np.maximum(numbers, at_end), numbers)
    return numbers.clip(*(limit[:, None] for limit in limits(variables, asked)))


def limits(variables: Variables, queries: Queries) -> tuple[Floats, Floats]:
    """A variable's range is that of one reading, which a total may well exceed."""
    return variables.low[queries.variable], np.where(queries.span == TOTAL, np.inf, variables.high[queries.variable])


def nest(spans: Floats, wanted: Wanted, horizons: int) -> None:
    """Makes each take in the shorter ones, in place. `spans` are as in Answers, by series and then horizon."""
    for column, name in enumerate(wanted):
        own = spans.reshape(-1, horizons, *spans.shape[1:])[:, :, column]
        own[:] = (np.minimum if SPANS[name] == LOWEST else np.maximum).accumulate(own, axis=1)
