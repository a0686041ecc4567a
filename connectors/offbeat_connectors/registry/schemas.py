"""From a schema, a function that turns its records into JSON. A hostile schema or record raises, and does not hang."""

import base64
import importlib
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import fastavro
import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

Reader = Callable[[bytes], bytes]
Reference = tuple[str, str]  # the name under which another schema is used, and its text
MAX_NESTING = 64
_WELL_KNOWN = ("any", "descriptor", "duration", "empty", "field_mask", "struct", "timestamp", "wrappers")


def reader_for(kind: str, text: str, references: Sequence[Reference]) -> Reader:
    """Each reference comes after those that it uses."""
    if kind == "JSON":
        return lambda data: data
    return {"AVRO": _avro, "PROTOBUF": _protobuf}[kind](text, references)


def _avro(text: str, references: Sequence[Reference]) -> Reader:
    named: dict[str, Any] = {}
    for _, other in references:
        fastavro.parse_schema(json.loads(other), named)
    # In a record of one field, which adds no bytes: only a record takes the other schemas along to the reader.
    whole = {"type": "record", "name": "OffbeatWhole", "fields": [{"name": "value", "type": json.loads(text)}]}
    schema = fastavro.parse_schema(whole, named)
    _takes_room(schema, named, {}, 0)

    def read(data: bytes) -> bytes:
        record: Any = fastavro.schemaless_reader(source := io.BytesIO(data), schema, None)
        if source.tell() != len(data):
            raise ValueError("it is longer than its schema")
        return msgspec.json.encode(record["value"])

    return read


def _takes_room(schema: Any, named: dict[str, Any], known: dict[str, bool], depth: int) -> bool:
    """Whether each value has a byte at least. Raises where a few bytes could stand for any number of values."""
    if depth > MAX_NESTING:  # as a schema that contains itself is, whose records could overflow the reader's stack
        raise ValueError("it is nested too deeply")
    if isinstance(schema, str):
        if schema in named and schema not in known:
            known[schema] = _takes_room(named[schema], named, known, depth + 1)
        return known.get(schema, schema != "null")
    if isinstance(schema, list):
        return all(_takes_room(branch, named, known, depth + 1) or True for branch in schema)
    if (kind := schema["type"]) in ("record", "error", "array"):
        parts = [schema["items"]] if kind == "array" else [field["type"] for field in schema["fields"]]
        if not sum(_takes_room(part, named, known, depth + 1) for part in parts):
            raise ValueError("it has a record, or an array's item, with nothing in it")
        return True
    if kind == "map":
        return _takes_room(schema["values"], named, known, depth + 1) or True
    return bool(schema["size"]) if kind == "fixed" else kind == "enum" or _takes_room(kind, named, known, depth + 1)


def _protobuf(text: str, references: Sequence[Reference]) -> Reader:
    """Texts are in the registry's `serialized` format. A dependency that is missing matters only if it is used."""
    pool, added = descriptor_pool.DescriptorPool(), set[str]()
    for name in _WELL_KNOWN:
        file = importlib.import_module(f"google.protobuf.{name}_pb2").DESCRIPTOR
        added.add(pool.AddSerializedFile(file.serialized_pb).name)
    for name, own in (*references, ("offbeat/record.proto", text)):
        if name not in added:
            proto = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(own, validate=True))
            proto.name, proto.dependency[:] = name, [used for used in proto.dependency if used in added]
            pool.AddSerializedFile(proto.SerializeToString())
            added.add(name)

    def read(data: bytes) -> bytes:
        source, kinds, path = io.BytesIO(data), proto.message_type, [proto.package] if proto.package else []
        for place in [_count(source) for _ in range(min(_count(source), MAX_NESTING))] or [0]:
            path.append(kinds[place].name)
            kinds = kinds[place].nested_type
        message = message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(path))).FromString(source.read())
        # Otherwise a value of zero would be taken for no value.
        fields = json_format.MessageToDict(
            message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True, descriptor_pool=pool
        )
        return msgspec.json.encode(fields)

    return read


def _count(source: io.BytesIO) -> int:
    """The indexes that say which of a file's messages it is are written as Avro's numbers are."""
    number = fastavro.schemaless_reader(source, "int", None)
    if not isinstance(number, int) or number < 0:
        raise ValueError("a message's index is negative")
    return number
