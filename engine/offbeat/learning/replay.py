"""The bounded store of readings that fine-tuning draws on."""

import numpy as np

from offbeat.base.arrays import Flags, Ints, Records, joined
from offbeat.base.fairness import limit_of
from offbeat.history.log import LOGGED, SEGMENT_LOOKBACKS, is_ahead, settle
from offbeat.settings import Settings
from offbeat.windows.variables import Variables, renumbered
from offbeat_connectors.readings import CLOSE, MERGE

KEPT_SHARE = 0.8  # of the limit, after making room
FLOOD_LEAD = 2.0


class ReplayStore:
    """Half is the newest readings. The other half is an even sample of everything older."""

    def __init__(self, settings: Settings, variables: Variables) -> None:
        self._limit, self._lookback = settings.learning.replay_readings, settings.forecast.lookback
        self._variables, self._together = variables, settings.entities_inform_others
        self._parts: list[Records] = [np.empty(0, LOGGED)]
        self.size = 0

    def add(self, rows: Records) -> None:
        """A reopening takes its entity's last close away, and a merge gives its entity's readings to the survivor."""
        first = 0
        for place in np.flatnonzero(rows["action"] > CLOSE).tolist():
            self._append(rows[first:place])
            stored, event, first = self.rows(), rows[place], place + 1
            own = stored["entity"] == event["entity"]
            if event["action"] == MERGE and own.any():
                self._parts = [stored := stored.copy()]
                stored["entity"][own] = event["delay"]
            elif (closes := own & (stored["action"] == CLOSE)).any():
                self._drop(closes & (stored["time"] == stored["time"][closes].max()))
        self._append(rows[first:])

    def erase(self, keys: Ints) -> None:
        self._drop(np.isin(self.rows()["entity"], keys))

    def _drop(self, chosen: Flags) -> None:
        self._parts = [self.rows().compress(~chosen)]
        self.size = len(self._parts[0])

    def _append(self, rows: Records) -> None:
        self._parts.append(rows)
        self.size += len(rows)
        if len(self._parts) > 1000:
            self._parts[1:] = [joined(self._parts[1:], LOGGED)]
        if self.size > self._limit:
            self._parts = [self._thinned_out(self.rows())]
            self.size = len(self._parts[0])

    def rows(self) -> Records:
        """LOGGED, in an order in which later rows override earlier ones. Never written to again."""
        if len(self._parts) > 1:
            self._parts = [joined(self._parts, LOGGED)]
        return self._parts[0]

    def renumber(self, numbers: Ints) -> None:
        self._parts = [renumbered(self.rows(), numbers)]
        self.size = len(self._parts[0])

    def _thinned_out(self, rows: Records) -> Records:
        room = int(KEPT_SHARE * self._limit)
        ahead = is_ahead(rows, self._variables)
        own, issued = settle(rows.compress(~ahead), self._variables, self._lookback), rows.compress(ahead)
        issued = issued.take(np.argsort(issued["entity"], kind="stable"))
        parts = (_without_floods(part, room * len(part) // max(len(own) + len(issued), 1)) for part in (own, issued))
        rows = joined(parts, LOGGED)
        if len(rows) <= room:
            return rows
        # A segment's luck is a hash of its entity and place in time, so the same older ones survive each time.
        # Where entities inform each other, they survive together.
        block = rows["time"] // (SEGMENT_LOOKBACKS * self._lookback)
        luck = (rows["entity"] * (not self._together) + block * 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D
        by_age = np.lexsort((-rows["time"], luck, -rows["cycle"]))
        newest, older = by_age[: room // 2], by_age[room // 2 :]
        lucky = older[np.lexsort((rows["time"][older], luck[older]))[: room - len(newest)]]
        return rows.take(np.sort(np.concatenate([newest, lucky])))


def _without_floods(rows: Records, room: int) -> Records:
    """Room is made first from the oldest rows of entities that have far more than the rest. Rows are by entity."""
    counts = np.unique(rows["entity"], return_counts=True)[1]
    limit = limit_of(counts.astype(float), FLOOD_LEAD)
    if not (flooding := counts > limit).any():
        return rows
    from_end = counts.cumsum().repeat(counts) - np.arange(len(rows))
    return rows.compress(from_end <= max(limit, (room - counts[~flooding].sum()) / flooding.sum()))
