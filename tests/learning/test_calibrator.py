"""The blend and calibration, with no fine-tuning, against models that are wrong on purpose."""

import copy
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from helpers import at, biased, checked, frame, make_settings
from offbeat import Pipeline
from offbeat.backtest.running import run_backtest
from offbeat.demo import ward
from offbeat.monitoring.scoreboard import Scoreboard


def second_half(readings, model=None, variables=None, **learning):
    """Scores after the first half has been learned from."""
    settings = make_settings(
        variables=variables or {}, model={"start": "scratch"}, learning={"fine_tune": False} | learning
    )
    pipeline, batches = Pipeline(settings, model), list(readings.sort("time").iter_slices(len(readings) // 40))
    for index, batch in enumerate(batches):
        if index == len(batches) // 2:
            pipeline.scoreboard = Scoreboard(settings.forecast.horizons)
        pipeline.feed(batch, batch["time"].dt.epoch("us").max())
    return pipeline.scoreboard


def altered(model, outputs, shift):
    network = copy.deepcopy(model.network)
    network.head.out.bias.data[outputs] += shift
    return replace(model, network=network)


WARD = ward.readings(beds=20, hours=300, seed=4)


def test_the_blend_rescues_a_biased_model(ward_model):
    wrong = biased(ward_model, 2.0)
    assert second_half(WARD, wrong, blend=False).overall("HR").relative_mae > 1.3
    blended = second_half(WARD, wrong)
    assert max(blended.overall(name).relative_mae for name in ward.SIGNS) < 1.0


def test_the_blend_leaves_a_good_model_good(ward_model):
    assert (
        second_half(WARD, ward_model).relative_mae() < 1.01 * second_half(WARD, ward_model, blend=False).relative_mae()
    )


@pytest.mark.parametrize("shift", [-1.5, 0.7, None], ids=["too narrow", "too wide", "baseline"])
def test_intervals_are_brought_to_their_nominal_coverage(ward_model, shift):
    model = shift and altered(ward_model, slice(-8, None), shift)
    assert abs(second_half(WARD, model, enabled=False).overall("HR").coverage - 0.91) > 0.03
    coverages = [
        tally.coverage for name, _, tally in second_half(WARD, model).tallies() if name in ("HR", "MAP", "SpO2")
    ]
    assert coverages == pytest.approx([0.91] * 6, abs=0.03)  # the aim is 0.90 to 0.925


def test_chances_are_calibrated():
    # Rain at random, one hour in five: the baseline's guess from each window is noise that calibration removes.
    rng = np.random.default_rng(0)
    rain = frame([(str(e), hour, "rain", rng.random() < 0.2) for e in range(20) for hour in range(300)])
    raw, calibrated = (
        second_half(rain, variables={"rain": {"kind": "amount"}}, enabled=on).overall("rain").brier_skill
        for on in (False, True)
    )
    assert raw < -0.02 < calibrated


def test_a_variable_that_never_moves_is_exact_once_that_is_clear():
    settings = make_settings(learning={"fine_tune": False})
    readings = checked(frame([("a", hour, "still", 0) for hour in range(30)]), settings)
    table = pl.concat(run_backtest(Pipeline(settings), readings))
    assert table["upper"][0] > 0
    assert table.filter(pl.col("origin") >= at(12)).select("value", "lower", "upper").unique().rows() == [(0, 0, 0)]
