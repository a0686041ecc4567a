"""Array types, and helpers for ragged data held as flat arrays with offsets."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Records = NDArray[Any]  # a structured array
Record = Any  # one of its items, as compiled code is given it

# Microseconds: before every real time, and far enough from the int64 limit to subtract from.
NEVER = -(2**62)
FOREVER = -NEVER

Item = TypeVar("Item", bound=np.generic)


def offsets(lengths: Ints) -> Ints:
    """Where each run starts, then where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths)])


def owners(lengths: Ints) -> Ints:
    """The run that each item belongs to."""
    return np.repeat(np.arange(len(lengths)), lengths)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The indices start to start + length, for each pair in turn."""
    return np.arange(lengths.sum()) + np.repeat(starts - offsets(lengths)[:-1], lengths)


def joined(parts: Iterable[Records], layout: np.dtype[Any]) -> Records:
    """Contiguous arrays of one layout, end to end. NumPy would work through their fields one at a time."""
    return np.concatenate([np.empty(0, np.uint8), *(part.view(np.uint8) for part in parts)]).view(layout)


@dataclass(frozen=True)
class Ragged:
    """Runs of records. Run r is `rows[start[r] : start[r + 1]]`."""

    start: Ints
    rows: Records

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        lengths = np.concatenate([np.diff(part.start) for part in parts])
        return cls(offsets(lengths), joined([part.rows for part in parts], parts[0].rows.dtype))

    def take(self, chosen: Ints) -> Self:
        lengths = np.diff(self.start)[chosen]
        return type(self)(offsets(lengths), self.rows.take(ranges(self.start[chosen], lengths)))

    def emptied(self, chosen: Flags) -> Self:
        """The same runs, with no rows in the chosen ones."""
        lengths = np.diff(self.start)
        return type(self)(offsets(lengths * ~chosen), self.rows.compress(~chosen.repeat(lengths)))

    def owners(self) -> Ints:
        return owners(np.diff(self.start))


def key_of(name: str) -> int:
    """A hash, which stands for a name in arrays and in training data."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def keys_of(names: Sequence[str]) -> Ints:
    keys = {name: key_of(name) for name in dict.fromkeys(names)}
    return np.fromiter(map(keys.__getitem__, names), np.int64, len(names))


def places_in(ordered: Ints, wanted: Ints) -> Ints:
    """Where each is among distinct items in ascending order, or -1."""
    if not len(ordered):
        return np.full(wanted.shape, -1)
    place = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[place] == wanted, place, -1)


def with_room(array: NDArray[Item], size: int) -> NDArray[Item]:
    """`array`, or a zero-filled longer copy if it has fewer than `size` items."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.zeros((max(size - len(array), len(array)), *array.shape[1:]), array.dtype)])
