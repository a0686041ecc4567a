"""Brings what earlier releases stored to today's format, in one step as it is opened. Nothing else knows of it."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from offbeat.base.archive import upgraded
from offbeat.base.arrays import NEVER, Records
from offbeat.engine.locations import Location
from offbeat.engine.merges import Merge, Rank
from offbeat.engine.parcels import BYTES, Parcel, encoded
from offbeat.engine.parts.readings import Clock
from offbeat.engine.stays import Close
from offbeat.engine.transfers import Answer, Transfer
from offbeat.monitoring.bias import BIAS
from offbeat.monitoring.scoring import PENDING
from offbeat.monitoring.sensors import FAULT
from offbeat.windows.ahead import AHEAD
from offbeat.windows.clocks import ROW
from offbeat.windows.entities import ENTITY, NEW_ENTITY
from offbeat.windows.grid import CELL
from offbeat.windows.memory_rows import FORMAT_4_MEMORY, upgraded_memory

Header = dict[str, Any]


class _Window4(msgspec.Struct):
    clocks: dict[str, int]
    variables: list[str] = []
    memory: bytes = b""
    inputs: bytes = b""
    cells: bytes = b""

    def parcel(self, location: Location | None = None) -> Parcel:
        habits = [tuple(self.clocks[field] for field in Clock.layout.names or ())]
        parts = {
            "entities": np.array(habits if self.clocks["clock"] != NEVER else [], Clock.layout),
            "locations": encoded(location),
            "memory": upgraded_memory(np.frombuffer(self.memory, FORMAT_4_MEMORY)),
            "inputs": np.frombuffer(self.inputs, CELL),
            "cells": np.frombuffer(self.cells, CELL),
        }
        return Parcel.of(self.clocks["clock"], self.variables, {}, parts)


class _Close4(msgspec.Struct):
    arrival: int
    earlier: int
    window: _Window4
    merged: tuple[_Window4, ...] = ()

    def close(self) -> Close:
        return Close(self.arrival, self.earlier, tuple(window.parcel() for window in (self.window, *self.merged)))


class _Stays4(msgspec.Struct):
    locations: dict[str, Location] = {}
    closes: dict[str, _Close4] = {}
    merges: dict[str, dict[str, Any]] = {}
    retractions: dict[str, Any] = {}


class _Transfer4(msgspec.Struct, tag="_Transfer"):
    window: _Window4
    location: Location | None
    rank: Rank
    passed: list[str]
    asks: bool = False
    closed: bool = False


class _Answer4(msgspec.Struct, tag="_Answer"):
    rank: Rank
    known_as: str


_DECODE = msgspec.msgpack.Decoder(Transfer | Answer | _Transfer4 | _Answer4).decode


def decode_transfer(data: bytes) -> Transfer | Answer:
    """Returns what an ABSORB row carries, whichever release journalled it."""
    message: Transfer | Answer | _Transfer4 | _Answer4 = _DECODE(data)
    if isinstance(message, _Transfer4):
        parcel = message.window.parcel(message.location)
        return Transfer(parcel, message.rank, message.passed, message.asks, message.closed)
    if isinstance(message, _Answer4):
        return Answer(message.rank, message.known_as)
    return message


def upgraded_snapshot(header: Header, arrays: Mapping[str, Records]) -> tuple[Header, Mapping[str, Records]]:
    if header["format"] < 4:
        header, arrays = _from_format_1(header, arrays)
    if header["format"] < 5:
        header, arrays = _from_format_4(header, arrays)
    return header, arrays


def _from_format_1(header: Header, arrays: Mapping[str, Records]) -> tuple[Header, dict[str, Records]]:
    """Adds, empty, what format 4 has besides."""
    layouts: dict[str, Any] = {
        "older": ROW,
        "inputs": CELL,
        "memory": FORMAT_4_MEMORY,
        "standing": PENDING,
        "biases": BIAS,
        "ahead": AHEAD,
        "ahead_owners": np.int64,
        "table": BYTES,
        "copied_entities": ENTITY,
        "copied_held": ROW,
        "copied_older": ROW,
        "copied_cells": CELL,
        "copied_cell_counts": np.int64,
    }
    added = {name: np.empty(0, layout) for name, layout in layouts.items()}
    for name in ("input_counts", "memory_counts", "standing_counts"):
        added[name] = np.zeros(len(header["entities"]), np.int64)
    added["stays"] = encoded({})
    return {"source_idle": {}, "reconciler": {}, "copies": [], "derivations": {}} | header, added | dict(arrays)


def _from_format_4(header: Header, stored: Mapping[str, Records]) -> tuple[Header, dict[str, Records]]:
    """Gives each part its arrays. Some were in the header, and some together in `stays`."""
    arrays = dict(stored)
    for name in ("cell", "input", "copied_cell"):
        arrays[f"{name}s_counts"] = arrays.pop(f"{name}_counts")
    for name in ("entities", "copied_entities"):
        arrays[name] = upgraded(arrays[name], ENTITY, np.full(len(arrays[name]), NEW_ENTITY))
    arrays["memory"] = upgraded_memory(arrays["memory"])
    arrays["faults"] = np.array(list(map(tuple, header["faults"])), FAULT)
    stays = msgspec.msgpack.decode(arrays.pop("stays").tobytes(), type=_Stays4)
    plain = {
        "names": header["entities"],
        "copied_names": header["copies"],
        "reconciler": header["reconciler"],
        "open_alerts": header["alerts"],
        "locations": stays.locations,
        "closes": {name: close.close() for name, close in stays.closes.items()},
        "merges": {name: Merge(heard=merge["used"], **merge) for name, merge in stays.merges.items()},
        "retractions": stays.retractions,
        "began": {},
        "reopenings": {},
        "former_names": {},
    }
    return header, arrays | {name: encoded(value) for name, value in plain.items()}
