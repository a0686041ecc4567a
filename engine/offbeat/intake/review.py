"""Looks over a sample of accepted readings for signs that they do not mean what the settings say."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from offbeat.intake.units import same_unit
from offbeat.settings import Settings
from offbeat_connectors.dialect import folded
from offbeat_connectors.readings import SET

ENOUGH = 4  # readings, or steps between them
SAMPLE, SAMPLE_EVERY, MAX_TOLD = 5000, 1_000_000, 1000
COLUMNS = ("entity", "time", "variable", "value", "unit", "action")


def review(readings: pl.DataFrame, settings: Settings) -> list[str]:
    """One sentence for each doubt. They name variables and units, and never an entity or a value."""
    series = readings.select(COLUMNS).filter(action=SET).partition_by("variable", as_dict=True)
    spellings, doubts = defaultdict(list), list[str]()
    for (name,), rows in sorted(series.items()):
        spellings[folded(name)].append(name)
        doubts += _doubts(name, rows, settings)
    twins = (names for names in spellings.values() if len(names) > 1 and not set(names) <= settings.variables.keys())
    return doubts + [
        f"{' and '.join(names)} are read as different variables; if they are one, give it a [variables] table"
        for names in twins
    ]


class FeedReview:
    """Reviews a live feed: often at first, and then one sample in every so many readings. Each doubt is told once."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._told = settings, set[str]()
        self._sample: list[pl.DataFrame] = []
        self._count, self._due = 0, ENOUGH + 1

    def see(self, readings: pl.DataFrame) -> list[str]:
        if self._count < SAMPLE and len(readings):
            self._sample.append(pl.DataFrame([readings[name][:SAMPLE].rechunk() for name in COLUMNS]))
        self._count += len(readings)
        doubts = []
        if self._sample and self._count >= self._due:
            self._sample, self._due = [pl.concat(self._sample, rechunk=True)], min(2 * self._count, SAMPLE)
            found = review(self._sample[0], self._settings) if len(self._told) < MAX_TOLD else []
            self._told.update(doubts := [doubt for doubt in found if doubt not in self._told])
            self._sample = self._sample if self._count < SAMPLE else []
        self._count %= SAMPLE_EVERY
        return doubts


def is_running_total(rows: pl.DataFrame) -> bool:
    """After an amount, the next is smaller about as often as not. A total falls only when it is reset."""
    value = pl.col("value")
    steps = rows.sort("time").select(before=value.shift().over("entity"), after=value).filter(pl.col("before") > 0)
    return len(steps) >= ENOUGH and (steps["after"] < steps["before"]).sum() <= 0.15 * len(steps)


def _doubts(name: str, rows: pl.DataFrame, settings: Settings) -> Iterator[str]:
    own, value = settings.variables.get(name), rows["value"]
    if own and own.kind == "amount" and is_running_total(rows):
        yield f'{name} is an amount, but hardly ever falls, as if it were a running total; if so, set kind = "counter"'
    ratios = len(value) >= ENOUGH and value.is_between(0, 1).all() and (value > 0).any()
    if own and own.unit in ("%", "percent") and ratios:
        yield (
            f"{name} is in per cent, but is never above 1, as if it were a ratio; if so, set "
            'input.percent = "ratio" for SenML, or else give its name the unit "1" in sent_in'
        )
    units = rows["unit"].drop_nulls().unique().sort().to_list()[:10]
    if not all(same_unit(units[0], unit) for unit in units[1:]):
        yield f"{name} comes in {' and '.join(units)}, and each entity keeps its own; give it a unit, for all to share"
