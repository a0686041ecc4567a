import json
from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from helpers import assert_same_forecasts, at, make_settings, micros
from offbeat import Intake, Pipeline
from offbeat.intake.intake import ADVICE
from offbeat_connectors.decoding import decode
from offbeat_connectors.readings import CLOSE, RETRACT, SET
from wire import HEAD, READINGS, SPELLINGS, as_bytes, observation, obx, read, spelt


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_same_readings_give_the_same_forecasts_in_every_format(name, ward_model):
    (settings, sent), now = spelt(name), micros(0)
    (expected,), pipeline = Pipeline(settings, ward_model).feed(READINGS, now), Pipeline(settings, ward_model)
    checked = pipeline.check(decode([one.value for one in sent], settings.dialect(), sent))
    assert pipeline.apply(checked.readings, now).accepted == len(READINGS)
    assert_same_forecasts(pipeline.forecasts(now)[0].table(), expected.table())


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_bytes_crash_a_decoder_or_cost_a_neighbour(name):
    (settings, sent), rng, mixed = spelt(name), np.random.default_rng(0), []
    pieces = [
        *(bytes([byte]) for byte in b'0129-+:".eZ\\{}[], =|^~&\r\n\x00\xff'),
        b"null",
        b"true",
        b"[]",
        b"{}",
        b"9" * 400,
        b"1e308",
    ]
    for good in sent * 8:
        mangled = bytearray(good.value)
        for place in rng.integers(len(mangled), size=rng.integers(1, 4)):
            mangled[place : place + rng.choice([0, 1, 1, 7])] = pieces[rng.integers(len(pieces))]
        mixed += [good._replace(value=bytes(mangled[: rng.choice([None, None, None, len(mangled) // 2])])), good]
    decoded = decode([one.value for one in mixed], settings.dialect(), mixed)
    checked = Intake(settings).check(decoded, micros(0))
    assert set(decoded["place"]) == set(range(len(mixed)))
    assert len(checked.readings) + len(checked.rejected) + checked.skipped.total() == len(decoded)
    assert set(checked.rejected["reason"]) <= ADVICE.keys()
    assert checked.readings.filter(pl.col("place") % 2 == 1).select(READINGS.columns).rows() == READINGS.rows() * 8


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name not in ("influx", "hl7")])
def test_no_value_of_any_type_anywhere_crashes_a_json_format(name):
    settings, (good, *_) = spelt(name)
    odd = [None, True, -1, 10**400, 1e300, "", "x" * 999, "9**9**9", [], [[]], [None], {}, {"value": []}]

    def variants(node):
        yield from odd
        for key in range(len(node)) if type(node) is list else node if type(node) is dict else ():
            for other in variants(node[key]):
                yield [*node[:key], other, *node[key + 1 :]] if type(node) is list else node | {key: other}

    sent = [good._replace(value=json.dumps(one).encode()) for one in variants(json.loads(good.value))]
    decoded = decode([one.value for one in sent], settings.dialect(), sent)
    assert set(decoded["place"]) == set(range(len(sent)))
    assert Intake(settings).check(decoded).readings.select("entity", "time").null_count().row(0) == (0, 0)


@pytest.mark.parametrize(
    "run", [b"\\", b'"', b"a,", b"a=1,", b" ", b"[", b'{"a":', b"^", b"~", b"\\.sp999999999\\", b"9", b":"]
)
@pytest.mark.parametrize("name", ["own", "influx", "senml", "hl7", "fhir"])
def test_long_runs_do_not_hang_a_decoder(name, run):
    """Anything quadratic in these would take many minutes."""
    settings, (good, *_) = spelt(name)
    filler = run * (200_000 // len(run) // (10 if name == "hl7" else 1))
    sent = [filler, good.value[:20] + filler + good.value[20:], good.value[:-9] + filler + good.value[-9:]]
    assert set(decode(sent, settings.dialect())["place"]) == {0, 1, 2}


def test_weewx_and_ecowitt_as_they_are_sent():
    weewx = {
        "dateTime": str(micros(1) / 1e6),
        "usUnits": "1.0",
        "outTemp_F": "68.0",
        "rain_in": "0.1",
        "windDir": "None",
    }
    rows, reasons = read(weewx, "weather", entity="$topic[0]", time="dateTime", fields=".")
    assert rows == [("a", at(1), "temperature", 20, SET), ("a", at(1), "rain", 2.54, SET)]
    assert reasons == {"ignored_variable": 1, "missing_value": 1}
    ecowitt = {
        "PASSKEY": "1234",
        "model": "GW1000",
        "dateutc": "now",
        "tempf": "-9999",
        "baromrelin": "29.92",
        "uv": "",
    }
    rows, reasons = read(ecowitt, "weather", entity="$topic", time="dateutc", fields=".")
    assert rows == [("a/b", at(2), "sea_level_pressure", pytest.approx(1013.2, abs=0.05), SET)]
    assert reasons == {"ignored_variable": 1, "not_a_reading": 1, "missing_value": 2}


@pytest.mark.parametrize(("system", "speed", "rain"), [(1, 4.4704, 25.4), ("16.0", 10 / 3.6, 10), (17, 10, 1)])
def test_weewx_names_with_no_suffix_take_their_units_from_the_record(system, speed, rain):
    rows, _ = read({"entity": "a", "time": "now", "usUnits": system, "windSpeed": 10, "rain": 1}, "weather")
    assert [row[2:4] for row in rows] == [("wind_speed", pytest.approx(speed)), ("rain", rain)]


@pytest.mark.parametrize(
    ("base", "name", "expected"),
    [
        ("urn:dev:mac:0024be_", "temp", ("urn:dev:mac:0024be", "temp")),
        ("roof.", "temp", ("roof", "temp")),
        ("", "a/b/c", ("a/b", "c")),
    ],
)
def test_senml_names(base, name, expected):
    assert read([{"bn": base, "n": name, "u": "Cel", "v": 1}], format="senml")[0][0][:3:2] == expected


def test_a_huge_name_is_not_repeated_for_each_of_a_records_readings():
    name, dialect = "x" * 100_000, make_settings().dialect()
    wide = as_bytes({"entity": name, "time": name} | {str(n): 1 for n in range(1000)})
    for form, record in (("json", wide), ("hl7", (HEAD.replace("p1", name) + obx() * 1000).encode())):
        decoded = decode([record], replace(dialect, format=form))
        assert (len(decoded), decoded["entity"].str.len_bytes().max()) == (1000, 303)


def test_a_narrow_record_under_other_names_is_not_taken_for_a_wide_one():
    assert read({"entity": "a", "time": "2026-03-01T01:00:00Z", "name": "HR", "val": 84}) == ([], {"missing_field": 1})


def test_line_protocol():
    lines = [
        "# a comment",
        'my\\ room,site=a\\,b temp\\=c=21.5,count=3i,on=true,note="a, \\"b\\" c=1" 1772326800000000000',
        "wind,z=1,host=h value=4",
        "broken",
    ]
    rows, reasons = read("\r\n".join(lines), format="influx")
    assert rows == [
        ("a,b", at(1), "temp=c", 21.5, SET),
        ("a,b", at(1), "count", 3, SET),
        ("host=h,z=1", at(2), "wind", 4, SET),
    ]
    assert reasons == {"not_a_reading": 2, "bad_message": 1}
    rows, _ = read("in,id=7 t=1 3600\nout,id=7 t=2 3600", format="influx", entity="tags.id", prefix="name", epoch="s")
    assert [(row[0], row[1].timestamp(), row[2]) for row in rows] == [("7", 3600, "in.t"), ("7", 3600, "out.t")]


def test_senml():
    pack = [
        {"bn": "roof:", "bv": 100, "bu": "Pa", "n": "pressure", "v": 101_200, "t": -3600},
        {"n": "label", "vs": "x"},
    ]
    pack += [{"bn": "mast/", "bv": 0, "bt": micros(0) / 1e6, "n": "windDir", "u": "rad", "v": np.pi}]
    assert read(pack, "weather", format="senml") == (
        [("roof", at(1), "pressure", 1013, SET), ("mast", at(0), "wind_dir", 180, SET)],
        {"not_a_reading": 1},
    )
    assert read([*pack, {"v": 1, "must_": 1}], format="senml") == ([], {"bad_message": 1})
    assert read(pack[:1], format="senml", stamp=None) == ([], {"missing_field": 1})


@pytest.mark.parametrize(
    ("segments", "outcome"),
    [
        (obx(), ("HR", 84, SET)),
        (obx("147842^MDC_ECG_HEART_RATE^MDC", unit="264864^MDC_DIM_BEAT_PER_MIN^MDC"), ("HR", 84, SET)),
        (obx("77^^L^8310-5", "98.6", unit="[degF]", status="C"), ("Temp", 37, SET)),
        (obx("x\\F\\y", "^182", "SN"), ("x|y", 182, SET)),
        (obx(value="", status="D"), ("HR", None, RETRACT)),
        (obx(status="W"), ("HR", None, RETRACT)),
        (obx("2350-7^Glucose^LN", "1000"), ("2350-7", 1000, SET)),  # in urine
        (obx("g1^Glucose^L", "90", unit="MG/DL"), ("Glucose", 90, SET)),
        (obx(unit='""'), ("HR", 84, SET)),
        (obx(value="-999"), "missing_value"),
        (obx(value="", kind="", status="X"), "not_a_reading"),
        (obx(value="sinus", kind="CWE"), "not_a_reading"),
        (obx(flags="H~DEMO"), "test_reading"),
        (obx(flags=">"), "doubtful_reading"),
        (obx(value=">^300", kind="SN"), "doubtful_reading"),
        (obx(time="20260301010000"), "no_timezone"),
        (obx(time="1772326800"), "bad_time"),
        (obx(unit="kg"), "bad_unit"),
        ("PID|||\rOBR|1||||||20260301010000+0000\r" + obx(), "missing_field"),
    ],
)
def test_hl7_results(segments, outcome):
    expected = ([], {outcome: 1}) if isinstance(outcome, str) else ([("p1", at(1), *outcome)], {})
    assert read(HEAD + segments, "icu", format="hl7") == expected


def test_hl7_channels_stays_discharges_and_other_encodings():
    both = HEAD + obx("150039", "70", channel="1.1") + obx("150039", "12", channel="1.2")
    assert read(both, format="hl7") == ([], {"two_channels": 2})
    rows, _ = read(both, variables={"MAP": {"aliases": ["150039@1.1"]}}, format="hl7", entity="PV1-19")
    assert [(row[0], *row[2:4]) for row in rows] == [("stay9", "MAP", 70), ("stay9", "150039", 12)]
    discharge = HEAD.replace("ORU^R01", "ADT^A03").replace("\rPID", "\rEVN||202603010500+0100\rPID")
    assert read(discharge, format="hl7") == ([("p1", at(4), None, None, CLOSE)], {})
    training = (HEAD.replace("|P|", "|T|").replace("other", "other||M\xfcller") + obx()).encode("latin-1")
    assert read(training, format="hl7") == ([], {"test_reading": 1})
    assert len(read(training + training, format="hl7", keep_test_data=True)[0]) == 2


@pytest.mark.parametrize(
    ("resource", "outcome"),
    [
        (observation(status="corrected"), ("HR", 84, SET)),
        (observation("15074-8", 5, "mmol/L"), ("Glucose", 90.08, SET)),
        (observation(subject={"reference": "https://x/Patient/p1/_history/2"}), ("HR", 84, SET)),
        (observation(status="entered-in-error"), ("HR", None, RETRACT)),
        (observation(value=None, status="amended", dataAbsentReason={}), ("HR", None, RETRACT)),
        (observation(value=None, dataAbsentReason={}), "missing_value"),
        (observation(value=None, valueString="fast"), "not_a_reading"),
        (observation(valueQuantity={"value": 5, "comparator": "<"}), "doubtful_reading"),
        (observation(meta={"security": [{"code": "HTEST"}]}), "test_reading"),
        (observation(subject={"reference": "#inner"}), "missing_field"),
        (observation(effectiveDateTime="2026-03-01"), "no_timezone"),
        ({"resourceType": "Patient"}, "not_a_reading"),
    ],
)
def test_fhir_observations(resource, outcome):
    expected = ([], {outcome: 1}) if isinstance(outcome, str) else ([("p1", at(1), *outcome)], {})
    assert read(resource, "icu", format="fhir") == expected


def test_a_fhir_bundle_with_components():
    parts = [observation(code, value, "mm[Hg]") for code, value in (("8480-6", 120), ("8462-4", 80))]
    panel = observation("85354-9", None, component=parts, subject={"reference": "urn:uuid:1"})
    entries = [{"fullUrl": "urn:uuid:1", "resource": {"resourceType": "Patient", "id": "p1"}}, {"resource": panel}]
    assert read({"resourceType": "Bundle", "entry": entries}, "icu", format="fhir") == (
        [("p1", at(1), "SysBP", 120, SET), ("p1", at(1), "DiasBP", 80, SET)],
        {"not_a_reading": 1},
    )


# Each public example's readings as (variable, value), or how many there are; and the reasons for the rest.
EXAMPLES = {
    "bloodpressure-cancel": ([], {"not_a_reading": 2}),
    "bloodpressure-dar": ([("SysBP", 107)], {"missing_value": 1}),
    "example-bloodpressure": ([("SysBP", 107), ("DiasBP", 60)], {}),
    "body-temperature": ([("Temp", 36.5)], {}),
    "f001-glucose": ([("Glucose", 113.5008)], {}),
    "glasgow": ([("GCS", 13)], {"not_a_reading": 3}),
    "heart-rate": ([("HR", 44)], {}),
    "respiratory-rate": ([("RespRate", 26)], {}),
    "sample-data": ([], {"not_a_reading": 3}),
    "satO2": ([("SpO2", 95)], {}),
    "vitals-panel": ([], {"not_a_reading": 1}),
    "LAB-ORU-1": (8, {"not_a_reading": 2}),
    "LAB-ORU-2": (10, {}),
    "ORU-R01-01": ([], {"not_a_reading": 5}),
    "ORU-R01-RMGEAD": ([("Glucose", 182)], {}),
    "ex1": ([("Cel", 23.1)], {}),
    "ex2": ([("voltage", 120.1), ("current", 1.2)], {}),
    "ex3": (7, {}),
    "ex4": (12, {}),
    "ex5": (13, {}),
    "ex5.gen.resolved": (13, {}),
}


def test_the_public_example_messages(shared_data):
    found = {}
    for path in (path for path in (shared_data / "formats").glob("*/*") if path.suffix):
        (name,) = [name for name in EXAMPLES if path.stem.endswith(name)]
        form = {"fhir_r4": "fhir", "hl7v2": "hl7"}.get(path.parent.name, "senml")
        found[name], reasons = read(path.read_bytes(), "icu", format=form, timezone="UTC", keep_test_data=True)
        expected, left_out = EXAMPLES[name]
        assert (len(found[name]) if type(expected) is int else [row[2:4] for row in found[name]], reasons) == (
            expected,
            Counter(left_out),
        ), name
    assert found.keys() == EXAMPLES.keys()
    assert found["ex5"] == found["ex5.gen.resolved"]


@pytest.mark.parametrize(
    ("time", "spelling"),
    [
        *((1772326800 * 10**digits, {}) for digits in (0, 3, 6, 9)),
        (1772326800.0, {}),
        ("1772326800000", {}),
        (20260301010000, {"timezone": "UTC"}),
        ("202603010200+0100", {}),
        ("2026/03/01 01:00", {"timezone": "UTC"}),
        ("01.03.26 2:00 AM", {"timezone": "Europe/Paris", "time_format": "%d.%m.%y %I:%M %p"}),
        ("03/01/2026 06:30:00.000 +0530", {"time_format": "%m/%d/%Y %H:%M:%S.%f %z"}),
        (1772326800000, {"epoch": "ms"}),
        (2026030101, {"time_format": "%Y%m%d%H", "timezone": "UTC"}),
    ],
)
def test_one_instant_in_many_spellings(time, spelling):
    assert read({"entity": "a", "time": time, "variable": "x", "value": 1}, **spelling) == (
        [("a", at(1), "x", 1, SET)],
        {},
    )


def test_the_quick_path_for_plain_json_agrees_with_the_full_rules():
    times = [
        "2026-03-01T01:00:00.1234567Z",
        "2026-03-01T01:00:00+01",
        "0001-01-01T00:00:00Z",
        "2026-03-01T01:00:60Z",
        "",
    ]
    extras = [{}, {"unit": "Cel"}, {"unit": 5}, {"retract": False}, {"entity": " a "}, {"variable": ""}, {"value": 3}]
    sent = [
        as_bytes({"entity": "a", "time": time, "variable": "x", "value": 1.5} | more)
        for time in times
        for more in extras
    ]
    dialect = make_settings().dialect()
    assert decode(sent, dialect).equals(decode(sent, replace(dialect, ignore=frozenset({"nothing"}))))
