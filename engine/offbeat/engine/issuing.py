"""Forecasts for the entities of several Engines in one pass, since under light load a pass's cost is mostly fixed."""

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from math import isfinite

import numpy as np

from offbeat.alerts.watch import Outlook
from offbeat.base.arrays import Ints, Records, joined
from offbeat.engine.stores import Stores
from offbeat.features.series import Queries
from offbeat.forecasting.forecasts import Description, Forecasts
from offbeat.forecasting.novelty import stale
from offbeat.forecasting.spans import nest
from offbeat.monitoring.chances import outlook, questions
from offbeat.windows.clock_rules import TOO_FAST
from offbeat.windows.entities import ENTITY
from offbeat.windows.grid import CONSTANTS, Windows
from offbeat.windows.variables import Variables


def issue(engines: Sequence[Stores], now: int, *, throttle: bool = True) -> Forecasts | None:
    """For changed entities, each Engine's longest waiting first. They must share their settings and forecaster."""
    for engine in engines:
        engine.wake(now)
    # Their forecasts are not published again, but a new model may see a danger that the last did not.
    if unjudged := [(engine, slots) for engine in engines if len(slots := engine.agenda.take_unjudged(len(engines)))]:
        forecasts_of(unjudged, (), now, alerting=True)
    due = [
        (engine, slots)
        for engine in engines
        if len(slots := engine.agenda.take_due(now, len(engines), throttle=throttle))
    ]
    if not due:
        return None
    forecasts = forecasts_of(due, engines[0].settings.forecast.horizons, now, alerting=True)
    first = 0
    for engine, slots in due:
        engine.entities.mark_issued(slots, now)
        engine.scorer.note_published(slots, first, forecasts.origins, forecasts.series, forecasts.answers)
        engine.doubted += forecasts.series.count_doubted(slots, engine.entities.table["doubted"], first)
        first += len(slots)
    return forecasts


def forecasts_of(
    chosen: Sequence[tuple[Stores, Ints]], horizons: tuple[int, ...], now: int, *, alerting: bool = False
) -> Forecasts:
    first, (windows, variables) = chosen[0][0], _gathered(chosen)
    names = [engine.entities.names[slot] for engine, slots in chosen for slot in slots.tolist()]
    series = first.forecaster.describe(windows, variables)
    rules = {name: rule for name, rule in first.alerts.rules.items() if alerting and not rule.silent_for}
    homes = [engine for engine, slots in chosen for _ in slots] if first.alerts.rules else []
    queries = series.at_horizons(windows.origin, horizons)
    asked = [questions(rule, series, windows.origin) for rule in rules.values()]
    counts, done, forecaster = [len(slots) for _, slots in chosen], len(queries.time), first.forecaster
    answers = forecaster.answer(series, Queries.concat([queries, *asked]) if asked else queries, spanned=done)
    if done:
        nest(answers.spans[:done], forecaster.spans, len(horizons))
    for (name, rule), own in zip(rules.items(), asked, strict=True):
        quantiles = answers.quantiles[done : (done := done + len(own.time))]
        thresholds = np.concatenate([engine.thresholds(name, slots) for engine, slots in chosen])
        window, found = outlook(rule, series, own, quantiles, thresholds, forecaster.calibration)
        for home, entity, foreseen in zip(homes, names, _outlooks(windows.origin, window, found), strict=True):
            home.alerts.foresee(name, entity, foreseen, now)
    table = joined([engine.entities.table.take(slots) for engine, slots in chosen], ENTITY)
    # A station that uploads in batches is not silent between them.
    unheard = (now - table["arrived"] - 2 * table["lull"]).clip(0)
    # Nor are the other devices, when one that is a little fast has moved the clock on.
    lead = windows.origin - table["arrived"]
    unheard -= np.where(lead <= TOO_FAST, lead.clip(0), 0)
    silence = (windows.origin + unheard)[series.window] - series.time[series.start[1:] - 1]
    descriptions: dict[str, Description] = {}
    for engine, slots in chosen:
        descriptions |= engine.describe([engine.entities.names[slot] for slot in slots.tolist()])
    return Forecasts(
        entities=names,
        origins=windows.origin,
        horizons=horizons,
        series=series,
        answers=answers.first(len(queries.time)),
        spans=tuple(forecaster.spans),
        model=forecaster.name,
        offsets=np.repeat([engine.offset for engine, _ in chosen], counts),
        issued_at=now,
        waiting_since=table["waiting"],
        heard_at=table["arrived"],
        stale=stale(series, silence, first.settings.forecast.longest),
        alerts={name: told for name, home in zip(names, homes, strict=False) if (told := home.alerts.episodes(name))},
        descriptions=descriptions,
    )


def _outlooks(origins: Ints, windows: Ints, found: Records) -> list[Outlook]:
    """Returns one for every window, given the OUTLOOK records of those that have the rule's variable."""
    outlooks = list(map(Outlook, origins.tolist()))
    for window, (chance, extreme, crossing) in zip(windows.tolist(), found.tolist(), strict=True):
        if isfinite(chance) and isfinite(extreme):
            outlooks[window] = Outlook(outlooks[window].origin, chance, extreme, crossing)
    return outlooks


def _gathered(chosen: Sequence[tuple[Stores, Ints]]) -> tuple[Windows, Variables]:
    """Each Engine numbers variables in its own way."""
    parts = [engine.outside.around(engine.windows(slots), slots) for engine, slots in chosen]
    if len(parts) == 1:
        return parts[0], copy(chosen[0][0].variables)
    names = tuple(dict.fromkeys(name for engine, _ in chosen for name in engine.variables.names))
    variables = _numbered(chosen[0][0].variables, names)
    for (engine, _), part in zip(chosen, parts, strict=True):
        if engine.variables.names != variables.names[: len(engine.variables)]:
            for rows in (
                part.cells,
                part.memory,
                *(runs.rows for name, runs in part.outside.items() if name != CONSTANTS),
            ):
                rows["variable"] = variables.find(engine.variables.names).take(rows["variable"])
    return Windows.concat(parts), variables


_numbered = lru_cache(16)(Variables.renamed)
