"""What training needs to know of a history: each variable's scaler, and the weight of each target in the loss."""

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.base.fairness import fair_shares, limit_of
from offbeat.features.series import describe
from offbeat.forecasting.scalers import FENCE_WIDTHS, NO_FENCE, Scaler
from offbeat.history import History
from offbeat.windows.screening import fences

AMOUNT_FENCE_WIDTHS = 30  # real amounts have far longer tails
SAMPLE_WINDOWS = 2000
TARGETS = 96  # per window. Those of a fast feed say much the same, so more would cost time and teach no more.
NEW_VARIABLE_READINGS = 50  # before a variable is worth a place in a model
# An entity stands out in a variable past these multiples of the next: in readings per hour, in the size of its moves,
# and in its distance from the centre. The last is lenient, since a station on a mountain is no fault.
DENSITY_LEAD, MOVE_LEAD, DISTANCE_LEAD = 3.0, 4.0, 30.0
SCALE_LEAD = 3.0
FAMILIAR_ORIGINS = 100  # a level is familiar if about so many origins' worth of the data lies beyond it
SEEN_SHARE = 4  # and it has been seen if that many times less does
FAMILIAR_TAILS = (0.002, 0.05)


class TrainingStats:
    """From a sample of examples that holds about `cells` cells."""

    def __init__(self, history: History, rng: np.random.Generator, cells: int) -> None:
        self.history, chances, variables = history, history.chances(), history.variables
        self.window_cells = max(len(history.draw(rng, 32, chances).windows.cells) / 32, 1)
        self._size = int(np.clip(cells / self.window_cells, 64, 20_000))
        examples = history.draw(rng, self._size, chances, most=TARGETS)
        # About one window per horizon at most: closer ones would pass the same readings off as more evidence.
        self.sample = examples.windows.take(np.arange(min(self._size, SAMPLE_WINDOWS, int(history.origins() / 4) + 1)))

        self._values: dict[int, tuple[Floats, Ints]] = {}  # by variable, with their entities
        self._odd: dict[int, Floats] = {}  # by variable, where any entity stands out: each entity's weight
        self._weigh_entities(rng)
        self.readings = {variables.names[number]: len(own[0]) for number, own in self._values.items() if len(own[0])}

        series = describe(examples.windows, variables, history.forecast.timescale, fences(variables))
        queries, entity = examples.queries, history.entity[examples.life]
        found = series.find(queries.window, queries.variable)
        soon = queries.time - examples.windows.origin[queries.window] <= history.forecast.timescale
        usable = (found >= 0) & soon & (rng.random(len(found)) < self.weights(entity[queries.window], queries.variable))
        self._variable, last = queries.variable[usable], series.features["last"][found[usable]]
        self._moves = abs(variables.change(self._variable, last, examples.actual[usable]))
        sound = self.weights(entity[series.window], series.variable) > 0.5
        self._described, self._features = series.variable[sound], series.features.compress(sound)

    def commonest(self) -> list[str]:
        return sorted(self.readings, key=lambda name: (-self.readings[name], name))

    def weights(self, entity: Ints, variable: Ints) -> Floats:
        """1, but where an entity's readings of a variable stand out from all the others'."""
        weights = np.ones(len(entity))
        for number, own in self._odd.items():
            chosen = np.flatnonzero(variable == number)
            weights[chosen] = own[entity[chosen]]
        return weights

    def scaler(self, name: str) -> Scaler:
        variables = self.history.variables
        number = variables.names.index(name)
        (values, entity), moves = self._values[number], self._moves[self._variable == number]
        tail = _tail(values)
        rare = max(float(np.clip(FAMILIAR_ORIGINS / self.history.origins(), *FAMILIAR_TAILS)), tail)
        tails = np.array([tail, rare, max(rare / SEEN_SHARE, tail)])
        centre, *ends = np.quantile(values, [0.5, *tails, *(1 - tails)], method="nearest").tolist()
        (low, high), familiar, seen = zip(ends[:3], ends[3:], strict=True)
        distance, counts = _means(entity, abs(values.clip(low, high) - centre))
        distance = distance.clip(max=limit_of(distance[counts > 0], SCALE_LEAD))
        scale = float(distance @ counts / len(values)) or abs(centre) / 10 or 1.0
        width, reach, trace = high - low or scale, FENCE_WIDTHS, 0.0
        if variables.is_amount(np.array(number)):
            reach = AMOUNT_FENCE_WIDTHS
            trace = float(np.quantile(values[values > 0], 0.05, method="lower")) / 2 if values.any() else scale / 100
        fence = (low - reach * width, high + reach * width) if high > low else NO_FENCE
        if turn := float(variables.turn[number]):
            centre, scale, width, fence = float(variables.low[number]) + turn / 2, turn / 4, turn, NO_FENCE
        # Two imagined moves of one scale stand in where there are few real ones.
        step = max((float(moves.clip(max=width).sum()) + 2 * scale) / (len(moves) + 2), scale / 50)
        kind, unit = int(variables.kind[number]), variables.unit(name)
        return Scaler(name, kind, centre, scale, step, fence, trace, unit, familiar, seen, self._cadence(number))

    def emphasis(self) -> Floats:
        """Each variable's weight in the loss: rare ones count for more per target, and for less in total."""
        counts = np.bincount(self._variable, minlength=len(self.history.variables))
        weight: Floats = 1 / np.sqrt(counts + 0.01 * counts.max() + 1)
        return weight * self._size / max(float(weight @ counts), 1.0)

    def _cadence(self, number: int) -> tuple[float, float] | None:
        own = self._features.compress((self._described == number) & (self._features["count"] > 1))
        if not len(own):
            return None
        shortest, longest = np.quantile(own["extent"] / (own["count"] - 1), [0.02, 0.98]).tolist()
        return shortest, longest

    def _weigh_entities(self, rng: np.random.Generator) -> None:
        """Fills in `_odd`, and `_values` with each entity's readings kept in proportion to its weight."""
        history, turn = self.history, self.history.variables.turn
        time, lengths = history.cells["time"], np.diff(history.start)
        lasting = time[history.start[1:] - 1] - time[history.start[:-1]] + history.forecast.timescale
        lasting, entities = np.bincount(history.entity, lasting), history.entity.repeat(lengths)
        owner = np.where(np.isfinite(history.quantity), history.cells["variable"], len(turn)).astype(np.uint16)
        order, counts = np.argsort(owner, kind="stable"), np.bincount(owner, minlength=len(turn) + 1)
        for number, cells in enumerate(np.split(order, counts.cumsum())[: len(turn)]):
            if not len(cells):
                continue
            values, entity = history.quantity[cells], entities[cells]
            bulk = values.clip(*np.quantile(values, [tail := _tail(values), 1 - tail], method="nearest"))
            level, count = _means(entity, bulk, len(lasting))
            present = count > 0
            weight = fair_shares(count / lasting, DENSITY_LEAD, present)
            if not turn[number]:
                same = entity[1:] == entity[:-1]
                move, pairs = _means(entity[1:][same], abs(np.diff(bulk))[same], len(lasting))
                distance, _ = _means(entity, abs(bulk - np.median(level[present])), len(lasting))
                # Squared, so that the further out an entity is, the less it pulls.
                weight *= (
                    np.minimum(fair_shares(move, MOVE_LEAD, pairs > 0), fair_shares(distance, DISTANCE_LEAD, present))
                    ** 2
                )
            if (weight < 1).any():
                self._odd[number], kept = weight, rng.random(len(cells)) < weight[entity]
                values, entity = values[kept], entity[kept]
            self._values[number] = values, entity


def _tail(values: Floats) -> float:
    """The share that the bulk leaves out at each end: at least one value, so that no wild reading sets a scale."""
    return min(max(0.002, 1.5 / len(values)), 0.5)


def _means(entity: Ints, values: Floats, entities: int = 0) -> tuple[Floats, Ints]:
    counts = np.bincount(entity, minlength=entities)
    return np.bincount(entity, values, entities) / counts.clip(1), counts
