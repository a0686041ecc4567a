"""The one container for everything stored: a JSON header and NumPy arrays in an .npz archive, with no pickles."""

import io
import json
from collections.abc import Mapping
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

from offbeat.base.arrays import Records
from offbeat.base.errors import StateError

FORMAT = 5
Pieces = list[bytes | memoryview]  # which make a whole when joined


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self.pieces: Pieces = []

    def write(self, piece: Any) -> int:
        self.pieces.append(piece)
        return len(piece)


def pack(kind: str, header: Mapping[str, Any], arrays: Mapping[str, Records | bytes]) -> bytes:
    return b"".join(pack_in_place(kind, header, arrays))


def pack_in_place(kind: str, header: Mapping[str, Any], arrays: Mapping[str, Records | bytes]) -> Pieces:
    """With views of the arrays.

    np.savez copies them under the interpreter's lock, which stalls forecasts. For 100 MB of windows it takes 106 ms and
    116 MB more memory, and this takes 18 ms and none.
    """
    everything = {**arrays, "header": json.dumps({**header, "kind": kind, "format": FORMAT}).encode()}
    with ZipFile(sink := _Sink(), "w") as archive:
        for name, value in everything.items():
            array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.require(value, requirements="C")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array_header_1_0(member, header_data_from_array_1_0(array))
                member.write(array.reshape(-1).view(np.uint8).data)
    return sink.pieces


def upgraded(stored: Records, layout: np.dtype[Any], blank: Records | None = None) -> Records:
    """In today's layout. Fields that an earlier format lacked are as in `blank`, or zero."""
    if stored.dtype == layout:
        return stored
    rows = np.zeros(stored.shape, layout) if blank is None else blank.copy()
    for name in stored.dtype.names or ():
        rows[name] = stored[name]
    return rows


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
