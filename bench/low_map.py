"""The ICU guide's low-MAP rule on an ICU task, at several probabilities and beside plain thresholds. Prints Markdown.

It runs with the settings in docs/icu.md, less fine-tuning, which takes several times as long. What the rule was given
is kept under --work, so the figures can be made again without another backtest; delete it after changing the forecasts.
"""

import argparse
import json
import pickle
import re
import tomllib
from pathlib import Path
from typing import Any

import polars as pl
import torch

import task_files
from offbeat import Pipeline, Settings, TrainedModel
from offbeat.backtest.recorder import BacktestRecorder, Recording
from offbeat.backtest.rule_scores import RuleScores
from offbeat.backtest.running import run_backtest
from offbeat.history import History
from offbeat.intake.intake import Intake
from offbeat.training import train
from offbeat_connectors.columns import from_frame

RULE = "low_map"
TRAINING_TASK = "icu-rolling-dev"  # neither task streams any of its training stays
PLAIN_LEVELS = (65, 67, 70, 72, 75, 80)
HEADINGS = ("Alerts", "Notices", "False alerts", "Time open", "Onsets", "First onsets", "Lead, minutes")


def guide_settings() -> Settings:
    guide = (Path(__file__).parents[1] / "docs/icu.md").read_text()
    tables = tomllib.loads(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    # The task's stays have no ward, and there is no one to page.
    rule = {key: value for key, value in tables["alerts"][RULE].items() if not key.startswith(("where", "webhook"))}
    kept = {name: tables[name] for name in ("preset", "forecast")}
    return Settings.from_dict(kept | {"alerts": {RULE: rule}, "learning": {"fine_tune": False}})


def checked(path: Path, settings: Settings) -> pl.DataFrame:
    return Intake(settings).check(from_frame(pl.read_parquet(path), None)).readings


def trained(options: argparse.Namespace, settings: Settings) -> TrainedModel:
    folder = task_files.make(options, TRAINING_TASK)
    if not (path := folder / "model-guide").exists():
        train(History.of(checked(folder / "train.parquet", settings), settings), settings).save(path)
    return TrainedModel.load(path)


def recorded(options: argparse.Namespace, settings: Settings) -> Recording:
    folder = task_files.make(options, options.task)
    path = folder / f"low-map-{'trained' if options.trained else 'pretrained'}.pickle"
    if not path.exists():
        pipeline = Pipeline(settings, trained(options, settings) if options.trained else None)
        recorder = BacktestRecorder(pipeline.engine)
        for _ in run_backtest(pipeline, checked(folder / "stream.parquet", settings), recorder=recorder):
            pipeline.news.clear()
        path.write_bytes(pickle.dumps(recorder.finish()))
    return pickle.loads(path.read_bytes())


def cells(figures: dict[str, Any]) -> list[str]:
    """Under HEADINGS. Counts are per patient-day, onsets are the shares warned of, and the lead is of first onsets."""
    rates = [f"{figures[f'{name}_per_entity_day']:.2f}" for name in ("alerts", "notices", "false_alerts")]
    shares = [f"{figures[name]:.1%}" for name in ("share_open", "onsets_warned", "first_onsets_warned")]
    lead = figures["first_median_lead_minutes"]
    return [*rates, *shares, "" if lead is None else f"{lead:.0f}"]


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="icu-rolling", help="choose settings on icu-rolling-dev")
    parser.add_argument("--trained", action="store_true", help="with a trained model, not the pretrained one")
    task_files.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    settings = guide_settings()
    recording = recorded(options, settings)
    if not options.physionet:
        recording.chances().write_parquet(chances := options.work / options.task / "chances.parquet")
        print(json.dumps(task_files.score(options, options.task, chances, "onsets")))
    scores = RuleScores(RULE, settings, recording)
    found = scores.figures()
    print(json.dumps({name: round(found[name]) for name in ("entity_days", "onsets", "first_onsets")}))
    rows = []
    for row in found["probabilities"]:
        rivals = row["matched_threshold"], row["matched_by_notices"]
        beside = [f"{rival['first_onsets_warned']:.1%} at {rival['at']:g}" for rival in rivals]
        rows.append([f"{row['probability']:g}", *cells(row), *beside])
    print_table(["Probability", *HEADINGS, "Plain, as many alerts", "Plain, as many notices"], rows)
    threshold = settings.alerts[RULE].threshold
    levels = sorted({*PLAIN_LEVELS, found["matched_threshold"]["at"], found["matched_by_notices"]["at"]})
    rows = [[f"{level:g}", *cells(scores.plain_threshold(level - threshold))] for level in levels]
    print_table(["Plain threshold", *HEADINGS], rows)


if __name__ == "__main__":
    main()
