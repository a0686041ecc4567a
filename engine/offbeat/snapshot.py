"""An Engine's state as bytes.

A snapshot names its journal offset and holds nothing of the worker that wrote it. Windows are written back through
the store, so they take on changed settings.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from offbeat.base.archive import Pieces, pack_in_place, unpack, upgraded
from offbeat.base.arrays import NEVER, Flags, Ints, Records, owners
from offbeat.base.episodes import Episode
from offbeat.base.errors import StateError
from offbeat.engine.engine import Engine
from offbeat.engine.repeats import Repeats
from offbeat.forecasting.forecaster import Forecaster
from offbeat.intake.normaliser import Normaliser
from offbeat.intake.units import same_unit
from offbeat.settings import Settings
from offbeat.windows.clocks import ROW, Row
from offbeat.windows.entities import ENTITY
from offbeat.windows.store import CHANGE
from offbeat_connectors.readings import SET

log = logging.getLogger(__name__)
SHELVES = ("pending", "standing")


def _terms(settings: Settings) -> dict[str, Any]:
    """The settings that the state depends on."""
    return {
        "forecast.lookback": settings.forecast.lookback,
        "forecast.horizons": list(settings.forecast.horizons),
        "input.only_declared": settings.input.only_declared,
        "limits.entity_readings": settings.limits.entity_readings,
    } | {
        f"variables.{name}": table.model_dump_json(
            exclude_defaults=True, include={"kind", "range", "missing", "no_signal", "max_rate"}
        )
        for name, table in settings.variables.items()
    }


def dump(engine: Engine) -> bytes:
    return b"".join(freeze(engine)())


def freeze(engine: Engine) -> Callable[[], Pieces]:
    """Copies the state, so that it can be packed on another thread while the Engine goes on."""
    slots = engine.entities.used()
    places = np.zeros(len(engine.entities.names), np.int64)
    places[slots] = np.arange(len(slots))
    held = [row._replace(slot=places[slot]) for slot, rows in engine.clocks.held.items() for row in rows]
    older = engine.clocks.older.copy()
    older["slot"] = places[older["slot"]]
    header = {
        "offset": engine.offset,
        "began": engine.began,
        "ticker": [engine.ticker.last, engine.ticker.behind_since],
        "accepted": engine.accepted,
        "next_record": dict(engine.repeats.next_record),
        "source_idle": dict(engine.repeats.idle),
        "reconciler": engine.reconciler.dump(),
        "terms": _terms(engine.settings),
        "units": {name: own.unit for name, own in engine.settings.variables.items() if own.unit},
        "variables": list(engine.variables.names),
        "entities": list(engine.entities.slots),
        "alerts": [vars(episode) for episode in engine.alerts.opened()],
        "faults": [
            (int(places[slot]), variable, *fault)
            for slot, faults in engine.collector.sensors.open.items()
            for variable, fault in faults.items()
        ],
    }
    arrays = {
        "entities": engine.entities.table.take(slots),
        "held": np.array(held, ROW),
        "older": older,
    }
    arrays["cells"], arrays["cell_counts"] = engine.store.dump(slots)
    arrays["memory"], arrays["memory_counts"] = engine.store.memory.dump(slots)
    for name in SHELVES:
        arrays[name], arrays[f"{name}_counts"] = getattr(engine.scorer, name).of(slots)
    return partial(pack_in_place, "snapshot", header, arrays)


def load(data: bytes, settings: Settings, forecaster: Forecaster | None = None) -> Engine:
    """What changed settings have outdated is left out, with a notice."""
    header, arrays = unpack(data, "snapshot")
    for name, unit in header["units"].items():
        if name in settings.variables and not same_unit(unit, settings.variables[name].unit):
            raise StateError(
                f'stored readings of {name} are in "{unit}"; keep that unit, or give the variable a new name'
            )
    engine = Engine(settings, forecaster, header["variables"])
    engine.offset, engine.began, engine.accepted = header["offset"], header["began"], header["accepted"]
    engine.ticker.last, engine.ticker.behind_since = header["ticker"]
    engine.repeats = Repeats(header["next_record"], header.get("source_idle", {}))
    engine.reconciler.load(header.get("reconciler", {}))
    engine.entities.add(header["entities"])
    engine.entities.table[:] = upgraded(arrays["entities"], ENTITY, engine.entities.table)
    engine.entities.table["issued"] = NEVER  # it was another host's clock
    engine.alerts.adopt_published(Episode(**fields) for fields in header["alerts"])
    engine.clocks.older = arrays.get("older", engine.clocks.older)
    for row in arrays["held"].tolist():
        engine.clocks.hold(Row(*row))
    for place, variable, kind, start, value in header["faults"]:
        engine.collector.sensors.open.setdefault(place, {})[variable] = kind, start, value

    then, now = header["terms"], _terms(settings)
    # Idleness is counted in ticks, whose length follows the look-back.
    engine.entities.table["idle"] = engine.entities.table["idle"] * (
        then["forecast.lookback"] / now["forecast.lookback"]
    )
    changed = sorted(key for key in then.keys() | now.keys() if then.get(key) != now.get(key))
    outdated = [f"variables.{name}" in changed for name in engine.variables.names]
    numbers = np.where(outdated, -1, np.arange(len(outdated)))
    if "memory" in arrays and settings.forecast.remembered:
        engine.store.memory.load(arrays["memory"], arrays["memory_counts"])
        engine.store.memory.renumber(numbers)
    readings = _restore_windows(engine, arrays, recheck=bool(changed))
    forecasts = _restore_pending(engine, arrays, changed, numbers)
    if engine.alerts.rules:  # the rules and the model may both be new
        engine.recount_alerts(engine.entities.used(), opening=False)
        engine.note_read(arrays["cells"]["variable"])
        engine.judge_again()
    if changed:
        log.info(
            "%s changed: windows were rebuilt with %d of %d readings, and %d of %d forecasts still await scoring",
            ", ".join(changed),
            *(len(engine.store), readings, len(engine.scorer.pending.of(engine.entities.used())[0]), forecasts),
        )
    return engine


def _restore_windows(engine: Engine, arrays: Mapping[str, Records], *, recheck: bool) -> int:
    cells, slot = arrays["cells"], owners(arrays["cell_counts"])
    changes = np.zeros(len(cells), CHANGE)
    changes["slot"], changes["action"] = slot, SET
    # With no clock, every cell stays. Under changed settings, those that are too old now must go.
    changes["clock"] = engine.entities.table["clock"][slot] if recheck else NEVER
    changes["before"] = changes["clock"] + recheck
    for column in ("time", "variable", "value"):
        changes[column] = cells[column]
    engine.store.reserve(arrays["cell_counts"])
    engine.store.write(changes.compress(_still_valid(engine, cells)) if recheck else changes)
    return len(cells)


def _still_valid(engine: Engine, cells: Records) -> Flags:
    """Which readings Intake would accept today. They are in their variables' units already."""
    names = engine.variables.names
    units = list(map(engine.variables.unit, names))
    spelt, unit = (pl.Series(texts, dtype=pl.String).gather(cells["variable"].copy()) for texts in (names, units))
    found = Normaliser(engine.settings).understand(spelt, cells["value"].copy(), unit)
    return ~(found.ignored | found.missing | found.no_signal | found.outside)


def _restore_pending(engine: Engine, arrays: Mapping[str, Records], changed: list[str], numbers: Ints) -> int:
    if not any(key.startswith("forecast.") for key in changed):
        for name in filter(arrays.__contains__, SHELVES):
            getattr(engine.scorer, name).keep(engine.entities.used(), arrays[name], arrays[f"{name}_counts"])
    if changed:
        engine.scorer.renumber(numbers)
    return len(arrays["pending"])
