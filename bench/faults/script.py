"""What is sent: real stays, with gaps, corrections, bad records, closes, reopenings, merges, erasures and backlogs."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from faults.audit import ARCHIVED, GAPS_PER_LOOKBACK, STALE
from faults.pages import TEMPORARY
from offbeat import Settings
from offbeat.base.durations import DAY
from offbeat.windows.thinning import thinning_period

BACKLOG_EVERY, BACKLOG = 10_000, 1500  # readings between them, and sent all at once in each
ARCHIVE = 200  # old readings, for each of a few entities, in a backlog
SILENT_SHARE = 0.1  # of stays
LONG_AGO = datetime(1999, 1, 1, tzinfo=UTC)


class Step(NamedTuple):
    """One reading's worth."""

    records: list[tuple[str, bytes]]  # with their keys
    erase: list[str]  # once all that has been sent is in the journal
    hurried: bool
    last_words: list[tuple[str, bytes]]  # to be sent if no step follows, so that no reading is left held


def plain(readings: pl.DataFrame, settings: Settings, seed: int) -> pl.DataFrame:
    """Rounds times, since the audit's windows are not thinned. Some stays' monitors are taken off for many hours."""
    lookback, time = settings.forecast.lookback, pl.col("time")
    readings = readings.sort("time", maintain_order=True)
    readings = readings.with_columns(time.dt.truncate(f"{thinning_period(lookback)}us"))
    before_end = (time.max() - time).over("entity").dt.total_microseconds() / lookback
    return readings.filter(~(_chosen(readings, SILENT_SHARE, seed) & before_end.is_between(0.1, 0.75)))


def recent(readings: pl.DataFrame, settings: Settings, seed: int) -> pl.DataFrame:
    """Dates each stay to end about now, and keeps their order.

    Half are cut short, so that all their alerts page. The rest begin before the look-back, and so with historic alerts.
    """
    lookback, time = settings.forecast.lookback, pl.col("time")
    since_start = (time - time.min()).over("entity").dt.total_microseconds() / lookback
    readings = readings.filter(_chosen(readings, 0.5, seed + 1) | (since_start < 0.9))
    end = pl.lit(datetime.now(UTC) - timedelta(minutes=10)).dt.truncate(f"{thinning_period(lookback)}us")
    return readings.with_columns(time=(end - (time.max() - time).over("entity")).cast(readings["time"].dtype))


def _chosen(readings: pl.DataFrame, share: float, seed: int) -> pl.Expr:
    """True for about that share of the stays."""
    stays = sorted(readings["entity"].unique())
    return pl.col("entity").is_in(random.Random(seed).sample(stays, round(share * len(stays))))


def drifting(readings: pl.DataFrame, span: int) -> pl.DataFrame:
    """Every variable gains a daily cycle, which grows to one standard deviation over so many readings."""
    share, value = (pl.int_range(pl.len()) / span).clip(upper_bound=1), pl.col("value")
    cycle = (2 * np.pi * (pl.col("time").dt.epoch("us") % DAY) / DAY).sin()
    size = (value.quantile(0.84) - value.quantile(0.16)).over("variable") / 2
    return readings.with_columns(value=(value + share * size * cycle).round(3))


def script(readings: pl.DataFrame, lookback: int, bad: set[bytes], seed: int, told: Counter[str]) -> Iterator[Step]:
    """Some readings are corrected or retracted later, so a repeat would show. It counts the events in `told`."""
    rng, later, erasures = random.Random(seed), defaultdict(list), defaultdict(list)
    time = pl.col("time")
    # An event comes only after the last of its entity's readings at one time.
    marks = readings.select(last=pl.col("entity").is_last_distinct(), pause=(time != time.shift(-1)).over("entity"))
    gaps = readings.with_columns(gap=time.diff().over("entity").dt.total_microseconds().fill_null(0))
    marks = marks.hstack(gaps.select(pl.col("gap").max().over("entity", "time") > lookback // GAPS_PER_LOOKBACK))
    unconfirmed = {}  # by stay, a reading that would bear out its newest time
    steady = Counter()  # and how many times it has had since a long gap
    names, merging, moments, reopened = {}, {}, Counter(), set()
    for place, (row, (last, pause, after_gap)) in enumerate(
        zip(readings.iter_rows(named=True), marks.iter_rows(), strict=True)
    ):
        stay, luck, faulty = row["entity"], rng.random(), None
        if stay not in names:
            merging[stay] = rng.randint(2, 10) if rng.random() < 0.25 else None
            names[stay] = stay + TEMPORARY * bool(merging[stay])
        sent, moments[stay] = (
            row | {"entity": names[stay], "time": row["time"].isoformat()},
            moments[stay] + bool(pause),
        )
        head = {"entity": names[stay], "time": sent["time"]}
        steady[stay] = 0 if after_gap else steady[stay] + bool(pause)
        usual = not merging[stay] and moments[stay] > 10 and steady[stay] > 4
        unconfirmed.pop(stay, None)
        if after_gap:  # an event would reject a reading that is held, so none comes until that has been borne out
            unconfirmed[stay] = sent | {
                "time": (row["time"] + timedelta(microseconds=thinning_period(lookback))).isoformat()
            }
            if last:
                later[place].append(unconfirmed.pop(stay))
            if pause and moments[stay] == merging[stay]:
                merging[stay] += 1
        if luck < 0.02:
            later[place + rng.randint(1, 200)].append(sent)
            sent = sent | {"value": 2 * sent["value"] + 1}
        elif luck < 0.025 and not merging[stay] and not after_gap:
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
        records = _encoded([sent, *later.pop(place, ())])
        if faulty:
            records.insert(0, (head["entity"], json.dumps(sent | faulty).encode()[: rng.choice([None, None, 40])]))
            bad.add(records[0][1])
        yield Step(records, erasures.pop(place, []), hurried, _encoded(unconfirmed.values()))


def _encoded(records: Iterable[dict]) -> list[tuple[str, bytes]]:
    return [(one["entity"], json.dumps(one).encode()) for one in records]
