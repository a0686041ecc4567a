"""ADT events act on the patient, the visit and the stay that they belong to."""

import msgspec
import pytest

from helpers import at, make_settings, micros, window
from offbeat import Intake, Pipeline, snapshot
from offbeat.cli.inputs import reconciler_for
from offbeat.engine.locations import Location
from offbeat_connectors.formats import json as json_format
from wire import obx

MONTH = 30 * 24
LOW = {"low": {"variable": "MAP", "below": 65, "within": "1h"}}


def stamp(hours):
    return "" if hours is None else f"{at(hours):%Y%m%d%H%M%S}+0000"


def pid(patient, account):
    return f"PID|||{patient}{'|' * 15}{account}\r"


def pv1(care, place, visit, discharged=None):
    return f"PV1||{care}|{place}{'|' * 16}{visit}{'|' * 26}{stamp(discharged)}\r"


def event(
    trigger, hours, bed="", *, patient="p1", visit="v1", care="I", account="", occurred=None, prior="", discharged=None
):
    head = f"MSH|^~\\&|pas||||{stamp(hours)}||ADT^{trigger}|1|P|2.5.1\rEVN||{stamp(hours)}||||{stamp(occurred)}\r"
    return (
        head + pid(patient, account) + f"MRG|{prior}\r" * bool(prior) + pv1(care, bed and f"W^{bed}", visit, discharged)
    )


def result(hours, value=50, bed="", *, patient="p1", visit="v1", care="", account=""):
    head = f"MSH|^~\\&|monitor||||{stamp(hours)}||ORU^R01|1|P|2.6\r"
    about = pid(patient, account) + pv1(care, bed and f"W^{bed}", visit)
    return f"{head}{about}OBR|1||||||{stamp(hours)}\r" + obx("MAP", value)


class Ward:
    """Feeds one Pipeline a message at a time, with a restart after each call, and another all at once."""

    def __init__(self, entity=None, **tables):
        settings = make_settings(input={"format": "hl7", "entity": entity}, alerts=LOW, **tables).without_learning()
        self.pipeline = Pipeline(settings)
        self._in_bulk = Pipeline(settings)

    def send(self, now, *messages):
        records = [message.encode() for message in messages]
        for batch in ([record] for record in records):
            self._apply(self.pipeline, batch, now)
        self._apply(self._in_bulk, records, now)
        self.pipeline.forecasts(micros(now))
        self.pipeline.engine = snapshot.load(snapshot.dump(self.pipeline.engine), self.pipeline.settings)
        assert stays(self.pipeline) == stays(self._in_bulk)
        return stays(self.pipeline)

    def _apply(self, pipeline, records, now):
        pipeline.apply(pipeline.check(pipeline.intake.decode(records), micros(now)).readings, micros(now))


def stays(pipeline):
    """The bed and the readings' hours of each entity that has a window."""
    engine = pipeline.engine
    live = filter(engine.entities.has_window, engine.entities.slots)
    return {name: (engine.description(name).bed, sorted(hour for _, hour in window(engine, name))) for name in live}


@pytest.mark.parametrize("entity", [None, "PV1-19"])
@pytest.mark.parametrize("old_first", [False, True])
def test_last_months_move_does_not_give_a_live_alert_its_bed(entity, old_first):
    ward = Ward(entity)
    old, live = [event("A01", -MONTH, "1"), event("A02", 1 - MONTH, "2")], [result(0, bed="7")]
    assert list(ward.send(0, *(old + live if old_first else live + old)).values()) == [("7", [0])]
    assert [alert.bed for alert in ward.pipeline.engine.alerts.episodes()] == ["7"]
    assert ward.pipeline.rejected == ({} if old_first else {"old_event": 2})


def test_last_months_readings_give_no_bed_and_its_unclosed_stay_leaves_none():
    assert Ward().send(0, result(0), result(-MONTH, bed="2")) == {"p1": (None, [0])}
    assert Ward().send(0, event("A01", -MONTH, "2"), result(-MONTH), result(0, visit="v2")) == {"p1": (None, [0])}


@pytest.mark.parametrize("old_first", [False, True])
def test_last_months_merge_leaves_a_live_patient_alone(old_first):
    old, live = [event("A42", -MONTH, visit="v0", prior="p1||||v1")], [result(0, bed="7")]
    assert Ward("PV1-19").send(0, *(old + live if old_first else live + old), result(0.1)) == {"v1": ("7", [0, 0.1])}


@pytest.mark.parametrize("entity", [None, "PV1-19"])
@pytest.mark.parametrize("cancelled_at", [-MONTH, 1])
def test_an_earlier_cancellation_does_not_bring_a_discharged_patient_back(entity, cancelled_at):
    ward = Ward(entity)
    assert ward.send(2, result(0), event("A03", 2, discharged=0.5), event("A13", cancelled_at, "1")) == {}
    assert ward.pipeline.rejected == {"old_event": 1}
    assert list(ward.send(3, event("A13", 3, "2", occurred=0.5)).values()) == [("2", [0])]
    assert list(ward.send(3, event("A03", 2, discharged=0.5)).values()) == [("2", [0])]
    assert ward.send(4, event("A03", 4, discharged=0.5)) == {}


def test_an_admission_under_a_name_that_was_merged_away_is_a_new_patient():
    ward, admission = Ward(), event("A01", 0, "1", patient="unknown")
    ward.send(1, admission, result(0, patient="unknown"), event("A40", 1, prior="unknown"))
    assert ward.send(2, admission, result(2, patient="unknown")) == {"p1": ("1", [0, 2])}
    new = {"patient": "unknown", "visit": "v2"}
    assert ward.send(3, event("A01", 3, "9", **new), result(3, **new)) == {"p1": ("1", [0, 2]), "unknown": ("9", [3])}


def test_the_next_stay_has_neither_the_bed_nor_the_late_events_of_the_last():
    ward = Ward()
    ward.send(1, event("A01", 0, "1", visit=""), result(0, visit=""), event("A03", 1, visit=""))
    late = event("A02", 0.5, "2", visit=""), event("A40", 0.6, patient="p2", visit="", prior="p1")
    assert ward.send(3, result(3, bed="7", visit=""), *late) == {"p1": ("7", [3])}


@pytest.mark.parametrize(("lookback", "delay"), [("4h", 9), ("24h", 5 * 24)])
def test_a_backlog_of_events_counts_however_far_the_readings_have_gone_on(lookback, delay):
    ward = Ward(lookback=lookback)
    for hour in range(0, delay + 1, delay // 3):
        ward.send(hour, result(hour, bed="7"))
    backlog = event("A01", -3, "1"), event("A02", 1, "2"), event("A40", 2, patient="p2", prior="p1")
    assert ward.send(delay, *backlog)["p2"][0] == "2"
    assert not ward.pipeline.rejected


def test_an_old_file_follows_its_own_events_when_it_is_replayed_or_published():
    two = "p1^^^^MR~p9^^^^MR"
    file = [event("A01", 0, "1", patient="unknown"), result(0, patient="unknown"), event("A40", 1, prior="unknown")]
    file += [result(1, patient=two), event("A02", 2, "2"), event("A12", 3, "1"), event("A02", 1.5, "3")]
    file += [event("A04", 3, "X", visit="v3", care="O"), event("A03", 3, visit="v3", care="O")]
    file += [event("A01", 4, patient="unknown", visit="v2"), result(4, patient="unknown", visit="v2")]
    expected = {"p1": ("3", [0, 1]), "unknown": (None, [4])}
    ward = Ward()
    for message in file:
        ward.send(MONTH, message)
    assert stays(ward.pipeline) == expected

    intake, service = Intake(ward.pipeline.settings), Pipeline(make_settings().without_learning())
    decoded = intake.decode([message.encode() for message in [*file, event("A03", 5, patient="p9")]])
    *published, discharge = json_format.encode(reconciler_for(service.settings).by_provenance(decoded)[0])
    for record in published:
        service.feed([record], micros(MONTH))
    assert (stays(service), service.rejected) == (expected, {})
    service.feed([discharge], micros(MONTH))
    assert list(stays(service)) == ["unknown"]


@pytest.mark.parametrize("admitted", [True, False])
@pytest.mark.parametrize("monitors_visit", ["v1", ""])
@pytest.mark.parametrize("care", ["O", "I"])
def test_an_outpatient_visit_leaves_the_icu_stay_alone(admitted, monitors_visit, care):
    ward, xray = Ward(), {"visit": "v2", "care": care}
    ward.send(0, *[event("A01", 0, "7")] * admitted, result(0, bed="7", visit=monitors_visit))
    (alert,) = ward.pipeline.news
    visit = event("A04", 1, "X", **xray), result(1, **xray), event("A02", 1.5, "Y", **xray), event("A03", 2, **xray)
    assert ward.send(2, *visit) == {"p1": ("7", [0, 1])}
    assert ward.pipeline.rejected == {"other_visit": 3}
    assert {(one.id, one.bed, one.end) for one in ward.pipeline.news} == {(alert.id, "7", None)}
    assert ward.send(3, event("A03", 3)) == {}
    assert ward.send(4, event("A13", 4, "X", **xray)) == {}
    assert ward.send(4, event("A13", 4, "8")) == {"p1": ("8", [0, 1])}


@pytest.mark.parametrize(
    "earlier",
    [
        [event("A04", -2, "E", visit="v0", care="E"), event("A01", 0, "7"), event("A03", 0.5, visit="v0", care="E")],
        [event("A04", -2, "E", visit="v0", care="E"), event("A06", 0, "7")],
        [event("A01", -9, "1", visit="v0"), event("A01", 0, "7"), event("A03", 0.5, visit="v0")],
        [event("A01", -9, "1", visit="v0"), result(0), event("A02", 0, "7")],
        [event("A01", -MONTH, "1", visit="v0"), event("A02", 0, "7")],
        [event("A01", 0, "7"), result(0, visit="the monitor's own number")],
        [event("A01", 0, "7", visit="v0"), event("A42", 0.5, prior="p1||||v0")],
        [event("A01", 0, "6", visit="v0"), event("A07", 0.5, "7", care="O")],
        [event("A04", -9, "1", visit="v0", care="O"), event("A04", 0, "7", care="O")],
    ],
)
def test_the_visit_that_a_patient_is_on_can_still_move_and_end(earlier):
    ward = Ward()
    assert ward.send(1, *earlier, result(0, visit=""), result(1, visit="")) == {"p1": ("7", [0, 1])}
    assert ward.send(2, event("A03", 2)) == {}


def test_a_bed_follows_each_patient_who_is_in_it():
    ward = Ward(["PV1-3.1", "PV1-3.2"])
    ward.send(1, event("A01", 0, "7"), result(1, bed="7"))
    assert ward.send(2, event("A03", 2, "7", patient="p2", visit="v2")) == {}


@pytest.mark.parametrize("entity", [None, "PV1-19"])
def test_a_cancelled_admission_ends_the_stay_though_it_has_the_admissions_time(entity):
    assert Ward(entity).send(2, event("A01", 0, "7"), result(1), event("A11", 2, occurred=0)) == {}


WRONG_MOVE = event("A02", 2, "wrong")


@pytest.mark.parametrize(
    ("moves", "bed"),
    [
        ([WRONG_MOVE, event("A12", 3, "1"), event("A02", 3, "2", occurred=1)], "2"),
        ([WRONG_MOVE, event("A12", 3, "1"), event("A02", 1, "2")], "2"),
        ([WRONG_MOVE, event("A12", 3, "1"), event("A02", 1, "2")] * 2, "2"),
        ([WRONG_MOVE, event("A12", 3, "1", occurred=1)], "1"),
        ([WRONG_MOVE, event("A12", 3, "1"), WRONG_MOVE], "1"),
        ([WRONG_MOVE, event("A12", 2, "1"), WRONG_MOVE], "wrong"),
        ([WRONG_MOVE, event("A02", 3, "2", occurred=1)], "2"),
        ([event("A02", 4, "2"), WRONG_MOVE, event("A12", 3, "1")], "2"),
        ([WRONG_MOVE, event("A03", 3, discharged=1), event("A13", 4, "2", occurred=1)], "2"),
    ],
)
def test_the_bed_is_the_one_that_the_hospital_last_stated(moves, bed):
    ward = Ward()
    assert ward.send(4, event("A01", 0, "1"), result(0), *moves) == {"p1": (bed, [0])}
    assert [alert.bed for alert in ward.pipeline.engine.alerts.episodes()] == [bed]


def test_authorities_are_told_apart_by_their_universal_ids():
    authorities = ["&1.1&ISO", "&1.2&ISO", "North&1.1&ISO", "South&1.2&ISO", "South", "North&1.3&ISO", "&1.3&ISO"]
    ward = Ward()
    for hour, authority in enumerate(authorities):
        found = ward.send(hour, result(hour, patient=f"123^^^{authority}^MR"))
    assert found == {"123": (None, [0, 2]), "123@@1.2": (None, [1, 3, 4]), "123@@North": (None, [5, 6])}
    merge = event("A40", 7, patient="123^^^&1.2&ISO", prior="123^^^&1.3&ISO")
    assert ward.send(7, merge) == {"123": (None, [0, 2]), "123@@1.2": (None, [1, 3, 4, 5, 6])}
    ward.pipeline.erase("123@@1.1")
    assert list(stays(ward.pipeline)) == ["123@@1.2"]


FIRST, SECOND = "111^^^H^MR", "222^^^H^MR"
BOTH = f"{SECOND}~{FIRST}"


@pytest.mark.parametrize(("monitor", "office"), [(FIRST, BOTH), (SECOND, BOTH), (BOTH, FIRST), (BOTH, SECOND)])
def test_events_reach_a_patient_under_either_record_number(monitor, office):
    ward, name = Ward(), "222" if monitor == SECOND else "111"
    ward.send(0, result(0, patient=monitor), result(0.5, patient=monitor))
    assert ward.send(1, event("A02", 1, "2", patient=office)) == {name: ("2", [0, 0.5])}
    assert ward.send(2, event("A03", 2, patient=office)) == {}
    assert ward.send(3, event("A13", 3, "3", patient=office)) == {name: ("3", [0, 0.5])}


def test_record_numbers_that_are_listed_together_have_one_history_and_other_kinds_of_number_do_not():
    ward = Ward()
    sent = [result(0, patient=SECOND), event("A01", 0, "1", patient=BOTH), result(1, patient=FIRST)]
    sent += [result(2, patient=SECOND), result(3, patient="333^^^H^MR~0^^^^SS"), result(4, patient=f"{FIRST}~0^^^^SS")]
    assert ward.send(4, *sent) == {"111": ("1", [0, 1, 2, 4]), "333": (None, [3])}


def test_a_retired_number_that_is_still_listed_does_not_take_the_survivors_place():
    ward = Ward()
    ward.send(1, result(0, patient=FIRST), event("A40", 1, patient=BOTH, prior=FIRST))
    assert ward.send(3, event("A01", 2, "1", patient=BOTH), result(3, patient=BOTH)) == {"222": ("1", [0, 3])}


@pytest.mark.parametrize(
    ("entity", "trigger", "bed"),
    [
        ("PID-18", "A35", "1"),
        ("PV1-19", "A45", "1"),
        ("PID-18", "A06", "2"),
        ("PV1-19", "A06", "2"),
        ("PV1-19", "A07", "2"),
    ],
)
def test_a_history_follows_its_visit_to_a_new_number(entity, trigger, bed):
    ward, old, new = Ward(entity), {"visit": "old", "account": "old"}, {"visit": "new", "account": "new"}
    ward.send(0, event("A04", 0, "1", **old), result(0, **old))
    assert ward.send(2, event(trigger, 1, "2", prior="p1||old||old", **new), result(2, **new)) == {"new": (bed, [0, 2])}


def test_an_a45_moves_each_of_its_visits_and_merges_no_patients():
    move = event("A45", 1, visit="v3", prior="p2||||v1") + "MRG|p2||||v2\r" + pv1("I", "", "v4")
    sent = result(0, patient="p2"), result(0.5, patient="p2", visit="v2"), move
    assert Ward("PV1-19").send(1, *sent) == {"v3": (None, [0]), "v4": (None, [0.5])}
    assert Ward().send(1, *sent) == {"p2": (None, [0, 0.5])}


def test_what_was_stored_without_visits_or_universal_ids_keeps_its_names_and_beds():
    ward = Ward()
    ward.send(0, *(result(0, patient=patient, visit="") for patient in ("1^^^North", "1^^^South", "2")))
    locations = {"1@@South": [True, micros(0), "W\x1f4"]}
    pasts = {"1": {"authority": "North"}, "1@@South": {"authority": "South"}, "2": {}}
    for pipeline in (ward.pipeline, ward._in_bulk):
        pipeline.engine.stays.began.clear()
        pipeline.engine.stays.locations.update(msgspec.convert(locations, dict[str, Location]))
        pipeline.engine.reconciler.load(msgspec.msgpack.encode(pasts))
    patients = "1^^^South&1.2&ISO", "1^^^North&1.1&ISO", "2^^^&1.1&ISO"
    found = ward.send(1, *(result(1, patient=patient) for patient in patients), event("A02", -MONTH, "9", patient="2"))
    assert found == {"1": (None, [0, 1]), "1@@South": ("4", [0, 1]), "2": (None, [0, 1])}
