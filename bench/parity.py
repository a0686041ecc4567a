"""Sends a task's stream through a real Kafka, and compares each entity's last forecast with the frozen backtest's."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

import task_files
from deployment import Deployment, LocalKafka, as_table, eventually

KEYS = ["entity", "origin", "variable", "time"]
NUMBERS = ["value", "lower", "upper"]


def offbeat(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "offbeat", *map(str, arguments)], check=True, stdout=sys.stderr)


def compare(folder: Path, model: Path, scratch: Path) -> dict[str, object]:
    stream = folder / "stream.parquet"
    offbeat("backtest", stream, "-c", folder / "offbeat.toml", "-m", model, "--frozen", "-o", scratch / "backtest")
    table = pl.scan_parquet(scratch / "backtest" / "forecasts.parquet")
    newest = pl.scan_parquet(stream).group_by("entity").agg(origin=pl.max("time")).collect()
    sent = pl.scan_parquet(stream).select(pl.len()).collect().item()

    with LocalKafka(scratch / "kafka") as broker:
        deployment = Deployment(broker.bootstrap, "parity", scratch)
        deployment.configure((folder / "offbeat.toml").read_text(), kafka="")
        try:
            worker, began = deployment.start("-m", model.resolve()), time.monotonic()
            offbeat("publish", stream, "-c", deployment.config_file)
            counters = ("readings_total", "rejected_total", "skipped_total", "held_readings")
            eventually(lambda: sum(map(worker.metric, counters)) >= sent, "every reading to be accounted for")
            counts = {name: worker.metric(name) for name in counters} | {"seconds": round(time.monotonic() - began)}
            counts["exit_code"] = worker.stop()
            found = as_table(deployment.latest().values())
        finally:
            deployment.close()

    origins = found.select("entity", "origin").unique()
    expected = table.join(origins.lazy(), ["entity", "origin"]).collect()
    both = expected.join(found, KEYS, how="full", coalesce=True)
    # Rounding goes with a forecast's largest number, even at an end of its interval that is near zero.
    gap = pl.max_horizontal((pl.col(n) - pl.col(f"{n}_right")).abs() for n in NUMBERS)
    gap /= 1 + pl.max_horizontal(pl.col(NUMBERS).abs())
    both = both.with_columns(gap=gap.fill_null(float("inf")))
    return {
        "sent": sent,
        **counts,
        "entities": len(newest),
        "entities_with_no_forecast": len(newest) - len(origins),
        # Their last readings leapt ahead, and are held for a second time that never comes.
        "entities_behind_their_last_reading": len(origins.join(newest, ["entity", "origin"], how="anti")),
        "entities_that_differ": both.filter(pl.col("gap") > 1e-4)["entity"].n_unique(),
        "numbers_compared": len(NUMBERS) * len(both),
        "largest_relative_difference": both["gap"].max(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("-m", "--model", type=Path, required=True)
    task_files.add_arguments(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        result = compare(task_files.make(options, options.task), options.model, Path(temporary))
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["entities_that_differ"] or result["entities_with_no_forecast"]))
