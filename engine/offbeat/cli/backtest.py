"""`offbeat backtest`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl
import torch

from offbeat.backtest import wording
from offbeat.backtest.findings import findings_of
from offbeat.backtest.outcomes import Outcomes
from offbeat.backtest.recorder import BacktestRecorder
from offbeat.backtest.report import render
from offbeat.backtest.rule_scores import RuleScores
from offbeat.backtest.running import run_backtest
from offbeat.backtest.scores import kind_of
from offbeat.backtest.summary import accuracy, alert_table, summarise
from offbeat.base.arrays import NEVER
from offbeat.base.durations import to_datetime
from offbeat.base.errors import UsageError
from offbeat.base.terminal import console, printable, progress
from offbeat.cli.inputs import listed, nearest_folder, reconciler_for, spooled, time_option
from offbeat.cli.train import fit
from offbeat.forecasting.forecaster import BESIDE
from offbeat.forecasting.forecasts import table_schema
from offbeat.forecasting.trained import TrainedModel
from offbeat.monitoring.rules import unread_inputs
from offbeat.pipeline import Pipeline
from offbeat.settings import Settings, VariableSettings
from offbeat_connectors.files.reading import read_queries
from offbeat_connectors.files.spool import Scratch, Spool, gathered
from offbeat_connectors.files.writing import RESULTS, is_result, replacing
from offbeat_connectors.readings import CLOSE, OR

BLOCK = 500_000  # forecasts, which go to disk since they can far outnumber the readings
OPTIONAL = ("mean", "chance", "outside")  # columns that are left out if they are empty


def backtest(
    file: Path, settings: Settings, model_dir: Path | None, queries: Path | None, output: Path, train_until: str | None
) -> None:
    pipeline = Pipeline(settings, TrainedModel.load(model_dir) if model_dir else None)
    recorder = BacktestRecorder(pipeline.engine)
    asked = read_queries(queries, settings.dialect()) if queries else None
    until = None if train_until is None else time_option("--train-until", train_until, settings)
    if asked is not None and until is not None and (asked["origin"].dt.epoch("us") < until).any():
        raise UsageError("some queries have an origin before --train-until, so the model would have seen their answers")
    results, folder = [output / name for name in RESULTS], nearest_folder(output)
    if foreign := [path for path in results if path.exists() and not is_result(path)]:
        raise UsageError(f"{foreign[0]} was not written by Offbeat, and would be replaced; choose another folder")
    with ExitStack() as held:
        readings = held.enter_context(spooled(file, settings, pipeline.check, output))
        outcomes = held.enter_context(Outcomes(pipeline.engine, pipeline.intake.normaliser.variable, folder))
        made, whole = held.enter_context(Scratch(folder)), held.enter_context(Scratch(folder))
        units = _stated_units(readings)
        if until is not None:
            readings = held.enter_context(_train_on_first_part(pipeline, readings, until, folder))
        torch.set_num_threads(1)
        with progress("Backtesting") as report:
            for block in gathered(run_backtest(pipeline, readings, asked, report, recorder), BLOCK):
                made.add(block if until is None else block.filter(pl.col("origin").dt.epoch("us") >= until))
        empty = table_schema(pipeline.engine.forecaster.spans, BESIDE).to_frame().with_columns(model=pl.lit(""))
        for block in filter(len, made.parts()):
            whole.add(outcomes.added_to(block))
        forecasts = whole.scan(empty.with_columns(actual=pl.lit(0.0), yesterday=pl.lit(0.0)))
        filled = forecasts.select(pl.col(OPTIONAL).count()).collect().row(0, named=True)
        forecasts = forecasts.drop(name for name in OPTIONAL if not filled[name])
        recording = recorder.finish(since=NEVER if until is None else until)
        scores = {name: RuleScores(name, settings, recording) for name in settings.alerts}
        summary = _summary(pipeline, scores, forecasts)
        for name, own in summary["variables"].items():
            own["unit"] = own["unit"] or units.get(name)
        findings = findings_of(forecasts, summary["variables"], settings.forecast)
        summary["trained_until"] = None if until is None else to_datetime(until).isoformat()
        summary |= accuracy(findings)
        page = render(pipeline, findings, summary, forecasts, outcomes, file.name)
        with replacing(*results) as (forecasts_draft, alerts_draft, chances_draft, report_draft, summary_draft):
            forecasts.sink_parquet(forecasts_draft)
            alert_table(scores).write_parquet(alerts_draft)
            recording.chances().write_parquet(chances_draft)
            report_draft.write_text(page, encoding="utf-8")
            summary_draft.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    _tell(pipeline, summary)
    console.print(f"Results are in {output}; open {output / 'report.html'}.")


def _stated_units(readings: Spool) -> dict[str, str]:
    """Of the variables whose readings all state the same one."""
    if "unit" not in (rows := readings.readings()).collect_schema():
        return {}
    stated = rows.select("variable", pl.col("unit").str.split(OR).list.first()).drop_nulls().unique()
    return dict(stated.unique("variable", keep="none").collect().rows())


def _train_on_first_part(pipeline: Pipeline, readings: Spool, until: int, folder: Path) -> Spool:
    """Gives the rest. The Pipeline then has the model, and the windows that a running service would have."""
    settings, arrival, reconciler = (
        pipeline.settings,
        pl.col("arrival").dt.epoch("us"),
        reconciler_for(pipeline.settings),
    )
    first, last = readings.readings().select(first=arrival.min(), last=arrival.max()).collect().row(0)
    if first is None or not first < until <= last:
        extent = "" if first is None else f", which run from {wording.when(first)} to {wording.when(last)} UTC"
        raise UsageError(f"--train-until must fall among the readings{extent}")
    earlier = (block.filter(arrival < until) for block in readings.in_order_of_arrival())
    with Spool(folder, (reconciler.reconcile(block)[0] for block in earlier if len(block))) as past:
        pipeline.learner.give(fit(past, settings)[0])
    pipeline.learn()
    before, statics = (
        readings.readings().filter(arrival < until),
        [name for name, own in settings.variables.items() if own.kind == "static"],
    )
    present = before.filter(arrival >= until - settings.forecast.lookback).select("entity").unique()
    lasting = pl.col("variable").is_in(statics) | (pl.col("action") >= CLOSE)
    recent = before.filter((arrival >= until - max(settings.forecast.lookback, settings.forecast.remembered)) | lasting)
    pipeline.prime(recent.join(present, "entity", "semi").sort("arrival", "place").drop("place").collect(), until - 1)
    return Spool(folder, (block.filter(arrival >= until) for block in readings.in_order_of_arrival()))


def _summary(pipeline: Pipeline, scores: dict[str, RuleScores], forecasts: pl.LazyFrame) -> dict[str, Any]:
    settings = pipeline.settings
    names = forecasts.select(pl.col("variable").unique().sort()).collect().to_series()
    summary = summarise(pipeline)
    summary["episodes"].update(
        "silence" if alert.cause == "silence" else "forecast" for rule in scores.values() for alert in rule.alerts
    )
    figures = {}
    if scores:
        with progress("Judging alert rules") as report:
            for done, (name, rule) in enumerate(scores.items()):
                report(done, len(scores))
                if rule.watched_any:
                    figures[name] = rule.figures()
    return summary | {
        "unanswered": forecasts.select(pl.col("value").null_count()).collect().item(),
        "variables": {
            name: kind_of(settings.variables.get(settings.variable(name), VariableSettings())) for name in names
        },
        "alerts": figures,
    }


def _tell(pipeline: Pipeline, summary: dict[str, Any]) -> None:
    console.print(f"Accepted {pipeline.accepted:,} readings; rejected {listed(pipeline.rejected)}.")
    if unanswered := summary["unanswered"]:
        console.print(f"{unanswered:,} queries have no answer: not forecast, or in neither window nor model.")
    console.print(summary["conclusion"] or wording.NOTHING_SCORED)
    for name, reason in summary["rules_unable_to_fire"].items():
        console.print(f"Alert {name} cannot fire: {printable(reason)}.")
    for doubt in unread_inputs(pipeline.settings, pipeline.engine.variables_read):
        console.print(f"Check: {printable(doubt, 1000)}.")
    for name, found in summary["alerts"].items():
        console.print("\n  ".join(wording.rule_results(f"Alert {name}", found)))
