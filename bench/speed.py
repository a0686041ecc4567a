"""KAFNet's inference on observed cells against the dense version: same weights, one thread, best batch size for each.

With data, the windows are the first 24 hours of PhysioNet stays. Without, they are random ones of about that shape,
and only offbeat_models is needed. Each variable in a window is asked for at four horizons.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import task_files
from offbeat_models import Batch, Shape, Worker, build, dense
from offbeat_models.checks import Window, random_batch, roughen

WINDOWS = 1024
BATCH_SIZES = (1, 4, 16, 64, 256)
ROUNDS = 3
Batcher = Callable[[range], Batch]


def random_windows() -> tuple[Shape, Batcher]:
    shape = Shape(variables=41, features=23, leans=7, query_features=9)
    return shape, lambda chosen: random_batch(
        shape, [Window(seed, 20 + seed % 41, 0.14, queries=112) for seed in chosen]
    )


def physionet_windows(folder: Path) -> tuple[Shape, Batcher]:
    import numpy as np
    import polars as pl

    from offbeat import Settings
    from offbeat.encoding import Encoder
    from offbeat.features import describe
    from offbeat.history import History
    from offbeat.survey import Survey
    from offbeat_connectors.columns import from_frame

    settings = Settings.from_dict({"forecast": {"lookback": "24h", "horizons": ["30m", "1h", "2h", "4h"]}})
    forecast, history = (
        settings.forecast,
        History.of(from_frame(pl.read_parquet(folder / "stream.parquet"), None), settings),
    )
    survey = Survey(history, np.random.default_rng(0), cells=100_000)
    encoder = Encoder(forecast.lookback, forecast.longest, tuple(map(survey.scaler, survey.commonest())), 1)

    def batch(chosen: range) -> Batch:
        life = np.array(chosen)
        windows = history.windows(life, history.cells["time"][history.start[life + 1] - 1])
        series = describe(windows, history.variables, forecast)
        return encoder.encode(series, series.at_horizons(windows.origin, forecast.horizons)).batch

    return encoder.shape, batch


def seconds(run: Callable[[Any], object], batches: Sequence[Any]) -> float:
    run(batches[0])
    began = time.perf_counter()
    for batch in batches:
        run(batch)
    return time.perf_counter() - began


@torch.inference_mode()
def compare(model: Any, batcher: Batcher) -> dict[str, Any]:
    rates: dict[str, dict[int, int]] = {"sparse": {}, "dense": {}}
    runs = {"sparse": Worker(model, "cpu").run, "dense": partial(dense.forward, model)}
    for size in BATCH_SIZES:
        sparse = [batcher(range(start, start + size)) for start in range(0, WINDOWS, size)]
        inputs = {"sparse": sparse, "dense": [dense.densify(batch, model.shape.variables) for batch in sparse]}
        answers = torch.from_numpy(runs["sparse"](sparse[0]))
        torch.testing.assert_close(answers, runs["dense"](inputs["dense"][0]), rtol=1e-4, atol=1e-4)
        for _ in range(ROUNDS):
            for form, run in runs.items():
                rates[form][size] = max(rates[form].get(size, 0), round(WINDOWS / seconds(run, inputs[form])))
    return {
        "ratio": round(max(rates["sparse"].values()) / max(rates["dense"].values()), 2),
        "windows_per_second": rates,
    }


def rate(model: Any, batcher: Batcher) -> int:
    """Windows per second at the best batch size, for a model that has no dense version."""
    run, sizes = Worker(model, "cpu").run, BATCH_SIZES[2:]
    runs = ([batcher(range(start, start + size)) for start in range(0, WINDOWS, size)] for size in sizes)
    return round(WINDOWS / min(seconds(run, batches) for batches in runs for _ in range(ROUNDS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the result here")
    task_files.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    real = options.data or options.physionet
    shape, batcher = physionet_windows(task_files.make(options, "icu-24h")) if real else random_windows()
    results = {name: compare(roughen(build(name, shape)), batcher) for name in ("kafnet-published", "kafnet")}
    results["reimts"] = {"windows_per_second": rate(roughen(build("reimts", shape)), batcher)}
    headline = {
        "kafnet_vs_dense": results["kafnet-published"]["ratio"],
        "windows": "PhysioNet" if real else "random",
    }
    text = json.dumps(headline | results, indent=2)
    print(text)
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
