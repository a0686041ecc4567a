"""Byte strings of any length as a run of Kafka-sized records, and back."""

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, starmap

CHUNK_BYTES = 512 * 1024
MAX_OPEN_RUNS = 64  # beyond this, the oldest was cut short by a crash
_HEAD = struct.Struct(">16sII")  # digest of the whole, this chunk's place, number of chunks


def _digest(*pieces: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()[:16]


def split(*pieces: bytes | memoryview) -> Iterator[bytes]:
    """Of the pieces end to end. The checksum is taken now, and each chunk is copied only when it is asked for."""
    edges, digest = [0, *accumulate(map(len, pieces))], _digest(*pieces)
    starts = range(0, max(edges[-1], 1), CHUNK_BYTES)

    def chunk(place: int, start: int) -> bytes:
        parts = (
            memoryview(piece)[max(start - edge, 0) : max(start + CHUNK_BYTES - edge, 0)]
            for piece, edge in zip(pieces, edges, strict=False)
        )
        return b"".join([_HEAD.pack(digest, place, len(starts)), *parts])

    return starmap(chunk, enumerate(starts))


def place_of(record: bytes) -> int:
    """How many chunks of its run come before this one."""
    return int(_HEAD.unpack_from(record)[1]) if len(record) >= _HEAD.size else 0


@dataclass
class Joiner:
    """Chunks of different writers may interleave. A run that is cut short or damaged never comes out."""

    _runs: dict[bytes, tuple[int, dict[int, bytes]]] = field(default_factory=dict)

    def add(self, offset: int, record: bytes) -> tuple[int, bytes] | None:
        """The offset of its first chunk and the whole, if `record` completes one."""
        if len(record) < _HEAD.size:
            return None
        digest, place, count = _HEAD.unpack_from(record)
        first, parts = self._runs.setdefault(digest, (offset, {}))
        parts[place] = record[_HEAD.size :]
        if len(self._runs) > MAX_OPEN_RUNS:
            del self._runs[next(iter(self._runs))]
        if len(parts) < count:
            return None
        del self._runs[digest]
        data = b"".join(parts[place] for place in sorted(parts))
        return (first, data) if _digest(data) == digest else None
