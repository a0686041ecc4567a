"""Checks what a deployment did against what it was sent, with none of the Engine's code.

Windows are rebuilt from the journal in plain dictionaries. Only the step from readings to a forecast is Offbeat's.
"""

import io
import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from offbeat.base.arrays import offsets
from offbeat.forecasting.forecaster import Forecaster
from offbeat.windows.grid import CELL, Windows
from offbeat.windows.memory import BLANK, recall
from offbeat.windows.variables import Variables

JOURNAL_HEADER_BYTES = 14
ROW_BITS = 20  # a row's number is its record's offset, then its place in the record
TOLERANCE = 1e-4  # relative. float32 sums differ in their last digits with the size of the batch.
STALE = "stale"  # the variable of readings that are sent after a close, which the Engine must reject
ARCHIVED = "archived"  # and of those far older than the look-back, which it must accept and keep out of windows


@dataclass(frozen=True)
class Trace:
    inputs: dict[tuple[int, int], bytes]  # by partition and offset
    bad: set[bytes]
    journal: dict[int, dict[int, bytes]]  # by partition, then offset: everything that was ever in it
    forecasts: list[dict]
    dead_letters: set[tuple[int, int]]  # the input partition and offset that each names
    applied: int  # by the Engines' own count, in their last snapshots


def micros(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp() * 1e6)


def _rows(record: bytes) -> list[tuple]:
    rows = pl.read_ipc_stream(io.BytesIO(record[JOURNAL_HEADER_BYTES:]))
    return rows.select("source", "record", "entity", pl.col("time").to_physical(), "variable", "value").rows()


def audit(trace: Trace, forecaster: Forecaster, *, recompute: bool) -> dict[str, float]:
    """Every count under "faults" should be 0."""
    good = {place: json.loads(data) for place, data in trace.inputs.items() if data not in trace.bad}
    published = defaultdict(list)
    for forecast in trace.forecasts:
        published[forecast["entity"], forecast["offset"]].append(forecast)
    seen, repeats, altered, changed_at, clocks = set(), 0, 0, {}, {}
    recomputer = _Recomputer(forecaster)
    for records in trace.journal.values():
        windows = defaultdict(dict)
        for offset, record in sorted(records.items()):
            for source, position, entity, time, variable, value in _rows(record):
                place = int(source.split("/")[1]), position >> ROW_BITS
                repeats += place in seen
                if place in seen or variable == STALE:
                    continue
                seen.add(place)
                sent = good.get(place)
                expected = sent and (sent["entity"], micros(sent["time"]), sent.get("variable"), sent.get("value"))
                altered += expected != (entity, time, variable, value)
                if variable == ARCHIVED:
                    continue
                if variable is None:  # a close, which is the last that is sent of its entity
                    del changed_at[entity], windows[entity]
                    continue
                changed_at[entity] = offset
                windows[entity][time, variable] = value  # None retracts
                if value is not None:
                    clocks[entity] = max(clocks.get(entity, time), time)
                elif time == clocks[entity]:
                    clocks[entity] = max(
                        (at for (at, _), own in windows[entity].items() if own is not None), default=time
                    )
            for entity, window in windows.items() if recompute else ():
                for forecast in published.get((entity, offset), ()):
                    recomputer.add(forecast, clocks[entity], window)
    recomputer.flush()

    last = {forecast["entity"]: forecast for forecast in sorted(trace.forecasts, key=lambda one: one["offset"])}
    bad = trace.inputs.keys() - good.keys()
    faults = {
        "journal_records_unseen": sum(max(found, default=-1) + 1 - len(found) for found in trace.journal.values()),
        "readings_lost": len(good.keys() - seen),
        "readings_altered": altered,
        "applied_less_sent": trace.applied - len(good),
        "entities_behind": sum(
            entity not in last or last[entity]["offset"] < offset or micros(last[entity]["origin"]) != clocks[entity]
            for entity, offset in changed_at.items()
        ),
        "bad_not_dead_lettered": len(bad - trace.dead_letters),
        "good_dead_lettered": len(trace.dead_letters - bad),
    }
    facts = {"good_records": len(good), "bad_records": len(bad), "entities": len(clocks), "journalled_twice": repeats}
    facts["forecasts"] = len(trace.forecasts)
    if recompute:
        faults["forecasts_that_differ"] = len(trace.forecasts) - sum(gap <= TOLERANCE for gap in recomputer.gaps)
        facts["largest_relative_difference"] = max(recomputer.gaps)
    return facts | {"faults": faults}


class _Recomputer:
    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster, self._numbers, self._waiting = forecaster, {}, []
        self.gaps: list[float] = []

    def add(self, forecast: dict, clock: int, window: dict[tuple[int, str], float | None]) -> None:
        cells = [
            (time, value, self._numbers.setdefault(name, len(self._numbers)))
            for (time, name), value in window.items()
            if value is not None
        ]
        rows = np.array(sorted(cells), CELL)
        older = np.searchsorted(rows["time"], clock - self._forecaster.forecast.lookback, side="right")
        self._waiting.append((forecast, clock, rows[:older], rows[older:]))
        if len(self._waiting) == 128:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        (forecasts, clocks, older, cells), self._waiting = zip(*self._waiting, strict=True), []
        variables, horizons = Variables({}, len(self._numbers), self._numbers), self._forecaster.forecast.horizons
        start, edges = (offsets(np.array([len(own) for own in parts])) for parts in (cells, older))
        forecast, cells, origin = self._forecaster.forecast, np.concatenate(cells), np.array(clocks)
        unstored = BLANK, np.zeros_like(start), start[:0], np.concatenate(older), edges[:-1], edges[1:], BLANK
        rules = variables.kind, variables.turn, forecast.remembered // 2
        memory_start, memory = recall(start, cells, origin - forecast.lookback, *unstored, *rules)
        windows = Windows(origin, start, cells, memory, memory_start)
        series = self._forecaster.describe(windows, variables)
        answers = self._forecaster.answer(series, series.at_horizons(windows.origin, horizons))
        numbers = np.stack([x.reshape(-1, len(horizons)) for x in (answers.value, answers.lower, answers.upper)], 1)
        for place, forecast in enumerate(forecasts):
            own = series.window == place
            names, entries = [variables.names[number] for number in series.variable[own]], forecast["variables"]
            heading = micros(forecast["origin"]), forecast["model"], sorted(entries)
            heading += ([micros(time) - clocks[place] for time in forecast["times"]],)
            if heading != (clocks[place], self._forecaster.name, sorted(names), list(horizons)):
                self.gaps.append(np.inf)
                continue
            found = np.reshape([[entries[n][key] for key in ("value", "lower", "upper")] for n in names], (-1,))
            expected = numbers[own].ravel()
            self.gaps.append(float((abs(found - expected) / (1 + abs(expected))).max(initial=0)))
