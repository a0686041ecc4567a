"""Tells a wrong clock on this host from wrong clocks in the sources."""

import polars as pl

from offbeat.base.durations import SECOND
from offbeat.intake.intake import Checked

# The start of 2025. A host that says it is earlier has lost its clock, as one with no battery does.
EARLIEST_POSSIBLE = 1_735_689_600 * SECOND
QUORUM = 3


class HostClock:
    def __init__(self) -> None:
        self._ahead: set[str] = set()  # entities whose readings were in the future, since the last that was not
        self._impossible = False

    def trusted(self, now: int) -> int | None:
        """The time against which to judge readings. With none, only their entities' own clocks judge them."""
        self._impossible = now < EARLIEST_POSSIBLE
        return None if self._impossible else now

    def compare(self, checked: Checked) -> None:
        if len(checked.readings):
            self._ahead.clear()
        elif len(self._ahead) < QUORUM:
            self._ahead.update(checked.rejected.filter(pl.col("reason") == "future")["entity"])

    @property
    def fault(self) -> str | None:
        if self._impossible:
            return "this host's clock is before 2025, so no reading is checked for being in the future; set the clock"
        if len(self._ahead) >= QUORUM:
            return "every source is ahead of this host's clock, which is probably wrong; if not, check input.timezone"
        return None
