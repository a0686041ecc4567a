"""Whatever one entity sends, the others' forecasts stay as they were. Everything that can learn is on."""

from functools import cache

import numpy as np
import polars as pl
import pytest

from helpers import make_settings
from offbeat import Pipeline, TrainedModel
from offbeat.base.durations import HOUR
from offbeat.demo import ward

STYLES = ["codes", "only a code", "noise", "leaps", "growth", "flood"]
HOURS, STEP = 24 * 6, 3
SETTINGS = make_settings(model={"device": "cpu"})
BEDS = ward.readings(beds=13, hours=HOURS, seed=11).filter(pl.col("variable").is_in(["HR", "MAP", "SpO2"]))
BEDS = BEDS.with_columns(pl.col("entity").str.slice(0, 9), arrival=pl.col("time").dt.epoch("us"))
OTHERS, OWN = BEDS.filter(pl.col("entity") != "sim-bed13"), BEDS.filter(entity="sim-bed13")


def hostile(style, rng):
    value, size = OWN["value"].to_numpy(), len(OWN)
    if style == "flood":  # years of a sawtooth within a day
        time = pl.Series(OWN["arrival"][0] - HOUR * np.arange(20_000)[::-1]).cast(OWN["time"].dtype)
        arrival = OWN["arrival"][0] + 24 * HOUR + np.arange(len(time)) * 24 * HOUR // len(time)
        columns = {"time": time, "variable": "HR", "value": 40.0 + 3 * (np.arange(len(time)) % 30), "arrival": arrival}
        return pl.DataFrame({"entity": "sim-bed13", **columns})
    code = rng.choice([4294967295, 65535, 9999, -1e30])
    sent = {
        "codes": np.where(np.arange(size) // 40 % 5 == rng.integers(5), code, value),
        "only a code": np.full(size, code),
        "noise": value + rng.normal(size=size) * 10 ** rng.uniform(1, 6),
        "leaps": value + 60 * (rng.random(size // 20 + 1) - 0.5).repeat(20)[:size],
        "growth": value * 10 ** (25 * np.arange(size) / size),
    }
    return OWN.with_columns(value=sent[style].astype(float))


def others_fare(readings, model):
    """Their mean error and interval width, by variable, after the first two days."""
    pipeline, scores = Pipeline(SETTINGS, model), []
    readings = readings.with_columns(pl.col("arrival") // (STEP * HOUR) + 1).sort("arrival", "time")
    for place, batch in enumerate(readings.partition_by("arrival")):
        now = batch["arrival"][0] * STEP * HOUR
        pipeline.feed(batch.drop("arrival"), now)
        for entity in OTHERS["entity"].unique() if place * STEP >= 48 else ():
            scores.append(pipeline.engine.peek(entity, SETTINGS.forecast.horizons, now).table())
    found = (
        pl.concat(scores)
        .sort("time")
        .join_asof(
            OTHERS.rename({"value": "actual"}),
            on="time",
            by=["entity", "variable"],
            strategy="nearest",
            check_sortedness=False,
        )
    )
    each = found.group_by("variable").agg(
        error=(pl.col("value") - pl.col("actual")).abs().mean(), width=(pl.col("upper") - pl.col("lower")).mean()
    )
    return each.sort("variable")


@cache
def undisturbed(model):
    return others_fare(BEDS, model and TrainedModel.from_bytes(model))


@pytest.mark.parametrize("modelled", [False, True], ids=["no model", "model"])
@pytest.mark.parametrize(("seed", "style"), list(enumerate(STYLES)))
def test_one_entity_cannot_harm_the_others(ward_model, modelled, seed, style):
    model = ward_model if modelled else None
    found = others_fare(pl.concat([OTHERS, hostile(style, np.random.default_rng(seed))]), model)
    expected = undisturbed(model and model.to_bytes())
    assert found["error"].to_list() == pytest.approx(expected["error"].to_list(), rel=0.05)
    assert found["width"].to_list() == pytest.approx(expected["width"].to_list(), rel=0.15)
