"""Brings a Learner's state from an earlier release to today's format, in one step as it is opened."""

import msgspec
import numpy as np

from offbeat.base.archive import upgraded
from offbeat.base.arrays import Records
from offbeat.forecasting.calibration import BASELINE
from offbeat.history.log import LOGGED
from offbeat.learning.calibrator import ERROR_EDGES, SUMS
from offbeat.learning.influence import RECORD
from offbeat.learning.replay import MERGED


def upgraded_state(version: int, arrays: dict[str, Records]) -> dict[str, Records]:
    """Returns the arrays, once unsealed, as today's release would have stored them."""
    arrays = {"merges": np.empty(0, MERGED)} | arrays
    arrays["log"] = upgraded(arrays["log"], LOGGED)
    if version == 1:
        arrays["progress"] = _progress_from_format_1(arrays["progress"])
        arrays["sums"] = _sums_from_format_1(arrays["sums"])
        arrays["records"] = np.empty(0, RECORD)
    return arrays


def _progress_from_format_1(stored: Records) -> Records:
    progress = msgspec.json.decode(stored.tobytes())
    for watch in progress["watches"].values():
        for blocks in watch["blocks"].values():  # the open one did not tell entities apart
            *sums, blocks["opened"] = blocks.pop("partial")
            blocks["parts"] = {"0": sums} if sums[0] else {}
    if progress["catalogue"]["line"][-1] == BASELINE:  # a pin did not set a given model aside
        progress["catalogue"]["given"] = None
    return np.frombuffer(msgspec.json.encode(progress), np.uint8)


def _sums_from_format_1(stored: Records) -> Records:
    """Its losses were in each variable's unit, and gave the usual error too. Today that is about a third."""
    sums = upgraded(stored, SUMS)
    error = stored["losses"].min(axis=-1) / stored["count"].clip(1e-300)
    sums["losses"] /= 3 * np.where(error > 0, error, stored["losses"].max(axis=-1).clip(1e-300))[..., None]
    np.put_along_axis(sums["errors"], np.searchsorted(ERROR_EDGES, error)[..., None], stored["count"][..., None], -1)
    return sums
