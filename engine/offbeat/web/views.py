"""What the page shows of Engines, as plain data. Times are seconds since 1970."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from offbeat.base.arrays import NEVER, Floats, Ints
from offbeat.base.durations import SECOND, format_duration
from offbeat.base.episodes import Episode
from offbeat.engine.engine import Engine
from offbeat.features.counters import rises
from offbeat.windows.variables import COUNTER, KINDS

CURVE_POINTS = 16
MAX_DOTS = 1500  # per variable
MAX_VARIABLES = 100  # of one entity: those with the most readings


def alert(episode: Episode) -> dict[str, Any]:
    return episode.message() | {"start": episode.start / SECOND, "end": episode.end and episode.end / SECOND}


def urgency(shown: dict[str, Any]) -> tuple[bool, float]:
    return shown["kind"] != "forecast", -shown["start"]


def rank(row: dict[str, Any]) -> tuple[int, str]:
    return -row["attention"], row["entity"]


class Roster:
    """A copy of the Engines' entities, quick to make, so that searching and sorting do not hold them up."""

    def __init__(self, engines: Sequence[Engine], now: int) -> None:
        self._parts = [(list(engine.entities.names), engine.entities.table.copy()) for engine in engines]
        self._alerts = [episode for engine in engines for episode in engine.alerts.episodes()]
        self._now, self._patience = now, engines[0].settings.forecast.longest if engines else 0

    def first(self, search: str, count: int, faults: Iterable[Episode]) -> dict[str, Any]:
        """Those with forecast alerts come first, then those with failed sensors, then stale ones."""
        troubles, wanted, found = defaultdict(list), search.casefold(), []
        for episode in (*self._alerts, *faults):
            troubles[episode.entity].append(episode)
        for names, table in self._parts:
            for name, clock, heard in zip(names, table["clock"].tolist(), table["arrived"].tolist(), strict=True):
                if clock != NEVER and wanted in name.casefold():
                    own, stale = troubles.get(name, ()), self._now - heard > self._patience
                    attention = (
                        4 * any(one.rule for one in own) + 2 * any(one.variable for one in own) + stale
                        if own
                        else stale
                    )
                    found.append((-attention, name, clock, heard, stale))
        rows = [
            {"entity": name, "attention": -order, "origin": clock / SECOND, "age": (self._now - heard) / SECOND}
            | {"stale": stale, "alerts": [alert(episode) for episode in troubles.get(name, ())][:10]}
            for order, name, clock, heard, stale in heapq.nsmallest(count, found)
        ]
        return {"total": len(found), "entities": rows}


def entity(engine: Engine, now: int, name: str, horizon: int) -> dict[str, Any] | None:
    """Its readings, its forecast as a curve and at `horizon`, and its earlier forecasts at each configured horizon."""
    forecast, variables = engine.settings.forecast, engine.variables
    leads = sorted({horizon, *(forecast.longest * step // CURVE_POINTS for step in range(1, CURVE_POINTS + 1))})
    if (found := engine.peek(name, leads, now)) is None:
        return None
    slots, origin = np.array([engine.entities.slots[name]]), int(found.origins[0])
    cells, series, pending = engine.windows(slots).cells, found.series, engine.scorer.pending.of(slots)[0]
    earlier = [engine.recent.of(int(engine.entities.table["key"][slots[0]])), pending]
    shown, doubted = [], {place: value for place, _, value in series.newest_doubted().tolist()}
    published = np.flatnonzero(variables.published[series.variable])
    for place in np.sort(
        published[np.argsort(-series.features["count"][published], kind="stable")[:MAX_VARIABLES]]
    ).tolist():
        number, span = int(series.variable[place]), slice(place * len(leads), (place + 1) * len(leads))
        time, value = (cells[column][cells["variable"] == number] for column in ("time", "value"))
        if variables.kind[number] == COUNTER:
            time, value = time[1:], rises(time, value, variables.max_rate[number])[1:]
        every, past = len(time) // MAX_DOTS + 1, {}
        for index, lead in enumerate(forecast.horizons):
            own = [rows[(rows["variable"] == number) & (rows["horizon"] == index)] for rows in earlier]
            columns = [np.concatenate([rows[column] for rows in own]) for column in ("time", "value", "lower", "upper")]
            order = np.unique(columns[0], return_index=True)[1]
            order = order[(origin - forecast.lookback < columns[0][order]) & (columns[0][order] <= origin)]
            past[format_duration(lead)] = _curve(*(column[order] for column in columns))
        answers = (column[span] for column in (found.answers.value, found.answers.lower, found.answers.upper))
        shown.append(
            {
                "name": variables.names[number],
                "unit": variables.unit(variables.names[number]),
                "kind": list(KINDS)[variables.kind[number]],
                "stale": bool(found.stale[place]),
                "last_seen": int(series.time[series.start[place + 1] - 1]) / SECOND,
                "doubted": doubted.get(place),
                "turn": float(variables.turn[number]),
                "readings": {"time": (time[::-every][::-1] / SECOND).tolist(), "value": value[::-every][::-1].tolist()},
                "forecast": _curve(origin + np.array(leads), *answers),
                "earlier": past,
                "thresholds": [
                    rule.threshold for rule in engine.alerts.rules.values() if rule.variable == variables.names[number]
                ],
            }
        )
    age = now - int(found.heard_at[0])
    return {
        "entity": name,
        "origin": origin / SECOND,
        "age": max(age, 0) / SECOND,
        "stale": age > forecast.longest,
        "model": found.model,
        "lookback": forecast.lookback / SECOND,
        "horizon": format_duration(horizon),
        "at": leads.index(horizon),
        "interval": forecast.interval,
        "variables": sorted(shown, key=lambda one: (not one["thresholds"], one["name"].casefold())),
        "omitted": len(published) - len(shown),
        "alerts": list(map(alert, engine.alerts.episodes(name))),
    }


def _curve(time: Ints, value: Floats, lower: Floats, upper: Floats) -> dict[str, list[float]]:
    return {"time": (time / SECOND).tolist(), "value": value.tolist(), "lower": lower.tolist(), "upper": upper.tolist()}
