"""An Engine's state as bytes.

A snapshot names its journal offset and holds nothing of the worker that wrote it. Windows are written back through
the store, so they take on changed settings.
"""

import logging
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import msgspec
import numpy as np
import polars as pl

from offbeat.alerts.upgrade import upgraded_alerts
from offbeat.base.archive import Pieces, pack_in_place, unpack, upgraded
from offbeat.base.arrays import NEVER, Flags, Ints, Records, joined, owners
from offbeat.base.episodes import Episode
from offbeat.base.errors import StateError
from offbeat.engine.engine import Engine
from offbeat.engine.outside import Copies
from offbeat.engine.repeats import Repeats
from offbeat.engine.stays import StayRecords
from offbeat.forecasting.forecaster import Forecaster
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.journal import packed, unpacked
from offbeat.intake.normaliser import Normaliser
from offbeat.intake.units import same_unit
from offbeat.settings import Settings
from offbeat.windows.ahead import AHEAD
from offbeat.windows.clocks import ROW, Row
from offbeat.windows.entities import ENTITY
from offbeat.windows.frozen import FrozenCells
from offbeat.windows.memory import upgraded_memory
from offbeat.windows.store import WindowStore, as_changes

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
            exclude_defaults=True,
            include={"kind", "range", "missing", "no_signal", "max_rate", "derive", "over", "max_age"},
        )
        for name, table in settings.variables.items()
    }


def dump(engine: Engine) -> bytes:
    return b"".join(freeze(engine)())


def freeze(engine: Engine) -> Callable[[], Pieces]:
    """The state as it is now, to be packed on another thread while the Engine goes on."""
    slots, (places, arrays) = engine.entities.used(), _freeze_clocks(engine)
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
        "copies": list(engine.outside.copies.entities.slots),
        "derivations": _derivations(engine),
        "faults": [
            (int(places[slot]), variable, *fault)
            for slot, faults in engine.collector.sensors.open.items()
            for variable, fault in faults.items()
        ],
    }
    arrays |= {f"copied_{name}": array for name, array in _freeze_clocks(engine.outside.copies)[1].items()}
    stores = {
        "cell": engine.store.freeze(slots),
        "copied_cell": engine.outside.copies.store.freeze(engine.outside.copies.entities.used()),
        "input": engine.deriver.store.freeze(slots),
    }
    arrays["biases"] = engine.collector.biases.rows.copy()
    arrays["biases"]["slot"], ahead = places[arrays["biases"]["slot"]], engine.outside.ahead
    arrays["ahead"] = joined(ahead.issues.values(), AHEAD)
    arrays["ahead_owners"] = np.array(
        [(key, len(rows), ahead.idle[key]) for key, rows in ahead.issues.items()], np.int64
    )
    arrays["table"] = np.frombuffer(packed(engine.outside.table.rows), np.uint8)
    arrays["memory"], arrays["memory_counts"] = engine.store.memory.dump(slots)
    for name in SHELVES:
        arrays[name], arrays[f"{name}_counts"] = getattr(engine.scorer, name).of(slots)
    arrays["alerts"] = np.frombuffer(engine.alerts.dump(), np.uint8)
    stays = copy(engine.stays.records)
    return lambda: pack_in_place(
        "snapshot", header, arrays | _thawed(stores) | {"stays": msgspec.msgpack.encode(stays)}
    )


def _thawed(stores: Mapping[str, FrozenCells]) -> dict[str, Records]:
    cells = {f"{name}s": frozen.cells() for name, frozen in stores.items()}
    return cells | {f"{name}_counts": frozen.sizes for name, frozen in stores.items()}


def _derivations(engine: Engine) -> dict[str, str]:
    return {own.variable: repr(own) for own in engine.deriver.derivations}


def _freeze_clocks(holder: Engine | Copies) -> tuple[Ints, dict[str, Records]]:
    """Each slot's place among those stored, and the arrays."""
    slots, places = holder.entities.used(), np.zeros(len(holder.entities.names), np.int64)
    places[slots] = np.arange(len(slots))
    held = [row._replace(slot=places[slot]) for slot, rows in holder.clocks.held.items() for row in rows]
    arrays = {
        "entities": holder.entities.table.take(slots),
        "held": np.array(held, ROW),
        "older": holder.clocks.older.copy(),
    }
    arrays["older"]["slot"] = places[arrays["older"]["slot"]]
    return places, arrays


def _restore_clocks(holder: Engine | Copies, names: list[str], arrays: Mapping[str, Records], prefix: str = "") -> None:
    holder.entities.add(names)
    holder.entities.table[:] = upgraded(arrays[f"{prefix}entities"], ENTITY, holder.entities.table)
    holder.entities.table["issued"] = NEVER  # it was another host's clock
    holder.clocks.older = arrays.get(f"{prefix}older", holder.clocks.older)
    for row in arrays[f"{prefix}held"].tolist():
        holder.clocks.hold(Row(*row))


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
    _restore_clocks(engine, header["entities"], arrays)
    if "stays" in arrays:
        engine.stays.records = msgspec.msgpack.decode(arrays["stays"].tobytes(), type=StayRecords)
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
        engine.store.memory.load(upgraded_memory(arrays["memory"]), arrays["memory_counts"])
        engine.store.memory.renumber(numbers)
    readings = _restore_windows(engine, arrays, header.get("derivations", {}), recheck=bool(changed))
    if "table" in arrays:
        _restore_outside(engine, header["copies"], arrays, numbers)
    forecasts = _restore_pending(engine, arrays, changed, numbers)
    engine.agenda.note(engine.entities.used())
    _restore_alerts(engine, header, arrays)
    if changed:
        log.info(
            "%s changed: windows were rebuilt with %d of %d readings, and %d of %d forecasts still await scoring",
            ", ".join(changed),
            *(len(engine.store), readings, len(engine.scorer.pending.of(engine.entities.used())[0]), forecasts),
        )
    return engine


def _restore_alerts(engine: Engine, header: Mapping[str, Any], arrays: Mapping[str, Records]) -> None:
    alerts = engine.alerts
    alerts.table = engine.outside.table
    alerts.offset = engine.offset
    now = int(engine.entities.table["arrived"].max(initial=engine.ticker.last))
    if "alerts" in arrays:
        engine.start_rules(alerts.load(arrays["alerts"].tobytes(), now), now)
    else:  # before format 5, only the open alerts were stored
        engine.start_rules(list(alerts.rules), now)
        stored = [Episode(**fields) for fields in header["alerts"]]
        alerts.adopt(upgraded_alerts(stored, alerts, engine.entities, engine.offset))


def _fill(store: WindowStore, changes: Records, slots: int) -> None:
    store.reserve(np.bincount(changes["slot"], minlength=slots))
    store.write(changes)


def _as_changes(cells: Records, counts: Ints) -> Records:
    return as_changes(cells, owners(counts))


def _restore_windows(engine: Engine, arrays: Mapping[str, Records], derived: dict[str, str], *, recheck: bool) -> int:
    """`derived` is what `_derivations` gave then."""
    cells, slots, now = arrays["cells"], len(engine.entities), _derivations(engine)
    changes = _as_changes(cells, arrays["cell_counts"])
    inputs = _as_changes(arrays["inputs"], arrays["input_counts"]) if "inputs" in arrays else changes[:0]
    if derived != now:
        old = engine.variables.find(list(derived))
        changes, inputs = (part.compress(~np.isin(part["variable"], old)) for part in (changes, inputs))
    if recheck or derived != now:  # those that are too old now must go
        changes["clock"] = engine.entities.table["clock"][changes["slot"]]
        changes["before"] = changes["clock"] + 1
        changes = changes.compress(_still_valid(engine, changes))
    _fill(engine.deriver.store, inputs, slots)
    _fill(engine.store, changes if derived == now else engine.deriver.expand(changes), slots)
    engine.deriver.resume()
    return len(cells)


def _restore_outside(engine: Engine, copied: list[str], arrays: Mapping[str, Records], numbers: Ints) -> None:
    outside, settings = engine.outside, engine.settings
    if settings.entities.table:
        outside.table = EntityTable(unpacked(arrays["table"].tobytes()))
    if settings.neighbours:
        _restore_clocks(outside.copies, copied, arrays, "copied_")
        _fill(outside.copies.store, _as_changes(arrays["copied_cells"], arrays["copied_cell_counts"]), len(copied))
    rows, first = arrays["ahead"], 0
    for key, count, idle in arrays["ahead_owners"].tolist():
        outside.ahead.issues[key], outside.ahead.idle[key] = rows[first : (first := first + count)].copy(), idle
    outside.ahead.renumber(np.where(engine.variables.ahead, np.arange(len(numbers)), -1))
    biases = engine.collector.biases
    biases.load(arrays["biases"])
    engine.collector.sensors.changes += biases.drop(
        numbers[:0], numbers if outside.in_use else np.full_like(numbers, -1)
    )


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
