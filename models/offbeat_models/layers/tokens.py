"""Where a batch's series and queries lie among its tokens: N for each of W windows, one to a variable."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from offbeat_models.contract import Batch
from offbeat_models.ragged import pick
from offbeat_models.runtime.compiled import compiled

Ints = NDArray[np.int64]


class Tokens(NamedTuple):
    variable: Tensor  # (W, N)
    series: Tensor  # (W, N) counted from 1, and 0 where there is none
    place: Tensor  # (W, variables) of the token of each variable's series, among all W * N; from 1, and 0 for none
    asked: Tensor  # (Q,) each query's token, among all W * N

    @classmethod
    def every(cls, batch: Batch, variables: int) -> Self:
        """Each window has every variable's. No size depends on the data."""
        device, windows = batch.series_window.device, len(batch.span)
        series = batch.by_variable(torch.arange(1, len(batch.series_window) + 1, device=device), variables)
        places = torch.arange(windows * variables, device=device).reshape(windows, variables)
        asked = batch.query_window * variables + batch.query_variable
        return cls(places % variables, series, (places + 1) * (series > 0), asked)

    @classmethod
    def needed(cls, batch: Batch, variables: int) -> Self:
        """Only of those observed or asked for, since others affect nothing. With no `variables`, it takes any."""
        own = batch.series_window, batch.series_variable, batch.query_window, batch.query_variable
        found = _lay_out(len(batch.span), variables, *(tensor.cpu().contiguous().numpy() for tensor in own))
        return cls(*(torch.from_numpy(array).to(own[0].device) for array in found))

    def present(self) -> Tensor:
        """(W, N, 1)"""
        return (self.series > 0).float()[..., None]

    def spread(self, per_series: Tensor) -> Tensor:
        """(W, N, width) from (S, width), with zeros where there is no series."""
        return look_up(with_zeros(per_series), self.series)

    def for_queries(self, table: Tensor) -> Tensor:
        """(Q, width) from (W, N, width)."""
        return pick(table.flatten(0, 1), self.asked)


def with_zeros(rows: Tensor) -> Tensor:
    """A first row, for places that are counted from 1."""
    return nn.functional.pad(rows, (0, 0, 1, 0))


def look_up(rows: Tensor, places: Tensor) -> Tensor:
    """(..., width) for `places` of any shape."""
    if not rows.requires_grad:
        return nn.functional.embedding(places, rows)
    return pick(rows, places.flatten()).reshape(*places.shape, rows.shape[1])


@compiled
def _lay_out(
    windows: int, variables: int, window: Ints, variable: Ints, query_window: Ints, query_variable: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    if not variables:
        variables = 1 + max(variable.max() if len(variable) else 0, query_variable.max() if len(query_variable) else 0)
    column, counts = np.full((windows, variables), -1), np.zeros(windows + 1, np.int64)
    for owner, own in ((window, variable), (query_window, query_variable)):
        for i in range(len(own)):
            if not (0 <= owner[i] < windows and 0 <= own[i] < variables):
                raise IndexError("a window or a variable is out of range")
            if column[owner[i], own[i]] < 0:
                column[owner[i], own[i]] = counts[owner[i]]
                counts[owner[i]] += 1
    most = max(counts.max(), 1)
    token_variable, series = np.zeros((windows, most), np.int64), np.zeros((windows, most), np.int64)
    place, asked = np.zeros((windows, variables), np.int64), np.empty(len(query_window), np.int64)
    for s in range(len(window)):
        w, at = window[s], column[window[s], variable[s]]
        token_variable[w, at], series[w, at], place[w, variable[s]] = variable[s], s + 1, w * most + at + 1
    for q in range(len(asked)):
        w, at = query_window[q], column[query_window[q], query_variable[q]]
        token_variable[w, at], asked[q] = query_variable[q], w * most + at
    return token_variable, series, place, asked
