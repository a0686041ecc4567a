"""Finds a sensor that creeps away from its neighbours, or from its outside forecast.

The other detectors follow a slow change as if it were the season. A difference from a reference has no season to
speak of, so each series' daily median is taken, and River's Page-Hinkley test looks for a lasting change in that. As
in `shifts`, its alarm stands only if the change is large in practice too.
"""

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Record, Records, with_room
from offbeat.base.durations import DAY
from offbeat.features.neighbours import COMPARED
from offbeat.features.series import Series
from offbeat.monitoring.sensors import SensorChange
from offbeat.settings import ForecastSettings
from offbeat.windows.entities import Entities
from offbeat.windows.grid import NEARBY
from offbeat.windows.variables import LEVEL, Variables
from offbeat_models.runtime.compiled import compiled

# In days. The recent ones are held against all but the last SUSPECT, or while there are few, against the first.
KEPT, SUSPECT, RECENT, FIRST, YEAR = 80, 20, 10, 7, 365
DEVIATIONS = 2.0  # of a day's difference
HOURS = 24
LEAST_SWINGS = 0.5  # of the series' standard deviation within a day, as a mean over up to a YEAR
AGAINST = ("its neighbours", "its outside forecast")
BIAS = np.dtype(
    [
        *((name, np.int32) for name in ("slot", "variable", "against", "filled", "count", "open_for", "watched")),
        ("day", np.int64),  # today's number
        ("compared", np.int64, (2, COMPARED)),  # as in NEARBY_ROW: on that day, and on the one before
        ("start", np.int64),  # of its open episode
        *((name, np.float64) for name in ("swing", "usual", "size")),
        ("hours", np.float32, (COMPARED, HOURS)),  # today's differences, of which the first `count` are filled
        ("hour", np.int64),  # the number of the last of those
        ("offset", np.float64, COMPARED),  # each one's usual difference, less what they have in common
        ("days", np.float32, KEPT),  # that which they have in common
    ]
)


class BiasWatch:
    def __init__(self, forecast: ForecastSettings, entities: Entities, variables: Variables) -> None:
        self._day, self._entities, self._variables = min(DAY, 2 * forecast.lookback), entities, variables
        self.load(np.empty(0, BIAS))

    def load(self, rows: Records) -> None:
        self._table, self._used = rows, len(rows)
        self._places = dict(zip(_keys(rows["slot"], rows["variable"], rows["against"]), range(len(rows)), strict=True))

    @property
    def rows(self) -> Records:
        return self._table[: self._used]

    def inspect(self, slots: Ints, series: Series, guided: Floats | None) -> list[SensorChange]:
        """Takes windows at the end of a stride, and each series' difference from its outside forecast."""
        difference = np.full((len(series.window), COMPARED), np.nan if guided is None else guided[:, None])
        swing = series.features["spread"] / 2  # a whole window's is about twice a day's
        compared, against = np.zeros(difference.shape, np.int64), np.ones(len(swing), bool)
        if nearby := series.outside.get(NEARBY):
            found = series.find(nearby.owners(), nearby.rows["variable"].astype(np.int64))
            heard = (found >= 0) & ~np.isnan(nearby.rows["bias"][:, 0])
            found, rows = found[heard], nearby.rows.compress(heard)
            difference[found], swing[found], compared[found] = rows["bias"], rows["swing"], rows["compared"]
            against[found] = False
        chosen = np.flatnonzero(~np.isnan(difference[:, 0]) & (series.variables.kind[series.variable] == LEVEL))
        places = self._admit(slots[series.window[chosen]], series.variable[chosen], against[chosen])
        hour = series.time[series.start[chosen + 1] - 1] // max(self._day // HOURS, 1)
        completed = _add(self._table, places, hour, difference[chosen], swing[chosen], compared[chosen])
        return [change for place in np.unique(places[completed]).tolist() for change in self._judge(self._table[place])]

    def put(self, slot: int, rows: Records) -> list[SensorChange]:
        """Gives an entity these histories, and returns the episodes that go on with them.

        A history that it has already stands, if that is as long or has an open episode.
        """
        places = self._admit(np.full(len(rows), slot), rows["variable"].astype(np.int64), rows["against"] == 1)
        held = self._table.take(places)
        unused = (held["watched"] == 0) & (held["count"] == 0)
        places = places[wins := (unused | (rows["watched"] > held["watched"])) & (held["start"] == NEVER)]
        self._table[places] = rows.compress(wins)
        self._table["slot"][places] = slot
        return [self._change(row, ended=False) for row in self._table.take(places) if row["start"] != NEVER]

    def drop(self, slots: Ints) -> list[SensorChange]:
        """Stops watching these entities, and returns the episodes that this ends."""
        return self._remove(np.isin(self.rows["slot"], slots))

    def renumber(self, numbers: Ints) -> list[SensorChange]:
        """Gives variables their new numbers, and returns the episodes that end because theirs is -1."""
        ended = self._remove(numbers[self.rows["variable"]] < 0)
        self.rows["variable"] = numbers[self.rows["variable"]]
        self.load(self.rows)
        return ended

    def _remove(self, gone: Flags) -> list[SensorChange]:
        if not gone.any():
            return []
        ended = [self._change(row, ended=True) for row in self.rows.compress(gone & (self.rows["start"] != NEVER))]
        self.load(self.rows.compress(~gone))
        return ended

    def _admit(self, slot: Ints, variable: Ints, against: Flags) -> Ints:
        places = np.array(
            [self._places.setdefault(key, len(self._places)) for key in _keys(slot, variable, against)], np.int64
        )
        new, self._used = places >= self._used, len(self._places)
        self._table = with_room(self._table, self._used)
        for name, column in (
            ("slot", slot[new]),
            ("variable", variable[new]),
            ("against", against[new]),
            ("start", NEVER),
        ):
            self._table[name][places[new]] = column
        return places

    def _judge(self, row: Records) -> list[SensorChange]:
        days = row["days"][: row["filled"]].astype(float)
        if row["start"] != NEVER:
            back = (np.median(days[-RECENT // 2 :]) - row["usual"]) / row["size"] < 0.5
            if not back and row["open_for"] < KEPT:
                return []
            change = self._change(row, ended=True)
            row["start"], row["filled"] = NEVER, 0
            return [change]
        usual, deviation, size = _measure(days)
        if not abs(size) > max(DEVIATIONS * deviation, LEAST_SWINGS * row["swing"]) > 0:
            return []
        from river.drift import PageHinkley  # takes seconds, which only a suspect should cost

        unit = max(deviation, abs(size) / 10)
        test = PageHinkley(min_instances=FIRST, delta=0.25, threshold=6, mode="up")
        for day in ((days - usual) * np.sign(size) / unit).clip(-10, 10).tolist():
            test.update(day)
            if test.drift_detected:
                past = (days - usual) / size > 0.25
                lasted = max(int(np.argmin(np.append(past[::-1], False))), RECENT // 2)
                row["start"], row["usual"], row["size"], row["open_for"] = (
                    (row["day"] - lasted) * self._day,
                    usual,
                    size,
                    0,
                )
                return [self._change(row, ended=False)]
        return []

    def _change(self, row: Records, *, ended: bool) -> SensorChange:
        names = self._entities.names[row["slot"]], self._variables.names[row["variable"]]
        end = int(max(row["day"] * self._day, row["start"])) if ended else None
        return SensorChange(*names, "bias", int(row["start"]), end, float(row["size"]), against=AGAINST[row["against"]])


def _keys(slot: Ints, variable: Ints, against: Flags) -> list[int]:
    keys: list[int] = (slot.astype(np.int64) << 32 | variable << 1 | against).tolist()
    return keys


@compiled
def _measure(days: Floats) -> tuple[float, float, float]:
    """The usual difference, its deviation, and how far nearly all of the recent days are from it, or else 0."""
    if len(days) < FIRST + RECENT:
        return 0.0, 0.0, 0.0
    earlier = np.sort(days[: max(len(days) - SUSPECT, FIRST)])
    usual, count = earlier[len(earlier) // 2], len(earlier)
    deviation = 1.48 * np.sort(np.abs(earlier - usual))[count // 2] * (1 + 5 / count)
    recent = np.sort(days[-RECENT:] - usual)
    size = (recent[RECENT // 2 - 1] + recent[RECENT // 2]) / 2
    return usual, deviation, size if (recent * np.sign(size) > abs(size) / 2).sum() >= 0.8 * RECENT else 0.0


@compiled
def _add(table: Records, places: Ints, hour: Ints, difference: Floats, swing: Floats, compared: Ints) -> Flags:
    """Which of these ended a day."""
    completed = np.zeros(len(places), np.bool_)
    for i in range(len(places)):
        row = table[places[i]]
        if row.count and hour[i] // HOURS != row.day:
            _end_day(row)
            completed[i] = True
        same = True
        for k in range(COMPARED):
            row.compared[0, k] = row.compared[0, k] if row.count else compared[i, k]
            same &= row.compared[0, k] == compared[i, k]
        if not row.count:
            row.day, row.swing = hour[i] // HOURS, row.swing + (swing[i] - row.swing) / min(row.watched + 1, YEAR)
        if same and (not row.count or hour[i] > row.hour):
            for k in range(COMPARED):
                row.hours[k, row.count] = difference[i, k]
            row.hour, row.count = hour[i], row.count + 1
    return completed


@compiled
def _end_day(row: Record) -> None:
    """The day's number is the median of the differences, each less its usual. So one neighbour's drift is not in it."""
    offsets, changes, known = np.full(COMPARED, np.nan), np.empty(COMPARED), 0
    today = np.empty(COMPARED)
    for k in range(COMPARED):
        ranked = np.sort(row["hours"][k, : row["count"]].astype(np.float64))
        today[k] = (ranked[len(ranked) // 2] + ranked[(len(ranked) - 1) // 2]) / 2
        for before in range(COMPARED if row["filled"] else 0):
            if row["compared"][1, before] == row["compared"][0, k]:
                offsets[k] = row["offset"][before]
        if not np.isnan(offsets[k]):
            changes[known], known = today[k] - offsets[k], known + 1
    common = row["days"][row["filled"] - 1] if row["filled"] else 0.0
    if known >= 2:  # of two, the one that changed less
        ranked = np.sort(changes[:known])
        common = ranked[1] if known > 2 else min(max(common, ranked[0]), ranked[1])
    for k in range(COMPARED):
        own = today[k] - common
        row["offset"][k] = own if np.isnan(offsets[k]) else offsets[k] + (own - offsets[k]) / RECENT
        row["compared"][1, k] = row["compared"][0, k]
    for k in range(KEPT - 1 if row["filled"] == KEPT else 0):
        row["days"][k] = row["days"][k + 1]
    row["filled"], row["count"], row["open_for"] = min(row["filled"] + 1, KEPT), 0, row["open_for"] + 1
    row["watched"] += 1
    row["days"][row["filled"] - 1] = common
