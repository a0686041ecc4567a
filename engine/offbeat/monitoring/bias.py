"""Finds a sensor that creeps away from its neighbours, or from its outside forecast.

The other detectors follow a slow change as if it were the season. A difference from a reference has no season to
speak of, so each series' is averaged by the day, and River's Page-Hinkley test looks for a lasting change in that. As
in `shifts`, its alarm stands only if the change is large in practice too.
"""

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Records, with_room
from offbeat.base.durations import DAY
from offbeat.features.series import Series
from offbeat.monitoring.sensors import SensorChange
from offbeat.settings import ForecastSettings
from offbeat.windows.entities import Entities
from offbeat.windows.grid import NEARBY
from offbeat.windows.variables import LEVEL, Variables
from offbeat_models.runtime.compiled import compiled

# In days. The recent ones are held against all but the last SUSPECT, or while there are few, against the first.
KEPT, SUSPECT, RECENT, FIRST = 80, 20, 10, 7
DEVIATIONS = 2.0  # of a day's mean difference
LEAST_SWINGS = 0.6  # of the series' standard deviation within a day
AGAINST = ("its neighbours", "its outside forecast")
BIAS = np.dtype(
    [
        *((name, np.int32) for name in ("slot", "variable", "against", "filled", "count", "open_for")),
        ("day", np.int64),  # the number of the one being summed
        ("compared", np.int64, 2),  # as in NEARBY_ROW: on that day, and on the one before
        ("start", np.int64),  # of its open episode
        *((name, np.float64) for name in ("total", "swing", "shift", "usual", "size")),
        ("days", np.float32, KEPT),  # mean differences, less `shift`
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
        count = len(series.window) + 1
        difference, swing, compared = (
            np.full(count, np.nan),
            np.append(series.features["spread"], 0),
            np.zeros(count, np.int64),
        )
        if nearby := series.outside.get(NEARBY):
            found = series.find(nearby.owners(), nearby.rows["variable"].astype(np.int64))
            difference[found], swing[found], compared[found] = (
                nearby.rows[name] for name in ("bias", "swing", "compared")
            )
        against = np.isnan(difference[:-1])
        difference = np.where(against, np.nan if guided is None else guided, difference[:-1])
        swing[:-1][against] = series.features["spread"][against] / 2  # a whole window's is about twice a day's
        chosen = np.flatnonzero(~np.isnan(difference) & (series.variables.kind[series.variable] == LEVEL))
        places = self._admit(slots[series.window[chosen]], series.variable[chosen], against[chosen])
        day = series.time[series.start[chosen + 1] - 1] // self._day
        completed = _add(
            self._table, places, day, difference[chosen], swing[chosen], compared[chosen] * ~against[chosen]
        )
        return [change for place in np.unique(places[completed]).tolist() for change in self._judge(self._table[place])]

    def drop(self, slots: Ints, numbers: Ints | None = None) -> list[SensorChange]:
        """Stops watching these entities; and given the variables' new `numbers`, those that have none."""
        rows = self.rows
        gone = np.isin(rows["slot"], slots) | (False if numbers is None else numbers[rows["variable"]] < 0)
        ended = [self._change(row, ended=True) for row in rows.compress(gone & (rows["start"] != NEVER))]
        if gone.any() or numbers is not None:
            rows = rows.compress(~gone)
            rows["variable"] = rows["variable"] if numbers is None else numbers[rows["variable"]]
            self.load(rows)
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
def _add(table: Records, places: Ints, day: Ints, difference: Floats, swing: Floats, compared: Ints) -> Flags:
    """Which of these ended a day."""
    completed = np.zeros(len(places), np.bool_)
    for i in range(len(places)):
        row = table[places[i]]
        if row.count and day[i] != row.day:
            mean = row.total / row.count
            if not row.filled:
                row.shift = mean
            elif row.compared[0] != row.compared[1]:
                # Other neighbours have another usual difference. A step that comes with them is theirs.
                step = mean - row.shift - row.days[row.filled - 1]
                row.shift += step if abs(step) > LEAST_SWINGS * row.swing else 0.0
            if row.filled == KEPT:
                for k in range(KEPT - 1):
                    row.days[k] = row.days[k + 1]
            row.filled = min(row.filled + 1, KEPT)
            row.days[row.filled - 1], row.compared[1], row.open_for = (
                mean - row.shift,
                row.compared[0],
                row.open_for + 1,
            )
            row.total, row.count, completed[i] = 0.0, 0, True
        if not row.count:
            row.day, row.compared[0] = day[i], compared[i]
            row.swing += (swing[i] - row.swing) / min(row.filled + 1, KEPT // 2)
        if compared[i] == row.compared[0]:
            row.total, row.count = row.total + difference[i], row.count + 1
    return completed
