"""Trains one model under a paper's protocol on PhysioNet 2012, on one thread, and prints one JSON line.

Protocol A, KAFNet's, takes an `icu-24h` task folder and writes answers for its scorer. Protocol B, ReIMTS's, takes
PhysioNet's own files (see physionet.py) and scores itself.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

import physionet
from offbeat.durations import parse_duration
from offbeat_models import Model, ModelError, Shape, build
from offbeat_models.backbones import BACKBONES
from offbeat_models.periods import choose_periods
from papers import variants
from papers.fitting import Recipe, errors, fit, predict
from papers.protocols import Protocol, protocol_a, protocol_b
from papers.samples import Sampler, Samples

ALONE = [name for name in BACKBONES if name != "kafnet"]
NAMES = ["best", "kafnet", *ALONE, *(f"reimts-{name}" for name in BACKBONES)]
# Chosen on validation data; docs/papers.md has the candidates.
BEST = {"model": "kafnet", "served": True, "members": 1}
SERVED_RECIPE = {"epochs": 12, "rate": 0.004, "weight_decay": 0.1, "absolute": 0.1, "annealed": True}


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the task folder, or for protocol B the PhysioNet folder")
    parser.add_argument("--model", choices=NAMES, required=True, help="kafnet is the published form")
    parser.add_argument("-o", "--output", type=Path, help="the test answers, as Parquet; without it, none are scored")
    parser.add_argument("--protocol", choices=["a", "b"], default="a")
    parser.add_argument("--ablation", choices=[*variants.KAFNET_ABLATIONS, *variants.REIMTS_ABLATIONS])
    parser.add_argument("--served", action="store_true", help="add the service's features and head")
    parser.add_argument("--periods", nargs="*", type=parse_duration, help="such as 12h 6h; by default, from the data")
    parser.add_argument("--members", type=int, default=1, help="average this many models, from consecutive seeds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--layers", type=int, default=1)
    for name, kind in (("epochs", int), ("rate", float), ("weight-decay", float), ("absolute", float)):
        parser.add_argument(f"--{name}", type=kind, help="see papers/fitting.py")
    options = parser.parse_args(arguments)
    if options.model == "best":
        vars(options).update(BEST)
    fitting = variants.KAFNET_ABLATIONS if options.model == "kafnet" else {}
    fitting = variants.REIMTS_ABLATIONS if options.model.startswith("reimts") else fitting
    if options.ablation and (options.served or options.ablation not in fitting):
        parser.error(f"the ablation {options.ablation} does not apply to this model")
    return options


def _samples(options: argparse.Namespace, sampler: Sampler) -> tuple[Shape, list[Samples]]:
    protocol = sampler.protocol
    splits = protocol.train, protocol.validation, protocol.test
    if options.served:
        encoder = sampler.encoder()
        made = [sampler.served(stays, encoder) for stays in splits]
    elif options.model == "kafnet":
        made = [sampler.plain(stays, protocol.duration, protocol.origin / protocol.duration) for stays in splits]
    else:
        made = [sampler.plain(stays, protocol.lookback, 1) for stays in splits]
    return made[0][0], [samples for _, samples in made]


def _periods(options: argparse.Namespace, protocol: Protocol, train: Samples) -> list[float]:
    if not options.model.startswith("reimts"):
        return []
    if options.periods is None:
        return choose_periods(train.take(np.arange(min(len(train), 2000))).batch)
    return [period / protocol.lookback for period in options.periods]


def _model(options: argparse.Namespace, shape: Shape, periods: list[float], seed: int) -> Model:
    torch.manual_seed(seed)
    width, backbone = options.width, options.model.removeprefix("reimts-")
    if options.model == "kafnet":
        return build("kafnet", shape, seed) if options.served else variants.kafnet(shape, width, options.ablation)
    if options.served:
        return build("reimts", shape, seed, backbone=backbone, periods=periods, layers=options.layers)
    return variants.PointReIMTS(shape, backbone, periods, width, options.layers, options.ablation)


def run(options: argparse.Namespace) -> dict[str, object]:
    protocol = protocol_a(options.source) if options.protocol == "a" else protocol_b(physionet.read(options.source))
    sampler = Sampler(protocol)
    shape, (train, validation, test) = _samples(options, sampler)
    periods = _periods(options, protocol, train)
    recipe = Recipe(protocol.epochs, protocol.pooled, protocol.rate_decay)
    given = {name: getattr(options, name) for name in ("epochs", "rate", "weight_decay", "absolute")}
    given = {name: value for name, value in given.items() if value is not None}
    recipe = replace(recipe, **(SERVED_RECIPE if options.served else {}) | given)
    seeds = range(options.seed, options.seed + options.members)
    members = [fit(_model(options, shape, periods, seed), train, validation, recipe, seed) for seed in seeds]

    def answer(samples: Samples) -> torch.Tensor:
        return torch.stack([predict(member.model, samples) for member in members]).mean(dim=0)

    began = time.process_time()
    answers = answer(validation)
    result = {
        "model": options.model,
        "ablation": options.ablation,
        "period_hours": [round(period * protocol.lookback / parse_duration("1h"), 2) for period in periods],
        "parameters": sum(p.numel() for member in members for p in member.model.parameters() if p.requires_grad),
        "windows_per_second": round(len(validation) / (time.process_time() - began)),
        "cpu_seconds": round(sum(member.cpu_seconds for member in members)),
        "epochs": recipe.epochs,
        "best_epoch": members[0].best_epoch,
        # The most that validation MSE ever rose above its best so far: divergence would show here.
        "worst_rise": max(round(max(m.curve / np.minimum.accumulate(m.curve)), 2) for m in members),
        "validation": errors(answers, validation, protocol.pooled),
    }
    if options.output:
        answers = answer(test)
        asked = pl.read_parquet(options.source / "queries.parquet") if options.protocol == "a" else protocol.test.asked
        options.output.parent.mkdir(parents=True, exist_ok=True)
        asked.with_columns(value=sampler.in_own_units(test, answers)).write_parquet(options.output)
        if options.protocol == "b":
            result["test"] = errors(answers, test, protocol.pooled)
    return result


if __name__ == "__main__":
    torch.set_num_threads(1)
    try:
        print(json.dumps(run(parse())))
    except ModelError as error:
        raise SystemExit(str(error)) from None
