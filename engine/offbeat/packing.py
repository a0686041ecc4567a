"""The one container for everything stored: a JSON header and NumPy arrays in an .npz archive, with no pickles."""

import io
import json
from collections.abc import Mapping
from typing import Any
from zipfile import BadZipFile

import numpy as np

from offbeat.arrays import Records
from offbeat.errors import StateError

FORMAT = 1


def pack(kind: str, header: Mapping[str, Any], arrays: Mapping[str, Records | bytes]) -> bytes:
    everything = {**arrays, "header": json.dumps({**header, "kind": kind, "format": FORMAT}).encode()}
    named: dict[str, Any] = {
        name: np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        for name, value in everything.items()
    }
    buffer = io.BytesIO()
    np.savez(buffer, **named)
    return buffer.getvalue()


def unpack(data: bytes, *kinds: str) -> tuple[dict[str, Any], Mapping[str, Records]]:
    """Arrays are read when first asked for. Bytes come back as arrays of uint8."""
    try:
        arrays = np.load(io.BytesIO(data))
        header = json.loads(arrays["header"].tobytes())
    except (ValueError, KeyError, EOFError, BadZipFile):
        header = {}
    if header.get("kind") not in kinds:
        raise StateError(f"a stored {kinds[0]} is damaged, or was not written by Offbeat")
    if header["format"] > FORMAT:
        kind, newer = header["kind"], header["format"]
        raise StateError(f"a stored {kind} has format {newer}, newer than this Offbeat; upgrade Offbeat")
    return header, arrays
