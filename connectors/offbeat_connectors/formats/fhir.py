"""FHIR R4 Observations, with their components, alone or in Bundles."""

from collections.abc import Iterator
from typing import Any

from offbeat_connectors.dialect import STAMP, Dialect
from offbeat_connectors.formats.documents import ABSENT, as_name, as_value, at, load
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, outside, stamp_of
from offbeat_connectors.readings import RETRACT, Fault, Skip

Resource = dict[str, Any]
_TIMES = (
    "effectiveDateTime",
    "effectiveInstant",
    "effectivePeriod.end",
    "effectivePeriod.start",
    "effectiveTiming.event.0",
)
_TEST_CODES, _DOUBT_CODES = (
    {"HTEST", "test-data", "demo-data"},
    {"<", ">", "invalid", "questionable", "calibration-ongoing"},
)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    for resource in load(data):
        yield from _rows(resource, {}, envelope, dialect)


def _rows(resource: Resource, ids: dict[str, Any], envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    kind = resource.get("resourceType")
    labels = _codes(resource, "meta.security") + _codes(resource, "meta.tag") + _interpretations(resource)
    if type(kind) is not str:
        yield Row(reason=Fault.BAD_MESSAGE)
    elif _TEST_CODES.intersection(labels) and not dialect.keep_test_data:
        yield Row(reason=Skip.TEST)
    elif kind == "Bundle":
        entries = [entry for entry in _objects(resource, "entry") if type(entry.get("resource")) is dict]
        # Within a bundle, a reference may be another entry's address.
        ids = {entry["fullUrl"]: entry["resource"].get("id") for entry in entries if type(entry.get("fullUrl")) is str}
        for entry in entries:
            yield from _rows(entry["resource"], ids, envelope, dialect)
    elif kind != "Observation":
        yield Row(reason=Skip.NO_READING)
    else:
        try:
            head = Row(_entity(resource, ids, envelope, dialect), _time(resource, envelope, dialect))
            components = _objects(resource, "component")
            own = not components or any(name.startswith("value") for name in resource)
            doubted = bool(_DOUBT_CODES.intersection(labels))
            yield from [
                _row(head, part, resource.get("status"), doubted, dialect) for part in [resource][:own] + components
            ]
        except Unreadable as fault:
            yield Row(reason=fault.args[0])


def _row(head: Row, part: Resource, status: Any, doubted: bool, dialect: Dialect) -> Row:
    # The vital signs profile puts this code on every oxygen saturation, so any other says more.
    codes = sorted(_codes(part, "code.coding"), key=lambda code: code == "2708-6")
    row, value = (
        head._replace(variable=dialect.choose(codes, [as_name(at(part, "code.text")) or ""])),
        at(part, "valueQuantity.value"),
    )
    value = part.get("valueInteger") if value is ABSENT else value
    doubted = (
        doubted
        or at(part, "valueQuantity.comparator") is not ABSENT
        or not _DOUBT_CODES.isdisjoint(_interpretations(part))
    )
    if dialect.ignores(row.variable or ""):
        return Row(reason=Skip.IGNORED)
    withdrawn = status in ("amended", "corrected") and (doubted or "dataAbsentReason" in part)
    if withdrawn or status == "entered-in-error" or (status == "cancelled" and value is not None):
        return row._replace(action=RETRACT)
    if status == "cancelled" or (value is None and "dataAbsentReason" not in part):
        return Row(reason=Skip.NO_READING)
    if doubted:
        return Row(reason=Skip.DOUBTFUL)
    code, words = (as_name(at(part, f"valueQuantity.{name}")) or "" for name in ("code", "unit"))
    numbered = code.isdecimal() and code != "1"  # as SNOMED's and IEEE 11073's units are
    return row._replace(value=as_value(value), unit=(words if numbered else code) or words or None)


def _entity(resource: Resource, ids: dict[str, Any], envelope: Envelope, dialect: Dialect) -> str | None:
    if dialect.entity and dialect.entity.startswith("$"):
        return outside(dialect.entity, envelope)
    paths = [dialect.entity] if dialect.entity else ["subject.reference", "subject.identifier.value"]
    for path in paths:
        if (found := as_name(at(resource, path))) and not path.endswith("reference"):
            return found
        if found and not found.startswith("#"):  # a contained resource's id means nothing outside it
            return as_name(ids.get(found)) or found.partition("/_history/")[0].rpartition("/")[2]
    return None


def _time(resource: Resource, envelope: Envelope, dialect: Dialect) -> str | int | None:
    if dialect.time == (STAMP,):
        return stamp_of(envelope)
    return next(filter(None, (as_name(at(resource, path)) for path in dialect.time or _TIMES)), None)


def _objects(node: Resource, path: str) -> list[Resource]:
    found = at(node, path)
    return [item for item in found if type(item) is dict] if type(found) is list else []


def _codes(node: Resource, path: str) -> list[str]:
    return [coding["code"] for coding in _objects(node, path) if type(coding.get("code")) is str]


def _interpretations(node: Resource) -> list[str]:
    return [code for concept in _objects(node, "interpretation") for code in _codes(concept, "coding")]
