"""Lets a batch stop for each entity at its own places, at the cost of a few passes over all of them."""

from collections.abc import Iterator

import numpy as np

from offbeat.base.arrays import Records


def in_rounds(changes: Records, pauses: Records) -> Iterator[tuple[Records, Records]]:
    """Splits changes so that each entity pauses at most once per round, at its start. Gives (pausing, all)."""
    if not pauses.any():
        yield changes[:0], changes
        return
    order = np.argsort(changes["slot"], kind="stable")
    changes, pauses = changes.take(order), pauses[order]
    passed = pauses.cumsum()
    opens_entity = np.diff(changes["slot"], prepend=-1) != 0
    number = passed - np.maximum.accumulate(np.where(opens_entity, passed - pauses, 0))
    order = np.argsort(number, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(number[order])) + 1):
        yield changes.take(rows[pauses[rows]]), changes.take(rows)
