"""What one Engine knows from outside its entities' windows: the entity table, readings ahead, and neighbours.

All of it comes through the journal. A neighbour that another partition owns is kept here as a copy, which has a clock
and a window and nothing more.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Flags, Ints, Ragged, Records, keys_of
from offbeat.features.neighbours import summarise
from offbeat.features.outside import Informants
from offbeat.forecasting.forecasts import Description
from offbeat.intake.entity_table import NOBODY, EntityTable, panel_size
from offbeat.intake.journal import COPY, TablePart
from offbeat.settings import Settings
from offbeat.windows.ahead import AHEAD, AheadStore
from offbeat.windows.clocks import Clocks, Verdict
from offbeat.windows.entities import Entities
from offbeat.windows.grid import Windows
from offbeat.windows.store import WindowStore
from offbeat.windows.variables import Variables
from offbeat_connectors.readings import CLOSE, MERGE, SET

_DESCRIBING = frozenset(Description._fields[:3])  # columns of the entity table


class Copies:
    def __init__(self, settings: Settings, variables: Variables) -> None:
        lookback, limits = settings.forecast.lookback, settings.limits
        self.entities = Entities(panel_size(settings) * limits.entities)
        self.store = WindowStore(lookback, variables, limits.entity_readings, 0)
        self.clocks = Clocks(lookback, self.entities, variables, self.store)

    def take(self, names: pl.Series, rows: Records) -> None:
        """Their owners count them, and say why any is rejected."""
        rows["slot"] = self.entities.admit(names)
        rows["action"][rows["action"] == MERGE] = CLOSE
        rows = rows.compress((rows["slot"] >= 0) & ((rows["variable"] >= 0) | (rows["action"] == CLOSE)))
        self.clocks.judge_all(rows, self._enact)

    def age(self, patience: int) -> None:
        used, table = self.entities.used(), self.entities.table
        table["idle"][used] += 1
        self.forget(used[table["idle"][used] > patience])

    def forget(self, slots: Ints) -> None:
        if len(slots):
            self._enact(self.clocks.forget(slots))
            self.store.clear(slots)
            self.entities.release(slots)

    def _enact(self, verdict: Verdict) -> None:
        self.store.write(verdict.changes)
        for slot in verdict.shaken:
            self.clocks.rewind(slot, self.store.newest(slot))


class Taken(NamedTuple):
    """Of a batch's rows."""

    left: Flags  # for the Engine's own windows
    refused: Flags  # readings ahead of this partition's own, for which there was no room
    accepted: Flags  # and the rest of those
    keys: Ints  # of those accepted
    issued: Records  # the same, as AHEAD
    thinned: int
    owed: Ints  # slots that are owed a forecast for them


class Outside:
    def __init__(self, settings: Settings, entities: Entities, store: WindowStore, variables: Variables) -> None:
        self._settings, self._entities, self._store, self._variables = settings, entities, store, variables
        self._source, self._guided = settings.entities.ahead_from, bool(settings.known_ahead)
        self.in_use = bool(self._guided or settings.neighbours or settings.entities.table)
        self.table, self.copies = EntityTable(), Copies(settings, variables)
        self.ahead = AheadStore(settings.limits.entities, settings.limits.entity_readings)
        self._panel: Ints | None = None  # until the entities may have changed

    def take_table(self, part: TablePart) -> bool:
        """Says whether it changed anything."""
        if changed := not self.table.part(part.number, part.parts).equals(part.rows) and self._settings.entities.table:
            self.table = self.table.with_part(*part)
        return bool(changed)

    def erase_copies(self, names: Collection[str]) -> None:
        copied = self.copies.entities.slots
        self.copies.forget(np.array([copied[name] for name in sorted(names) if name in copied], np.int64))
        self._panel = None

    def take(self, frame: pl.DataFrame, rows: Records, merged: Collection[str]) -> Taken:
        """Takes the copies, and the readings ahead but for those under `merged` names. `rows` are as ROW."""
        self._panel = None
        copy = frame[COPY].fill_null(False).to_numpy() if COPY in frame.columns else np.zeros(len(rows), bool)
        ahead = np.append(self._variables.ahead, False)[rows["variable"]] & (rows["action"] != CLOSE)
        if merged and ahead.any():
            ahead &= copy | ~frame["entity"].is_in(list(merged)).to_numpy()
        if self._settings.neighbours and (chosen := copy & ~ahead).any():
            self.copies.take(frame["entity"].filter(chosen), rows.compress(chosen))
        keys, issued, refused, thinned = np.empty(0, np.int64), np.empty(0, AHEAD), np.zeros(len(rows), bool), 0
        owed = keys
        if ahead.any():
            keys, issued = (
                keys_of(frame["entity"].filter(ahead).to_list()),
                _issued(frame.filter(ahead), rows.compress(ahead)),
            )
            refused[ahead], thinned = self.ahead.add(keys, issued)
            owed = self._owe(keys, issued, int(rows["arrival"][ahead][0]))
        accepted = ahead & ~copy & ~refused
        own = keys[accepted[ahead]], issued.compress(accepted[ahead])
        return Taken(~copy & ~ahead, refused & ~copy, accepted, *own, thinned, owed)

    def age_copies(self, patience: int) -> None:
        """Forgets the copies that have been unheard of for more than so many ticks."""
        self.copies.age(patience)
        self._panel = None

    def age_ahead(self, patience: int) -> None:
        """Forgets the readings ahead that no forecast can need, or that no entity has used for so many ticks."""
        clocks: dict[int, int] = {}
        if self.ahead.issues:
            table = self._entities.table.compress(self._entities.table["clock"] != NEVER)
            table = table.take(np.argsort(-table["clock"]))
            keys = np.stack([table["key"], self.table.sources(table["key"], self._source)], axis=1)
            clocks = dict(zip(keys.ravel().tolist(), table["clock"].repeat(2).tolist(), strict=True))
        self.ahead.age(clocks, self._settings.forecast.lookback, patience)

    def around(self, windows: Windows, slots: Ints, *, live: bool = True) -> Windows:
        """With what else is known. Unless `live`, that has no reading ahead which came after its window's origin."""
        if not self.in_use:
            return windows
        table = self._entities.table
        known = slots < len(table)
        keys, closed = np.full(len(slots), NOBODY), np.full(len(slots), NEVER)
        keys[known], closed[known] = table["key"][slots[known]], table["closed"][slots[known]]
        informants = Informants(
            self._settings, self._variables, self.table, self.ahead.issues, self._panel_at, self._summaries
        )
        return informants.inform(windows, keys, closed, live=live)

    def descriptions(self, names: Sequence[str]) -> dict[str, Description]:
        """Returns the labels and places that the entity table gives."""
        if not len(self.table) or _DESCRIBING.isdisjoint(self.table.rows.columns):
            return {}
        keys = keys_of(names)
        columns = (self.table.column(name, keys).to_list() for name in Description._fields[:3])
        return {name: Description(*cells) for name, *cells in zip(names, *columns, strict=True) if any(cells)}

    def lots(self, keys: Ints) -> Ints:
        """Numbers by which to sample entities for training, so that each one's informants are sampled with it."""
        if not self._settings.entities_inform_others:
            return keys
        needed, lots = self.table.shared(self._source), keys
        if self._settings.neighbours and self.table.placed:
            lots = self.table.districts(keys)
        elif self._settings.neighbours:
            needed = np.append(needed, self._lowest_keys())
        return np.where(np.isin(keys, needed), 0, lots)

    def _owe(self, keys: Ints, issued: Records, arrival: int) -> Ints:
        """A new issue is worth a new forecast, to each entity that can see it already."""
        table, earliest = self._entities.table, dict[int, int]()
        order = np.argsort(-(since := np.where(issued["live"], NEVER, issued["known"])))
        earliest.update(zip(keys[order].tolist(), since[order].tolist(), strict=True))
        heard = np.fromiter(earliest, np.int64)
        slots, visible = self._entities.find(heard), np.fromiter(earliest.values(), np.int64)
        if np.isin(heard, self.table.shared(self._source)).any():
            sources = self.table.sources(table["key"], self._source)
            users = np.flatnonzero(np.isin(sources, heard))
            slots, visible = (
                np.append(slots, users),
                np.append(visible, [earliest[key] for key in sources[users].tolist()]),
            )
        slots, visible = slots[slots >= 0], visible[slots >= 0]
        owed = (
            (table["clock"][slots] != NEVER) & (table["clock"][slots] >= visible) & (table["waiting"][slots] == NEVER)
        )
        table["waiting"][slots[owed]] = arrival
        return slots.compress(owed)

    def _panel_at(self, origins: Ints) -> Ints:
        return np.tile(self._lowest_keys(), (len(origins), 1))

    def _lowest_keys(self) -> Ints:
        if self._panel is None:
            tables, size = (self._entities.table, self.copies.entities.table), panel_size(self._settings) + 1
            keys = np.concatenate([table["key"][table["clock"] != NEVER] for table in tables])
            lowest = np.sort(np.partition(keys, size)[:size] if len(keys) > size else keys)
            self._panel = np.pad(lowest, (0, size - len(lowest)), constant_values=NOBODY)
        return self._panel

    def _summaries(self, keys: Ints, until: Ints) -> Ragged:
        slots = self._entities.find(keys)
        own, others = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        places = (self._store, slots[own], own), (self.copies.store, self.copies.entities.find(keys[others]), others)
        parts = [
            summarise(*store.stretches(found), until[chosen], self._variables, self._settings.forecast)
            for store, found, chosen in places
        ]
        return Ragged.concat(parts).take(np.argsort(np.append(own, others))) if len(others) else parts[0]


def _issued(frame: pl.DataFrame, rows: Records) -> Records:
    issued = np.empty(len(rows), AHEAD)
    issued["time"], issued["variable"], issued["known"], issued["live"] = (
        rows["time"],
        rows["variable"],
        rows["arrival"],
        True,
    )
    issued["value"] = np.where(rows["action"] == SET, rows["value"], np.nan)
    if "known_at" in frame.columns:
        issued["live"] = frame["known_at"].is_null().to_numpy()
        issued["known"][~issued["live"]] = frame["known_at"].drop_nulls().to_physical().to_numpy()
    return issued
