"""Fits a model, scalers included, to past readings. `train` makes a new one, and `fine_tuning` goes on with one.

It takes a History and gives a TrainedModel. It does no I/O, and knows nothing of Engines or of the Learner.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np

from offbeat.base.errors import UsageError
from offbeat.forecasting.encoding import Encoder
from offbeat.forecasting.inputs import absolute, relative
from offbeat.forecasting.inputs.surroundings import Constant
from offbeat.forecasting.pretrained import shipped, shipped_version
from offbeat.forecasting.trained import TrainedModel
from offbeat.history import History
from offbeat.settings import Settings
from offbeat.training.batches import BATCH, training_batches, weight_decay_for
from offbeat.training.guidance import guided
from offbeat.training.stats import NEW_VARIABLE_READINGS, TrainingStats
from offbeat_models import Model, ModelError, build
from offbeat_models.kafnet.network import KAFNet
from offbeat_models.registry import find, widened
from offbeat_models.runtime.devices import choose_device
from offbeat_models.training import Schedule, TrainingBatch, fit

RATE = 0.005
ONWARD_RATE, ONWARD_ORIGINS = 0.002, 20_000  # from pretrained weights; with fewer origins, the rate is lower
SHORT_RUN = 1500  # steps; a longer run takes a lower rate, which rare variables gain most from
MEMORY_EPOCHS = 3.0  # weight decay is set so that the weights forget over this many passes through the data
MIN_STEPS = 100
CELL_BUDGET = 400_000_000  # over a whole run, so that dense windows do not make training endless


def check_model(settings: Settings) -> None:
    """Raises UsageError now for what would otherwise stop a training run, perhaps hours later."""
    options = settings.model.architecture(settings.forecast.lookback)
    try:
        form = relative if find(settings.model.name).relative else absolute
        build(settings.model.name, replace(form.SHAPE, variables=1), **options)
        choose_device(settings.model.device)
    except ModelError as error:
        raise UsageError(str(error)) from None


def train(
    history: History,
    settings: Settings,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    like: Model | None = None,
) -> TrainedModel:
    """Repeatable from `settings.seed`. `on_progress` hears the steps done and planned.

    The architecture is that of `like`, or else the one in the settings.
    """
    if like is None:
        check_model(settings)
    forecast = settings.forecast
    rng, origins = np.random.default_rng(settings.seed), history.origins()
    stats = TrainingStats(history, rng, cells=4_000_000) if origins else None
    if stats is None or not stats.readings:
        raise UsageError(
            "there is nothing to learn from: no entity has two readings close enough in time, "
            "which is within twice the longest of forecast.horizons"
        )
    # A place in a model is for good, so rare names, which may be junk, get none in the second half.
    chosen = [
        name
        for place, name in enumerate(stats.commonest()[: settings.model.max_variables])
        if 2 * place < settings.model.max_variables or stats.readings[name] >= NEW_VARIABLE_READINGS
    ]
    scalers = tuple(map(stats.scaler, sorted(chosen)))
    name = like.name if like else settings.model.name
    encoder = Encoder(forecast.lookback, forecast.longest, scalers, origins, forecast.timescale, find(name).relative)
    encoder = replace(encoder, neighbours=neighbours_in(history), constants=constants_in(history))
    history.doubt_by(encoder.fence(history.variables))
    options = like.options if like else _options(settings, stats, encoder)
    # Horizons past the timescale are more to learn.
    epochs = settings.training.epochs * (forecast.longest / forecast.timescale) ** 0.25
    steps = max(int(epochs * origins / BATCH), MIN_STEPS)
    steps = min(steps, settings.training.max_steps, int(CELL_BUDGET / BATCH / stats.window_cells) + 1)

    def batches() -> Iterator[TrainingBatch]:
        for step, batch in enumerate(training_batches(stats, encoder, network, history.chances(), rng), 1):
            on_progress(step, steps)
            yield batch

    rate, start = RATE * min(SHORT_RUN / steps, 1) ** 0.5, None
    if settings.model.start == "pretrained" and _is_shipped(name, options):
        network = start = shipped_for(encoder)
        encoder = replace(encoder, priors=shipped().encoder.priors, start=shipped_version())
        rate = min(rate, ONWARD_RATE * onward_share(origins))
    else:
        network = build(name, encoder.shape, settings.seed, **options)
    schedule = Schedule(steps, rate, weight_decay_for(rate, MEMORY_EPOCHS * origins), settings.seed, start, bool(start))
    return guided(
        TrainedModel(fit(network, batches(), schedule, settings.model.device), encoder),
        stats,
        settings,
        rng,
        history.chances(),
    )


def onward_share(origins: float) -> float:
    """Of the usual rate, for a model that began from the pretrained weights."""
    return float(min(origins / ONWARD_ORIGINS, 1) ** 0.5)


def shipped_for(encoder: Encoder) -> Model:
    """The pretrained network, with room for an encoder's variables and inputs."""
    network = cast(KAFNet, shipped().network).with_inputs(encoder.shape.features, encoder.shape.leans)
    return widened(network, len(encoder.scalers))


def neighbours_in(history: History) -> Literal["placed", "unplaced"] | None:
    if not history.surroundings.settings.neighbours:
        return None
    return "placed" if history.surroundings.table.placed else "unplaced"


def constants_in(history: History) -> tuple[Constant, ...]:
    """The columns of the entity table that tell its entities apart."""
    table, found = history.surroundings.table, []
    for name in sorted(table.numbers):
        values = table.column(name, history.keys).drop_nulls().to_numpy()
        if len(values) and (spread := float(abs(values - (centre := float(np.median(values)))).mean())):
            found.append(Constant(name, centre, spread))
    return tuple(found)


def _is_shipped(name: str, options: dict[str, Any]) -> bool:
    return name == shipped().network.name and shipped().network.options | options == shipped().network.options


def _options(settings: Settings, stats: TrainingStats, encoder: Encoder) -> dict[str, Any]:
    sample = encoder.describe(stats.sample, stats.history.variables)
    batch = encoder.encode(sample, sample.at_horizons(sample.newest, (0,))).batch
    return find(settings.model.name).options_for(batch) | settings.model.architecture(settings.forecast.lookback)
