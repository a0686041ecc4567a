"""What to forecast, with which model, and within what limits."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from offbeat.base.durations import DAY, HOUR, SECOND
from offbeat.settings.base import Duration, PositiveDuration, Secret, Table


class ForecastSettings(Table):
    lookback: PositiveDuration
    horizons: tuple[PositiveDuration, ...]
    min_interval: Duration = SECOND
    interval: float = Field(default=0.9, ge=0.5, le=0.98)
    forget_after: PositiveDuration | None = None
    memory: Duration | None = None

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
    def timescale(self) -> int:
        """What features and the pace of learning are measured in.

        It is the longest horizon, unless that would blur the shortest or the hours of a day.
        """
        shortest = self.horizons[0]
        return min(self.longest, 8 * shortest, max(shortest, 6 * HOUR))

    @property
    def idle_limit(self) -> int:
        return self.forget_after or 2 * self.lookback

    @property
    def remembered(self) -> int:
        return 14 * self.lookback if self.memory is None else self.memory


class ModelSettings(Table):
    name: str = "kafnet"
    start: Literal["pretrained", "scratch"] = "pretrained"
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
        given = self.model_dump(exclude={"name", "start", "device", "max_variables", "options"}, exclude_none=True)
        if self.periods is not None:
            given["periods"] = sorted({period / lookback for period in self.periods}, reverse=True)
        return given | self.options


class TrainingSettings(Table):
    epochs: float = Field(default=8, gt=0)
    max_steps: int = Field(default=12_000, ge=1)
    max_readings: int = Field(default=10_000_000, ge=1000)


class LearningSettings(Table):
    enabled: bool = True
    fine_tune: bool = True
    blend: bool = True
    every: PositiveDuration | None = None
    replay_readings: int = Field(default=1_000_000, ge=1000)
    keep_closed: PositiveDuration = 90 * DAY
    keep_versions: int = Field(default=10, ge=2, le=100)
    secret_key: Secret | None = None
    secret_key_file: Path | None = None


class EntitySettings(Table):
    table: Path | None = None
    ahead_from: str | None = Field(default=None, min_length=1)
    reopen_within: Duration | None = None


class AuditSettings(Table):
    keep: PositiveDuration = 7 * DAY
    max_bytes: int = Field(default=2**28, ge=2**20)


class NeighbourSettings(Table):
    count: int = Field(default=24, ge=1, le=64)


class LimitSettings(Table):
    record_bytes: int = Field(default=256 * 1024, ge=64)
    entities: int = Field(default=250_000, ge=1)
    variables: int = Field(default=4096, ge=1, le=32_000)
    entity_readings: int = Field(default=250_000, ge=1)


class BatchSettings(Table):
    size: int = Field(default=50_000, ge=1)
    deadline: Duration = 50_000
