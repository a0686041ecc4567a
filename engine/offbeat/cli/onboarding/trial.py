"""Runs a proposed [input] table over its sample, and stops with a question where the result cannot be trusted."""

import time
from pathlib import Path
from typing import Any

import polars as pl

from offbeat.base.durations import DAY
from offbeat.base.errors import UsageError
from offbeat.cli.onboarding.names import is_label
from offbeat.cli.onboarding.samples import Sample
from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.files.reading import read_readings
from offbeat_connectors.files.tables import is_numeric
from offbeat_connectors.readings import ADVICE, SET, Fault
from offbeat_connectors.times import read_times

SAMPLE_ROWS = 500_000
MAX_CLASHING = 0.3  # share of readings, past which two stations or variables have been taken for one
MAX_ROUGHNESS = 3  # of a series, over that of its parts by some label, past which the parts are series of their own
SERIES = ("entity", "variable")


def sample_file(path: Path, dialect: Dialect) -> pl.DataFrame:
    frames, rows = [], 0
    for frame in read_readings(path, dialect, strict=False):
        frames.append(frame)
        if (rows := rows + len(frame)) >= SAMPLE_ROWS:
            break
    return pl.concat(frames)


def try_out(path: Path, sample: Sample, keys: dict[str, Any], dialect: Dialect) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Every decoded row, and the sound readings among them."""
    rows = sample_file(path, dialect)
    if (rows["reason"] == Fault.NO_TIMEZONE).any():
        raise UsageError(
            f"the times in {path} have no UTC offset; say which zone they are in, such as with --timezone UTC or "
            "--timezone Europe/Paris"
        )
    readings = rows.filter(pl.col("reason").is_null(), pl.col("value").is_finite(), action=SET)
    faults = rows.filter(pl.col("reason").is_in(list(map(str, Fault))))
    if readings.is_empty() or 2 * len(faults) > len(rows):
        reasons = (faults if len(faults) else rows)["reason"].drop_nulls()
        cause = (
            f": a row {ADVICE[reasons.mode().sort()[0]]}. Give such a setting as --set KEY=VALUE"
            if len(reasons)
            else ""
        )
        raise UsageError(f"too little of {path} could be read to infer settings{cause}")
    question = (
        _senseless_times(readings, sample, dialect)
        or _merged(readings, sample, dialect)
        or _unused(readings, sample, dialect)
    )
    if question:
        found = ", ".join(f"{key} = {setting}" for key, setting in keys.items())
        raise UsageError(f"with {found or 'the default columns'}, {path} would be misread: {question}")
    return rows, readings


def usual_gap(readings: pl.DataFrame) -> float | None:
    """Between one reading of a series and the next, in microseconds."""
    gaps = readings.sort("time").select(pl.col("time").dt.epoch("us").diff().over(SERIES)).to_series()
    gap: float | None = gaps.filter(gaps > 0).to_frame().select(pl.all().median()).item()
    return gap


def _senseless_times(readings: pl.DataFrame, sample: Sample, dialect: Dialect) -> str | None:
    """Hospitals shift dates by a century to hide them, so only a bare number is doubted for lying in the future."""
    advice = "name the column with --time, and its form with --time-format or --epoch"
    column, times = sample.columns.get((dialect.time or ["time"])[0]), readings["time"].dt.epoch("us")
    bare = (
        column is not None
        and not dialect.time_format
        and is_numeric(column, "", dialect)
        and column.cast(pl.String).str.len_chars().max() not in (12, 14)
    )
    if bare and not dialect.epoch and (times > time.time() * 1e6 + 366 * DAY).any():
        return f"as an epoch, its times lie years in the future; {advice}"
    if (usual_gap(readings) or 0) > 370 * DAY:
        return f"its readings would be years apart; {advice}"
    repeated = len(readings) > 2 * readings.select(SERIES).n_unique()
    return f"all its readings would have the same time; {advice}" if repeated and times.n_unique() == 1 else None


def _merged(readings: pl.DataFrame, sample: Sample, dialect: Dialect) -> str | None:
    label = _parting_label(readings, sample, dialect)
    if label:
        return (
            f"{label} seems to tell several series apart. Say --entity {label} (beside any other --entity) if it names "
            f"what is measured, --variable {label} if it names quantities, or else --ignore {label}"
        )
    originals = readings.filter(pl.col("revision").fill_null(0) % 2 == 0)
    clashing = originals.select((pl.col("value").n_unique().over(*SERIES, "time", "known_at") > 1).mean()).item() or 0
    advice = "--entity '$sheet' or --set sheet=NAME" if sample.sheets > 1 else "--entity, --variable or --time"
    if clashing > MAX_CLASHING:
        return f"many readings share an entity, a variable and a time; say what tells them apart, with {advice}"
    return None


def _parting_label(readings: pl.DataFrame, sample: Sample, dialect: Dialect) -> str | None:
    """A column that is not in use, by which the rows fall into series that are far smoother than their mixture."""
    columns, times = sample.columns, dialect.time or ("time",)
    if not columns.keys() >= set(times):
        return None
    grouping = [
        name
        for name in (*(dialect.entities or ["entity"]), *([] if dialect.fields else [dialect.variable]))
        if name in columns
    ]
    numbers = [name for name in _in_use(readings, sample, dialect) if name not in (*grouping, *times)][:20]
    stamps = pl.select(pl.concat_str([columns[name].cast(pl.String) for name in times], separator=" ")).to_series()
    values = {
        f"value {name}": columns[name]
        .cast(pl.String)
        .str.replace(",", ".")
        .str.extract(r"-?\d+\.?\d*", 0)
        .cast(pl.Float64, strict=False)
        for name in numbers
    }
    table = pl.DataFrame(
        {"": read_times(stamps, dialect)["time"], **values, **{f"by {name}": columns[name] for name in grouping}}
    )

    def roughness(rows: pl.DataFrame, value: str, *by: str) -> float:
        steps = pl.col(value).diff().abs().over(pl.lit(0), *by, *(f"by {name}" for name in grouping))
        return float(rows.drop_nulls(value).select(steps.mean()).item() or 0)

    for name, own in columns.items():
        ignored = dialect.ignores(name) and not (
            is_label(name) and name.lower().endswith("id") and is_numeric(own, name, dialect)
        )
        if (
            name in (*grouping, *times, *numbers, dialect.unit)
            or ignored
            or name in sample.dismissed
            or own.dtype.is_nested()
            or not 1 < own.n_unique() <= len(own) / 2
        ):
            continue
        rows = table.with_columns(label=own).sort("", maintain_order=True)
        switches = rows.select(pl.col("label").ne_missing(pl.col("label").shift()).mean()).item()
        rougher = [roughness(rows, value) > MAX_ROUGHNESS * roughness(rows, value, "label") > 0 for value in values]
        if switches > 0.1 and 2 * sum(rougher) > len(rougher):
            return name
    return None


def _in_use(readings: pl.DataFrame, sample: Sample, dialect: Dialect) -> list[str]:
    """The columns whose numbers become readings."""
    if not dialect.fields:
        return [name for name in sample.columns if folded(name) == folded(dialect.value)]
    lead, read = "" if dialect.fields == "." else f"{dialect.fields}.", set(readings["variable"])
    return [name for name in sample.columns if name.removeprefix(lead) in read]


def _unused(readings: pl.DataFrame, sample: Sample, dialect: Dialect) -> str | None:
    used, taken = _in_use(readings, sample, dialect), (*dialect.entities, *(dialect.time or ()), dialect.variable)
    changing = {
        name: own.count()
        for name, own in sample.columns.items()
        if name not in (*taken, *used) and not (is_label(name) or dialect.ignores(name)) and not own.dtype.is_nested()
        if own.drop_nulls().n_unique() > 1
        and own.cast(pl.String).str.contains(r"^\s*[+-]?\d[\d.,]*\D{0,12}(,\w+)*$").sum() > own.count() / 2
    }
    # Counters and signal strengths are all around a gateway's readings, so only those beside them are expected.
    beside = {name: count for name, count in changing.items() if name in sample.own}
    arrays = [name for name in sample.arrays if not dialect.ignores(name) and folded(name) not in dialect.arrays]
    if arrays and len(used) <= 2:
        return (
            f"the numbers in {arrays[0]} have no names. Give --records {arrays[0]} if it holds a row for each time, or "
            f'name positions with aliases such as "{arrays[0]}.0"; or else say --ignore {arrays[0]}'
        )
    if sum(beside.values()) > (1 if dialect.fields else 2) * sum(sample.columns[name].count() for name in used):
        return (
            f"most of its numbers would go unused, in {', '.join(list(beside)[:10])}. Say --set fields=. if each "
            "column is a variable, --set cell=PATTERN if numbers come with other text, "
            "or else --ignore them"
        )
    return None
