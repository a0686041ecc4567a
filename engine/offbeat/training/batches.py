"""Draws batches to train on from a history, with each target's weight and the disturbances that curb memorising."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from offbeat.base.arrays import Floats, Ints
from offbeat.features.series import TOTAL, VALUE, Queries
from offbeat.forecasting.encoding import Encoder
from offbeat.forecasting.novelty import SCARCE_ORIGINS
from offbeat.history import Examples, History
from offbeat.settings import ForecastSettings
from offbeat.training.stats import TARGETS, TrainingStats
from offbeat.windows.grid import CONSTANTS, Windows
from offbeat.windows.subwindows import Cuts
from offbeat_models import Model
from offbeat_models.training import TrainingBatch

BATCH = 64
WEIGHT_DECAYS = (0.05, 2.0)
HIDDEN_SHARE = 0.1  # of series, hidden from the network in each batch
UNSEEN_WEIGHT = 0.1  # of targets whose variable has no reading in the window; the service never asks for these
AMPLE_ORIGINS = 40_000  # beyond this, those two shrink: the data then has missing variables enough of its own
FEATURE_NOISE, ONWARD_NOISE = 0.4, 0.25  # from nothing, and from pretrained weights
YOUNG_SHARE = 0.03  # of windows, cut short as if their entity had only just begun
FORGETFUL_SHARE = 0.1  # of windows, shown with no long memory
UNLISTED_SHARE = 0.2  # of windows, shown as if the entity table lacked their entity
SPAN_SHARE, SPAN_WEIGHT = 0.5, 0.7  # of a window's spans that are asked about, and the weight of each
LOUDEST = 6.0  # the most that a target counts for, where its series' scale is that many of its variable's steps
FAR_FADING = 1.5  # the power of its lead by which a target past the timescale counts less


def nearness(lead: Ints, forecast: ForecastSettings) -> Floats:
    """A target's weight. Far ones are many and their errors large, so at full weight they would drown the near ones."""
    weight: Floats = np.minimum(forecast.timescale / lead, 1) ** FAR_FADING
    return weight


def weight_decay_for(rate: float, memory_origins: float) -> float:
    return float(np.clip(BATCH / (rate * memory_origins), *WEIGHT_DECAYS))


def training_batches(
    stats: TrainingStats, encoder: Encoder, network: Model, chances: Floats, rng: np.random.Generator
) -> Iterator[TrainingBatch]:
    """Each is made while the one before is being learned. One thread makes them all, in order, so seeds reproduce."""
    history, emphasis = stats.history, stats.emphasis()
    cuts = network.sub_windows()

    def make() -> TrainingBatch:
        examples = history.draw(rng, BATCH, chances, most=TARGETS, disturbed=True)
        return training_batch(examples, stats, encoder, encoder, cuts, emphasis, rng)

    with ThreadPoolExecutor(1, "batches") as maker:
        coming = maker.submit(make)
        while True:
            ready, coming = coming.result(), maker.submit(make)
            yield ready


def _young(windows: Windows, lookback: int, rng: np.random.Generator) -> Windows:
    """Some keep only their newest readings: from the last row alone to half a look-back."""
    reach = np.where(rng.random(len(windows)) < YOUNG_SHARE, lookback / 2 * rng.random(len(windows)) ** 3, np.inf)
    time, window = windows.cells["time"], windows.cell_window()
    forgetful = np.isfinite(reach) | (rng.random(len(windows)) < FORGETFUL_SHARE)
    if given := windows.outside.get(CONSTANTS):
        unlisted = given.emptied(rng.random(len(windows)) < UNLISTED_SHARE)
        windows = replace(windows, outside={**windows.outside, CONSTANTS: unlisted})
    return windows.keep(time[windows.start[1:][window] - 1] - time <= reach[window]).without_memory(forgetful)


def with_spans(examples: Examples, history: History, rng: np.random.Generator, share: float = SPAN_SHARE) -> Examples:
    """Each window's end at one random lead. Half are at a horizon from its newest reading, as published ones are."""
    windows, forecast = examples.windows, history.forecast
    newest = np.where(np.diff(windows.start) > 0, np.append(windows.cells["time"], 0)[windows.start[1:] - 1], 0)
    anywhere = windows.origin + rng.integers(1, forecast.longest + 1, len(windows))
    at_horizon = newest + rng.choice(forecast.horizons, len(windows))
    until = np.where((rng.random(len(windows)) < 0.5) & (at_horizon > windows.origin), at_horizon, anywhere)
    spans, actual = history.spans(examples.life, windows.origin, until)
    kept = (rng.random(len(actual)) < share) | (spans.span == TOTAL)
    queries = Queries.concat([examples.queries, spans.keep(kept)])
    return replace(examples, queries=queries, actual=np.append(examples.actual, actual[kept]))


def training_batch(
    examples: Examples,
    stats: TrainingStats,
    encoder: Encoder,
    measure: Encoder,
    cuts: Cuts,
    emphasis: Floats,
    rng: np.random.Generator,
) -> TrainingBatch:
    """The scalers of `measure` say which targets are wild, and what an error counts for."""
    history, variables = stats.history, stats.history.variables
    examples = with_spans(examples, history, rng) if encoder.relative else examples
    series = encoder.describe(_young(examples.windows, encoder.lookback, rng), variables)
    need = min(AMPLE_ORIGINS / encoder.experience, 1) ** 0.5
    shown = rng.random(len(series.window)) >= HIDDEN_SHARE * need
    found = series.find(examples.queries.window, examples.queries.variable)
    low, high = measure.fence(variables)[examples.queries.variable].T
    high = np.where(examples.queries.span == TOTAL, np.inf, high)
    usable = np.append(shown, True)[found] & (low <= examples.actual) & (examples.actual <= high)
    queries = examples.queries.keep(usable)
    # With little data, levels and features would identify each example. A variable that sits at a cap keeps its level.
    scarcity = min(SCARCE_ORIGINS / encoder.experience, 1)
    encoded = encoder.encode(
        series, queries, cuts, shown, rng.normal(0, scarcity, len(shown)) * series.features["moving"]
    )
    if loudness := 0 if encoder.general else ONWARD_NOISE if encoder.start else FEATURE_NOISE:
        noise = rng.normal(0, loudness * scarcity**0.5, encoded.batch.features.shape)
        encoded.batch.features.add_(torch.from_numpy(noise).float())
    queries, found, actual = queries.keep(encoded.known), found[usable][encoded.known], examples.actual[usable]
    variable, lead = queries.variable, queries.time - examples.windows.origin[queries.window]
    target = variables.change(variable, encoded.zero, actual[encoded.known]) / encoded.scale
    size = encoded.scale / measure.steps(variables)[variable]
    if encoder.relative:
        totals = queries.span == TOTAL
        size[totals] /= series.readings_in(found[totals], (queries.time - series.newest[queries.window])[totals])
        size = size.clip(max=LOUDEST)
    weight = emphasis[variable] * np.where(found >= 0, size, UNSEEN_WEIGHT * need)
    weight *= stats.weights(history.entity[examples.life[queries.window]], variable)
    weight *= np.where(queries.span == VALUE, nearness(lead, history.forecast), SPAN_WEIGHT)
    target, weight = target.clip(-1e6, 1e6), weight / len(examples.windows)
    return TrainingBatch(encoded.batch, torch.tensor(target).float(), torch.tensor(weight).float())
