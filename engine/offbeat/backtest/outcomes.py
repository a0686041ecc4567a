"""What really happened: readings as the Engine took them, so with units converted and derived variables added."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from offbeat.base.arrays import FOREVER, NEVER, Ints, Records, offsets
from offbeat.base.durations import DAY
from offbeat.engine.engine import Engine
from offbeat.features.counters import rises
from offbeat.monitoring.matching import match, tolerance_at
from offbeat_connectors.files.spool import Scratch
from offbeat_connectors.readings import CLOSE, SET

_NOTED = {"entity": pl.String, "variable": pl.String, "time": pl.Int64, "value": pl.Float64, "action": pl.UInt8}
_SERIES = ["entity", "variable"]
PART_ROWS = 500_000


class Outcomes(Scratch):
    """Times are microseconds. `name` gives a variable's own name for any alias."""

    def __init__(self, engine: Engine, name: Callable[[str], str | None], folder: Path | None) -> None:
        super().__init__(folder)
        self._engine, self._name, self._noted, self._rows = engine, name, list[pl.DataFrame](), 0
        engine.on_changes = self._note

    def readings(self, since: int = NEVER, until: int = FOREVER, **equal: str) -> pl.DataFrame:
        """Entity, variable, time and value, in time order, as they stood at the end. A counter's are its rises."""
        settings = self._engine.settings
        earlier = pl.col("time").is_between(max(since - settings.forecast.lookback, NEVER), until)
        rows = (
            self._changes().filter(earlier, pl.col("action") < CLOSE, **equal).unique([*_SERIES, "time"], keep="last")
        )
        found = rows.filter(action=SET).drop("action").sort("time").collect()
        counters = {name: own.max_rate or np.inf for name, own in settings.variables.items() if own.kind == "counter"}
        if (counted := found["variable"].is_in(list(counters))).any():
            risen = [_risen(own, counters[key[1]]) for key, own in found.filter(counted).group_by(_SERIES)]
            found = pl.concat([found.filter(~counted), *risen]).sort("time")
        return found.filter(pl.col("time") >= since)

    def added_to(self, forecasts: pl.DataFrame) -> pl.DataFrame:
        """Adds the readings that match each time, as `actual`, and that time of the last day seen, as `yesterday`."""
        origin = forecasts["origin"].dt.epoch("us").to_numpy(writable=True)
        target = forecasts["time"].dt.epoch("us").to_numpy(writable=True)
        earlier = target + ((origin - target) // DAY).clip(max=-1) * DAY
        tolerance = tolerance_at(target - origin, self._engine.settings.forecast.lookback)
        readings = self.readings(int((earlier - tolerance).min()), int((target + tolerance).max()))
        readings = readings.sort(*_SERIES, "time")
        start, series = self._series_of(forecasts, readings)
        opened, closed = self._closes_around(forecasts)
        time = readings["time"].to_numpy(writable=True)
        value = np.append(readings["value"].to_numpy(), np.nan)  # the last is for no match
        actual = value[match(start, time, series, target, tolerance, origin, closed)]
        yesterday = value[match(start, time, series, earlier, tolerance, opened, origin)]
        return forecasts.hstack(pl.DataFrame({"actual": actual, "yesterday": yesterday}, nan_to_null=True))

    def _series_of(self, forecasts: pl.DataFrame, readings: pl.DataFrame) -> tuple[Ints, Ints]:
        """Returns where each series starts among sorted readings, and each forecast's series or -1."""
        names = {name: self._name(name) for name in forecasts["variable"].unique()}
        asked = forecasts.select("entity", pl.col("variable").replace_strict(names, return_dtype=pl.String))
        series = readings.group_by(_SERIES, maintain_order=True).len().with_row_index("number")
        found = asked.join(series, _SERIES, "left", maintain_order="left")["number"].cast(pl.Int64).fill_null(-1)
        return offsets(series["len"].cast(pl.Int64).to_numpy()), found.to_numpy(writable=True)

    def _closes_around(self, forecasts: pl.DataFrame) -> tuple[Ints, Ints]:
        """Returns the times of each entity's last close before the forecast's origin, and its first from then on."""
        closes = self._changes().filter(action=CLOSE).select("entity", "time").sort("time").collect()
        rows = forecasts.select("entity", pl.col("origin").dt.epoch("us")).with_row_index("place").sort("origin")
        keys: dict[str, Any] = {"left_on": "origin", "right_on": "time", "by": "entity", "check_sortedness": False}
        before = rows.join_asof(closes, allow_exact_matches=False, **keys).sort("place")["time"]
        after = rows.join_asof(closes, strategy="forward", **keys).sort("place")["time"]
        return before.fill_null(NEVER).to_numpy(writable=True), after.fill_null(FOREVER).to_numpy(writable=True)

    def _note(self, changes: Records) -> None:
        entities, variables = self._engine.entities.names, self._engine.variables.names or [""]
        columns = {
            "entity": [entities[slot] for slot in changes["slot"].tolist()],
            "variable": pl.Series(variables).gather(changes["variable"].clip(0, len(variables) - 1)),
        }
        self._noted.append(pl.DataFrame(columns | {name: changes[name].copy() for name in list(_NOTED)[2:]}, _NOTED))
        self._rows += len(changes)
        if self._rows >= PART_ROWS:
            self._changes()

    def _changes(self) -> pl.LazyFrame:
        if self._noted:
            self.add(pl.concat(self._noted))
            self._noted, self._rows = [], 0
        return self.scan(pl.DataFrame(schema=_NOTED))


def _risen(series: pl.DataFrame, max_rate: float) -> pl.DataFrame:
    time, total = (series[name].to_numpy(writable=True) for name in ("time", "value"))
    return series.with_columns(value=rises(time, total, max_rate))[1:]
