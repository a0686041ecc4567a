"""The terms on which a rule applies to entities: whether its `where` covers them, their thresholds and their places."""

from collections.abc import Mapping, Sequence

import polars as pl

from offbeat.alerts.rule import Rule
from offbeat.alerts.watch import Terms
from offbeat.base.arrays import keys_of
from offbeat.forecasting.forecasts import Description
from offbeat.intake.entity_table import EntityTable
from offbeat.settings.conditions import Condition


def terms_of(rule: Rule, entities: Sequence[str], about: Mapping[str, Description], table: EntityTable) -> list[Terms]:
    places = [about.get(entity, Description()) for entity in entities]
    thresholds = table.thresholds(rule.name, keys_of(entities), rule.settings.threshold).tolist()
    covered = [True] * len(entities)
    # A condition that cannot be worked out covers everyone, since a needless page is better than a missed one.
    if (condition := rule.settings.condition) and not fault_of(condition, table):
        covered = condition.holds(_columns(condition, entities, places, table))
    return [
        Terms(covers, threshold, place.ward, place.bed)
        for covers, threshold, place in zip(covered, thresholds, places, strict=True)
    ]


def fault_of(condition: Condition, table: EntityTable) -> str | None:
    """Says why a condition cannot be worked out over an entity table, if it cannot."""
    try:
        condition.holds(_columns(condition, ["any"], [Description()], table))
    except ValueError as error:
        return str(error)
    return None


def _columns(
    condition: Condition, entities: Sequence[str], places: Sequence[Description], table: EntityTable
) -> list[pl.Series]:
    known = {
        "entity": entities,
        "label": [place.label for place in places],
        "ward": [place.ward for place in places],
        "bed": [place.bed for place in places],
    }
    spellings = {name.lower(): name for name in table.rows.columns}
    columns = []
    for name in condition.columns:
        if name in known:
            columns.append(pl.Series(known[name], dtype=pl.String))
        elif name in spellings:
            columns.append(table.column(spellings[name], keys_of(entities)))
        else:
            raise ValueError(f"the entity table has nothing under {name}")
    return columns
