"""What Engines should serve, and its form as bytes. Reading one loads no torch."""

from dataclasses import dataclass

import msgspec

from offbeat.base.archive import pack, unpack
from offbeat.forecasting.calibration import Calibration
from offbeat.learning.versions import Catalogue


@dataclass(frozen=True)
class Release:
    """What Engines should serve."""

    catalogue: Catalogue
    model: bytes | None
    calibration: Calibration
    term: int = 0  # rises each time another Learner takes over


def dump_release(release: Release, *, with_model: bool) -> bytes:
    header = {"catalogue": msgspec.to_builtins(release.catalogue), "with_model": with_model, "term": release.term}
    header |= {"variables": release.calibration.variables, "horizons": release.calibration.horizons}
    header |= {"stretches": release.calibration.stretches, "log_odds": release.calibration.log_odds}
    return pack("release", header, {"table": release.calibration.table, "model": (with_model and release.model) or b""})


def load_release(data: bytes, previous: Release | None) -> Release | None:
    """A release without its model takes the previous one's. None if that is not the same model."""
    header, arrays = unpack(data, "release")
    if header["format"] == 1:
        header |= {"stretches": {}, "log_odds": {}}
    catalogue = msgspec.convert(header["catalogue"], Catalogue)
    horizons = tuple(header["horizons"])
    calibration = Calibration(header["variables"], horizons, arrays["table"], header["stretches"], header["log_odds"])
    if header["with_model"]:
        return Release(catalogue, arrays["model"].tobytes() or None, calibration, header["term"])
    if previous and previous.catalogue.serving == catalogue.serving:
        return Release(catalogue, previous.model, calibration, header["term"])
    return None
