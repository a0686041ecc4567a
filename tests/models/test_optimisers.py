"""The optimisers, beside torch's own."""

from functools import partial

import pytest
import torch

from offbeat_models.optimisers import AdamW, Muon


@pytest.mark.parametrize(
    ("kind", "oracle_kind", "rounding"),
    [
        (Muon, partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"), 0.03),
        (AdamW, partial(torch.optim.AdamW, betas=(0.9, 0.98)), 1e-4),
    ],
)
def test_steps_are_torchs_but_for_rounding(kind, oracle_kind, rounding):
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in ((64, 64), (128, 64), (64, 128), (64, 80), (64, 64))]
    ours, theirs = ([weights.clone().requires_grad_() for weights in first] for _ in range(2))
    optimiser, oracle = kind(ours, 0.1), oracle_kind(theirs, 0.01, weight_decay=0.1)
    for _ in range(6):
        for size, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            other.grad = torch.randn_like(own) * 10.0**-size
            own.grad = other.grad.clone()
        optimiser.step(0.01)
        oracle.step()
    for began, own, other in zip(first, ours, theirs, strict=True):
        assert (own - other).norm() < rounding * (other - began).norm()


@pytest.mark.parametrize("kind", [Muon, AdamW])
def test_weights_with_no_gradient_stay(kind):
    weights = torch.ones(64, 64, requires_grad=True)
    kind([weights], 0.0).step(0.01)
    assert (weights == 1).all()
