"""Runs a rule's own state machine over a recording, as the rule stands or as a plain threshold."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from offbeat.alerts.rule import Rule
from offbeat.alerts.silence import SilenceWatch
from offbeat.alerts.states import State
from offbeat.alerts.threshold import ThresholdWatch
from offbeat.alerts.watch import Alert, End, Input, Outlook, Terms, Wake
from offbeat.backtest.recorder import Inputs
from offbeat.base.arrays import NEVER
from offbeat.base.episodes import Notice, Reason


@dataclass
class Raised:
    """One alert's whole life."""

    id: str
    entity: str
    cause: str  # of its opening: "reading", "forecast" or "silence"
    start: int
    opened_at: int  # by the wall clock
    end: int | None = None
    reason: Reason | None = None
    notices: list[tuple[int, Notice]] = field(default_factory=list)


def replay(rule: Rule, entity: str, inputs: Inputs, until: int) -> list[Raised]:
    """Returns the alerts that one entity's inputs give, with the clock running on to `until`."""
    raised: dict[str, Raised] = {}
    for alert in _notices(rule, entity, inputs, until):
        if alert.id not in raised:
            cause = "forecast" if alert.state is State.FORESEEN else "reading"
            if rule.settings.silent_for:
                cause = "silence"
            raised[alert.id] = Raised(alert.id, entity, cause, alert.start, alert.issued_at)
        life = raised[alert.id]
        life.end = alert.end
        life.reason = alert.reason
        life.notices.append((alert.issued_at, alert.notice))
    return list(raised.values())


def without_forecasts(rule: Rule, inputs: Inputs, moved_by: float) -> Inputs:
    """Returns the inputs of a plain threshold with the same hold, which is moved so as to be crossed sooner."""

    def plain(given: Input) -> Input:
        if isinstance(given, Outlook):  # it is still needed, since an alert ends only on a forecast
            return Outlook(given.origin, 0.0)
        if isinstance(given, Terms):
            return given._replace(threshold=moved(rule, given.threshold, moved_by))
        return given

    return [(time, plain(given)) for time, given in inputs]


def moved(rule: Rule, threshold: float, distance: float) -> float:
    """Returns a threshold that is crossed so much sooner. It is rounded, so that a reading can be exactly at it."""
    return float(f"{threshold - rule.side * distance:.12g}")


def _notices(rule: Rule, entity: str, inputs: Inputs, until: int) -> Iterator[Alert]:
    kind = SilenceWatch if rule.settings.silent_for else ThresholdWatch
    watch = kind(rule=rule, entity=entity)
    now = NEVER
    for time, given in [*inputs, (until + 1, None)]:
        while (due := watch.next_due()) < min(time, until + 1):
            yield from watch.take(Wake(), max(due, now))
        now = time
        if given is not None:
            yield from watch.take(given, time)
        if isinstance(given, End):  # the Engine has forgotten the entity
            watch = kind(rule=rule, entity=entity, terms=watch.terms, opened=watch.opened)
