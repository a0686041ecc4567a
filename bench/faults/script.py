"""What is sent: real stays, with corrections, bad records, closes, reopenings, merges, erasures and backlogs."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from faults.audit import ARCHIVED, STALE, TEMPORARY
from offbeat import Settings
from offbeat.base.durations import DAY
from offbeat.windows.thinning import thinning_period

BACKLOG_EVERY, BACKLOG = 10_000, 1500  # readings between them, and sent all at once in each
ARCHIVE = 200  # old readings, for each of a few entities, in a backlog
LONG_AGO = datetime(1999, 1, 1, tzinfo=UTC)


class Step(NamedTuple):
    """One reading's worth."""

    records: list[tuple[str, bytes]]  # with their keys
    erase: list[str]  # once all that has been sent is in the journal
    hurried: bool


def plain(readings: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Leaves out what thinning and the rules for clock jumps would act on: the audit's windows have neither."""
    lookback, time = settings.forecast.lookback, pl.col("time")
    readings = readings.sort("time", maintain_order=True).with_columns(
        time.dt.truncate(f"{thinning_period(lookback)}us")
    )
    return readings.filter((time.diff().dt.total_microseconds().fill_null(0).max() < lookback // 8).over("entity"))


def drifting(readings: pl.DataFrame, span: int) -> pl.DataFrame:
    """Every variable gains a daily cycle, which grows to one standard deviation over so many readings."""
    share, value = (pl.int_range(pl.len()) / span).clip(upper_bound=1), pl.col("value")
    cycle = (2 * np.pi * (pl.col("time").dt.epoch("us") % DAY) / DAY).sin()
    size = (value.quantile(0.84) - value.quantile(0.16)).over("variable") / 2
    return readings.with_columns(value=(value + share * size * cycle).round(3))


def script(readings: pl.DataFrame, bad: set[bytes], seed: int, told: Counter[str]) -> Iterator[Step]:
    """Some readings are corrected or retracted later, so a repeat would show. It counts the events in `told`."""
    rng, later, erasures = random.Random(seed), defaultdict(list), defaultdict(list)
    time = pl.col("time")
    # An event comes only after the last of its entity's readings at one time.
    marks = readings.select(last=pl.col("entity").is_last_distinct(), pause=(time != time.shift(-1)).over("entity"))
    names, merging, moments, reopened = {}, {}, Counter(), set()
    for place, (row, (last, pause)) in enumerate(zip(readings.iter_rows(named=True), marks.iter_rows(), strict=True)):
        stay, luck, faulty = row["entity"], rng.random(), None
        if stay not in names:
            merging[stay] = rng.randint(2, 10) if rng.random() < 0.25 else None
            names[stay] = stay + TEMPORARY * bool(merging[stay])
        sent, moments[stay] = (
            row | {"entity": names[stay], "time": row["time"].isoformat()},
            moments[stay] + bool(pause),
        )
        head, usual = {"entity": names[stay], "time": sent["time"]}, not merging[stay] and moments[stay] > 10
        if luck < 0.02:
            later[place + rng.randint(1, 200)].append(sent)
            sent = sent | {"value": 2 * sent["value"] + 1}
        elif luck < 0.025 and not merging[stay]:
            later[place + rng.randint(1, 200)].append(sent | {"value": None, "retract": True})
        elif 0.025 <= luck < 0.03:
            faulty = rng.choice([{"time": "noon"}, {"value": "high"}, {"entity": None}, {"time": "2999-01-01T00:00Z"}])
        if pause and moments[stay] == merging[stay]:  # the monitor may go on under the old name
            later[place].append(head | {"merge_into": stay})
            names[stay], told["merges"] = rng.choice([stay, names[stay]]), told["merges"] + 1
        elif pause and usual and stay not in reopened and rng.random() < 0.01:
            later[place] += [head | {"close": True}, head | {"reopen": True}]
            told["reopenings"] += 1
            reopened.add(stay)
        if last and usual and rng.random() < 0.3:  # a close, and later a straggler that it must bar
            later[place + 201].append(head | {"close": True})
            later[place + rng.randint(202, 3000)].append(straggler := sent | {"variable": STALE})
            bad.add(json.dumps(straggler).encode())
        if last and rng.random() < 0.1:
            erasures[place + 3001].append(stay)
        hurried = place >= BACKLOG_EVERY and place % BACKLOG_EVERY < BACKLOG
        told["backlogs"] += hurried and not place % BACKLOG_EVERY
        if hurried and usual and luck > 0.997:
            times = ((LONG_AGO + timedelta(hours=hours)).isoformat() for hours in range(ARCHIVE))
            later[place] += [sent | {"variable": ARCHIVED, "time": old} for old in times]
        records = [(one["entity"], json.dumps(one).encode()) for one in (sent, *later.pop(place, ()))]
        if faulty:
            records.insert(0, (head["entity"], json.dumps(sent | faulty).encode()[: rng.choice([None, None, 40])]))
            bad.add(records[0][1])
        yield Step(records, erasures.pop(place, []), hurried)
