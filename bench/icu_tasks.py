"""Makes and scores the ICU tasks from PhysioNet 2012 itself, so that nothing else is needed to repeat them.

icu_tasks.py PHYSIONET_DIR make TASK DIR
icu_tasks.py PHYSIONET_DIR score TASK FORECASTS
"""

import argparse
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

import physionet

READING, QUERY = ["entity", "time", "variable", "value"], ["entity", "origin", "variable", "time"]
DAY = timedelta(days=1)
# Stays are shuffled and cut into fifths. This many come before those that a task asks about.
EARLIER_FIFTHS = {"icu-24h": 4, "icu-rolling": 4, "icu-rolling-dev": 3}
SCORED_FROM = 500  # targets of one variable
# Readings outside these stay in a rolling task's input, but are not asked about. Other variables start at 0.
BELIEVABLE = {
    "DiasABP NIDiasABP": (5, 250),
    "SysABP NISysABP": (20, 300),
    "HR MAP NIMAP": (10, 300),
    "K": (1, 15),
    "Mg": (0.1, 15),
    "PaCO2": (5, 200),
    "PaO2": (10, 800),
    "pH": (6.5, 8),
    "RespRate": (1, 100),
    "SaO2": (20, 100),
    "Temp": (25, 45),
    "WBC": (0, 1000),
    "Weight": (20, 400),
}


def _dated(lines: pl.DataFrame) -> pl.DataFrame:
    """The data has no dates, so stays are admitted 37 minutes apart. Readings of one minute are averaged."""
    ids = lines["entity"].unique().sort()
    order = ids.gather(np.random.RandomState(42).permutation(len(ids))).to_frame().with_row_index("place")
    place, start = pl.col("place").cast(pl.Int64), datetime(2020, 1, 1, tzinfo=UTC)
    return (
        lines.filter(pl.col("variable") != "")
        .group_by("entity", "time", "variable")
        .mean()
        .join(order, on="entity")
        .with_columns(fifth=5 * place // len(ids), admitted=start + pl.duration(minutes=37 * place))
        .with_columns(time=pl.col("admitted") + pl.duration(minutes=pl.col("time").cast(pl.Int64)))
        .sort("time", "entity", "variable")
    )


def split(lines: pl.DataFrame, task: str) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Training readings, streamed readings, and the queries with their `actual` values."""
    readings = _dated(lines).filter(task == "icu-24h" or pl.col("value") != -1)
    train, later = readings.filter(pl.col("fifth") < EARLIER_FIFTHS[task]), readings.filter(fifth=EARLIER_FIFTHS[task])
    if task == "icu-24h":
        first_day = pl.col("time") < pl.col("admitted") + DAY
        truth = later.filter(~first_day).with_columns(origin=pl.col("admitted") + DAY - timedelta(seconds=1))
        train = train.select(*READING, validation=pl.col("fifth") == 3)
        return train, later.filter(first_day).select(READING), truth.select(*QUERY, actual="value")
    ranges = [(name, *ends) for names, ends in BELIEVABLE.items() for name in names.split()]
    sound = later.join(pl.DataFrame(ranges, ["variable", "low", "high"], orient="row"), on="variable", how="left")
    sound = sound.filter(pl.col("value").is_between(pl.col("low").fill_null(0), pl.col("high").fill_null(np.inf)))
    # Within a variable, persistence's answer for each four-hour block is the reading before the block's first.
    series, origin = ("entity", "variable"), (pl.col("time") - timedelta(microseconds=1)).dt.truncate("4h")
    truth = (
        sound.sort("time")
        .with_columns(
            origin=origin, seen=pl.col("time").shift().over(series), last=pl.col("value").shift().over(series)
        )
        .with_columns(pl.col("seen", "last").first().over(*series, "origin"))
        .filter(pl.col("origin") - pl.col("seen") < DAY)
    )
    return train.select(READING), later.select(READING), truth.select(*QUERY, "last", actual="value").sort(QUERY)


def make(lines: pl.DataFrame, task: str, folder: Path) -> None:
    train, stream, truth = split(lines, task)
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in {"train": train, "stream": stream, "queries": truth.select(QUERY)}.items():
        table.write_parquet(folder / f"{name}.parquet")
    horizons = ["1h", "6h", "24h"] if task == "icu-24h" else ["30m", "1h", "2h", "4h"]
    (folder / "offbeat.toml").write_text(f'[forecast]\nlookback = "24h"\nhorizons = {json.dumps(horizons)}\n')


def score(lines: pl.DataFrame, task: str, forecasts: pl.DataFrame) -> dict[str, float]:
    train, _, truth = split(lines, task)
    rows = truth.join(forecasts.filter(pl.col("value").is_finite()), on=QUERY, validate="1:1")
    if len(rows) < len(truth):
        raise SystemExit(f"{len(truth) - len(rows)} queries have no answer")
    actual, miss = pl.col("actual"), (pl.col("value") - pl.col("actual")).abs()
    if task == "icu-24h":
        ranges = train.group_by("variable").agg(range=pl.col("value").max() - pl.col("value").min())
        miss = pl.when(pl.col("range") > 0).then(miss / pl.col("range")).otherwise(0)
        each = rows.join(ranges, on="variable").group_by("variable")
        means = each.agg(mse_e3=1e3 * (miss**2).mean(), mae_e2=1e2 * miss.mean()).drop("variable").mean()
        return {name: round(value, 3) for name, value in means.row(0, named=True).items()}

    rows = rows.with_columns(naive=(pl.col("last") - actual).abs().mean().over("variable"))
    rows = rows.filter(pl.len().over("variable") >= SCORED_FROM, pl.col("naive") > 0)

    def by_variable(error: pl.Expr) -> pl.Series:
        return rows.group_by("variable").agg(mean=error.mean())["mean"]

    relative = by_variable(miss / pl.col("naive"))
    figures = {"relative_mae": np.exp(relative.log().mean()), "worst_variable": relative.max()}
    if "lower" in rows:
        beyond = (actual - actual.clip("lower", "upper")).abs()
        coverage = by_variable(beyond <= 1e-6 * (1 + actual.abs()))
        winkler = by_variable((pl.col("upper") - pl.col("lower") + 20 * beyond) / pl.col("naive"))
        figures |= {"median_coverage": coverage.median(), "lowest_coverage": coverage.min()}
        figures["interval_score"] = round(np.exp(winkler.log().mean()), 3)
    return {name: round(float(value), 4) for name, value in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder with set-a, set-b and set-c, packed or not")
    parser.add_argument("action", choices=["make", "score"])
    parser.add_argument("task", choices=EARLIER_FIFTHS)
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    if options.action == "make":
        make(physionet.read(options.source), options.task, options.path)
    else:
        print(json.dumps(score(physionet.read(options.source), options.task, pl.read_parquet(options.path))))
