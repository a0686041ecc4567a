"""Runs readings through the engine in order of arrival, with event time standing in for the wall clock."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import polars as pl

from offbeat.backtest.recorder import BacktestRecorder
from offbeat.base.arrays import NEVER
from offbeat.monitoring.scoring import stride
from offbeat.pipeline import Pipeline
from offbeat.settings import Settings
from offbeat.windows.ticks import tick_period
from offbeat_connectors.files.spool import Spool, with_arrival
from offbeat_connectors.readings import READINGS

OnProgress = Callable[[int, int], None]


def _period(column: str, length: int) -> pl.Expr:
    """The end of the period, open at its start, that holds each time."""
    return -(-pl.col(column).dt.epoch("us") // length) * length


def run_backtest(
    pipeline: Pipeline,
    readings: pl.DataFrame | Spool,
    queries: pl.DataFrame | None = None,
    on_progress: OnProgress = lambda done, total: None,
    recorder: BacktestRecorder | None = None,
) -> Iterator[pl.DataFrame]:
    """From checked readings, gives the answers to `queries`, or else one forecast per changed entity and period.

    It goes a period at a time. Within one, entities advance in rounds, each up to its own next origin, so any number
    of distinct origins costs few micro-batches. With neighbours, they advance together. What is learned takes effect
    only between periods, so no forecast has learned from anything after its origin. With a `recorder`, forecasts
    have the columns BESIDE, and `model`.
    """
    forecast, done, now = pipeline.settings.forecast, 0, None
    length = stride(forecast) if queries is None else min(tick_period(pipeline.settings), forecast.longest)
    if isinstance(readings, Spool):
        blocks: Iterable[pl.DataFrame] = readings.in_order_of_arrival(length)
    else:
        blocks = [with_arrival(readings).sort("arrival", maintain_order=True)]

    def named(table: pl.DataFrame) -> pl.DataFrame:
        return table.with_columns(model=pl.lit(pipeline.engine.forecaster.name)) if recorder else table

    for period, rows, asked in _turns(blocks, queries, length, pipeline.settings):
        if period != now:
            pipeline.learn()
        if recorder:
            recorder.begin_step(rows, period)
        pipeline.apply(rows, now := period)
        if queries is None or pipeline.settings.alerts:
            for forecasts in pipeline.forecasts(now, throttle=False):
                if queries is None:
                    series, forecaster = forecasts.series, pipeline.engine.forecaster
                    at = series.at_horizons(forecasts.origins, forecasts.horizons)
                    yield named(forecasts.table(**forecaster.beside(series, at, forecasts.answers) if recorder else {}))
        if asked is not None:
            names = pl.Series(list(map(pipeline.intake.normaliser.variable, asked["variable"])), dtype=pl.String)
            answers = pipeline.engine.answer(asked.with_columns(variable=names), beside=recorder is not None)
            yield named(answers.with_columns(asked["variable"]))
        done += len(rows)
        on_progress(done, len(readings))


def _turns(
    blocks: Iterable[pl.DataFrame], queries: pl.DataFrame | None, length: int, settings: Settings
) -> Iterator[tuple[int, pl.DataFrame, pl.DataFrame | None]]:
    """The end of a period, some of its readings, and the queries to answer after them."""
    left = None if queries is None else queries.with_columns(period=_period("origin", length))
    for block in chain(blocks, [with_arrival(READINGS.to_frame())]):
        readings, asked, own = block.with_columns(period=_period("arrival", length), round=0), {}, None
        if left is not None:
            due = pl.col("period") <= (readings["period"].max() if len(readings) else -NEVER)
            (readings, own), left = _in_rounds(readings.drop("round"), left.filter(due), settings), left.filter(~due)
            asked = _steps(own)
        fed = _steps(readings)
        for step in sorted(fed.keys() | asked.keys()):
            yield (
                step[0],
                readings[fed.get(step, slice(0))],
                own[asked[step]] if own is not None and step in asked else None,
            )


def _in_rounds(readings: pl.DataFrame, queries: pl.DataFrame, settings: Settings) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Round r has each entity's readings up to its origin number r in the period, then that origin's queries.

    Readings ahead all go first. They may serve other entities, and an Engine shows none to an origin before its time.
    """
    apart = ["period"] if settings.neighbours else ["entity", "period"]
    queries = queries.with_columns(round=pl.col("origin").rank("dense").over(apart).cast(pl.Int64) - 1)
    origins = queries.select(*apart, "origin", round=pl.col("round") + 1).unique().sort("origin")
    readings = readings.with_row_index("place").join_asof(
        origins, left_on="arrival", right_on="origin", by=apart, allow_exact_matches=False, check_sortedness=False
    )
    ordinary = ~pl.col("variable").is_in(settings.known_ahead).fill_null(False)
    readings = readings.with_columns(round=pl.when(ordinary).then("round").fill_null(0))
    return readings.sort("period", "round", "place"), queries.sort("period", "round", maintain_order=True)


def _steps(ordered: pl.DataFrame) -> dict[tuple[int, int], slice]:
    runs = ordered.group_by("period", "round", maintain_order=True).len()
    ends = np.cumsum(runs["len"].to_numpy()).tolist()
    return {
        (period, turn): slice(end - size, end) for (period, turn, size), end in zip(runs.iter_rows(), ends, strict=True)
    }
