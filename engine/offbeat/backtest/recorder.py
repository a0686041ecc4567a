"""What a backtest notes of its alert rules as it goes."""

import polars as pl

from offbeat.forecasting.forecasts import Forecasts
from offbeat_connectors.readings import TIME

CHANCES = pl.Schema({"entity": pl.String(), "origin": TIME, "rule": pl.String(), "chance": pl.Float64()})


class BacktestRecorder:
    def __init__(self) -> None:
        self.assessed: dict[str, list[pl.DataFrame]] = {}  # by alert rule

    def note_forecasts(self, forecasts: Forecasts) -> None:
        for one in forecasts.assessments:
            entities = pl.Series(forecasts.entities, dtype=pl.String).gather(one.window)
            columns = {"entity": entities, "origin": forecasts.origins[one.window], "last": one.last, "open": one.open}
            columns |= {"chance": one.chance, "threshold": one.threshold}
            self.assessed.setdefault(one.rule, []).append(pl.DataFrame(columns))

    def chances(self) -> pl.DataFrame:
        """Each rule's, for every forecast of its variable."""
        parts = [
            pl.concat(own).with_columns(rule=pl.lit(rule)).select(CHANCES.names()).cast(CHANCES)
            for rule, own in self.assessed.items()
        ]
        return pl.concat([CHANCES.to_frame(), *parts]).unique(CHANCES.names()[:3], keep="last", maintain_order=True)
