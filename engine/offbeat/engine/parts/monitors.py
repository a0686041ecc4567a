"""The parts that watch an entity: its forecasts, its sensors' faults and biases, and its alerts."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from offbeat.alerts.upgrade import upgraded_alerts
from offbeat.base.arrays import NEVER, Flags, Ints, Records, joined, key_of, keys_of, owners
from offbeat.base.episodes import Episode
from offbeat.engine.parts.part import Frozen, Joining, Leaving, Part, Stored, decoded, places_of, with_counts
from offbeat.engine.revisions import Revision
from offbeat.monitoring.bias import BIAS
from offbeat.monitoring.recent import RECENT_FORECAST
from offbeat.monitoring.scoring import PENDING, ForecastsBySlot, tolerances
from offbeat.monitoring.sensors import FAULT, WHOLE_ENTITY


class Forecasts(Part):
    """A part whose rows are forecasts, each with its horizon's place in the settings."""

    journalled = False

    def still_valid(self, rows: Records, variables: Sequence[str], revision: Revision) -> Flags:
        return super().still_valid(rows, variables, revision) & (not revision.forecast_changed)

    def _at_known_horizons(self, rows: Records) -> Records:
        """The settings may have changed while a parcel was on its way."""
        return rows.compress(rows["horizon"] < len(self.stores.settings.forecast.horizons))


class Unscored(Forecasts):
    layout = PENDING

    @property
    @abstractmethod
    def forecasts(self) -> ForecastsBySlot: ...

    def take(self, slot: int, until: int) -> Records:
        """Leaves out the forecasts that a reading may already match, since the end of a stay scores those."""
        rows, _ = self.forecasts.of(np.array([slot]))
        earliest = rows["time"] - tolerances(self.stores.settings.forecast)[rows["horizon"]]
        return rows.compress(earliest > min(until, self.stores.entities.table["clock"][slot]))

    def drop(self, leaving: Leaving) -> None:
        for slot in leaving.slots.tolist():
            self.forecasts.pop(slot, None)

    def freeze(self, slots: Ints) -> Frozen:
        forecasts = ForecastsBySlot(self.forecasts)
        return lambda: with_counts(self.name, *forecasts.of(slots))

    def load(self, stored: Stored) -> None:
        rows = stored.arrays[self.name]
        counts = stored.arrays[f"{self.name}_counts"]
        if stored.revision.changed:
            valid = self.still_valid(rows, self.stores.variables.names, stored.revision)
            rows = rows.compress(valid)
            counts = np.bincount(owners(counts)[valid], minlength=len(counts))
        self.forecasts.keep(self.stores.entities.used(), rows, counts)

    def renumber(self, numbers: Ints) -> None:
        self.forecasts.renumber(numbers)


class Pending(Unscored):
    """Forecasts that await their readings."""

    name = "pending"

    @property
    def forecasts(self) -> ForecastsBySlot:
        return self.stores.scorer.pending

    def put(self, rows: Records, joining: Joining) -> None:
        slots = np.array([joining.slot])
        rows = joined([self._at_known_horizons(rows), self.forecasts.of(slots)[0]], PENDING)
        self.forecasts.keep(slots, rows, np.array([len(rows)]))


class Standing(Unscored):
    """The published forecast that is to be scored for the entity's present stride."""

    name = "standing"

    @property
    def forecasts(self) -> ForecastsBySlot:
        return self.stores.scorer.standing

    def put(self, rows: Records, joining: Joining) -> None:
        entity = self.stores.entities.table[joining.slot]
        rows = self._at_known_horizons(rows)
        if len(rows) and entity["standing"] == NEVER and entity["clock"] == joining.newest:
            entity["standing"] = rows["time"][0] - self.stores.settings.forecast.horizons[rows["horizon"][0]]
            self.forecasts.keep(np.array([joining.slot]), rows, np.array([len(rows)]))


class Recent(Forecasts):
    """Scored forecasts, for the page to draw. They are not worth the 8 MB that they would add to a snapshot."""

    name = "recent"
    layout = RECENT_FORECAST
    levels = ("value", "lower", "upper")

    def take(self, slot: int, until: int) -> Records:
        return self.stores.recent.of(int(self.stores.entities.table["key"][slot]))

    def put(self, rows: Records, joining: Joining) -> None:
        rows = self._at_known_horizons(rows)
        self.stores.recent.add(np.full(len(rows), key_of(joining.name)), rows)

    def drop(self, leaving: Leaving) -> None:
        self.stores.recent.forget(keys_of(leaving.names))

    def freeze(self, slots: Ints) -> Frozen:
        return dict

    def load(self, stored: Stored) -> None:
        return

    def renumber(self, numbers: Ints) -> None:
        self.stores.recent.renumber(numbers)


class Faults(Part):
    """Sensors that are stuck, silent or wild."""

    name = "faults"
    layout = FAULT
    journalled = False
    levels = ("value",)

    def take(self, slot: int, until: int) -> Records:
        """Leaves out a silence of the whole entity, which the next tick finds again."""
        rows = self.stores.collector.sensors.faults([slot])
        rows["slot"] = 0
        return rows.compress(rows["variable"] != WHOLE_ENTITY)

    def put(self, rows: Records, joining: Joining) -> None:
        for _, variable, kind, start, value in rows.tolist():
            self.stores.collector.sensors.begin(joining.slot, variable, kind, start, value)

    def drop(self, leaving: Leaving) -> None:
        self.stores.collector.sensors.end_all_of(leaving.slots)

    def freeze(self, slots: Ints) -> Frozen:
        sensors = self.stores.collector.sensors
        rows = sensors.faults(sensors.open)
        rows["slot"] = places_of(slots)[rows["slot"]]
        return lambda: {self.name: rows}

    def load(self, stored: Stored) -> None:
        for slot, variable, kind, start, value in stored.arrays[self.name].tolist():
            self.stores.collector.sensors.open.setdefault(slot, {})[variable] = kind, start, value

    def renumber(self, numbers: Ints) -> None:
        self.stores.collector.sensors.renumber(numbers)


class Biases(Part):
    """Each series' daily differences from its neighbours or its outside forecast."""

    name = "biases"
    layout = BIAS
    journalled = False
    differences = ("swing", "usual", "size", "hours", "offset", "days")

    def take(self, slot: int, until: int) -> Records:
        rows = self.stores.collector.biases.rows
        rows = rows.compress(rows["slot"] == slot)
        rows["slot"] = 0
        return rows

    def put(self, rows: Records, joining: Joining) -> None:
        collector = self.stores.collector
        collector.sensors.changes += collector.biases.put(joining.slot, rows)

    def drop(self, leaving: Leaving) -> None:
        collector = self.stores.collector
        collector.sensors.changes += collector.biases.drop(leaving.slots)

    def freeze(self, slots: Ints) -> Frozen:
        rows = self.stores.collector.biases.rows.copy()
        rows["slot"] = places_of(slots)[rows["slot"]]
        return lambda: {self.name: rows}

    def load(self, stored: Stored) -> None:
        collector = self.stores.collector
        outdated = stored.revision.outdates(self.stores.variables.names) | (not self.stores.outside.in_use)
        collector.biases.load(stored.arrays[self.name])
        collector.sensors.changes += collector.biases.renumber(np.where(outdated, -1, np.arange(len(outdated))))

    def variables_in_use(self) -> Ints:
        rows = self.stores.collector.biases.rows
        numbers: Ints = rows["variable"][rows["start"] != NEVER]
        return numbers

    def renumber(self, numbers: Ints) -> None:
        self.stores.collector.biases.renumber(numbers)


class Watches(Part):
    """The alert rules' watches. They are never taken: an alert ends, and rules judge a window again as it is put."""

    name = "alerts"
    outlasts = ("closed",)  # each watch is told of a close, with its time

    def drop(self, leaving: Leaving) -> None:
        if leaving.ending == "erased":
            self.stores.alerts.erase(leaving.names, leaving.now)
            return
        for name in leaving.names:
            self.stores.alerts.drop(name, leaving.ending, leaving.now)

    def freeze(self, slots: Ints) -> Frozen:
        data = self.stores.alerts.dump()
        return lambda: {self.name: data}

    def load(self, stored: Stored) -> None:
        stores = self.stores
        alerts = stores.alerts
        alerts.table = stores.outside.table
        alerts.offset = stores.offset
        now = stores.last_arrival()
        if self.name in stored.arrays:
            stores.start_rules(alerts.load(stored.arrays[self.name].tobytes(), now), now)
            return
        # An upgraded snapshot has only the open alerts. Their watches are made from the windows.
        stores.start_rules(list(alerts.rules), now)
        episodes = [Episode(**fields) for fields in decoded(stored.arrays["open_alerts"], list)]
        alerts.adopt(upgraded_alerts(episodes, alerts, stores.entities, stores.offset))
