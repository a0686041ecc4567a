"""The life of an alert, as a table: for each state and event, the next state and the notice that is published.

    CLEAR ---likely---> FORESEEN ---crossing---> CROSSED ---recovery---> RECOVERING
      |                                           ^   ^                      |
      +-----------------crossing------------------+   +-------crossing-------+

Every open state ends in CLEAR. An event that the table does not list for a state changes nothing, which is why a value
that hovers at the threshold is one page: a further crossing in CROSSED is no news.
"""

from enum import StrEnum, auto

from offbeat.base.episodes import Notice


class State(StrEnum):
    CLEAR = auto()  # no alert is open
    FORESEEN = auto()  # a forecast opened it, and no reading has crossed yet
    CROSSED = auto()  # a reading has crossed the threshold, or a silence has lasted its time
    RECOVERING = auto()  # readings are well clear again, but it cannot end yet


class Event(StrEnum):
    LIKELY = auto()  # the forecast's chance has reached the rule's probability
    CROSSING = auto()
    SILENCED_CROSSING = auto()  # while someone has silenced the alert
    WORSENING = auto()  # a crossing that is clearly worse than the last one announced
    RECOVERY = auto()
    REMINDER = auto()  # one is due, or a silence has lapsed
    MOVE = auto()
    ACKNOWLEDGEMENT = auto()
    END = auto()


Transitions = dict[Event, tuple[State, Notice | None]]


def _of_any_open(state: State) -> Transitions:
    return {
        Event.REMINDER: (state, "reminder"),
        Event.MOVE: (state, "moved"),
        Event.ACKNOWLEDGEMENT: (state, "acknowledged"),
        Event.END: (State.CLEAR, "ended"),
    }


TRANSITIONS: dict[State, Transitions] = {
    State.CLEAR: {
        Event.LIKELY: (State.FORESEEN, "opened"),
        Event.CROSSING: (State.CROSSED, "opened"),
    },
    State.FORESEEN: {
        Event.CROSSING: (State.CROSSED, "crossed"),
        Event.SILENCED_CROSSING: (State.CROSSED, "crossed"),  # what was silenced was only a forecast
        **_of_any_open(State.FORESEEN),
    },
    State.CROSSED: {
        Event.WORSENING: (State.CROSSED, "worse"),
        Event.RECOVERY: (State.RECOVERING, None),
        **_of_any_open(State.CROSSED),
    },
    State.RECOVERING: {
        Event.CROSSING: (State.CROSSED, "crossed"),
        Event.SILENCED_CROSSING: (State.CROSSED, None),
        Event.WORSENING: (State.CROSSED, "worse"),
        **_of_any_open(State.RECOVERING),
    },
}
