"""What a message states of a reading's unit, time, patient and standing is used.

Each group names the rule it follows.
"""

import itertools

import pytest

from helpers import at, make_settings, micros, record, window
from offbeat import Intake, Pipeline, snapshot
from offbeat.intake.intake import advice_for
from offbeat.intake.journal import JournalBatch, partitions_of
from offbeat.intake.review import review
from offbeat.intake.units import conversion
from offbeat_connectors.readings import SET
from wire import HEAD, as_bytes, observation, obx, read

ANY_ORDER = pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 1, 0)], ids=["in turn", "reversed", "redelivered"])


def run(records, preset="icu", **spelling):
    """One record at a time, through the journal's bytes and a snapshot after each."""
    settings = make_settings(preset=preset, input=spelling).without_learning()
    intake, engine, rejected = Intake(settings), Pipeline(settings).engine, []
    for one in records:
        checked = intake.check(intake.decode([as_bytes(one)]))
        (data,) = intake.route(checked.readings, micros(2))[0].encode(10**6)
        rejected += [*checked.rejected["reason"], *engine.apply([JournalBatch.decode(data, None)]).rejected["reason"]]
        engine = snapshot.load(snapshot.dump(engine), settings)
    return {name: window(engine, name) for name in engine.entities.slots}, rejected


def sent_at(minute, segments, patient="p1"):
    return HEAD.replace("20260301||", f"2026030102{minute:02}+0000||").replace("p1^^^ward~other", patient) + segments


def bundle(kind, *entries):
    return {
        "resourceType": "Bundle",
        "type": kind,
        "entry": [one if "resource" in one or "request" in one else {"resource": one} for one in entries],
    }


# HL7 v2 chapter 2A, CWE: a unit is an identifier, a text and a system, and then the same again as alternates.
@pytest.mark.parametrize(
    ("code", "value", "unit", "expected"),
    [
        ("29463-7", "176", "^lb", 79.8323),
        ("29463-7", "176", "x^y^L^[lb_av]^^UCUM", 79.8323),
        ("29463-7", "176", "MDC_DIM_LB", 79.8323),
        ("2345-7", "5.5", "^mmol/L", 99.088),
        ("8867-4", "92", "0004-0aa0^bpm^MDIL", 92),
        ("8867-4", "92", "0004-0aa0", 92),
        ("8867-4", "92", "MDC_DIM_PER_MIN", 92),
        ("8478-0", "70", "266016^^MDC", 70),
        ("6690-2", "7", "10^9/L", 7),
        ("6690-2", "7", "10\\S\\9/L", 7),
        ("6690-2", "7", "K/mcL", 7),
        ("6690-2", "7", "G/L", 7),
        ("8302-2", "70", "[in_us]", 177.8),
        ("8302-2", "6", "[ft_i]", 182.88),
        ("8310-5", "98.6", "?F", 37),
    ],
)
def test_the_first_spelling_of_a_unit_that_converts_is_used(code, value, unit, expected):
    ((*_, found, _),), _ = read(HEAD + obx(code, value, unit=unit), "icu", format="hl7")
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "value", "unit", "expected"),
    [("wind_speed", 10, "[mi_i]/h", 4.4704), ("rain", 3, "kg/m2", 3), ("temperature", 64, "0.1 °C", 6.4)],
)
def test_units_of_weather(name, value, unit, expected):
    assert read(record(1, value, name, unit=unit), "weather")[0][0][3] == pytest.approx(expected)


def test_a_unit_has_its_second_meaning_only_where_that_fits():
    assert (conversion("G/L", "g/dL"), conversion("kg/m2", "cm")) == (pytest.approx((0.1, 0)), None)


def test_a_names_unit_stands_in_for_a_garbled_one_and_never_for_another():
    variables = {"T": {"unit": "°C", "sent_in": {"tf": "°F"}, "aliases": ["Temp (°F)"]}}
    sent = [record(1, 50, "tf", unit="�� F"), record(1, 50, "Temp (°F)"), record(1, 283.15, "tf", unit="K")]
    assert [read(one, None, variables)[0][0][3] for one in sent] == [10, 10, 10]
    assert read(record(1, 50, "tf", unit="kg"), None, variables) == ([], {"bad_unit": 1})


def test_a_refusal_names_the_unit():
    intake = Intake(make_settings(preset="icu", input={"format": "hl7"}))
    (refused,) = intake.check(intake.decode([(HEAD + obx(unit="99^furlongs")).encode()])).rejected.rows(named=True)
    assert 'the unit "99" or "furlongs"' in advice_for(refused)


def test_a_series_with_no_declared_unit_keeps_the_one_that_it_began_in():
    sent = [record(0, 37, "t", unit="Cel"), record(1, 100.4, "t", unit="[degF]"), record(2, 5, "t", unit="kg")]
    windows, rejected = run([*sent, record(0, 98, "t", "b", unit="[degF]")], None)
    assert (windows, rejected) == ({"a": {("t", 0): 37, ("t", 1): 38}, "b": {("t", 0): 98}}, ["bad_unit"])


@pytest.mark.parametrize(
    "members",
    [
        {"temperature": 41, "TempUnit": "F"},
        {"temperature": 41, "temperature_unit": "°F"},
        {"temperature": 41, "units": {"temperature": "F"}},
        {"temperature": "41 °F"},
    ],
)
def test_a_unit_stated_elsewhere_in_the_record(members):
    rows, _ = read({"entity": "a", "time": "now", "humidity": 50} | members, "weather", fields=".")
    assert [row[2:4] for row in rows] == [("humidity", 50), ("temperature", 5)]


# HL7 table 0085: C replaces a final result, and D and W withdraw it. FHIR's observation-status says the same.
@ANY_ORDER
@pytest.mark.parametrize(
    ("correction", "expected"),
    [
        (obx("2823-3", "4.1", status="C"), {("K", 1): 4.1}),
        (obx("2823-3", "HEMOLYZED", status="C"), {}),
        (obx("2823-3", "HEMOLYZED", "ST", status="C"), {}),
        (obx("2823-3", "7.9", status="W"), {}),
    ],
)
@pytest.mark.parametrize("minutes", [(0, 5), (0, 0)])
def test_an_hl7_correction_stands_whatever_the_order(order, correction, expected, minutes):
    sent = sent_at(minutes[0], obx("2823-3", "7.9", status="F")), sent_at(minutes[1], correction)
    windows, rejected = run([sent[place] for place in order], format="hl7")
    assert (windows["p1"], rejected) == (expected, ["superseded"] * (order[-1] == 0))


@ANY_ORDER
@pytest.mark.parametrize("change", [{"valueString": "HEMOLYZED", "status": "corrected"}, {"status": "amended"}])
def test_a_fhir_correction_with_no_number_retracts(order, change):
    sent = observation("2823-3", 7.9, "mmol/L"), observation("2823-3", None, **change)
    assert run([sent[place] for place in order], format="fhir")[0]["p1"] == {}


def test_a_result_entered_afresh_after_a_deletion_is_a_reading():
    sent = [sent_at(0, obx(value="190")), sent_at(1, obx(value="190", status="D")), sent_at(2, obx(value="90"))]
    assert run(sent, format="hl7") == ({"p1": {("HR", 1): 90}}, [])


# FHIR's RESTful API, "history": entries are sorted with the oldest last, and a deletion has a request and no resource.
@pytest.mark.parametrize(
    ("newest", "expected"),
    [
        (observation(value=80, id="o1"), {("HR", 1): 80}),
        (observation(value=80, id="o1", effectiveDateTime="2026-03-01T00:00:00Z"), {("HR", 0): 80}),
        ({"request": {"method": "DELETE", "url": "Observation/o1"}}, {}),
    ],
)
def test_a_history_is_newest_first(newest, expected):
    first = observation(value=190, id="o1")
    for sent in ([bundle("history", newest, first)], [first, bundle("history", newest, first)]):
        assert run(sent, format="fhir") == ({"p1": expected}, [])


# Debezium: `op` is c, r, u or d, with the row `before` and `after`; a deletion is followed by an empty record.
def test_a_change_stream_that_moves_deletes_and_inserts_again():
    def event(op, ms, before=None, after=None):
        rows = [own and {"id": "a", "at": at(own[0]).isoformat(), "HR": own[1]} for own in (before, after)]
        return {"payload": {"op": op, "before": rows[0], "after": rows[1], "source": {"ts_ms": ms}}}

    spelling = {"entity": "payload.after.id", "time": "payload.after.at", "fields": "payload.after"}
    sent = [event("c", 1, after=(0, 70)), event("c", 2, after=(1, 190)), event("u", 3, (0, 70), (0.5, 71))]
    sent += [event("d", 4, (1, 190)), b"", event("c", 4, after=(1, 90)), sent[0]]
    assert run(sent, **spelling) == ({"a": {("HR", 0.5): 71, ("HR", 1): 90}}, ["superseded"])
    assert read({"payload": {"op": "d", "before": {"key": 1}, "after": None}}, **spelling) == ([], {"bare_delete": 1})


# HL7 v2 chapter 2, MSH-7: "If the time zone is specified, it will be used throughout the message as the default".
# IHE PCD TF-2, OBX-14: a row with none takes that of the nearest row above it in the containment tree, and then OBR-7.
@pytest.mark.parametrize(
    ("segments", "hour"),
    [
        (obx(), 6),
        (obx(time='""'), 6),
        (obx(time="202603010300+0100"), 2),
        (obx("69798", "", "", "1.5.0.0", status="X", time="202603010200") + obx(channel="1.5.1.1"), 7),
        (obx("69798", "", "", "1.4.0.0", status="X", time="202603010200") + obx(channel="1.5.1.1"), 6),
    ],
)
def test_a_time_takes_what_the_message_states(segments, hour):
    head = HEAD.replace("+0000", "").replace("20260301||", "202603010105-0500||")
    assert read(head + segments, format="hl7", timezone="Asia/Tokyo")[0][0][1] == at(hour)


def test_msh_18_names_the_character_set():
    message = HEAD.replace("|2.6", "|2.6||||||8859/1").replace("p1", "Åsa") + obx("8310-5", "98.6", unit="°F")
    for encoding in ("latin-1", "utf-8"):
        assert read(message.encode(encoding), "icu", format="hl7")[0] == [("Åsa", at(1), "Temp", 37, SET)]


# HL7 v2 chapter 2A, CX: an id is unique only under its assigning authority, and PID-3's repetitions have no order.
def test_two_hospitals_patients_with_one_number_are_two_entities():
    sent = [
        sent_at(0, obx(value=value), who) for who, value in (("123^^^A", "60"), ("123^^^B", "120"), ("123^^^A", "61"))
    ]
    windows, _ = run(sent, format="hl7")
    assert windows == {"123": {("HR", 1): 61}, "123@@B": {("HR", 1): 120}}
    assert len(set(partitions_of(list(windows), 64))) == 1


@pytest.mark.parametrize("ids", [("123^^^A^MR", "077^^^N^SS", "1^^^X"), ("123^^^A", "9^^^B")])
def test_repetitions_in_any_order_name_one_patient(ids):
    assert {
        read(sent_at(0, obx(), "~".join(order)), format="hl7")[0][0][0] for order in itertools.permutations(ids)
    } == {"123"}


# FHIR "References": an id is unique within its resource type, and a urn:uuid only within its bundle.
def test_fhir_subjects():
    windows, _ = run(
        [observation(subject={"reference": who}) for who in ("Patient/1", "Device/1", "https://h/Patient/1")],
        format="fhir",
    )
    assert set(windows) == {"1", "1@@Device"}
    sent = []
    for urn in ("urn:uuid:aa", "urn:uuid:bb"):
        patient = {"resourceType": "Patient", "identifier": [{"system": "s", "value": "mrn7"}]}
        sent.append(
            bundle("transaction", {"fullUrl": urn, "resource": patient}, observation(subject={"reference": urn}))
        )
    sent.append(observation(subject={"reference": "urn:uuid:cc", "identifier": {"system": "s", "value": "mrn7"}}))
    assert set(run(sent, format="fhir")[0]) == {"mrn7"}


# IEEE 11073-10101's codes as HL7's Point-of-Care Device guide lists them, LOINC's, and MIMIC's d_items.
@pytest.mark.parametrize(
    ("variable", "names"),
    {
        "SysABP": ["150033", "76215-3", "Arterial Blood Pressure systolic", "220050"],
        "DiasABP": ["150034", "76213-8", "ART BP Diastolic"],
        "MAP": ["150035", "76214-6", "Arterial Blood Pressure mean", "Arterial BP Mean"],
        "SysBP": ["150301", "76534-7", "Non Invasive Blood Pressure systolic"],
        "DiasBP": ["150302", "76535-4", "NBP [Diastolic]"],
        "NIMAP": ["150303", "76536-2", "Non Invasive Blood Pressure mean"],
        "Temp": ["150344", "Temperature Celsius", "Temperature Fahrenheit"],
        "HR": ["149530", "Heart Rate", "220045"],
        "RespRate": ["151578", "Respiratory Rate"],
        "SpO2": ["O2 saturation pulseoxymetry"],
    }.items(),
)
def test_the_icu_preset_knows_published_codes(variable, names):
    assert set(map(make_settings(preset="icu").variable, names)) == {variable}


# Weather Underground's upload protocol: rainin is "the accumulated rainfall in the past 60 min".
@pytest.mark.parametrize("name", ["rainin", "rain_mm", "rain_in"])
def test_no_preset_takes_an_ambiguous_name_for_an_amount(name):
    assert read({"entity": "a", "time": "now", name: 1}, "weather")[0][0][2] == name


@pytest.mark.parametrize(
    ("name", "values", "doubt"),
    [
        ("rain", [212.4] * 5 + [212.6], 'kind = "counter"'),
        ("rain", [0, 0.2, 0.2, 0, 1.4, 0.6, 0.2, 0, 0.2, 0.4, 0], None),
        ("humidity", [0.97, 0.96, 0.95, 1], 'input.percent = "ratio"'),
        ("humidity", [0.97, 96, 95, 100], None),
    ],
)
def test_a_feed_that_does_not_behave_as_its_settings_say_is_reported(name, values, doubt):
    intake = Intake(settings := make_settings(preset="weather"))
    readings = intake.check(intake.decode([record(hour, value, name) for hour, value in enumerate(values)])).readings
    assert [doubt in found for found in review(readings, settings)] == ([True] if doubt else [])


def test_two_sources_of_one_code_are_a_conflict_until_they_are_told_apart():
    line, cuff = (
        observation("8480-6", value, "mm[Hg]", method={"coding": [{"code": how}]})
        for how, value in (("line", 84), ("cuff", 120))
    )
    assert read(bundle("batch", line, cuff), "icu", format="fhir") == ([], {"two_channels": 2})
    assert run([line, cuff], format="fhir") == ({"p1": {("SysBP", 1): 84}}, ["two_channels"])
    rows, _ = read(bundle("batch", line, cuff), "icu", {"SysABP": {"aliases": ["8480-6@line"]}}, format="fhir")
    assert [row[2:4] for row in rows] == [("SysABP", 84), ("SysBP", 120)]
    by_method = "".join(
        obx("8480-6", value).replace("\r", f"|||{how}\r") for how, value in (("line", "84"), ("cuff", "120"))
    )
    assert read(HEAD + by_method, "icu", format="hl7") == ([], {"two_channels": 2})


@pytest.mark.parametrize(("ecg", "expected"), [("90", (90, "second_source")), ("-999", (88, "missing_value"))])
def test_the_oximeters_pulse_gives_way_to_the_ecgs_rate_if_there_is_one(ecg, expected):
    rows, reasons = read(HEAD + obx("147842", ecg) + obx("149530", "88"), "icu", format="hl7")
    assert (*(row[3] for row in rows), *reasons) == expected


# FHIR Observation.focus: "what the observation is about, when it is not about the subject of record".
def test_a_foetuss_heart_rate_is_not_its_mothers():
    foetus = observation(value=140, focus=[{"reference": "RelatedPerson/f1"}])
    assert run([observation(), foetus], format="fhir") == ({"p1": {("HR", 1): 84}, "p1/f1": {("HR", 1): 140}}, [])


@pytest.mark.parametrize(
    ("segments", "variable"),
    [
        (obx("UGLU^Glucose^L", "100"), "UGLU"),
        (obx("GLU^Glucose^L", "100"), "Glucose"),
        (obx("GLU^Glucose^L", "100") + "SPM|1|||UR^Urine\r", "GLU@UR"),
        (obx("UO^Urine^L", "100") + "SPM|1|||UR^Urine\r", "Urine"),
    ],
)
def test_urine_is_not_blood(segments, variable):
    assert read(HEAD + segments, "icu", format="hl7")[0][0][2] == variable


# RFC 8428, table 6: "/" and "%" are ratios, and beat/min is registered. RFC 8798 adds "/100".
@pytest.mark.parametrize(
    ("name", "value", "unit", "spelling"),
    [
        ("SpO2", 0.97, "/", {}),
        ("SpO2", 97, "/100", {}),
        ("SpO2", 97, "%", {}),
        ("SpO2", 0.97, "%", {"percent": "ratio"}),
        ("HR", 97, "beat/min", {}),
        ("HR", 97, "1/min", {}),
    ],
)
def test_senmls_registered_units(name, value, unit, spelling):
    assert read([{"n": f"p/{name}", "v": value, "u": unit}], "icu", format="senml", **spelling)[0][0][3] == 97


# OMA's registry: objects 3303 and 3304 are temperature and humidity, and both keep their value in resource 5700.
@pytest.mark.parametrize(("base", "entity"), [("", "a/b"), ("urn:imei:1", "urn:imei:1")])
def test_lwm2m_objects_are_two_variables_of_one_device(base, entity):
    pack = [{"bn": f"{base}/{kind}/0/", "n": "5700", "v": value} for kind, value in ((3303, 21), (3304, 55))]
    assert [(row[0], *row[2:4]) for row in read(pack, "weather", format="senml")[0]] == [
        (entity, "temperature", 21),
        (entity, "humidity", 55),
    ]


def test_names_that_look_the_same_are_one_or_are_both_named():
    names = ["bed 1 é", "bed\N{NO-BREAK SPACE}1 é", "\u200bbed 1 e\N{COMBINING ACUTE ACCENT}"]
    for spelling in ({}, {"ignore": ["nothing"]}):
        assert set(run([record(0, 1, entity=name) for name in names], **spelling)[0]) == {"bed 1 é"}
    intake = Intake(settings := make_settings())
    readings = intake.check(intake.decode([record(0, 1, "HR"), record(1, 1, "hr")])).readings
    assert review(readings, settings)[0].startswith("HR and hr are read as different variables")


def test_items_see_their_parents_fields_and_an_entity_may_take_several():
    sent = {
        "site": "n",
        "at": "2026-03-01T01:00Z",
        "masts": [{"id": 1, "obs": [[7.5, 80]]}, {"id": 2, "obs": [[6, 81]]}],
    }
    rows, _ = read(
        sent, None, {"t": {"aliases": ["0"]}}, records="masts.*.obs", entity=["site", "id"], time="at", fields="."
    )
    assert [(row[0], *row[2:4]) for row in rows] == [
        ("n/1", "t", 7.5),
        ("n/1", "1", 80),
        ("n/2", "t", 6),
        ("n/2", "1", 81),
    ]
    columns = {
        "hourly_units": {"temperature": "°F"},
        "hourly": {"time": ["2026-03-01T00:00Z", "2026-03-01T01:00Z"], "temperature": [41, 50]},
    }
    rows, _ = read(columns, "weather", records="hourly", entity="$topic", fields=".")
    assert [(row[1], row[3]) for row in rows] == [(at(0), 5), (at(1), 10)]


@pytest.mark.parametrize("lead", ["", "/weatherstation/updateweatherstation.php?"])
def test_a_query_string_is_a_record_and_its_password_is_no_reading(lead):
    sent = f"{lead}ID=K1&PASSWORD=1234&dateutc=2026-03-01+01%3A00%3A00&tempf=41"
    assert read(sent, "weather", entity="ID", time="dateutc", fields=".")[0] == [("K1", at(1), "temperature", 5, SET)]


def test_one_bad_item_or_line_of_a_record_costs_only_itself():
    good = record(1, 84).decode()
    assert read(f"[{good}, {good.replace('84', '1e999')}]") == ([("a", at(1), "HR", 84, SET)], {"missing_value": 1})
    assert read(f"{good}\n{good[:30]}\n{good}") == ([("a", at(1), "HR", 84, SET)] * 2, {"bad_json": 1})
