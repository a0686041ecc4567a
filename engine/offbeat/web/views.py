"""What the page shows of one entity, as plain data. Times are seconds since 1970."""

from typing import Any

import numpy as np

from offbeat.base.arrays import NEVER, Floats, Ints, Records
from offbeat.base.durations import SECOND, format_duration
from offbeat.base.episodes import Episode
from offbeat.engine.engine import Engine
from offbeat.features.counters import rises
from offbeat.forecasting.forecasts import Description
from offbeat.settings import VariableSettings
from offbeat.windows.variables import COUNTER, KINDS, Variables

CURVE_POINTS = 16
MAX_DOTS = 1500  # per variable
MAX_VARIABLES = 100  # of one entity: those with the most readings


def alert(episode: Episode) -> dict[str, Any]:
    times = {name: getattr(episode, name) for name in ("start", "end", "crossing_at", "issued_at", "silenced_until")}
    return episode.message() | {name: None if time is None else time / SECOND for name, time in times.items()}


def live_alerts(engine: Engine, entity: str | None = None) -> list[Episode]:
    """Returns the open alerts that need attention now, which historic ones do not."""
    return [episode for episode in engine.alerts.episodes(entity) if not episode.historic]


def readings_of(
    variables: Variables, number: int, cells: Records, about: Description
) -> tuple[dict[str, Any], Ints, Floats]:
    """What a variable is, and its times and values. A counter's are its rises."""
    name, own = variables.names[number], cells["variable"] == number
    time, value = cells["time"][own], cells["value"][own]
    if variables.kind[number] == COUNTER:
        time, value = time[1:], rises(time, value, variables.max_rate[number])[1:]
    unit, kind = variables.unit(name) or about.units.get(name), list(KINDS)[variables.kind[number]]
    return {"name": name, "unit": unit, "kind": kind, "turn": float(variables.turn[number])}, time, value


def entity(engine: Engine, now: int, name: str, horizon: int) -> dict[str, Any] | None:
    """Its readings, its forecast as a curve and at `horizon`, and its earlier forecasts at each configured horizon."""
    forecast, variables = engine.settings.forecast, engine.variables
    leads = sorted({horizon, *(forecast.longest * step // CURVE_POINTS for step in range(1, CURVE_POINTS + 1))})
    if (found := engine.peek(name, leads, now)) is None:
        return None
    slots, origin, about = np.array([engine.entities.slots[name]]), int(found.origins[0]), engine.description(name)
    cells, series, answers, at = engine.windows(slots).cells, found.series, found.answers, leads.index(horizon)
    earlier = [engine.recent.of(int(engine.entities.table["key"][slots[0]])), engine.scorer.pending.of(slots)[0]]
    outside = engine.forecaster.beside(series, series.at_horizons(found.origins, found.horizons), answers)["outside"]
    shown, doubted = [], {place: value for place, _, value in series.newest_doubted().tolist()}
    published = np.flatnonzero(variables.published[series.variable])
    busiest = published[np.argsort(-series.features["count"][published], kind="stable")[:MAX_VARIABLES]]
    for place in np.sort(busiest).tolist():
        number, span = int(series.variable[place]), slice(place * len(leads), (place + 1) * len(leads))
        own, time, value = readings_of(variables, number, cells, about)
        every, spans = len(time) // MAX_DOTS + 1, zip(found.spans, answers.spans[span][at].tolist(), strict=True)
        rules = [
            key for key, rule in engine.alerts.rules.items() if rule.variable == own["name"] and not rule.silent_for
        ]
        thresholds = [engine.alerts.threshold(rule, name) for rule in rules]
        own |= {
            "derived": engine.settings.variables.get(own["name"], VariableSettings()).derive,
            "stale": bool(found.stale[place]),
            "last_seen": int(series.time[series.start[place + 1] - 1]) / SECOND,
            "doubted": doubted.get(place),
            "period": float(np.median(np.diff(time))) / SECOND if len(time) > 1 else None,
            "readings": {"time": (time[::-every][::-1] / SECOND).tolist(), "value": value[::-every][::-1].tolist()},
            "forecast": _curve(origin + np.array(leads), answers.value[span], answers.lower[span], answers.upper[span]),
            "chance": _nullable(answers.chance[span]),
            "outside": _nullable(outside[span]),
            "spans": {key: numbers for key, numbers in spans if not np.isnan(numbers[0])},
            "earlier": {
                format_duration(lead): _scored(earlier, number, index, origin - forecast.lookback, origin)
                for index, lead in enumerate(forecast.horizons)
            },
            "thresholds": [threshold for threshold in thresholds if threshold is not None],
        }
        shown.append(own)
    age, closed = now - int(found.heard_at[0]), int(engine.entities.table["closed"][slots[0]])
    return {
        "entity": name,
        "label": about.label,
        "ward": about.ward,
        "bed": about.bed,
        "now": now / SECOND,
        "origin": origin / SECOND,
        "closed": None if closed == NEVER else closed / SECOND,
        "age": max(age, 0) / SECOND,
        "stale": age > forecast.longest,
        "behind": now - origin - min(age, 2 * int(engine.entities.table["gap"][slots[0]])) > forecast.horizons[0],
        "model": found.model,
        "lookback": forecast.lookback / SECOND,
        "horizon": format_duration(horizon),
        "at": at,
        "interval": forecast.interval,
        "variables": sorted(shown, key=lambda one: (not one["thresholds"], one["name"].casefold())),
        "omitted": len(published) - len(shown),
        "alerts": list(map(alert, live_alerts(engine, name))),
        "historic": [alert(one) for one in engine.alerts.episodes(name) if one.historic],
    }


def _scored(parts: list[Records], variable: int, horizon: int, since: int, until: int) -> dict[str, list[float]]:
    own = [rows[(rows["variable"] == variable) & (rows["horizon"] == horizon)] for rows in parts]
    columns = [np.concatenate([rows[column] for rows in own]) for column in ("time", "value", "lower", "upper")]
    order = np.unique(columns[0], return_index=True)[1]
    order = order[(since < columns[0][order]) & (columns[0][order] <= until)]
    return _curve(*(column[order] for column in columns))


def _nullable(numbers: Floats) -> list[float | None]:
    return [None if np.isnan(number) else number for number in numbers.tolist()]


def _curve(time: Ints, value: Floats, lower: Floats, upper: Floats) -> dict[str, list[float]]:
    return {"time": (time / SECOND).tolist(), "value": value.tolist(), "lower": lower.tolist(), "upper": upper.tolist()}
