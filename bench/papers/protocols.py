"""The two protocols under which the papers report PhysioNet results. Their figures are not comparable."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from offbeat.base.durations import HOUR, SECOND

DESCRIPTORS = ["Age", "Gender", "Height", "ICUType", "Weight"]
LAST_SEEN_HOUR = 34  # protocol B's one boundary: history is hours 0 to 34, for every model
TARGET_ROWS = 3
OUTLIER = 5  # standard deviations


@dataclass(frozen=True)
class Stays:
    """Both frames have entity, time (microseconds from admission) and variable. Values are in the variable's unit."""

    history: pl.DataFrame  # adds value
    asked: pl.DataFrame  # adds value where it is known


@dataclass(frozen=True)
class Protocol:
    name: str
    train: Stays
    validation: Stays
    test: Stays
    scales: pl.DataFrame  # variable, centre, scale: errors are measured in these units
    origin: int  # history ends here
    lookback: int
    duration: int  # the papers' models see time divided by this
    pooled: bool  # whether errors are averaged over all targets, or within each variable and then across them
    rate_decay: float  # per epoch, from the fourth
    epochs: int


def recut(protocol: Protocol, shifts: list[int]) -> Stays:
    """The training stays again at other origins, each as a stay of its own. Times stay as they are."""
    readings, time = pl.concat([protocol.train.history, protocol.train.asked]), pl.col("time")
    reach, history, asked = protocol.train.asked["time"].max() - protocol.origin, [], []
    for shift in shifts:
        own, origin = readings.with_columns(pl.col("entity") + f"/{shift}"), protocol.origin + shift
        history.append(own.filter(time.is_between(origin - protocol.lookback, origin, closed="right")))
        asked.append(own.filter(time.is_between(origin, origin + reach, closed="right")))
    return Stays(pl.concat(history), pl.concat(asked))


def protocol_a(folder: Path) -> Protocol:
    """KAFNet's, from an `icu-24h` task folder: the first 24 hours of a stay forecast the rest."""
    origin, entity = 24 * HOUR - SECOND, pl.col("entity")
    known = pl.read_parquet(folder / "train.parquet").with_columns(pl.col("time").dt.epoch("us"))
    # Every stay opens with its descriptors, which are dated at admission.
    known = known.with_columns(pl.col("time") - pl.col("time").min().over(entity))
    queries = pl.read_parquet(folder / "queries.parquet")
    since_admission = (pl.col("time") - pl.col("origin")).dt.total_microseconds() + origin
    origins = queries.select(entity, "origin").unique(maintain_order=True)
    stream = pl.read_parquet(folder / "stream.parquet").join(origins, on="entity", maintain_order="left")
    train, validation = (
        Stays(part.filter(pl.col("time") <= origin), part.filter(pl.col("time") > origin))
        for part in (known.filter(~pl.col("validation")), known.filter("validation"))
    )
    test = Stays(stream.with_columns(time=since_admission), queries.with_columns(time=since_admission))
    low, span = pl.col("value").min(), pl.col("value").max() - pl.col("value").min()
    scales = known.group_by("variable").agg(centre=low, scale=pl.when(span > 0).then(span).otherwise(1))
    return Protocol("a", train, validation, test, scales.sort("variable"), origin, 24 * HOUR, 48 * HOUR, False, 1, 100)


def protocol_b(lines: pl.DataFrame) -> Protocol:
    """ReIMTS's, from `physionet.read`: hourly means, of which the first 35 hours forecast the next three rows.

    The reference parser loses the line that opens each hour, and each stay's last hour. So does this, to match.
    """
    entity, hour, value = pl.col("entity"), pl.col("time") // 60, pl.col("value")
    descriptor = (pl.col("time") == 0) & pl.col("variable").is_in(DESCRIPTORS)
    hourly = (
        lines.filter(hour == hour.shift(1, fill_value=0).over(entity), hour < hour.max().over(entity))
        .filter(~descriptor, ~pl.col("variable").is_in(["", "MechVent"]))
        .group_by(entity, hour.cast(pl.Int64) * HOUR, "variable", maintain_order=True)
        .agg(value.mean())
    )
    scales = hourly.group_by("variable").agg(centre=value.mean(), scale=value.std()).sort("variable")
    hourly = hourly.join(scales, on="variable", maintain_order="left")
    hourly = hourly.filter((value - pl.col("centre")).abs() < OUTLIER * pl.col("scale")).drop("centre", "scale")
    origin, stays = LAST_SEEN_HOUR * HOUR, hourly["entity"].unique().sort()

    def part(begin: int, end: int) -> Stays:
        own = hourly.filter(entity.is_in(stays[begin:end].implode()))
        later = own.filter(pl.col("time") > origin).filter(pl.col("time").rank("dense").over(entity) <= TARGET_ROWS)
        return Stays(own.filter(pl.col("time") <= origin), later)

    rest = len(stays) - int(np.ceil(len(stays) / 10))
    trained = rest - int(rest / 10)
    parts = part(0, trained), part(trained, rest), part(rest, len(stays))
    return Protocol("b", *parts, scales, origin, 36 * HOUR, 47 * HOUR, True, 0.8, 10)
