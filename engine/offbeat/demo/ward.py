"""A simulated intensive-care ward, for the demo, tests and load. No real patient is in it."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import offsets, owners
from offbeat.base.durations import HOUR, SECOND
from offbeat_connectors.readings import TIME

START = 1_735_689_600 * SECOND  # 2025-01-01
STAY_HOURS = 72


class Sign(NamedTuple):
    typical: float
    between_patients: float
    with_illness: float  # per unit of a hidden, slowly changing severity that all signs share
    noise: float
    every_minutes: float
    possible: tuple[float, float]
    unit: str


SIGNS = {
    "HR": Sign(84, 10, 9, 4, 15, (20, 250), "/min"),
    "MAP": Sign(78, 7, -7, 5, 20, (20, 200), "mmHg"),
    "RespRate": Sign(19, 2.5, 3, 2, 30, (2, 70), "/min"),
    "SpO2": Sign(96, 1, -1.2, 0.9, 20, (50, 100), "%"),
    "Temp": Sign(37.1, 0.3, 0.45, 0.15, 120, (30, 43), "°C"),
    "Lactate": Sign(2.2, 0.4, 0.6, 0.25, 360, (0.2, 20), "mmol/L"),
}
SETTINGS: dict[str, Any] = {
    "forecast": {"lookback": "24h", "horizons": ["30m", "1h", "4h"], "min_interval": "0s"},
    "variables": {name: {"range": sign.possible, "unit": sign.unit} for name, sign in SIGNS.items()},
    "alerts": {"low_map": {"variable": "MAP", "below": 65, "within": "2h"}},
}


def readings(beds: int = 12, hours: float = 24 * 60, seed: int = 0) -> pl.DataFrame:
    """entity, time, variable and value, in time order. Each bed takes a new patient every three days."""
    rng = np.random.default_rng(seed)
    stays = int(hours // STAY_HOURS) + 2
    admitted = rng.uniform(0, STAY_HOURS, beds)
    # Severity is a sum of slow waves, with periods of 6 to 60 hours, drawn for each stay.
    speeds, phases = 2 * np.pi / rng.uniform(6, 60, (beds * stays, 4)), rng.uniform(0, 2 * np.pi, (beds * stays, 4))
    names = pl.Series([f"sim-bed{bed + 1:02}-stay{stay + 1}" for bed in range(beds) for stay in range(stays)])
    frames = []
    for name, sign in SIGNS.items():
        counts = np.full(beds, int(1.5 * hours * 60 / sign.every_minutes) + 4)
        bed, elapsed = owners(counts), rng.gamma(4, sign.every_minutes / 60 / 4, counts.sum()).cumsum()
        hour = elapsed - np.append(0, elapsed)[offsets(counts)[bed]]
        bed, hour = bed[hour < hours], hour[hour < hours]
        stay = bed * stays + ((hour + admitted[bed]) // STAY_HOURS).astype(int)
        severity = 0.7 * np.sin(speeds[stay] * hour[:, None] + phases[stay]).sum(axis=1)
        own = rng.normal(sign.typical, sign.between_patients, beds * stays)[stay]
        value = rng.normal(own + sign.with_illness * severity, sign.noise).clip(*sign.possible).round(1)
        time = START + (hour * HOUR).astype(np.int64) // SECOND * SECOND
        frames.append(pl.DataFrame({"entity": names.gather(stay), "time": time, "variable": name, "value": value}))
    return pl.concat(frames).cast({"time": TIME}).sort("time", maintain_order=True)


def with_discharges(stays: pl.DataFrame) -> pl.DataFrame:
    """Adds a close after each entity's last reading."""
    closes = stays.group_by("entity", maintain_order=True).agg(pl.col("time").max(), close=True)
    return pl.concat([stays, closes], how="diagonal").sort("time", maintain_order=True)
