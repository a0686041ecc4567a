"""What Kafka Connect and Debezium wrap around a database's rows."""

import base64
import binascii
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from offbeat_connectors.formats.documents import at
from offbeat_connectors.formats.rows import Row
from offbeat_connectors.readings import RETRACT, Fault

WRAPPERS = frozenset({"payload", "op", "__deleted"})  # a document with none of these members has nothing to unwrap
_DECIMAL, _VARIABLE_DECIMAL = "org.apache.kafka.connect.data.Decimal", "io.debezium.data.VariableScaleDecimal"


def unwrapped(document: dict[str, Any], read: Callable[[], list[Row]]) -> list[Row]:
    """`read` gives the rows of the document as it then stands. A row that is deleted or moved is retracted."""
    plain_payload(document)
    event = document["payload"] if type(document.get("payload")) is dict else document
    if event.get("__deleted") in ("true", True):  # the row as it was, from Debezium's flattening transform
        return [row.but(action=RETRACT) for row in read()]
    if (operation := event.get("op")) not in ("c", "r", "u", "d") or "after" not in event:
        return read()
    after = read() if operation != "d" else []
    event["after"] = event.get("before")
    before = read() if operation in "ud" and event["after"] else []
    kept = {(row.entity, row.time, row.variable) for row in after if row.value is not None}
    sound = [row for row in before if row.entity and row.time and not row.reason]
    if operation == "d" and not sound:
        return [Row(reason=Fault.BARE_DELETE)]
    gone = [
        row.but(action=RETRACT)
        for row in sound
        if row.value is not None and (row.entity, row.time, row.variable) not in kept
    ]
    # One transaction may delete a row and insert another in its place, so an insert comes last within a millisecond.
    stamp = at(event, "source.ts_ms")
    revision = 2000 * stamp + (1 if operation in "ud" else 2) if type(stamp) is int and 0 < stamp < 2**50 else None
    return [row.but(revision=revision) for row in gone + after]


def plain_payload(document: dict[str, Any]) -> dict[str, Any]:
    """Applies any schema to its payload, in place, and drops it."""
    if type(document.get("schema")) is dict and "payload" in document:
        document["payload"] = _with_decimals(document["payload"], document.pop("schema"))
    return document


def _with_decimals(value: Any, schema: Any) -> Any:
    """Connect's JSON gives a decimal as the base 64 of a whole number, and its scale in the schema."""
    name, fields = at(schema, "name"), at(schema, "fields")
    if name == _DECIMAL:
        return _decimal(value, at(schema, "parameters.scale"))
    if name == _VARIABLE_DECIMAL and type(value) is dict:
        return _decimal(value.get("value"), value.get("scale"))
    if type(value) is not dict or type(fields) is not list:
        return value
    named = {field["field"]: field for field in fields if type(at(field, "field")) is str}
    return {key: _with_decimals(own, named[key]) if key in named else own for key, own in value.items()}


def _decimal(value: Any, scale: Any) -> Any:
    with suppress(binascii.Error, ValueError, TypeError, OverflowError):
        if type(value) is str and 0 < len(value) < 100:
            whole = int.from_bytes(base64.b64decode(value, validate=True), signed=True)
            return float(f"{whole}e{-int(scale)}") if int(scale) else whole
    return value
