"""Writes a commented configuration from a sample of readings."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from offbeat.durations import HOUR, format_duration, parse_duration
from offbeat.errors import UsageError
from offbeat.onboarding.check import sample_file
from offbeat.onboarding.mapping import infer_mapping
from offbeat.settings import PRESETS, Settings
from offbeat_connectors.readings import ADVICE, SET, Fault, Skip

ROUND = [
    parse_duration(text)
    for text in [
        "1s",
        "5s",
        "15s",
        "30s",
        "1m",
        "2m",
        "5m",
        "10m",
        "15m",
        "30m",
        "1h",
        "2h",
        "4h",
        "6h",
        "12h",
        "1d",
        "2d",
        "4d",
        "1w",
        "2w",
        "30d",
        "90d",
        "365d",
    ]
]
SENTINELS = (-99999, -9999, -999.9, -999, -99.9, -99, 999, 999.9, 9999, 9999.9, 32767, 65535, 99999)
MAX_LISTED = 60
MAX_CLASHING = 0.3  # share of readings, past which two stations or variables have been taken for one
PLACEHOLDER = {"forecast": {"lookback": "1h", "horizons": ["1h"]}}
_NOTES = {
    "entity": 'What each reading is of: a stay, a station. Also "$key", "$topic[1]" or "$file".',
    "fields": "Each number there is a variable.",
    "ignore": "These look like labels, not readings.",
    "records": "Where a message holds several.",
}


def propose(path: Path, given: dict[str, Any]) -> tuple[str, list[str]]:
    """The TOML, and what the user must check. `given` has keys of [input] from the command line."""
    keys = infer_mapping(path, Settings.from_dict(PLACEHOLDER | {"input": given}).dialect()) | given
    dialect, doubts, notes = Settings.from_dict(PLACEHOLDER | {"input": keys}).dialect(), [], dict(_NOTES)
    rows = sample_file(path, dialect)
    if (rows["reason"] == Fault.NO_TIMEZONE).any():
        doubts.append("The times have no offset, so UTC is assumed. If they are local, give --timezone or edit it.")
        keys["timezone"], notes["timezone"] = "UTC", f"CHECK: {doubts[-1]}"
        rows = sample_file(path, replace(dialect, timezone="UTC"))
    readings = rows.filter(pl.col("reason").is_null(), pl.col("value").is_finite(), action=SET)
    faults = rows.filter(pl.col("reason").is_in(list(map(str, Fault))))
    if readings.is_empty() or 2 * len(faults) > len(rows):
        reasons = rows["reason"].drop_nulls()
        cause = f": a row {ADVICE[reasons.mode().sort()[0]]}" if len(reasons) else ""
        raise UsageError(f"too little of {path} could be read to infer settings{cause}")
    clashing = readings.select((pl.col("value").n_unique().over("entity", "variable", "time") > 1).mean()).item()
    if clashing > MAX_CLASHING:
        found = ", ".join(f"{key} = {_toml(setting)}" for key, setting in keys.items())
        raise UsageError(
            f"with {found or 'the default columns'}, many readings in {path} share an entity, a variable and a time; "
            "write [input] by hand, and try it with `offbeat check`"
        )
    unread = rows.filter(reason=Skip.NO_READING)["variable"].drop_nulls().unique().sort()
    if len(unread) and "fields" in keys:
        notes["fields"] += f" Text is left out of {_toml(unread[:20].to_list())}."
    ordered = readings.with_columns(pl.col("time").dt.epoch("us")).sort("entity", "variable", "time")
    gaps = ordered.select(pl.col("time").diff().over("entity", "variable")).to_series()
    gap = float(np.median(gaps.filter(gaps > 0))) if (gaps > 0).any() else HOUR
    short, long, lookback = (
        min(ROUND, key=lambda d: max(d / wanted, wanted / d)) for wanted in (gap, 4 * gap, 24 * gap)
    )
    lines = [
        f"# Inferred from {len(readings):,} readings of {readings['entity'].n_unique():,} entities.",
        *_presets(readings),
        "\n[forecast]",
        f"# A variable is typically read about every {format_duration(short)}.",
        f"lookback = {_toml(format_duration(lookback))}",
        f"horizons = {_toml([format_duration(horizon) for horizon in sorted({short, long})])}",
        "\n[input]",
        *(f"{key} = {_toml(setting)}" + (f"  # {notes[key]}" if key in notes else "") for key, setting in keys.items()),
        *_variables(ordered),
        "\n# With no [kafka] table, `offbeat run` keeps its state in .offbeat, and reads from `offbeat publish`,",
        "# POST /api/readings and MQTT.",
        '# [mqtt]\n# host = "127.0.0.1"\n# input = "readings/#"',
        '# [kafka]\n# bootstrap = "127.0.0.1:9092"\n# input = "readings"',
    ]
    return "\n".join(lines) + "\n", doubts


def _toml(value: object) -> str:
    """JSON's strings, numbers and arrays are TOML's too."""
    return re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def _presets(readings: pl.DataFrame) -> Iterator[str]:
    names = readings["variable"].unique()
    for preset in PRESETS:
        if (known := sum(map(Settings.from_dict(PLACEHOLDER | {"preset": preset}).dialect().knows, names))) >= 3:
            yield f'# preset = "{preset}"  # knows {known} of these names. It renames them, and assumes its units.'


def _variables(ordered: pl.DataFrame) -> Iterator[str]:
    """The commonest, and any other that needs a setting."""
    groups = sorted(ordered.partition_by("variable"), key=lambda rows: (-len(rows), rows["variable"][0]))
    for place, rows in enumerate(groups):
        name, values = rows["variable"][0], rows["value"]
        plain = values.filter(~values.is_in(list(map(float, SENTINELS))))
        low, high = (plain.quantile(level) or 0 for level in (0.01, 0.99))
        reach = max(high - low, abs(high) / 2)
        missing = [code for code in SENTINELS if (values == code).any() and not low - reach <= code <= high + reach]
        keys: dict[str, object] = {"missing": missing} if missing else {}
        rows = rows.filter(~pl.col("value").is_in(list(map(float, missing))))
        if kind := _kind(name, rows):
            keys["kind"] = kind
        if len(units := rows["unit"].drop_nulls().unique()) == 1 and units[0]:
            keys["unit"] = units[0]
        if keys or place < MAX_LISTED:
            yield f"\n[variables.{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else _toml(name)}]"
            yield f"# {len(values):,} readings, mostly {low:.6g} to {high:.6g}. range = [low, high] would bound it."
            yield from (f"{key} = {_toml(setting)}" for key, setting in keys.items())
            if len(units) > 1:
                yield f"# CHECK: it comes in the units {_toml(sorted(units))}. Set unit, to have them converted."


def _kind(name: str, rows: pl.DataFrame) -> str | None:
    value, words = rows["value"], name.lower()
    off_circle = (~value.is_between(0, 360)).sum()
    steps = rows.select(pl.col("value").diff().over("entity")).to_series().drop_nulls()
    if re.search(r"wi?nd.*dir|direction|bearing|heading|^wdir|^drct$", words) and 100 * off_circle < len(value):
        return "angle"
    if (
        re.search(r"rain|precip|prcp|snowfall|urine", words)
        and not re.search("rate|hourly|24", words)
        and (value >= 0).all()
    ):
        # A total rises more often than it falls, and holds its value in between.
        total = (steps > 0).sum() > 2 * (steps < 0).sum() and (steps == 0).sum() > (value == 0).sum()
        return (
            "counter"
            if total or re.search(r"daily|dayrain|today|total|event|weekly|monthly|yearly", words)
            else "amount"
        )
    return "static" if steps.is_empty() and rows["entity"].n_unique() >= 20 else None
