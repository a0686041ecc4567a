"""Forecasts for the entities of several Engines in one pass, since under light load a pass's cost is mostly fixed."""

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from offbeat.alarms import Assessment, chances, questions
from offbeat.arrays import Ints, offsets
from offbeat.features import Queries
from offbeat.forecasts import Forecasts
from offbeat.grid import Windows
from offbeat.variables import Variables

if TYPE_CHECKING:
    from offbeat.engine import Engine


def issue(engines: Sequence["Engine"], now: int, *, throttle: bool = True) -> Forecasts | None:
    """For changed entities, each Engine's longest waiting first. They must share their settings and forecaster."""
    due = [(engine, slots) for engine in engines if len(slots := engine.take_due(now, len(engines), throttle=throttle))]
    if not due:
        return None
    forecasts = forecasts_of(due, engines[0].settings.forecast.horizons, now, alerting=True)
    for engine, slots in due:
        engine.entities.mark_issued(slots, now)
    return forecasts


def forecasts_of(
    chosen: Sequence[tuple["Engine", Ints]], horizons: tuple[int, ...], now: int, *, alerting: bool = False
) -> Forecasts:
    first, (windows, variables) = chosen[0][0], _gathered(chosen)
    names = [engine.entities.names[slot] for engine, slots in chosen for slot in slots.tolist()]
    series, rules = first.forecaster.describe(windows, variables), first.alarms.rules if alerting else {}
    queries, assessments = series.at_horizons(windows.origin, horizons), []
    asked = [questions(rule, series, windows.origin) for rule in rules.values()]
    answers = first.forecaster.answer(series, Queries.concat([queries, *asked]) if asked else queries)
    counts, done = [len(slots) for _, slots in chosen], len(queries.time)
    for (name, rule), own in zip(rules.items(), asked, strict=True):
        window, probability = chances(rule, own, answers.quantiles[done : (done := done + len(own.time))])
        everywhere, edges = np.zeros(len(names)), offsets(np.array(counts)).tolist()
        everywhere[window] = probability  # so an alert ends when its variable leaves the window
        raised = [
            engine.alarms.update(name, names[begin:end], windows.origin[begin:end], everywhere[begin:end])
            for (engine, _), begin, end in zip(chosen, edges, edges[1:], strict=False)
        ]
        last = series.features["last"][series.variable == own.variable[:1]] if len(window) else probability
        assessments.append(Assessment(name, window, last, np.concatenate(raised)[window]))
    return Forecasts(
        entities=names,
        origins=windows.origin,
        horizons=horizons,
        series=series,
        answers=answers.first(len(queries.time)),
        model=first.forecaster.name,
        offsets=np.repeat([engine.offset for engine, _ in chosen], counts),
        issued_at=now,
        waiting_since=np.concatenate([engine.entities.table["waiting"][slots] for engine, slots in chosen]),
        heard_at=np.concatenate([engine.entities.table["arrived"][slots] for engine, slots in chosen]),
        assessments=assessments,
    )


def _gathered(chosen: Sequence[tuple["Engine", Ints]]) -> tuple[Windows, Variables]:
    """Each Engine numbers variables in its own way."""
    parts = [engine.windows(slots) for engine, slots in chosen]
    if len(parts) == 1:
        return parts[0], copy(chosen[0][0].variables)
    names = tuple(dict.fromkeys(name for engine, _ in chosen for name in engine.variables.names))
    variables = _numbered(chosen[0][0].variables, names)
    for (engine, _), part in zip(chosen, parts, strict=True):
        if engine.variables.names != variables.names[: len(engine.variables)]:
            part.cells["variable"] = variables.find(engine.variables.names).take(part.cells["variable"])
    return Windows.concat(parts), variables


_numbered = lru_cache(16)(Variables.renamed)
