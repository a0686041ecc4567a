"""Fills the report's template."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined

from offbeat.backtest import wording
from offbeat.backtest.findings import LEAST_SCORES, RIVALS, Findings, Row
from offbeat.backtest.outcomes import Outcomes
from offbeat.backtest.plot import Plot
from offbeat.backtest.summary import episodes_of
from offbeat.learning.versions import Event
from offbeat.pipeline import Pipeline
from offbeat.windows.variables import shortest_arc

MOST_VARIABLES, MOST_LISTED, MOST_DOTS = 16, 20, 400
SHOWN_LEADS = 3  # of history before an example's origin


def render(
    pipeline: Pipeline, findings: Findings | None, summary: Row, forecasts: pl.LazyFrame, outcomes: Outcomes, title: str
) -> str:
    environment = Environment(
        loader=PackageLoader("offbeat.backtest", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["percent"] = lambda share: f"{share:.0%}"
    settings, kinds, episodes = pipeline.settings, summary["variables"], episodes_of(pipeline)
    events = [item for item in pipeline.news if isinstance(item, Event)]
    persistence = findings.contrasts.get("persistence") if findings else None
    return environment.get_template("report.html").render(
        title=title,
        say=wording,
        found=findings,
        summary=summary,
        kinds=kinds,
        rivals=RIVALS,
        ratios=persistence.each if persistence else {},
        sides=Counter(own.side() for own in persistence.each.values()) if persistence else Counter(),
        shown=_shown(findings) if findings else [],
        interval=settings.forecast.interval,
        rules=pipeline.engine.alerts.rules,
        timeline=_timeline(findings.timeline, settings.forecast.interval) if findings else None,
        drifts=[episode for episode in episodes if episode.entity is None],
        faults=[episode for episode in episodes if episode.entity is not None],
        changes=[event for event in events if event.action in ("promoted", "rolled back", "failed")],
        learning=settings.learning.enabled,
        examples=[
            _drawn(own, settings.variable(own["variable"]), kinds[own["variable"]]["turn"], forecasts, outcomes)
            for own in (findings.examples if findings else ())
        ],
        most_listed=MOST_LISTED,
        least_scores=LEAST_SCORES,
    )


def _shown(findings: Findings) -> list[Row]:
    """Worst first, but one with few scores, whose figure is mostly luck, never takes the place of one with many."""
    return sorted(findings.variables, key=lambda own: own["scores"] < LEAST_SCORES)[:MOST_VARIABLES]


def _timeline(steps: pl.DataFrame, interval: float) -> dict[str, Any] | None:
    if len(steps) < 2:
        return None
    times, ratios, coverages = (steps[name].to_numpy() for name in ("time", "ratio", "coverage"))
    return {
        "times": times,
        "ratios": 100 * ratios,
        "coverages": 100 * coverages,
        "error": Plot.around(200, times, [*100 * ratios, 100]),
        "coverage": Plot.around(110, times, [*100 * coverages, 100 * interval - 5, 100 * interval + 5]),
    }


def _drawn(example: Row, variable: str, turn: float | None, forecasts: pl.LazyFrame, outcomes: Outcomes) -> Row:
    origin, keys = example["origin"], {name: example[name] for name in ("entity", "origin", "variable")}
    own = forecasts.with_columns(pl.col("origin", "time").dt.epoch("us")).filter(**keys).drop_nulls("value")
    made = own.unique("time", keep="last").sort("time").collect()
    times, value, lower, upper = (made[name].to_numpy() for name in ("time", "value", "lower", "upper"))
    since, until = origin - SHOWN_LEADS * (lead := int(times[-1]) - origin), origin + lead * 5 // 4
    readings = outcomes.readings(since, until, entity=example["entity"], variable=variable)
    kept = (pl.int_range(pl.len()) % (len(readings) // MOST_DOTS + 1) == 0) | (pl.col("value") == example["actual"])
    seen, values = (readings.filter(kept)[name].to_numpy() for name in ("time", "value"))
    if turn:  # drawn unwrapped, so that crossing north is not a leap
        circle = np.array(turn)
        centre, whole = value[0] + shortest_arc(value - value[0], circle), upper - lower >= turn
        lower = centre - np.where(whole, turn / 2, (value - lower) % turn)
        upper = centre + np.where(whole, turn / 2, (upper - value) % turn)
        value, values = centre, value[0] + shortest_arc(values - value[0], circle)
    plot = Plot.around(170, [since, until], [*values, *lower, *upper])
    return example | {
        "plot": plot,
        "dots": list(zip(plot.x(seen), plot.y(values), seen > origin, strict=True)),
        "bars": list(zip(plot.x(times), *map(plot.y, (value, lower, upper)), strict=True))[:: len(times) // 24 + 1],
        "line": plot.points(times, value),
    }
