"""Replays readings through the engine in time order, with event time standing in for the wall clock."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from offbeat.learning.drift import Episode
from offbeat.learning.versions import Event
from offbeat.pipeline import Pipeline
from offbeat.report.chronicle import Chronicle
from offbeat.ticks import tick_period

OnProgress = Callable[[int, int], None]


def _period(column: str, length: int) -> pl.Expr:
    """The end of the period, open at its start, that holds each time."""
    return -(-pl.col(column).dt.epoch("us") // length) * length


def replay(
    pipeline: Pipeline,
    readings: pl.DataFrame,
    queries: pl.DataFrame | None = None,
    on_progress: OnProgress = lambda done, total: None,
    chronicle: Chronicle | None = None,
) -> Iterator[pl.DataFrame]:
    """From checked readings, gives the answers to `queries`, or else one forecast per changed entity and period.

    The replay goes a period at a time. Within one, entities advance in rounds, each up to its own next origin:
    entities do not affect each other, so any number of distinct origins costs few micro-batches. What is learned
    takes effect only between periods, so no forecast has learned from anything after its origin.
    """
    forecast = pipeline.settings.forecast
    length = min(tick_period(pipeline.settings), forecast.horizons[0] if queries is None else forecast.longest)
    readings = readings.sort("time", maintain_order=True)
    readings = readings.with_columns(period=_period("time", length))
    if queries is None:
        readings, asked = readings.with_columns(round=0), {}
    else:
        readings, queries = _in_rounds(readings, queries.with_columns(period=_period("origin", length)))
        asked = _steps(queries)
    fed, done, now = _steps(readings), 0, None
    for step in sorted(fed.keys() | asked.keys()):
        if step[0] != now:
            pipeline.learn()
        now, rows = step[0], readings[fed.get(step, slice(0))]
        applied = pipeline.apply(rows, now)
        if queries is None:
            yield from (forecasts.table() for forecasts in pipeline.forecasts(now, throttle=False))
        elif step in asked:
            yield pipeline.engine.answer(queries[asked[step]])
        done += len(rows)
        on_progress(done, len(readings))
        if chronicle:
            chronicle.note(pipeline.engine, applied, now, done / max(len(readings), 1))


def _in_rounds(readings: pl.DataFrame, queries: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Round r has each entity's readings up to its origin number r in the period, then that origin's queries."""
    queries = queries.with_columns(round=pl.col("origin").rank("dense").over("entity", "period").cast(pl.Int64) - 1)
    origins = queries.select("entity", "period", "origin", round=pl.col("round") + 1).unique().sort("origin")
    readings = (
        readings.with_row_index("place")
        .join_asof(
            origins,
            left_on="time",
            right_on="origin",
            by=["entity", "period"],
            allow_exact_matches=False,
            check_sortedness=False,
        )
        .with_columns(pl.col("round").fill_null(0))
    )
    return readings.sort("period", "round", "place"), queries.sort("period", "round", maintain_order=True)


def _steps(ordered: pl.DataFrame) -> dict[tuple[int, int], slice]:
    runs = ordered.group_by("period", "round", maintain_order=True).len()
    ends = np.cumsum(runs["len"].to_numpy()).tolist()
    return {
        (period, turn): slice(end - size, end) for (period, turn, size), end in zip(runs.iter_rows(), ends, strict=True)
    }


def summarise(pipeline: Pipeline) -> dict[str, Any]:
    scores = [
        {
            "variable": variable,
            "horizon": horizon,
            "count": int(tally.count),
            "mae": tally.mae,
            "relative_mae": tally.relative_mae,
            "coverage": tally.coverage,
            "brier_skill": tally.brier_skill,
        }
        for variable, horizon, tally in pipeline.scoreboard.tallies()
    ]
    return {
        "model": pipeline.engine.forecaster.name,
        "accepted": pipeline.accepted,
        "rejected": dict(sorted(pipeline.rejected.items())),
        "skipped": dict(sorted(pipeline.skipped.items())),
        "ambiguous_times": pipeline.ambiguous,
        "thinned": pipeline.thinned,
        "relative_mae": pipeline.scoreboard.relative_mae(),
        "decisions": Counter(item.action for item in pipeline.news if isinstance(item, Event)),
        "episodes": Counter(item.kind for item in pipeline.news if isinstance(item, Episode) and item.end is None),
        "scores": scores,
    }
