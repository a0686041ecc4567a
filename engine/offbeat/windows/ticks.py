"""Turns the arrival times in a journal, which come from several hosts' clocks, into ticks by which entities age."""

from dataclasses import dataclass

from offbeat.base.arrays import NEVER
from offbeat.settings import Settings

TICKS_PER_LOOKBACK = 24


def tick_period(settings: Settings) -> int:
    return max(settings.forecast.lookback // TICKS_PER_LOOKBACK, 1)


@dataclass
class Ticker:
    """Ticks once per period in which the journal has a batch. So an outage, however long, is one tick."""

    period: int
    last: int = NEVER  # when it last ticked
    behind_since: int = NEVER  # the start of an unbroken run of arrivals from before that

    def ticks(self, arrival: int) -> bool:
        ahead = arrival // self.period - self.last // self.period
        if ahead >= 0:
            self.behind_since = NEVER
        elif self.behind_since == NEVER or arrival < self.behind_since:
            self.behind_since = arrival
        # A clock that was set back is followed once it alone has run for a period. Following it at once would tick
        # at every turn between two hosts that disagree, and forget entities within seconds.
        if ahead > 0 or (ahead < 0 and arrival - self.behind_since >= self.period):
            self.last, self.behind_since = arrival, NEVER
            return True
        return False
