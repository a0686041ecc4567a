"""The bounded store of readings that fine-tuning draws on."""

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Flags, Ints, Records, joined
from offbeat.base.fairness import limit_of
from offbeat.history.events import followed
from offbeat.history.log import LOGGED, SEGMENT_LOOKBACKS, is_ahead, settle
from offbeat.settings import Settings
from offbeat.windows.variables import Variables, renumbered
from offbeat_connectors.readings import CLOSE, MERGE

KEPT_SHARE = 0.8  # of the limit, after making room
FLOOD_LEAD = 2.0
SWEEPS = 30  # in `learning.keep_closed`. Each takes the stays whose time would be up before the next.
MERGED = np.dtype([("former", np.int64), ("survivor", np.int64)])  # keys


class ReplayStore:
    """Half is the newest readings. The other half is an even sample of everything older, until its stay lapses."""

    def __init__(self, settings: Settings, variables: Variables) -> None:
        self._limit = settings.learning.replay_readings
        self._keep_closed = settings.learning.keep_closed
        self._lookback = settings.forecast.lookback
        self._idle_limit = settings.forecast.idle_limit
        self._together = settings.entities_inform_others
        self._variables = variables
        self._parts: list[Records] = [np.empty(0, LOGGED)]
        self._sweep: int | None = None  # the number of the last one, counted from 1970
        self.merges = np.empty(0, MERGED)  # so that an erasure finds readings under either name, however late it comes
        self.size = 0

    def rows(self) -> Records:
        """Returns LOGGED rows, of which later ones override earlier ones. They are never written to again."""
        if len(self._parts) > 1:
            self._parts = [joined(self._parts, LOGGED)]
        return self._parts[0]

    def add(self, rows: Records) -> None:
        """Takes rows in order of arrival, and applies any merges and reopenings among them."""
        self._parts.append(rows)
        self.size += len(rows)
        if (rows["action"] > CLOSE).any():
            merges = rows.compress(rows["action"] == MERGE)[["entity", "delay"]].astype(MERGED)
            self.merges = np.append(self.merges, merges)[-self._limit :]
            self._hold(followed(self.rows()))
        if len(self._parts) > 1000:
            self._parts[1:] = [joined(self._parts[1:], LOGGED)]
        if self.size > self._limit:
            self._hold(self._thinned_out(self.rows()))

    def erase(self, keys: Ints) -> Flags:
        """Drops these entities' rows, under any name that they were merged from or into. Returns which had any."""
        stored = np.unique(self.rows()["entity"])
        names = [self._names_of(key) for key in keys.tolist()]
        erased = [name for linked in names for name in linked]
        self._hold(self.rows().compress(~np.isin(self.rows()["entity"], erased)))
        self._forget_merges_of_absent()
        return np.array([np.isin(linked, stored).any() for linked in names], bool)

    def expire(self, now: int) -> Ints | None:
        """Drops the stays that ended `learning.keep_closed` ago.

        Returns the keys of the entities of which nothing is left, or None if nothing was dropped.
        """
        period = max(self._keep_closed // SWEEPS, 1)
        if now // period == self._sweep:
            return None
        self._sweep = now // period
        rows = self.rows()
        if (undated := rows["arrival"] == 0).any():  # an earlier release stored them, so their time runs from now
            rows = rows.copy()
            rows["arrival"][undated] = now
            self._hold(rows)
        oldest_kept = (self._sweep + 1) * period - self._keep_closed
        if not (rows["arrival"] < oldest_kept).any():
            return None
        stays = pl.DataFrame({"stay": _stays(rows), "arrival": rows["arrival"], "closed": rows["action"] == CLOSE})
        # A stay's close may have been lost with some evidence. Its Engine has still forgotten it after so long.
        ended = pl.max("arrival") + pl.when(pl.col("closed").any()).then(0).otherwise(self._idle_limit)
        lapsed = stays.select(ended.over("stay")).to_series().to_numpy() < oldest_kept
        if not lapsed.any():
            return None
        self._hold(rows.compress(~lapsed))
        self._forget_merges_of_absent()
        return np.setdiff1d(rows["entity"][lapsed], rows["entity"][~lapsed])

    def renumber(self, numbers: Ints) -> None:
        self._hold(renumbered(self.rows(), numbers))

    def _hold(self, rows: Records) -> None:
        self._parts = [rows]
        self.size = len(rows)

    def _names_of(self, key: int) -> list[int]:
        return [*self._along_merges([key], "former", "survivor"), *self._along_merges([key], "survivor", "former")]

    def _along_merges(self, keys: list[int], source: str, target: str) -> list[int]:
        """Returns these keys, and all that merges lead to from them in one direction."""
        found = np.unique(np.array(keys, np.int64))
        while len(more := np.setdiff1d(self.merges[target][np.isin(self.merges[source], found)], found)):
            found = np.append(found, more)
        return list(found.tolist())

    def _forget_merges_of_absent(self) -> None:
        if len(self.merges):
            reaching = self._along_merges(np.unique(self.rows()["entity"]).tolist(), "survivor", "former")
            self.merges = self.merges.compress(np.isin(self.merges["survivor"], reaching))

    def _thinned_out(self, rows: Records) -> Records:
        """Returns what is kept of a full store. A stay that keeps a reading keeps its close, by which it lapses."""
        room = int(KEPT_SHARE * self._limit)
        ahead = is_ahead(rows, self._variables)
        settled = settle(rows.compress(~ahead), self._variables, self._lookback)
        closes = settled.compress(settled["action"] == CLOSE)
        readings = settled.compress(settled["action"] != CLOSE)
        issued = rows.compress(ahead)
        issued = issued.take(np.argsort(issued["entity"], kind="stable"))
        room -= min(len(closes), room // 2)
        total = max(len(readings) + len(issued), 1)
        rows = joined((_without_floods(part, room * len(part) // total) for part in (readings, issued)), LOGGED)
        rows = joined([self._sample(rows, room), closes], LOGGED)
        stay = _stays(rows)
        return rows.compress(np.isin(stay, stay[rows["action"] != CLOSE]))

    def _sample(self, rows: Records, room: int) -> Records:
        if len(rows) <= room:
            return rows
        # A segment's rank is a hash of its entity and place in time, so the same older ones survive each time.
        # Where entities inform each other, they survive together.
        block = rows["time"] // (SEGMENT_LOOKBACKS * self._lookback)
        rank = (rows["entity"] * (not self._together) + block * 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D
        by_age = np.lexsort((-rows["time"], rank, -rows["cycle"]))
        newest, older = by_age[: room // 2], by_age[room // 2 :]
        chosen = older[np.lexsort((rows["time"][older], rank[older]))[: room - len(newest)]]
        return rows.take(np.sort(np.concatenate([newest, chosen])))


def _stays(rows: Records) -> Ints:
    """Numbers each row's stay: its entity's rows from after one close up to the next, with that close."""
    is_close = rows["action"] == CLOSE
    order = np.lexsort((is_close, rows["time"], rows["entity"]))
    begins = np.diff(rows["entity"][order], prepend=NEVER) != 0
    begins[1:] |= is_close[order][:-1]
    stay = np.empty(len(rows), np.int64)
    stay[order] = np.cumsum(begins)
    return stay


def _without_floods(rows: Records, room: int) -> Records:
    """Makes room from the oldest rows of entities that have far more than the rest. Rows are in order of entity."""
    counts = np.unique(rows["entity"], return_counts=True)[1]
    limit = limit_of(counts.astype(float), FLOOD_LEAD)
    if not (flooding := counts > limit).any():
        return rows
    from_end = counts.cumsum().repeat(counts) - np.arange(len(rows))
    return rows.compress(from_end <= max(limit, (room - counts[~flooding].sum()) / flooding.sum()))
