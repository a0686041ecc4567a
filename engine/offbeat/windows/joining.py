"""Puts one window among the readings of another, in time proportional to the two."""

import numpy as np

from offbeat.base.arrays import Flags, Records, joined
from offbeat.windows.store import CHANGE, WindowStore, as_changes
from offbeat_connectors.readings import SET


def write_among(store: WindowStore, changes: Records, most: int) -> tuple[int, Records]:
    """Does what `store.write` does, for changes of one slot that move no clock. `most` is the store's limit.

    The store finds a cell's place from the end, which is slow for many old cells. So both are written afresh, in order.
    """
    if not len(changes):
        return 0, changes
    slot = int(changes["slot"][0])
    held = store.cells_of(slot)
    room = max(most - len(held), 0)
    fitting = changes[:room]  # so that no cell which the slot holds is crowded out
    held = held.compress(~among(held, fitting))
    both = joined([as_changes(held, slot), fitting.compress(fitting["action"] == SET)], CHANGE)
    both = both.take(np.lexsort((both["variable"], both["time"])))
    store.clear(np.array([slot]))
    return store.write(joined([both, changes[room:]], CHANGE))


def among(cells: Records, others: Records) -> Flags:
    """Marks the cells whose time and variable one of the others has."""
    _, rank = np.unique(np.concatenate([cells["time"], others["time"]]), return_inverse=True)
    keys = rank << 32 | np.concatenate([cells["variable"], others["variable"]])
    return np.isin(keys[: len(cells)], keys[len(cells) :])
