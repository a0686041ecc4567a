"""The page's lists of entities: those that need attention, and all of them. Times are seconds since 1970."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER
from offbeat.base.durations import SECOND
from offbeat.base.episodes import Episode
from offbeat.engine.engine import Engine
from offbeat.web.views import alert, live_alerts, readings_of
from offbeat_connectors.readings import IN

MOST_VALUES, MOST_FAULTS, MOST_PLACES = 4, 10, 1000
STALE, FAULTY = 1, 2  # and above those, an alert by its severity
SEVERITIES = {"info": 3, "warning": 5, "critical": 7}
_BED = r"\bbed +"  # joined to its number, which alone would be found in many a name
Row = dict[str, Any]


def urgency(episode: Episode) -> float:
    """What has happened comes before what is likely to, and that by its chance."""
    if not episode.rule:
        return FAULTY if episode.variable else 0
    happened = episode.cause in ("reading", "silence")
    return SEVERITIES[episode.severity or "warning"] + (1.5 if happened else episode.chance or 0)


class Roster:
    """A copy of the Engines' entities, quick to make, so that searching and sorting do not hold them up."""

    def __init__(self, engines: Sequence[Engine], now: int, search: str) -> None:
        self._parts = [(list(engine.entities.names), engine.entities.table.copy()) for engine in engines]
        self._alerts = [episode for engine in engines for episode in live_alerts(engine)]
        self._now, self._patience = now, engines[0].settings.forecast.longest if engines else 0
        self._lookback = engines[0].settings.forecast.lookback if engines else 0
        self._search = re.sub(_BED, "bed", search.lower().replace(",", " ")).split()
        self._table = engines[0].outside.table.rows if engines else pl.DataFrame()
        self._locations = [dict(engine.stays.locations) for engine in engines] if self._search else []

    def lists(self, count: int, urgent: int, faults: Iterable[Episode]) -> Row:
        """So many of those that the search finds, and of those that need attention, which no search hides."""
        faulty, worst = defaultdict(list), dict[str | None, float]()
        for episode in (*self._alerts, *faults):
            worst[episode.entity] = max(worst.get(episode.entity, 0.0), float(urgency(episode)))
            if episode.variable and not episode.rule:
                faulty[episode.entity].append(episode)
        entity = pl.col("entity")
        historic = pl.col("arrived") - pl.col("clock") >= self._lookback  # its newest reading was old when it came
        stale = (self._now - pl.col("arrived") > self._patience) & ~historic
        # Beside the others, since a feed that is late as a whole has a banner of its own.
        behind = pl.col("clock").max().clip(upper_bound=self._now) - pl.col("clock") > self._patience
        behind &= ~historic
        rows = self._rows().select(
            "entity",
            # So that bed3 comes before bed10.
            order=entity.str.to_lowercase()
            .str.replace_all(r"\d+", "0" * 20 + "$0")
            .str.replace_all(r"0*(\d{20})", "$1"),
            attention=pl.max_horizontal(
                entity.replace_strict(worst, default=0, return_dtype=pl.Float64), (stale | behind) * STALE
            ),
            origin=pl.col("clock") / SECOND,
            age=(self._now - pl.col("arrived")) / SECOND,
            stale=stale,
            behind=behind & ~stale,
            historic=historic,
        )
        ranked, found = rows.sort(-pl.col("attention"), "order", "entity"), self._found(rows)
        needing = ranked.filter(pl.col("attention") > 0)
        listed = {"attention": needing.head(urgent), "entities": found.sort("order", "entity").head(count)}
        places = []
        if "latitude" in self._table.columns:
            placed = ranked.join(self._table.select("entity", "latitude", "longitude"), "entity", maintain_order="left")
            places = (
                placed.select("entity", "attention", "latitude", "longitude").drop_nulls().head(MOST_PLACES).to_dicts()
            )
        counts = {"total": len(found), "needing": len(needing), "historic": rows["historic"].sum()}
        return (
            counts
            | {"now": self._now / SECOND, "places": places}
            | {
                name: [
                    row | {"faults": list(map(alert, faulty.get(row["entity"], [])[:MOST_FAULTS]))}
                    for row in own.to_dicts()
                ]
                for name, own in listed.items()
            }
        )

    def _rows(self) -> pl.DataFrame:
        schema = {"entity": pl.String, "clock": pl.Int64, "arrived": pl.Int64}
        parts = [
            pl.DataFrame(
                [names, *(table[name][: len(names)].copy() for name in ("clock", "arrived"))], schema, orient="col"
            )
            for names, table in self._parts
        ]
        return pl.concat([pl.DataFrame(schema=schema), *parts]).filter(pl.col("clock") != NEVER)

    def _found(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Each word must be in an entity's name, label, ward or bed."""
        if not self._search:
            return rows
        moved = {name: own.detail for locations in self._locations for name, own in locations.items()}
        known = [name for name in ("entity", "label", "ward", "bed") if name in self._table.columns]
        about = rows.join(self._table.select(known), "entity", "left", maintain_order="left") if known else rows
        ward, bed = (pl.col(name) if name in known else pl.lit(None, pl.String) for name in ("ward", "bed"))
        place = pl.concat_str(ward, IN + bed, ignore_nulls=True)
        place = pl.coalesce(pl.col("entity").replace_strict(moved, default=None, return_dtype=pl.String), place)
        place = place.str.replace(f"{IN}(.)", " bed$1")
        text = pl.concat_str("entity", *{"label"} & {*known}, place, separator=" ", ignore_nulls=True)
        text = text.str.to_lowercase().str.replace_all(_BED, "bed")
        return about.filter(text.str.contains(word, literal=True) for word in self._search).select(rows.columns)


def details(engines: Sequence[Engine], now: int, names: Iterable[str]) -> dict[str, Row]:
    """Where each one is, and its present values, first those that rules watch, with its alerts at the same moment."""
    found: dict[str, Row] = {}
    for engine in engines:
        variables, watched = engine.variables, {rule.variable for rule in engine.alerts.rules.values()}
        for name in filter(engine.entities.has_window, names):
            slots = np.array([engine.entities.slots[name]])
            cells, about = engine.windows(slots).cells, engine.description(name)
            counts = np.bincount(cells["variable"], minlength=len(variables)) * variables.published
            shown = sorted(
                np.flatnonzero(counts).tolist(),
                key=lambda number: (variables.names[number] not in watched, variables.derived[number], -counts[number]),
            )
            values = []
            for number in shown[:MOST_VALUES]:
                series, time, value = readings_of(variables, number, cells, about)
                values += [series | {"time": time[-1] / SECOND, "value": value[-1]}] if len(time) else []
            values.sort(key=lambda own: (own["name"] not in watched, own["name"].casefold()))
            found[name] = {"label": about.label, "ward": about.ward, "bed": about.bed, "values": values}
            found[name]["alerts"] = list(map(alert, sorted(live_alerts(engine, name), key=urgency, reverse=True)))
    return found
