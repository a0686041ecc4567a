"""Draws batches to train on from a history, with each target's weight and the disturbances that curb memorising."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from offbeat.base.arrays import Floats, Ints
from offbeat.forecasting.encoding import Encoder
from offbeat.history import Examples
from offbeat.settings import ForecastSettings
from offbeat.training.stats import TrainingStats
from offbeat.windows.grid import Windows
from offbeat.windows.subwindows import Cuts
from offbeat_models import Model
from offbeat_models.training import TrainingBatch

BATCH = 64
WEIGHT_DECAYS = (0.05, 2.0)
HIDDEN_SHARE = 0.1  # of series, hidden from the network in each batch
UNSEEN_WEIGHT = 0.1  # of targets whose variable has no reading in the window; the service never asks for these
AMPLE_ORIGINS = 40_000  # beyond this, those two shrink: the data then has missing variables enough of its own
SCARCE_ORIGINS = 4000  # at or below this, inputs are disturbed at full strength
FEATURE_NOISE = 0.4
YOUNG_SHARE = 0.03  # of windows, cut short as if their entity had only just begun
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
        return _training_batch(history.draw(rng, BATCH, chances), stats, encoder, cuts, emphasis, rng)

    with ThreadPoolExecutor(1, "batches") as maker:
        coming = maker.submit(make)
        while True:
            ready, coming = coming.result(), maker.submit(make)
            yield ready


def _young(windows: Windows, lookback: int, rng: np.random.Generator) -> Windows:
    """Some keep only their newest readings: from the last row alone to half a look-back."""
    reach = np.where(rng.random(len(windows)) < YOUNG_SHARE, lookback / 2 * rng.random(len(windows)) ** 3, np.inf)
    time, window = windows.cells["time"], windows.cell_window()
    return windows.keep(time[windows.start[1:][window] - 1] - time <= reach[window])


def _training_batch(
    examples: Examples, stats: TrainingStats, encoder: Encoder, cuts: Cuts, emphasis: Floats, rng: np.random.Generator
) -> TrainingBatch:
    history, variables = stats.history, stats.history.variables
    fence = encoder.fence(variables)
    series = encoder.describe(_young(examples.windows, encoder.lookback, rng), variables)
    need = min(AMPLE_ORIGINS / encoder.experience, 1) ** 0.5
    shown = rng.random(len(series.window)) >= HIDDEN_SHARE * need
    found = series.find(examples.queries.window, examples.queries.variable)
    low, high = fence[examples.queries.variable].T
    usable = np.append(shown, True)[found] & (low <= examples.actual) & (examples.actual <= high)
    queries = examples.queries.keep(usable)
    # With little data, levels and features would identify each example. A variable that sits at a cap keeps its level.
    scarcity = min(SCARCE_ORIGINS / encoder.experience, 1)
    encoded = encoder.encode(
        series, queries, cuts, shown, rng.normal(0, scarcity, len(shown)) * series.features["moving"]
    )
    noise = rng.normal(0, FEATURE_NOISE * scarcity**0.5, encoded.batch.features.shape)
    encoded.batch.features.add_(torch.from_numpy(noise).float())
    variable, seen = queries.variable[encoded.known], found[usable][encoded.known] >= 0
    target = variables.change(variable, encoded.zero, examples.actual[usable][encoded.known]) / encoded.scale
    weight = emphasis[variable] * np.where(
        seen, encoded.scale / encoder.steps(variables)[variable], UNSEEN_WEIGHT * need
    )
    window = queries.window[encoded.known]
    weight *= stats.weights(history.entity[examples.life[window]], variable)
    weight *= nearness(queries.time[encoded.known] - examples.windows.origin[window], history.forecast)
    return TrainingBatch(
        encoded.batch, torch.tensor(target).float(), torch.tensor(weight / len(examples.windows)).float()
    )
