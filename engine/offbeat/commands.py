"""What each command does: files and brokers in, the I/O-free core in the middle, files and notices out."""

import asyncio
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import polars as pl
import torch

from offbeat import training
from offbeat.backtest import alert_table, replay, summarise
from offbeat.errors import UsageError
from offbeat.forecasts import FORECAST_TABLE
from offbeat.history import History, sample
from offbeat.intake import SKIPS, Checked, Intake, advice_for, count_reasons
from offbeat.journal import NOTES
from offbeat.pipeline import Pipeline
from offbeat.reconcile import Reconciler
from offbeat.report.alerts import judge_rule
from offbeat.report.chronicle import Chronicle
from offbeat.report.render import render
from offbeat.review import review
from offbeat.service import models as catalogue
from offbeat.service import publish as publishing
from offbeat.service import run as service
from offbeat.service.releases import Command
from offbeat.settings import Settings
from offbeat.terminal import console, printable, progress
from offbeat.trained import TrainedModel
from offbeat_connectors.files.reading import read_queries, read_readings
from offbeat_connectors.files.spool import Scratch, Spool, gathered
from offbeat_connectors.files.writing import RESULTS, is_result, replacing
from offbeat_connectors.log.embedded import only_worker
from offbeat_connectors.readings import READINGS

REVIEWED_ROWS = 200_000


def run(settings: Settings, model_dir: Path | None) -> None:
    training.check_model(settings)
    with nullcontext() if settings.kafka else only_worker(settings.state_dir):
        asyncio.run(service.run(settings, _model(model_dir)))


def publish(file: Path, settings: Settings, speed: float | None) -> None:
    """Names, units and values go as they are in the file, for the service to judge."""

    def readable(decoded: pl.DataFrame) -> Checked:
        unusable, skip = pl.col("reason").is_not_null(), pl.col("reason").is_in(SKIPS)
        sound, bad = decoded.filter(~unusable).drop("reason"), decoded.filter(~skip)
        return Checked(sound, bad, decoded.filter(skip)).then(reconciler.by_provenance)

    reconciler = _reconciler(settings)
    with _spooled(file, settings, readable) as readings, progress("Publishing") as report:
        asyncio.run(publishing.publish(readings, settings, speed, report))
    where = "Kafka" if settings.kafka else settings.state_dir
    console.print(f'Sent {len(readings):,} readings to "{settings.topics.input}" in {where}.')


def models(settings: Settings, command: Command | None, version: str | None) -> None:
    asyncio.run(catalogue.choose(settings, command, version) if command else catalogue.show(settings))


def train(file: Path, settings: Settings, output: Path) -> None:
    training.check_model(settings)
    torch.set_num_threads(min(max(torch.get_num_threads() - 1, 1), 4))  # one core prepares the batches
    (intake := Intake(settings)).glossary.check_units()
    reconciler = _reconciler(settings)
    with _spooled(file, settings, lambda rows: intake.check(rows).then(reconciler.reconcile), output) as spool:
        readings = sample(spool, settings)
    if len(readings) < len(spool):
        console.print(f"Training on {len(readings):,} of {len(spool):,} readings: see training.max_readings.")
    with progress("Training") as report:
        model = training.train(History.of(readings, settings), settings, report)
    model.save(output)
    known, met = len(model.encoder.scalers), readings["variable"].drop_nulls().n_unique()
    console.print(f"Saved model {model.version} to {output}: {known} variables, {len(readings):,} readings.")
    if met > known:
        console.print(f"{met - known} rarer variables found no room under model.max_variables, and get the baseline.")


def backtest(file: Path, settings: Settings, model_dir: Path | None, queries: Path | None, output: Path) -> None:
    torch.set_num_threads(1)
    pipeline, chronicle = Pipeline(settings, _model(model_dir)), Chronicle()
    asked = read_queries(queries, settings.dialect()) if queries else None
    results = [output / name for name in RESULTS]
    if foreign := [path for path in results if path.exists() and not is_result(path)]:
        raise UsageError(f"{foreign[0]} was not written by Offbeat, and would be replaced; choose another folder")
    with _spooled(file, settings, pipeline.check, output) as readings, Scratch(_nearest_folder(output)) as scratch:
        with progress("Replaying") as report:  # forecasts go to disk, since they can far outnumber the readings
            for block in gathered(replay(pipeline, readings, asked, report, chronicle), 500_000):
                scratch.add(block)
        rules = {
            name: judge_rule(pipeline.engine.alarms.rules[name], pl.concat(parts), readings.readings())
            for name, parts in chronicle.assessed.items()
            if any(map(len, parts))
        }
        forecasts = scratch.scan(FORECAST_TABLE.to_frame())
        unanswered = int(forecasts.select(pl.col("value").null_count()).collect().item())
        summary: dict[str, Any] = summarise(pipeline) | {"unanswered": unanswered, "alerts": rules}
        page = render(pipeline, chronicle, readings.readings(), rules, file.name)
        with replacing(*results) as (forecasts_draft, alerts_draft, report_draft, summary_draft):
            forecasts.sink_parquet(forecasts_draft)
            alert_table(pipeline).write_parquet(alerts_draft)
            report_draft.write_text(page, encoding="utf-8")
            summary_draft.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    console.print(f"Accepted {pipeline.accepted:,} readings; rejected {_listed(pipeline.rejected)}.")
    if unanswered:
        console.print(f"{unanswered:,} queries have no answer: no reading in the window, and unknown to the model.")
    if summary["relative_mae"]:
        console.print(f"Mean absolute error is {summary['relative_mae']:.3f} of persistence's.")
    for name, reason in summary["rules_unable_to_fire"].items():
        console.print(f"Alert {name} cannot fire: {printable(reason)}.")
    for name, found in rules.items():
        shares = [found[side][key] for side in ("rule", "threshold") for key in ("precision", "recall")]
        texts = ["none" if share is None else f"{share:.0%}" for share in shares]
        console.print("Alert {}: precision {} and recall {}; a plain threshold has {} and {}.".format(name, *texts))
    console.print(f"Results are in {output}; open {output / 'report.html'}.")


def _reconciler(settings: Settings) -> Reconciler:
    return Reconciler(settings.limits.entities, settings.limits.variables)


def _model(folder: Path | None) -> TrainedModel | None:
    return TrainedModel.load(folder) if folder else None


@contextmanager
def _spooled(
    file: Path, settings: Settings, check: Callable[[pl.DataFrame], Checked], output: Path | None = None
) -> Iterator[Spool]:
    """The whole file is read before any work starts, so that one refused half way has had no effect."""
    left_out: Counter[str] = Counter()
    first: list[dict[str, Any]] = []

    def usable(decoded: pl.DataFrame) -> pl.DataFrame:
        checked = check(decoded)
        left_out.update(count_reasons(checked.rejected) + checked.skipped)
        reasons = checked.rejected.filter(~pl.col("reason").is_in([row["reason"] for row in first]))
        first.extend(reasons.unique("reason", keep="first", maintain_order=True).rows(named=True))
        return checked.readings.select(*READINGS, *NOTES)

    folder = output and _nearest_folder(output)
    with Spool(folder, map(usable, read_readings(file, settings.dialect()))) as spool:
        if left_out:
            where = "".join(f" Row {row['row']} of {row['file']} {printable(advice_for(row), 1000)}." for row in first)
            console.print(f"Rows left out: {_listed(left_out)}.{where}")
        if len(spool) and output:
            for doubt in review(spool.readings().head(REVIEWED_ROWS).collect(), settings):
                console.print(f"Check: {printable(doubt, 1000)}.")
        yield spool


def _nearest_folder(output: Path) -> Path:
    """The output's, or the one that it will be made in. It is tried before long work, so that it costs none of it."""
    folder = next(path for path in (output, *output.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {output}: {error.strerror}") from None
    return folder


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} as {reason}" for reason, count in counts.most_common()) or "none"
