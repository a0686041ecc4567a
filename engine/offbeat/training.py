"""Fits a model, scalers included, to past readings: from nothing, or onwards from another model."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from offbeat.arrays import Floats, Ints
from offbeat.encoding import NO_FENCE, SHAPE, Encoder, Scaler
from offbeat.errors import UsageError
from offbeat.grid import Windows
from offbeat.history import Examples, History
from offbeat.settings import ForecastSettings, Settings
from offbeat.survey import Survey
from offbeat.trained import TrainedModel
from offbeat_models import Model, ModelError, build
from offbeat_models.devices import choose_device
from offbeat_models.registry import find, shared_weights, widened
from offbeat_models.training import Lesson, Schedule, fit

BATCH = 64
RATE = 0.005
SHORT_RUN = 1500  # steps; a longer run takes a lower rate, which rare variables gain most from
MEMORY_EPOCHS = 3.0  # weight decay is set so that the weights forget over this many passes through the data
WEIGHT_DECAYS = (0.05, 2.0)
HIDDEN_SHARE = 0.1  # of series, hidden from the network in each lesson
UNSEEN_WEIGHT = 0.1  # of targets whose variable has no reading in the window; the service never asks for these
AMPLE_ORIGINS = 40_000  # beyond this, those two shrink: the data then has missing variables enough of its own
SCARCE_ORIGINS = 4000  # at or below this, inputs are disturbed at full strength
FEATURE_NOISE = 0.4
YOUNG_SHARE = 0.03  # of windows, cut short as if their entity had only just begun
FAR_FADING = 1.5  # the power of its lead by which a target past the timescale counts less
MIN_STEPS = 100
CELL_BUDGET = 400_000_000  # over a whole run, so that dense windows do not make training endless

TUNING_RATE = 0.0015
TUNING_EPOCHS = 15  # per new origin
TUNING_STEPS = (10, 60)
TUNING_CELL_BUDGET = 4_000_000
TUNING_MEMORY_EPOCHS = 3.0
RECENT_SHARE = 0.4
RECENT_CYCLES = 7
FADING = 1.5  # with a full store, the share of experience that it holds settles at 1 - 1 / FADING
SCALER_PACE = 0.05  # the most that a scaler moves towards the replay store's in one run
NEW_VARIABLE_READINGS = 50
AVERAGING = 0.6  # the share of the running average that each run leaves in place


def check_model(settings: Settings) -> None:
    """Raises UsageError now for what would otherwise stop a training run, perhaps hours later."""
    options = settings.model.architecture(settings.forecast.lookback)
    try:
        build(settings.model.name, replace(SHAPE, variables=1), **options)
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
    survey = Survey(history, rng, cells=4_000_000) if origins else None
    if survey is None or not survey.readings:
        raise UsageError(
            "there is nothing to learn from: no entity has two readings close enough in time, "
            "which is within twice the longest of forecast.horizons"
        )
    # A place in a model is for good, so rare names, which may be junk, get none in the second half.
    chosen = [
        name
        for place, name in enumerate(survey.commonest()[: settings.model.max_variables])
        if 2 * place < settings.model.max_variables or survey.readings[name] >= NEW_VARIABLE_READINGS
    ]
    scalers = tuple(map(survey.scaler, sorted(chosen)))
    encoder = Encoder(forecast.lookback, forecast.longest, scalers, origins, forecast.timescale)
    # Horizons past the timescale are more to learn.
    epochs = settings.training.epochs * (forecast.longest / forecast.timescale) ** 0.25
    steps = max(int(epochs * origins / BATCH), MIN_STEPS)
    steps = min(steps, settings.training.max_steps, int(CELL_BUDGET / BATCH / survey.window_cells) + 1)

    def lessons() -> Iterator[Lesson]:
        for step, lesson in enumerate(_lessons(survey, encoder, history.chances(), rng), 1):
            on_progress(step, steps)
            yield lesson

    name, options = (like.name, like.options) if like else _architecture(settings, survey, encoder)
    network = build(name, encoder.shape, settings.seed, **options)
    rate = RATE * min(SHORT_RUN / steps, 1) ** 0.5
    schedule = Schedule(steps, rate, _weight_decay(rate, MEMORY_EPOCHS * origins), settings.seed)
    return TrainedModel(fit(network, lessons(), schedule, settings.model.device), encoder)


def fine_tune(model: TrainedModel, history: History, cycle: int, settings: Settings) -> TrainedModel:
    """Takes in the rows of `cycle`, the newest, mixed with older ones. Scalers follow and new variables are added."""
    rng = np.random.default_rng([settings.seed, cycle])
    survey, new, stored = Survey(history, rng, cells=300_000), history.origins(since=cycle), history.origins()
    # What the model saw beyond the store counts for less as the stream goes on, or learning would grind to a halt.
    unstored = max(model.encoder.experience + new - stored, 0)
    experience = stored + unstored * float(np.exp(-FADING * new / model.encoder.experience))
    # A model that has seen far more than the store holds would forget more than it learned, so it moves less.
    share = stored / experience

    scalers = [
        _towards(old, survey.scaler(old.variable), SCALER_PACE * share) if old.variable in survey.readings else old
        for old in model.encoder.scalers
    ]
    known = {scaler.variable for scaler in scalers}
    fresh = [
        name for name in survey.commonest() if name not in known and survey.readings[name] >= NEW_VARIABLE_READINGS
    ]
    scalers += map(survey.scaler, fresh[: max(settings.model.max_variables - len(scalers), 0)])
    encoder = replace(model.encoder, scalers=tuple(scalers), experience=experience)

    recent = np.exp((history.row_cycle - history.row_cycle.max()) / RECENT_CYCLES)
    chances = RECENT_SHARE * history.chances(recent) + (1 - RECENT_SHARE) * history.chances()
    steps = int(np.clip(TUNING_EPOCHS * new / BATCH, *TUNING_STEPS))
    steps = min(steps, int(TUNING_CELL_BUDGET / BATCH / survey.window_cells) + 3)
    decay = _weight_decay(TUNING_RATE, TUNING_MEMORY_EPOCHS * experience) * share**2
    schedule = Schedule(steps, TUNING_RATE * share, decay, settings.seed + cycle)
    network = widened(model.network, len(scalers), settings.seed)
    return TrainedModel(fit(network, _lessons(survey, encoder, chances, rng), schedule, settings.model.device), encoder)


def averaged(average: TrainedModel, student: TrainedModel) -> TrainedModel:
    """Moves a running average of weights towards the student's. It forecasts better than any one run's weights do."""
    network = copy.deepcopy(student.network)
    for new, old in shared_weights(network, average.network):
        new.lerp_(old, AVERAGING)
    return TrainedModel(network, student.encoder)


def nearness(lead: Ints, forecast: ForecastSettings) -> Floats:
    """A target's weight. Far ones are many and their errors large, so at full weight they would drown the near ones."""
    weight: Floats = np.minimum(forecast.timescale / lead, 1) ** FAR_FADING
    return weight


def _architecture(settings: Settings, survey: Survey, encoder: Encoder) -> tuple[str, dict[str, Any]]:
    sample = encoder.describe(survey.sample, survey.history.variables)
    chosen = find(settings.model.name).options_for(
        encoder.encode(sample, sample.at_horizons(sample.newest, (0,))).batch
    )
    return settings.model.name, chosen | settings.model.architecture(settings.forecast.lookback)


def _weight_decay(rate: float, memory_origins: float) -> float:
    return float(np.clip(BATCH / (rate * memory_origins), *WEIGHT_DECAYS))


def _towards(old: Scaler, new: Scaler, share: float) -> Scaler:
    """The weights can follow only small moves. What it has met just widens, since the network does not depend on it."""
    fences = [fence for fence in (old.fence, new.fence) if fence != NO_FENCE] or [NO_FENCE]
    return replace(
        new,
        centre=old.centre + share * (new.centre - old.centre),
        scale=old.scale * (new.scale / old.scale) ** share,
        step=old.step * (new.step / old.step) ** share,
        fence=_hull(fences),
        familiar=_hull([old.levels()[0], new.levels()[0]]),
        seen=_hull([old.levels()[1], new.levels()[1]]),
        cadence=_hull(cadences) if (cadences := [own.cadence for own in (old, new) if own.cadence]) else None,
        trace=old.trace + share * (new.trace - old.trace),
    )


def _hull(ranges: list[tuple[float, float]]) -> tuple[float, float]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _lessons(survey: Survey, encoder: Encoder, chances: Floats, rng: np.random.Generator) -> Iterator[Lesson]:
    """Each is made while the one before is being learned. One thread makes them all, in order, so seeds reproduce."""
    history, emphasis = survey.history, survey.emphasis()

    def make() -> Lesson:
        return _lesson(history.draw(rng, BATCH, chances), survey, encoder, emphasis, rng)

    with ThreadPoolExecutor(1, "lessons") as maker:
        coming = maker.submit(make)
        while True:
            ready, coming = coming.result(), maker.submit(make)
            yield ready


def _young(windows: Windows, lookback: int, rng: np.random.Generator) -> Windows:
    """Some keep only their newest readings: from the last row alone to half a look-back."""
    reach = np.where(rng.random(len(windows)) < YOUNG_SHARE, lookback / 2 * rng.random(len(windows)) ** 3, np.inf)
    time, window = windows.cells["time"], windows.cell_window()
    return windows.keep(time[windows.start[1:][window] - 1] - time <= reach[window])


def _lesson(examples: Examples, survey: Survey, encoder: Encoder, emphasis: Floats, rng: np.random.Generator) -> Lesson:
    history, variables = survey.history, survey.history.variables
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
    encoded = encoder.encode(series, queries, shown, rng.normal(0, scarcity, len(shown)) * series.features["moving"])
    noise = rng.normal(0, FEATURE_NOISE * scarcity**0.5, encoded.batch.features.shape)
    encoded.batch.features.add_(torch.from_numpy(noise).float())
    variable, seen = queries.variable[encoded.known], found[usable][encoded.known] >= 0
    target = variables.change(variable, encoded.zero, examples.actual[usable][encoded.known]) / encoded.scale
    weight = emphasis[variable] * np.where(
        seen, encoded.scale / encoder.steps(variables)[variable], UNSEEN_WEIGHT * need
    )
    window = queries.window[encoded.known]
    weight *= survey.weights(history.entity[examples.life[window]], variable)
    weight *= nearness(queries.time[encoded.known] - examples.windows.origin[window], history.forecast)
    return Lesson(encoded.batch, torch.tensor(target).float(), torch.tensor(weight / len(examples.windows)).float())
