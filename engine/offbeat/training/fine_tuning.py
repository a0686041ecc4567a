"""Trains a model onwards on a stream's newest readings, mixed with older ones."""

import copy
from dataclasses import replace

import numpy as np

from offbeat.forecasting.pretrained import shipped_version
from offbeat.forecasting.scalers import NO_FENCE, Scaler
from offbeat.forecasting.trained import TrainedModel
from offbeat.history import History
from offbeat.settings import Settings
from offbeat.training import onward_share, shipped_for
from offbeat.training.batches import (
    BATCH,
    training_batches,
    weight_decay_for,
)
from offbeat.training.guidance import guided
from offbeat.training.stats import NEW_VARIABLE_READINGS, TrainingStats
from offbeat_models.registry import shared_weights, widened
from offbeat_models.training import Schedule, fit

TUNING_RATE = 0.0015
TUNING_EPOCHS = 15  # per new origin
TUNING_STEPS = (10, 60)
TUNING_CELL_BUDGET = 4_000_000
TUNING_MEMORY_EPOCHS = 3.0
RECENT_SHARE = 0.4
RECENT_CYCLES = 7
FADING = 1.5  # with a full store, the share of experience that it holds settles at 1 - 1 / FADING
SCALER_PACE = 0.05  # the most that a scaler moves towards the replay store's in one run
AVERAGING = 0.6  # the share of the running average that each run leaves in place


def fine_tune(model: TrainedModel, history: History, cycle: int, settings: Settings) -> TrainedModel:
    """Takes in the rows of `cycle`, the newest, mixed with older ones. Scalers follow and new variables are added."""
    rng = np.random.default_rng([settings.seed, cycle])
    stats, new, stored = TrainingStats(history, rng, cells=300_000), history.origins(since=cycle), history.origins()
    # What the model saw beyond the store counts for less as the stream goes on, or learning would grind to a halt.
    unstored = max(model.encoder.experience + new - stored, 0)
    experience = stored + unstored * float(np.exp(-FADING * new / model.encoder.experience))
    # A model that has seen far more than the store holds would forget more than it learned, so it moves less.
    share = stored / experience

    scalers = [
        _towards(old, stats.scaler(old.variable), SCALER_PACE * share) if old.variable in stats.readings else old
        for old in model.encoder.scalers
    ]
    known = {scaler.variable for scaler in scalers}
    fresh = [name for name in stats.commonest() if name not in known and stats.readings[name] >= NEW_VARIABLE_READINGS]
    scalers += map(stats.scaler, fresh[: max(settings.model.max_variables - len(scalers), 0)])
    encoder = replace(model.encoder, scalers=tuple(scalers), experience=experience)
    history.doubt_by(encoder.fence(history.variables))

    recent = np.exp((history.row_cycle - history.row_cycle.max()) / RECENT_CYCLES)
    chances = RECENT_SHARE * history.chances(recent) + (1 - RECENT_SHARE) * history.chances()
    steps = int(np.clip(TUNING_EPOCHS * new / BATCH, *TUNING_STEPS))
    steps = min(steps, int(TUNING_CELL_BUDGET / BATCH / stats.window_cells) + 3)
    decay = weight_decay_for(TUNING_RATE, TUNING_MEMORY_EPOCHS * experience) * share**2
    network, home, rate = widened(model.network, len(scalers), settings.seed), None, TUNING_RATE * share
    if encoder.start:  # a later release may ship other weights, which are no home for these
        home = shipped_for(encoder) if encoder.start == shipped_version() else network
        rate *= onward_share(experience)
    schedule = Schedule(steps, rate, decay, settings.seed + cycle, home, bool(home))
    network = fit(network, training_batches(stats, encoder, network, chances, rng), schedule, settings.model.device)
    return guided(TrainedModel(network, encoder), stats, settings, rng, chances, share)


def averaged(average: TrainedModel, student: TrainedModel) -> TrainedModel:
    """Moves a running average of weights towards the student's. It forecasts better than any one run's weights do."""
    network = copy.deepcopy(student.network)
    for new, old in shared_weights(network, average.network):
        new.lerp_(old, AVERAGING)
    return TrainedModel(network, student.encoder)


def _towards(old: Scaler, new: Scaler, share: float) -> Scaler:
    """The weights can follow only small moves. What it has met just widens, since the network does not depend on it."""
    fences = [fence for fence in (old.fence, new.fence) if fence != NO_FENCE] or [NO_FENCE]
    return replace(
        new,
        centre=old.centre + share * (new.centre - old.centre),
        scale=old.scale * (new.scale / old.scale) ** share,
        step=old.step * (new.step / old.step) ** share,
        fence=_hull(fences),
        familiar=_hull([old.familiar, new.familiar]),
        seen=_hull([old.seen, new.seen]),
        cadence=_hull(cadences) if (cadences := [own.cadence for own in (old, new) if own.cadence]) else None,
        trace=old.trace + share * (new.trace - old.trace),
    )


def _hull(ranges: list[tuple[float, float]]) -> tuple[float, float]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
