"""Where an entity is: which of two statements of its ward and bed stands."""

import msgspec
from msgspec.structs import replace

from offbeat.base.arrays import NEVER


class Location(msgspec.Struct, frozen=True, array_like=True):
    announced: bool  # by an event. Once one has been, what readings say counts for nothing in that stay.
    time: int  # a statement that is dated earlier does not replace it
    detail: str
    previous_time: int = NEVER  # that of the announcement which it replaced
    cancelled: tuple[int, str] | None = None  # the time and the place of a move that was taken back
    cancelled_at: int = NEVER


def after_statement(known: Location | None, stated: Location) -> Location:
    """The later of the two, unless it is a move that was cancelled and has been sent again."""
    if known is None:
        return stated
    if (stated.announced, stated.time) < (known.announced, known.time):
        return known
    if not known.announced:
        return stated
    if (stated.time, stated.detail) in (known.cancelled, (known.time, known.detail)):
        return known
    return replace(stated, previous_time=known.time, cancelled=known.cancelled, cancelled_at=known.cancelled_at)


def after_cancellation(known: Location | None, time: int, detail: str) -> Location:
    """The latest move is taken back, and its date with it, since the right move may be dated earlier."""
    if known is None or not known.announced:
        return Location(True, time, detail)
    if time < known.time or time <= known.cancelled_at or detail == known.detail:
        return known
    restored = Location(True, known.previous_time, detail, known.previous_time)
    if time == known.time:  # where times are in whole minutes, a repeat cannot be told from a new move
        return restored
    return replace(restored, cancelled=(known.time, known.detail), cancelled_at=time)
