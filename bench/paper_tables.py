"""The tables of docs/papers.md: each backbone alone and under ReIMTS, and both papers' ablations.

Finished runs are kept under --work and used again; delete it after changing the code. With --rows, it trains just
those and prints nothing, so that several processes can share the work.
"""

import argparse
import json
import time

import numpy as np
import torch

import paper
import physionet
import task_files
from offbeat_models import Shape
from offbeat_models.ragged import sum_by
from offbeat_models.reimts.backbones import BACKBONES
from offbeat_models.reimts.periods import choose_periods
from papers import variants
from papers.fitting import errors, predict
from papers.protocols import protocol_b
from papers.samples import Sampler, Samples

KAFNET = ["--model", "kafnet", "--epochs", "40"]
ROWS = {f"reimts-{name}": ["--model", f"reimts-{name}"] for name in BACKBONES}
ROWS |= {f"{name}-alone": ["--model", f"reimts-{name}", "--periods"] for name in BACKBONES}
ROWS |= {name: ["--model", "reimts-grafiti", "--ablation", name] for name in variants.REIMTS_ABLATIONS}
PROTOCOL_A = {"kafnet": KAFNET} | {name: [*KAFNET, "--ablation", name] for name in variants.KAFNET_ABLATIONS}


def result(options: argparse.Namespace, row: str) -> dict:
    kept = options.work / "papers" / f"{row}.json"
    answers = kept.with_suffix(".parquet")
    if not kept.exists():
        if row in PROTOCOL_A:
            found = paper.run(paper.parse([str(task_files.make(options, "icu-24h")), *PROTOCOL_A[row], f"-o{answers}"]))
            found |= task_files.score(options, "icu-24h", answers)
        else:
            source = str(task_files.physionet_source(options))
            found = paper.run(paper.parse([source, "--protocol", "b", *ROWS[row], f"-o{answers}"]))
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def naive(samples: Samples, variables: int) -> tuple[float, float]:
    """The errors of the mean of the last value and the history's mean."""
    batch = samples.batch
    mean = sum_by(batch.cell_value[:, None], batch.cell_series(), len(batch.step)) / batch.series_start.diff()[:, None]
    guess = (mean + batch.cell_value[batch.series_start[1:] - 1, None]) / 2
    return errors(batch.for_queries(batch.by_variable(guess, variables))[:, 0], samples, pooled=True)


def speeds(shape: Shape, samples: Samples) -> dict[str, int]:
    """Windows per second at batch 64, the best of three passes."""
    rates = {}
    for name in BACKBONES:
        for row, periods in ((f"{name}-alone", []), (f"reimts-{name}", choose_periods(samples.batch))):
            model, moments = variants.PointReIMTS(shape, name, periods, paper.WIDTH, 1, None), [time.perf_counter()]
            for _ in range(3):
                predict(model, samples)
                moments.append(time.perf_counter())
            rates[row] = round(len(samples) / np.diff(moments).min())
    return rates


def show(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def heading(*cells: str) -> None:
    print()
    show(*cells)
    print("|---" * len(cells) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, *PROTOCOL_A])
    task_files.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    found = {row: result(options, row) for row in options.rows or [*ROWS, *PROTOCOL_A]}
    if options.rows:
        return
    protocol = protocol_b(physionet.read(task_files.physionet_source(options)))
    (shape, validation), (_, test) = (
        Sampler(protocol).plain(stays, protocol.lookback, 1) for stays in (protocol.validation, protocol.test)
    )
    rates = speeds(shape, validation)
    print("Naive MSE and MAE: validation", naive(validation, shape.variables), "test", naive(test, shape.variables))
    heading(
        "Backbone", "Test MSE", "Change", "Validation MSE", "Parameters", "CPU seconds to train", "Windows per second"
    )
    for name in BACKBONES:
        rows = f"{name}-alone", f"reimts-{name}"
        columns = [
            (
                *(f"{run[split][0]:.3f}" for split in ("test", "validation")),
                f"{run['parameters']:,}",
                run["cpu_seconds"],
                f"{rates[row]:,}",
            )
            for row in rows
            if (run := found[row])
        ]
        mse, *others = (f"{alone} → {wrapped}" for alone, wrapped in zip(*columns, strict=True))
        show(f"`{name}`", mse, f"{found[rows[1]]['test'][0] / found[rows[0]]['test'][0] - 1:+.1%}", *others)
    heading("ReIMTS with GraFITi", "Meaning", "MSE", "MAE", "CPU seconds to train")
    for row, meaning in ({"reimts-grafiti": "the whole model"} | variants.REIMTS_ABLATIONS).items():
        show(f"`{row}`", meaning, *(f"{error:.4f}" for error in found[row]["test"]), found[row]["cpu_seconds"])
    heading("KAFNet", "Meaning", "MSE e-3", "MAE e-2", "CPU seconds to train")
    for row, meaning in ({"kafnet": "the whole model"} | variants.KAFNET_ABLATIONS).items():
        show(
            f"`{row}`", meaning, *(f"{found[row][key]:.2f}" for key in ("mse_e3", "mae_e2")), found[row]["cpu_seconds"]
        )


if __name__ == "__main__":
    main()
