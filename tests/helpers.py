import copy
import json
import resource
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from offbeat import Intake, Settings
from offbeat.base.durations import HOUR, SECOND
from offbeat_connectors.columns import from_frame

MINUTE = 60 * SECOND
EPOCH = datetime(2026, 3, 1, tzinfo=UTC)
T0 = int(EPOCH.timestamp()) * SECOND
WARD_TOML = '[forecast]\nlookback = "24h"\nhorizons = ["1h", "4h"]\nmin_interval = "0s"\n'
ALERT = '[alerts.low]\nvariable = "MAP"\nbelow = 65\nwithin = "1h"\n'


def make_settings(lookback="24h", horizons=("1h", "4h"), forecast=None, **tables):
    forecast = {"lookback": lookback, "horizons": list(horizons), "min_interval": "0s"} | (forecast or {})
    return Settings.from_dict({"forecast": forecast, **tables})


def at(hours):
    return EPOCH + timedelta(hours=hours)


def micros(hours):
    return T0 + round(hours * HOUR)


def record(hours, value=None, variable="HR", entity="a", **extra):
    fields = {"entity": entity, "time": at(hours).isoformat(), "variable": variable, "value": value}
    return json.dumps(fields | extra).encode()


def frame(rows):
    """Rows of (entity, hours, variable, value)."""
    rows = [(entity, at(hours), variable, float(value)) for entity, hours, variable, value in rows]
    return pl.DataFrame(rows, ["entity", "time", "variable", "value"], orient="row")


def checked(readings, settings):
    return Intake(settings).check(from_frame(readings, None)).readings


def biased(model, bias):
    """A copy that forecasts the last value, off by about so many typical changes."""
    network = copy.deepcopy(model.network)
    head, quantiles = network.head, len(network.quantiles) - 1
    head.out.weight.data[:-quantiles] = head.out.bias.data[:-quantiles] = 0
    head.direct.weight.data[:] = head.direct.bias.data[:] = 0
    head.out.bias.data[0], head.out.bias.data[2] = 2, bias  # its gate, and its free term
    return replace(model, network=network)


def window(engine, entity="a"):
    """{(variable, hours): value}, read through the dense grid and mask."""
    grid = engine.grid(entity)
    assert (np.diff(grid.times) > 0).all()
    assert grid.mask.any(axis=1).all()
    rows, columns = grid.mask.nonzero()
    cells = zip(columns, grid.times[rows], grid.values[rows, columns], strict=True)
    return {(engine.variables.names[column], (time - T0) / HOUR): value for column, time, value in cells}


@contextmanager
def full_disk(worker, room=0):
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    yield
    if worker.process.poll() is None:
        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def certify(folder, name, *options):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key"]
    command = ["openssl", "req", "-x509", "-days", "2", "-subj", f"/CN={name}", "-out", f"{name}.crt", *key, *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def offbeat(deployment, *arguments):
    command = [sys.executable, "-m", "offbeat", *map(str, arguments), "-c", deployment.config_file]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def messages(batches):
    return [message for forecasts in batches for message in forecasts.messages()]


def to_rounding(found):
    """For comparing messages, whose numbers may differ in their last digits with the batch."""
    if isinstance(found, dict):
        return {name: to_rounding(own) for name, own in found.items()}
    if isinstance(found, list | tuple):
        return list(map(to_rounding, found))
    return pytest.approx(found, rel=1e-5, abs=1e-6) if isinstance(found, float) else found


def assert_same_forecasts(found, expected):
    keys = ["entity", "origin", "variable", "time"]
    found, expected = found.sort(keys), expected.sort(keys)
    assert len(found) > 0
    assert found.select(keys).equals(expected.select(keys))
    numbers = ["value", "lower", "upper"]
    np.testing.assert_allclose(found.select(numbers), expected.select(numbers), rtol=1e-5, atol=1e-5)
