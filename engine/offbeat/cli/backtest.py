"""`offbeat backtest`."""

import json
from pathlib import Path
from typing import Any

import polars as pl
import torch

from offbeat.backtest.recorder import BacktestRecorder
from offbeat.backtest.report import render
from offbeat.backtest.rule_scores import judge_rule
from offbeat.backtest.running import run_backtest
from offbeat.backtest.summary import alert_table, summarise
from offbeat.base.errors import UsageError
from offbeat.base.terminal import console, printable, progress
from offbeat.cli.inputs import listed, nearest_folder, spooled
from offbeat.forecasting.forecasts import table_schema
from offbeat.forecasting.trained import TrainedModel
from offbeat.monitoring.rules import unread_inputs
from offbeat.pipeline import Pipeline
from offbeat.settings import Settings
from offbeat_connectors.files.reading import read_queries
from offbeat_connectors.files.spool import Scratch, gathered
from offbeat_connectors.files.writing import RESULTS, is_result, replacing


def backtest(file: Path, settings: Settings, model_dir: Path | None, queries: Path | None, output: Path) -> None:
    torch.set_num_threads(1)
    pipeline, recorder = Pipeline(settings, TrainedModel.load(model_dir) if model_dir else None), BacktestRecorder()
    asked = read_queries(queries, settings.dialect()) if queries else None
    results = [output / name for name in RESULTS]
    if foreign := [path for path in results if path.exists() and not is_result(path)]:
        raise UsageError(f"{foreign[0]} was not written by Offbeat, and would be replaced; choose another folder")
    with spooled(file, settings, pipeline.check, output) as readings, Scratch(nearest_folder(output)) as scratch:
        with progress("Backtesting") as report:  # forecasts go to disk, since they can far outnumber the readings
            for block in gathered(run_backtest(pipeline, readings, asked, report, recorder), 500_000):
                scratch.add(block)
        rules = {
            name: judge_rule(pipeline.engine.alerts.rules[name], pl.concat(parts), readings.readings())
            for name, parts in recorder.assessed.items()
            if any(map(len, parts))
        }
        forecasts = scratch.scan(table_schema(pipeline.engine.forecaster.spans).to_frame())
        unanswered = int(forecasts.select(pl.col("value").null_count()).collect().item())
        summary: dict[str, Any] = summarise(pipeline) | {"unanswered": unanswered, "alerts": rules}
        page = render(pipeline, recorder, readings.readings(), rules, file.name)
        with replacing(*results) as (forecasts_draft, alerts_draft, chances_draft, report_draft, summary_draft):
            forecasts.sink_parquet(forecasts_draft)
            alert_table(pipeline).write_parquet(alerts_draft)
            recorder.chances().write_parquet(chances_draft)
            report_draft.write_text(page, encoding="utf-8")
            summary_draft.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    console.print(f"Accepted {pipeline.accepted:,} readings; rejected {listed(pipeline.rejected)}.")
    if unanswered:
        console.print(f"{unanswered:,} queries have no answer: not forecast, or in neither window nor model.")
    if summary["relative_mae"]:
        console.print(f"Mean absolute error is {summary['relative_mae']:.3f} of persistence's.")
    for name, reason in summary["rules_unable_to_fire"].items():
        console.print(f"Alert {name} cannot fire: {printable(reason)}.")
    for doubt in unread_inputs(settings, pipeline.engine.variables_read):
        console.print(f"Check: {printable(doubt, 1000)}.")
    for name, found in rules.items():
        shares = [found[side][key] for side in ("rule", "threshold") for key in ("precision", "recall")]
        texts = ["none" if share is None else f"{share:.0%}" for share in shares]
        console.print("Alert {}: precision {} and recall {}; a plain threshold has {} and {}.".format(name, *texts))
    console.print(f"Results are in {output}; open {output / 'report.html'}.")
