"""What a backtest found, as the data of summary.json and alerts.parquet."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import polars as pl

from offbeat.backtest.rule_scores import RuleScores
from offbeat.base.episodes import ENDED, Episode
from offbeat.learning.versions import Event
from offbeat.monitoring.rules import unable_to_fire
from offbeat.monitoring.scoreboard import Tally, coverage, relative_mae
from offbeat.pipeline import Pipeline
from offbeat_connectors.readings import TIME

_TEXT = pl.String()
ALERT_TABLE = pl.Schema({"id": _TEXT, "rule": _TEXT, "entity": _TEXT, "start": TIME, "end": TIME, "cause": _TEXT})


def summarise(pipeline: Pipeline) -> dict[str, Any]:
    board, told = pipeline.scoreboard, episodes_of(pipeline)
    unusual = {(variable, horizon): tally for variable, horizon, tally in board.tallies(unusual=True)}
    scores = [
        {"variable": variable, "horizon": horizon, **_figures(tally), "brier_skill": tally.brier_skill}
        | {"unusual": _figures(unusual[variable, horizon]) if (variable, horizon) in unusual else None}
        for variable, horizon, tally in board.tallies()
    ]
    tails = board.headline(unusual=True)
    return {
        "model": pipeline.engine.forecaster.name,
        "accepted": pipeline.accepted,
        "rejected": dict(sorted(pipeline.rejected.items())),
        "skipped": dict(sorted(pipeline.skipped.items())),
        "ambiguous_times": pipeline.ambiguous,
        "thinned": pipeline.thinned,
        "doubted": pipeline.engine.doubted,
        "relative_mae": board.relative_mae(),
        "headline_variables": sorted(board.headline()),
        "unusual": {"relative_mae": relative_mae(tails), "coverage": coverage(tails)},
        "decisions": Counter(item.action for item in pipeline.news if isinstance(item, Event)),
        "episodes": Counter(one.kind for one in told),
        "rules_unable_to_fire": unable_to_fire(pipeline.settings, pipeline.engine.variables_read),
        "scores": scores,
    }


def episodes_of(pipeline: Pipeline) -> list[Episode]:
    """Returns those of drift and sensors, as last heard of. An entity that fell silent for good has only ended."""
    latest = {item.id: item for item in pipeline.news if isinstance(item, Episode) and not item.rule}.values()
    return [one for one in latest if one.variable or (one.end is not None and one.cause != ENDED)]


def alert_table(scores: Mapping[str, RuleScores]) -> pl.DataFrame:
    rows = [
        (alert.id, name, alert.entity, alert.start, alert.end, alert.cause)
        for name, rule in scores.items()
        for alert in rule.alerts
    ]
    return pl.DataFrame(rows, ALERT_TABLE, orient="row").sort("start", "rule", "entity")


def _figures(tally: Tally) -> dict[str, float | None]:
    return {"count": int(tally.count), "mae": tally.mae, "relative_mae": tally.relative_mae, "coverage": tally.coverage}
