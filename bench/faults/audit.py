"""Checks what a deployment did against what it was sent, with none of the Engine's code.

Windows are rebuilt from the journal in plain dictionaries. Only the step from readings to a forecast is Offbeat's.
"""

import io
import json
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from faults.pages import CLOSE, ERASURE, MERGE, REOPEN, TEMPORARY, WINDOW, Entry, audit_pages, micros
from offbeat.base.arrays import key_of, offsets
from offbeat.forecasting.forecaster import Forecaster
from offbeat.windows.grid import CELL, Windows
from offbeat.windows.screening import rules_of
from offbeat.windows.summary import BLANK, recall
from offbeat.windows.variables import Variables

JOURNAL_HEADER_BYTES = 14  # of which the last eight are the time of arrival
ROW_BITS = 20  # a row's number is its record's offset, then its place in the record
TOLERANCE = 1e-4  # of a forecast's largest number. float32 sums differ in their last digits with the batch.
STALE = "stale"  # the variable of readings that are sent after a close, which the Engine must reject
ARCHIVED = "archived"  # and of those far older than the look-back, which it must accept and keep out of windows
GAPS_PER_LOOKBACK = 8  # after a longer gap than the look-back over this, a time may be held until the next bears it out


@dataclass(frozen=True)
class Trace:
    inputs: dict[tuple[int, int], bytes]  # by partition and offset
    bad: set[bytes]
    journal: dict[int, dict[int, bytes]]  # by partition, then offset: everything that was ever in it
    written: dict[tuple[int, int], int]  # by partition and offset, when each record was first found there
    forecasts: list[dict]
    dead_letters: set[tuple[int, int]]  # the input partition and offset that each names
    applied: int  # by the Engines' own count, in their last snapshots
    alerts: list[dict]  # as published
    delivered: list[dict]  # as the webhook took them
    calm_at: int  # when the faults were over and every forecast was out. The stays that were left were closed later.
    erased: list[str]
    receipts: set[str]  # each one's id is its place in `erased`
    stored: list[bytes]  # every record left in Offbeat's own topics
    learned: set[int]  # the keys in the replay store


def _rows(record: bytes) -> list[tuple]:
    if not record.startswith(b"OBJL"):
        return []
    rows = pl.read_ipc_stream(io.BytesIO(record[JOURNAL_HEADER_BYTES:]))
    return rows.select("source", "record", "entity", pl.col("time").to_physical(), "variable", "value", "action").rows()


class _Follower:
    """Goes through the journal as an Engine should."""

    def __init__(self, good: dict[tuple[int, int], dict], merged: dict[str, dict], calm_at: int) -> None:
        """`merged` has each survivor's window as it was under the old name, where that is known already."""
        self._good, self.merged, self._closed, self._forwarding = good, merged, {}, set()
        self.windows, self.clocks, self.changed_at = defaultdict(dict), {}, {}
        self.seen, self.repeats, self.altered = set(), 0, 0
        self.unforwarded = Counter()  # what is due to survivors, less what has reached them
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        self._calm_at = calm_at
        self.last_changes: dict[str, tuple[int, int]] = {}  # the offset and the clock, of the stays that were left

    def take(self, offset: int, written: int, record: bytes, rows: list[tuple]) -> None:
        arrival = int.from_bytes(record[JOURNAL_HEADER_BYTES - 8 : JOURNAL_HEADER_BYTES], signed=True)
        for name in json.loads(record[JOURNAL_HEADER_BYTES:]) if record.startswith(b"OBJE") else ():
            self._forget(name)
            self.entries[name].append(Entry(offset, arrival, written, ERASURE, arrival))
        for source, position, *row in rows:
            topic, partition, _ = source.split("/")
            place = (
                (topic, partition, position) if topic.endswith("journal") else (int(partition), position >> ROW_BITS)
            )
            self.repeats += place in self.seen
            if place in self.seen or row[2] == STALE:
                continue
            self.seen.add(place)
            if topic.endswith("journal"):
                self.unforwarded[tuple(row)] -= 1
            else:
                sent = self._good.get(place)
                expected = sent and [sent["entity"], micros(sent["time"]), sent.get("variable"), sent.get("value")]
                self.altered += expected != row[:4]
            entity, time, variable, value, action = row
            if entity not in self._forwarding:
                self.entries[entity].append(Entry(offset, arrival, written, action, time, variable, value))
            if action == CLOSE and arrival > self._calm_at and entity in self.changed_at:
                self.last_changes[entity] = self.changed_at[entity], self.clocks[entity]
            self._apply(offset, *row)

    def window_for(self, forecast: dict, lookback: int) -> tuple[int, dict]:
        """The entity's clock and window. A newest time that may be held is left out, if the forecast left it out."""
        entity, origin = forecast["entity"], micros(forecast["origin"])
        clock, window = self.clocks[entity], self.windows[entity]
        if clock - origin > lookback // GAPS_PER_LOOKBACK:
            earlier = {cell: value for cell, value in window.items() if cell[0] < clock and value is not None}
            return max((time for time, _ in earlier), default=clock), earlier
        return clock, window

    def _apply(
        self, offset: int, entity: str, time: int, variable: str | None, value: float | None, action: int
    ) -> None:
        survivor = entity.removesuffix(TEMPORARY)
        if entity in self._forwarding or action == MERGE:
            self.unforwarded[survivor, time, variable, value, WINDOW if action == MERGE else action] += 1
            if action == MERGE:
                self.merged[survivor] = self._forget(entity)
                self._forwarding.add(entity)
        elif action == CLOSE:  # nothing later has been sent of its entity
            self._closed[entity] = self._forget(entity)
        elif action in (REOPEN, WINDOW):
            earlier = self._closed.pop(entity) if action == REOPEN else self.merged.get(entity, {})
            self.windows[entity], self.changed_at[entity] = earlier | self.windows[entity], offset
            self.clocks[entity] = self._newest(entity, time)
        elif variable != ARCHIVED:
            self.changed_at[entity], self.windows[entity][time, variable] = offset, value  # None retracts
            if value is not None:
                self.clocks[entity] = max(self.clocks.get(entity, time), time)
            elif time == self.clocks[entity]:
                self.clocks[entity] = self._newest(entity, time)

    def _newest(self, entity: str, otherwise: int) -> int:
        return max((at for (at, _), own in self.windows[entity].items() if own is not None), default=otherwise)

    def _forget(self, entity: str) -> dict:
        self.changed_at.pop(entity, None), self.clocks.pop(entity, None)
        return self.windows.pop(entity, {})


def audit(trace: Trace, forecaster: Forecaster, *, recompute: bool) -> dict[str, float]:
    """Every count under "faults" should be 0."""
    good = {place: json.loads(data) for place, data in trace.inputs.items() if data not in trace.bad}
    published, recomputer, merged = defaultdict(list), _Recomputer(forecaster), {}
    for forecast in trace.forecasts:
        published[zlib.crc32(forecast["entity"].encode()) % len(trace.journal), forecast["offset"]].append(forecast)
    journal = [(part, *one, _rows(one[1])) for part, own in trace.journal.items() for one in sorted(own.items())]
    lookback = forecaster.forecast.lookback
    for last_pass in (False, True):  # the first finds the windows that merges carry from one partition to another
        follower = _Follower(good, merged, trace.calm_at)
        for partition, offset, record, rows in journal:
            follower.take(offset, trace.written[partition, offset], record, rows)
            for forecast in published.get((partition, offset), ()) if recompute and last_pass else ():
                if forecast["entity"] in follower.clocks:
                    recomputer.add(forecast, *follower.window_for(forecast, lookback))
    recomputer.flush()

    last = {forecast["entity"]: forecast for forecast in sorted(trace.forecasts, key=lambda one: one["offset"])}
    bad = trace.inputs.keys() - good.keys()
    faults = {
        "journal_records_unseen": sum(max(found, default=-1) + 1 - len(found) for found in trace.journal.values()),
        "readings_lost": len(good.keys() - follower.seen),
        "readings_altered": follower.altered,
        "transfers_lost_or_invented": sum(map(abs, follower.unforwarded.values())),
        "applied_less_sent": trace.applied - len(good),
        "entities_behind": sum(
            entity not in last or last[entity]["offset"] < offset or micros(last[entity]["origin"]) != clock
            for entity, (offset, clock) in follower.last_changes.items()
        ),
        "bad_not_dead_lettered": len(bad - trace.dead_letters),
        "good_dead_lettered": len(trace.dead_letters - bad),
    }
    facts = {
        "good_records": len(good),
        "bad_records": len(bad),
        "entities": len(last),
        "journalled_twice": follower.repeats,
    }
    facts |= {
        "forecasts": len(trace.forecasts),
        "erasures": len(trace.erased),
    }
    facts["long_gaps"] = sum(_long_gaps(entries, lookback) for entries in follower.entries.values())
    facts_of_pages, faults_of_pages = audit_pages(
        follower.entries, trace.alerts, trace.delivered, lookback, trace.calm_at
    )
    if recompute:
        faults["forecasts_that_differ"] = len(trace.forecasts) - sum(gap <= TOLERANCE for gap in recomputer.gaps)
        facts["largest_relative_difference"] = max(recomputer.gaps)
    return facts | facts_of_pages | {"faults": faults | faults_of_pages | _of_erasures(trace)}


def _long_gaps(entries: list[Entry], lookback: int) -> int:
    times = sorted(entry.time for entry in entries if entry.value is not None and entry.variable != ARCHIVED)
    return int((np.diff(times) > lookback // GAPS_PER_LOOKBACK).sum())


def _of_erasures(trace: Trace) -> dict[str, int]:
    stored = b"\n".join([*trace.stored, *(repr(_rows(record)).encode() for record in trace.stored)])
    return {
        "erasures_with_no_receipt": len({str(place) for place in range(len(trace.erased))} - trace.receipts),
        "erased_yet_stored": sum(name.encode() in stored or key_of(name) in trace.learned for name in trace.erased),
    }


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
        model = self._forecaster.model
        rules = rules_of(variables, model.encoder.fence(variables) if model else None), forecast.remembered // 2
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
            found = np.reshape(
                [[entries[n][key] for key in ("value", "lower", "upper")] for n in names], numbers[own].shape
            )
            # An interval's end near zero is a difference of large numbers, and carries their rounding.
            size = 1 + abs(numbers[own]).max(axis=1, keepdims=True)
            self.gaps.append(float((abs(found - numbers[own]) / size).max(initial=0)))
