"""Runs two and three workers on real readings through seeded faults, and audits the result. Exits 1 on any fault.

It starts its own Kafka on loopback, and stops by itself. With --learning the feed drifts, and it makes an undisturbed
run too, and compares their errors over the last third of the readings. --sabotage breaks recovery, to show that the
audit can fail. A full disk is a file size limit of zero, which needs Linux.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import torch

import task_files
from deployment import Deployment, LocalKafka, as_table
from faults.audit import TEMPORARY, Trace, audit
from faults.forking import SABOTAGE, Forked
from faults.receiver import Receiver
from faults.run import KAFKA, Run, alert_tables, deal
from faults.script import drifting, plain, recent
from offbeat import Settings, TrainedModel
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history.log import settle

LEARNING = "[training]\nmax_steps = 300\n"  # so that a run can end between two faults
DRIFT_READINGS = 50_000
# Timing decides which origin of a stride is scored, and so whether a reading lies near its target. A second's scores
# counted twice would be over twice this share.
SCORE_LUCK = 0.001


def awaiting_amends(trace: Trace) -> pl.DataFrame:
    """Entity, and its clock's `first` and `last` times, while a reading stood that was then corrected or retracted."""
    sent = [json.loads(data) for _, data in sorted(trace.inputs.items()) if data not in trace.bad]
    sent = [one | {"entity": one["entity"].removesuffix(TEMPORARY)} for one in sent if "variable" in one]
    rows = pl.DataFrame(sent, {"entity": pl.String, "variable": pl.String, "time": pl.String, "value": pl.Float64})
    rows = rows.with_columns(pl.col("time").str.to_datetime("%+", time_unit="us", time_zone="UTC"))
    rows = rows.with_columns(last=pl.col("time").cum_max().over("entity"))
    each = rows.group_by("entity", "variable", "time").agg(pl.max("last"), pl.col("value").n_unique())
    return each.filter(pl.col("value") > 1).select("entity", "last", first="time")


def errors(readings: pl.DataFrame, runs: list[list[dict]], since, spans: pl.DataFrame) -> tuple[int, list[float]]:
    """Relative MAE of each run, on the forecasts that all of them made from an origin after `since` and in no span."""
    keys, series = ["entity", "origin", "variable", "time"], ["entity", "variable"]
    tables = [as_table(run).filter(pl.col("origin") > since).unique(keys, keep="last") for run in runs]
    known = readings.sort("time").select(*series, read=pl.col("time"), actual="value")
    inside = (
        tables[0].select(keys[:2]).unique().join(spans, "entity").filter(pl.col("origin").is_between("first", "last"))
    )
    rows = tables[0].select(keys).join(inside, keys[:2], how="anti")
    for number, table in enumerate(tables):
        rows = rows.join(table.select(*keys, pl.col("value").alias(f"run{number}")), on=keys)
    matching = {"right_on": "read", "by": series, "check_sortedness": False}
    rows = rows.sort("origin").join_asof(known.rename({"actual": "last"}), left_on="origin", **matching).drop("read")
    rows = rows.sort("time").join_asof(known, left_on="time", strategy="nearest", **matching)
    rows = rows.filter(4 * (pl.col("read") - pl.col("time")).abs() <= pl.col("time") - pl.col("origin"))
    each = rows.group_by("variable").agg((pl.col("^run.*$", "last") - pl.col("actual")).abs().mean(), pl.len())
    each = each.filter(pl.col("len") >= 100, pl.col("last") > 0)
    ratios = [float(np.exp((each[f"run{number}"] / each["last"]).log().mean())) for number in range(len(runs))]
    return each["len"].sum(), ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="icu-rolling")
    parser.add_argument("-m", "--model", type=Path, help="by default, the pretrained one")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate", type=int, default=150, help="readings per second")
    parser.add_argument("--rest", type=float, default=0.4, help="mean seconds before each fault")
    parser.add_argument("--sabotage", action="store_true")
    parser.add_argument("--learning", action="store_true")
    task_files.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder = task_files.make(options, options.task)
    os.environ |= dict.fromkeys(("POLARS_MAX_THREADS", "OMP_NUM_THREADS"), "1") | {SABOTAGE: "1" * options.sabotage}
    settings = Settings.load(folder / "offbeat.toml")
    readings = plain(pl.read_parquet(folder / "stream.parquet"), settings, options.seed)
    readings = readings.with_columns(entity=pl.format("stay-{}.", "entity"))  # so that no name is part of another
    # The Learners are compared on one timeline, on which every alert is historic.
    readings = drifting(readings, DRIFT_READINGS) if options.learning else recent(readings, settings, options.seed)
    scratch = Path(tempfile.mkdtemp(prefix="chaos-", dir=options.work.resolve()))
    print(f"Logs are in {scratch}, and are kept if anything fails.", file=sys.stderr)
    result, traces, learned, sent = {}, [], {}, None
    with LocalKafka(scratch / "kafka") as broker:
        plans = {"disturbed": deal(options.faults, options.seed)} | ({"undisturbed": []} if options.learning else {})
        for name, faults in plans.items():
            (scratch / name).mkdir()
            deployment, began = Deployment(broker.bootstrap, name, scratch / name, Forked), time.monotonic()
            receiver = Receiver()
            tables = alert_tables(receiver)
            deployment.configure((folder / "offbeat.toml").read_text() + tables + LEARNING, KAFKA, options.learning)
            run = Run(broker, deployment, receiver, options.model, options.seed, options.rest)
            try:
                traces.append(run.play(readings, options.rate, faults, sent))
            finally:
                deployment.close(), receiver.close()
            sent, models = run.sent, {forecast["model"] for forecast in traces[-1].forecasts}
            result[name] = {"inflicted": run.done, "seconds": round(time.monotonic() - began), "models": len(models)}
            result[name] |= run.events | {"model_changes_between_faults": sum(a != b for a, b in pairwise(run.models))}
            learner = run.learner
            stored = settle(learner.replay.rows(), learner.variables, settings.forecast.lookback)
            learned[name] = {"runs": learner.progress.cycle, "scores": learner.progress.scores, "stored": len(stored)}
            forecaster = Forecaster(settings, TrainedModel.load(options.model) if options.model else None)
            result[name] |= audit(traces[-1], forecaster, recompute=not options.learning)
    failed = any(count for found in result.values() for count in found["faults"].values())
    if options.learning:
        # Whether a forecast came before or after a correction is luck, and a few planted values outweigh any model.
        spans, since = awaiting_amends(traces[0]), readings["time"][2 * sent // 3]
        for name, left_out in (("relative_mae_with_planted_values", spans.clear()), ("relative_mae", spans)):
            scored, (disturbed, calm) = errors(readings, [trace.forecasts for trace in traces], since, left_out)
            result[name] = {"scored": scored, "disturbed": disturbed, "undisturbed": calm, "ratio": disturbed / calm}
        # Both Learners must have trained and stored the same readings, and the faults must have added no score.
        hurt, unhurt = learned.values()
        failed |= not (hurt["runs"] and hurt["stored"] == unhurt["stored"])
        failed |= not 0 < hurt["scores"] <= (1 + SCORE_LUCK) * unhurt["scores"]
        failed |= abs(disturbed / calm - 1) > 0.02 or result["disturbed"]["model_changes_between_faults"] < 2
        result["learned"] = learned
    print(json.dumps(result, indent=2))
    if failed:
        sys.exit(1)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
