"""Checks what a deployment did against what it was sent, with none of the Engine's code.

Windows are rebuilt from the journal in plain dictionaries. Only the step from readings to a forecast is Offbeat's.
"""

import io
import json
import sys
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import polars as pl

from offbeat.base.arrays import key_of, offsets
from offbeat.forecasting.forecaster import Forecaster
from offbeat.windows.grid import CELL, Windows
from offbeat.windows.memory import BLANK, recall
from offbeat.windows.variables import Variables

JOURNAL_HEADER_BYTES = 14
ROW_BITS = 20  # a row's number is its record's offset, then its place in the record
TOLERANCE = 1e-4  # of a forecast's largest number. float32 sums differ in their last digits with the batch.
STALE = "stale"  # the variable of readings that are sent after a close, which the Engine must reject
ARCHIVED = "archived"  # and of those far older than the look-back, which it must accept and keep out of windows
TEMPORARY = "-unknown"  # ends the name under which a stay goes until it is merged
RULE = {"variable": "MAP", "below": 60, "within": "1h"}
READING, RETRACTION, CLOSE, REOPEN, MERGE, _, WINDOW = range(7)  # a journal row's actions


@dataclass(frozen=True)
class Trace:
    inputs: dict[tuple[int, int], bytes]  # by partition and offset
    bad: set[bytes]
    journal: dict[int, dict[int, bytes]]  # by partition, then offset: everything that was ever in it
    forecasts: list[dict]
    dead_letters: set[tuple[int, int]]  # the input partition and offset that each names
    applied: int  # by the Engines' own count, in their last snapshots
    alerts: dict[int, dict]  # as published, by offset
    delivered: list[tuple[int, dict]]  # as the webhook took them
    erased: list[str]
    receipts: set[str]  # each one's id is its place in `erased`
    stored: list[bytes]  # every record left in Offbeat's own topics
    learned: set[int]  # the keys in the replay store


def micros(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp() * 1e6)


def _rows(record: bytes) -> list[tuple]:
    if not record.startswith(b"OBJL"):
        return []
    rows = pl.read_ipc_stream(io.BytesIO(record[JOURNAL_HEADER_BYTES:]))
    return rows.select("source", "record", "entity", pl.col("time").to_physical(), "variable", "value", "action").rows()


class _Follower:
    """Goes through the journal as an Engine should."""

    def __init__(self, good: dict[tuple[int, int], dict], merged: dict[str, dict]) -> None:
        """`merged` has each survivor's window as it was under the old name, where that is known already."""
        self._good, self.merged, self._closed, self._forwarding = good, merged, {}, set()
        self.windows, self.clocks, self.changed_at = defaultdict(dict), {}, {}
        self.seen, self.repeats, self.altered = set(), 0, 0
        self.unforwarded = Counter()  # what is due to survivors, less what has reached them
        self.crossings, self._watched = [], {}

    def take(self, offset: int, record: bytes, rows: list[tuple]) -> None:
        for name in json.loads(record[JOURNAL_HEADER_BYTES:]) if record.startswith(b"OBJE") else ():
            self._forget(name)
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
            self._apply(offset, *row)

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
            self._watched[entity] = max(self._watched.get(entity, time), time)
        elif variable != ARCHIVED:
            self.changed_at[entity], self.windows[entity][time, variable] = offset, value  # None retracts
            if value is not None:
                self.clocks[entity] = max(self.clocks.get(entity, time), time)
            elif time == self.clocks[entity]:
                self.clocks[entity] = self._newest(entity, time)
            if variable == RULE["variable"] and value is not None and time > self._watched.get(entity, -np.inf):
                self._watched[entity] = time
                self.crossings += [(entity, time)] * (value < RULE["below"])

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
    for last_pass in (False, True):  # the first finds the windows that merges carry from one partition to another
        follower = _Follower(good, merged)
        for partition, offset, record, rows in journal:
            follower.take(offset, record, rows)
            for forecast in published.get((partition, offset), ()) if recompute and last_pass else ():
                if forecast["entity"] in follower.clocks:
                    recomputer.add(forecast, follower.clocks[forecast["entity"]], follower.windows[forecast["entity"]])
    recomputer.flush()

    last = {forecast["entity"]: forecast for forecast in sorted(trace.forecasts, key=lambda one: one["offset"])}
    bad, clocks = trace.inputs.keys() - good.keys(), follower.clocks
    faults = {
        "journal_records_unseen": sum(max(found, default=-1) + 1 - len(found) for found in trace.journal.values()),
        "readings_lost": len(good.keys() - follower.seen),
        "readings_altered": follower.altered,
        "transfers_lost_or_invented": sum(map(abs, follower.unforwarded.values())),
        "applied_less_sent": trace.applied - len(good),
        "entities_behind": sum(
            entity not in last or last[entity]["offset"] < offset or micros(last[entity]["origin"]) != clocks[entity]
            for entity, offset in follower.changed_at.items()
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
        "alerts_delivered": len(trace.delivered),
        "erasures": len(trace.erased),
    }
    facts["crossings"] = len(follower.crossings)
    if recompute:
        faults["forecasts_that_differ"] = len(trace.forecasts) - sum(gap <= TOLERANCE for gap in recomputer.gaps)
        facts["largest_relative_difference"] = max(recomputer.gaps)
    return facts | {"faults": faults | _of_alerts(trace, follower.crossings) | _of_erasures(trace)}


def identity(message: dict) -> tuple:
    """What the repeats of a message have in common."""
    return message["id"], "end" if message["end"] else message.get("sequence")


def _of_alerts(trace: Trace, crossings: list[tuple[str, int]]) -> dict[str, int]:
    """An alert of an entity that has been erased need not be delivered."""
    erased, spans = {name + end for name in trace.erased for end in ("", TEMPORARY)}, defaultdict(dict)
    live = (one for one in trace.alerts.values() if one.get("rule") and not one.get("historic"))
    due = {identity(one) for one in live if one["entity"] not in erased}
    firsts = defaultdict(dict)  # by entity, the offsets in the order that they first came
    for offset, one in trace.delivered:
        firsts[one["entity"]][offset] = None
    ended = {one["id"] for _, one in trace.delivered if one["end"]}
    last = {one["id"]: one for _, one in trace.delivered}  # a reopening may open one again
    for offset, one in trace.delivered:
        if one["end"] or one["id"] not in ended or last[one["id"]] is one:
            spans[one["entity"]][offset] = micros(one["start"]), micros(one["end"]) if one["end"] else np.inf
    missed = [
        (entity, time)
        for entity, time in crossings
        if entity not in erased and not any(start <= time <= end for start, end in spans[entity].values())
    ]
    for entity, time in missed[:20]:
        print(f"no alert held {entity} at {datetime.fromtimestamp(time / 1e6, UTC)}", file=sys.stderr)
    return {
        "alerts_undelivered": len(due - {identity(one) for _, one in trace.delivered}),
        "alerts_out_of_order": sum(later < earlier for came in firsts.values() for earlier, later in pairwise(came)),
        "crossings_with_no_alert": len(missed),
    }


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
            found = np.reshape(
                [[entries[n][key] for key in ("value", "lower", "upper")] for n in names], numbers[own].shape
            )
            # An interval's end near zero is a difference of large numbers, and carries their rounding.
            size = 1 + abs(numbers[own]).max(axis=1, keepdims=True)
            self.gaps.append(float((abs(found - numbers[own]) / size).max(initial=0)))
