"""What befalls a whole entity: it moves, its close is undone, or it turns out to be another.

A merged entity's window and its later readings reach the survivor as `transfers`, through the survivor's journal, even
where one Engine has both. So each Engine stays a function of its own journal.

An event acts only on the stay that it belongs to. That is judged by the entity's own times and never by the wall clock,
so a backlog or an old file does what it would have done had it come on time.
"""

from collections.abc import Callable, Collection
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Flags, Ints, Records
from offbeat.base.durations import DAY, SECOND, to_datetime
from offbeat.engine.locations import Location, after_cancellation, after_statement
from offbeat.engine.rounds import in_rounds
from offbeat.intake.journal import ENTRIES, NOTES, WINDOW
from offbeat.settings import Settings
from offbeat.windows.clocks import Clocks, Row, Verdict
from offbeat.windows.entities import Entities
from offbeat.windows.saved import CLOCK_FIELDS, SavedWindow
from offbeat.windows.store import WindowStore, as_changes
from offbeat.windows.variables import STATIC, Variables
from offbeat_connectors.decoding import MAX_ROWS
from offbeat_connectors.readings import ABSORB, CLOSE, MERGE, MOVE, NAMESAKE, REOPEN, RETRACT, SET, Fault
from offbeat_connectors.visits import Step, VisitNote, visit_note

TRANSFERS = pl.Schema({**ENTRIES, **NOTES, WINDOW: pl.Binary()})
_PLACED = np.dtype([("slot", np.int64), ("place", np.int64)])
RETRACTIONS_KEPT, RETRACTIONS_KEPT_FOR = 256, 600 * SECOND  # per entity; the time is more than a transfer takes
FORMER_NAMES_KEPT = 8  # per entity
Rank = tuple[int, str]  # of a merge: its time, then the name that it ends. Of those that form a loop, the last stands.


class _Close(msgspec.Struct, frozen=True):
    arrival: int
    earlier: int  # the time of the close before it
    window: SavedWindow
    merged: tuple[SavedWindow, ...] = ()  # those that merges have brought since
    time: int = NEVER
    recorded: int = NEVER  # a reopening that is dated earlier is of some other close
    began: int | None = None
    location: Location | None = None


class _Reopening(msgspec.Struct, frozen=True):
    time: int
    close_time: int
    close_recorded: int


class _Merge(msgspec.Struct, frozen=True):
    survivor: str
    rank: Rank
    used: int  # arrival time
    # The survivor's name. Where the merge gave an authority, only its own Engine knows whether it is a namesake.
    known_as: str | None
    forwarding: bool = True  # afterwards, it is remembered only so that erasing one name erases the other
    reused: bool = False  # the old name has since been someone else's, so not even that
    heard: int | None = None  # the latest time of anything under the old name
    alias: bool = False  # both names are still in use, so a close under either is the survivor's


class _Transfer(msgspec.Struct, frozen=True, tag=True):
    window: SavedWindow
    location: Location | None
    rank: Rank
    passed: list[str]  # the names that it has been sent on from
    asks: bool = False  # the last of those awaits an _Answer
    closed: bool = False  # so it joins a live survivor, and brings none to life
    began: int | None = None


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
    began: dict[str, int] = {}  # the time of its latest stay's first reading
    reopenings: dict[str, _Reopening] = {}  # the latest
    former_names: dict[str, tuple[str, ...]] = {}  # the plain ids of those that were merged into it

    def __copy__(self) -> "StayRecords":
        return StayRecords(*map(dict, msgspec.structs.astuple(self)))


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
        self._longest_gap = max(settings.forecast.idle_limit, DAY)  # between two readings of one stay
        self._longest_lead = max(2 * settings.forecast.lookback, DAY)  # of an event over its stay's first reading

    def take(self, frame: pl.DataFrame, rows: Records, offsets: Ints, effects: Effects) -> pl.DataFrame | None:
        """`rows` are the frame's as ROW, and `offsets` their journal's. Gives any TRANSFERS, with no source."""
        events, records = rows["action"] >= CLOSE, self.records
        if self._forwarded is None:
            self._forwarded = {name for name, merge in records.merges.items() if merge.forwarding}
        if not (events.any() or self._forwarded or "detail" in frame.columns):
            self._begin_stays(rows, effects)
            self._retract(rows)
            effects.judge(rows)
            return None
        placed = np.empty(len(rows), _PLACED)
        placed["slot"], placed["place"] = rows["slot"], np.arange(len(rows))
        for first, part in in_rounds(placed, events):
            verdict = Verdict()
            closes = []
            for place in first["place"].tolist():
                if self._event(Row(*rows[place].tolist()), frame, place, effects, verdict):
                    closes.append(place)
            effects.rewrite(verdict)
            if closes:
                effects.judge(rows.take(closes))
            places = part["place"][~events[part["place"]]]
            places = places[~self._forward(frame, rows, places)]
            readings = rows.take(places)
            self._begin_stays(readings, effects)
            self._locate_all(frame, rows, places, effects)
            self._retract(readings)
            effects.judge(readings)
        return self._transfers(offsets)

    def age(self, arrival: int) -> None:
        """At each tick, once idle entities have gone."""
        records, known, settings = self.records, self._entities.slots, self._settings
        records.locations = {name: own for name, own in records.locations.items() if name in known}
        records.began = {name: time for name, time in records.began.items() if name in known}
        records.reopenings = {name: last for name, last in records.reopenings.items() if name in known}
        records.former_names = {name: ids for name, ids in records.former_names.items() if name in known}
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
            records.began.pop(name, None)
            records.reopenings.pop(name, None)
            records.former_names.pop(name, None)
        for name, ids in records.former_names.items():
            records.former_names[name] = tuple(former for former in ids if former not in bare)
        self._forwarded = None
        return linked

    def _event(self, row: Row, frame: pl.DataFrame, place: int, effects: Effects, verdict: Verdict) -> bool:
        """Says whether it is still to be judged, as a close is."""
        name = self._entities.names[row.slot]
        if row.action == ABSORB:
            self._entities.table["idle"][row.slot] = 0
            self._hear(name, row, _DECODE(frame[WINDOW][place]), place, effects)
            return False
        fields = frame.row(place, named=True)
        detail = fields.get("detail")
        note = visit_note(fields.get("visit"))
        recorded = frame["known_at"].to_physical()[place] if fields.get("known_at") else row.time
        if self._is_overruled(name, row, recorded):
            verdict.rejected.append((row, Fault.OLD_EVENT))
            return False
        merge = self._merge_in_force(name, row.time, row.arrival)
        if row.action == CLOSE and not merge:
            self._note_any_reuse(name)
            self._keep(name, row, recorded)
            return True
        self._entities.table["idle"][row.slot] = 0
        if merge and _is_for_survivor(merge, row, note, detail):
            self._send(place, merge.survivor, fields)
            return False
        if row.action == MERGE:
            if not (note.several_ids and (merge or self._was_merged_from(name, str(detail)))):
                self._merge(name, row, str(detail), place, effects, alias=note.several_ids)
        elif row.action == MOVE:
            self._stop_forwarding(name)
            self._move(name, row, note, detail, effects)
        elif merge:  # a close or a reopening under the old name gives that name up, and leaves the survivor alone
            self._stop_forwarding(name)
        elif not self._reopen(name, row, detail, effects):
            verdict.rejected.append((row, "nothing_to_reopen"))
            return False
        verdict.accepted += 1
        return False

    def _is_overruled(self, name: str, event: Row, recorded: int) -> bool:
        """Whether an event is of an earlier stay, or has been undone. An old close ends only what came before it."""
        if event.action == CLOSE and name not in (self._forwarded or ()):
            last = self.records.reopenings.get(name)
            undone = last is not None and (last.close_time, last.close_recorded) == (event.time, recorded)
            return last is not None and undone and recorded < last.time
        if event.action != REOPEN:
            return self._precedes_stay(name, recorded) or self._precedes_close(name, recorded)
        close = self.records.closes.get(name)
        # Whatever its sender's clock says, a close was recorded before it arrived.
        undoes_another = close is not None and event.time < min(close.recorded, close.arrival)
        return undoes_another or self._precedes_stay(name, event.time)

    def _precedes_stay(self, name: str, time: int) -> bool:
        """Whether a time is long before the entity's latest stay. Without readings, its events date that."""
        entity = self._entities.table[self._entities.slots[name]]
        began = self.records.began.get(name)
        if name in (self._forwarded or ()):
            began = self.records.merges[name].rank[0]
        elif entity["clock"] != NEVER:
            window_start = int(entity["clock"]) - self._settings.forecast.lookback
            began = window_start if began is None else min(began, int(entity["clock"]))
        elif began is None:
            location = self.records.locations.get(name)
            began = location.time if location else NEVER
        return time < began - self._longest_lead

    def _precedes_close(self, name: str, time: int) -> bool:
        """Whether a time is before a close that readings have followed."""
        entity = self._entities.table[self._entities.slots[name]]
        return bool(time < entity["closed"] < entity["clock"] and not entity["unfounded"])

    def _begin_stays(self, rows: Records, effects: Effects) -> None:
        """Finds the readings that are an entity's first, or its first since a close or a long gap."""
        table = self._entities.table
        far = rows["time"] - self._longest_gap > table["clock"][rows["slot"]]
        if not far.any():
            return
        rows = rows.compress(far & (rows["action"] == SET))
        if not len(rows):
            return
        closed = table["closed"][rows["slot"]]
        misdated_close = (table["unfounded"][rows["slot"]] == 1) & (
            rows["time"] <= closed - self._settings.forecast.lookback
        )
        rows = rows.compress((rows["time"] > closed) | misdated_close)
        readings = pl.DataFrame({field: rows[field].copy() for field in ("slot", "time")})
        newest_before = pl.col("time").cum_max().shift().over("slot")
        firsts = readings.filter((pl.col("time") - self._longest_gap > newest_before).fill_null(True))
        running = set(rows["slot"][table["clock"][rows["slot"]] != NEVER].tolist())
        for slot, time in firsts.iter_rows():
            name = self._entities.names[slot]
            # A reading that is being held has begun its stay, though the clock has not moved.
            if slot not in running or time - self._longest_gap > self.records.began.get(name, NEVER):
                self._begin_stay(name, time, effects)
            running.add(slot)

    def _begin_stay(self, name: str, time: int, effects: Effects) -> None:
        """Where the entity was in an earlier stay says nothing of this one."""
        self.records.began[name] = time
        location = self.records.locations.get(name)
        closed = int(self._entities.table["closed"][self._entities.slots[name]])
        if location and (location.time < closed < time or location.time < time - self._longest_gap):
            del self.records.locations[name]
            effects.moved(name)

    def _move(self, name: str, row: Row, note: VisitNote, detail: str | None, effects: Effects) -> None:
        if detail is None:
            return
        if note.step == Step.CANCEL_MOVE:
            restored = after_cancellation(self.records.locations.get(name), row.time, detail)
            self._place(name, restored, row.arrival, effects)
        else:
            self._locate(name, Location(True, row.time, detail), row.arrival, effects)

    def _hear(self, name: str, row: Row, news: _Transfer | _Answer, place: int, effects: Effects) -> None:
        if isinstance(news, _Transfer):
            self._receive(name, row, news, place, effects)
        elif (asking := self.records.merges.get(name)) and asking.rank == news.rank and not asking.known_as:
            self._note_merge(name, msgspec.structs.replace(asking, known_as=news.known_as))
            effects.log(MERGE, row.slot, news.known_as)

    def _merge_in_force(self, name: str, time: int, arrival: int) -> _Merge | None:
        """The merge that applies to a row under this name. After a long gap, the name is someone else's."""
        if name not in (self._forwarded or ()):
            return None
        merge = self.records.merges[name]
        heard = merge.used if merge.heard is None else merge.heard
        if time - self._longest_gap > heard:
            self._stop_forwarding(name)
            return None
        self.records.merges[name] = msgspec.structs.replace(merge, used=arrival, heard=max(heard, time))
        return merge

    def _stop_forwarding(self, name: str) -> None:
        if name in (self._forwarded or ()):
            self._note_merge(name, msgspec.structs.replace(self.records.merges[name], forwarding=False))

    def _was_merged_from(self, name: str, other: str) -> bool:
        return _plain(other) in self.records.former_names.get(name, ())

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

    def _keep(self, name: str, close: Row, recorded: int) -> None:
        """A close that is sent twice, or is from an archive, leaves the last one's window as it is."""
        entity, closes = self._entities.table[close.slot], self.records.closes
        if self._settings.reopen_within and close.time > entity["clock"] - self._settings.forecast.lookback:
            window = self._saved(close.slot, close.time)
            if window.cells or name not in closes:
                closes[name] = _Close(
                    close.arrival,
                    NEVER if entity["unfounded"] else int(entity["closed"]),
                    window,
                    time=close.time,
                    recorded=recorded,
                    began=self.records.began.get(name),
                    location=self.records.locations.get(name),
                )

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

    def _reopen(self, name: str, row: Row, detail: str | None, effects: Effects) -> bool:
        """Says whether there was a close to undo, or the stay is open already."""
        records, entity = self.records, self._entities.table[row.slot]
        close = records.closes.pop(name, None)
        if close is None and self._entities.has_window(name):
            repeated = name in records.reopenings and records.reopenings[name].time == row.time
            if detail is not None and not repeated:
                self._locate(name, Location(True, row.time, detail), row.arrival, effects)
            return True
        if close is None or row.arrival - close.arrival > self._settings.reopen_within:
            return False
        closed = int(entity["closed"])
        entity["closed"], entity["unfounded"] = close.earlier, False
        records.reopenings[name] = _Reopening(row.time, close.time, close.recorded)
        if close.began is not None:
            records.began[name] = close.began
        if close.location:
            self._locate(name, close.location, row.arrival, effects)
        known = records.locations.get(name)
        if detail is not None and not (known and known.announced and known.time > row.time):
            # Dated no later than it must be, so that it does not outrank a move since the close that is yet to come.
            placed = max(min(row.time, closed), known.time if known and known.announced else NEVER)
            self._place(name, Location(True, placed, detail), row.arrival, effects)
        effects.log(REOPEN, row.slot, None)
        for window in (close.window, *close.merged):
            self._absorb(row, window, effects)
        return True

    def _merge(self, name: str, row: Row, survivor: str, place: int, effects: Effects, *, alias: bool) -> None:
        own, close = self._saved(row.slot, -NEVER), self.records.closes.pop(name, None)
        closed = close is not None and not self._entities.has_window(name)
        windows = (close.window, *close.merged) if close and closed else (own,)
        location = self.records.locations.pop(name, None)
        began = self.records.began.pop(name, None)
        transfer = _Transfer(own, location, (row.time, name), [], closed=closed, began=began)
        heard = max(row.time, own.clocks["clock"])
        effects.rewrite(self._clocks.forget(np.array([row.slot])))
        if known_as := None if NAMESAKE in survivor else survivor:
            effects.log(MERGE, row.slot, known_as)
        self._note_merge(name, _Merge(survivor, transfer.rank, row.arrival, known_as, heard=heard, alias=alias))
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
        closes, live = self.records.closes, self._entities.has_window(name)
        self._join_stays(name, transfer, effects)
        if transfer.location:
            self._locate(name, transfer.location, row.arrival, effects)
        if close := closes.get(name):
            closes[name] = msgspec.structs.replace(close, merged=(*close.merged, transfer.window))
        elif transfer.closed and not live:
            closes[name] = _Close(row.arrival, int(self._entities.table["closed"][row.slot]), transfer.window)
        if live or not transfer.closed:
            self._absorb(row, transfer.window, effects)

    def _join_stays(self, name: str, transfer: _Transfer, effects: Effects) -> None:
        """The survivor's stay began with the earlier of the two, unless a long gap lies between them."""
        records = self.records
        former = dict.fromkeys([*records.former_names.get(name, ()), *map(_plain, transfer.passed)])
        records.former_names[name] = tuple(former)[-FORMER_NAMES_KEPT:]
        if transfer.began is None or transfer.closed:
            return
        entity = self._entities.table[self._entities.slots[name]]
        newest = transfer.window.clocks["clock"]
        if entity["clock"] < transfer.began - self._longest_gap and newest > entity["closed"]:
            self._begin_stay(name, transfer.began, effects)
        elif name in records.began and newest >= records.began[name] - self._longest_gap:
            records.began[name] = min(records.began[name], transfer.began)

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

    def _forward(self, frame: pl.DataFrame, rows: Records, places: Ints) -> Flags:
        """Which of these places' rows are under a name that was merged, and have been sent on."""
        slots, names = rows["slot"][places], self._entities.names
        old = [slot for slot in np.unique(slots).tolist() if names[slot] in self._forwarded] if self._forwarded else []
        chosen: Flags = np.isin(slots, old)
        if chosen.any():
            self._entities.table["idle"][slots[chosen]] = 0
            for index, row in zip(np.flatnonzero(chosen), frame[places[chosen]].iter_rows(named=True), strict=True):
                place = int(places[index])
                if merge := self._merge_in_force(row["entity"], int(rows["time"][place]), int(rows["arrival"][place])):
                    self._send(place, merge.survivor, row)
                else:
                    chosen[index] = False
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
        standing = after_statement(known, location)
        if standing is known:
            return
        unchanged = known is not None and known.detail == location.detail and not location.announced
        if unchanged or not (self._precedes_stay(name, location.time) or self._precedes_close(name, location.time)):
            self._place(name, standing, arrival, effects)

    def _place(self, name: str, location: Location, arrival: int, effects: Effects) -> None:
        known = self.records.locations.get(name)
        self.records.locations[name] = location
        if known is None or known.detail != location.detail:
            self._owe(self._entities.slots[name], arrival)
            effects.moved(name)

    def _owe(self, slot: int, arrival: int) -> None:
        entity = self._entities.table[slot]
        if entity["waiting"] == NEVER and entity["clock"] != NEVER:
            entity["waiting"] = arrival


def _is_for_survivor(merge: _Merge, event: Row, note: VisitNote, detail: str | None) -> bool:
    """Whether an event under a merged name is passed on. An admission since the merge is someone else's."""
    if event.action == MERGE:
        return note.several_ids and _plain(str(detail)) != _plain(merge.survivor)
    if event.action == MOVE:
        admitted = note.step == Step.BEGIN and not note.several_ids and event.time > merge.rank[0]
        return merge.alias or not admitted
    return merge.alias


def _plain(name: str) -> str:
    return name.partition(NAMESAKE)[0]


def _among(cells: Records, others: Records) -> Flags:
    taken = set(others[["time", "variable"]].tolist())
    return np.fromiter(map(taken.__contains__, cells[["time", "variable"]].tolist()), bool, len(cells))
