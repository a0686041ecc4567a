"""The Learner's state and its releases, as bytes."""

import msgspec

from offbeat.arrays import Records
from offbeat.learning.learner import Learner, Progress, Release
from offbeat.learning.versions import Catalogue
from offbeat.packing import pack, unpack
from offbeat.settings import Settings
from offbeat.tuning import Tuning


def dump(learner: Learner, offset: int) -> bytes:
    """`offset` is that of the last evidence record observed."""
    forecast = learner.settings.forecast
    header = {"offset": offset, "variables": learner.variables.names, "horizons": forecast.horizons}
    header |= {"interval": forecast.interval, "models": list(learner.models)}
    arrays: dict[str, Records | bytes] = {
        "progress": msgspec.json.encode(learner.progress),
        "log": learner.replay.rows(),
        "sums": learner.tuner.sums,
    }
    return pack("learner", header, arrays | {f"model_{name}": data for name, data in learner.models.items()})


def load(data: bytes, settings: Settings) -> Learner:
    """Models and tuning that changed settings have outdated are left out."""
    header, arrays = unpack(data, "learner")
    learner = Learner(settings, msgspec.json.decode(arrays["progress"].tobytes(), type=Progress), header["variables"])
    learner.replay.add(arrays["log"])
    if (tuple(header["horizons"]), header["interval"]) == (settings.forecast.horizons, settings.forecast.interval):
        learner.tuner.sums = arrays["sums"]
    learner.models = {name: arrays[f"model_{name}"].tobytes() for name in header["models"]}
    learner.drop_misfits()
    return learner


def dump_release(release: Release, *, with_model: bool) -> bytes:
    header = {"catalogue": msgspec.to_builtins(release.catalogue), "with_model": with_model, "term": release.term}
    header |= {"variables": release.tuning.variables, "horizons": release.tuning.horizons}
    return pack("release", header, {"table": release.tuning.table, "model": (with_model and release.model) or b""})


def load_release(data: bytes, previous: Release | None) -> Release | None:
    """A release without its model takes the previous one's. None if that is not the same model."""
    header, arrays = unpack(data, "release")
    catalogue = msgspec.convert(header["catalogue"], Catalogue)
    tuning = Tuning(header["variables"], tuple(header["horizons"]), arrays["table"])
    if header["with_model"]:
        return Release(catalogue, arrays["model"].tobytes() or None, tuning, header["term"])
    if previous and previous.catalogue.serving == catalogue.serving:
        return Release(catalogue, previous.model, tuning, header["term"])
    return None
