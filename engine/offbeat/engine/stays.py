"""When each entity's stay began and where it is, and from that, which stay an event belongs to.

That is judged by the entity's times and never by the wall clock, so a backlog or an old file does what it would have
done had it come on time.
"""

from collections.abc import Callable

import msgspec
import polars as pl

from offbeat.base.arrays import NEVER, Records
from offbeat.base.durations import DAY, SECOND
from offbeat.engine.life import State
from offbeat.engine.locations import Location, after_statement
from offbeat.engine.merges import Merges
from offbeat.engine.parcels import Parcel
from offbeat.settings import Settings
from offbeat.windows.clocks import Row
from offbeat.windows.entities import Entities
from offbeat_connectors.readings import CLOSE, REOPEN, SET

RETRACTIONS_KEPT = 256  # per entity
RETRACTIONS_KEPT_FOR = 600 * SECOND  # more than a transfer takes
FORMER_NAMES_KEPT = 8  # per entity


class Close(msgspec.Struct, frozen=True):
    """One that can still be undone."""

    arrival: int
    earlier: int  # the time of the close before it
    parcels: tuple[Parcel, ...]  # what it took, and then what merges have brought since
    time: int = NEVER
    recorded: int = NEVER  # a reopening that is dated earlier is of some other close


class Reopening(msgspec.Struct, frozen=True):
    time: int
    close_time: int
    close_recorded: int


class Retraction(msgspec.Struct, frozen=True, array_like=True):
    arrival: int
    time: int
    variable: str


class Stays:
    """Its dictionaries are by entity."""

    def __init__(
        self,
        settings: Settings,
        entities: Entities,
        locations: dict[str, Location],
        on_move: Callable[[int, str], None],
    ) -> None:
        """`on_move` is given the wall time and the entity, whenever a place changes."""
        self._entities = entities
        self._on_move = on_move
        self._lookback = settings.forecast.lookback
        self._longest_gap = max(settings.forecast.idle_limit, DAY)  # between two readings of one stay
        self._longest_lead = max(2 * self._lookback, DAY)  # of an event over its stay's first reading
        self.began: dict[str, int] = {}  # the time of the latest stay's first reading
        self.locations = locations
        self.closes: dict[str, Close] = {}
        self.reopenings: dict[str, Reopening] = {}  # the latest
        self.retractions: dict[str, tuple[Retraction, ...]] = {}  # the latest, for a parcel that is on its way
        self.former_names: dict[str, tuple[str, ...]] = {}  # the plain ids of those that were merged into it
        self.merges = Merges(entities, self._longest_gap)

    def state(self, name: str) -> State:
        if merge := self.merges.in_force(name):
            return State.ALIAS if merge.alias else State.MERGED
        if self._entities.has_window(name):
            return State.OPEN
        return State.CLOSED if name in self.closes else State.EMPTY

    def is_overruled(self, name: str, event: Row, recorded: int) -> bool:
        """Whether an event is of an earlier stay, or has been undone. An old close ends only what came before it."""
        if event.action == CLOSE and not self.merges.in_force(name):
            last = self.reopenings.get(name)
            if last is None:
                return False
            return last.close_time == event.time and last.close_recorded == recorded < last.time
        if event.action != REOPEN:
            return self._precedes_stay(name, recorded) or self._precedes_close(name, recorded)
        close = self.closes.get(name)
        # Whatever its sender's clock says, a close was recorded before it arrived.
        undoes_another = close is not None and event.time < min(close.recorded, close.arrival)
        return undoes_another or self._precedes_stay(name, event.time)

    def begin_stays(self, rows: Records) -> None:
        """Finds the ROW records that are an entity's first reading, or its first since a close or a long gap."""
        table = self._entities.table
        far = rows["time"] - self._longest_gap > table["clock"][rows["slot"]]
        if not far.any():
            return
        rows = rows.compress(far & (rows["action"] == SET))
        if not len(rows):
            return
        closed = table["closed"][rows["slot"]]
        misdated_close = (table["unfounded"][rows["slot"]] == 1) & (rows["time"] <= closed - self._lookback)
        rows = rows.compress((rows["time"] > closed) | misdated_close)
        readings = pl.DataFrame({field: rows[field].copy() for field in ("slot", "time", "arrival")})
        newest_before = pl.col("time").cum_max().shift().over("slot")
        firsts = readings.filter((pl.col("time") - self._longest_gap > newest_before).fill_null(True))
        running = set(rows["slot"][table["clock"][rows["slot"]] != NEVER].tolist())
        for slot, time, arrival in firsts.iter_rows():
            name = self._entities.names[slot]
            # A reading that is being held has begun its stay, though the clock has not moved.
            if slot not in running or time - self._longest_gap > self.began.get(name, NEVER):
                self._begin_stay(name, time, arrival)
            running.add(slot)

    def join_stay(self, name: str, began: int, newest: int, now: int) -> None:
        """Has a survivor's stay begin with the earlier of the two, unless a long gap lies between them."""
        entity = self._entity(name)
        if entity["clock"] < began - self._longest_gap and newest > entity["closed"]:
            self._begin_stay(name, began, now)
        elif name in self.began and newest >= self.began[name] - self._longest_gap:
            self.began[name] = min(self.began[name], began)

    def locate(self, name: str, location: Location, now: int) -> None:
        """Takes a statement of where an entity is, unless a later one stands or it is of an earlier stay."""
        known = self.locations.get(name)
        standing = after_statement(known, location)
        if standing is known:
            return
        unchanged = known is not None and known.detail == location.detail and not location.announced
        if unchanged or not (self._precedes_stay(name, location.time) or self._precedes_close(name, location.time)):
            self.place(name, standing, now)

    def place(self, name: str, location: Location, now: int) -> None:
        known = self.locations.get(name)
        self.locations[name] = location
        if known is None or known.detail != location.detail:
            self._entities.owe_forecast(self._entities.slots[name], now)
            self._on_move(now, name)

    def _begin_stay(self, name: str, time: int, now: int) -> None:
        """Notes a stay's first reading, and forgets where the entity was in an earlier stay."""
        self.began[name] = time
        location = self.locations.get(name)
        closed = int(self._entity(name)["closed"])
        if location and (location.time < closed < time or location.time < time - self._longest_gap):
            del self.locations[name]
            self._on_move(now, name)

    def _precedes_stay(self, name: str, time: int) -> bool:
        """Whether a time is long before the entity's latest stay. Without readings, its events date that."""
        clock = int(self._entity(name)["clock"])
        began = self.began.get(name)
        if merge := self.merges.in_force(name):
            began = merge.rank[0]
        elif clock != NEVER:
            began = clock - self._lookback if began is None else min(began, clock)
        elif began is None:
            location = self.locations.get(name)
            began = location.time if location else NEVER
        return time < began - self._longest_lead

    def _precedes_close(self, name: str, time: int) -> bool:
        """Whether a time is before a close that readings have followed."""
        entity = self._entity(name)
        return bool(time < entity["closed"] < entity["clock"] and not entity["unfounded"])

    def _entity(self, name: str) -> Records:
        entity: Records = self._entities.table[self._entities.slots[name]]
        return entity
