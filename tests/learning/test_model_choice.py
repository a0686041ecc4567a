"""Choosing a model in the settings: ReIMTS, a backbone alone, or a user's own."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

import polars as pl
import pytest

from helpers import checked, make_settings
from offbeat import Pipeline, TrainedModel, UsageError
from offbeat.demo import ward
from offbeat.history import History
from offbeat.learning import jobs
from offbeat.settings import ModelSettings
from offbeat.training import train
from offbeat.training.fine_tuning import averaged, fine_tune
from offbeat_models import ModelError, build
from offbeat_models.checks import CHECKS, SHAPE, roughen
from offbeat_models.reimts.backbones import BACKBONES

READINGS = ward.readings(beds=4, hours=72, seed=3)
NOW = READINGS["time"].dt.epoch("us").max()


def trained(readings=READINGS, **model):
    settings = make_settings(training={"max_steps": 3}, model=model | {"device": "cpu"})
    return settings, train(History.of(checked(readings, settings), settings), settings)


def forecast(settings, model):
    (forecasts,) = Pipeline(settings.without_learning(), model).feed(READINGS, NOW)
    assert forecasts.model == model.version
    assert forecasts.answers.blend_inputs["modelled"].all()
    return forecasts.table()


def assert_trains_fine_tunes_and_serves(**chosen):
    settings, model = trained(READINGS.filter(pl.col("variable") != "HR"), **chosen)
    history = History.of(checked(READINGS, settings), settings)
    tuned = averaged(model, fine_tune(model, history, 0, settings))
    assert "HR" in [scaler.variable for scaler in tuned.encoder.scalers]
    assert tuned.network.options == model.network.options
    assert forecast(settings, TrainedModel.from_bytes(tuned.to_bytes())).equals(forecast(settings, tuned))


@pytest.mark.parametrize("chosen", [{"name": "reimts"}, {"name": "reimts", "backbone": "mtan"}, {"name": "raindrop"}])
def test_a_chosen_model_trains_takes_on_a_variable_and_serves(chosen):
    assert_trains_fine_tunes_and_serves(**chosen)


def test_periods_come_from_the_user_or_else_the_data():
    assert trained(name="reimts", periods=["3h", "8h"])[1].network.options["periods"] == [8 / 24, 3 / 24]
    assert trained(name="reimts")[1].network.options["periods"] == [0.5, 0.25]
    twice_daily = READINGS.filter(
        pl.col("time") == pl.col("time").min().over("entity", pl.col("time").dt.truncate("7h"))
    )
    assert trained(twice_daily, name="reimts")[1].network.options["periods"] == [0.5]


def test_the_settings_offer_every_backbone():
    assert get_args(get_args(ModelSettings.model_fields["backbone"].annotation)[0]) == tuple(BACKBONES)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"name": "reimst"}, "choose from kafnet"),
        ({"backbone": "mtan"}, "'kafnet' has no option backbone"),
        ({"name": "reimts", "periods": ["24h"]}, "than the look-back"),
        ({"options": {"seed": 3}}, "no option seed"),
        ({"options": {"blocks": "two"}}, "cannot be built with these options"),
    ],
)
def test_a_mistake_shows_at_the_start_and_not_at_the_first_training_run(model, cause):
    with pytest.raises(UsageError, match=cause):
        Pipeline(make_settings(model=model))
    with pytest.raises(UsageError, match=cause):
        train(History.of(checked(READINGS, make_settings()), make_settings()), make_settings(model=model))


@pytest.mark.parametrize("experience", [1, 10**6], ids=["outgrown", "fine-tuned"])
@pytest.mark.parametrize(("named", "expected"), [({}, "raindrop"), ({"name": "kafnet"}, None)])
def test_learning_keeps_a_given_architecture_unless_the_settings_name_another(named, expected, experience):
    _, model = trained(name="reimts", backbone="raindrop")
    model = replace(model, encoder=replace(model.encoder, experience=experience))
    pipeline = Pipeline(make_settings(model=named, training={"max_steps": 3}), model)
    pipeline.apply(checked(READINGS[: len(READINGS) // 2], pipeline.settings), NOW)
    candidate = TrainedModel.from_bytes(jobs.run(pipeline.learner.next_job()).candidate)
    assert candidate.network.options.get("backbone") == expected


def test_the_example_plug_in_installs_passes_the_checks_and_serves(tmp_path, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "smoother"
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", tmp_path, example], check=True)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        for check in CHECKS:
            check(roughen(build("smoother", SHAPE)))
        assert_trains_fine_tunes_and_serves(name="smoother", options={"memory": 0.05})
        saved = trained(name="smoother")[1].to_bytes()
    with pytest.raises(ModelError, match=r"no model named 'smoother'.*install the package"):
        TrainedModel.from_bytes(saved)
