"""Replays readings through the engine in time order, with event time standing in for the wall clock."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from offbeat.arrays import NEVER
from offbeat.episodes import ENDED, Episode
from offbeat.learning.versions import Event
from offbeat.pipeline import Pipeline
from offbeat.report.chronicle import Chronicle
from offbeat.rules import unable_to_fire
from offbeat.scoreboard import Tally, coverage, relative_mae
from offbeat.scoring import stride
from offbeat.ticks import tick_period
from offbeat_connectors.files.spool import Spool
from offbeat_connectors.readings import READINGS, TIME

OnProgress = Callable[[int, int], None]
_TEXT = pl.String()
ALERT_TABLE = pl.Schema({"id": _TEXT, "rule": _TEXT, "entity": _TEXT, "start": TIME, "end": TIME, "cause": _TEXT})


def _period(column: str, length: int) -> pl.Expr:
    """The end of the period, open at its start, that holds each time."""
    return -(-pl.col(column).dt.epoch("us") // length) * length


def replay(
    pipeline: Pipeline,
    readings: pl.DataFrame | Spool,
    queries: pl.DataFrame | None = None,
    on_progress: OnProgress = lambda done, total: None,
    chronicle: Chronicle | None = None,
) -> Iterator[pl.DataFrame]:
    """From checked readings, gives the answers to `queries`, or else one forecast per changed entity and period.

    The replay goes a period at a time. Within one, entities advance in rounds, each up to its own next origin:
    entities do not affect each other, so any number of distinct origins costs few micro-batches. What is learned
    takes effect only between periods, so no forecast has learned from anything after its origin.
    """
    forecast, done, now = pipeline.settings.forecast, 0, None
    length = stride(forecast) if queries is None else min(tick_period(pipeline.settings), forecast.longest)
    blocks = (
        readings.in_time_order(length) if isinstance(readings, Spool) else [readings.sort("time", maintain_order=True)]
    )
    for period, rows, asked in _turns(blocks, queries, length):
        if period != now:
            pipeline.learn()
        applied = pipeline.apply(rows, now := period)
        if queries is None or pipeline.settings.alerts:
            for forecasts in pipeline.forecasts(now, throttle=False):
                if chronicle:
                    chronicle.note_forecasts(forecasts)
                if queries is None:
                    yield forecasts.table()
        if asked is not None:
            names = pl.Series(list(map(pipeline.intake.glossary.variable, asked["variable"])), dtype=pl.String)
            yield pipeline.engine.answer(asked.with_columns(variable=names)).with_columns(asked["variable"])
        done += len(rows)
        on_progress(done, len(readings))
        if chronicle:
            chronicle.note(pipeline.engine, applied, now, done / max(len(readings), 1))


def _turns(
    blocks: Iterable[pl.DataFrame], queries: pl.DataFrame | None, length: int
) -> Iterator[tuple[int, pl.DataFrame, pl.DataFrame | None]]:
    """The end of a period, some of its readings, and the queries to answer after them."""
    left = None if queries is None else queries.with_columns(period=_period("origin", length))
    for block in chain(blocks, [READINGS.to_frame()]):
        readings, asked, own = block.with_columns(period=_period("time", length), round=0), {}, None
        if left is not None:
            due = pl.col("period") <= (readings["period"].max() if len(readings) else -NEVER)
            (readings, own), left = _in_rounds(readings.drop("round"), left.filter(due)), left.filter(~due)
            asked = _steps(own)
        fed = _steps(readings)
        for step in sorted(fed.keys() | asked.keys()):
            yield (
                step[0],
                readings[fed.get(step, slice(0))],
                own[asked[step]] if own is not None and step in asked else None,
            )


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
    board, told = pipeline.scoreboard, episodes(pipeline)
    unusual = {(variable, horizon): tally for variable, horizon, tally in board.tallies(unusual=True)}
    scores = [
        {"variable": variable, "horizon": horizon, **_figures(tally), "brier_skill": tally.brier_skill}
        | {"unusual": _figures(unusual[variable, horizon]) if (variable, horizon) in unusual else None}
        for variable, horizon, tally in board.tallies()
    ]
    tails = board.headline(unusual=True)
    return {
        "model": pipeline.engine.forecaster.name,
        "accepted": pipeline.accepted,
        "rejected": dict(sorted(pipeline.rejected.items())),
        "skipped": dict(sorted(pipeline.skipped.items())),
        "ambiguous_times": pipeline.ambiguous,
        "thinned": pipeline.thinned,
        "doubted": pipeline.engine.doubted,
        "relative_mae": board.relative_mae(),
        "headline_variables": sorted(board.headline()),
        "unusual": {"relative_mae": relative_mae(tails), "coverage": coverage(tails)},
        "decisions": Counter(item.action for item in pipeline.news if isinstance(item, Event)),
        "episodes": Counter(one.kind for one in told),
        "rules_unable_to_fire": unable_to_fire(pipeline.settings, pipeline.engine.variables_read),
        "scores": scores,
    }


def episodes(pipeline: Pipeline) -> list[Episode]:
    """Each as it was last heard of. An entity that fell silent and never came back has ended, which is no episode."""
    latest = {item.id: item for item in pipeline.news if isinstance(item, Episode)}.values()
    return [one for one in latest if one.variable or (one.end is not None and one.cause != ENDED)]


def alert_table(pipeline: Pipeline) -> pl.DataFrame:
    alerts = [[getattr(one, name) for name in ALERT_TABLE] for one in episodes(pipeline) if one.rule]
    return pl.DataFrame(alerts, ALERT_TABLE, orient="row").sort("start", "rule", "entity")


def _figures(tally: Tally) -> dict[str, float | None]:
    return {"count": int(tally.count), "mae": tally.mae, "relative_mae": tally.relative_mae, "coverage": tally.coverage}
