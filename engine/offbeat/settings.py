"""Typed, frozen settings from TOML and the environment. Durations are held as microseconds."""

import difflib
import math
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from offbeat.durations import SECOND, parse_duration
from offbeat.errors import UsageError

OWN_TOPICS = ("journal", "snapshots", "evidence", "learner-snapshots", "versions")


def _topic_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", name):
        raise ValueError("use up to 200 letters, digits, dots, underscores and hyphens")
    return name


Duration = Annotated[int, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
TopicName = Annotated[str, AfterValidator(_topic_name)]
Secret = Annotated[SecretStr, Field(min_length=1)]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    def secret(self, name: str) -> str | None:
        """The setting `name`, or else what is in the file that `name_file` names, less space at its ends."""
        given, path = getattr(self, name), getattr(self, f"{name}_file")
        if given or not path:
            return given.get_secret_value() if given else None
        try:
            text: str = path.read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"cannot read {name}_file, {path}: {getattr(error, 'strerror', 'not UTF-8')}") from None
        if not text:
            raise UsageError(f"{name}_file, {path}, is empty")
        return text


class ForecastSettings(Table):
    lookback: PositiveDuration
    horizons: tuple[PositiveDuration, ...]
    min_interval: Duration = SECOND
    interval: float = Field(default=0.9, ge=0.5, le=0.98)
    forget_after: PositiveDuration | None = None

    @field_validator("horizons")
    @classmethod
    def _ascending(cls, horizons: tuple[int, ...]) -> tuple[int, ...]:
        if not 1 <= len(horizons) <= 100:
            raise ValueError("give from 1 to 100 horizons")
        return tuple(sorted(set(horizons)))

    @model_validator(mode="after")
    def _remembers_a_lookback(self) -> Self:
        if self.idle_limit < self.lookback:
            raise ValueError("forget_after must be at least the lookback")
        return self

    @property
    def longest(self) -> int:
        return self.horizons[-1]

    @property
    def idle_limit(self) -> int:
        return self.forget_after or 2 * self.lookback


class ModelSettings(Table):
    name: str = "kafnet"
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    max_variables: int = Field(default=128, ge=1, le=1024)
    width: int | None = Field(default=None, ge=4, le=512, multiple_of=2)
    kernels: int | None = Field(default=None, ge=0, le=64)
    backbone: Literal["grafiti", "mtan", "gru-d", "primenet", "timecheat", "raindrop", "kafnet"] | None = None
    periods: tuple[PositiveDuration, ...] | None = None
    backbone_width: int | None = Field(default=None, ge=4, le=512, multiple_of=4)
    layers: int | None = Field(default=None, ge=1, le=8)
    options: dict[str, JsonValue] = {}

    @field_validator("options")
    @classmethod
    def _no_second_way(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if clash := [key for key in options if key in cls.model_fields]:
            raise ValueError(f"give {clash[0]} as model.{clash[0]}")
        return options

    def architecture(self, lookback: int) -> dict[str, Any]:
        """The options that were given, as the model's constructor takes them."""
        given = self.model_dump(exclude={"name", "device", "max_variables", "options"}, exclude_none=True)
        if self.periods is not None:
            given["periods"] = sorted({period / lookback for period in self.periods}, reverse=True)
        return given | self.options


class TrainingSettings(Table):
    epochs: float = Field(default=8, gt=0)
    max_steps: int = Field(default=12_000, ge=1)


class LearningSettings(Table):
    enabled: bool = True
    fine_tune: bool = True
    blend: bool = True
    every: PositiveDuration | None = None
    replay_readings: int = Field(default=1_000_000, ge=1000)
    keep_versions: int = Field(default=10, ge=2, le=100)


class InputSettings(Table):
    timezone: str | None = None
    only_declared: bool = False

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str | None) -> str | None:
        if zone is not None and zone not in available_timezones():
            raise ValueError('expected a zone name such as "UTC" or "America/Chicago"')
        return zone


class VariableSettings(Table):
    kind: Literal["level", "angle", "amount", "counter", "static"] = "level"
    range: tuple[float, float] | None = None
    missing: tuple[float, ...] = ()
    max_rate: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _sound_range(self) -> Self:
        if self.range and not self.range[0] < self.range[1]:
            raise ValueError("range must be [low, high], with low below high")
        if self.range and self.kind == "angle" and math.isinf(self.range[1] - self.range[0]):
            raise ValueError("an angle's range is one full circle, such as [0, 360]")
        if self.max_rate and self.kind != "counter":
            raise ValueError('max_rate applies only where kind = "counter"')
        return self


class LimitSettings(Table):
    record_bytes: int = Field(default=256 * 1024, ge=64)
    entities: int = Field(default=250_000, ge=1)
    variables: int = Field(default=4096, ge=1, le=32_000)
    entity_readings: int = Field(default=250_000, ge=1)


class BatchSettings(Table):
    size: int = Field(default=50_000, ge=1)
    deadline: Duration = 20_000


class KafkaSettings(Table):
    bootstrap: str = "127.0.0.1:9092"
    input: TopicName = "readings"
    output: TopicName = "forecasts"
    group: TopicName = "offbeat"
    dead_letter: TopicName | None = None
    alerts: TopicName | None = None
    partitions: int = Field(default=4, ge=1, le=1024)
    snapshot_interval: PositiveDuration = 60 * SECOND
    session_timeout: PositiveDuration = 6 * SECOND
    stop_timeout: PositiveDuration = 20 * SECOND
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None = None
    ssl_cafile: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_key_password: Secret | None = None
    ssl_key_password_file: Path | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] | None = None
    sasl_username: str | None = None
    sasl_password: Secret | None = None
    sasl_password_file: Path | None = None

    @field_validator("bootstrap")
    @classmethod
    def _hosts_and_ports(cls, bootstrap: str) -> str:
        for address in bootstrap.split(","):
            found = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?", address.strip())
            if not found or int(found[1] or 0) > 65535:
                raise ValueError('expected "host:port", or several with commas between them')
        return bootstrap.replace(" ", "")

    @model_validator(mode="after")
    def _distinct_topics(self) -> Self:
        topics = [self.input, self.output, self.dead_letter_topic, self.alerts_topic, *map(self.own, OWN_TOPICS)]
        if repeated := [topic for topic in topics if topics.count(topic) > 1]:
            raise ValueError(f'the topic "{repeated[0]}" is given two jobs; each needs its own')
        return self

    @model_validator(mode="after")
    def _whole_credentials(self) -> Self:
        sasl = [self.sasl_mechanism, self.sasl_username, self.sasl_password or self.sasl_password_file]
        if (any(sasl) or self.protocol.startswith("SASL")) and not all(sasl):
            raise ValueError("SASL needs sasl_mechanism, sasl_username, and sasl_password or sasl_password_file")
        if any(sasl) and not self.protocol.startswith("SASL"):
            raise ValueError(f'security_protocol = "{self.protocol}" would ignore the sasl_ settings')
        if (self.ssl_cafile or self.ssl_certfile) and not self.protocol.endswith("SSL"):
            raise ValueError(f'security_protocol = "{self.protocol}" would ignore the ssl_ settings')
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self

    @property
    def protocol(self) -> str:
        """A password never travels in the clear unless the settings say so."""
        encrypted = "SSL" if self.ssl_cafile or self.ssl_certfile else "PLAINTEXT"
        return self.security_protocol or ("SASL_SSL" if self.sasl_mechanism else encrypted)

    @property
    def dead_letter_topic(self) -> str:
        return self.dead_letter or self.own("dead-letters")

    @property
    def alerts_topic(self) -> str:
        return self.alerts or self.own("alerts")

    def own(self, name: str) -> str:
        """The name of one of this deployment's own topics or consumer groups."""
        return f"{self.group}.{name}"


class HttpSettings(Table):
    host: str = "127.0.0.1"
    port: int = Field(default=8750, ge=0, le=65535)
    token: Secret | None = None
    token_file: Path | None = None
    advertise: str | None = Field(default=None, pattern=r"^https?://[\w.:\[\]/~-]+$", max_length=500)


class Settings(Table):
    state_dir: Path = Path(".offbeat")
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    seed: int = Field(default=0, ge=0, lt=2**32)
    forecast: ForecastSettings
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    learning: LearningSettings = LearningSettings()
    input: InputSettings = InputSettings()
    variables: dict[str, VariableSettings] = {}
    limits: LimitSettings = LimitSettings()
    batch: BatchSettings = BatchSettings()
    kafka: KafkaSettings | None = None
    http: HttpSettings = HttpSettings()

    def without_learning(self) -> Self:
        return self.model_copy(update={"learning": self.learning.model_copy(update={"enabled": False})})

    @classmethod
    def from_dict(cls, tables: dict[str, Any]) -> Self:
        """From tables shaped like the TOML file's. The environment is not read."""
        try:
            return cls.model_validate(tables)
        except ValidationError as error:
            # A misspelt key also shows up as a missing one, so unknown keys go first.
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise UsageError("\n".join(_explain(problem) for problem in problems)) from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From a TOML file, overridden by variables such as OFFBEAT_KAFKA__BOOTSTRAP."""
        try:
            tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            return cls.from_dict(_merged(tables, EnvSettingsSource(_Environment)()))
        except OSError as error:
            raise UsageError(f"cannot read the settings file {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{path} is not valid TOML: {error}") from None
        except SettingsError as error:
            raise UsageError(f"an OFFBEAT_ environment variable needs JSON for a list or table: {error}") from None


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
            if inner is VariableSettings:
                keys += _keys(inner, variable, f"{name}.{variable}.")
            elif isinstance(inner, type) and issubclass(inner, Table):
                keys += _keys(inner, variable, f"{name}.")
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
    return f"{key}: {problem['msg'].removeprefix('Value error, ')}"
