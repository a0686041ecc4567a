"""Merges and reopenings among LOGGED rows, so that training sees the stays that serving did.

An Engine tells the Learner only of events that took effect, and gives it later readings under the survivor's name.
`as_enacted` does that for a file. `followed` then applies the events, whichever way they came.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Ints, Records
from offbeat.base.durations import DAY
from offbeat.settings import Settings
from offbeat_connectors.readings import CLOSE, MERGE, REOPEN, SET

_NO_PLACES = np.empty(0, np.int64)


def followed(log: Records) -> Records:
    """Applies the merges and reopenings among rows in order of arrival, and returns the other rows.

    A reopening takes its entity's last close away. A merge gives its entity's latest stay to the survivor, ahead of
    the survivor's own rows, so that those stand.
    """
    is_event = log["action"] > CLOSE
    if not is_event.any():
        return log
    involved = _involved(log)
    places = _places_by_entity(log, np.flatnonzero(involved & ~is_event))
    for event in np.flatnonzero(is_event).tolist():
        key = int(log["entity"][event])
        earlier = places[key][places[key] < event]
        if log["action"][event] == REOPEN:
            places[key] = places[key][~np.isin(places[key], _last_closes(log, earlier))]
            continue
        stay = _latest_stay(log, earlier)
        places[key] = places[key][~np.isin(places[key], stay)]
        survivor = int(log["delay"][event])
        if _is_open(log, places[survivor][places[survivor] < event]):
            stay = stay[log["action"][stay] != CLOSE]
        places[survivor] = np.append(stay, places[survivor])
    untouched = np.flatnonzero(~involved)
    result = log.take(np.concatenate([untouched, *places.values()]))
    result["entity"][len(untouched) :] = np.repeat(list(places), [len(held) for held in places.values()])
    return result


def _involved(log: Records) -> Flags:
    """Returns which rows are of an entity that is merged, merged into or reopened."""
    events = log.compress(log["action"] > CLOSE)
    return np.isin(log["entity"], np.append(events["entity"], events["delay"][events["action"] == MERGE]))


def _places_by_entity(log: Records, places: Ints) -> dict[int, Ints]:
    places = places[np.argsort(log["entity"][places], kind="stable")]
    keys, firsts = np.unique(log["entity"][places], return_index=True)
    return defaultdict(lambda: _NO_PLACES, zip(keys.tolist(), np.split(places, firsts[1:]), strict=False))


def _newest(log: Records, places: Ints, action: int) -> int:
    return int(log["time"][places[log["action"][places] == action]].max(initial=NEVER))


def _is_open(log: Records, places: Ints) -> bool:
    return _newest(log, places, SET) > _newest(log, places, CLOSE)


def _last_closes(log: Records, places: Ints) -> Ints:
    """Returns the places of the latest close, which may have been sent more than once."""
    closes: Ints = places[(log["action"][places] == CLOSE) & (log["time"][places] == _newest(log, places, CLOSE))]
    return closes


def _latest_stay(log: Records, places: Ints) -> Ints:
    """Returns the places of the rows since the last close that a reading followed."""
    before_newest = places[log["time"][places] < _newest(log, places, SET)]
    stay: Ints = places[log["time"][places] > _newest(log, before_newest, CLOSE)]
    return stay


def as_enacted(log: Records, is_alias: Flags, settings: Settings) -> Records:
    """Returns a file's rows with merged names replaced, and without the events that an Engine would refuse.

    `is_alias` marks the merges which say only that two names are in use for one entity.
    """
    if not (log["action"] > CLOSE).any():
        return log
    places = np.flatnonzero(_involved(log))
    names = _Names(settings)
    columns = [log[name][places].tolist() for name in ("entity", "time", "delay", "action")]
    keys = [names.take(row) for row in map(_Row, *columns, is_alias[places].tolist())]
    log = log.copy()
    log["entity"][places] = [key or 0 for key in keys]
    log["delay"][places[names.merges_at]] = names.survivors
    return np.delete(log, places[[key is None for key in keys]])


@dataclass(slots=True)
class _Row:
    key: int
    time: int
    delay: int  # for a MERGE, the survivor's key
    action: int
    is_alias: bool


@dataclass
class _Merge:
    survivor: int
    is_alias: bool
    heard: int  # the latest time of anything under the old name


class _Names:
    """Goes through a file's rows in order, and says whose each is."""

    def __init__(self, settings: Settings) -> None:
        self._reopen_within = settings.reopen_within
        self._longest_gap = max(settings.forecast.idle_limit, DAY)  # after which a merged name is someone else's
        self._longest_lead = max(2 * settings.forecast.lookback, DAY)  # of an event over its stay's first reading
        self._merges: dict[int, _Merge] = {}  # by old name, those in force
        self._began: dict[int, int] = {}  # the time of each open stay's first reading
        self._closes: dict[int, _Row] = {}  # the latest
        self._undone: set[tuple[int, int, int]] = set()  # of closes: key, time and delay
        self._count = 0
        self.merges_at: list[int] = []  # among the rows taken, the places of the merges that took effect
        self.survivors: list[int] = []  # and the entity that each one's stay reached

    def take(self, row: _Row) -> int | None:
        """Returns the key of the entity that the row acts on, or None if it has no effect."""
        self._count += 1
        if row.action == MERGE:
            return row.key if self._merge(row) else None
        while merge := self._in_force(row.key, row.time):
            if row.action >= CLOSE and not merge.is_alias:  # it gives the old name up, and leaves the survivor alone
                del self._merges[row.key]
                return None
            row.key = merge.survivor
        if row.action == REOPEN:
            return row.key if self._reopen(row) else None
        if row.action == CLOSE:
            if (row.key, row.time, row.delay) in self._undone:
                return None
            if row.time >= self._began.get(row.key, NEVER):
                self._closes[row.key] = row
                self._began.pop(row.key, None)
        elif row.action == SET:
            self._began.setdefault(row.key, row.time)
        return row.key

    def _in_force(self, key: int, time: int) -> _Merge | None:
        merge = self._merges.get(key)
        if merge and time - self._longest_gap > merge.heard:
            del self._merges[key]
            return None
        if merge:
            merge.heard = max(merge.heard, time)
        return merge

    def _merge(self, row: _Row) -> bool:
        """Notes a merge, and says whether it takes effect. Of merges that form a loop, the last stands."""
        if row.delay == row.key or row.time < self._began.get(row.key, NEVER) - self._longest_lead:
            return False
        if row.is_alias and self._in_force(row.key, row.time):
            return False
        survivor = row.delay
        while onward := self._in_force(survivor, row.time):
            if onward.survivor != row.key:
                survivor = onward.survivor
            elif row.is_alias:
                return False
            else:
                del self._merges[survivor]
        self._merges[row.key] = _Merge(survivor, row.is_alias, row.time)
        if (began := self._began.pop(row.key, None)) is not None:
            self._began[survivor] = min(began, self._began.get(survivor, began))
        self.merges_at.append(self._count - 1)
        self.survivors.append(survivor)
        return True

    def _reopen(self, row: _Row) -> bool:
        """Says whether a reopening undoes its entity's last close."""
        close = self._closes.get(row.key)
        if close is None or row.time < close.time:
            return False
        del self._closes[row.key]
        if (row.time + row.delay) - (close.time + close.delay) > self._reopen_within:
            return False
        self._undone.add((row.key, close.time, close.delay))
        return True
