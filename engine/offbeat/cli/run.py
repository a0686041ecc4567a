"""`offbeat run`."""

from contextlib import nullcontext
from pathlib import Path

import uvloop

from offbeat.forecasting.trained import TrainedModel
from offbeat.service import run as service
from offbeat.settings import Settings
from offbeat.training import check_model
from offbeat_connectors.log.embedded import only_worker


def run(settings: Settings, model_dir: Path | None) -> None:
    check_model(settings)
    with nullcontext() if settings.kafka else only_worker(settings.state_dir):
        uvloop.run(service.run(settings, TrainedModel.load(model_dir) if model_dir else None))
