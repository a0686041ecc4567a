"""Makes the pretrained KAFNet, from `tasks.pretraining()` and simulated series, and from nothing else.

With --leave-out, it trains without those feeds and scores itself on them, which is how a design is chosen.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import task_files
from offbeat import TrainedModel
from offbeat.forecasting.encoding import Encoder
from offbeat.forecasting.inputs.relative import OWN_FEATURES, OWN_QUERY_FEATURES
from offbeat.forecasting.pretrained import WEIGHTS
from offbeat_models import QUANTILES, Batch, Model, Worker, build
from offbeat_models.runtime.devices import choose_device
from offbeat_models.training import Schedule, TrainingBatch, fit
from pretraining.corpus import SIMULATED, Feed, priors, random_view

STEPS, RATE, WEIGHT_DECAY = 60_000, 0.003, 0.03
VIEWS, VIEWS_PER_BATCH, SERIES_PER_VIEW = 200, 5, 128
ROUND = 8  # batches that are drawn together, after which a few views are replaced


class Batches(IterableDataset):
    def __init__(self, feeds: dict[str, Feed | None], general: Encoder, seed: int) -> None:
        self._feeds, self._general, self._seed = feeds, general, seed

    def __iter__(self) -> Iterator[TrainingBatch]:
        rng = np.random.default_rng([self._seed, get_worker_info().id])
        views = [random_view(self._feeds, self._general, rng) for _ in range(VIEWS // 4)]
        while True:
            views = [*views[-VIEWS:], random_view(self._feeds, self._general, rng)]
            # A batch is as wide as its widest window, so like goes with like.
            drawn = sorted(rng.choice(views, ROUND * VIEWS_PER_BATCH), key=lambda view: view.width)
            for first in rng.permutation(ROUND) * VIEWS_PER_BATCH:
                parts = [view.draw(rng, SERIES_PER_VIEW) for view in drawn[first : first + VIEWS_PER_BATCH]]
                target, weight = (torch.cat([getattr(part, name) for part in parts]) for name in ("target", "weight"))
                yield TrainingBatch(Batch.concat([part.batch for part in parts]), target, weight / VIEWS_PER_BATCH)


def pretrain(feeds: dict[str, Feed], options: argparse.Namespace) -> TrainedModel:
    general = Encoder(1, 1, (), np.finfo(np.float32).max.item(), relative=True, priors=priors(feeds))
    makers = 1 if choose_device(options.device).type == "cpu" else max(min(torch.get_num_threads() - 1, 16), 1)
    torch.set_num_threads(1)
    loader = DataLoader(
        Batches({**feeds, SIMULATED: None}, general, options.seed),
        batch_size=None,
        num_workers=makers,
        prefetch_factor=2 * ROUND,
        multiprocessing_context="spawn",  # Polars' threads do not survive a fork
    )

    def reported() -> Iterator[TrainingBatch]:
        began = time.monotonic()
        for step, batch in enumerate(loader):
            if step % 1000 == 0:
                print(f"step {step} of {options.steps}, after {time.monotonic() - began:.0f} s", file=sys.stderr)
            yield batch

    network = build("kafnet", general.shape, options.seed, width=options.width)
    network = fit(
        network, reported(), Schedule(options.steps, RATE, WEIGHT_DECAY, options.seed, muon=True), options.device
    )
    with torch.no_grad():  # their inputs have been zero. The last of the embedding's is a flag.
        network.embed.weight[:, -1 - OWN_FEATURES : -1] = network.head.query.weight[:, -OWN_QUERY_FEATURES:] = 0
    return TrainedModel(network, general)


def score(network: Model, general: Encoder, feed: Feed, views: int = 24) -> dict[str, float]:
    """Error over that of no change, as a geometric mean over views of the feed, and the 90% interval's coverage."""
    rng, worker, ratios, inside = np.random.default_rng(1), Worker(network, "cpu"), [], []
    for _ in range(views):
        drawn = random_view({"": feed}, general, rng).draw(rng, 3000)
        low, median, high = worker.run(drawn.batch)[:, [QUANTILES.index(level) for level in (0.05, 0.5, 0.95)]].T
        target, weight = drawn.target.numpy(), drawn.weight.numpy()
        ratios.append((weight @ abs(target - median) + 1e-9) / (weight @ abs(target) + 1e-9))
        inside.append(np.mean((low - 1e-3 <= target) & (target <= high + 1e-3)))
    return {"error": round(float(np.exp(np.log(ratios).mean())), 4), "coverage": round(float(np.mean(inside)), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    task_files.add_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="by default, the weights in the package")
    parser.add_argument("--leave-out", nargs="+", default=[], metavar="FEED")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    feeds = {name: Feed.of(readings) for name, readings in task_files.module(options).pretraining()}
    if unknown := set(options.leave_out) - set(feeds):
        parser.error(f"there is no feed {unknown.pop()}; choose from {', '.join(feeds)}")
    left_out = {name: feeds.pop(name) for name in options.leave_out}
    model = pretrain(feeds, options)
    if options.output or not left_out:
        (options.output or Path(str(WEIGHTS))).write_bytes(model.to_bytes())
    for name, feed in left_out.items():
        print(json.dumps({"feed": name} | score(model.network, model.encoder, feed)))


if __name__ == "__main__":
    main()
