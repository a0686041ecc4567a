"""Replays the MIMIC-III demo in the order its values were entered, and compares the last windows with time order's."""

import argparse
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

from offbeat import Engine, Intake, Settings
from offbeat.base.durations import HOUR
from offbeat.intake.intake import count_reasons
from offbeat_connectors.columns import from_frame

# Patients are decades apart, so none may be forgotten before the end. Nothing else is set.
SETTINGS = Settings.from_dict({"forecast": {"lookback": "24h", "horizons": ["1h", "4h"], "forget_after": "3650d"}})
KEY = ["entity", "variable", "time"]


def run_backtest(rows: pl.DataFrame, arrival: pl.Expr) -> tuple[Engine, dict[str, object], pl.DataFrame]:
    intake, engine = Intake(SETTINGS), Engine(SETTINGS)
    rows = rows.with_columns(arrival=arrival.dt.epoch("us")).sort("arrival", maintain_order=True)
    readings = intake.check(from_frame(rows, None).with_columns(hour=-(-rows["arrival"] // HOUR))).readings
    batches = [intake.route(part, part["hour"][0] * HOUR)[0] for part in readings.partition_by("hour")]
    applied = engine.apply(batches)
    counts = {
        "accepted": applied.accepted,
        "archived": applied.archived,
        "held": engine.clocks.held_count,
        "resets": applied.resets,
    }
    return engine, counts | count_reasons(applied.rejected), applied.rejected


def window(engine: Engine, entity: str) -> set[tuple[str, int, float]]:
    cells = engine.windows(np.array([engine.entities.slots[entity]])).cells
    return {(engine.variables.names[variable], time, value) for time, value, variable in cells.tolist()}


def compare(path: Path) -> dict[str, object]:
    rows = pl.read_parquet(path)
    rows = rows.filter(pl.col("value").n_unique().over(KEY) == 1)
    (timed, in_time, _), (entered, as_entered, rejected) = (
        run_backtest(rows, arrival) for arrival in (pl.col("time"), pl.coalesce("stored_at", "time"))
    )
    differences = []
    for entity in sorted(timed.entities.slots):
        expected, found = window(timed, entity), window(entered, entity)
        if expected != found:
            held = [len(engine.clocks.held.get(engine.entities.slots[entity], ())) for engine in (timed, entered)]
            refused = set(
                rejected.filter(entity=entity).select("variable", pl.col("time").dt.epoch("us"), "value").rows()
            )
            clocks = [int(engine.entities.table["clock"][engine.entities.slots[entity]]) for engine in (timed, entered)]
            differences.append(
                {
                    "lacks": len(expected - found),
                    "of_them_rejected": len((expected - found) & refused),
                    "extra": len(found - expected),
                }
                | {"held": held, "clock_hours_ahead": round((clocks[1] - clocks[0]) / HOUR, 1)}
                | Counter(rejected.filter(entity=entity)["reason"])
            )
    return {
        "readings": len(rows),
        "variables": len(entered.variables),
        "entities": len(entered.entities),
        "in_time_order": in_time,
        "as_entered": as_entered,
        "windows_that_differ": differences,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(os.environ.get("OFFBEAT_DATA", ".")) / "data" / "mimic3_demo.parquet"
    parser.add_argument("file", nargs="?", type=Path, default=default, help="with a stored_at column")
    print(json.dumps(compare(parser.parse_args().file), indent=2))
