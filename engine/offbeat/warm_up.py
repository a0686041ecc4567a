"""Compiles the hot loops ahead of need. `python -m offbeat.warm_up` leaves them all on disk, for later processes."""

import numpy as np
import polars as pl

from offbeat.base.durations import HOUR
from offbeat.engine.engine import Engine
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history import History
from offbeat.intake.intake import Intake
from offbeat.settings import Settings
from offbeat.training import train
from offbeat_connectors.columns import from_frame
from offbeat_connectors.readings import READINGS


def _readings(times: list[int]) -> pl.DataFrame:
    columns = {"time": pl.Series(times).cast(READINGS["time"]), "value": np.sin(np.arange(len(times)))}
    return from_frame(pl.DataFrame({"entity": "e", "variable": "v", **columns}), None)


def for_serving(settings: Settings, forecaster: Forecaster) -> None:
    """On a throw-away Engine, so that the first real batch does not wait for the compiler."""
    engine, intake, span = Engine(settings, forecaster), Intake(settings), settings.forecast.lookback
    intake.normaliser.check_units()
    engine.apply([intake.route(_readings([span * step // 4 for step in range(12)]), 0)[0]])
    if forecasts := engine.forecast(0):
        forecasts.encode(2**20)


if __name__ == "__main__":
    usual = Settings.from_dict({"forecast": {"lookback": "24h", "horizons": ["1h"]}, "training": {"max_steps": 2}})
    for_serving(usual, Forecaster(usual))
    train(History.of(Intake(usual).check(_readings(list(range(0, 500 * HOUR, HOUR // 2)))).readings, usual), usual)
