"""Chooses between the two instants of a local time that comes twice, as clocks go back.

A reading that arrived before the second instant is of the first, and one that arrived at the second is of the second.
Any other is placed by its order: it takes the instant that follows best from its entity's reading before it.
"""

from dataclasses import dataclass
from itertools import groupby

import polars as pl

from offbeat_connectors.readings import TIME

MINUTE = 60 * 10**6
DAY = 1440 * MINUTE
PROMPT = 5 * MINUTE  # a reading that arrives this near an instant was taken then
ADJACENT = 10 * MINUTE  # a reading this near the one before it carries on from it
BACKWARDS = 4  # a step against the order of the rows counts as so many times its length
MAX_SERIES = 500_000  # that are remembered


@dataclass(slots=True)
class _Reading:
    """Times are in microseconds."""

    place: int
    entity: str
    variable: str | None
    value: float | None
    first: int
    second: int
    arrival: int | None
    before: int | None  # the time of its entity's row before it, if that is not ambiguous too
    after: int | None  # and likewise of the row after it
    run: int  # is shared by an entity's ambiguous rows that have no other between them

    def nearest(self, time: int, direction: int = 0) -> int:
        """Returns the instant that is the shorter step from a time, where steps are expected in a direction."""

        def length(instant: int) -> int:
            return abs(instant - time) * (BACKWARDS if (instant - time) * direction < 0 else 1)

        return min(self.first, self.second, key=length)

    @property
    def fresh(self) -> bool:
        """Whether it arrived near enough to one of its instants for that to tell them apart."""
        if self.arrival is None:
            return False
        return 2 * abs(self.nearest(self.arrival) - self.arrival) <= self.second - self.first

    @property
    def certain(self) -> int | None:
        """Returns its instant, if its arrival leaves no doubt."""
        if self.arrival is None or not self.fresh:
            return None
        instant = self.nearest(self.arrival)
        return instant if instant == self.first or abs(instant - self.arrival) <= PROMPT else None

    def is_twin(self, instant: int, last: tuple[int, float | None] | None) -> bool:
        """Whether its series' `last` reading has taken this instant and it is another, as in an hourly feed."""
        if last is None or last[0] != instant or self.value is None:
            return False
        # A live feed also sends repeats, and corrections of what is fresh.
        return self.arrival is None or not (self.fresh or self.value == last[1])


class RepeatedHour:
    """Settles one source's frames in turn. It remembers where each entity had got to, until a day has gone by."""

    def __init__(self) -> None:
        self._hour = 0  # an instant of the repeated hour that is remembered
        self._reached: dict[str, int] = {}  # by entity
        self._last: dict[tuple[str, str | None], tuple[int, float | None]] = {}  # each series' instant and value

    def settle(self, decoded: pl.DataFrame, now: int | None = None, before: pl.DataFrame | None = None) -> pl.DataFrame:
        """Returns a DECODED frame with each ambiguous `time` chosen.

        `now` is the wall clock, for rows that have just arrived. `before` is the settled frame that came before it.
        """
        if self._last and now is not None:
            self._turn_to(now)
        if "second_time" not in decoded.columns or not decoded["second_time"].count():
            return decoded
        readings, direction = _ambiguous(decoded, now, before)
        chosen: dict[int, int] = {}
        for _, run in groupby(readings, lambda reading: (reading.entity, reading.run)):
            chosen |= self._settle_run(list(run), direction)
        time = decoded["time"].to_physical().clone().scatter(list(chosen), list(chosen.values())).cast(TIME)
        # Where `known_at` is ambiguous too, it cannot be the first instant if the reading is of the second.
        overtaken = pl.col("known_at").is_between(pl.col("time"), pl.lit(time), closed="left")
        overtaken &= pl.col("received").is_null()
        known_at = pl.when(overtaken).then(pl.col("known_at") + (pl.lit(time) - pl.col("time"))).otherwise("known_at")
        return decoded.with_columns(time=time, known_at=known_at, second_time=pl.lit(None, TIME))

    def _turn_to(self, time: int) -> None:
        """Forgets the hour that is remembered, if this time is far from it."""
        if abs(time - self._hour) > DAY or len(self._last) > MAX_SERIES:
            self._hour = time
            self._reached = {}
            self._last = {}

    def _settle_run(self, run: list[_Reading], direction: int) -> dict[int, int]:
        """Returns each row's instant by its place. `direction` is 1 if the rows are oldest first, or else -1."""
        self._turn_to(run[0].first)
        entity = run[0].entity
        before = self._reached.get(entity) if run[0].before is None else run[0].before
        newest = run[-1] if direction > 0 else run[0]
        if before is not None and (not newest.fresh or abs(run[0].nearest(before) - before) <= ADJACENT):
            return self._walk(run, before, direction)
        if newest.arrival is not None and newest.fresh:
            return self._walk(run[::-direction], newest.nearest(newest.arrival), -1)
        if run[-1].after is not None:
            return self._walk(run[::-1], run[-1].after, -direction)
        return self._walk(run, run[0].first if direction > 0 else run[0].second, direction)

    def _walk(self, readings: list[_Reading], reached: int, direction: int) -> dict[int, int]:
        """Places readings one after another, from a time and in a direction."""
        chosen = {}
        steps = {}  # the instants that followed from the order alone
        for reading in readings:
            series = reading.entity, reading.variable
            instant = following = reading.nearest(reached, direction)
            if (certain := reading.certain) is not None:
                instant = certain
            if reading.is_twin(instant, self._last.get(series)):
                instant = reading.second if direction > 0 else reading.first
            if instant == following:
                reached = steps[reading.place] = instant
            chosen[reading.place] = instant
            self._last[series] = instant, reading.value
        if steps:
            self._reached[readings[0].entity] = steps[max(steps)]
        return chosen


def _ambiguous(decoded: pl.DataFrame, now: int | None, before: pl.DataFrame | None) -> tuple[list[_Reading], int]:
    """Returns the ambiguous rows in order of entity and place, and 1 if the rows are oldest first, or else -1."""
    frames = [decoded] if before is None else [before, decoded]
    micros = pl.col("time", "second_time", "received").to_physical()
    rows = pl.concat(frame.select("entity", "variable", "value", "ambiguous", micros) for frame in frames)
    rows = rows.with_columns(place=pl.int_range(pl.len()) - (len(rows) - len(decoded)))
    rows = rows.drop_nulls(["entity", "time"]).sort("entity", "place")
    plain = pl.col("second_time").is_null()
    same = pl.col("entity") == pl.col("entity").shift()
    rises = rows.select(pl.col("time").diff().sign().filter(same).sum()).item()
    rows = rows.select(
        "place",
        "entity",
        "variable",
        "value",
        "time",
        "second_time",
        arrival=pl.min_horizontal("received", pl.lit(now, pl.Int64)),
        before=pl.when(same).then(pl.when(~pl.col("ambiguous")).then("time").shift()),
        after=pl.when(same & plain).then("time").shift(-1),
        run=plain.cum_sum(),
    )
    return [_Reading(*row) for row in rows.filter(~plain).iter_rows()], -1 if rises < 0 else 1
