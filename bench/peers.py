"""What users would build instead: persistence, an online River regression, and LightGBM.

The learned ones predict each variable's change from its last value under absolute loss, and are given the same
window features as Offbeat's model. LightGBM also gets lags, yesterday's values, and the other variables' levels and
trends.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from offbeat import Settings
from offbeat.base.arrays import Floats, Ints, owners
from offbeat.base.durations import DAY, HOUR
from offbeat.features.series import Queries, Series, describe
from offbeat.history import History
from offbeat.settings import VariableSettings
from offbeat.windows.grid import Windows
from offbeat_connectors.columns import from_frame

OWN = ("last", "age", "count", "previous", "gap", "mean", "median", "spread", "slope", "lowest", "highest")
OWN += ("decayed_short", "decayed_medium", "decayed_long")
MORE = ("extent", "roughness", "moving", "confirmed")  # for LightGBM alone
OTHERS = ("last", "age", "previous", "decayed_short", "decayed_long", "slope")
LAGS, HOURS_AGO = (2, 3, 4), (1, 2, 3, 6, 12)  # readings, and hours, before the last
MAX_WINDOWS, TREES = 200_000, 400
MAX_ROWS = 150_000  # per variable


class Rows:
    """One per query."""

    def __init__(self, history: History, windows: Windows, queries: Queries) -> None:
        series = describe(windows, history.variables, history.forecast.timescale)
        found, angle = series.find(queries.window, queries.variable), 2 * np.pi * (queries.time % DAY) / DAY
        own = [np.append(series.features[name], np.nan)[found] for name in OWN]
        lead = queries.time - series.newest[queries.window]
        self.queries, self.last = queries, own[0]
        self.own = np.stack([*own, lead, np.sin(angle), np.cos(angle)], axis=1).astype(np.float32)
        more = [np.append(series.features[name], np.nan)[found] for name in MORE]
        self._past = np.column_stack([_past(series, found, queries.time, self.last), *more]).astype(np.float32)
        self._others = np.full((len(windows), len(history.variables), len(OTHERS)), np.nan, np.float32)
        self._others[series.window, series.variable] = np.stack([series.features[name] for name in OTHERS], axis=1)

    def wide(self, chosen: Ints) -> Floats:
        others = self._others[self.queries.window[chosen]].reshape(len(chosen), -1)
        return np.hstack([self.own[chosen], self._past[chosen], others])


def _past(series: Series, found: Ints, time: Ints, last: Floats) -> Floats:
    """Per query: earlier values less the last, and how the variable moved over the same hours yesterday."""
    first, end = series.start[found], series.start[found + 1]
    latest = series.time[series.start[1:] - 1]
    owner = owners(np.diff(series.start))
    keys = owner * 2**42 + (series.time - latest[owner]).clip(-(2**41))

    def near(when: Ints) -> Floats:
        """The reading nearest each time, if there is one within an hour and a half."""
        after = np.searchsorted(keys, found * 2**42 + when - latest[found]).clip(first, end - 1)
        before = np.maximum(after - 1, first).clip(max=len(keys) - 1)
        cell = np.where(abs(series.time[before] - when) < abs(series.time[after] - when), before, after)
        return np.where(abs(series.time[cell] - when) <= 1.5 * HOUR, series.value[cell], np.nan)

    lags = [np.where(end - 1 - lag >= first, series.value[(end - 1 - lag).clip(0)], np.nan) for lag in LAGS]
    ago, yesterday = [near(latest[found] - hours * HOUR) for hours in HOURS_AGO], near(time - DAY)
    columns = [*(earlier - last for earlier in (*lags, *ago, yesterday)), yesterday - near(latest[found] - DAY)]
    return np.where((found >= 0)[:, None], np.stack([*columns, time % DAY / HOUR], axis=1), np.nan).astype(np.float32)


class Task:
    def __init__(self, folder: Path) -> None:
        self.settings = Settings.load(folder / "offbeat.toml")
        self.train, self.stream, queries = (
            pl.read_parquet(folder / f"{n}.parquet") for n in ("train", "stream", "queries")
        )
        self.queries = queries.sort("origin", "entity")
        history = self.history(self.stream)
        self.variables = history.variables
        asked = self.queries.select("entity", "origin").unique(maintain_order=True)
        life = self.stream["entity"].unique().sort().search_sorted(asked["entity"]).to_numpy().astype(np.int64)
        window = self.queries.select(pl.struct("origin", "entity").rle_id()).to_series().to_numpy().astype(np.int64)
        variable, time = self.variables.find(self.queries["variable"]), self.queries["time"].dt.epoch("us").to_numpy()
        windows = history.windows(life, asked["origin"].dt.epoch("us").to_numpy())
        self.rows, self.origin = Rows(history, windows, Queries(window, variable, time)), windows.origin[window]

    def history(self, readings: pl.DataFrame) -> History:
        """Every history numbers variables alike, since all are declared."""
        names = sorted({*self.train["variable"].unique(), *self.stream["variable"].unique()})
        variables = {name: self.settings.variables.get(name, VariableSettings()) for name in names}
        return History.of(from_frame(readings, None), self.settings.model_copy(update={"variables": variables}))

    def examples(self, readings: pl.DataFrame, most: int, passes: int = 1) -> tuple[Rows, Floats]:
        history = self.history(readings)
        drawn = history.draw(np.random.default_rng(0), min(int(passes * history.origins()), most), history.chances())
        rows = Rows(history, drawn.windows, drawn.queries)
        return rows, self.variables.change(drawn.queries.variable, rows.last, drawn.actual)

    def answers(self, change: Floats) -> pl.DataFrame:
        return self.queries.with_columns(
            value=self.variables.confine(self.rows.queries.variable, self.rows.last + change)
        )


def persistence(task: Task) -> pl.DataFrame:
    return task.answers(np.zeros(len(task.queries)))


def lightgbm(task: Task, *, monthly: bool) -> pl.DataFrame:
    import lightgbm

    options = {"objective": "l1", "learning_rate": 0.05, "num_leaves": 31, "min_data_in_leaf": 40, "max_bin": 63}
    options |= {"feature_fraction": 0.4, "num_threads": 1, "verbose": -1, "seed": 0}
    change = np.zeros(len(task.queries))
    for known, asked in _refits(task, monthly):
        rows, targets = task.examples(known, MAX_WINDOWS, passes=3)
        for variable in np.unique(task.rows.queries.variable[asked]):
            learn = np.flatnonzero((rows.queries.variable == variable) & np.isfinite(targets))[:MAX_ROWS]
            answer = np.flatnonzero(asked & (task.rows.queries.variable == variable))
            if len(learn) >= 100:
                model = lightgbm.train(options, lightgbm.Dataset(rows.wide(learn), targets[learn]), TREES)
                change[answer] = model.predict(task.rows.wide(answer))
    return task.answers(change)


def _refits(task: Task, monthly: bool) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
    month = task.queries["origin"].dt.truncate("1mo")
    if not monthly:
        yield task.train, np.ones(len(month), bool)
        return
    for start in month.unique().sort():
        yield pl.concat([task.train, task.stream.filter(pl.col("time") < start)]), (month == start).to_numpy()


def river(task: Task) -> pl.DataFrame:
    """Warmed up on training data. It then learns each query's answer once that reading's time has passed."""
    from river import linear_model, optim, preprocessing

    rows, targets = task.examples(task.train, 3000)
    usable = np.isfinite(targets)
    unit = np.bincount(rows.queries.variable[usable], abs(targets[usable]), len(task.variables)) + 1e-9
    unit /= np.bincount(rows.queries.variable[usable], minlength=len(unit)) + 1e-9
    scalers = [preprocessing.StandardScaler() for _ in unit]
    models = [
        linear_model.LinearRegression(optim.SGD(0.002), optim.losses.Absolute(), intercept_lr=0.002) for _ in unit
    ]

    def inputs(variable: int, own: Floats, learn: bool) -> dict[int, float]:
        features = dict(enumerate(own.tolist()))
        if learn:
            scalers[variable].learn_one(features)
        return {key: min(max(value, -5), 5) for key, value in scalers[variable].transform_one(features).items()}

    for index in np.flatnonzero(usable):
        variable = rows.queries.variable[index]
        models[variable].learn_one(inputs(variable, rows.own[index], True), targets[index] / unit[variable])
    queries, change = task.rows.queries, np.zeros(len(task.queries))
    actual = task.queries.join(task.stream, ["entity", "variable", "time"], maintain_order="left")["value"].to_numpy()
    targets = task.variables.change(queries.variable, task.rows.last, actual)
    # Readings at an origin are known at that origin, so learning sorts first.
    for event in np.argsort(np.concatenate([queries.time, task.origin]), kind="stable"):
        predict, index = divmod(event, len(change))
        variable = queries.variable[index]
        features = inputs(variable, task.rows.own[index], not predict)
        if predict:
            change[index] = unit[variable] * models[variable].predict_one(features)
        else:
            models[variable].learn_one(features, targets[index] / unit[variable])
    return task.answers(change)
