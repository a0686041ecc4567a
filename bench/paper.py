"""Trains one model under a paper's protocol on PhysioNet 2012, on one thread, and prints one JSON line.

Protocol A, KAFNet's, takes an `icu-24h` task folder and writes answers for its scorer. Protocol B, ReIMTS's, takes
PhysioNet's own files (see physionet.py) and scores itself.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

import physionet
from offbeat.base.durations import HOUR, parse_duration
from offbeat_models import Model, ModelError, Shape, build
from offbeat_models.reimts.backbones import BACKBONES
from offbeat_models.reimts.periods import choose_periods
from papers import variants
from papers.fitting import Recipe, errors, fit, predict
from papers.protocols import Protocol, protocol_a, protocol_b, recut
from papers.samples import Sampler, Samples

WIDTH = 32
ALONE = [name for name in BACKBONES if name != "kafnet"]
NAMES = ["best", "kafnet", *ALONE, *(f"reimts-{name}" for name in BACKBONES)]
RECIPE = {"epochs": int, "rate": float, "weight_decay": float, "absolute": float, "cushion": float}
RECUT_HOURS = (-12, -8, -4, 0, 4, 8)
# Chosen on validation data. docs/papers.md has the other candidates.
BEST = "--model kafnet --served --recut --annealed --epochs 2 --rate 0.004 --weight-decay 0.2 --absolute 0.05"
BEST += " --cushion 4000"


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the task folder, or for protocol B the PhysioNet folder")
    parser.add_argument("--model", choices=NAMES, required=True, help="kafnet is the published form")
    parser.add_argument("-o", "--output", type=Path, help="the test answers, as Parquet; without it, none are scored")
    parser.add_argument("--protocol", choices=["a", "b"], default="a")
    parser.add_argument("--ablation", choices=[*variants.KAFNET_ABLATIONS, *variants.REIMTS_ABLATIONS])
    parser.add_argument("--served", action="store_true", help="add the service's features and head")
    parser.add_argument("--periods", nargs="*", type=parse_duration, help="such as 12h 6h; by default, from the data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, help=f"by default {WIDTH}, or with --served the service's")
    parser.add_argument("--layers", type=int, default=1)
    recipe = parser.add_argument_group("departures from the protocol's training; see papers/fitting.py")
    recipe.add_argument("--annealed", action="store_true")
    recipe.add_argument("--recut", action="store_true", help="with --served: train at five more origins in each stay")
    for name, kind in RECIPE.items():
        recipe.add_argument(f"--{name.replace('_', '-')}", type=kind)
    options = parser.parse_args(arguments)
    if options.model == "best":
        options = parser.parse_args([*BEST.split(), *(arguments or sys.argv[1:]), "--model", "kafnet"])
    if options.periods and not options.model.startswith("reimts"):
        parser.error("--periods needs a reimts model")
    if options.recut and not options.served:
        parser.error("--recut needs --served")
    fitting = variants.KAFNET_ABLATIONS if options.model == "kafnet" else {}
    fitting = variants.REIMTS_ABLATIONS if options.model == "reimts-grafiti" else fitting
    if options.ablation and (options.served or options.ablation not in fitting):
        parser.error(f"the ablation {options.ablation} does not apply to this model")
    return options


def _samples(options: argparse.Namespace, sampler: Sampler) -> tuple[Shape, list[Samples]]:
    protocol = sampler.protocol
    train = recut(protocol, [hours * HOUR for hours in RECUT_HOURS]) if options.recut else protocol.train
    splits = train, protocol.validation, protocol.test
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


def _model(options: argparse.Namespace, shape: Shape, periods: list[float]) -> Model:
    seed, width, backbone = options.seed, options.width or WIDTH, options.model.removeprefix("reimts-")
    torch.manual_seed(seed)
    if options.served and options.model == "kafnet":
        return build("kafnet", shape, seed, blocks=options.layers, width=options.width or 48)
    if options.served:
        sizes = {"layers": options.layers} | ({"backbone_width": width} if options.width else {})
        return build("reimts", shape, seed, backbone=backbone, periods=periods, **sizes)
    if options.model == "kafnet":
        return variants.kafnet(shape, width, options.layers, options.ablation)
    return variants.PointReIMTS(shape, backbone, periods, width, options.layers, options.ablation)


def run(options: argparse.Namespace) -> dict[str, object]:
    protocol = protocol_a(options.source) if options.protocol == "a" else protocol_b(physionet.read(options.source))
    sampler = Sampler(protocol)
    shape, (train, validation, test) = _samples(options, sampler)
    periods = _periods(options, protocol, train)
    given = {name: value for name in RECIPE if (value := getattr(options, name)) is not None}
    recipe = replace(Recipe(protocol.epochs, protocol.pooled, protocol.rate_decay, annealed=options.annealed), **given)
    model = _model(options, shape, periods)
    train, validation, test = (samples.cut(model.sub_windows()) for samples in (train, validation, test))
    fitted = fit(model, train, validation, recipe, options.seed)
    result = {
        "period_hours": [round(period * protocol.lookback / HOUR, 2) for period in periods],
        "parameters": sum(p.numel() for p in fitted.model.parameters() if p.requires_grad),
        "cpu_seconds": round(fitted.cpu_seconds),
        "best_epoch": fitted.best_epoch,
        # The most that validation MSE ever rose above its best so far: divergence would show here.
        "worst_rise": round(np.max(fitted.curve / np.minimum.accumulate(fitted.curve)), 2),
        "validation": errors(predict(fitted.model, validation), validation, protocol.pooled),
    }
    if options.output:
        answers = predict(fitted.model, test)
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
