"""The last few minutes of a worker's throughput and latency, so that the page has something to draw when it opens."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from offbeat.metrics import LATENCY_BUCKETS, Metrics

SECONDS, SAMPLES = 2, 300


class RecentRates:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        # Wall time in whole periods, lag, and what the period added: readings, forecasts, and forecasts by latency.
        self.samples: deque[list[float]] = deque(maxlen=SAMPLES)

    async def run(self) -> None:
        before = None
        while True:
            await asyncio.sleep(SECONDS - time.time() % SECONDS)
            lag, totals = self._metrics.rates()
            if before is not None:
                self.samples.append([round(time.time() / SECONDS), lag, *np.subtract(totals, before).tolist()])
            before = totals


def combined(workers: Sequence[Sequence[Sequence[float]]]) -> dict[str, Any]:
    """Rates, lag and latency quantiles over all workers, as columns. The last period may not have reached them all."""
    sums: dict[float, Any] = {}
    for period, *figures in (sample for samples in workers for sample in samples):
        sums[period] = sums.get(period, 0) + np.array(figures)
    periods = sorted(sums)[-SAMPLES : -1 if len(workers) > 1 else None]
    rows = np.array([sums[period] for period in periods]).reshape(-1, 4 + len(LATENCY_BUCKETS))
    return {
        "time": [period * SECONDS for period in periods],
        "lag": rows[:, 0].tolist(),
        "readings": (rows[:, 1] / SECONDS).tolist(),
        "forecasts": (rows[:, 2] / SECONDS).tolist(),
        "p50": list(_quantiles(rows[:, 3:], 0.5)),
        "p99": list(_quantiles(rows[:, 3:], 0.99)),
    }


def _quantiles(histograms: Any, level: float) -> Iterable[float | None]:
    """In seconds, from counts at or below each bucket's bound, as Prometheus reads them."""
    for counts in histograms:
        yield float(np.interp(level * counts[-1], [0, *counts[:-1]], [0, *LATENCY_BUCKETS])) if counts[-1] else None
