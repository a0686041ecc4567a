"""An Engine's state as bytes.

A snapshot names its journal offset and holds nothing of the worker that wrote it. Windows are written back through
the store, so they take on a changed look-back or variable kind.
"""

import logging

import numpy as np

from offbeat.arrays import NEVER, owners
from offbeat.clocks import ROW, Row
from offbeat.engine import Engine
from offbeat.forecaster import Forecaster
from offbeat.packing import pack, unpack
from offbeat.scoring import PENDING
from offbeat.settings import Settings
from offbeat.store import CHANGE
from offbeat_connectors.readings import SET

log = logging.getLogger(__name__)


def dump(engine: Engine) -> bytes:
    slots = engine.entities.used()
    windows = engine.windows(slots)
    pending = [engine.scorer.pending.get(slot, np.empty(0, PENDING)) for slot in slots.tolist()]
    held = [row._replace(slot=place) for place, slot in enumerate(slots) for row in engine.clocks.held.get(slot, ())]
    header = {
        "offset": engine.offset,
        "began": engine.began,
        "tick_time": engine.tick_time,
        "next_record": engine.next_record,
        "horizons": engine.settings.forecast.horizons,
        "variables": engine.variables.names,
        "entities": list(engine.entities.slots),
        "faults": [
            (place, variable, *fault)
            for place, slot in enumerate(slots.tolist())
            for variable, fault in engine.witness.sensors.open.get(slot, {}).items()
        ],
    }
    arrays = {
        "entities": engine.entities.table[slots],
        "cells": windows.cells,
        "cell_counts": np.diff(windows.start),
        "pending": np.concatenate([np.empty(0, PENDING), *pending], dtype=PENDING),
        "pending_counts": np.array([len(rows) for rows in pending], np.int64),
        "held": np.array(held, ROW),
    }
    return pack("snapshot", header, arrays)


def load(data: bytes, settings: Settings, forecaster: Forecaster | None = None) -> Engine:
    header, arrays = unpack(data, "snapshot")
    engine = Engine(settings, forecaster, header["variables"])
    engine.offset, engine.began, engine.tick_time = header["offset"], header["began"], header["tick_time"]
    engine.next_record = header["next_record"]
    engine.entities.add(header["entities"])
    table = engine.entities.table
    table[:] = arrays["entities"]
    table["issued"] = NEVER  # it was another host's clock

    cells, slot = arrays["cells"], owners(arrays["cell_counts"])
    changes = np.empty(len(cells), CHANGE)
    changes["slot"], changes["clock"], changes["action"] = slot, table["clock"][slot], SET
    for column in ("time", "variable", "value"):
        changes[column] = cells[column]
    engine.store.write(changes)
    for row in arrays["held"].tolist():
        engine.clocks.hold(Row(*row))
    for place, variable, kind, start, value in header["faults"]:
        engine.witness.sensors.open.setdefault(place, {})[variable] = kind, start, value
    if tuple(header["horizons"]) == settings.forecast.horizons:
        parts = np.split(arrays["pending"], arrays["pending_counts"].cumsum()[:-1])
        engine.scorer.pending = {place: rows.copy() for place, rows in enumerate(parts) if len(rows)}
    else:
        log.info("forecast.horizons changed: windows are kept, and forecasts that awaited scoring are dropped")
    return engine
