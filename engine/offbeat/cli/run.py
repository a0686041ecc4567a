"""`offbeat run`."""

import signal
from contextlib import nullcontext
from pathlib import Path

import uvloop

from offbeat.forecasting.trained import TrainedModel
from offbeat.service import run as service
from offbeat.service.rule_file import RuleFile
from offbeat.settings import Settings
from offbeat.training import check_model
from offbeat_connectors.log.embedded import only_worker


def run(config: Path, settings: Settings, model_dir: Path | None) -> None:
    check_model(settings)
    model = TrainedModel.load(model_dir) if model_dir else None
    rule_file = RuleFile(config, settings) if config.is_file() else None  # a pipe can be read only once
    if rule_file:
        signal.signal(signal.SIGHUP, lambda number, frame: rule_file.ask())
        signal.siginterrupt(signal.SIGHUP, False)  # so that no library's system call fails for it
    try:
        with nullcontext() if settings.kafka else only_worker(settings.state_dir):
            uvloop.run(service.run(settings, model, rule_file=rule_file))
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Python drops its handlers as it exits
