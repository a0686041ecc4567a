"""Array types, and helpers for ragged data held as flat arrays with offsets."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Records = NDArray[Any]  # a structured array
Record = Any  # one of its items, as compiled code is given it

# Microseconds: before every real time, and far enough from the int64 limit to subtract from.
NEVER = -(2**62)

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


def with_room(array: NDArray[Item], size: int) -> NDArray[Item]:
    """`array`, or a zero-filled longer copy if it has fewer than `size` items."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.zeros((max(size - len(array), len(array)), *array.shape[1:]), array.dtype)])
