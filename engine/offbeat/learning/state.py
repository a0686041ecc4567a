"""The Learner's state as bytes."""

import logging
from collections.abc import Sequence

import msgspec
import numpy as np

from offbeat.base.archive import Pieces, pack_in_place, unpack
from offbeat.base.arrays import Records
from offbeat.base.sealing import seal, unseal
from offbeat.learning.learner import Learner, Progress
from offbeat.learning.upgrade import upgraded_state
from offbeat.settings import Settings

log = logging.getLogger(__name__)


def dump(learner: Learner, offset: int, term: int = 0, secret: bytes | None = None) -> bytes:
    return b"".join(dump_in_place(learner, offset, term, secret))


def dump_in_place(learner: Learner, offset: int, term: int, secret: bytes | None) -> Pieces:
    """`offset` is that of the last evidence record observed. The pieces hold until the Learner next changes.

    With a `secret`, all that is about entities is sealed.
    """
    forecast = learner.settings.forecast
    header = {"offset": offset, "term": term, "variables": learner.variables.names, "models": list(learner.models)}
    header |= {"horizons": forecast.horizons, "interval": forecast.interval}
    private: dict[str, Records | bytes] = {
        "progress": msgspec.json.encode(learner.progress),
        "log": learner.replay.rows(),
        "merges": learner.replay.merges,
        "records": learner.calibrator.records.compress(learner.calibrator.records["count"] > 0),
    }
    if secret:
        private = {"sealed": np.frombuffer(seal(secret, pack_in_place("replay", {}, private)), np.uint8)}
    arrays = private | {"kinds": learner.variables.kind, "sums": learner.calibrator.sums}
    return pack_in_place("learner", header, arrays | {f"model_{name}": data for name, data in learner.models.items()})


def load(data: bytes, settings: Settings, secrets: Sequence[bytes] = ()) -> Learner:
    """Returns the stored Learner. What changed settings have outdated is left out, with a notice."""
    header, stored = unpack(data, "learner")
    arrays = dict(stored)
    if "sealed" in arrays:
        arrays |= unpack(unseal(secrets, arrays["sealed"].tobytes()), "replay")[1]
    arrays = upgraded_state(header["format"], arrays)
    learner = Learner(settings, msgspec.json.decode(arrays["progress"].tobytes(), type=Progress), header["variables"])
    learner.replay.add(arrays["log"])
    learner.replay.merges = arrays["merges"]
    learner.models = {name: arrays[f"model_{name}"].tobytes() for name in header["models"]}
    forecast = settings.forecast
    if tuple(header["horizons"]) == forecast.horizons and header["interval"] == forecast.interval:
        learner.calibrator.sums = arrays["sums"]
        learner.calibrator.records[arrays["records"]["key"] % len(learner.calibrator.records)] = arrays["records"]
    else:
        log.info("forecast.horizons or interval changed: blend weights, calibration and error monitors start again")
        for watch in learner.drift.watches.values():
            watch.blocks.pop("error", None)
    for number in np.flatnonzero(arrays["kinds"] != learner.variables.kind[: len(header["variables"])]):
        name = header["variables"][number]
        log.info("variables.%s.kind changed: its blend weights, calibration and drift monitors start again", name)
        learner.calibrator.sums[number : number + 1] = 0
        learner.news += learner.drift.forget(name, learner.progress.time)
    learner.drop_misfits()
    return learner
