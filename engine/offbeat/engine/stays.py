"""What befalls a whole entity: it moves, its close is undone, or it turns out to be another.

A merged entity's window and its later readings reach the survivor as `transfers`, through the survivor's journal, even
where one Engine has both. So each Engine stays a function of its own journal.
"""

from collections.abc import Callable, Collection
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Flags, Ints, Records
from offbeat.base.durations import SECOND, to_datetime
from offbeat.engine.rounds import in_rounds
from offbeat.intake.journal import ENTRIES, NOTES, WINDOW
from offbeat.settings import Settings
from offbeat.windows.clocks import Clocks, Row, Verdict
from offbeat.windows.entities import Entities
from offbeat.windows.saved import CLOCK_FIELDS, SavedWindow
from offbeat.windows.store import WindowStore, as_changes
from offbeat.windows.variables import STATIC, Variables
from offbeat_connectors.decoding import MAX_ROWS
from offbeat_connectors.readings import ABSORB, CLOSE, MERGE, MOVE, NAMESAKE, REOPEN, RETRACT

TRANSFERS = pl.Schema({**ENTRIES, **NOTES, WINDOW: pl.Binary()})
_PLACED = np.dtype([("slot", np.int64), ("place", np.int64)])
RETRACTIONS_KEPT, RETRACTIONS_KEPT_FOR = 256, 600 * SECOND  # per entity; the time is more than a transfer takes
Rank = tuple[int, str]  # of a merge: its time, then the name that it ends. Of those that form a loop, the last stands.


class Location(msgspec.Struct, frozen=True, array_like=True):
    announced: bool  # by an event. Once one has been, what readings say counts for nothing.
    time: int
    detail: str


class _Close(msgspec.Struct, frozen=True):
    arrival: int
    earlier: int  # the time of the close before it
    window: SavedWindow
    merged: tuple[SavedWindow, ...] = ()  # those that merges have brought since


class _Merge(msgspec.Struct, frozen=True):
    survivor: str
    rank: Rank
    used: int  # arrival time
    # The survivor's name. Where the merge gave an authority, only its own Engine knows whether it is a namesake.
    known_as: str | None
    forwarding: bool = True  # afterwards, it is remembered only so that erasing one name erases the other
    reused: bool = False  # the old name has since been someone else's, so not even that


class _Transfer(msgspec.Struct, frozen=True, tag=True):
    window: SavedWindow
    location: Location | None
    rank: Rank
    passed: list[str]  # the names that it has been sent on from
    asks: bool = False  # the last of those awaits an _Answer
    closed: bool = False  # so it joins a live survivor, and brings none to life


class _Answer(msgspec.Struct, frozen=True, tag=True):
    rank: Rank
    known_as: str


_DECODE = msgspec.msgpack.Decoder(_Transfer | _Answer).decode


class StayRecords(msgspec.Struct):
    """By entity."""

    locations: dict[str, Location] = {}
    closes: dict[str, _Close] = {}
    merges: dict[str, _Merge] = {}
    retractions: dict[str, tuple[tuple[int, int, str], ...]] = {}  # the latest ones' arrival, time and variable

    def __copy__(self) -> "StayRecords":
        return StayRecords(dict(self.locations), dict(self.closes), dict(self.merges), dict(self.retractions))


class Effects(NamedTuple):
    """What events ask of the Engine."""

    judge: Callable[[Records], None]  # ordinary ROW records
    rewrite: Callable[[Verdict], None]  # changes that are no news: not learned from, and not watched one by one
    log: Callable[[int, int, str | None], None]  # for the replay store: an action, a slot, and any survivor
    moved: Callable[[str], None]


class Stays:
    def __init__(
        self,
        settings: Settings,
        entities: Entities,
        variables: Variables,
        clocks: Clocks,
        stores: tuple[WindowStore, WindowStore],
    ) -> None:
        """`stores` are the Engine's and the Deriver's."""
        self._settings, self._entities, self._variables, self._clocks = settings, entities, variables, clocks
        (self._store, self._inputs), self.records = stores, StayRecords()
        self._forwarded: set[str] | None = None  # the names among `records.merges` that are; made when needed
        self._sent: list[tuple[int, dict[str, Any]]] = []  # rows of transfers, with the places of their causes

    def take(self, frame: pl.DataFrame, rows: Records, offsets: Ints, effects: Effects) -> pl.DataFrame | None:
        """`rows` are the frame's as ROW, and `offsets` their journal's. Gives any TRANSFERS, with no source."""
        events, records = rows["action"] >= CLOSE, self.records
        if self._forwarded is None:
            self._forwarded = {name for name, merge in records.merges.items() if merge.forwarding}
        if not (events.any() or self._forwarded or "detail" in frame.columns):
            self._retract(rows)
            effects.judge(rows)
            return None
        placed = np.empty(len(rows), _PLACED)
        placed["slot"], placed["place"] = rows["slot"], np.arange(len(rows))
        for first, part in in_rounds(placed, events):
            verdict, places = Verdict(), part["place"].copy()
            ordinary = ~events[places]
            for place in first["place"].tolist():
                if self._event(Row(*rows[place].tolist()), frame, place, effects, verdict):
                    ordinary |= places == place
            effects.rewrite(verdict)
            places = places[ordinary & ~self._forward(frame, rows, places, ordinary)]
            self._locate_all(frame, rows, places, effects)
            self._retract(own := rows.take(places))
            effects.judge(own)
        return self._transfers(offsets)

    def age(self, arrival: int) -> None:
        """At each tick, once idle entities have gone."""
        records, known, settings = self.records, self._entities.slots, self._settings
        records.locations = {name: own for name, own in records.locations.items() if name in known}
        records.closes = {
            name: own
            for name, own in records.closes.items()
            if name in known and arrival - own.arrival <= settings.reopen_within
        }
        records.retractions = {
            name: own
            for name, own in records.retractions.items()
            if name in known and arrival - own[-1][0] <= RETRACTIONS_KEPT_FOR
        }
        for name in list(records.merges):
            self._note_any_reuse(name)
        recent = [
            (name, own if name in known else msgspec.structs.replace(own, forwarding=False))
            for name, own in records.merges.items()
            if name in known or arrival - own.used <= settings.audit.keep
        ]
        records.merges, self._forwarded = dict(recent[-2 * settings.limits.entities :]), None

    def erase(self, names: Collection[str]) -> list[tuple[str, str]]:
        """Gives the merges that they were part of, but for one whose old name has since been given to someone else.

        One that awaits its survivor's name is given as two empty names, and stays until it is erased again.
        """
        records, linked, bare = self.records, [], {name.partition(NAMESAKE)[0] for name in names}
        for name, merge in list(records.merges.items()):
            if merge.known_as is None and (name in names or merge.survivor.partition(NAMESAKE)[0] in bare):
                linked.append(("", ""))
            elif name in names or merge.known_as in names:
                self._note_any_reuse(name)
                if not records.merges.pop(name).reused:
                    linked.append((name, merge.known_as or ""))
        for name in names:
            records.locations.pop(name, None)
            records.closes.pop(name, None)
            records.retractions.pop(name, None)
        self._forwarded = None
        return linked

    def _event(self, row: Row, frame: pl.DataFrame, place: int, effects: Effects, verdict: Verdict) -> bool:
        """Says whether it is still to be judged, as a close is."""
        name, table = self._entities.names[row.slot], self._entities.table
        detail = frame["detail"][place] if "detail" in frame.columns else None
        merge = self.records.merges[name] if name in (self._forwarded or ()) else None
        if row.action == CLOSE and not merge:
            self._note_any_reuse(name)
            self._keep(name, row)
            return True
        # A reopening says where the entity was at its close, and must not outrank a move that is dated since.
        placed = min(row.time, int(table["closed"][row.slot])) if row.action == REOPEN else row.time
        table["idle"][row.slot], verdict.accepted = 0, verdict.accepted + (row.action != ABSORB)
        if row.action == ABSORB:
            if isinstance(sent := _DECODE(frame[WINDOW][place]), _Transfer):
                self._receive(name, row, sent, place, effects)
            elif (asking := self.records.merges.get(name)) and asking.rank == sent.rank and not asking.known_as:
                self._note_merge(name, msgspec.structs.replace(asking, known_as=sent.known_as))
                effects.log(MERGE, row.slot, sent.known_as)
        elif row.action == MERGE:
            self._merge(name, row, str(detail), place, effects)
        elif merge and row.action == MOVE:
            verdict.accepted -= 1
            self._send(place, merge.survivor, frame.row(place, named=True))
        elif merge:  # a close or a reopening under the old name gives that name up, and leaves the survivor alone
            self._note_merge(name, msgspec.structs.replace(merge, forwarding=False))
        elif row.action == REOPEN and not self._reopen(name, row, effects):
            verdict.accepted -= 1
            verdict.rejected.append((row, "nothing_to_reopen"))
        elif detail is not None:
            self._locate(name, Location(True, placed, detail), row.arrival, effects)
        return False

    def _note_any_reuse(self, name: str) -> None:
        if (merge := self.records.merges.get(name)) and self._entities.has_window(name):
            self.records.merges[name] = msgspec.structs.replace(merge, reused=True)

    def _saved(self, slot: int, until: int) -> SavedWindow:
        entity, derived = self._entities.table[slot], self._variables.derived
        inputs = self._inputs.cells_of(slot)
        arrays = {"cells": self._store.cells_of(slot), "inputs": inputs[~derived[inputs["variable"]]]}
        arrays = {key: own[own["time"] <= until] for key, own in arrays.items()}
        arrays["memory"] = self._store.memory.dump(np.array([slot]))[0]
        clocks = {field: int(entity[field]) for field in CLOCK_FIELDS}
        return SavedWindow.of(clocks | {"clock": min(clocks["clock"], until)}, self._variables.names, arrays)

    def _keep(self, name: str, close: Row) -> None:
        """A close that is sent twice, or is from an archive, leaves the last one's window as it is."""
        entity, closes = self._entities.table[close.slot], self.records.closes
        if self._settings.reopen_within and close.time > entity["clock"] - self._settings.forecast.lookback:
            window = self._saved(close.slot, close.time)
            if window.cells or name not in closes:
                closes[name] = _Close(close.arrival, NEVER if entity["unfounded"] else int(entity["closed"]), window)

    def _retract(self, rows: Records) -> None:
        """A retracted reading must not come back with a closed window, or with a merged one that is on its way."""
        if not (retracted := rows["action"] == RETRACT).any():
            return
        closes, retractions = self.records.closes, self.records.retractions
        for slot, arrival, time, number in rows.compress(retracted)[["slot", "arrival", "time", "variable"]].tolist():
            name, variable = self._entities.names[slot], self._variables.names[number]
            retractions[name] = (*retractions.get(name, ())[1 - RETRACTIONS_KEPT :], (arrival, time, variable))
            if close := closes.get(name):
                own, *merged = (self._without(window, time, variable) for window in (close.window, *close.merged))
                closes[name] = msgspec.structs.replace(close, window=own, merged=tuple(merged))

    def _without(self, window: SavedWindow, time: int, variable: str) -> SavedWindow:
        return window.without(time, {variable, *compress(self._variables.names, self._variables.derived)})

    def _reopen(self, name: str, row: Row, effects: Effects) -> bool:
        close, entity = self.records.closes.pop(name, None), self._entities.table[row.slot]
        if close is None or row.arrival - close.arrival > self._settings.reopen_within:
            return close is None and self._entities.has_window(name)  # it was sent twice
        entity["closed"], entity["unfounded"] = close.earlier, False
        effects.log(REOPEN, row.slot, None)
        for window in (close.window, *close.merged):
            self._absorb(row, window, effects)
        return True

    def _merge(self, name: str, row: Row, survivor: str, place: int, effects: Effects) -> None:
        own, close = self._saved(row.slot, -NEVER), self.records.closes.pop(name, None)
        closed = close is not None and not self._entities.has_window(name)
        windows = (close.window, *close.merged) if close and closed else (own,)
        transfer = _Transfer(own, self.records.locations.pop(name, None), (row.time, name), [], closed=closed)
        effects.rewrite(self._clocks.forget(np.array([row.slot])))
        if known_as := None if NAMESAKE in survivor else survivor:
            effects.log(MERGE, row.slot, known_as)
        self._note_merge(name, _Merge(survivor, transfer.rank, row.arrival, known_as))
        for piece in (piece for window in windows for piece in window.pieces()):
            self._pass_on(name, row, msgspec.structs.replace(transfer, window=piece), place)

    def _pass_on(self, name: str, row: Row, transfer: _Transfer, place: int) -> None:
        merge = self.records.merges[name]
        rank, asks = max(transfer.rank, merge.rank), not (transfer.passed or merge.known_as)
        onward = msgspec.structs.replace(transfer, rank=rank, passed=[*transfer.passed, name], asks=asks)
        self._tell(place, merge.survivor, row.time, onward)

    def _tell(self, place: int, name: str, time: int, news: _Transfer | _Answer) -> None:
        self._send(place, name, {"time": to_datetime(time), "action": ABSORB, WINDOW: msgspec.msgpack.encode(news)})

    def _receive(self, name: str, row: Row, transfer: _Transfer, place: int, effects: Effects) -> None:
        if transfer.asks:
            self._tell(place, transfer.passed[-1], row.time, _Answer(transfer.rank, name))
        for arrival, time, variable in self.records.retractions.get(name, ()):
            if row.arrival - arrival <= RETRACTIONS_KEPT_FOR:
                transfer = msgspec.structs.replace(transfer, window=self._without(transfer.window, time, variable))
        if name in (self._forwarded or ()):
            merge = self.records.merges[name]
            passed = {*transfer.passed, *(one.partition(NAMESAKE)[0] for one in transfer.passed)}
            looped = not passed.isdisjoint({merge.survivor, merge.survivor.partition(NAMESAKE)[0]})
            if not (looped and transfer.rank >= merge.rank):
                self._pass_on(name, row, transfer, place)
                return
            self._note_merge(name, None)
        if transfer.location:
            self._locate(name, transfer.location, row.arrival, effects)
        closes, live = self.records.closes, self._entities.has_window(name)
        if close := closes.get(name):
            closes[name] = msgspec.structs.replace(close, merged=(*close.merged, transfer.window))
        elif transfer.closed and not live:
            closes[name] = _Close(row.arrival, int(self._entities.table["closed"][row.slot]), transfer.window)
        if live or not transfer.closed:
            self._absorb(row, transfer.window, effects)

    def _absorb(self, row: Row, window: SavedWindow, effects: Effects) -> None:
        """The entity's own readings stand, and so does its close."""
        slot, entity, lookback = row.slot, self._entities.table[row.slot], self._settings.forecast.lookback
        closed = NEVER if entity["unfounded"] else int(entity["closed"])
        if window.clocks["clock"] <= closed:
            return
        if window.clocks["clock"] > entity["clock"] or not entity["support"]:
            for field, value in window.clocks.items():
                entity[field] = value
        arrays, clock = window.arrays(self._variables), int(entity["clock"])
        self._store.memory.put(slot, arrays["memory"])
        inputs, cells = (
            arrays[key][(arrays[key]["time"] > closed) & ~_among(arrays[key], store.cells_of(slot))]
            for key, store in (("inputs", self._inputs), ("cells", self._store))
        )
        self._inputs.write(as_changes(inputs, slot))
        changes = as_changes(cells, slot, clock)
        changes["past"] = (cells["time"] <= clock - lookback) & (self._variables.kind[cells["variable"]] != STATIC)
        changes["remembered"] = changes["past"]
        changes = changes.compress(
            changes["past"] | ~self._variables.derived[cells["variable"]]
        )  # they are derived again
        self._owe(slot, row.arrival)
        effects.rewrite(Verdict(changes))

    def _note_merge(self, name: str, merge: _Merge | None) -> None:
        self.records.merges.pop(name, None)
        self._forwarded = (self._forwarded or set()) - {name}
        if merge:
            self.records.merges[name] = merge
            self._forwarded |= {name} if merge.forwarding else set()

    def _forward(self, frame: pl.DataFrame, rows: Records, places: Ints, ordinary: Flags) -> Flags:
        """Which of these places' rows are under a name that was merged, and have been sent on."""
        slots, names, merges = rows["slot"][places], self._entities.names, self.records.merges
        old = [slot for slot in np.unique(slots).tolist() if names[slot] in self._forwarded] if self._forwarded else []
        chosen: Flags = np.isin(slots, old) & ordinary
        if chosen.any():
            self._entities.table["idle"][slots[chosen]], own = 0, places[chosen]
            for place, row in zip(own.tolist(), frame[own].iter_rows(named=True), strict=True):
                merge = merges[row["entity"]]
                merges[row["entity"]] = msgspec.structs.replace(merge, used=int(rows["arrival"][place]))
                self._send(place, merge.survivor, row)
        return chosen

    def _send(self, place: int, survivor: str, row: dict[str, Any]) -> None:
        entity, _, authority = survivor.partition(NAMESAKE)
        self._sent.append((place, row | {"entity": entity, "authority": authority or None, "source": None}))

    def _transfers(self, offsets: Ints) -> pl.DataFrame | None:
        """Numbered in the journal's order, however its batches were grouped, so that a repeat can be told."""
        if not self._sent:
            return None
        sent, self._sent = sorted(self._sent, key=lambda one: one[0]), []
        own = offsets[[place for place, _ in sent]]
        columns = (pl.Series(name, [row.get(name) for _, row in sent], kind) for name, kind in TRANSFERS.items())
        numbers = own * MAX_ROWS + np.arange(len(own)) - np.searchsorted(own, own)
        return pl.DataFrame(list(columns)).with_columns(record=numbers)

    def _locate_all(self, frame: pl.DataFrame, rows: Records, places: Ints, effects: Effects) -> None:
        if "detail" in frame.columns:
            details = frame["detail"].gather(places)
            given = zip(rows.take(places)[["slot", "time", "arrival"]].tolist(), details.to_list(), strict=True)
            for (slot, time, arrival), detail in dict.fromkeys(given):
                if detail is not None:
                    self._locate(self._entities.names[slot], Location(False, time, detail), arrival, effects)

    def _locate(self, name: str, location: Location, arrival: int, effects: Effects) -> None:
        known = self.records.locations.get(name)
        if known is None or (location.announced, location.time) >= (known.announced, known.time):
            self.records.locations[name] = location
            if known is None or known.detail != location.detail:
                self._owe(self._entities.slots[name], arrival)
                effects.moved(name)

    def _owe(self, slot: int, arrival: int) -> None:
        entity = self._entities.table[slot]
        if entity["waiting"] == NEVER and entity["clock"] != NEVER:
            entity["waiting"] = arrival


def _among(cells: Records, others: Records) -> Flags:
    taken = set(others[["time", "variable"]].tolist())
    return np.fromiter(map(taken.__contains__, cells[["time", "variable"]].tolist()), bool, len(cells))
