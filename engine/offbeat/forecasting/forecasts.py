"""A batch of forecasts, and its two outward forms: messages and a table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import compress, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Floats, Ints
from offbeat.base.durations import EPOCH, to_datetime
from offbeat.base.episodes import Episode
from offbeat.features.series import Series
from offbeat.forecasting.forecaster import Answers
from offbeat_connectors.readings import TIME

NUMBERS = ("value", "lower", "upper")
AMOUNT_NUMBERS = ("mean", "chance")
ALERT_FIELDS = ("id", "rule", "severity", "variable", "cause", "value", "unit", "chance", "historic")
FORECAST_TABLE = pl.Schema(
    {"entity": pl.String(), "origin": TIME, "variable": pl.String(), "time": TIME}
    | dict.fromkeys(NUMBERS, pl.Float64())
)


def _span_columns(span: str) -> tuple[str, str, str]:
    return span, f"{span}_lower", f"{span}_upper"


def table_schema(spans: Iterable[str], more: Iterable[str] = ()) -> pl.Schema:
    numbers = [*(name for span in spans for name in _span_columns(span)), *more]
    return pl.Schema({**FORECAST_TABLE} | dict.fromkeys(numbers, pl.Float64()))


def number_columns(answers: Answers, spans: Iterable[str]) -> dict[str, Floats]:
    columns = {name: getattr(answers, name) for name in NUMBERS}
    for place, span in enumerate(spans):
        columns |= zip(_span_columns(span), answers.spans[:, place].T, strict=True)
    return columns


class _Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """docs/messages.md has the meanings of this and the next."""

    last_seen: datetime
    stale: bool
    value: list[float]
    lower: list[float]
    upper: list[float]
    unit: str | None = None
    doubted: dict[str, Any] | None = None
    mean: list[float] | None = None
    chance: list[float] | None = None
    min: dict[str, list[float]] | None = None
    max: dict[str, list[float]] | None = None
    total: dict[str, list[float]] | None = None


class _Message(msgspec.Struct, omit_defaults=True, gc=False):
    entity: str
    origin: datetime
    issued_at: datetime
    model: str
    offset: int
    times: list[datetime]
    variables: dict[str, _Entry]
    label: str | None = None
    ward: str | None = None
    bed: str | None = None
    alerts: list[dict[str, Any]] | None = None
    omitted: int | None = None


def _datetimes(micros: Ints) -> list[datetime]:
    return list(map(EPOCH.__add__, micros.astype("timedelta64[us]").tolist()))


class Description(NamedTuple):
    """What is known of an entity besides its readings."""

    label: str | None = None
    ward: str | None = None
    bed: str | None = None
    units: Mapping[str, str] = {}  # of its series whose variables declare none


@dataclass(frozen=True)
class Forecasts:
    """For each entity, every variable in its window at every horizon. Mere inputs are not given out."""

    entities: list[str]
    origins: Ints
    horizons: tuple[int, ...]
    series: Series
    answers: Answers  # by series, then horizon
    spans: tuple[str, ...]  # the names of those in `answers`
    model: str
    offsets: Ints  # per entity
    issued_at: int
    waiting_since: Ints  # per entity: arrival time of the oldest change that this forecast is the first to reflect
    heard_at: Ints  # per entity: arrival time of its newest reading
    stale: Flags  # per series
    alerts: dict[str, list[Episode]]  # those open, by entity
    descriptions: dict[str, Description]

    def __len__(self) -> int:
        return len(self.entities)

    def messages(self) -> Iterator[dict[str, Any]]:
        return (msgspec.to_builtins(message, builtin_types=(datetime,)) for message in self._messages())

    def encode(self, max_bytes: int) -> list[tuple[bytes, bytes]]:
        """Key and JSON value for each entity."""
        values = list(map(msgspec.json.encode, messages := self._messages()))
        for window in (window for window, data in enumerate(values) if len(data) > max_bytes):
            values[window] = self._shortened(window, messages[window], max_bytes)
        return list(zip(map(str.encode, self.entities), values, strict=True))

    def _entries(self) -> list[_Entry]:
        series, answers, count = self.series, self.answers, len(self.horizons)
        seen = _datetimes(series.time[series.start[1:] - 1])
        columns = (column.reshape(-1, count).tolist() for column in (answers.value, answers.lower, answers.upper))
        units = {
            number: series.variables.unit(series.variables.names[number]) for number in set(series.variable.tolist())
        }
        entries = list(map(_Entry, seen, self.stale.tolist(), *columns, map(units.get, series.variable.tolist())))
        for place, time, value in series.newest_doubted().tolist() if len(series.doubted) else ():
            entries[place].doubted = {"time": to_datetime(time), "value": value}
        amounts = series.variables.is_amount(series.variable).nonzero()[0]
        for name in AMOUNT_NUMBERS if len(amounts) else ():
            rows = getattr(answers, name).reshape(-1, count)[amounts].tolist()
            for place, row in zip(amounts.tolist(), rows, strict=True):
                setattr(entries[place], name, row)
        for column, span in enumerate(self.spans):
            numbers = answers.spans[:, column].reshape(-1, count, len(NUMBERS)).transpose(0, 2, 1)
            places = np.flatnonzero(~np.isnan(numbers[:, 0, 0]))
            for place, rows in zip(places.tolist(), numbers[places].tolist(), strict=True):
                setattr(entries[place], span, dict(zip(NUMBERS, rows, strict=True)))
        return entries

    def _messages(self) -> list[_Message]:
        series, published = self.series, self.series.variables.published[self.series.variable]
        names = map(series.variables.names.__getitem__, series.variable.tolist())
        entries = compress(zip(names, self._entries(), strict=True), published.tolist())
        counts, width = np.bincount(series.window[published], minlength=len(self)).tolist(), len(self.horizons) + 1
        times, issued_at = (
            _datetimes((self.origins[:, None] + (0, *self.horizons)).ravel()),
            to_datetime(self.issued_at),
        )
        messages = [
            _Message(
                entity, times[at], issued_at, self.model, offset, times[at + 1 : at + width], dict(islice(entries, own))
            )
            for entity, offset, own, at in zip(
                self.entities, self.offsets.tolist(), counts, range(0, len(times), width), strict=True
            )
        ]
        for message in messages if self.descriptions or self.alerts else ():
            opened, known = self.alerts.get(message.entity, ()), self.descriptions.get(message.entity, Description())
            message.label, message.ward, message.bed = known[:3]
            for name in known.units.keys() & message.variables.keys():
                message.variables[name].unit = message.variables[name].unit or known.units[name]
            message.alerts = [{name: getattr(one, name) for name in ALERT_FIELDS} for one in opened] or None
        return messages

    def _shortened(self, window: int, message: _Message, max_bytes: int) -> bytes:
        """Keeps the variables with the most readings, and says how many others it left out."""
        own = (self.series.window == window) & self.series.variables.published[self.series.variable]
        entries, readings = list(message.variables.items()), np.diff(self.series.start)[own]
        entries = [entries[place] for place in np.argsort(-readings, kind="stable")]
        message.variables, message.omitted = {}, len(entries)
        sizes = np.cumsum([len(msgspec.json.encode(entry)) for entry in entries])
        fitting = int(np.searchsorted(sizes, max_bytes - len(msgspec.json.encode(message))))
        message.variables, message.omitted = dict(entries[:fitting]), len(entries) - fitting
        return msgspec.json.encode(message)

    def table(self, **more: Floats) -> pl.DataFrame:
        series, count = self.series, len(self.horizons)
        window = series.window.repeat(count)
        columns = {
            "entity": pl.Series(self.entities, dtype=pl.String).gather(window),
            "origin": self.origins[window],
            "variable": pl.Series(series.variables.names, dtype=pl.String).gather(series.variable.repeat(count)),
            "time": (self.origins[series.window, None] + self.horizons).ravel(),
        }
        table = pl.DataFrame(columns | number_columns(self.answers, self.spans) | more, nan_to_null=True)
        return table.filter(series.variables.published[series.variable].repeat(count)).cast(
            table_schema(self.spans, more)
        )
