"""Fills the report's template."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined

from offbeat.backtest.plot import Plot
from offbeat.backtest.recorder import BacktestRecorder, Example
from offbeat.backtest.summary import episodes_of
from offbeat.base.durations import format_duration, to_datetime
from offbeat.features.counters import rises
from offbeat.learning.versions import Event
from offbeat.monitoring.rules import unable_to_fire
from offbeat.monitoring.scoreboard import coverage
from offbeat.pipeline import Pipeline
from offbeat.windows.variables import COUNTER, shortest_arc
from offbeat_connectors.readings import SET

MAX_LISTED = 200
MAX_DOTS = 400
SHOWN_HORIZONS = 4  # of history before an example's origin


def render(
    pipeline: Pipeline, recorder: BacktestRecorder, readings: pl.LazyFrame, rules: dict[str, Any], title: str
) -> str:
    """`readings` are the checked ones, as a Spool has them, for drawing under the examples."""
    environment = Environment(
        loader=PackageLoader("offbeat.backtest", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["when"] = lambda time: f"{to_datetime(int(time)):%Y-%m-%d %H:%M}"
    forecast, board = pipeline.settings.forecast, pipeline.scoreboard
    tallies: dict[str, dict[str, Any]] = {}
    for variable, horizon, tally in board.tallies():
        tallies.setdefault(
            variable, {"all": board.overall(variable), "unusual": board.overall(variable, unusual=True)}
        )[horizon] = tally
    episodes, leading = episodes_of(pipeline), board.headline()
    events = [item for item in pipeline.news if isinstance(item, Event)]
    times, ratios, coverages = recorder.timeline(leading)
    timeline = len(times) > 1 and {
        "times": times,
        "ratios": ratios,
        "coverages": coverages,
        "error": Plot.around(1000, 280, times, [*ratios, 1]),
        "coverage": Plot.around(1000, 150, times, [*coverages, forecast.interval - 0.05, forecast.interval + 0.05]),
    }
    return environment.get_template("report.html").render(
        title=title,
        pipeline=pipeline,
        relative_mae=board.relative_mae(),
        coverage=coverage(leading),
        leading=leading,
        unable=unable_to_fire(pipeline.settings, pipeline.engine.variables_read),
        interval=forecast.interval,
        horizons=[format_duration(horizon) for horizon in forecast.horizons],
        tallies=tallies,
        timeline=timeline,
        drifts=[episode for episode in episodes if episode.entity is None],
        faults=[episode for episode in episodes if episode.entity is not None and not episode.rule],
        rules=rules,
        changes=[event for event in events if event.action in ("promoted", "rolled back", "failed")],
        decisions=Counter(event.action for event in events),
        examples=[_drawn(example, readings) for example in recorder.examples],
        max_listed=MAX_LISTED,
    )


def _drawn(example: Example, readings: pl.LazyFrame) -> dict[str, Any]:
    forecasts = example.forecasts
    variables, number = forecasts.series.variables, forecasts.series.variable[example.place]
    origin, longest = int(forecasts.origins[0]), forecasts.horizons[-1]
    own = (
        readings.filter(entity=forecasts.entities[0], variable=variables.names[number])
        .sort("place")
        .select("value", "action", time=pl.col("time").dt.epoch("us"))
        .filter(pl.col("time").is_between(origin - SHOWN_HORIZONS * longest, origin + longest))
        .unique("time", keep="last")
        .filter(action=SET)
        .sort("time")
        .collect()
    )
    seen, values = own["time"].to_numpy(writable=True), own["value"].to_numpy(writable=True)
    if variables.kind[number] == COUNTER:
        seen, values = seen[1:], rises(seen, values, variables.max_rate[number])[1:]
    value, lower, upper = (
        column.reshape(-1, len(forecasts.horizons))[example.place]
        for column in (forecasts.answers.value, forecasts.answers.lower, forecasts.answers.upper)
    )
    if turn := variables.turn[number]:  # drawn unwrapped, so that crossing north is not a leap
        centre = value[0] + shortest_arc(value - value[0], turn)
        lower, upper = centre - (value - lower) % turn, centre + (upper - value) % turn
        value, values = centre, value[0] + shortest_arc(values - value[0], turn)
    times, every = origin + np.array(forecasts.horizons), len(seen) // MAX_DOTS + 1
    plot = Plot.around(490, 230, [*seen, origin, *times], [*values, *lower, *upper])
    return {
        "entity": forecasts.entities[0],
        "variable": variables.names[number],
        "model": forecasts.model,
        "origin": origin,
        "plot": plot,
        "dots": list(zip(plot.x(seen[::every]), plot.y(values[::every]), seen[::every] > origin, strict=True)),
        "line": plot.points(times, value),
        "band": plot.points([*times, *times[::-1]], [*upper, *lower[::-1]]),
    }
