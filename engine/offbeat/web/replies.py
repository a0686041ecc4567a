"""The API's replies, for its reference."""

from datetime import datetime

from pydantic import BaseModel, Field


class DoubtedReading(BaseModel):
    time: datetime
    value: float


class OpenAlert(BaseModel):
    id: str
    rule: str
    severity: str | None = None
    variable: str | None = Field(default=None, description="Absent for a whole entity's silence.")
    cause: str | None = Field(description='What it now rests on: "reading", "forecast" or "silence".')
    value: float | None = Field(default=None, description="The variable's newest reading.")
    unit: str | None = None
    chance: float | None = Field(default=None, description="That the forecast now gives the crossing.")


class SpanForecast(BaseModel):
    """Of the readings from the origin up to each of `times`."""

    value: list[float]
    lower: list[float]
    upper: list[float]


class VariableForecast(BaseModel):
    last_seen: datetime
    stale: bool = Field(description="Its next reading is long overdue.")
    unit: str | None = None
    doubted: DoubtedReading | None = Field(default=None, description="A wild newest reading, which awaits a second.")
    value: list[float]
    lower: list[float]
    upper: list[float]
    mean: list[float] | None = Field(default=None, description="For amounts and counters.")
    chance: list[float] | None = Field(default=None, description="Of more than zero, for amounts and counters.")
    min: SpanForecast | None = None
    max: SpanForecast | None = None
    total: SpanForecast | None = None


class ForecastReply(BaseModel):
    entity: str
    origin: datetime
    issued_at: datetime
    model: str
    offset: int
    times: list[datetime]
    variables: dict[str, VariableForecast]
    label: str | None = Field(default=None, description="From the entity table.")
    ward: str | None = None
    bed: str | None = None
    alerts: list[OpenAlert] | None = None
    stale: bool = Field(description="No new reading has arrived for longer than the longest horizon.")


class ReadingsReply(BaseModel):
    accepted: int = Field(description="Readings now in the journal, less any that their Engine rejected.")
    unconfirmed: int = Field(description="Of those accepted, how many an Engine may yet reject.")
    rejected: dict[str, int]
    skipped: dict[str, int]
    advice: dict[str, str] = Field(description="For each reason in `rejected`.")


class ErasureReply(BaseModel):
    """Until it is finished, there is only the `id`."""

    id: str
    finished: datetime | None = None
    found: bool | None = Field(default=None, description="Whether anything was held under that name.")
    names: int | None = Field(default=None, description="With those that it was merged from or into.")
    erased: list[str] | None = None
    out_of_reach: list[str] | None = None
