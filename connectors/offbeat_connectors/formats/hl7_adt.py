"""HL7 v2's ADT messages, as moves, closes, reopenings and merges.

An event is dated when the hospital recorded it (EVN-2), so that its last word stands. When it occurred (EVN-6) gives no
such order: a correction is backdated, and a cancellation has the time of the event that it cancels.
"""

import re

from msgspec.structs import replace

from offbeat_connectors.dialect import STAMP
from offbeat_connectors.formats.hl7_fields import BLANK, NO_VALUE, TIME, Segment, iso
from offbeat_connectors.formats.hl7_patient import Identity, Segments, alias_rows
from offbeat_connectors.formats.rows import Row
from offbeat_connectors.readings import CLOSE, MERGE, MOVE, REOPEN, Fault
from offbeat_connectors.visits import Care, Step, VisitNote

_ACTIONS = {"A03": CLOSE, "A11": CLOSE, "A13": REOPEN}
_ACTIONS |= dict.fromkeys(("A01", "A02", "A04", "A06", "A07", "A12", "A17"), MOVE)
_ACTIONS |= dict.fromkeys(("A18", "A34", "A35", "A36", "A40", "A41", "A42", "A44", "A45", "A47", "A49", "A50"), MERGE)
_BELOW_PATIENT = ("A35", "A44", "A45")  # of one account or visit. Two patients that they name remain two.
_STEPS = {"A01": Step.BEGIN, "A04": Step.BEGIN, "A12": Step.CANCEL_MOVE}
_STEPS |= dict.fromkeys(("A06", "A07"), Step.CHANGE_CLASS)
_PRIOR = {("PID", 3): 1, ("PID", 18): 3, ("PV1", 19): 5}  # the field of MRG that has what each used to be
_DATE_ALONE = re.compile(r"\d{8}([+-]\d{4})?")


def events(message: Segments, segments: list[Segment]) -> list[Row]:
    """The rows of an ADT message, given its segments after MSH."""
    message.latest["EVN"] = next((segment for segment in segments if segment[0] == "EVN"), BLANK)
    trigger = message.get("MSH", 9, 2) or message.get("EVN", 1)
    if trigger not in _ACTIONS:
        return []
    shared = message.latest
    rows = []
    for group in _groups(segments):
        message.latest = shared | group
        rows += _group_rows(message, trigger)
    return rows


def _groups(segments: list[Segment]) -> list[dict[str, Segment]]:
    """One for each patient, of whom a swap has two and a merge any number, and for each visit that an A45 moves."""
    groups: list[dict[str, Segment]] = [{}]
    for segment in segments:
        kind = segment[0]
        if kind == "PID" and "PID" in groups[-1]:
            groups.append({})
        elif kind == "MRG" and "MRG" in groups[-1]:
            groups.append({"PID": groups[-1].get("PID", BLANK)})
        groups[-1][kind] = segment
    return groups


def _group_rows(message: Segments, trigger: str) -> list[Row]:
    action = _ACTIONS[trigger]
    if action == MERGE and "MRG" not in message.latest:
        return [Row(reason=Fault.MISSING_FIELD)]
    identities = message.identities()
    if "\ufffd" in (identities[0].entity or ""):
        return [Row(reason=Fault.BAD_TEXT)]
    time = _time(message, trigger)
    note = VisitNote(message.visit_number(), _care(message, trigger), _STEPS.get(trigger))
    rows = []
    if "MRG" in message.latest and (action == MERGE or note.step == Step.CHANGE_CLASS):
        if trigger in _BELOW_PATIENT and not message.entities_are_visits():
            if not any(map(identities[0].is_same, _prior_identities(message))):
                return []
        else:
            rows += _merges(message, identities, time)
        if note.number and (prior := message.visit_number("MRG", 5)) != note.number:
            note = replace(note, prior_number=prior)
    place = None if action == MERGE else message.location()
    if action in (MOVE, MERGE) and not (place or note.prior_number or note.step in (Step.BEGIN, Step.CHANGE_CLASS)):
        return rows
    note = replace(note, several_ids=len(identities) > 1)
    if trigger == "A01":
        rows += alias_rows(identities, time)
        identities = identities[:1]
    event = Row(time=time, action=MOVE if action == MERGE else action, detail=place, visit=note.text())
    if action == CLOSE:
        event = event.but(known_at=_known_at(message))
    return rows + [event.but(entity=entity, authority=authority) for entity, authority in identities]


def _care(message: Segments, trigger: str) -> Care | None:
    """The trigger says more than PV1-2 does: a registration is no admission, whatever class it gives."""
    if trigger in ("A01", "A06"):
        return Care.INPATIENT
    if trigger in ("A04", "A07") and message.care() != Care.EMERGENCY:
        return Care.OUTPATIENT
    return message.care()


def _recorded(message: Segments) -> list[str]:
    return [message.get("EVN", 2), message.get("MSH", 7)]


def _time(message: Segments, trigger: str) -> str | int | None:
    """A patient's or a bed's readings after the time of discharge may be of the next visit, and must stand.

    A visit ends when its discharge is recorded, since clerks backdate those and monitors run on meanwhile.
    """
    occurred = [message.get("PV1", 45)] if trigger == "A03" else []
    occurred.append(message.get("EVN", 6))
    if trigger == "A03" and not message.entities_are_visits():
        exact = [text for text in occurred if not _DATE_ALONE.fullmatch(text)]
        return message.time(*exact, *_recorded(message), *occurred)
    return message.time(*_recorded(message), *occurred)


def _known_at(message: Segments) -> str | None:
    """When a close was recorded, which may be long after its own time."""
    recorded = next(filter(TIME.fullmatch, _recorded(message)), None)
    return iso(recorded, message.offset) if recorded and message.dialect.time != (STAMP,) else None


def _prior_identities(message: Segments) -> list[Identity]:
    """What the entity was called, by MRG."""
    present = message.latest
    message.latest = dict(present)
    for (kind, field), place in _PRIOR.items():
        if (prior := present["MRG"][place]) not in NO_VALUE:
            segment = present.get(kind, BLANK)
            message.latest[kind] = [*segment[:field], prior, *segment[field + 1 :]]
    identities = message.identities()
    message.latest = present
    return identities


def _merges(message: Segments, identities: list[Identity], time: str | int | None) -> list[Row]:
    """None if MRG is of an id that does not name entities here, such as a visit's where they are patients."""
    priors = _prior_identities(message)
    # PID-3 may go on listing a number that has been retired, and MRG-1 may list one that has not.
    survivor = next((one for one in identities if not any(map(one.is_same, priors))), None)
    if survivor is None:
        survivor = identities[0]
        priors = [prior for prior in priors if not any(map(prior.is_same, identities))]
    if priors and not survivor.entity:
        return [Row(reason=Fault.MISSING_FIELD)]
    return [prior.merged_into(survivor, time) for prior in priors]
