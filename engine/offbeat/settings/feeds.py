"""Where readings come from, how they are spelt, and what each variable is."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from offbeat.settings.base import Duration, MqttFilter, PositiveDuration, Table, TopicName
from offbeat_connectors.dialect import HL7_FIELD, OUTSIDE, SHEET, STAMP, Epoch, Format, folded

Place = Annotated[str, Field(min_length=1)]
Places = Annotated[tuple[Place, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
_TIME_CODES = r"(?:[^%]|%(?:[YymdejbBhaAHIklMSpPTRFDz%]|[-_0][mdHI]|\.?[369]?f|[:#]z))*"


def _number_if_so(code: float | str) -> float | str:
    try:
        return float(code)
    except ValueError:
        return code


def _cell_pattern(pattern: str) -> str:
    import polars as pl  # whose own dialect of patterns is the one that runs

    try:
        pl.Series([""]).str.extract(pattern)
        groups = re.compile(pattern).groups
    except (re.error, pl.exceptions.PolarsError):
        raise ValueError("expected a regular expression, with no look-around") from None
    if not groups:
        raise ValueError("put the number's part of the pattern in parentheses")
    return pattern


Codes = tuple[Annotated[float | str, AfterValidator(_number_if_so)], ...]
Patterns = Annotated[
    dict[str, Annotated[str, AfterValidator(_cell_pattern)]],
    BeforeValidator(lambda given: {"": given} if isinstance(given, str) else given),
]


class Spelling(Table):
    """Becomes a Dialect."""

    format: Format = "json"
    entity: Places | None = Field(default=None, min_length=1)
    time: Places | None = Field(default=None, min_length=1)
    variable: Place = "variable"
    value: Place = "value"
    unit: str = "unit"
    known_at: Place = "known_at"
    fields: Place | None = None
    records: Place | None = None
    prefix: Place | None = None
    ignore: tuple[str, ...] = ()
    keep_test_data: bool = False
    timezone: str | None = None
    time_format: str | None = None
    epoch: Epoch | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    missing: Codes = ()
    cell: Patterns = {}
    percent: Literal["percent", "ratio"] = "percent"
    separator: str | None = Field(default=None, pattern=r'^[^"\r\n\w]$')
    header_line: int | None = Field(default=None, ge=1, le=100_000)
    header_lines: int | None = Field(default=None, ge=1, le=10)
    columns: tuple[str, ...] = ()
    sheet: Place | None = None
    pad_rows: bool = False

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str | None) -> str | None:
        if zone is not None:
            import polars as pl  # whose own list of zones is the one that counts

            try:
                pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(zone or "?")
            except pl.exceptions.PolarsError:
                raise ValueError('expected a zone name such as "UTC" or "America/Chicago"') from None
        return zone

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            b"text".decode(name, "replace")
        except (LookupError, ValueError):
            raise ValueError('expected a name such as "utf-8", "cp1252" or "utf-16"') from None
        return "utf-8" if name.lower().replace("-", "") == "utf8" else name

    @field_validator("time_format")
    @classmethod
    def _whole_format(cls, form: str | None) -> str | None:
        if form is not None:
            year, day, hour, minute, twelve, half = (
                bool(re.search(f"%[-_0]?[{codes}]", form)) for codes in ("YyFD", "dejFD", "HIklTR", "MTR", "Il", "pP")
            )
            if not (re.fullmatch(_TIME_CODES, form) and year and day and hour >= minute and twelve == half):
                raise ValueError('expected a whole date and time in strftime\'s codes, such as "%d/%m/%Y %H:%M"')
        return form

    @model_validator(mode="after")
    def _fits_the_format(self) -> Self:
        special = 'such as "$key", "$topic" or "$topic[1]"'
        for entity in (one for one in self.entity or () if one != SHEET and not OUTSIDE.fullmatch(one)):
            if entity.startswith("$") or self.format == "senml":
                raise ValueError(f"entity must be one {special}")
            if self.format == "hl7" and not HL7_FIELD.fullmatch(entity):
                raise ValueError(f'entity must be a field of MSH, PID, PV1 or OBR, such as "PV1-19", or one {special}')
        if self.time and self.time != (STAMP,) and (self.format == "hl7" or any(p.startswith("$") for p in self.time)):
            raise ValueError(f'time can only be "{STAMP}" here')
        return self


class InputSettings(Spelling):
    only_declared: bool = False


class SourceSettings(Spelling):
    topic: TopicName | None = None
    pattern: str | None = None
    mqtt: MqttFilter | None = None

    @field_validator("pattern")
    @classmethod
    def _regular_expression(cls, pattern: str | None) -> str | None:
        try:
            re.compile(f"x|(?:{pattern})")
        except re.error as error:
            raise ValueError(f"expected a regular expression: {error.msg}") from None
        return pattern


class VariableSettings(Table):
    kind: Literal["level", "angle", "amount", "counter", "static"] = "level"
    range: tuple[float, float] | None = None
    missing: Codes = ()
    no_signal: tuple[float, ...] = ()
    max_rate: float | None = Field(default=None, gt=0)
    aliases: tuple[Place, ...] = ()
    unit: Place | None = None
    sent_in: dict[Place, Place] = {}
    unit_aliases: tuple[Place, ...] = ()
    molar_mass: float | None = Field(default=None, gt=0)
    spans: tuple[Literal["min", "max", "total"], ...] | None = None
    forecast: bool = True
    ahead: bool = False
    derive: str = Field(default="", max_length=1000)
    over: PositiveDuration | None = None
    max_age: Duration | None = None

    @property
    def published(self) -> bool:
        return self.forecast and not self.ahead

    @property
    def published_spans(self) -> tuple[str, ...]:
        if not self.published:
            return ()
        return self.spans if self.spans is not None else ("total",) if self.kind in ("amount", "counter") else ()

    @model_validator(mode="after")
    def _sound_range(self) -> Self:
        if self.range and not self.range[0] < self.range[1]:
            raise ValueError("range must be [low, high], with low below high")
        if self.range and self.kind == "angle" and math.isinf(self.range[1] - self.range[0]):
            raise ValueError("an angle's range is one full circle, such as [0, 360]")
        if self.max_rate and self.kind != "counter":
            raise ValueError('max_rate applies only where kind = "counter"')
        if (self.sent_in or self.unit_aliases or self.molar_mass) and not self.unit:
            raise ValueError("sent_in, unit_aliases and molar_mass need a unit")
        if self.spans and self.kind in ("angle", "static"):
            raise ValueError(f'a variable with kind = "{self.kind}" has no spans')
        if "total" in self.published_spans and self.kind == "level":
            raise ValueError('only an amount or a counter has a total; give kind = "amount"')
        return self

    @model_validator(mode="after")
    def _one_role(self) -> Self:
        if self.ahead and (self.derive or self.kind in ("counter", "static")):
            raise ValueError("a variable that is known ahead cannot be derived, a counter or static")
        if self.ahead and self.forecast and "forecast" in self.model_fields_set:
            raise ValueError("a variable that is known ahead is not forecast")
        if self.spans and not self.published:
            raise ValueError("a variable that is not forecast has no spans")
        if (self.over or self.max_age is not None) and "derive" not in self.model_fields_set:
            raise ValueError("over and max_age need an expression in derive")
        if self.over and self.max_age is not None:
            raise ValueError("give over, for a trailing span, or max_age, for the newest values, but not both")
        return self


def under_preset(preset: dict[str, dict[str, Any]], own: dict[str, Any]) -> dict[str, Any]:
    """The user's tables over a preset's, key by key. Aliases are added, and a name that the user claims is theirs."""
    tables = {name: table for name, table in own.items() if isinstance(table, dict)}
    claims = {
        folded(str(alias)): name
        for name, table in tables.items()
        for alias in (name, *_listed(table.get("aliases")), *_listed(table.get("sent_in")))
    }
    merged = dict(own)
    for name, table in preset.items():
        claimant = claims.get(folded(name), name)
        if folded(claimant) != folded(name) or (name in own and name not in tables):
            continue
        name, mine = claimant, tables.get(claimant, {})
        if mine.get("unit", table.get("unit")) != table.get("unit"):
            # The preset's limits and spellings are for its own unit.
            table = {key: value for key, value in table.items() if key not in ("range", "max_rate", "unit_aliases")}
        merged[name] = {key: value for key, value in table.items() if key != "max_age" or "over" not in mine} | mine
        aliases = [alias for alias in table.get("aliases", ()) if folded(alias) not in claims]
        sent_in = {
            alias: unit for alias, unit in table.get("sent_in", {}).items() if claims.get(folded(alias), name) == name
        }
        if isinstance(mine.get("aliases", []), list) and isinstance(mine.get("sent_in", {}), dict):
            merged[name] |= {"aliases": aliases + mine.get("aliases", []), "sent_in": sent_in | mine.get("sent_in", {})}
    return merged


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | dict) else []
