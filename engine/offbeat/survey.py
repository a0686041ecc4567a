"""What training needs to know of a history: each variable's scaler, and its weight in the loss."""

import numpy as np

from offbeat.arrays import Floats
from offbeat.encoding import Scaler
from offbeat.features import describe
from offbeat.history import History

FENCE_WIDTHS = 3  # beyond the bulk of a variable's values, in widths of that bulk
AMOUNT_FENCE_WIDTHS = 30  # real amounts have far longer tails
SAMPLE_WINDOWS = 2000
NO_FENCE = (-1e30, 1e30)


class Survey:
    """From a sample of examples that holds about `cells` cells."""

    def __init__(self, history: History, rng: np.random.Generator, cells: int) -> None:
        self.history, chances = history, history.chances()
        self.window_cells = max(len(history.draw(rng, 32, chances).windows.cells) / 32, 1)
        self._size = int(np.clip(cells / self.window_cells, 64, 20_000))
        examples = history.draw(rng, self._size, chances)
        # About one window per horizon at most: closer ones would pass the same readings off as more evidence.
        self.sample = examples.windows.take(np.arange(min(self._size, SAMPLE_WINDOWS, int(history.origins() / 4) + 1)))
        series = describe(examples.windows, history.variables, history.forecast)
        found = series.find(examples.queries.window, examples.queries.variable)
        self._variable = examples.queries.variable[found >= 0]
        last = series.features["last"][found[found >= 0]]
        self._moves = abs(history.variables.change(self._variable, last, examples.actual[found >= 0]))
        self._owner = np.where(np.isfinite(history.quantity), history.cells["variable"], len(history.variables))
        counts = np.bincount(self._owner, minlength=len(history.variables)).tolist()
        self.readings = {name: count for name, count in zip(history.variables.names, counts, strict=False) if count}

    def commonest(self) -> list[str]:
        return sorted(self.readings, key=lambda name: (-self.readings[name], name))

    def scaler(self, name: str) -> Scaler:
        variables = self.history.variables
        number = variables.names.index(name)
        values, moves = self.history.quantity[self._owner == number], self._moves[self._variable == number]
        # The bulk leaves out at least one value at each end, so that one wild reading cannot set a scale.
        tail = min(max(0.002, 1.5 / len(values)), 0.5)
        low, centre, high = np.quantile(values, [tail, 0.5, 1 - tail], method="nearest").tolist()
        scale = float(abs(values.clip(low, high) - centre).mean()) or abs(centre) / 10 or 1.0
        width, reach, trace = high - low or scale, FENCE_WIDTHS, 0.0
        if variables.is_amount(np.array(number)):
            reach = AMOUNT_FENCE_WIDTHS
            trace = float(np.quantile(values[values > 0], 0.05, method="lower")) / 2 if values.any() else scale / 100
        fence = (low - reach * width, high + reach * width) if high > low else NO_FENCE
        if turn := float(variables.turn[number]):
            centre, scale, width, fence = float(variables.low[number]) + turn / 2, turn / 4, turn, NO_FENCE
        # Two imagined moves of one scale stand in where there are few real ones.
        step = (float(moves.clip(max=width).sum()) + 2 * scale) / (len(moves) + 2)
        return Scaler(
            name, int(variables.kind[number]), centre, scale, max(step, scale / 50), fence, trace, variables.unit(name)
        )

    def emphasis(self) -> Floats:
        """Each variable's weight in the loss: rare ones count for more per target, and for less in total."""
        counts = np.bincount(self._variable, minlength=len(self.history.variables))
        weight: Floats = 1 / np.sqrt(counts + 0.01 * counts.max() + 1)
        return weight * self._size / max(float(weight @ counts), 1.0)
