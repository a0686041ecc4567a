"""Needs only offbeat_models, so that it runs on a bare GPU host."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from offbeat_models import ModelError, Shape, Worker, build, dense, storage
from offbeat_models.checks import CHECKS, SHAPE, Window, random_batch, roughen, training_lowers_the_loss_of_a_copy
from offbeat_models.layers.attention import FrequencyBlock
from offbeat_models.registry import MODELS
from offbeat_models.training import Schedule, TrainingBatch, fit

KAFNETS = ["kafnet", "kafnet-published"]
WINDOWS = [Window(seed, rows) for seed, rows in enumerate([30, 0, 1, 2, 150, 9])]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("name", MODELS)
def test_every_model_keeps_the_contract(name, check):
    check(roughen(build(name, SHAPE)))


@pytest.mark.parametrize("name", MODELS)
def test_every_model_here_learns_far_more_than_a_plug_in_must(name):
    training_lowers_the_loss_of_a_copy(roughen(build(name, SHAPE)), share=0.2)


@pytest.mark.parametrize("options", [{}, {"heads": 4, "blocks": 2, "width": 32}])
@pytest.mark.parametrize("name", KAFNETS)
def test_observed_cells_match_the_dense_oracle(name, options):
    model, batch = roughen(build(name, SHAPE, **options)), random_batch(SHAPE, WINDOWS)
    expected = dense.forward(model, dense.densify(batch, SHAPE.variables))
    torch.testing.assert_close(torch.from_numpy(Worker(model, "cpu").run(batch)), expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(model(batch), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", KAFNETS)
def test_gradients_match_the_dense_oracle(name):
    model, batch = roughen(build(name, SHAPE)), random_batch(SHAPE, WINDOWS)
    sparse = torch.autograd.grad(model(batch).mean(), list(model.parameters()))
    expected = torch.autograd.grad(
        dense.forward(model, dense.densify(batch, SHAPE.variables)).mean(), list(model.parameters())
    )
    torch.testing.assert_close(sparse, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fill", [1000.0, float("nan")])
@pytest.mark.parametrize("name", KAFNETS)
def test_padding_does_not_leak(name, fill):
    model, batch = roughen(build(name, SHAPE)), random_batch(SHAPE, WINDOWS)
    padded = dense.forward(model, dense.densify(batch, SHAPE.variables, fill, extra_rows=5))
    torch.testing.assert_close(padded, model(batch), rtol=0, atol=1e-5)


def test_published_form_has_the_papers_size():
    # The authors' code has 5,135 parameters, 18 of them in a layer that it never uses.
    assert sum(p.numel() for p in build("kafnet-published", Shape(41, 0, 0, 0)).parameters()) == 5135 - 18


def test_attention_stays_bounded_when_its_denominator_would_cross_zero():
    torch.manual_seed(0)
    block, tokens = FrequencyBlock(16, 1, 64), torch.randn(500, 41, 16)
    with torch.no_grad():
        block.project.weight[:32] *= 300
        assert (block(tokens) - tokens).abs().max() < 50


@pytest.mark.parametrize("name", KAFNETS)
def test_the_fused_loop_matches_the_path_that_gpus_take(name):
    layer, batch = roughen(build(name, SHAPE)).aggregate, random_batch(SHAPE, WINDOWS)
    results = [layer(batch, fused=fused) for fused in (True, False)]
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(result.square().sum(), list(layer.parameters())) for result in results]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fused", [True, False])
def test_a_narrow_kernel_far_from_all_data_still_sees_the_nearest_reading(fused):
    layer, batch = build("kafnet", SHAPE).aggregate, random_batch(SHAPE, [Window(0)])
    batch = replace(batch, cell_time=batch.cell_time.clamp(min=0.9))
    layer.log_widths.data.fill_(-6)
    assert (layer(batch, fused=fused)[:, 0].abs() > 1e-4).all()


def test_the_fused_loop_gives_the_same_bits_wherever_its_arrays_lie():
    layer, batch = roughen(build("kafnet", SHAPE)).aggregate, random_batch(SHAPE, [Window(0, 300), Window(1)])
    rng, clutter, found = np.random.default_rng(0), {}, set()
    for _ in range(500):
        clutter[rng.integers(50)] = np.empty(rng.integers(1, 5000), np.uint8)
        pooled = layer(batch)
        gradients = torch.autograd.grad(pooled.square().sum(), list(layer.parameters()))
        found.add(b"".join(tensor.detach().numpy().tobytes() for tensor in (pooled, *gradients)))
    assert len(found) == 1


def test_served_convolution_tells_zero_from_missing():
    layer = roughen(build("kafnet", SHAPE)).aggregate
    adjacent = random_batch(SHAPE, [Window(0, density=1)])
    adjacent = replace(adjacent, cell_value=0 * adjacent.cell_value)
    assert not torch.allclose(layer(adjacent), layer(replace(adjacent, cell_row=2 * adjacent.cell_row)))


def test_a_nan_target_stops_training_by_name():
    batch = random_batch(SHAPE, [Window(0)])
    poisoned = TrainingBatch(batch, batch.query_time * float("nan"), torch.ones_like(batch.query_time))
    with pytest.raises(ModelError, match="diverged"):
        fit(build("kafnet", SHAPE), [poisoned], Schedule(1, 0.01, 0), "cpu")


def test_damaged_and_newer_models_are_refused(monkeypatch):
    data = storage.dump(build("kafnet", SHAPE), {})
    flipped = data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:]
    for damaged in (flipped, data[:100], b""):
        with pytest.raises(ModelError, match="damaged"):
            storage.load(damaged)
    monkeypatch.setattr(storage, "FORMAT", 0)
    with pytest.raises(ModelError, match="upgrade"):
        storage.load(data)


def test_an_absent_gpu_is_named():
    with pytest.raises(ModelError, match="cuda:99"):
        Worker(build("kafnet", SHAPE), "cuda:99")


def test_the_package_stands_alone():
    code = (
        "import sys, offbeat_models.checks, offbeat_models.dense;"
        "print([m for m in ('offbeat', 'offbeat_connectors', 'polars', 'pydantic', 'aiokafka') if m in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
