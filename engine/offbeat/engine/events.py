"""Takes a batch's rows in each entity's order, and does for each event what the table in `life` says."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from offbeat.base.arrays import FOREVER, NEVER, Flags, Ints, Records
from offbeat.engine.life import TRANSITIONS, Event, Step
from offbeat.engine.locations import Location, after_cancellation
from offbeat.engine.merges import Merge, plain_id
from offbeat.engine.parts.readings import Window
from offbeat.engine.rounds import in_rounds
from offbeat.engine.state import EntityState
from offbeat.engine.stays import FORMER_NAMES_KEPT, RETRACTIONS_KEPT, RETRACTIONS_KEPT_FOR, Close, Reopening, Retraction
from offbeat.engine.stores import Stores
from offbeat.engine.transfers import Answer, Outbox, Transfer
from offbeat.engine.upgrade import decode_transfer
from offbeat.engine.writing import Writer
from offbeat.intake.journal import WINDOW
from offbeat.windows.clocks import Row, Verdict
from offbeat_connectors import visits
from offbeat_connectors.readings import ABSORB, CLOSE, MERGE, MOVE, NAMESAKE, REOPEN, RETRACT, Fault

_PLACED = np.dtype([("slot", np.int64), ("place", np.int64)])


class _Cause(NamedTuple):
    """An event's row."""

    name: str
    row: Row
    place: int  # in the batch
    fields: dict[str, Any]  # as the journal has them

    @property
    def detail(self) -> str | None:
        """The place that it gives, or a merge's survivor."""
        return self.fields.get("detail")

    @property
    def note(self) -> visits.VisitNote:
        return visits.visit_note(self.fields.get("visit"))


@dataclass
class _Round:
    """The outcome of at most one event for each entity."""

    verdict: Verdict = field(default_factory=Verdict)
    closes: list[int] = field(default_factory=list)  # the places of those that the clock rules are still to judge


class Events:
    def __init__(self, stores: Stores, writer: Writer, state: EntityState) -> None:
        self._stores = stores
        self._writer = writer
        self._state = state
        self._entities = stores.entities
        self._stays = stores.stays
        self._merges = stores.stays.merges
        self._outbox = Outbox()

    def take(self, frame: pl.DataFrame, rows: Records, offsets: Ints) -> None:
        """Takes a frame of the journal, the same as ROW records, and the journal offset of each."""
        is_event = rows["action"] >= CLOSE
        if not (is_event.any() or self._merges.forwarding or "detail" in frame.columns):
            self._stays.begin_stays(rows)
            self._judge(rows)
            return
        placed = np.empty(len(rows), _PLACED)
        placed["slot"] = rows["slot"]
        placed["place"] = np.arange(len(rows))
        for events, everything in in_rounds(placed, is_event):
            self._take_events(frame, rows, events["place"])
            places = everything["place"][~is_event[everything["place"]]]
            places = places[~self._forward_readings(frame, rows, places)]
            readings = rows.take(places)
            self._stays.begin_stays(readings)
            if "detail" in frame.columns:
                self._locate_by_readings(readings, frame["detail"].gather(places))
            self._judge(readings)
        self._writer.applied.transfers += self._outbox.take(offsets)

    # Readings

    def _judge(self, readings: Records) -> None:
        if (retracted := readings["action"] == RETRACT).any():
            self._note_retractions(readings.compress(retracted))
        self._writer.judge(readings)

    def _note_retractions(self, rows: Records) -> None:
        """Keeps retracted readings from coming back with a closed window, or with a merged one that is on its way."""
        stays = self._stays
        for slot, arrival, time, number in rows[["slot", "arrival", "time", "variable"]].tolist():
            name = self._entities.names[slot]
            retraction = Retraction(arrival, time, self._stores.variables.names[number])
            stays.retractions[name] = (*stays.retractions.get(name, ()), retraction)[-RETRACTIONS_KEPT:]
            if close := stays.closes.get(name):
                parcels = tuple(self._state.without(parcel, [retraction]) for parcel in close.parcels)
                stays.closes[name] = replace(close, parcels=parcels)

    def _locate_by_readings(self, readings: Records, details: pl.Series) -> None:
        given = zip(readings[["slot", "time", "arrival"]].tolist(), details.to_list(), strict=True)
        for (slot, time, arrival), detail in dict.fromkeys(given):
            if detail is not None:
                self._stays.locate(self._entities.names[slot], Location(False, time, detail), arrival)

    def _forward_readings(self, frame: pl.DataFrame, rows: Records, places: Ints) -> Flags:
        """Sends on the readings at these places that are under a merged name. Returns which are dealt with."""
        slots = rows["slot"][places]
        ahead: Flags = self._stores.variables.ahead[rows["variable"][places]]
        merged = [slot for slot in np.unique(slots).tolist() if self._entities.names[slot] in self._merges.forwarding]
        sent: Flags = np.isin(slots, merged)
        if sent.any():
            self._entities.table["idle"][slots[sent & ~ahead]] = 0
            for index, fields in zip(np.flatnonzero(sent), frame[places[sent]].iter_rows(named=True), strict=True):
                place = int(places[index])
                if not ahead[index]:  # whose time says nothing of when the name was in use
                    self._merges.hear(fields["entity"], int(rows["time"][place]), int(rows["arrival"][place]))
                sent[index] = self._step(fields["entity"], Event.READING) == Step.FORWARD
                if sent[index]:
                    self._forward(fields["entity"], place, fields)
        if len(unsent := places[ahead & ~sent]):  # their name has been freed earlier in this batch
            self._writer.take_outside(frame[unsent], rows.take(unsent))
        return sent | ahead

    def _forward(self, name: str, place: int, fields: dict[str, Any]) -> None:
        unit = fields.get("unit") or self._stores.reconciler.stated_unit(name, fields["variable"])
        self._outbox.send_row(place, self._merges.by_name[name].survivor, fields | {"unit": unit})

    # Events

    def _take_events(self, frame: pl.DataFrame, rows: Records, places: Ints) -> None:
        outcome = _Round()
        for place in places.tolist():
            row = Row(*rows[place].tolist())
            cause = _Cause(self._entities.names[row.slot], row, place, frame.row(place, named=True))
            if row.action == ABSORB:
                self._receive(cause)
            else:
                recorded = frame["known_at"].to_physical()[place] if cause.fields.get("known_at") else row.time
                self._take_event(cause, recorded, outcome)
        self._writer.enact(outcome.verdict)
        if outcome.closes:
            self._close(rows.take(outcome.closes))

    def _take_event(self, cause: _Cause, recorded: int, outcome: _Round) -> None:
        name = cause.name
        row = cause.row
        if self._stays.is_overruled(name, row, recorded):
            outcome.verdict.rejected.append((row, Fault.OLD_EVENT))
            return
        self._merges.hear(name, row.time, row.arrival)
        step = self._step(name, self._event_of(cause))
        if step == Step.END_STAY:
            self._keep_for_reopening(cause, recorded)
            outcome.closes.append(cause.place)
            return
        self._entities.table["idle"][row.slot] = 0
        if step == Step.FORWARD:
            self._forward(name, cause.place, cause.fields)
            return
        if step == Step.REFUSE or (step == Step.RESTORE and not self._reopen(cause)):
            outcome.verdict.rejected.append((row, "nothing_to_reopen"))
            return
        if step == Step.HAND_OVER:
            self._hand_over(cause)
        elif step == Step.PLACE:
            self._merges.stop_forwarding(name)
            self._move(cause)
        elif step == Step.FREE_NAME:
            self._merges.stop_forwarding(name)
        outcome.verdict.accepted += 1

    def _step(self, name: str, event: Event) -> Step:
        _, step = TRANSITIONS[self._stays.state(name)][event]
        return step

    def _event_of(self, cause: _Cause) -> Event:
        merge = self._merges.in_force(cause.name)
        note = cause.note
        if cause.row.action == MOVE:
            since_merge = merge is None or cause.row.time > merge.rank[0]
            admits = note.step == visits.Step.BEGIN and not note.several_ids and since_merge
            return Event.ADMISSION if admits else Event.MOVE
        if cause.row.action != MERGE:
            return Event.CLOSE if cause.row.action == CLOSE else Event.REOPENING
        if not note.several_ids:
            return Event.MERGE
        linked = [plain_id(merge.survivor)] if merge else self._stays.former_names.get(cause.name, ())
        return Event.KNOWN_LINK if plain_id(str(cause.detail)) in linked else Event.LINK

    def _move(self, cause: _Cause) -> None:
        row = cause.row
        if cause.detail is None:
            return
        if cause.note.step == visits.Step.CANCEL_MOVE:
            restored = after_cancellation(self._stays.locations.get(cause.name), row.time, cause.detail)
            self._stays.place(cause.name, restored, row.arrival)
        else:
            self._stays.locate(cause.name, Location(True, row.time, cause.detail), row.arrival)

    # Closing and reopening

    def _keep_for_reopening(self, cause: _Cause, recorded: int) -> None:
        """Takes the entity's state. A close that is sent twice, or is from an archive, leaves the last one's alone."""
        row = cause.row
        settings = self._stores.settings
        self._merges.note_any_reuse(cause.name)
        window_start = self._entities.table["clock"][row.slot] - settings.forecast.lookback
        if not settings.reopen_within or row.time <= window_start:
            return
        parcel = self._state.take(row.slot, row.time)
        if Window.name in parcel.parts or cause.name not in self._stays.closes:
            earlier = self._entities.closed(row.slot)
            self._stays.closes[cause.name] = Close(row.arrival, earlier, (parcel,), row.time, recorded)

    def _close(self, closes: Records) -> None:
        """Ends what came up to each close. If that is all of the entity's window, its state is dropped."""
        clocks = self._entities.table["clock"]
        running = closes["slot"][clocks[closes["slot"]] != NEVER]
        self._writer.judge(closes)
        if ended := [self._entities.names[slot] for slot in running[clocks[running] == NEVER].tolist()]:
            self._state.drop(ended, "closed", int(closes["arrival"].max()))

    def _reopen(self, cause: _Cause) -> bool:
        """Undoes the latest close. Returns False if that is too late."""
        stays = self._stays
        name = cause.name
        row = cause.row
        close = stays.closes.pop(name, None)
        if close is None:  # the stay is open already
            repeated = name in stays.reopenings and stays.reopenings[name].time == row.time
            if cause.detail is not None and not repeated:
                stays.locate(name, Location(True, row.time, cause.detail), row.arrival)
            return True
        if row.arrival - close.arrival > self._stores.settings.reopen_within:
            return False
        entity = self._entities.table[row.slot]
        closed = int(entity["closed"])
        entity["closed"] = close.earlier
        entity["unfounded"] = False
        stays.reopenings[name] = Reopening(row.time, close.time, close.recorded)
        self._state.put_lasting(close.parcels[0], row.slot, row.arrival, reopened=True)
        known = stays.locations.get(name)
        announced = known.time if known and known.announced else NEVER
        if cause.detail is not None and announced <= row.time:
            # Dated no later than it must be, so that it does not outrank a move since the close that is yet to come.
            stays.place(name, Location(True, max(min(row.time, closed), announced), cause.detail), row.arrival)
        self._stores.collector.see_event(REOPEN, row.slot, None)
        for parcel in close.parcels:
            self._state.put_stay(parcel, row.slot, row.arrival, reopened=True)
        return True

    # Merging

    def _hand_over(self, cause: _Cause) -> None:
        """Takes the entity's state, drops it here, and sends it to the survivor."""
        name = cause.name
        row = cause.row
        survivor = str(cause.detail)
        parcels = [self._state.take(row.slot, FOREVER)]
        close = None if self._entities.has_window(name) else self._stays.closes.get(name)
        if close:
            parcels += map(self._state.only_stay, close.parcels)
        self._state.drop([name], "merged", row.arrival)
        known_as = None if NAMESAKE in survivor else survivor
        if known_as:
            self._stores.collector.see_event(MERGE, row.slot, known_as)
        rank = row.time, name
        heard = max(row.time, parcels[0].newest)
        self._merges.add(name, Merge(survivor, rank, row.arrival, heard, known_as, alias=cause.note.several_ids))
        for parcel in parcels:
            for piece in self._state.pieces(parcel):
                self._pass_on(cause, Transfer(piece, rank, [], closed=close is not None))

    def _pass_on(self, cause: _Cause, transfer: Transfer) -> None:
        merge = self._merges.by_name[cause.name]
        asks = not (transfer.passed or merge.known_as)
        onward = replace(
            transfer, rank=max(transfer.rank, merge.rank), passed=[*transfer.passed, cause.name], asks=asks
        )
        self._outbox.send(cause.place, merge.survivor, cause.row.time, onward)

    def _receive(self, cause: _Cause) -> None:
        name = cause.name
        row = cause.row
        self._entities.table["idle"][row.slot] = 0
        message = decode_transfer(cause.fields[WINDOW])
        if isinstance(message, Answer):
            self._learn_survivor(cause, message)
            return
        if message.asks:
            self._outbox.send(cause.place, message.passed[-1], row.time, Answer(message.rank, name))
        since = row.arrival - RETRACTIONS_KEPT_FOR
        retractions = [one for one in self._stays.retractions.get(name, ()) if one.arrival >= since]
        transfer = replace(message, parcel=self._state.without(message.parcel, retractions))
        if self._ends_loop(name, transfer):
            self._merges.remove(name)
        if self._step(name, Event.TRANSFER) == Step.FORWARD:
            self._pass_on(cause, transfer)
        else:
            self._join(cause, transfer)

    def _learn_survivor(self, cause: _Cause, answer: Answer) -> None:
        merge = self._merges.by_name.get(cause.name)
        if merge and merge.rank == answer.rank and not merge.known_as:
            self._merges.add(cause.name, replace(merge, known_as=answer.known_as))
            self._stores.collector.see_event(MERGE, cause.row.slot, answer.known_as)

    def _ends_loop(self, name: str, transfer: Transfer) -> bool:
        """Whether this name's merge would send a transfer back where it has been, and is outranked."""
        merge = self._merges.in_force(name)
        if merge is None:
            return False
        return plain_id(merge.survivor) in map(plain_id, transfer.passed) and transfer.rank >= merge.rank

    def _join(self, cause: _Cause, transfer: Transfer) -> None:
        stays = self._stays
        name = cause.name
        row = cause.row
        live = self._entities.has_window(name)
        former = dict.fromkeys([*stays.former_names.get(name, ()), *map(plain_id, transfer.passed)])
        stays.former_names[name] = tuple(former)[-FORMER_NAMES_KEPT:]
        self._state.put_lasting(transfer.parcel, row.slot, row.arrival)
        parcel = self._state.only_stay(transfer.parcel)
        if close := stays.closes.get(name):
            stays.closes[name] = replace(close, parcels=(*close.parcels, parcel))
        elif transfer.closed and not live:
            stays.closes[name] = Close(row.arrival, int(self._entities.table["closed"][row.slot]), (parcel,))
        if live or not transfer.closed:
            self._state.put_stay(parcel, row.slot, row.arrival)
