"""What really happened: readings as the Engine took them, so with units converted and derived variables added."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from offbeat.base.arrays import FOREVER, NEVER, Records
from offbeat.base.durations import DAY
from offbeat.engine.engine import Engine
from offbeat.features.counters import rises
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
        """With `actual` and `yesterday`: the reading nearest each time, and nearest that time of the last day seen.

        As in live scoring, it must be within a quarter of the lead, and no close may lie between it and the origin.
        """
        origin, target, lookback = pl.col("origin"), pl.col("target"), self._engine.settings.forecast.lookback
        names = {name: self._name(name) for name in forecasts["variable"].unique()}
        rows = forecasts.select(
            "entity",
            pl.col("variable").replace_strict(names),
            origin.dt.epoch("us"),
            target=pl.col("time").dt.epoch("us"),
        ).with_row_index("place")
        rows = rows.with_columns(
            slack=(target - origin).clip(0, lookback) // 4,
            before=target + ((origin - target) // DAY).clip(None, -1) * DAY,
        )
        since, until = rows.select((pl.col("before") - pl.col("slack")).min(), (target + pl.col("slack")).max()).row(0)
        seen, closes = (
            self.readings(since, until),
            self._changes().filter(action=CLOSE).select("entity", "time").collect(),
        )
        ordered: dict[str, Any] = {"check_sortedness": False}
        opened, closed = (
            closes.select("entity", pl.col("time").alias(name)).sort(name) for name in ("opened", "closed")
        )
        around: dict[str, Any] = {"left_on": "origin", "by": "entity", **ordered}
        rows = rows.sort("origin").join_asof(opened, right_on="opened", allow_exact_matches=False, **around)
        rows = rows.join_asof(closed, right_on="closed", strategy="forward", **around)
        time, columns = pl.col("time"), []
        for name, wanted, allowed in (
            ("actual", "target", time.is_between(origin, pl.col("closed").fill_null(FOREVER), "right")),
            ("yesterday", "before", time.is_between(pl.col("opened").fill_null(NEVER), origin, "right")),
        ):
            found = rows.sort(wanted).join_asof(
                seen, left_on=wanted, right_on="time", by=_SERIES, strategy="nearest", **ordered
            )
            near = (time - pl.col(wanted)).abs() <= pl.col("slack")
            columns.append(found.sort("place").select(pl.when(near & allowed).then("value").alias(name)).to_series())
        return forecasts.hstack(columns)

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
