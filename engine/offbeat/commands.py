"""What each command does: files and brokers in, the I/O-free core in the middle, files and notices out."""

import asyncio
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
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
from offbeat.intake import ADVICE, SKIPS, Checked, Intake, count_reasons
from offbeat.pipeline import Pipeline
from offbeat.report.alerts import judge_rule
from offbeat.report.chronicle import Chronicle
from offbeat.report.render import render
from offbeat.service import models as catalogue
from offbeat.service import publish as publishing
from offbeat.service import run as service
from offbeat.service.releases import Command
from offbeat.settings import Settings
from offbeat.terminal import console, printable, progress
from offbeat.trained import TrainedModel
from offbeat_connectors import files
from offbeat_connectors.embedded import only_worker
from offbeat_connectors.readings import READINGS
from offbeat_connectors.spool import Spool


def run(settings: Settings, model_dir: Path | None) -> None:
    training.check_model(settings)
    with nullcontext() if settings.kafka else only_worker(settings.state_dir):
        asyncio.run(service.run(settings, _model(model_dir)))


def publish(file: Path, settings: Settings, speed: float | None) -> None:
    """Names, units and values go as they are in the file, for the service to judge."""

    def readable(decoded: pl.DataFrame) -> Checked:
        unusable, skip = pl.col("reason").is_not_null(), pl.col("reason").is_in(SKIPS)
        return Checked(decoded.filter(~unusable), decoded.filter(~skip), count_reasons(decoded.filter(skip)))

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
    with _spooled(file, settings, intake.check, output) as spool:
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
    asked = files.read_queries(queries, settings.dialect()) if queries else None
    with _spooled(file, settings, pipeline.check, output) as readings:
        with progress("Replaying") as report:
            unanswered = _write_forecasts(replay(pipeline, readings, asked, report, chronicle), output)
        rules = {
            name: judge_rule(pipeline.engine.alarms.rules[name], pl.concat(parts), readings.scan())
            for name, parts in chronicle.assessed.items()
            if any(map(len, parts))
        }
        page = render(pipeline, chronicle, readings.scan(), rules, file.name)
    summary: dict[str, Any] = summarise(pipeline) | {"unanswered": unanswered, "alerts": rules}
    with files.replacing(output / "summary.json") as draft:
        draft.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    with files.replacing(output / "alerts.parquet") as draft:
        alert_table(pipeline).write_parquet(draft)
    with files.replacing(output / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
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


def _write_forecasts(coming: Iterable[pl.DataFrame], output: Path) -> int:
    """To disk as they come, since they can outnumber the readings many times over. Returns how many are null."""
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        parts: list[Path] = []
        tables, rows = [FORECAST_TABLE.to_frame()], 0
        for table in coming:
            tables.append(table)
            if (rows := rows + len(table)) >= 500_000:
                parts.append(Path(scratch) / f"{len(parts)}.parquet")
                pl.concat(tables).write_parquet(parts[-1])
                tables, rows = tables[:1], 0
        everything = pl.concat([*(pl.scan_parquet(part, glob=False) for part in parts), pl.concat(tables).lazy()])
        with files.replacing(output / "forecasts.parquet") as draft:
            everything.sink_parquet(draft)
        return int(everything.select(pl.col("value").null_count()).collect().item())


def _model(folder: Path | None) -> TrainedModel | None:
    return TrainedModel.load(folder) if folder else None


@contextmanager
def _spooled(
    file: Path, settings: Settings, check: Callable[[pl.DataFrame], Checked], output: Path | None = None
) -> Iterator[Spool]:
    """The whole file is read before any work starts, so that one refused half way has had no effect."""
    left_out: Counter[str] = Counter()
    first: list[dict[str, str]] = []

    def usable(decoded: pl.DataFrame) -> pl.DataFrame:
        checked = check(decoded)
        left_out.update(count_reasons(checked.rejected) + checked.skipped)
        if len(checked.rejected) and not first:
            first.append(checked.rejected.row(0, named=True))
        return checked.readings.select(*READINGS, "unit")

    if output:
        _make_folder(output)
    with tempfile.TemporaryDirectory(dir=output, prefix=".offbeat-") as scratch:
        spool = Spool(Path(scratch), map(usable, files.read_readings(file, settings.dialect())))
        if left_out:
            where = "".join(f" Row {row['row']} of {row['file']} {ADVICE[row['reason']]}." for row in first)
            console.print(f"Rows left out: {_listed(left_out)}.{where}")
        yield spool


def _make_folder(folder: Path) -> None:
    """Before long work, so that an unusable folder costs none of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder}: {error.strerror}") from None


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} as {reason}" for reason, count in counts.most_common()) or "none"
