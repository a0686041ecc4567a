"""A protocol's stays as batches: the readings alone, as the papers give them, or with the service's features."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from offbeat import Settings
from offbeat.base.arrays import Ints, offsets, owners, ranges
from offbeat.base.durations import format_duration
from offbeat.features.series import Queries, Series, describe
from offbeat.forecasting.encoding import Encoder
from offbeat.history import History
from offbeat.training.stats import TrainingStats
from offbeat.windows.grid import CELL, Windows
from offbeat.windows.subwindows import Cuts, sub_window_of
from offbeat.windows.variables import Variables
from offbeat_models import Batch, Shape
from papers.protocols import Protocol, Stays


@dataclass(frozen=True)
class Samples:
    """One window per stay that is asked about. An output `z` stands for `offset + gain * z` in the protocol's units."""

    batch: Batch  # queries in order of window
    offset: Tensor
    gain: Tensor
    target: Tensor
    place: Tensor  # each query's row in `Stays.asked`

    def __len__(self) -> int:
        return len(self.batch.span)

    def cut(self, cuts: Cuts) -> Self:
        parts = torch.from_numpy(sub_window_of(self.batch.cell_time.numpy(), cuts))
        return replace(self, batch=replace(self.batch, cell_part=parts))

    def take(self, windows: Ints) -> Self:
        def members(owner: Tensor) -> tuple[Tensor, Tensor]:
            begin, end = np.searchsorted(owner.numpy(), [windows, windows + 1])
            return torch.from_numpy(ranges(begin, end - begin)), torch.from_numpy(owners(end - begin))

        batch, start = self.batch, self.batch.series_start.numpy()
        (series, series_window), (queries, query_window) = members(batch.series_window), members(batch.query_window)
        lengths = start[series.numpy() + 1] - start[series.numpy()]
        chosen = {"cell": torch.from_numpy(ranges(start[series.numpy()], lengths)), "query": queries}
        chosen["span"] = torch.from_numpy(windows)
        taken = {
            field.name: getattr(batch, field.name).index_select(0, chosen.get(field.name.split("_")[0], series))
            for field in fields(batch)
            if field.type is Tensor
        }
        taken |= {"series_window": series_window, "query_window": query_window}
        taken["series_start"] = torch.from_numpy(offsets(lengths))
        return type(self)(Batch(**taken), *(x[queries] for x in (self.offset, self.gain, self.target, self.place)))


class Sampler:
    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        horizon = protocol.train.asked["time"].max() - protocol.origin
        durations = {"lookback": format_duration(protocol.lookback), "horizons": [format_duration(horizon)]}
        self._settings = Settings.from_dict({"forecast": durations})
        self._variables = Variables({}, len(protocol.scales), protocol.scales["variable"])
        self._centre, self._scale = (protocol.scales[column].to_numpy() for column in ("centre", "scale"))

    def plain(self, stays: Stays, unit: int, end: float) -> tuple[Shape, Samples]:
        """Values in the protocol's units. Times are in `unit`, with the origin at `end`."""
        series, queries, place = self._regroup(stays, None)
        variable = series.variable.repeat(np.diff(series.start))
        cell_time, query_time = (end + (time - self.protocol.origin) / unit for time in (series.time, queries.time))
        span = np.tile([end, 0.0], (len(series.newest), 1))
        np.minimum.at(span[:, 0], series.window, cell_time[series.start[:-1]])
        np.maximum.at(span[:, 1], series.window, cell_time[series.start[1:] - 1])
        nothing = np.zeros((len(series.window), 0))
        arrays = {
            "span": span,
            "series_window": series.window,
            "series_variable": series.variable,
            "series_start": series.start,
            **dict.fromkeys(["features", "anchor", "step", "leans"], nothing),
            "cell_time": cell_time,
            "cell_value": (series.value - self._centre[variable]) / self._scale[variable],
            "cell_row": series.row,
            "query_window": queries.window,
            "query_variable": queries.variable,
            "query_time": query_time,
            "query_features": np.zeros((len(place), 0)),
            "query_leans": np.zeros((len(place), 0)),
            "cell_part": np.zeros_like(series.row),
            "series_prior": np.zeros_like(series.window),
        }
        batch = Batch(**{name: _tensor(array) for name, array in arrays.items()})
        zero, scale = self._centre[queries.variable], self._scale[queries.variable]
        return Shape(len(self._variables), 0, 0, 0), self._samples(batch, stays, place, zero, scale)

    def encoder(self) -> Encoder:
        """The service's scalers, from the training stays alone."""
        train, forecast = self.protocol.train, self._settings.forecast
        readings = pl.concat([train.history, train.asked]).with_columns(
            pl.col("time").cast(pl.Datetime("us", "UTC")), action=0
        )
        stats = TrainingStats(History.of(readings, self._settings), np.random.default_rng(0), cells=2_000_000)
        return Encoder(forecast.lookback, forecast.longest, tuple(map(stats.scaler, self._variables.names)), 1)

    def served(self, stays: Stays, encoder: Encoder) -> tuple[Shape, Samples]:
        series, queries, place = self._regroup(stays, encoder.fence(self._variables))
        encoded = encoder.encode(series, queries)
        return encoder.shape, self._samples(encoded.batch, stays, place, encoded.zero, encoded.scale)

    def in_own_units(self, samples: Samples, answers: Tensor) -> np.ndarray:
        """Answers in the protocol's units, as values in the order of `Stays.asked`."""
        variable, values = samples.batch.query_variable.numpy(), np.empty(len(answers))
        values[samples.place] = self._centre[variable] + self._scale[variable] * answers.numpy()
        return values

    def _regroup(self, stays: Stays, fence: np.ndarray | None) -> tuple[Series, Queries, Ints]:
        entities = stays.asked.select(pl.col("entity").unique().sort()).with_row_index("window")
        history, asked = (
            frame.with_row_index("place")
            .join(entities, on="entity")
            .pipe(lambda rows: rows.with_columns(variable=self._variables.find(rows["variable"])))
            .sort("window", "time", "variable")
            for frame in (stays.history, stays.asked)
        )
        history = history.filter(pl.col("variable") >= 0)
        if asked["variable"].min() < 0:
            raise SystemExit("a query asks for a variable that the training stays do not have")
        cells = np.empty(len(history), CELL)
        for column in CELL.names:
            cells[column] = history[column].to_numpy()
        start = offsets(np.bincount(history["window"], minlength=len(entities)))
        windows = Windows(np.full(len(entities), self.protocol.origin), start, cells)
        *queries, place = (asked[name].to_numpy().astype(np.int64) for name in ("window", "variable", "time", "place"))
        return describe(windows, self._variables, self._settings.forecast.longest, fence), Queries(*queries), place

    def _samples(self, batch: Batch, stays: Stays, place: Ints, zero: np.ndarray, scale: np.ndarray) -> Samples:
        centre, unit = (column[batch.query_variable.numpy()] for column in (self._centre, self._scale))
        actual = stays.asked["value"].to_numpy()[place] if "value" in stays.asked else np.full(len(place), np.nan)
        return Samples(batch, *map(_tensor, ((zero - centre) / unit, scale / unit, (actual - centre) / unit, place)))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else torch.int64)
