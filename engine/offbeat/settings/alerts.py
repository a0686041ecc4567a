"""One alert rule: on a threshold, or on silence."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from offbeat.base.durations import SECOND
from offbeat.settings.base import Duration, PositiveDuration, Secret, Table, Url
from offbeat.settings.conditions import Condition, parse_condition

CRITICAL_REMIND = 30 * 60 * SECOND
_OF_THRESHOLDS = ("below", "above", "within", "probability", "clear", "readings", "worse_by")


class AlertSettings(Table):
    variable: str | None = Field(default=None, min_length=1)
    below: float | None = Field(default=None, allow_inf_nan=False)
    above: float | None = Field(default=None, allow_inf_nan=False)
    within: PositiveDuration | None = None
    probability: float = Field(default=0.5, ge=0.02, le=0.98)
    clear: float | None = Field(default=None, ge=0.01)
    readings: int = Field(default=1, ge=1, le=1000)
    worse_by: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    silent_for: PositiveDuration | None = None
    where: str | None = Field(default=None, max_length=10_000)
    severity: Literal["info", "warning", "critical"] = "warning"
    remind: Duration | None = None
    webhook: Url | None = None
    webhook_format: Literal["offbeat", "alertmanager"] | None = None
    webhook_secret: Secret | None = None
    webhook_secret_file: Path | None = None
    webhook_cafile: Path | None = None

    @field_validator("where")
    @classmethod
    def _well_formed(cls, where: str | None) -> str | None:
        if where is not None:
            parse_condition(where)
        return where

    @field_validator("remind")
    @classmethod
    def _no_flood(cls, remind: int | None) -> int | None:
        if remind and remind < SECOND:
            raise ValueError('give at least "1s", or "0s" for no reminders')
        return remind

    @model_validator(mode="after")
    def _one_condition(self) -> Self:
        if not self.webhook and any(name.startswith("webhook_") for name in self.model_fields_set):
            raise ValueError("the webhook_ settings need a webhook")
        if self.silent_for:
            for name in self.model_fields_set.intersection(_OF_THRESHOLDS):
                raise ValueError(f"a rule with silent_for takes no {name}; write two rules")
            return self
        if (self.below is None) == (self.above is None):
            raise ValueError("give either below or above, or else silent_for")
        for name in ("variable", "within"):
            if getattr(self, name) is None:
                raise ValueError(f"{name} is required")
        if self.clears_at > self.probability:
            raise ValueError("clear must be at most the probability")
        return self

    @property
    def threshold(self) -> float:
        return self.below if self.below is not None else self.above or 0.0

    @property
    def side(self) -> int:
        """The sign of a reading's distance from the threshold, where it is past it."""
        return 1 if self.below is None else -1

    @property
    def span(self) -> int:
        """How far ahead it looks: `within`, or 0 for a rule on silence."""
        return self.within or 0

    @property
    def clears_at(self) -> float:
        return self.clear or self.probability / 2

    @property
    def reminds_every(self) -> int:
        """0 for never."""
        if self.remind is not None:
            return self.remind
        return CRITICAL_REMIND if self.severity == "critical" else 0

    @property
    def condition(self) -> Condition | None:
        return None if self.where is None else parse_condition(self.where)
