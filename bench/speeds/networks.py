"""The networks alone, on one thread. Each variable in a window is asked for at four horizons."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from offbeat_models import Batch, Model, Shape, Worker, build, dense
from offbeat_models.checks import Window, random_batch, roughen
from offbeat_models.registry import find
from offbeat_models.training import pinball_loss

WINDOWS = 1024
BATCH_SIZES = (1, 8, 32, 128, 512)
TRAINING_BATCH_SIZES = (8, 32, 128)
ROUNDS = 3
Batcher = Callable[[range], Batch]


def random_windows(relative: bool) -> tuple[Shape, Batcher]:
    shape = Shape(41, 75, 18, 27, 8, 39) if relative else Shape(variables=41, features=23, leans=7, query_features=9)
    return shape, lambda chosen: random_batch(
        shape, [Window(seed, 20 + seed % 41, 0.14, queries=112) for seed in chosen]
    )


def physionet_windows(folder: Path, relative: bool) -> tuple[Shape, Batcher]:
    import numpy as np
    import polars as pl

    from offbeat import Settings
    from offbeat.features.series import describe
    from offbeat.forecasting.encoding import Encoder
    from offbeat.forecasting.pretrained import shipped
    from offbeat.history import History
    from offbeat.training.stats import TrainingStats
    from offbeat_connectors.columns import from_frame

    settings = Settings.from_dict({"forecast": {"lookback": "24h", "horizons": ["30m", "1h", "2h", "4h"]}})
    forecast, history = (
        settings.forecast,
        History.of(from_frame(pl.read_parquet(folder / "stream.parquet"), None), settings),
    )
    stats = TrainingStats(history, np.random.default_rng(0), cells=100_000)
    scalers, priors = tuple(map(stats.scaler, stats.commonest())), shipped().encoder.priors if relative else ()
    encoder = Encoder(forecast.lookback, forecast.longest, scalers, 1, None, relative, priors)

    def batch(chosen: range) -> Batch:
        life = np.array(chosen)
        windows = history.windows(life, history.cells["time"][history.start[life + 1] - 1])
        series = describe(windows, history.variables, forecast.timescale)
        return encoder.encode(series, series.at_horizons(windows.origin, forecast.horizons)).batch

    return encoder.shape, batch


def rate(run: Callable[[Any], object], batches: Sequence[Any], size: int) -> int:
    """Windows per second in the best round. A round stops early after a second."""
    best = 0.0
    run(batches[0])
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for done, batch in enumerate(batches, 1):
            run(batch)
            if (seconds := time.perf_counter() - began) > 1 and done * size >= WINDOWS // 4:
                break
        best = max(best, done * size / seconds)
    return round(best)


def training_step(model: Model, forward: Callable[[Any, Any], torch.Tensor]) -> Callable[[Any], None]:
    student = copy.deepcopy(model).train()
    optimiser = torch.optim.AdamW(student.parameters(), 1e-4, fused=True)

    def step(batch: Any) -> None:
        answers = forward(student, batch)
        optimiser.zero_grad()
        pinball_loss(
            answers, torch.zeros(len(answers)), torch.ones(len(answers)) / len(answers), student.quantiles
        ).backward()
        optimiser.step()

    return step


def measure(task: Path | None) -> dict[str, Any]:
    torch.set_num_threads(1)
    serving, training, differences = {}, {}, []

    def rates(run: Callable[[Any], object], batches: Callable[[int], list], sizes=BATCH_SIZES) -> dict[int, int]:
        return {size: rate(run, batches(size), size) for size in sizes}

    @cache
    def inputs(relative: bool) -> tuple[Shape, Callable[[int], list], Callable[[int], list]]:
        shape, batcher = physionet_windows(task, relative) if task else random_windows(relative)
        sparse = cache(lambda size: [batcher(range(start, start + size)) for start in range(0, WINDOWS, size)])
        padded = {size: [dense.densify(batch, shape.variables) for batch in sparse(size)] for size in BATCH_SIZES[:-1]}
        return shape, sparse, padded.__getitem__

    shape, sparse, _ = inputs(False)
    serving["kafnet of 0.1.0"] = rates(Worker(roughen(build("kafnet", shape, width=48)), "cpu").run, sparse)
    for name in ("kafnet-published", "kafnet", "reimts"):
        shape, sparse, padded = inputs(find(name).relative)
        model: Any = roughen(build(name, shape))
        serving[name] = rates(on_cpu := Worker(model, "cpu").run, sparse)
        if torch.cuda.is_available():
            serving[f"{name}, cuda"] = rates(on_gpu := Worker(model, "cuda").run, sparse)
            serving[f"{name}, cuda with no graphs"] = rates(Worker(model, "cuda", padded=False).run, sparse)
            differences.append(abs(on_gpu(sparse(512)[0]) - on_cpu(sparse(512)[0])).max())
        if name != "reimts":
            with torch.inference_mode():
                serving[f"{name}, dense"] = rates(oracle := partial(dense.forward, model), padded, BATCH_SIZES[:-1])
                differences += [
                    abs(on_cpu(a) - oracle(b).numpy()).max() for a, b in zip(sparse(32), padded(32), strict=True)
                ]
            training[name] = rates(training_step(model, type(model).forward), sparse, TRAINING_BATCH_SIZES)
            training[f"{name}, dense"] = rates(training_step(model, dense.forward), padded, TRAINING_BATCH_SIZES)
    assert max(differences) <= 1e-4, max(differences)

    def ratio(table: dict[str, dict[int, int]], name: str) -> float:
        return round(max(table[name].values()) / max(table[f"{name}, dense"].values()), 2)

    return {
        "kafnet_vs_dense": ratio(serving, "kafnet-published"),
        "served_kafnet_vs_dense": ratio(serving, "kafnet"),
        "training_vs_dense": ratio(training, "kafnet-published"),
        "served_training_vs_dense": ratio(training, "kafnet"),
        "kafnet_vs_first_release": round(max(serving["kafnet"].values()) / max(serving["kafnet of 0.1.0"].values()), 2),
        "largest_difference": float(max(differences)),
        "windows": "PhysioNet" if task else "random",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "windows_per_second": serving,
        "training_windows_per_second": training,
    }
