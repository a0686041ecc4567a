"""A batch of forecasts, and its two outward forms: messages and a table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import compress
from typing import Any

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
ALERT_FIELDS = ("id", "rule", "variable", "cause", "value", "unit", "chance")
FORECAST_TABLE = pl.Schema(
    {"entity": pl.String(), "origin": TIME, "variable": pl.String(), "time": TIME}
    | dict.fromkeys(NUMBERS, pl.Float64())
)


def _span_columns(span: str) -> tuple[str, str, str]:
    return span, f"{span}_lower", f"{span}_upper"


def table_schema(spans: Iterable[str]) -> pl.Schema:
    return pl.Schema({**FORECAST_TABLE} | {name: pl.Float64() for span in spans for name in _span_columns(span)})


def number_columns(answers: Answers, spans: Iterable[str]) -> dict[str, Floats]:
    columns = {name: getattr(answers, name) for name in NUMBERS}
    for place, span in enumerate(spans):
        columns |= zip(_span_columns(span), answers.spans[:, place].T, strict=True)
    return columns


def _datetimes(micros: Ints) -> list[datetime]:
    return list(map(EPOCH.__add__, micros.astype("timedelta64[us]").tolist()))


@dataclass(frozen=True)
class Assessment:
    """One rule, on the windows of a batch that have its variable."""

    rule: str
    window: Ints
    last: Floats
    chance: Floats
    open: Flags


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
    assessments: list[Assessment]
    labels: dict[str, str]  # from the entity table

    def __len__(self) -> int:
        return len(self.entities)

    def messages(self) -> Iterator[dict[str, Any]]:
        series, answers = self.series, self.answers
        seen, names = _datetimes(series.time[series.start[1:] - 1]), series.variables.names
        columns = (
            column.reshape(-1, len(self.horizons)).tolist() for column in (answers.value, answers.lower, answers.upper)
        )
        entries: list[tuple[str, dict[str, Any]]] = [
            (names[number], {"last_seen": time, "stale": stale, "value": value, "lower": lower, "upper": upper})
            for number, time, stale, value, lower, upper in zip(
                series.variable.tolist(), seen, self.stale.tolist(), *columns, strict=True
            )
        ]
        for place, time, value in series.newest_doubted().tolist():
            entries[place][1]["doubted"] = {"time": to_datetime(time), "value": value}
        amounts = np.flatnonzero(series.variables.is_amount(series.variable))
        for name in AMOUNT_NUMBERS if len(amounts) else ():
            rows = getattr(answers, name).reshape(-1, len(self.horizons))[amounts].tolist()
            for place, row in zip(amounts.tolist(), rows, strict=True):
                entries[place][1][name] = row
        for column, span in enumerate(self.spans):
            numbers = answers.spans[:, column].reshape(-1, len(self.horizons), len(NUMBERS)).transpose(0, 2, 1)
            places = np.flatnonzero(~np.isnan(numbers[:, 0, 0]))
            for place, rows in zip(places.tolist(), numbers[places].tolist(), strict=True):
                entries[place][1][span] = dict(zip(NUMBERS, rows, strict=True))
        published = series.variables.published[series.variable]
        entries = entries if published.all() else list(compress(entries, published))
        edges = np.searchsorted(series.window[published], np.arange(len(self) + 1)).tolist()
        issued_at, width = to_datetime(self.issued_at), len(self.horizons) + 1
        times = _datetimes((self.origins[:, None] + (0, *self.horizons)).ravel())
        for index, (entity, offset) in enumerate(zip(self.entities, self.offsets.tolist(), strict=True)):
            message = {
                "entity": entity,
                "origin": times[index * width],
                "issued_at": issued_at,
                "model": self.model,
                "offset": offset,
                "times": times[index * width + 1 : (index + 1) * width],
                "variables": dict(entries[edges[index] : edges[index + 1]]),
            }
            if entity in self.labels:
                message["label"] = self.labels[entity]
            if entity in self.alerts:
                message["alerts"] = [{name: getattr(one, name) for name in ALERT_FIELDS} for one in self.alerts[entity]]
            yield message

    def encode(self, max_bytes: int) -> list[tuple[bytes, bytes]]:
        """Key and JSON value for each entity."""
        encoded = []
        for window, message in enumerate(self.messages()):
            data = msgspec.json.encode(message)
            data = data if len(data) <= max_bytes else self._shortened(window, message, max_bytes)
            encoded.append((message["entity"].encode(), data))
        return encoded

    def _shortened(self, window: int, message: dict[str, Any], max_bytes: int) -> bytes:
        """Keeps the variables with the most readings, and says how many others it left out."""
        own = (self.series.window == window) & self.series.variables.published[self.series.variable]
        entries, readings = list(message["variables"].items()), np.diff(self.series.start)[own]
        entries = [entries[place] for place in np.argsort(-readings, kind="stable")]
        bare = message | {"variables": {}, "omitted": len(entries)}
        sizes = np.cumsum([len(msgspec.json.encode(entry)) for entry in entries])
        fitting = int(np.searchsorted(sizes, max_bytes - len(msgspec.json.encode(bare))))
        return msgspec.json.encode(bare | {"variables": dict(entries[:fitting]), "omitted": len(entries) - fitting})

    def table(self) -> pl.DataFrame:
        series, count = self.series, len(self.horizons)
        window = series.window.repeat(count)
        columns = {
            "entity": pl.Series(self.entities, dtype=pl.String).gather(window),
            "origin": self.origins[window],
            "variable": pl.Series(series.variables.names, dtype=pl.String).gather(series.variable.repeat(count)),
            "time": (self.origins[series.window, None] + self.horizons).ravel(),
        }
        table = pl.DataFrame(columns | number_columns(self.answers, self.spans), nan_to_null=True)
        return table.filter(series.variables.published[series.variable].repeat(count)).cast(table_schema(self.spans))
