"""Decodes and checks records, and routes them to the journal. No I/O and no clock: the time is an argument."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from offbeat.durations import HOUR
from offbeat.journal import ENTRIES, JournalBatch, partitions_of
from offbeat.settings import Settings
from offbeat_connectors import json_format
from offbeat_connectors.readings import SET, first_reason

MAX_NAME_BYTES = 256
MAX_MAGNITUDE = 1e30  # squares and sums of such values stay finite
# Not the sender's fault, so counted and not dead-lettered.
SKIPS = ("missing_value", "ignored_variable")


@dataclass(frozen=True)
class Checked:
    """Every row given is in `readings`, in `rejected`, or counted in `skipped`. Extra columns are kept."""

    readings: pl.DataFrame
    rejected: pl.DataFrame  # with `reason`
    skipped: Counter[str]

    @property
    def ambiguous(self) -> int:
        """How many of the readings have a local time that came twice, as clocks went back."""
        return int(self.readings["ambiguous"].sum())


def count_reasons(rows: pl.DataFrame) -> Counter[str]:
    return Counter(dict(rows["reason"].value_counts().iter_rows())) if len(rows) else Counter()


class Intake:
    def __init__(self, settings: Settings, partitions: int = 1) -> None:
        self._settings = settings
        self._partitions = partitions
        self._tolerance = min(HOUR, settings.forecast.lookback // 4)
        self._reason = _reason(settings)

    def decode(self, records: Sequence[bytes | None]) -> pl.DataFrame:
        """One row per JSON record, with a `reason` where it is unusable."""
        return json_format.decode(records, self._settings.input.timezone, self._settings.limits.record_bytes)

    def check(self, decoded: pl.DataFrame, now: int | None = None) -> Checked:
        """`now` is the wall clock in microseconds. Without it, as in a replay, no reading is too far in the future."""
        reason = self._reason
        if now is not None:
            future = pl.col("time").dt.epoch("us") > now + self._tolerance
            reason = reason.fill_null(pl.when(future).then(pl.lit("future")))
        judged = decoded.with_columns(reason=reason)
        if judged["reason"].null_count() == len(judged):
            return Checked(judged.drop("reason"), judged.clear(), Counter())
        skip = pl.col("reason").is_in(SKIPS)
        good = judged.filter(pl.col("reason").is_null()).drop("reason")
        return Checked(good, judged.filter(~skip), count_reasons(judged.filter(skip)))

    def route(self, readings: pl.DataFrame, arrival: int) -> dict[int, JournalBatch]:
        """Checked readings, by the journal partition that owns each entity."""
        absent = {name: pl.lit(None, dtype) for name, dtype in ENTRIES.items() if name not in readings.columns}
        rows = (readings.with_columns(**absent) if absent else readings)[ENTRIES.names()]
        if self._partitions == 1:
            return {0: JournalBatch(arrival, rows)}
        owners = partitions_of(rows["entity"].to_list(), self._partitions)
        return {owner: JournalBatch(arrival, rows[np.flatnonzero(owners == owner)]) for owner in np.unique(owners).tolist()}


def _reason(settings: Settings) -> pl.Expr:
    variable, value, is_set = pl.col("variable"), pl.col("value"), pl.col("action") == SET
    declared = settings.variables
    missing = [(variable == name) & value.is_in(list(own.missing)) for name, own in declared.items() if own.missing]
    outside = [(variable == name) & ~value.is_between(*own.range) for name, own in declared.items() if own.range]
    outside += [(variable == name) & (value < 0) for name, own in declared.items() if own.kind in ("amount", "counter")]
    cases = [
        (pl.any_horizontal(pl.col("entity", "variable").str.len_bytes() > MAX_NAME_BYTES), "name_too_long"),
        (is_set & pl.any_horizontal(~value.is_finite().fill_null(False), *missing), "missing_value"),
        (pl.any_horizontal(value.abs() > MAX_MAGNITUDE, *outside), "out_of_range"),
    ]
    if settings.input.only_declared:
        cases.insert(0, (~variable.is_in(pl.Series(list(declared), dtype=pl.String).implode()), "ignored_variable"))
    return pl.col("reason").fill_null(first_reason(cases))
