"""FHIR R4 Observations, with their components, alone or in Bundles."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from offbeat_connectors.dialect import STAMP, Dialect
from offbeat_connectors.formats.documents import ABSENT, BROKEN, as_name, as_value, at, load
from offbeat_connectors.formats.rows import (
    Envelope,
    Row,
    Unreadable,
    clipped,
    joined,
    outside,
    revision_of,
    stamp_of,
    without_clashes,
)
from offbeat_connectors.readings import OR, RETRACT, SET, Fault, Skip

FORECAST_SYSTEM = "urn:offbeat:forecast"  # of the codes of the Observations that Offbeat writes
Resource = dict[str, Any]
Reading = tuple[float | str | None, str | None, int, str | None]  # value, unit, action, and any reason for none
_IGNORED: Reading = None, None, SET, Skip.IGNORED
_REVISED = "$revised"  # marks a resource that its bundle shows to replace another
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
_CHANNELS = ("method.coding.0.code", "bodySite.coding.0.code", "device.reference", "method.text", "bodySite.text")
_CHANNEL_MEMBERS = frozenset(path.partition(".")[0] for path in _CHANNELS)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> list[Row]:
    rows: list[Row] = []
    for resource in load(data):
        rows += _rows(resource, {}, envelope, dialect)
    return without_clashes(rows, dialect)


def _rows(resource: Resource, beside: dict[str, Resource], envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    """`beside` has the resources of its bundle, by their addresses."""
    kind = resource.get("resourceType")
    labels = _interpretations(resource)
    if "meta" in resource:
        labels += _codes(resource["meta"], "security") + _codes(resource["meta"], "tag")
    if type(kind) is not str:
        yield Row(reason=Fault.BAD_JSON if resource is BROKEN else Fault.BAD_MESSAGE)
    elif kind == "Observation" and _is_forecast(resource):
        yield Row(reason=Skip.FORECAST)
    elif labels and _TEST_CODES.intersection(labels) and not dialect.keep_test_data:
        yield Row(reason=Skip.TEST)
    elif kind == "Bundle":
        entries = _objects(resource, "entry")
        whole = [entry for entry in entries if type(entry.get("resource")) is dict]
        beside = {entry["fullUrl"]: entry["resource"] for entry in whole if type(entry.get("fullUrl")) is str}
        for inner in _newest(entries) if resource.get("type") == "history" else (one["resource"] for one in whole):
            yield from _rows(inner, beside, envelope, dialect)
    elif kind != "Observation":
        yield Row(reason=Skip.NO_READING)
    else:
        try:
            yield from _observation(resource, beside, not _DOUBT_CODES.isdisjoint(labels), envelope, dialect)
        except Unreadable as fault:
            yield Row(reason=fault.args[0])


def _is_forecast(resource: Resource) -> bool:
    """By its code, since a server may drop tags."""
    codings = code.get("coding") if type(code := resource.get("code")) is dict else None
    return type(codings) is list and any(type(one) is dict and one.get("system") == FORECAST_SYSTEM for one in codings)


def _newest(entries: list[Resource]) -> Iterator[Resource]:
    """A history lists versions newest first.

    Those that were replaced or deleted are retracted, and then the rest set.
    """
    replaced: dict[str, Any] = {}  # by id, when
    stale, current = list[tuple[str, Resource]](), list[tuple[str, Resource]]()
    for entry in entries:
        resource = entry["resource"] if type(entry.get("resource")) is dict else {}
        address = next((text for path in ("fullUrl", "request.url") if type(text := at(entry, path)) is str), "")
        name = str(resource.get("id") or _split(address)[1] or id(entry))
        if resource and name in replaced:
            stale.append((name, resource | {"status": "entered-in-error", "issued": replaced[name], "meta": {}}))
        elif resource:
            current.append((name, resource))
        when = at(entry, "response.lastModified")
        replaced.setdefault(name, _issued(resource) or (None if when is ABSENT else when))
    gone = dict(stale)
    yield from (resource for _, resource in reversed(stale))
    yield from (resource | {_REVISED: True} if name in gone else resource for name, resource in reversed(current))


def _issued(resource: Resource) -> Any:
    time = at(resource.get("meta"), "lastUpdated") if "meta" in resource else None
    return time if type(time) is str else issued if type(issued := resource.get("issued")) is str else None


def _observation(
    resource: Resource, beside: dict[str, Resource], doubted: bool, envelope: Envelope, dialect: Dialect
) -> list[Row]:
    (entity, authority), status = _entity(resource, beside, envelope, dialect), resource.get("status")
    version = str(at(resource["meta"], "versionId")) if "meta" in resource else ""
    revised = _REVISED in resource or (version.isdecimal() and version not in ("0", "1"))
    corrects = revised or status in ("amended", "corrected", "entered-in-error", "cancelled")
    paths = () if _CHANNEL_MEMBERS.isdisjoint(resource) else _CHANNELS
    channels = tuple([_split(name)[1] for path in paths if (name := as_name(at(resource, path)))]) if paths else ()
    time, revision = _time(resource, envelope, dialect), revision_of(_issued(resource), corrects=corrects)
    channel, rows = as_name(resource.get("id")) or "", []
    channel = clipped(" ".join([*channels, channel])) if channels else channel
    components = _objects(resource, "component") if "component" in resource else []
    own = not components or any(name.startswith("value") for name in resource)
    for part in [resource, *components] if own else components:
        code = part.get("code")
        codes = tuple(map(clipped, _codes(code, "coding")[:100]))
        variable = _variable(codes, as_name(at(code, "text")) or "", channels, dialect)
        value, unit, action, reason = _reading(part, status, doubted) if variable is not None else _IGNORED
        rows.append(
            Row(reason=reason)
            if reason
            else Row(entity, time, variable, value, unit, action, None, revision, channel, authority)
        )
    return rows


@lru_cache(4096)
def _variable(given: tuple[str, ...], text: str, channels: tuple[str, ...], dialect: Dialect) -> str | None:
    """None if it is ignored."""
    # The vital signs profile puts this code on every oxygen saturation, so any other says more.
    codes = sorted(given, key=lambda code: code == "2708-6")
    on_channels = (f"{code}@{channel}" for code in codes[:10] for channel in channels)
    name = next(filter(dialect.knows, on_channels), None) or dialect.choose(codes, [text])
    return None if dialect.ignores(name) else name


def _reading(part: Resource, status: Any, doubted: bool) -> Reading:
    quantity = found if type(found := part.get("valueQuantity")) is dict else {}
    value = quantity["value"] if "value" in quantity else part.get("valueInteger")
    doubted = doubted or "comparator" in quantity or not _DOUBT_CODES.isdisjoint(_interpretations(part))
    withdrawn = status in ("amended", "corrected") and (doubted or value is None)
    if withdrawn or status == "entered-in-error" or (status == "cancelled" and value is not None):
        return None, None, RETRACT, None
    if status == "cancelled" or (value is None and "dataAbsentReason" not in part):
        return None, None, SET, Skip.NO_READING
    if doubted:
        return None, None, SET, Skip.DOUBTFUL
    code, text = as_name(quantity.get("code")), as_name(quantity.get("unit"))
    return as_value(value), f"{code}{OR}{text}" if code and text and code != text else code or text or None, SET, None


def _entity(
    resource: Resource, beside: dict[str, Resource], envelope: Envelope, dialect: Dialect
) -> tuple[str | None, str | None]:
    """With what kind of thing its id is of. An observation with a focus, such as a foetus, is of that."""
    if dialect.entities:
        found = [_named(resource, source, beside, envelope) for source in dialect.entities]
        entity, kind = joined([name for name, _ in found]), found[0][1] if len(found) == 1 else None
    else:
        name, kind = _referred(resource.get("subject"), beside)
        entity = (name and name.strip()) or None
    if entity and "focus" in resource and at(resource, "focus.0") is not ABSENT:
        focus, subject = (_referred(at(resource, path), beside) for path in ("focus.0", "subject"))
        entity = entity if focus == subject else f"{entity}/{focus[0] or 'focus'}"
    return entity, kind


def _named(
    resource: Resource, source: str, beside: dict[str, Resource], envelope: Envelope
) -> tuple[str | None, str | None]:
    if source.startswith("$"):
        return outside(source, envelope), None
    if source.endswith("reference"):
        return _referred({"reference": at(resource, source)}, beside)
    return as_name(at(resource, source)), None


def _referred(reference: Any, beside: dict[str, Resource]) -> tuple[str | None, str | None]:
    """A urn:uuid lasts only as long as its bundle, so a business identifier comes before one."""
    address = as_name(at(reference, "reference")) or "#"  # a contained resource's id means nothing outside it
    if not (beside or address.startswith(("#", "urn:")) or "type" in reference):
        return _split(address)[::-1]
    target = beside.get(address, {})
    kind, name = as_name(target.get("resourceType") or at(reference, "type")), as_name(target.get("id"))
    if not address.startswith(("#", "urn:")):
        addressed = _split(address)
        return name or addressed[1], kind or addressed[0]
    if name and not address.endswith(name):
        return name, kind
    identifiers = sorted(
        (one for one in [*_objects(target, "identifier"), at(reference, "identifier")] if as_name(at(one, "value"))),
        key=lambda one: ("MR" not in _codes(one, "type.coding"), str(one.get("system")), str(one["value"])),
    )
    if identifiers:
        system = as_name(identifiers[0].get("system"))
        return as_name(identifiers[0]["value"]), OR.join(filter(None, [kind or "Patient", system]))
    return name or (None if address.startswith("#") else address), kind


def _split(address: str) -> tuple[str | None, str]:
    """The kind and the id in "https://host/Patient/1/_history/2"."""
    rest, _, name = address.partition("/_history/")[0].rpartition("/")
    return rest.rpartition("/")[2] or None, name


def _time(resource: Resource, envelope: Envelope, dialect: Dialect) -> str | int | None:
    if dialect.time == (STAMP,):
        return stamp_of(envelope)
    for path in dialect.time or _TIMES:
        if time := as_name(at(resource, path)):
            return time
    return None


def _objects(node: Any, path: str) -> list[Resource]:
    found = at(node, path)
    return [item for item in found if type(item) is dict] if type(found) is list else []


def _codes(node: Any, path: str) -> list[str]:
    codings = found if type(found := at(node, path)) is list else ()
    return [coding["code"] for coding in codings if type(coding) is dict and type(coding.get("code")) is str]


def _interpretations(node: Resource) -> list[str]:
    if "interpretation" not in node:
        return []
    return [code for concept in _objects(node, "interpretation") for code in _codes(concept, "coding")]
