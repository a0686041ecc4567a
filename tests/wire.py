"""One reading in every wire format, and a way to read a record back."""

import json

from helpers import make_settings, micros
from offbeat import Intake
from offbeat.demo import ward
from offbeat.intake.intake import count_reasons
from offbeat_connectors.decoding import decode
from offbeat_connectors.formats.rows import Message

CODES = {
    "HR": "8867-4",
    "MAP": "8478-0",
    "RespRate": "9279-1",
    "SpO2": "59408-5",
    "Temp": "8310-5",
    "Lactate": "2524-7",
}
UCUM = {"HR": "/min", "MAP": "mm[Hg]", "RespRate": "{breaths}/min", "SpO2": "%", "Temp": "Cel", "Lactate": "mmol/L"}
HEAD = "MSH|^~\\&|monitor||||20260301||ORU^R01|1|P|2.6\rPID|||p1^^^ward~other\rPV1|" + "|" * 18 + "stay9\r"
HEAD += "OBR|1||||||20260301010000+0000\r"


def obx(code="8867-4", value="84", kind="NM", channel="", unit="", flags="", status="R", time=""):
    return f"OBX|1|{kind}|{code}|{channel}|{value}|{unit}||{flags}|||{status}|||{time}\r"


def adt(trigger, time, patient="p1^^^ward", place="ICU^3^A", visit="stay9", prior="", number=1):
    """`prior` is MRG's fields."""
    head = f"MSH|^~\\&|pas|site|offbeat|site|{time}||ADT^{trigger}|{number}|P|2.5.1\r"
    head += f"EVN||{time}\rPID|||{patient}||Doe^Jo\r"
    return head + f"MRG|{prior}\r" * bool(prior) + f"PV1||I|{place}{'|' * 16}{visit}\r"


def observation(code="8867-4", value=84, unit="/min", **more):
    quantity = {} if value is None else {"valueQuantity": {"value": value, "code": unit}}
    head = {"resourceType": "Observation", "status": "final", "subject": {"reference": "Patient/p1"}}
    return head | {"effectiveDateTime": "2026-03-01T01:00:00Z", "code": {"coding": [{"code": code}]}} | quantity | more


def hl7_message(e, t, v, x):
    text = HEAD.replace("p1", e) + obx(f"{CODES[v]}^{v}^LN", x, unit=UCUM[v], time=f"{t:%Y%m%d%H%M%S}+0000")
    return f"\x0b{text}\x1c\r"


# For each: its [input], and a reading as its record.
SPELLINGS = {
    "own": ({}, lambda e, t, v, x: {"entity": e, "time": t.isoformat(), "variable": v, "value": x}),
    "wide": ({}, lambda e, t, v, x: [{"entity": e, "time": int(t.timestamp() * 1000), v: x}]),
    "paths": (
        {"entity": "$key", "time": "at.ns", "variable": "m.0.name", "value": "m.0.v"},
        lambda e, t, v, x: {"at": {"ns": int(t.timestamp()) * 10**9}, "m": [{"name": v.lower(), "v": str(x)}]},
    ),
    "telegraf": (
        {"records": "metrics", "entity": "tags.bed", "time": "timestamp", "fields": "fields"},
        lambda e, t, v, x: {
            "metrics": [{"name": "m", "tags": {"bed": e}, "fields": {v: x}, "timestamp": int(t.timestamp())}]
        },
    ),
    "topic": (
        {"entity": "$topic[1]", "time": "when", "fields": ".", "timezone": "UTC", "time_format": "%d/%m/%Y %H:%M:%S"},
        lambda e, t, v, x: {"when": f"{t:%d/%m/%Y %H:%M:%S}", v: str(x), "firmware": "v2"},
    ),
    "influx": ({"format": "influx"}, lambda e, t, v, x: f"vitals,bed={e} {v}={x} {int(t.timestamp()) * 10**9}"),
    "senml": (
        {"format": "senml"},
        lambda e, t, v, x: [{"bn": f"{e}/", "bt": t.timestamp() - 5, "n": v, "t": 5, "v": x}],
    ),
    "hl7": ({"format": "hl7"}, hl7_message),
    "fhir": (
        {"format": "fhir"},
        lambda e, t, v, x: observation(
            CODES[v], x, UCUM[v], subject={"reference": f"Patient/{e}"}, effectiveDateTime=t.isoformat()
        ),
    ),
}
STAMP = micros(2) // 1000
READINGS = ward.readings(beds=2, hours=8, seed=2)


def as_bytes(record):
    return record if isinstance(record, bytes) else (record if isinstance(record, str) else json.dumps(record)).encode()


def spelt(name, rows=READINGS):
    tables, spell = SPELLINGS[name]
    sent = [Message(as_bytes(spell(*row)), f"ward/{row[0]}/loop", None, row[0].encode()) for row in rows.iter_rows()]
    return make_settings(preset="icu", input=tables).without_learning(), sent


def read(record, preset=None, variables=None, stamp=STAMP, **spelling):
    """Readings as (entity, time, variable, value, action), and the reasons for the rest."""
    settings = make_settings(input=spelling, preset=preset, variables=variables or {})
    message = Message(as_bytes(record), "a/b", stamp)
    checked = Intake(settings).check(decode([message.value], settings.dialect(), [message]))
    rows = checked.readings.select("entity", "time", "variable", "value", "action").rows()
    return rows, count_reasons(checked.rejected) + checked.skipped
