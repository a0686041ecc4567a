"""`offbeat train`."""

from pathlib import Path

import polars as pl
import torch

from offbeat import training
from offbeat.base.terminal import console, printable, progress
from offbeat.cli.inputs import reconciler_for, spooled
from offbeat.features.series import VALUE
from offbeat.forecasting.trained import TrainedModel
from offbeat.history import History
from offbeat.history.log import sample
from offbeat.intake.entity_table import entity_file
from offbeat.intake.intake import Intake
from offbeat.settings import Settings
from offbeat_connectors.files.spool import Spool


def fit(spool: Spool, settings: Settings) -> tuple[TrainedModel, pl.DataFrame]:
    """A model, and the readings that it was trained on."""
    torch.set_num_threads(min(max(torch.get_num_threads() - 1, 1), 4))  # one core prepares the batches
    readings = sample(spool, settings)
    if len(readings) < len(spool):
        console.print(f"Training on {len(readings):,} of {len(spool):,} readings: see training.max_readings.")
    with progress("Training") as report:
        return training.train(History.of(readings, settings), settings, report), readings


def train(file: Path, settings: Settings, output: Path) -> None:
    training.check_model(settings)
    (intake := Intake(settings)).normaliser.check_units()
    entity_file(settings)  # so that a fault in it is found before the long part
    reconciler = reconciler_for(settings)
    with spooled(file, settings, lambda rows: intake.check(rows).then(reconciler.reconcile), output) as spool:
        model, readings = fit(spool, settings)
    model.save(output)
    known, met = (
        len(model.encoder.scalers),
        len({*readings["variable"].drop_nulls().unique()} - {*settings.known_ahead}),
    )
    console.print(f"Saved model {model.version} to {output}: {known} variables, {len(readings):,} readings.")
    if guidance := model.encoder.guidance:
        for own in (own for own in guidance.corrections if own.span == VALUE):
            source = guidance.guides[own.pairing.guide].name if own.pairing.guide >= 0 else "the readings ahead"
            console.print(printable(f"{own.variable} is guided by {source}.", 1000))
    if settings.known_ahead and not (guidance and guidance.corrections):
        console.print("The readings ahead improved no forecast. Check their entities, times and known_at.")
    if met > known:
        other = "pretrained model" if settings.model.start == "pretrained" else "baseline"
        console.print(f"{met - known} rarer variables found no room under model.max_variables, and get the {other}.")
