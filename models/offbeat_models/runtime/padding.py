"""Batches padded to a few fixed sizes, as a CUDA graph needs. All padding belongs to a spare last window."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from offbeat_models.contract import TENSORS, Batch, Shape

GROWTH = 4  # from one size to the next


def _at_least(needed: int, size: int) -> int:
    return size if size >= needed else _at_least(needed, GROWTH * size)


class Sizes(NamedTuple):
    windows: int
    series: int
    cells: int  # and grid rows
    queries: int

    @classmethod
    def fitting(cls, batch: Batch) -> Self:
        """With a window and a series to spare, and a cell for every spare series."""
        series = _at_least(len(batch.series_window) + 1, 256)
        cells = max(len(batch.cell_time) + series - len(batch.series_window), int(batch.window_rows().sum()) + 1)
        queries = _at_least(len(batch.query_time), 512)
        return cls(_at_least(len(batch.span) + 1, 20), series, _at_least(cells, 8192), queries)


class Padded:
    """A Batch whose tensors are views of one `buffer`, so that it moves in one copy."""

    def __init__(self, sizes: Sizes, shape: Shape, device: torch.device, *, pinned: bool = False) -> None:
        windows, series, cells, queries = sizes
        whole = {"series_start": series + 1, "cell_row": cells, "cell_part": cells}
        whole |= {
            "series_window": series,
            "series_variable": series,
            "series_prior": series,
            "query_window": queries,
            "query_variable": queries,
        }
        real: dict[str, tuple[int, ...]] = {
            "span": (windows, 2),
            "features": (series, shape.features),
            "leans": (series, shape.leans),
            "query_features": (queries, shape.query_features),
            "query_leans": (queries, shape.query_leans),
        }
        real |= {"anchor": (series,), "step": (series,), "cell_time": (cells,), "cell_value": (cells,)}
        real |= {"query_time": (queries,)}
        lengths = [8 * count for count in whole.values()] + [4 * int(np.prod(size)) for size in real.values()]
        self.buffer = torch.zeros(sum(lengths), dtype=torch.uint8, device=device, pin_memory=pinned)
        tensors: dict[str, Tensor] = {
            name: part.view(torch.int64) if name in whole else part.view(torch.float32).reshape(real[name])
            for name, part in zip([*whole, *real], self.buffer.split(lengths), strict=True)
        }
        self.batch, self._sizes, self._variables = Batch(**tensors, row_room=cells), sizes, shape.variables

    def fill(self, batch: Batch) -> None:
        """On the CPU."""
        last, spare = self._sizes.windows - 1, self._sizes.series - len(batch.series_window)
        cells = len(batch.cell_time)
        filler = {
            "span": (0, 1),
            "series_window": last,
            "series_variable": np.arange(spare) % self._variables,
            # Shared evenly, since a GPU's threads would queue to add to one series.
            "series_start": cells + (self._sizes.cells - cells) * np.arange(1, spare + 1) // spare,
            "query_window": last,
        } | dict.fromkeys(("cell_time", "query_time", "step"), 1)
        for name in TENSORS:
            given, room = getattr(batch, name).numpy(), getattr(self.batch, name).numpy()
            room[: len(given)], room[len(given) :] = given, filler.get(name, 0)
