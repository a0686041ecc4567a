"""ADT messages, and the acknowledgements that senders get."""

import json

import pytest

from helpers import make_settings, micros, window
from offbeat import Intake, Pipeline
from offbeat.forecasting.renditions import fhir_bundles
from offbeat_connectors.formats.hl7_ack import acknowledgement
from offbeat_connectors.readings import CLOSE, MERGE, MOVE, REOPEN
from wire import HEAD, adt, obx

NOON = "20260301120000+0000"
SWAP = adt("A17", NOON) + "PID|||p2^^^ward\rPV1||I|ICU^4\r"


@pytest.mark.parametrize(
    ("message", "entity", "expected"),
    [
        (adt("A01", NOON), None, [("p1", MOVE, "ICU\x1f3-A")]),
        (adt("A02", NOON, place='HDU^""^2'), None, [("p1", MOVE, "HDU\x1f2")]),
        (adt("A02", NOON, place=""), None, []),
        (adt("A08", NOON), None, []),
        (SWAP, None, [("p1", MOVE, "ICU\x1f3-A"), ("p2", MOVE, "ICU\x1f4")]),
        (adt("A11", NOON, place=""), "PV1-19", [("stay9", CLOSE, None)]),
        (adt("A13", NOON), None, [("p1", REOPEN, "ICU\x1f3-A")]),
        (adt("A40", NOON, prior="x^^^other^SS~t7^^^ward^MR"), None, [("t7", MERGE, "p1@@ward")]),
        (adt("A40", NOON, "p1", prior="t7") + "PID|||p2\rMRG|t8\r", None, [("t7", MERGE, "p1"), ("t8", MERGE, "p2")]),
        (adt("A40", NOON, prior="t7^^^ward"), "PV1-19", []),
        (adt("A40", NOON, prior="t7^^^ward").partition("PV1")[0] + "MRG|t7\r", "PV1-19", []),
        (adt("A42", NOON, prior="p1^^^ward||||stay8"), "PV1-19", [("stay8", MERGE, "stay9")]),
        (adt("A42", NOON, prior="p1^^^ward||||stay8"), None, [("p1", MOVE, None)]),  # the visit's new number
        (adt("A42", NOON, prior="p1||||stay8"), ["PID-3", "PV1-19"], [("p1/stay8", MERGE, "p1/stay9")]),
    ],
)
def test_adt_messages_are_events_of_whatever_names_the_entity(message, entity, expected):
    intake = Intake(make_settings(input={"format": "hl7", "entity": entity}))
    checked = intake.check(intake.decode([message.encode()]))
    assert checked.readings.select("entity", "action", "detail").rows() == expected
    assert checked.rejected.is_empty()


def test_a_merge_into_a_namesake_and_its_erasure_leave_the_other_patient_alone():
    own = Pipeline(make_settings(input={"format": "hl7"}))
    patients = {"p1^^^north": "70", "p1^^^south": "80", "t7^^^south": "90"}
    sent = [HEAD.replace("p1^^^ward~other", who) + obx(code=f"v{x}", value=x) for who, x in patients.items()]
    own.feed([one.encode() for one in (*sent, adt("A40", NOON, "p1^^^south", prior="t7^^^south"))], micros(12))
    assert [sorted(window(own.engine, name).values()) for name in ("p1", "p1@@south")] == [[70], [80, 90]]
    own.erase("t7")
    assert (list(own.engine.entities.slots), own.learner.replay.size) == (["p1"], 1)


def test_the_first_to_hold_an_id_can_be_erased_with_its_authority_and_a_namesakes_subject_has_its_own():
    own = Pipeline(make_settings(input={"format": "hl7"}))
    sent = [HEAD.replace("p1^^^ward~other", who) + obx() for who in ("p1^^^north", "p1^^^south")]
    messages = map(json.loads, dict(own.feed([one.encode() for one in sent], micros(12))[0].encode(10**6)).values())
    subjects = [fhir_bundles(one, own.settings)[0]["entry"][0]["resource"]["subject"] for one in messages]
    assert [one["identifier"].get("assigner") for one in subjects] == [None, {"display": "south"}]
    own.erase("p1@@east"), own.erase("p1@@north")
    assert list(own.engine.entities.slots) == ["p1@@south"]


@pytest.mark.parametrize(
    ("entity", "discharged", "left"),
    [("PV1-19", "202603011000", 0), ("PV1-19", "20260301", 0), (None, "20260301", 0), (None, "202603011000", 1)],
)
def test_a_backdated_discharge_ends_a_visit_and_leaves_a_patients_later_readings(entity, discharged, left):
    own, message = Pipeline(make_settings(input={"format": "hl7", "entity": entity})), adt("A03", NOON)
    message = message.rstrip("\r") + "|" * 26 + discharged
    assert message.rpartition("\r")[2].split("|")[45] == discharged
    own.feed([(HEAD.replace("010000", "110000") + obx()).encode(), message.encode()], micros(12))
    assert (own.accepted, sum(map(own.engine.entities.has_window, ("p1", "stay9")))) == (2, left)


def test_where_adt_says_nothing_a_monitor_gives_the_bed():
    own, result = (
        Pipeline(make_settings(input={"format": "hl7"})),
        HEAD.replace("PV1|||", "PV1|||ICU^^7") + obx(unit="/min"),
    )
    for sent, expected in ((result, "7"), (adt("A02", NOON), "3-A"), (result.replace("010000", "130000"), "3-A")):
        (message,) = own.feed([sent.encode()], micros(13))[0].messages()
        assert (message["ward"], message["bed"], message["variables"]["8867-4"]["unit"]) == ("ICU", expected, "/min")


@pytest.mark.parametrize(
    ("modes", "outcome", "code"),
    [("|", "A", "AA"), ("|", "E", "AE"), ("AL|NE", "A", "CA"), ("AL|AL", "E", "CE"), ("NE|AL", "A", "AA"),
     ("NE|NE", "A", None), ("ER|NE", "A", None), ("ER|NE", "E", "CE")],
)  # fmt: skip
def test_an_acknowledgement_is_of_the_kind_that_was_asked_for(modes, outcome, code):
    reply = acknowledgement(f"MSH|^~\\&|a|b|c|d|2026||ORU^R01|id 7|P|2.6|||{modes}\rPID|1".encode(), outcome, "x|y^z")
    assert (reply and reply.split(b"\r")[1]) == (code and f"MSA|{code}|id 7|x y z".encode())
    assert not code or reply.startswith(b"MSH|^~\\&|c|d|a|b|20")


def test_an_acknowledgement_keeps_odd_separators_and_refuses_what_is_not_hl7():
    assert b"#ACK$R01$ACK#" in acknowledgement(b"MSH#$~\\&#a#b#c#d#2026##ORU$R01#7#P#2.6\r", "A")
    assert b"\rMSA|AR" in acknowledgement(b"\xff junk", "A")
