"""Which schema a record names: by an id or a GUID, before its bytes or in a header."""

from uuid import UUID

from offbeat_connectors.log.interface import Record

HEADER = "__value_schema_id"
_ID_BYTES = {b"\0": 5, b"\1": 17}  # with the magic byte


def split(record: Record) -> tuple[str, bytes] | None:
    """Its schema's path in the registry, and the rest of it. None if it has no such framing."""
    if (data := record.value) is None:
        return None
    for name, header in record.headers:
        if name == HEADER and header:
            data = header + data
            break
    if len(data) < (length := _ID_BYTES.get(data[:1], len(data) + 1)):
        return None
    schema = f"ids/{int.from_bytes(data[1:5])}" if length == 5 else f"guids/{UUID(bytes=data[1:17])}"
    return f"schemas/{schema}", data[length:]
