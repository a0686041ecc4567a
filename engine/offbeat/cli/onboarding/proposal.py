"""Writes a commented configuration from a sample of readings."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from offbeat.base.durations import HOUR, SECOND, format_duration, parse_duration
from offbeat.cli.onboarding.mapping import infer_mapping
from offbeat.cli.onboarding.samples import take_sample
from offbeat.cli.onboarding.trial import sample_file, try_out, usual_gap
from offbeat.intake.intake import Intake
from offbeat.intake.review import is_running_total, review
from offbeat.intake.units import conversion, is_unit, spellings_of
from offbeat.settings import PRESETS, Settings
from offbeat_connectors.dialect import folded
from offbeat_connectors.readings import ADVICE, Fault, Skip

_ROUND = {"s": (15, 30), "m": (1, 2, 5, 10, 15, 30), "h": (1, 2, 4, 6, 12), "d": (1, 2, 4, 7, 14, 30, 90, 365)}
ROUND = [parse_duration(f"{count}{unit}") for unit, counts in _ROUND.items() for count in counts]
SHORTEST_STEP = 15 * SECOND  # nobody acts on a forecast for the next hundredth of a second
SENTINELS = (-99999, -9999, -999.9, -999, -100, -99.9, -99, 999, 999.9, 9999, 9999.9, 32767, 65535, 99999)
MAX_LISTED = 60
PLACEHOLDER = {"forecast": {"lookback": "1h", "horizons": ["1h"]}}
_NOTES = {
    "entity": 'What each reading is of: a stay, a station. Also "$key", "$topic[1]" or "$file".',
    "fields": "Each number there is a variable.",
    "ignore": "These look like labels, not readings.",
    "records": "Where a message holds several.",
}


def propose(
    path: Path, given: dict[str, Any], preset: str | None = None, source: str | None = None
) -> tuple[str, list[str]]:
    """The TOML, and what the user should know. `given` has keys of [input] from the command line."""
    dialect = _settings(given).dialect()
    sample = take_sample(path, dialect)
    sample.dismissed = tuple(given.get("ignore", ()))
    keys, notes = infer_mapping(sample, dialect, given), dict(_NOTES)
    rows, readings = try_out(path, sample, keys, _settings(keys).dialect())
    unread = rows.filter(reason=Skip.NO_READING)["variable"].drop_nulls().unique().sort()
    if len(unread) and "fields" in keys:
        notes["fields"] += f" Text is left out of {_toml(unread[:20].to_list())}."
    table = [
        f"\n[{f'sources.{_key(source)}' if source else 'input'}]",
        *(f"{key} = {_toml(setting)}" + (f"  # {notes[key]}" if key in notes else "") for key, setting in keys.items()),
    ]
    faults = rows.filter(pl.col("reason").is_in(list(map(str, Fault)))).unique(
        "reason", keep="first", maintain_order=True
    )
    doubts = [
        f"Row {row} of {file} {ADVICE[reason]}." for row, file, reason in faults.select("row", "file", "reason").rows()
    ]
    if source:
        return "\n".join(table).lstrip() + "\n", doubts
    offers = {name: _fit(path, keys, name) for name in ([preset] if preset else PRESETS)}
    best = max(offers, key=lambda name: len(offers[name][0]))
    (known, spelt), offer = offers[best], []
    if preset:
        offer, readings = [f'preset = "{preset}"'], _accepted(path, _settings(keys, preset, spelt))
    elif known and len(known) >= min(3, readings["variable"].n_unique() / 2):
        offer = [f'# preset = "{best}"  # knows {len(known)} of these names. It renames them, and assumes its units.']
        doubts.append(f"The {best} preset knows {', '.join(sorted(known)[:10])}. To use it, add --preset {best}.")
    declared = _settings(keys, preset, spelt if preset else {})
    lines = [
        f"# Inferred from {len(readings):,} readings of {readings['entity'].n_unique():,} entities.",
        *offer,
        *_forecast(usual_gap(readings) or HOUR),
        *table,
        *(
            f"\n[variables.{name}]\nsent_in = {_toml(own['sent_in'])}"
            for name, own in (spelt if preset else {}).items()
        ),
        *_variables(
            readings.filter(~pl.col("variable").is_in(list(declared.variables))).sort("entity", "variable", "time")
        ),
        "\n# With no [kafka] table, `offbeat run` keeps its state in .offbeat, and reads from",
        "# `offbeat publish`, POST /api/readings and MQTT.",
        '# [mqtt]\n# host = "127.0.0.1"\n# input = "readings/#"',
        '# [kafka]\n# bootstrap = "127.0.0.1:9092"\n# input = "readings"',
    ]
    return "\n".join(lines) + "\n", doubts + [
        f"{doubt}." for doubt in review(readings.with_columns(unit=pl.lit(None, pl.String)), declared)
    ]


def _settings(keys: dict[str, Any], preset: str | None = None, variables: dict[str, Any] | None = None) -> Settings:
    return Settings.from_dict(PLACEHOLDER | {"input": keys, "preset": preset, "variables": variables or {}})


def _accepted(path: Path, settings: Settings) -> pl.DataFrame:
    return Intake(settings).check(sample_file(path, settings.dialect())).readings.drop_nulls("value")


def _fit(path: Path, keys: dict[str, Any], preset: str) -> tuple[set[str], dict[str, Any]]:
    """The sample's names that a preset knows; and tables for those that it knows but for a unit at their end."""
    settings, tables = _settings(keys, preset), dict[str, Any]()
    dialect = settings.dialect()
    names = set(sample_file(path, dialect)["variable"].drop_nulls().unique())
    known = set(filter(dialect.knows, names))
    for name in sorted(names - known):
        for mark in re.finditer(r"[ _,(\[]+", name):
            variable, unit = dialect.known.get(folded(name[: mark.start()]), ""), name[mark.end() :].rstrip(")]")
            own = settings.variables.get(variable)
            if own and own.unit and own.kind != "amount" and conversion(unit, own.unit):
                tables.setdefault(variable, {"sent_in": {}})["sent_in"][name] = unit
                known.add(name)
    return known, tables


def _forecast(gap: float) -> list[str]:
    step = max(gap, SHORTEST_STEP)
    short, long, lookback = (
        min(ROUND, key=lambda d: max(d / wanted, wanted / d)) for wanted in (step, 4 * step, 24 * step)
    )
    return [
        "\n[forecast]",
        f"# A variable is typically read about every {format_duration(short if gap == step else round(gap))}.",
        f"lookback = {_toml(format_duration(lookback))}",
        f"horizons = {_toml([format_duration(horizon) for horizon in sorted({short, long})])}",
    ]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: object) -> str:
    """JSON's strings, numbers and arrays are TOML's too."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_toml(own)}" for key, own in value.items()) + " }"
    return re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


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
        if 2 * (rows["known_at"] < rows["time"]).sum() > len(rows):
            keys["ahead"] = True
        stated = rows["unit"].drop_nulls().value_counts().sort("count", "unit", descending=True)["unit"]
        units = [next(filter(is_unit, own), own[0]) for own in map(spellings_of, stated[:10]) if own]
        if units:
            keys["unit"] = units[0]
        if keys or place < MAX_LISTED:
            yield f"\n[variables.{_key(name)}]"
            yield f"# {len(values):,} readings, mostly {low:.6g} to {high:.6g}. range = [low, high] would bound it."
            yield from (f"{key} = {_toml(setting)}" for key, setting in keys.items())
            if others := [unit for unit in units[1:] if not conversion(unit, units[0])]:
                yield f"# CHECK: it also comes in {_toml(others)}, which needs unit_aliases or molar_mass."


def _kind(name: str, rows: pl.DataFrame) -> str | None:
    value, words = rows["value"], name.lower()
    off_circle = (~value.is_between(0, 360)).sum()
    steps = rows.select(pl.col("value").diff().over("entity")).to_series().drop_nulls()
    if re.search(r"wi?nd.*dir|direction|bearing|heading|^wdir|^drct$|[ _]dir$", words) and 100 * off_circle < len(
        value
    ):
        return "angle"
    if (
        re.search(r"rain|precip|prcp|snowfall|urine", words)
        and not re.search("rate|hourly|24|^rainin$|1h", words)
        and (value >= 0).all()
    ):
        by_name = re.search(r"daily|dayrain|today|total|event|weekly|monthly|yearly", words)
        return "counter" if by_name or is_running_total(rows) else "amount"
    return "static" if steps.is_empty() and rows["entity"].n_unique() >= 20 else None
