"""What a backtest found, as the data of summary.json and alerts.parquet."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from operator import itemgetter
from statistics import median
from typing import Any

import polars as pl

from offbeat.backtest.findings import Findings, Row
from offbeat.backtest.rule_scores import RuleScores
from offbeat.base.durations import format_duration
from offbeat.base.episodes import ENDED, Episode
from offbeat.learning.versions import Event
from offbeat.monitoring.rules import unable_to_fire
from offbeat.monitoring.scoreboard import error_ratio
from offbeat.pipeline import Pipeline
from offbeat_connectors.readings import TIME

_TEXT = pl.String()
ALERT_TABLE = pl.Schema({"id": _TEXT, "rule": _TEXT, "entity": _TEXT, "start": TIME, "end": TIME, "cause": _TEXT})


def summarise(pipeline: Pipeline) -> dict[str, Any]:
    """Returns the counts of what a Pipeline has taken and done."""
    return {
        "model": pipeline.engine.forecaster.name,
        "accepted": pipeline.accepted,
        "rejected": dict(sorted(pipeline.rejected.items())),
        "skipped": dict(sorted(pipeline.skipped.items())),
        "ambiguous_times": pipeline.ambiguous,
        "thinned": pipeline.thinned,
        "doubted": pipeline.engine.doubted,
        "decisions": Counter(item.action for item in pipeline.news if isinstance(item, Event)),
        "episodes": Counter(one.kind for one in episodes_of(pipeline)),
        "rules_unable_to_fire": unable_to_fire(pipeline.settings, pipeline.engine.variables_read),
    }


def accuracy(findings: Findings | None) -> dict[str, Any]:
    """Returns the report's figures of error."""
    variables = findings.variables if findings else []
    contrasts = findings.contrasts if findings else {}
    overall = contrasts.get("persistence")
    unusual = findings.unusual if findings else None
    coverages = [row["unusual"]["coverage"] for row in variables if unusual and row["variable"] in unusual.variables]
    return {
        "conclusion": findings.conclusion() if findings else None,
        "against": {rival: asdict(contrast) for rival, contrast in contrasts.items()},
        "relative_mae": overall.overall.ratio if overall else None,
        "headline_variables": overall.variables if overall else [],
        "unusual": {
            "relative_mae": unusual.overall.ratio if unusual else None,
            "coverage": median(coverages) if coverages else None,
        },
        "scores": [
            {"variable": row["variable"], "horizon": format_duration(ahead["horizon"])}
            | _figures(ahead)
            | {"brier_skill": ahead["skill"], "unusual": ahead["unusual"] and _figures(ahead["unusual"])}
            for row in sorted(variables, key=itemgetter("variable"))
            for ahead in row["horizons"]
        ],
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


def _figures(means: Row) -> dict[str, float | None]:
    """Errors are rounded, since the order of a parallel sum changes their last digits from run to run."""
    error, naive_error = (float(f"{means[name]:.9g}") for name in ("error", "persistence"))
    ratio = error_ratio(error, naive_error)
    return {"count": means["scores"], "mae": error, "relative_mae": ratio, "coverage": means["coverage"]}
