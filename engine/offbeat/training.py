"""Fits a model, scalers included, to past readings."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from offbeat.arrays import Floats
from offbeat.encoding import Encoder, Scaler
from offbeat.errors import UsageError
from offbeat.features import describe
from offbeat.history import Examples, History
from offbeat.settings import Settings
from offbeat.trained import TrainedModel
from offbeat_models import build
from offbeat_models.training import Lesson, Schedule, fit

BATCH = 64
RATE = 0.008
WEIGHT_DECAY = 0.1
HIDDEN_SHARE = 0.1  # of series, hidden from the network in each lesson
UNSEEN_WEIGHT = 0.1  # of targets whose variable has no reading in the window; the service never asks for these
MIN_STEPS = 200
CELL_BUDGET = 600_000_000  # over a whole run, so that dense windows do not make training endless
SURVEY_CELLS = 4_000_000
FENCE_WIDTHS = 3  # beyond the bulk of a variable's values, in widths of that bulk


class Survey:
    """A fixed sample of a history's examples: how often each variable is a target, and how far it moves."""

    def __init__(self, history: History, rng: np.random.Generator) -> None:
        self.history = history
        self.window_cells = max(len(history.draw(rng, 64).windows.cells) / 64, 1)
        self.size = int(np.clip(SURVEY_CELLS / self.window_cells, 256, 20_000))
        examples = history.draw(rng, self.size)
        series = describe(examples.windows, history.variables, history.forecast)
        found = series.find(examples.queries.window, examples.queries.variable)
        self._variable = examples.queries.variable[found >= 0]
        last = series.features["last"][found[found >= 0]]
        self._moves = abs(history.variables.change(self._variable, last, examples.actual[found >= 0]))

    def scalers(self, limit: int) -> tuple[Scaler, ...]:
        """For the `limit` commonest variables, by name."""
        names = self.history.variables.names
        counts = np.bincount(self.history.cells["variable"], minlength=len(names))
        commonest = sorted(np.flatnonzero(counts).tolist(), key=lambda number: (-counts[number], names[number]))[:limit]
        return tuple(self._scaler(number) for number in sorted(commonest, key=lambda number: names[number]))

    def _scaler(self, number: int) -> Scaler:
        variables, cells = self.history.variables, self.history.cells
        name, kind, turn = variables.names[number], int(variables.kind[number]), float(variables.turn[number])
        values, moves = cells["value"][cells["variable"] == number], self._moves[self._variable == number]
        # The bulk leaves out at least one value at each end, so that one wild reading cannot set a scale.
        tail = min(max(0.002, 1.5 / len(values)), 0.5)
        low, centre, high = np.quantile(values, [tail, 0.5, 1 - tail], method="nearest").tolist()
        scale = float(abs(values.clip(low, high) - centre).mean()) or abs(centre) / 10 or 1.0
        width = high - low or scale
        fence = (low - FENCE_WIDTHS * width, high + FENCE_WIDTHS * width) if high > low else (-1e30, 1e30)
        if turn:
            centre, scale, width, fence = float(variables.low[number]) + turn / 2, turn / 4, turn, (-1e30, 1e30)
        # A few imagined moves of one scale stand in where there are few real ones.
        step = (float(moves.clip(max=width).sum()) + 2 * scale) / (len(moves) + 2)
        return Scaler(name, kind, centre, scale, max(step, scale / 50), fence)

    def emphasis(self) -> Floats:
        """Each variable's weight in the loss: rare ones count for more per target, and for less in total."""
        counts = np.bincount(self._variable, minlength=len(self.history.variables))
        weight: Floats = 1 / np.sqrt(counts + 0.01 * counts.max() + 1)
        return weight * self.size / max(float(weight @ counts), 1.0)


def lesson(
    examples: Examples, history: History, encoder: Encoder, emphasis: Floats, rng: np.random.Generator
) -> Lesson:
    variables = history.variables
    fence = encoder.fence(variables)
    series = describe(examples.windows, variables, history.forecast, fence)
    shown = rng.random(len(series.window)) >= HIDDEN_SHARE
    found = series.find(examples.queries.window, examples.queries.variable)
    low, high = fence[examples.queries.variable].T
    usable = np.append(shown, True)[found] & (low <= examples.actual) & (examples.actual <= high)
    queries = examples.queries.keep(usable)
    encoded = encoder.encode(series, queries, shown)
    variable, seen = queries.variable[encoded.known], found[usable][encoded.known] >= 0
    target = variables.change(variable, encoded.zero, examples.actual[usable][encoded.known]) / encoded.scale
    weight = emphasis[variable] * np.where(seen, encoded.scale / encoder.steps(variables)[variable], UNSEEN_WEIGHT)
    return Lesson(encoded.batch, torch.tensor(target).float(), torch.tensor(weight / len(examples.windows)).float())


def train(
    history: History, settings: Settings, on_progress: Callable[[int, int], None] = lambda done, total: None
) -> TrainedModel:
    """Repeatable from `settings.seed`. `on_progress` hears the steps done and planned."""
    if not len(history.row_time):
        raise UsageError(
            "there is nothing to learn from: no entity has two readings close enough in time, "
            "which is within twice the longest of forecast.horizons"
        )
    rng = np.random.default_rng(settings.seed)
    survey = Survey(history, rng)
    encoder = Encoder(
        settings.forecast.lookback, settings.forecast.longest, survey.scalers(settings.model.max_variables)
    )
    # An epoch has one origin in each quarter of the longest horizon.
    origins = history.duration.sum(dtype=float) / (settings.forecast.longest / 4)
    steps = max(int(settings.training.epochs * origins / BATCH), MIN_STEPS)
    steps = min(steps, settings.training.max_steps, int(CELL_BUDGET / BATCH / survey.window_cells) + 1)

    def lessons() -> Iterator[Lesson]:
        emphasis = survey.emphasis()
        for step in range(steps):
            on_progress(step + 1, steps)
            yield lesson(history.draw(rng, BATCH), history, encoder, emphasis, rng)

    options = settings.model.model_dump(include={"width"}, exclude_none=True)
    network = build(settings.model.name, encoder.shape, settings.seed, **options)
    return TrainedModel(fit(network, lessons(), Schedule(steps, RATE, WEIGHT_DECAY), settings.model.device), encoder)
