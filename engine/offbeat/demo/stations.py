"""A simulated network of weather stations, crossed by weather from the west, and a weather model's forecasts of it.

`python -m offbeat.demo.stations` writes the files that the guides use.
"""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from offbeat.base.arrays import Floats, Ints
from offbeat.base.durations import HOUR
from offbeat_connectors.readings import TIME

START = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp()) * 10**6
HOURS_PER_DEGREE = 2.0  # of longitude, that the weather takes to pass
ISSUED_EVERY, FORECAST_HOURS = 6, 30


def table(count: int) -> pl.DataFrame:
    """On a grid, half a degree apart."""
    north, east = np.divmod(np.arange(count), int(np.ceil(count**0.5)))
    names, step = [f"s{number}" for number in range(count)], min(0.5, 60 / count**0.5)
    return pl.DataFrame({"entity": names, "latitude": 20 + step * north, "longitude": step * east})


def readings(count: int, hours: int, seed: int = 0) -> pl.DataFrame:
    """Hourly temperatures."""
    stations, rng = table(count), np.random.default_rng([seed, 1])
    hour, station = np.divmod(np.arange(hours * count), count)
    passing = _weather(hour - HOURS_PER_DEGREE * stations["longitude"].to_numpy()[station], seed)
    value = 10 + _daily(hour) + passing + rng.normal(0, 1, count)[station] + rng.normal(0, 0.2, len(hour))
    return _frame(stations["entity"].gather(station), hour, "temperature", value)


def outside_forecasts(hours: int, seed: int = 0) -> pl.DataFrame:
    """For the first station's place, under the entity "region". They run warm, and understate the daily cycle."""
    issued, lead = np.divmod(np.arange(hours // ISSUED_EVERY * FORECAST_HOURS), FORECAST_HOURS)
    errors = np.random.default_rng([seed, 2]).normal(0, 0.1, (issued[-1] + 1, FORECAST_HOURS)).cumsum(axis=1)
    hour = issued * ISSUED_EVERY + lead + 1
    value = 12 + _daily(hour) / 2 + _weather(hour, seed) + errors.ravel()
    rows = _frame(pl.repeat("region", len(hour), eager=True), hour, "outside_temperature", value)
    return rows.with_columns(known_at=pl.Series(START + issued * ISSUED_EVERY * HOUR).cast(TIME))


def _daily(hour: Ints) -> Floats:
    return -3 * np.cos(2 * np.pi * (hour - 3) / 24)


def _weather(hour: Floats | Ints, seed: int) -> Floats:
    rng = np.random.default_rng(seed)
    periods, phases = np.exp(rng.uniform(np.log(5), np.log(200), 60)), rng.uniform(0, 2 * np.pi, 60)
    moments, place = np.unique(hour, return_inverse=True)
    weather: Floats = (np.sin(2 * np.pi * moments[:, None] / periods + phases) @ periods**0.5 / 12)[place]
    return weather


def _frame(entity: pl.Series, hour: Ints, variable: str, value: Floats) -> pl.DataFrame:
    time = pl.Series(START + hour * HOUR).cast(TIME)
    return pl.DataFrame({"entity": entity, "time": time, "variable": variable, "value": value.round(1)})


if __name__ == "__main__":
    table(16).write_csv("stations.csv")
    for name, rows in {
        "network": readings(16, 30 * 24).with_columns(known_at=None),
        "mast": pl.concat([readings(1, 30 * 24), outside_forecasts(30 * 24)], how="diagonal"),
    }.items():
        late = pl.coalesce("known_at", "time") >= pl.lit(START + 24 * 24 * HOUR).cast(TIME)
        rows.filter(~late).write_csv(f"{name}-past.csv")
        rows.filter(late).write_csv(f"{name}-later.csv")
