"""ONNX Runtime, the padded path and CUDA. Needs only offbeat_models, so that it runs on a bare GPU host."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from offbeat_models import Shape, Worker, build, dense
from offbeat_models.checks import SHAPE, Window, random_batch, roughen
from offbeat_models.kafnet.served import FORMS, ServedKAFNet
from offbeat_models.registry import MODELS
from offbeat_models.runtime import graphs, vector, worker
from offbeat_models.runtime.padding import Sizes
from offbeat_models.training import Schedule, TrainingBatch, fit

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def windows(count):
    return random_batch(SHAPE, [Window(seed, rows=seed * 7 % 40) for seed in range(count)])


def assert_answers(found, model, batch):
    np.testing.assert_allclose(found, model(batch).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "exact", "low", "high"),
    [(vector.exp, np.exp, -80, 80), (vector.log, np.log, 1e-3, 1e3), (vector.sine, np.sin, -300, 300)],
)
def test_polynomials_match_the_library(function, exact, low, high):
    points = np.random.default_rng(0).uniform(low, high, 5000).astype(np.float32)
    found = [function(point) for point in points]
    np.testing.assert_allclose(found, exact(points.astype(float)), rtol=4e-7, atol=0 if low == -80 else 3e-7)


@pytest.mark.parametrize(
    ("name", "shape", "options", "in_a_graph"),
    [
        ("kafnet", Shape(130, 3, 2, 1, 4, 9), {}, True),
        ("kafnet", Shape(1, 1, 0, 1, 0, 1), {"channels": 3}, True),
        ("kafnet", Shape(0, 80, 18, 27, 8, 39), {}, True),
        ("kafnet", Shape(57, 3, 2, 1), {}, False),
        ("kafnet", SHAPE, {"width": 4, "kernels": 0}, False),
        ("kafnet", SHAPE, {"kernels": 5}, False),
        ("kafnet", SHAPE, {"blocks": 2}, False),
        ("kafnet", SHAPE, {"heads": 2}, False),
        ("kafnet-published", Shape(130, 3, 2, 1), {}, True),
        ("kafnet-published", Shape(1, 0, 0, 0), {}, True),
        ("kafnet-published", SHAPE, {"width": 130, "heads": 5, "blocks": 2}, False),
    ],
)
def test_serving_matches_the_dense_oracle_at_any_size(name, shape, options, in_a_graph):
    model = roughen(build(name, shape, **options))
    assert bool(ServedKAFNet.of(model)) == in_a_graph
    model.aggregate.log_widths.data[:1] = -4  # so narrow that its weights would underflow
    for recipes in ([(9, 0.9), (0, 0.9), (1, 0.1), (30, 0.02), (2, 0.9)], [(1, 1)], [(0, 1)]):
        batch = random_batch(shape, [Window(seed, *recipe) for seed, recipe in enumerate(recipes)])
        expected = dense.forward(model, dense.densify(batch, shape.variables or 7)).detach()
        np.testing.assert_allclose(Worker(model, "cpu").run(batch), expected, rtol=0, atol=1e-4)


def test_the_stored_graphs_are_of_todays_layers():
    """If not, run `python -m offbeat_models.kafnet.export`."""
    for name, any_variables in FORMS:
        model = roughen(build(name, replace(SHAPE, variables=0) if any_variables else SHAPE))
        np.testing.assert_allclose(ServedKAFNet.of(model)(windows(40)), model(windows(40)).detach(), atol=1e-5)


def test_served_answers_do_not_depend_on_the_batch_beyond_rounding():
    run = Worker(roughen(build("kafnet", SHAPE)), "cpu").run
    alone = [run(piece) for piece, _ in windows(40).split(40)]
    np.testing.assert_allclose(run(windows(40)), np.concatenate(alone), rtol=0, atol=5e-6)


def test_batches_of_every_size_share_a_few_shapes():
    assert len({Sizes.fitting(windows(count)) for count in range(1, 300, 13)}) <= 8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["kafnet", "reimts"])
def test_pieces_and_reused_buffers_do_not_mix(monkeypatch, name, device):
    monkeypatch.setattr(worker, "CPU_PIECE", 20)
    monkeypatch.setattr(worker, "GPU_PIECE", 20)
    model = roughen(build(name, SHAPE))
    padded = Worker(model, device, padded=True)
    for count in (15, 2, 1, 9):
        assert_answers(padded.run(windows(count)), model, windows(count))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["kafnet", "reimts"])
def test_new_weights_reuse_the_stages_and_the_old_ones_still_serve(monkeypatch, name, device):
    made, stage = [], graphs._Stage
    monkeypatch.setattr(graphs, "_Stage", lambda *arguments: made.append(1) or stage(*arguments))
    models = [roughen(build(name, SHAPE, width=20), seed) for seed in (1, 2)]
    workers = [Worker(model, device, padded=True) for model in models]
    for turn in (0, 1, 0):
        assert_answers(workers[turn].run(windows(3)), models[turn], windows(3))
    assert len(made) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("room", [3, 0])
def test_out_of_memory_splits_the_batch_and_at_last_takes_the_cpu(monkeypatch, room, device):
    start, ran = graphs._Stage.start, []

    def start_if_it_fits(stage, batch):
        if len(batch.span) > room:
            raise torch.OutOfMemoryError
        ran.append(len(batch.span))
        start(stage, batch)

    monkeypatch.setattr(graphs._Stage, "start", start_if_it_fits)
    model = roughen(build("kafnet", SHAPE))
    assert_answers(Worker(model, device, padded=True).run(windows(16)), model, windows(16))
    assert sum(ran) >= 16 if room else not ran


@gpu
@pytest.mark.parametrize("name", MODELS)
def test_cuda_matches_the_cpu_before_and_after_training_on_the_same_card(name):
    model, batch = roughen(build(name, SHAPE)), windows(6)
    serving = Worker(model, "cuda")
    assert_answers(before := serving.run(batch), model, batch)
    example = TrainingBatch(batch, batch.query_time, torch.ones_like(batch.query_time))
    tuned = fit(model, [example] * 5, Schedule(5, 0.01, 0), "cuda")
    assert_answers(after := Worker(tuned, "cuda").run(batch), tuned, batch)
    assert (after != before).any()
    assert_answers(serving.run(batch), model, batch)
