"""The life of an entity, as a table: for each state and event, the next state and the step that is taken.

    EMPTY ---reading---> OPEN ---close---> CLOSED ---reopening, or a reading---> OPEN
                          |                  |
                          +------merge-------+---> MERGED ---admission, close or reopening---> EMPTY

Expiry and erasure end every state, and leave nothing. The state is not stored: `Stays.state` reads it from what is.
The table is for events of the present stay. One that belongs to an earlier stay is refused before it comes here.
"""

from enum import StrEnum, auto


class State(StrEnum):
    EMPTY = auto()  # it has been named, but has no window and no close that could be undone
    OPEN = auto()  # it has a window
    CLOSED = auto()  # its state is kept in parcels, until `entities.reopen_within` has passed
    MERGED = auto()  # it turned out to be another entity, the survivor
    ALIAS = auto()  # likewise, but both names are still in use


class Event(StrEnum):
    READING = auto()
    MOVE = auto()
    ADMISSION = auto()  # a move that begins a visit, dated after any merge
    CLOSE = auto()
    REOPENING = auto()
    MERGE = auto()
    LINK = auto()  # a message lists this record number beside another
    KNOWN_LINK = auto()  # and the two have been merged already
    TRANSFER = auto()  # a parcel comes from an entity that was merged into this one


class Step(StrEnum):
    JUDGE = auto()  # the clock rules decide on it
    PLACE = auto()
    END_STAY = auto()
    RESTORE = auto()  # put back what a close took, if that is still kept
    HAND_OVER = auto()  # send everything to the survivor
    JOIN = auto()
    FORWARD = auto()  # send the row on to the survivor
    FREE_NAME = auto()  # stop forwarding
    IGNORE = auto()
    REFUSE = auto()


Transitions = dict[Event, tuple[State, Step]]


def _under_its_name(state: State) -> Transitions:
    return {
        Event.READING: (State.OPEN, Step.JUDGE),
        Event.MOVE: (state, Step.PLACE),
        Event.ADMISSION: (state, Step.PLACE),
        Event.CLOSE: (State.CLOSED, Step.END_STAY),
        Event.REOPENING: (State.OPEN, Step.RESTORE),
        Event.MERGE: (State.MERGED, Step.HAND_OVER),
        Event.LINK: (State.ALIAS, Step.HAND_OVER),
        Event.KNOWN_LINK: (state, Step.IGNORE),
        Event.TRANSFER: (State.OPEN, Step.JOIN),
    }


def _forwarding(state: State) -> Transitions:
    return dict.fromkeys(Event, (state, Step.FORWARD)) | {
        Event.MERGE: (State.MERGED, Step.HAND_OVER),
        Event.KNOWN_LINK: (state, Step.IGNORE),
    }


TRANSITIONS: dict[State, Transitions] = {
    State.EMPTY: _under_its_name(State.EMPTY) | {Event.REOPENING: (State.EMPTY, Step.REFUSE)},
    State.OPEN: _under_its_name(State.OPEN),
    State.CLOSED: _under_its_name(State.CLOSED),
    State.MERGED: _forwarding(State.MERGED)
    | {
        Event.ADMISSION: (State.EMPTY, Step.PLACE),
        Event.CLOSE: (State.EMPTY, Step.FREE_NAME),
        Event.REOPENING: (State.EMPTY, Step.FREE_NAME),
    },
    State.ALIAS: _forwarding(State.ALIAS),
}
