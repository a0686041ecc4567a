"""Infers the [input] table from a sample."""

from typing import Any

import polars as pl

from offbeat.cli.onboarding.names import ENTITIES, UNITS, VALUES, VARIABLES, is_label, named
from offbeat.cli.onboarding.samples import Sample
from offbeat.cli.onboarding.times import time_keys
from offbeat_connectors.dialect import OWN_FIELDS, Dialect
from offbeat_connectors.files.tables import is_numeric

_ROWS = ("fields", "payload.after", "after", "payload")  # where Telegraf, Debezium and Kafka Connect put the readings


def infer_mapping(sample: Sample, given: Dialect, stated: dict[str, Any]) -> dict[str, Any]:
    """Keys of [input] that differ from their defaults. `stated` has those that the user gave, which make `given`."""
    if "format" in sample.keys:
        return sample.keys | stated
    columns = sample.columns
    home = given.fields or next((path for path in _ROWS if any(name.startswith(f"{path}.") for name in columns)), None)
    if home in _ROWS[1:]:  # what lies around a row is about its delivery
        sample.columns = columns = {name: own for name, own in columns.items() if name.startswith(f"{home}.")}
    keys, fields = sample.keys | time_keys(sample, given), home if home == "fields" else given.fields
    times = {name: columns[name] for name in keys["time"] if name in columns}
    rest = {name: own for name, own in columns.items() if name not in (*times, *OWN_FIELDS) and not given.ignores(name)}
    if fields == "fields":
        rest = {name: own for name, own in rest.items() if name.startswith("tags.")}
    numeric = [name for name, own in rest.items() if is_numeric(own, name, given)]
    texts = [name for name, own in rest.items() if name not in numeric and 2 * own.n_unique() <= len(own)]
    entity = next(iter(given.entities), None) or named(
        [name for name in rest if name != stated.get("variable")], ENTITIES
    )
    if (
        fields == "fields"
        and not given.entities
        and len(varied := [name for name in texts if rest[name].n_unique() > 1]) == 1
    ):
        entity = varied[0]
    numbers = [name for name in numeric if name not in (entity, stated.get("variable")) and name in sample.own]
    value = stated.get("value") or named(numbers, VALUES) or (numbers[0] if len(numbers) == 1 else None)
    variable = stated.get("variable")
    if value and not (fields or variable):
        # A name that never changes, such as a message's type, says less than one that does.
        labels = sorted(
            (name for name in rest if name not in (entity, value)), key=lambda name: rest[name].n_unique() == 1
        )
        variable = named([name for name in labels if name in sample.own], VARIABLES)
    if not (fields or variable) and named(numbers, VALUES):
        apart = pl.DataFrame(times | ({entity: columns[entity]} if entity in columns else {}))
        words = [name for name in texts if name not in (entity, named(rest, UNITS))]
        variable = max(words, key=lambda name: apart.with_columns(rest[name].alias("")).n_unique(), default=None)
    # A column of words names the entity if it tells apart rows that share a time.
    shared = pl.DataFrame(times | ({variable: columns[variable]} if variable in columns else {}))
    for name in (name for name in texts if name != variable and times):
        if not entity and shared.with_columns(rest[name].alias("")).n_unique() > 1.5 * shared.n_unique():
            entity = name
    keys["entity"] = entity or "$file"
    if variable:
        keys |= {"variable": variable, "value": value or "value", "unit": named(rest, UNITS) or "unit"}
    else:
        lead = f"{home}." if home else ""
        ignored = [*stated.get("ignore", ()), *(name.removeprefix(lead) for name in numbers if is_label(name))]
        keys |= {"fields": home or "."} | ({"ignore": ignored} if ignored else {})
    keys["time"] = keys["time"] if len(keys["time"]) > 1 else keys["time"][0]
    keys |= {key: setting for key, setting in stated.items() if key != "ignore" or "ignore" not in keys}
    return {key: setting for key, setting in keys.items() if setting != key or key in ("fields", "records")}
