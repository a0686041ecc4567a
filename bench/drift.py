"""False drift episodes, and the delay in catching doubled noise, on simulated feeds with autocorrelated noise.

Every reading goes through Intake, the Engine and the Learner's monitors, with the pretrained model forecasting.
"""

import argparse
import json
from itertools import cycle
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.signal import lfilter

from offbeat import Pipeline, Settings
from offbeat.base.durations import DAY, SECOND
from offbeat.base.episodes import Episode
from offbeat_connectors.readings import TIME

SETTINGS = {"forecast": {"lookback": "24h", "horizons": ["1h", "4h"]}, "learning": {"enabled": False}}
# Lag-one correlation of each variable's noise, and its unit.
VARIABLES = {"white": (0.0, 1.0), "correlated": (0.9, 0.001), "slow": (0.99, 100.0), "daily": (0.9, 1.0)}
START = 20_000 * DAY


class Shape(NamedTuple):
    entities: int
    gap_seconds: int
    regular: bool


SHAPES = [Shape(1, 600, False), Shape(5, 300, False), Shape(20, 1800, True), Shape(2, 120, True), Shape(8, 900, False)]


def feed(seed: int, shape: Shape, readings: int, doubled_from: int | None = None) -> pl.DataFrame:
    """`readings` per variable. With `doubled_from`, every variable's noise doubles at about that reading."""
    rng, frames, count = np.random.default_rng(seed), [], readings // shape.entities
    for name, (correlation, unit) in VARIABLES.items():
        for entity in range(shape.entities):
            gaps = rng.uniform(0.95, 1.05, count) if shape.regular else rng.exponential(1, count)
            time = START + (gaps.cumsum() / gaps.sum() * count * shape.gap_seconds * SECOND).astype(np.int64)
            shocks = rng.normal(0, np.sqrt(1 - correlation**2), count + 1000)
            if doubled_from:
                shocks[1000:][time >= change_time(shape, doubled_from)] *= 2
            value = 50 + rng.normal() + lfilter([1], [1, -correlation], shocks)[1000:]
            if name == "daily":
                value += 2 * np.sin(2 * np.pi * time / DAY)
            frames.append(pl.DataFrame({"entity": str(entity), "time": time, "variable": name, "value": unit * value}))
    return pl.concat(frames).cast({"time": TIME}).sort("time")


def change_time(shape: Shape, reading: int) -> int:
    return START + reading // shape.entities * shape.gap_seconds * SECOND


def opened(readings: pl.DataFrame, careful_from: int) -> list[tuple[int, Episode]]:
    """Each episode, with the time by which it had opened. That is known to 100 readings after `careful_from`."""
    pipeline, found = Pipeline(Settings.from_dict(SETTINGS)), []
    early = readings["time"].dt.epoch("us") < careful_from
    careful, rest = readings.filter(~early).head(12_000), readings.filter(~early).slice(12_000)
    for batch in [*readings.filter(early).iter_slices(4000), *careful.iter_slices(400), *rest.iter_slices(4000)]:
        # One arrival time for all, as in a fast replay: the end of a feed is not a silent sensor.
        pipeline.feed(batch, START + 10_000 * DAY)
        now = batch["time"].dt.epoch("us")[-1]
        found += [(now, item) for item in pipeline.news if isinstance(item, Episode) and item.end is None]
        pipeline.news.clear()
    return found


def measure(seeds: range, steady: int, doubled: int) -> dict[str, object]:
    false, total, delays, repeats, missed = [], 0, [], 0, 0
    for seed, shape in zip(seeds, cycle(SHAPES)):
        readings, change = feed(seed, shape, steady + doubled, steady), change_time(shape, steady)
        episodes, times = opened(readings, change), readings["time"].dt.epoch("us")
        false += [episode.description for now, episode in episodes if now < change]
        total += int((times < change).sum())
        for name in VARIABLES:
            caught = [now for now, episode in episodes if now >= change and episode.variable == name]
            missed, repeats = missed + (not caught), repeats + len(caught[1:])
            delays += [
                int((times.is_between(change, now) & (readings["variable"] == name)).sum()) for now in caught[:1]
            ]
    return {
        "steady_readings": total,
        "false_episodes": false,
        "false_per_million": round(1e6 * len(false) / total, 3),
        "changes": len(seeds) * len(VARIABLES),
        "missed": missed,
        "repeated_episodes": repeats,
        "median_delay_readings": float(np.median(delays)),
        "longest_delay_readings": max(delays),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--steady", type=int, default=50_000, help="readings of each variable before the change")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(json.dumps(measure(seeds, options.steady, doubled=12_000), indent=2))
