"""Typed, frozen settings from TOML and the environment. Durations are held as microseconds.

Each table has a class in a file of its own concern, and `presets` has the usual variables. It may use only `base`.
"""

import difflib
import tomllib
from graphlib import CycleError, TopologicalSorter
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from offbeat.base.durations import DAY, format_duration
from offbeat.base.errors import UsageError
from offbeat.settings.alerts import AlertSettings
from offbeat.settings.base import Table
from offbeat.settings.conditions import PLACE_COLUMNS
from offbeat.settings.engine import (
    AuditSettings,
    BatchSettings,
    EntitySettings,
    ForecastSettings,
    LearningSettings,
    LimitSettings,
    ModelSettings,
    NeighbourSettings,
    TrainingSettings,
)
from offbeat.settings.expressions import Derivation, parse
from offbeat.settings.feeds import InputSettings, SourceSettings, Spelling, VariableSettings, under_preset
from offbeat.settings.links import OWN_TOPICS, HttpSettings, KafkaSettings, MllpSettings, MqttSettings, RegistrySettings
from offbeat_connectors.dialect import Dialect, folded

__all__ = [
    "OWN_TOPICS",
    "AlertSettings",
    "BatchSettings",
    "ForecastSettings",
    "HttpSettings",
    "KafkaSettings",
    "MllpSettings",
    "MqttSettings",
    "Settings",
    "VariableSettings",
]
PRESETS = ("icu", "weather")
MISSPELT = 0.8  # likeness: SysPB and SysBP have it, and NIMAP and MAP do not


class Settings(Table):
    state_dir: Path = Path(".offbeat")
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    seed: int = Field(default=0, ge=0, lt=2**32)
    preset: Literal["icu", "weather"] | None = None
    forecast: ForecastSettings
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    learning: LearningSettings = LearningSettings()
    input: InputSettings = InputSettings()
    sources: dict[str, SourceSettings] = {}
    variables: dict[str, VariableSettings] = {}
    entities: EntitySettings = EntitySettings()
    neighbours: NeighbourSettings | None = None
    alerts: dict[str, AlertSettings] = Field(default={}, max_length=100)
    limits: LimitSettings = LimitSettings()
    batch: BatchSettings = BatchSettings()
    kafka: KafkaSettings | None = None
    registry: RegistrySettings | None = None
    mqtt: MqttSettings | None = None
    mllp: MllpSettings | None = None
    audit: AuditSettings = AuditSettings()
    http: HttpSettings = HttpSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.spellings()
        for name, source in self.sources.items():
            if (source.topic or source.pattern) and not self.kafka:
                raise ValueError(f"sources.{name} names Kafka topics, so it needs a [kafka] table")
            if source.mqtt and not self.mqtt:
                raise ValueError(f"sources.{name} names an MQTT topic, so it needs an [mqtt] table")
            if source.topic in self.topics.written:
                raise ValueError(f"sources.{name}.topic is one that Offbeat writes")
        for name, rule in self.alerts.items():
            self._check_rule(f"alerts.{name}", rule)
        if self.entities.ahead_from and not self.known_ahead:
            raise ValueError("entities.ahead_from needs a variable with ahead = true")
        if self.reopen_within > self.forecast.idle_limit:
            raise ValueError("entities.reopen_within must be at most forecast.forget_after")
        if self.mllp and (name := self.mllp.source or "") and getattr(self.sources.get(name), "format", "") != "hl7":
            raise ValueError(f'mllp.source needs a table [sources.{name}], with format = "hl7"')
        self.derivations()
        return self

    def _check_rule(self, key: str, rule: AlertSettings) -> None:
        """Raises ValueError if the rule does not fit the other settings."""
        watched = self.variables.get(self.variable(rule.variable or ""), VariableSettings())
        if rule.condition and not self.entities.table:
            for column in sorted(set(rule.condition.columns) - set(PLACE_COLUMNS)):
                raise ValueError(
                    f"{key}.where names {column}, and with no entities.table there are only entity, ward and bed; "
                    "put text in single quotes, as in ward = 'ICU'"
                )
        if rule.silent_for:
            if rule.silent_for >= self.forecast.idle_limit:
                raise ValueError(f"{key}.silent_for must be less than forecast.forget_after, which ends an entity")
            if watched.ahead:
                raise ValueError(f"{key}: {rule.variable} is known ahead, and so is no part of the window")
            return
        if rule.span > self.forecast.longest:
            raise ValueError(f"{key}.within is past the longest horizon, {format_duration(self.forecast.longest)}")
        if watched.kind == "angle":
            raise ValueError(f"{key}: an angle has no above or below")
        if not watched.published:
            raise ValueError(f"{key}: {rule.variable} is not forecast, and a rule needs its forecast")

    @property
    def threshold_rules(self) -> dict[str, AlertSettings]:
        """The rules that ask a forecast for the chance of a crossing."""
        return {name: rule for name, rule in self.alerts.items() if not rule.silent_for}

    def with_rules(self, other: "Settings") -> Self:
        """Returns these settings with the other's alert rules. Raises UsageError if one does not fit them."""
        try:
            for name, rule in other.alerts.items():
                self._check_rule(f"alerts.{name}", rule)
        except ValueError as error:
            raise UsageError(str(error)) from None
        return self.model_copy(update={"alerts": other.alerts})

    @property
    def reopen_within(self) -> int:
        given = self.entities.reopen_within
        return min(DAY, self.forecast.idle_limit) if given is None else given

    @property
    def known_ahead(self) -> list[str]:
        return [name for name, own in self.variables.items() if own.ahead]

    @property
    def entities_inform_others(self) -> bool:
        """Whether they may, so that training must keep all of them for the same stretches of time."""
        return bool(self.neighbours or (self.known_ahead and (self.entities.table or self.entities.ahead_from)))

    def derivations(self) -> list[Derivation]:
        """Each after those that it reads."""
        found = {}
        for name, own in ((name, own) for name, own in self.variables.items() if own.derive):
            try:
                inputs, sql = parse(own.derive, self._input, aggregating=bool(own.over))
            except ValueError as error:
                raise ValueError(f"variables.{name}.derive: {error}") from None
            max_age = self.forecast.horizons[0] if own.max_age is None else own.max_age
            found[name] = Derivation(name, inputs, sql, own.over, max_age)
        try:
            order = TopologicalSorter({name: own.inputs for name, own in found.items()}).static_order()
            return [found[name] for name in order if name in found]
        except CycleError as error:
            raise ValueError(f"variables.{error.args[1][0]}.derive: it depends on itself") from None

    def _input(self, spelling: str) -> str:
        """The variable that an expression names."""
        if (name := self.variable(spelling)) in self.known_ahead:
            raise ValueError(f"{name} is known ahead, and so is no part of the window")
        if name not in self.variables:
            read = {folded(other): other for other, own in self.variables.items() if not own.derive}
            alike = difflib.get_close_matches(folded(name), read, 1, 0 if self.input.only_declared else MISSPELT)
            if alike or self.input.only_declared:
                nearest = f", and the nearest name is {read[alike[0]]}" if alike else ""
                raise ValueError(f"{name} is not declared{nearest}; if it is meant, add [variables.{name}]")
        return name

    @property
    def topics(self) -> KafkaSettings:
        """Names and timings, which the embedded journal takes from Kafka's defaults."""
        return self.kafka or KafkaSettings(partitions=1)

    def spellings(self) -> dict[str, str]:
        """The variable for each declared name and alias."""
        found = {name: name for name in self.variables}
        for name, own in self.variables.items():
            for alias in (*own.aliases, *own.sent_in):
                if found.setdefault(alias, name) != name:
                    raise ValueError(f'"{alias}" stands for both variables.{found[alias]} and variables.{name}')
        return found

    def variable(self, spelling: str) -> str:
        found = self.spellings()
        return found.get(spelling) or {folded(name): own for name, own in found.items()}.get(folded(spelling), spelling)

    def dialect(self, source: str | None = None) -> Dialect:
        """That of [input], or of a source. A source takes only the time zone from [input]."""
        own = self.sources[source] if source else self.input
        words = (code for table in self.variables.values() for code in table.missing if isinstance(code, str))
        keys: dict[str, Any] = own.model_dump(include=set(Spelling.model_fields)) | {
            "timezone": own.timezone or self.input.timezone,
            "ignore": frozenset(map(folded, own.ignore)),
            "missing": (*own.missing, *words),
            "cell": {folded(name): pattern for name, pattern in own.cell.items()},
            "known": {folded(name): variable for name, variable in self.spellings().items()},
            "angles": frozenset(name for name, table in self.variables.items() if table.kind == "angle"),
            "blanks": {name: (*table.missing, *table.no_signal) for name, table in self.variables.items()},
        }
        return Dialect(**keys, max_bytes=self.limits.record_bytes)

    def hl7_dialect(self, source: str | None) -> Dialect:
        """For what can only be HL7. Where its table is for another format, that gives just the time zone."""
        if (own := self.dialect(source)).format == "hl7":
            return own
        spelling = InputSettings(format="hl7", timezone=own.timezone)
        return self.model_copy(update={"input": spelling}).dialect()

    def reading(self, source: str | None) -> Self:
        """With a source's table in the place of [input]'s."""
        if source is None:
            return self
        if source not in self.sources:
            raise UsageError(f"the settings have no [sources.{source}]; they have {', '.join(self.sources) or 'none'}")
        keys = {name: getattr(self.sources[source], name) for name in Spelling.model_fields}
        keys["timezone"] = keys["timezone"] or self.input.timezone
        return self.model_copy(update={"input": self.input.model_copy(update=keys)})

    def without_learning(self) -> Self:
        return self.model_copy(update={"learning": self.learning.model_copy(update={"enabled": False})})

    @classmethod
    def from_dict(cls, tables: dict[str, Any]) -> Self:
        """From tables shaped like the TOML file's. The environment is not read."""
        if tables.get("preset") in PRESETS and isinstance(own := tables.get("variables", {}), dict):
            preset = tomllib.loads(
                files("offbeat.settings").joinpath(f"presets/{tables['preset']}.toml").read_text("utf-8")
            )
            tables = tables | {"variables": under_preset(preset, own)}
        try:
            return cls.model_validate(tables)
        except ValidationError as error:
            # A misspelt key also shows up as a missing one, so unknown keys go first.
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise UsageError("\n".join(_explain(problem) for problem in problems)) from None

    @classmethod
    def with_environment(cls, tables: dict[str, Any]) -> Self:
        """From tables, overridden by variables such as OFFBEAT_KAFKA__BOOTSTRAP."""
        try:
            return cls.from_dict(_merged(tables, EnvSettingsSource(_Environment)()))
        except SettingsError as error:
            raise UsageError(f"an OFFBEAT_ environment variable needs JSON for a list or table: {error}") from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From a TOML file and the environment. The file's `entities.table` is relative to its own folder."""
        try:
            tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            if isinstance(entities := tables.get("entities"), dict) and isinstance(entities.get("table"), str):
                entities["table"] = Path(path).parent / entities["table"]
            return cls.with_environment(tables)
        except OSError as error:
            raise UsageError(f"cannot read the settings file {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{path} is not valid TOML: {error}") from None


class _Environment(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix="OFFBEAT_", env_nested_delimiter="__")


def _merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    spelling = {key.lower(): key for key in base}  # the environment's keys arrive in lower case
    for name, value in overrides.items():
        key = name if name in base else spelling.get(name, name)
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _keys(table: type[BaseModel], variable: str, prefix: str = "") -> list[str]:
    keys = []
    for name, field in table.model_fields.items():
        keys.append(prefix + name)
        for inner in (field.annotation, *get_args(field.annotation)):
            if get_origin(inner) is None and isinstance(inner, type) and issubclass(inner, Table):
                keys += _keys(
                    inner, variable, f"{name}.{variable}." if get_origin(field.annotation) is dict else f"{name}."
                )
    return keys


def _explain(problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"] if not isinstance(part, int)]
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        valid = _keys(Settings, variable=path[1] if len(path) > 2 else "NAME")
        misplaced = [candidate for candidate in valid if candidate.rpartition(".")[2] == path[-1]]
        nearest = difflib.get_close_matches(key, misplaced or valid, n=1, cutoff=0)[0]
        return f"unknown setting {key}; the nearest valid one is {nearest}"
    if problem["type"] == "missing":
        return f"{key} is required" + (", with lookback and horizons" if key == "forecast" else "")
    if problem["type"] == "tuple_type":
        return f"{key}: expected a list in square brackets"
    return f"{key}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
