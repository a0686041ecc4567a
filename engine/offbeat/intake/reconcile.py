"""Judges a reading against what its entity has sent before: who it is of, its unit, and whether it was corrected.

Each entity is judged by its own past alone. An Engine keeps this with its windows, and a file command for its file.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import msgspec
import polars as pl

from offbeat.base.arrays import NEVER
from offbeat.base.durations import HOUR
from offbeat.intake.journal import NOTES
from offbeat.intake.units import conversion
from offbeat.intake.visits import Visits
from offbeat_connectors.dialect import folded
from offbeat_connectors.readings import CLOSE, MERGE, NAMESAKE, OR, REOPEN, SET, Fault
from offbeat_connectors.visits import Authority, visit_note

MAX_CORRECTIONS = 256  # per entity; the oldest is forgotten
# Each of a monitor's messages says again that two record numbers are one patient's. Few of those need to be passed on.
ALIAS_RENEWED_AFTER = HOUR
_SAID_BEFORE = "said_before"  # in place of a reason, for such a row: it is neither kept nor rejected
Sorted = tuple[pl.DataFrame, pl.DataFrame]  # the readings kept, and those rejected, with `reason`


class _Past(msgspec.Struct, omit_defaults=True):
    authority: str | None = None
    units: dict[str, str] = {}  # in which each series began
    newest: dict[str, tuple[int, float | None, str]] = {}  # each variable's time, value and channel
    corrections: dict[str, int] = {}  # the highest revision, by time and variable. A close may be undone, so they stay.
    visits: Visits | None = None
    alias_of: tuple[str, int] | None = None  # the patient's first record number, and when that was last passed on

    def last_reading(self) -> int:
        return max((time for time, _, _ in self.newest.values()), default=NEVER)


@dataclass
class Reconciler:
    max_entities: int
    max_variables: int
    _entities: dict[str, _Past] = field(default_factory=dict)
    _namesakes: dict[str, list[str]] = field(default_factory=dict)  # those of `_entities`, by their plain id

    def reconcile(self, readings: pl.DataFrame) -> Sorted:
        kept, outdated = self.by_provenance(readings)
        kept, refused = self._by_unit(kept)
        return kept, pl.concat([outdated, refused]) if len(refused) else outdated

    def by_provenance(self, readings: pl.DataFrame) -> Sorted:
        """Parts namesakes. Rejects another visit's event, and a reading that was corrected or came on two channels."""
        noted = [pl.col(name).is_not_null() for name in ("revision", "authority", "visit") if name in readings.columns]
        places = readings.select(
            pl.any_horizontal(*noted, pl.col("action").is_between(CLOSE, REOPEN)).arg_true()
        ).to_series()
        absent = {name: pl.lit(None) for name in NOTES if name not in readings.columns}
        columns = (
            "entity",
            pl.col("time").to_physical(),
            "variable",
            "value",
            "action",
            "revision",
            "channel",
            "authority",
            "detail",
            "visit",
        )
        judged = [self._judge(*row) for row in readings[places].with_columns(**absent).select(columns).iter_rows()]
        reasons = pl.repeat(None, len(readings), dtype=pl.String, eager=True)
        if judged:
            names, own = (pl.Series(column, dtype=pl.String) for column in zip(*judged, strict=True))
            readings, reasons = (
                readings.with_columns(readings["entity"].clone().scatter(places, names)),
                reasons.scatter(places, own),
            )
        return _sorted(readings, reasons)

    def keep(self, entities: Collection[str]) -> None:
        self._use({name: past for name, past in self._entities.items() if name in entities})

    def forget(self, entities: Collection[str]) -> None:
        self.keep(self._entities.keys() - set(entities))

    def units(self, entity: str) -> dict[str, str]:
        """Returns the units of an entity's series whose variables declare none, as they are shown."""
        past = self._entities.get(entity)
        return {name: unit.partition(OR)[0] for name, unit in past.units.items()} if past else {}

    def stated_units(self, entity: str) -> dict[str, str]:
        """Returns the same units as their readings stated them."""
        past = self._entities.get(entity)
        return dict(past.units) if past else {}

    def stated_unit(self, entity: str, variable: str) -> str | None:
        past = self._entities.get(entity)
        return past.units.get(variable) if past else None

    def join_units(self, entity: str, units: Mapping[str, str]) -> dict[str, tuple[float, float] | None]:
        """Takes the units of series that join an entity. A series that the entity has already keeps its unit.

        Returns, for each variable whose unit differs, the factor and the offset that convert it, or None.
        """
        firsts = {variable: self._first_unit(entity, variable, unit) for variable, unit in units.items()}
        return {name: conversion(units[name], first) for name, first in firsts.items() if _differ(units[name], first)}

    def corrections(self, entity: str) -> dict[str, int]:
        past = self._entities.get(entity)
        return dict(past.corrections) if past else {}

    def join_corrections(self, entity: str, corrections: Mapping[str, int]) -> None:
        past = self._past(entity)
        joined = {**corrections, **past.corrections}
        past.corrections = dict(list(joined.items())[-MAX_CORRECTIONS:])

    def first_holder(self, name: str) -> str | None:
        """The plain id, if `name` adds the authority of the entity that has that."""
        entity, _, authority = name.partition(NAMESAKE)
        if not authority or name in self._entities:
            return None
        known = self._authority(entity)
        return entity if authority == known.universal_id or known.is_same(Authority(authority, "")) else None

    def __bool__(self) -> bool:
        return bool(self._entities)

    def dump(self) -> bytes:
        return msgspec.msgpack.encode(self._entities)

    def load(self, data: bytes) -> None:
        self._use(msgspec.msgpack.decode(data, type=dict[str, _Past]))

    def _past(self, entity: str) -> _Past:
        """Past the limit on entities, whose readings are rejected anyway, nothing is remembered."""
        if (past := self._entities.get(entity)) is None:
            past = _Past()
            if len(self._entities) < 2 * self.max_entities:
                self._entities[entity] = past
        return past

    def _judge(
        self,
        entity: str,
        time: int,
        variable: str,
        value: float | None,
        action: int,
        revision: int | None,
        channel: str | None,
        authority: str | None,
        detail: str | None,
        visit: str | None,
    ) -> tuple[str, str | None]:
        """The entity's name, and any reason to reject the reading."""
        entity = self._identify(entity, authority) if authority else entity
        if action >= CLOSE:
            return entity, self._judge_event(entity, time, action, detail, visit)
        if revision is None:
            return entity, None
        past, cell = self._past(entity), f"{time} {variable}"
        if visit and (note := visit_note(visit)).number:
            past.visits = past.visits or Visits()
            past.visits.see_reading(note.number, note.care, time, past.last_reading)
        if revision < past.corrections.get(cell, 0):
            return entity, "superseded"
        then, other_value, other_channel = past.newest.get(variable, (None, None, None))
        if revision % 2:
            past.corrections.pop(cell, None)
            past.corrections[cell] = revision
            if len(past.corrections) > MAX_CORRECTIONS:
                del past.corrections[next(iter(past.corrections))]
        elif then == time and other_value not in (None, value) and other_channel != channel and action == SET:
            return entity, Fault.TWO_CHANNELS
        if channel is not None and (time >= then if then is not None else len(past.newest) < self.max_variables):
            past.newest[variable] = time, value, channel
        return entity, None

    def _judge_event(self, entity: str, time: int, action: int, detail: str | None, visit: str | None) -> str | None:
        """Any reason to reject it."""
        note = visit_note(visit)
        if action == MERGE:
            return _SAID_BEFORE if note.several_ids and self._repeats_alias(entity, str(detail), time) else None
        past = self._past(entity) if note.number else self._entities.get(entity)
        if past is None:
            return None
        if note.number and past.visits is None:
            past.visits = Visits()
        if past.visits and not past.visits.see_event(note, action, time, past.last_reading):
            return Fault.OTHER_VISIT
        if action == CLOSE:
            past.newest = {variable: newest for variable, newest in past.newest.items() if newest[0] > time}
        return None

    def _repeats_alias(self, entity: str, first_id: str, time: int) -> bool:
        past = self._past(entity)
        if past.alias_of and past.alias_of[0] == first_id and abs(time - past.alias_of[1]) < ALIAS_RENEWED_AFTER:
            return True
        past.alias_of = first_id, time
        return False

    def _identify(self, entity: str, text: str) -> str:
        """The first to use an id keeps it as its name. So does any whose authority cannot be told from the first's."""
        if entity not in self._namesakes and (past := self._entities.get(entity)) and past.authority == text:
            return entity
        authority = Authority.parse(text)
        namesakes = self._namesakes.get(entity, ())
        name = next((name for name in namesakes if authority.is_same(self._authority(name))), entity)
        if name == entity and authority.is_same(self._authority(entity)) is False:
            name = f"{entity}{NAMESAKE}{authority.name}"
            if not authority.name or name in namesakes:
                name = f"{entity}{NAMESAKE}{authority.universal_id or authority.name}"
        self._past(name).authority = self._authority(name).completed_by(authority).text()
        self._list_namesake(name)
        return name

    def _authority(self, name: str) -> Authority:
        past = self._entities.get(name)
        return Authority.parse((past and past.authority) or "")

    def _list_namesake(self, name: str) -> None:
        entity, _, authority = name.partition(NAMESAKE)
        if authority and name in self._entities and name not in self._namesakes.get(entity, ()):
            self._namesakes.setdefault(entity, []).append(name)

    def _use(self, entities: dict[str, _Past]) -> None:
        self._entities = entities
        self._namesakes = {}
        for name in entities:
            self._list_namesake(name)

    def _first_unit(self, entity: str, variable: str, unit: str) -> str:
        """Returns the unit that a series began in, which is this one if it has had none."""
        units = self._past(entity).units
        return units.setdefault(variable, unit) if len(units) < self.max_variables else units.get(variable, unit)

    def _by_unit(self, readings: pl.DataFrame) -> Sorted:
        """A series whose variable declares no unit stays in the one that it began in."""
        keys, changes = ["entity", "variable", "unit"], []
        stated = readings.filter(action=SET).select(keys).drop_nulls() if "unit" in readings.columns else None
        for entity, variable, unit in () if stated is None else stated.unique(maintain_order=True).iter_rows():
            first = self._first_unit(entity, variable, unit)
            if _differ(unit, first):
                changes.append((entity, variable, unit, first, *(conversion(unit, first) or (None, None))))
        if not changes:
            return readings, readings.clear().with_columns(reason=pl.lit(None, pl.String))
        schema = dict.fromkeys([*keys, "first"], pl.String()) | dict.fromkeys(["factor", "offset"], pl.Float64())
        joined = readings.join(pl.DataFrame(changes, schema, orient="row"), keys, "left", maintain_order="left")
        converts = pl.col("factor").is_not_null()
        joined = joined.with_columns(
            value=pl.when(converts)
            .then((pl.col("value") * pl.col("factor") + pl.col("offset")).round(10))
            .otherwise("value"),
            unit=pl.when(converts).then("first").otherwise("unit"),
            reason=pl.when(pl.col("first").is_not_null() & ~converts & (pl.col("action") == SET)).then(
                pl.lit("bad_unit")
            ),
        )
        return _sorted(joined.select(readings.columns), joined["reason"])


def _differ(unit: str, first: str) -> bool:
    """Spellings that differ only in case are one unit, unless both are known, as mW and MW are."""
    return folded(first) != folded(unit) or (first != unit and conversion(unit, first) is not None)


def _sorted(readings: pl.DataFrame, reasons: pl.Series) -> Sorted:
    rejected = readings.with_columns(reason=reasons).filter(reasons.is_not_null())
    if rejected.is_empty():
        return readings, rejected
    return readings.filter(reasons.is_null()), rejected.filter(rejected["reason"] != _SAID_BEFORE)
