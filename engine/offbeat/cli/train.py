"""`offbeat train`."""

from pathlib import Path

import torch

from offbeat import training
from offbeat.base.terminal import console, progress
from offbeat.cli.inputs import reconciler_for, spooled
from offbeat.history import History, sample
from offbeat.intake.intake import Intake
from offbeat.settings import Settings


def train(file: Path, settings: Settings, output: Path) -> None:
    training.check_model(settings)
    torch.set_num_threads(min(max(torch.get_num_threads() - 1, 1), 4))  # one core prepares the batches
    (intake := Intake(settings)).normaliser.check_units()
    reconciler = reconciler_for(settings)
    with spooled(file, settings, lambda rows: intake.check(rows).then(reconciler.reconcile), output) as spool:
        readings = sample(spool, settings)
    if len(readings) < len(spool):
        console.print(f"Training on {len(readings):,} of {len(spool):,} readings: see training.max_readings.")
    with progress("Training") as report:
        model = training.train(History.of(readings, settings), settings, report)
    model.save(output)
    known, met = len(model.encoder.scalers), readings["variable"].drop_nulls().n_unique()
    console.print(f"Saved model {model.version} to {output}: {known} variables, {len(readings):,} readings.")
    if met > known:
        other = "pretrained model" if settings.model.start == "pretrained" else "baseline"
        console.print(f"{met - known} rarer variables found no room under model.max_variables, and get the {other}.")
