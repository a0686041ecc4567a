"""An Engine's state as bytes.

A snapshot names its journal offset and holds nothing of the worker that wrote it. Its header is of the whole partition,
and its arrays are what each of the `parts` froze. Those take on changed settings as they are loaded.
"""

import logging
from collections.abc import Callable, Mapping

from offbeat.base.archive import Pieces, pack_in_place, unpack
from offbeat.base.errors import StateError
from offbeat.engine.engine import Engine
from offbeat.engine.parts.part import Stored
from offbeat.engine.repeats import Repeats
from offbeat.engine.revisions import Revision, derivations_of, terms_of
from offbeat.engine.upgrade import upgraded_snapshot
from offbeat.forecasting.forecaster import Forecaster
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.journal import packed, unpacked
from offbeat.intake.units import same_unit
from offbeat.settings import Settings

log = logging.getLogger(__name__)


def dump(engine: Engine) -> bytes:
    return b"".join(freeze(engine)())


def freeze(engine: Engine) -> Callable[[], Pieces]:
    """Fixes the state as it is now. What it returns packs that, on any thread, while the Engine goes on."""
    settings = engine.settings
    header = {
        "offset": engine.offset,
        "began": engine.began,
        "ticker": [engine.ticker.last, engine.ticker.behind_since],
        "accepted": engine.accepted,
        "next_record": dict(engine.repeats.next_record),
        "source_idle": dict(engine.repeats.idle),
        "variables": list(engine.variables.names),
        "terms": terms_of(settings),
        "derivations": derivations_of(settings),
        "units": {name: variable.unit for name, variable in settings.variables.items() if variable.unit},
    }
    table = {"table": packed(engine.outside.table.rows)}
    parts = engine.state.freeze()
    return lambda: pack_in_place("snapshot", header, {**table, **parts()})


def load(data: bytes, settings: Settings, forecaster: Forecaster | None = None) -> Engine:
    """Returns the Engine that a snapshot holds. What changed settings have outdated is left out, with a notice."""
    header, arrays = upgraded_snapshot(*unpack(data, "snapshot"))
    _check_units(header["units"], settings)
    engine = Engine(settings, forecaster, header["variables"])
    engine.offset = header["offset"]
    engine.began = header["began"]
    engine.accepted = header["accepted"]
    engine.ticker.last, engine.ticker.behind_since = header["ticker"]
    engine.repeats = Repeats(header["next_record"], header["source_idle"])
    if settings.entities.table and len(table := arrays["table"]):
        engine.outside.table = EntityTable(unpacked(table.tobytes()))
    revision = Revision(settings, header["terms"], header["derivations"])
    engine.state.load(Stored(arrays, revision))
    engine.agenda.note(engine.entities.used())
    if revision.changed:
        log.info(
            "%s changed: windows were rebuilt with %d of %d readings, and %d of %d forecasts still await scoring",
            ", ".join(revision.changed),
            len(engine.store),
            arrays["cells_counts"].sum(),
            len(engine.scorer.pending.of(engine.entities.used())[0]),
            arrays["pending_counts"].sum(),
        )
    return engine


def _check_units(stored: Mapping[str, str], settings: Settings) -> None:
    for name, unit in stored.items():
        if name in settings.variables and not same_unit(unit, settings.variables[name].unit):
            raise StateError(
                f'stored readings of {name} are in "{unit}"; keep that unit, or give the variable a new name'
            )
