"""One true statement of how the service is doing. Times are seconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offbeat.base.arrays import NEVER
from offbeat.base.durations import SECOND
from offbeat.engine.engine import Engine
from offbeat.settings import ForecastSettings

LEAST_QUIET = 30.0  # before any feed is called stopped


def feed_of(engines: Sequence[Engine], now: int) -> dict[str, Any]:
    """For how long nothing has arrived, how old the newest reading is, and the wait that is usual between arrivals."""
    tables = [engine.entities.table for engine in engines]
    heard = [np.stack([own["arrived"], own["clock"], own["lull"]])[:, own["clock"] != NEVER] for own in tables]
    arrived, clock, lull = np.concatenate([np.empty((3, 0), np.int64), *heard], axis=1) / SECOND
    if not len(clock):
        return {}
    usual = float(np.median(lull[lull > 0])) if lull.any() else None
    return {"quiet": now / SECOND - arrived.max(), "age": now / SECOND - clock.max(), "usual": usual}


def health(
    status: str, silent_workers: int, feeds: Sequence[dict[str, Any]], forecast: ForecastSettings
) -> dict[str, Any]:
    """The worst thing that is true. `feeds` has each worker's."""
    if status != "ready":
        return {"state": "unready", "status": status}
    if silent_workers:
        return {"state": "partial", "workers": silent_workers}
    if not (feeds := [own for own in feeds if own]):
        return {"state": "empty"}
    quiet, age = (min(own[name] for own in feeds) for name in ("quiet", "age"))
    shortest, waits = forecast.horizons[0] / SECOND, [own["usual"] for own in feeds if own["usual"]]
    patience = min(max(3 * max(waits), LEAST_QUIET) if waits else shortest, forecast.longest / SECOND)
    if quiet > patience:
        return {"state": "stopped", "seconds": quiet}
    return (
        {"state": "behind", "seconds": age} if age - quiet > shortest else {"state": "live", "seconds": max(quiet, 0)}
    )
