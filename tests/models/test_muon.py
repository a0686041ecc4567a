"""Muon, beside torch's own."""

import torch

from offbeat_models.muon import Muon


def test_its_steps_are_torchs_but_for_rounding():
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in ((64, 64), (128, 64), (64, 128), (64, 80), (64, 64))]
    ours, theirs = ([weights.clone().requires_grad_() for weights in first] for _ in range(2))
    muon, oracle = Muon(ours, 0.1), torch.optim.Muon(theirs, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(6):
        for size, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            own.grad = other.grad = torch.randn_like(own) * 10.0**-size
        muon.step(0.01)
        oracle.step()
    for began, own, other in zip(first, ours, theirs, strict=True):
        assert (own - other).norm() < 0.03 * (other - began).norm()


def test_weights_with_no_gradient_stay():
    weights = torch.ones(64, 64, requires_grad=True)
    Muon([weights], 0.0).step(0.01)
    assert (weights == 1).all()
