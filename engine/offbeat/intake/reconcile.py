"""Judges a reading against what its entity has sent before: who it is of, its unit, and whether it was corrected.

Each entity is judged by its own past alone. An Engine keeps this with its windows, and a file command for its file.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import msgspec
import polars as pl

from offbeat.intake.journal import NOTES
from offbeat.intake.units import conversion
from offbeat_connectors.dialect import folded
from offbeat_connectors.readings import CLOSE, NAMESAKE, OR, SET, Fault

MAX_CORRECTIONS = 256  # per entity; the oldest is forgotten
Sorted = tuple[pl.DataFrame, pl.DataFrame]  # the readings kept, and those rejected, with `reason`


class _Past(msgspec.Struct, omit_defaults=True):
    authority: str | None = None
    units: dict[str, str] = {}  # in which each series began
    newest: dict[str, tuple[int, float | None, str]] = {}  # each variable's time, value and channel
    corrections: dict[str, int] = {}  # the highest revision, by time and variable


@dataclass
class Reconciler:
    max_entities: int
    max_variables: int
    _entities: dict[str, _Past] = field(default_factory=dict)

    def reconcile(self, readings: pl.DataFrame) -> Sorted:
        kept, outdated = self.by_provenance(readings)
        kept, refused = self._by_unit(kept)
        return kept, pl.concat([outdated, refused]) if len(refused) else outdated

    def by_provenance(self, readings: pl.DataFrame) -> Sorted:
        """Parts namesakes, and rejects a reading that a correction has outdated or that another channel has given."""
        noted = [pl.col(name).is_not_null() for name in ("revision", "authority") if name in readings.columns]
        places = readings.select(pl.any_horizontal(*noted, pl.col("action") == CLOSE).arg_true()).to_series()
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
        self._entities = {name: past for name, past in self._entities.items() if name in entities}

    def units(self, entity: str) -> dict[str, str]:
        """Of its series whose variables declare none."""
        past = self._entities.get(entity)
        return {name: unit.partition(OR)[0] for name, unit in past.units.items()} if past else {}

    def first_holder(self, name: str) -> str | None:
        """The plain id, if `name` adds the authority of the entity that has that."""
        entity, _, authority = name.partition(NAMESAKE)
        known = authority and name not in self._entities and (past := self._entities.get(entity)) and past.authority
        return entity if known and _fuller(known, authority) else None

    def __bool__(self) -> bool:
        return bool(self._entities)

    def dump(self) -> Any:
        return msgspec.to_builtins(self._entities)

    def load(self, dumped: Any) -> None:
        self._entities = msgspec.convert(dumped, dict[str, _Past])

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
    ) -> tuple[str, str | None]:
        """The entity's name, and any reason to reject the reading."""
        entity = self._identify(entity, authority) if authority else entity
        if action == CLOSE and entity in self._entities:
            self._entities[entity].newest, self._entities[entity].corrections = {}, {}
        if action == CLOSE or revision is None:
            return entity, None
        past, cell = self._past(entity), f"{time} {variable}"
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

    def _identify(self, entity: str, authority: str) -> str:
        """The first to use an id keeps it as its name."""
        if (namesake := f"{entity}{NAMESAKE}{authority}") not in self._entities:
            past = self._past(entity)
            if fuller := _fuller(past.authority or authority, authority):
                past.authority = fuller
                return entity
            self._past(namesake).authority = authority
        return namesake

    def _by_unit(self, readings: pl.DataFrame) -> Sorted:
        """A series whose variable declares no unit stays in the one that it began in."""
        keys, changes = ["entity", "variable", "unit"], []
        stated = readings.filter(action=SET).select(keys).drop_nulls() if "unit" in readings.columns else None
        for entity, variable, unit in () if stated is None else stated.unique(maintain_order=True).iter_rows():
            units = self._past(entity).units
            first = units.setdefault(variable, unit) if len(units) < self.max_variables else units.get(variable, unit)
            if folded(first) != folded(unit) or (first != unit and conversion(unit, first)):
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


def _fuller(one: str, other: str) -> str | None:
    """Of two that may be the same authority, as "Patient" and "Patient|system" may. Otherwise None."""
    shorter, longer = sorted((one, other), key=len)
    return longer if f"{longer}{OR}".startswith(f"{shorter}{OR}") else None


def _sorted(readings: pl.DataFrame, reasons: pl.Series) -> Sorted:
    rejected = readings.with_columns(reason=reasons).filter(reasons.is_not_null())
    return readings.filter(reasons.is_null()) if len(rejected) else readings, rejected
