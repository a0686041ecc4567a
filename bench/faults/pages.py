"""Checks what the webhook's receiver was told against the readings alone. Times are in microseconds."""

import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import pairwise
from math import inf
from typing import NamedTuple

READING, RETRACTION, CLOSE, REOPEN, MERGE, _, WINDOW, ERASURE = range(8)  # a journal row's actions, then an erasure
SECOND = 10**6
TEMPORARY = "-unknown"  # ends the name under which a stay goes until it is merged
VARIABLE, BELOW, WORSE_BY = "MAP", 65, 6
HOLD = 900 * SECOND  # a quarter of `within`
SILENT_FOR = 10 * SECOND
RULES = {
    "low": {"variable": VARIABLE, "below": BELOW, "within": "1h", "worse_by": WORSE_BY},
    "quiet": {"silent_for": f"{SILENT_FOR // SECOND}s"},
}
OUTAGE = 30 * SECOND  # a silence that is over this soon may pass while no worker has its partition
LAG = 2 * SECOND  # for which a reading may be on its way into the journal
ENDED_BY = {"closed": CLOSE, "merged": MERGE, "erased": ERASURE}
SHOWN = 10  # faults of each kind that are printed
_SHOWN_FIELDS = ("entity", "rule", "id", "sequence", "notice", "reason", "value", "offset", "start", "issued_at")
KINDS = (
    "crossings_with_no_alert",
    "escalations_unannounced",
    "silences_with_no_page",
    "silences_invented",
    "alerts_undelivered",
    "alerts_out_of_order",
    "alerts_open_twice",
    "alerts_not_ended_once",
    "ends_with_a_wrong_reason",
    "historic_pages",
)


class Entry(NamedTuple):
    """A reading or an event, as it reached its entity's journal."""

    offset: int
    arrival: int
    written: int  # by when it was in the journal, which a stall or an outage puts long after its arrival
    action: int
    time: int
    variable: str | None = None
    value: float | None = None


class Silence(NamedTuple):
    """The time between one new reading and the next, or the end of the stay."""

    heard: int
    moved: bool  # its last reading came with a merge or a reopening, and may be of any age
    broken_by: Entry


Alert = list[dict]  # its messages, in the order that they first came
Fault = tuple[str, object]  # its kind, and what it is about


def micros(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp() * 1e6)


def identity(message: dict) -> tuple[str, int]:
    """What the repeats of a message have in common."""
    return message["id"], message["sequence"]


def audit_pages(
    journals: dict[str, list[Entry]], published: list[dict], delivered: list[dict], lookback: int, calm_at: int
) -> tuple[dict[str, object], dict[str, int]]:
    """Returns some facts, and counts of faults. Every stay was closed in the end, over SILENT_FOR after `calm_at`."""
    messages = {}
    for message in delivered:
        messages.setdefault(identity(message), message)
    alerts: dict[tuple[str, str], dict[str, Alert]] = defaultdict(lambda: defaultdict(list))
    for message in messages.values():
        alerts[message["entity"], message["rule"]][message["id"]].append(message)
    erased = {entity for entity, entries in journals.items() if any(entry.action == ERASURE for entry in entries)}

    found = list(_of_delivery(published, list(messages.values()), erased, lookback))
    crossings = silences = 0
    for entity in journals.keys() | {entity for entity, _ in alerts}:
        entries = journals.get(entity, [])
        low, quiet = (list(alerts[entity, rule].values()) for rule in RULES)
        brought = {entry.time for entry in journals.get(entity + TEMPORARY, ()) if entry.action == READING}
        gaps = list(_silences(entries, lookback, brought))
        found += _of_ends(low + quiet, entries, lookback)
        found += _invented_silences(quiet, gaps)
        if entity not in erased:  # or else its alerts need not be delivered
            due = [gap for gap in gaps if _must_page(gap, calm_at)]
            crossed = [entry for entry in _watched(entries, lookback) if _is_low(entry.value)]
            found += (("silences_with_no_page", (entity, gap)) for gap in due if not _paged(gap, quiet))
            found += _unannounced(entity, crossed, entries, low)
            crossings += len(crossed)
            silences += len(due)

    faults = dict.fromkeys(KINDS, 0)
    for kind, about in found:
        faults[kind] += 1
        if faults[kind] <= SHOWN:
            print(kind, _briefly(about), file=sys.stderr)
    notices = Counter(f"{one['rule']} {one['reason'] or one['notice']}" for one in messages.values())
    facts = {
        "crossings": crossings,
        "silences": silences,
        "notices": dict(sorted(notices.items())),
        "notices_repeated": len(delivered) - len(messages),
        "historic_alerts": len({one["id"] for one in published if one.get("historic")}),
    }
    return facts, faults


def _briefly(about: object) -> object:
    """Leaves out most of a message's fields."""
    if isinstance(about, dict):
        return {name: about[name] for name in _SHOWN_FIELDS}
    return list(map(_briefly, about)) if isinstance(about, list) else about


def _of_delivery(published: list[dict], messages: list[dict], erased: set[str], lookback: int) -> Iterator[Fault]:
    """An end counts whatever its sequence, since delivery may number it anew."""
    taken = {(one["id"], "end" if one["end"] else one["sequence"]) for one in messages}
    for one in published:
        live = one.get("rule") and not one["historic"] and one["entity"] not in erased
        if live and (one["id"], "end" if one["end"] else one["sequence"]) not in taken:
            yield "alerts_undelivered", one
    open_now = defaultdict(set)
    for one in messages:
        too_old = one["notice"] == "opened" and micros(one["start"]) < micros(one["issued_at"]) - lookback - OUTAGE
        if one["historic"] or too_old:
            yield "historic_pages", one
        others = open_now[one["entity"], one["rule"]]
        if one["end"]:
            others.discard(one["id"])
        elif one["id"] not in others:
            if others:
                yield "alerts_open_twice", one
            others.add(one["id"])


def _of_ends(alerts: list[Alert], entries: list[Entry], lookback: int) -> Iterator[Fault]:
    for alert in alerts:
        ends = [message for message in alert if message["end"]]
        rising = all(earlier["sequence"] < later["sequence"] for earlier, later in pairwise(alert))
        if not rising or (alert[0]["notice"] != "opened" and alert[-1]["reason"] != "erased"):
            yield "alerts_out_of_order", alert
        if ends != alert[-1:]:
            yield "alerts_not_ended_once", alert
        elif not _has_right_reason(alert, entries, lookback):
            yield "ends_with_a_wrong_reason", alert


def _has_right_reason(alert: Alert, entries: list[Entry], lookback: int) -> bool:
    """No reading here is a whole look-back from the next live one, and no rule changes, so few reasons can be right."""
    first, last = alert[0], alert[-1]
    reason, start, end = last["reason"], micros(last["start"]), micros(last["end"])
    if reason == "erased":  # which may be said before the Engine has reached the erasure
        return any(entry.action == ERASURE for entry in entries)
    known = [entry for entry in entries if entry.offset <= last["offset"]]
    # An alert that opens and ends in one step has one offset.
    since = [entry for entry in known if entry.offset > first["offset"] or first["offset"] == last["offset"]]
    if reason in ENDED_BY:
        return any(entry.action == ENDED_BY[reason] for entry in since)
    if last["rule"] == "quiet":
        resumed = (gap.broken_by for gap in _silences(known, lookback))
        return reason == "recovered" and any(one.action not in ENDED_BY.values() and one in since for one in resumed)
    values, mended = {}, False
    for entry in _watched(known, lookback):
        mended |= _is_low(values.get(entry.time)) and not _is_low(entry.value) and entry in since
        values[entry.time] = entry.value
    standing = sorted((time, value) for time, value in values.items() if value is not None and time <= end)
    if reason == "recovered":
        held = [value for time, value in standing if time > end - HOLD or time == standing[-1][0]]
        return last["worst"] is not None and bool(held) and not any(map(_is_low, held))
    if reason == "unlikely":
        return last["worst"] is None and not any(_is_low(value) for time, value in standing if time >= start)
    return reason == "corrected" and mended


def _watched(entries: list[Entry], lookback: int) -> list[Entry]:
    """The readings and retractions of the rule's variable that were recent when they came."""
    return [entry for entry in entries if entry.variable == VARIABLE and entry.time > entry.arrival - lookback]


def _is_low(value: float | None) -> bool:
    return value is not None and value < BELOW


def _unannounced(entity: str, crossings: list[Entry], entries: list[Entry], alerts: list[Alert]) -> Iterator[Fault]:
    """A crossing must lie in an alert that has announced it, or an earlier reading that it is not clearly below."""
    for crossing in crossings:
        known = [entry for entry in entries if entry.offset <= crossing.offset and entry.action != CLOSE]
        clock = max(entry.time for entry in known)
        read = {entry.value for entry in known if entry.variable == VARIABLE}
        merged = any(entry.action == WINDOW for entry in known)  # so it has readings from under another name
        announced = [
            message["value"]
            for alert in alerts
            if not alert[-1]["end"] or (alert[-1]["offset"] or inf) >= crossing.offset
            for message in alert
            if not message["end"] and message["worst"] is not None and micros(message["crossing_at"]) <= clock
        ]
        told = [value for value in announced if _is_low(value) and (merged or value in read)]
        if not told:
            yield "crossings_with_no_alert", (entity, crossing)
        elif round(min(told) - WORSE_BY, 4) > crossing.value:
            yield "escalations_unannounced", (entity, crossing, told)


def _silences(entries: list[Entry], lookback: int, brought: Collection[int] = ()) -> Iterator[Silence]:
    """Only a recent reading at a new time breaks a silence, or a window that a merge or a reopening brings.

    `brought` are the times of the readings in a merged window. Those of a closed one come back when it is reopened.
    """
    heard, times, moved = None, set(), False
    for entry in entries:
        ends_stay = entry.action in ENDED_BY.values()
        brings = entry.action == WINDOW or (entry.action == REOPEN and heard is None)
        is_read = entry.action == READING and entry.time not in times
        is_new = (brings or is_read) and entry.time > entry.arrival - lookback
        if heard is not None and (ends_stay or is_new):
            yield Silence(heard, moved, entry)
        if ends_stay:
            heard = None
            times = times if entry.action == CLOSE else set()
        elif is_new:
            heard = max(heard or 0, entry.arrival)
            times.update(brought if entry.action == WINDOW else [entry.time] if is_read else [])
            moved = brings


def _must_page(gap: Silence, calm_at: int) -> bool:
    return gap.broken_by.arrival > calm_at or gap.broken_by.arrival - gap.heard > SILENT_FOR + OUTAGE


def _is_about(alert: Alert, gap: Silence) -> bool:
    start = micros(alert[0]["start"])
    if gap.moved:
        return start <= gap.heard + SILENT_FOR and gap.heard <= micros(alert[0]["issued_at"])
    return start == gap.heard + SILENT_FOR


def _paged(gap: Silence, alerts: list[Alert]) -> bool:
    return any(_is_about(alert, gap) for alert in alerts)


def _invented_silences(alerts: list[Alert], gaps: list[Silence]) -> Iterator[Fault]:
    for alert in alerts:
        paged_at = micros(alert[0]["issued_at"])
        if not any(_is_about(alert, gap) and gap.broken_by.written > paged_at - LAG for gap in gaps):
            yield "silences_invented", alert
