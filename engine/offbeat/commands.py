"""What each command does: files and brokers in, the I/O-free core in the middle, files and notices out."""

import asyncio
import json
import tempfile
from collections import Counter
from pathlib import Path

import polars as pl
import torch

from offbeat import training
from offbeat.backtest import replay, summarise
from offbeat.errors import UsageError
from offbeat.forecasts import FORECAST_TABLE
from offbeat.history import History
from offbeat.intake import Intake, count_reasons
from offbeat.pipeline import Pipeline
from offbeat.report.chronicle import Chronicle
from offbeat.report.render import render
from offbeat.service import models as catalogue
from offbeat.service import publish as publishing
from offbeat.service import run as service
from offbeat.service.releases import Command
from offbeat.settings import KafkaSettings, Settings
from offbeat.terminal import console, progress
from offbeat.trained import TrainedModel
from offbeat_connectors import files


def run(settings: Settings, model_dir: Path | None) -> None:
    training.check_model(settings)
    asyncio.run(service.run(settings, _kafka(settings), _model(model_dir)))


def publish(file: Path, settings: Settings, speed: float | None) -> None:
    kafka, decoded = _kafka(settings), _read(file, settings)
    readable = decoded.filter(pl.col("reason").is_null())
    _tell_rejected(decoded.filter(pl.col("reason").is_not_null()))
    with progress("Publishing") as report:
        asyncio.run(publishing.publish(readable, kafka, speed, report))
    console.print(f'Sent {len(readable):,} readings to "{kafka.input}".')


def models(settings: Settings, command: Command | None, version: str | None) -> None:
    kafka = _kafka(settings)
    asyncio.run(catalogue.choose(kafka, command, version) if command else catalogue.show(kafka))


def train(file: Path, settings: Settings, output: Path) -> None:
    training.check_model(settings)
    torch.set_num_threads(min(max(torch.get_num_threads() - 1, 1), 4))  # one core prepares the batches
    checked = Intake(settings).check(_read(file, settings))
    _tell_rejected(checked.rejected)
    _make_folder(output)
    with progress("Training") as report:
        model = training.train(History.of(checked.readings, settings), settings, report)
    model.save(output)
    known, met = len(model.encoder.scalers), checked.readings["variable"].drop_nulls().n_unique()
    console.print(f"Saved model {model.version} to {output}: {known} variables, {len(checked.readings):,} readings.")
    if met > known:
        console.print(f"{met - known} rarer variables found no room under model.max_variables, and get the baseline.")


def backtest(file: Path, settings: Settings, model_dir: Path | None, queries: Path | None, output: Path) -> None:
    torch.set_num_threads(1)
    pipeline, chronicle = Pipeline(settings, _model(model_dir)), Chronicle()
    checked = pipeline.check(_read(file, settings))
    _tell_rejected(checked.rejected)
    asked = files.read_queries(queries, settings.input.timezone) if queries else None
    _make_folder(output)
    with progress("Replaying") as report, tempfile.TemporaryDirectory(dir=output) as scratch:
        # Forecasts go to disk as they come, since they can outnumber the readings many times over.
        parts: list[Path] = []
        tables, rows = [FORECAST_TABLE.to_frame()], 0
        for table in replay(pipeline, checked.readings, asked, report, chronicle):
            tables.append(table)
            if (rows := rows + len(table)) >= 500_000:
                parts.append(Path(scratch) / f"{len(parts)}.parquet")
                pl.concat(tables).write_parquet(parts[-1])
                tables, rows = tables[:1], 0
        everything = pl.concat([*(pl.scan_parquet(part, glob=False) for part in parts), pl.concat(tables).lazy()])
        unanswered = everything.select(pl.col("value").null_count()).collect().item()
        with files.replacing(output / "forecasts.parquet") as draft:
            everything.sink_parquet(draft)
    summary = summarise(pipeline) | {"unanswered": unanswered}
    with files.replacing(output / "summary.json") as draft:
        draft.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    with files.replacing(output / "report.html") as draft:
        draft.write_text(render(pipeline, chronicle, checked.readings, file.name), encoding="utf-8")
    console.print(f"Accepted {pipeline.accepted:,} readings; rejected {_listed(pipeline.rejected)}.")
    if unanswered:
        console.print(f"{unanswered:,} queries have no answer: no reading in the window, and unknown to the model.")
    if summary["relative_mae"]:
        console.print(f"Mean absolute error is {summary['relative_mae']:.3f} of persistence's.")
    console.print(f"Results are in {output}; open {output / 'report.html'}.")


def _kafka(settings: Settings) -> KafkaSettings:
    if settings.kafka is None:
        raise UsageError('this command needs a [kafka] table in the settings, with bootstrap = "host:port"')
    return settings.kafka


def _model(folder: Path | None) -> TrainedModel | None:
    return TrainedModel.load(folder) if folder else None


def _read(file: Path, settings: Settings) -> pl.DataFrame:
    return files.read_readings(file, settings.input.timezone, settings.limits.record_bytes)


def _make_folder(folder: Path) -> None:
    """Before long work, so that an unusable folder costs none of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder}: {error.strerror}") from None


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} as {reason}" for reason, count in counts.most_common()) or "none"


def _tell_rejected(rows: pl.DataFrame) -> None:
    if len(rows):
        console.print(f"Rows left out: {_listed(count_reasons(rows))}. The first is row {rows['row'][0]}.")
