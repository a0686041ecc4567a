"""Offbeat on a task, beside its peers and with parts removed. Prints one JSON line per row.

Offbeat's rows run the real `offbeat train` and `offbeat backtest`, with the task's own settings.
A task with no training data is run with no model. The row chronos-2 needs `pip install chronos-forecasting`.
Trained models are kept under --work and used again; delete it after changing the code.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

import chronos_peer
import peers
import task_files
from offbeat import Settings


class Variant(NamedTuple):
    model: str | None
    settings: dict[str, str]
    without: str = ""  # the start of what is cut from the task's settings, up to their end


SCRATCH, FORGETFUL = {"MODEL__START": "scratch"}, {"FORECAST__MEMORY": "0s"}
MODELS = {"default": {}, "scratch": SCRATCH, "no-memory": FORGETFUL, "reimts": {"MODEL__NAME": "reimts"}}
MODELS |= {"no-neighbours": {}, "no-coordinates": {"NEIGHBOURS": "{}"}, "no-guidance": {}}
VARIANTS = {
    "offbeat": Variant("default", {}),
    "frozen": Variant("default", {"LEARNING__ENABLED": "false"}),
    "cold-start": Variant(None, {}),
    "pretrained-frozen": Variant(None, {"LEARNING__ENABLED": "false"}),
    "no-pretraining": Variant("scratch", SCRATCH),
    "no-memory": Variant("no-memory", FORGETFUL),
    "no-blend": Variant("default", {"LEARNING__BLEND": "false"}),
    "no-model": Variant(None, SCRATCH | {"LEARNING__FINE_TUNE": "false"}),
    "reimts": Variant("reimts", MODELS["reimts"]),
    "no-neighbours": Variant("no-neighbours", {}, "[neighbours]"),
    "no-coordinates": Variant("no-coordinates", MODELS["no-coordinates"], "[entities]"),
    "no-guidance": Variant("no-guidance", MODELS["no-guidance"], "[variables.forecast_"),
}
PEERS = {
    "persistence": peers.persistence,
    "river": peers.river,
    "lightgbm": partial(peers.lightgbm, monthly=False),
    "lightgbm-monthly": partial(peers.lightgbm, monthly=True),
    "chronos-2": chronos_peer.answer,
}
# Where there is no training data, the other rows are the same as these, or cannot be made.
FIRST_DAYS = ("offbeat", "frozen", "no-pretraining", "no-memory", "reimts", "persistence")


def offbeat(settings: dict[str, str], *arguments: object) -> dict[str, float]:
    environment = os.environ | {f"OFFBEAT_{key}": value for key, value in settings.items()}
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "offbeat", *map(str, arguments)], env=environment, stdout=sys.stderr
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"offbeat {arguments[0]} failed")
    # The peak is at least this process's own size when it forked, so Offbeat's rows go before the peers'.
    return {"seconds": round(time.monotonic() - began), "peak_gb": round(usage.ru_maxrss / 2**20, 2)}


def trained(folder: Path, name: str) -> tuple[Path, dict[str, object]]:
    """A model's folder, and what it cost if it was not there already."""
    model, arguments = folder / f"model-{name}", [folder / "train.parquet", "-c", folder / "offbeat.toml"]
    if (model / "model.safetensors").exists():
        return model, {}
    return model, {"train": offbeat(MODELS[name], "train", *arguments, "-o", model)}


def has_training_data(folder: Path) -> bool:
    return len(pl.read_parquet(folder / "train.parquet", n_rows=1)) > 0


def first_day_coverage(folder: Path, forecasts: Path) -> dict[str, float]:
    """The median variable's, over origins in the first 24 hours of each entity. Angles are left out."""
    stream, tables = pl.read_parquet(folder / "stream.parquet"), Settings.load(folder / "offbeat.toml").variables
    stream = stream.filter(~pl.col("variable").is_in([name for name, own in tables.items() if own.ahead]))
    actual = stream.select("entity", "variable", "time", actual="value", began=pl.col("time").min().over("entity"))
    rows = pl.read_parquet(forecasts).drop("actual", strict=False).join(actual, ["entity", "variable", "time"])
    if "lower" not in rows.columns:
        return {}
    angle = pl.col("variable").is_in([name for name, own in tables.items() if own.kind == "angle"])
    rows = rows.filter(pl.col("origin") < pl.col("began") + pl.duration(hours=24), ~angle)
    slack = 1e-6 * (1 + pl.col("actual").abs())
    inside = pl.col("actual").is_between(pl.col("lower") - slack, pl.col("upper") + slack)
    return {"first_day_coverage": round(rows.group_by("variable").agg(inside.mean())["actual"].median(), 4)}


def cut_down(folder: Path, without: str) -> Path:
    """A copy of a task whose settings end before `without`, and which has no readings that were known ahead."""
    own = folder / f"without-{without.strip('[]._')}"
    own.mkdir(exist_ok=True)
    (own / "offbeat.toml").write_text((folder / "offbeat.toml").read_text().partition(without)[0])
    for path in (*folder.glob("*.csv"), folder / "queries.parquet"):
        shutil.copy(path, own)
    for name in ("train.parquet", "stream.parquet"):
        rows = pl.read_parquet(folder / name)
        (rows.filter(pl.col("known_at").is_null()) if "known_at" in rows.columns else rows).write_parquet(own / name)
    return own


def run_variant(folder: Path, variant: Variant, output: Path) -> dict[str, object]:
    folder = cut_down(folder, variant.without) if variant.without else folder
    path, costs = trained(folder, variant.model) if variant.model and has_training_data(folder) else (None, {})
    config, model = ["-c", folder / "offbeat.toml"], ["-m", path] if path else []
    replay = [folder / "stream.parquet", *config, *model, "--queries", folder / "queries.parquet", "-o", output]
    return costs | {"backtest": offbeat(variant.settings, "backtest", *replay)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="such as weather-rolling or icu-rolling-dev")
    parser.add_argument("--rows", nargs="+", choices=[*VARIANTS, *PEERS])
    task_files.add_arguments(parser)
    options = parser.parse_args()
    folder = task_files.make(options, options.task)
    usual = [row for row in (*VARIANTS, *PEERS) if row != "chronos-2"] if has_training_data(folder) else FIRST_DAYS
    config = (folder / "offbeat.toml").read_text()
    for row in options.rows or [row for row in usual if row not in VARIANTS or VARIANTS[row].without in config]:
        output, costs = folder / row, {}
        if row in VARIANTS:
            costs = run_variant(folder, VARIANTS[row], output)
        else:
            output.mkdir(exist_ok=True)
            PEERS[row](peers.Task(folder)).write_parquet(output / "forecasts.parquet")
        scores = task_files.score(options, options.task, output / "forecasts.parquet")
        scores |= first_day_coverage(folder, output / "forecasts.parquet")
        print(json.dumps({"task": options.task, "row": row} | costs | scores), flush=True)


if __name__ == "__main__":
    main()
