"""Offbeat on a rolling task, beside its peers and with parts removed. Prints one JSON line per row.

Offbeat's rows run the real `offbeat train` and `offbeat backtest`, with the task's own settings.
Trained models are kept under --work and used again; delete it after changing the code.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peers
import task_files


class Variant(NamedTuple):
    model: str | None
    settings: dict[str, str]


MODELS = {"default": {}, "no-kernels": {"MODEL__KERNELS": "0"}, "reimts": {"MODEL__NAME": "reimts"}}
VARIANTS = {
    "offbeat": Variant("default", {}),
    "frozen": Variant("default", {"LEARNING__ENABLED": "false"}),
    "cold-start": Variant(None, {}),
    "no-blend": Variant("default", {"LEARNING__BLEND": "false"}),
    "no-model": Variant(None, {"LEARNING__FINE_TUNE": "false"}),
    "no-kernels": Variant("no-kernels", {}),
    "reimts": Variant("reimts", MODELS["reimts"]),
}
PEERS = {
    "persistence": peers.persistence,
    "river": peers.river,
    "lightgbm": partial(peers.lightgbm, monthly=False),
    "lightgbm-monthly": partial(peers.lightgbm, monthly=True),
}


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


def run_variant(folder: Path, variant: Variant, output: Path) -> dict[str, object]:
    path, costs = trained(folder, variant.model) if variant.model else (None, {})
    config, model = ["-c", folder / "offbeat.toml"], ["-m", path] if path else []
    replay = [folder / "stream.parquet", *config, *model, "--queries", folder / "queries.parquet", "-o", output]
    return costs | {"backtest": offbeat(variant.settings, "backtest", *replay)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="such as weather-rolling or icu-rolling-dev")
    parser.add_argument("--rows", nargs="+", choices=[*VARIANTS, *PEERS], default=[*VARIANTS, *PEERS])
    task_files.add_arguments(parser)
    options = parser.parse_args()
    folder = task_files.make(options, options.task)
    for row in options.rows:
        output, costs = folder / row, {}
        if row in VARIANTS:
            costs = run_variant(folder, VARIANTS[row], output)
        else:
            output.mkdir(exist_ok=True)
            PEERS[row](peers.Task(folder)).write_parquet(output / "forecasts.parquet")
        scores = task_files.score(options, options.task, output / "forecasts.parquet")
        print(json.dumps({"task": options.task, "row": row} | costs | scores), flush=True)


if __name__ == "__main__":
    main()
