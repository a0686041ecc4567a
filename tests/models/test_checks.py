"""Each check fails a model that has the fault which it is there to find."""

from dataclasses import replace

import pytest
import torch

from offbeat_models import checks, registry
from offbeat_models.checks import SHAPE, roughen
from offbeat_models.kafnet.network import KAFNet


def faulty(change):
    class Faulty(KAFNet):
        name, fixed_shapes = "faulty", False

        def forward(self, batch):
            return change(super().forward, batch)

    return Faulty


def deaf(run, batch):
    return run(replace(batch, cell_value=1e-6 * batch.cell_value))


@pytest.mark.parametrize(
    ("check", "change"),
    [
        (checks.answers_are_finite_and_ordered, lambda run, batch: -run(batch)),
        (checks.answers_are_finite_and_ordered, lambda run, batch: run(batch) / len(batch.cell_time)),
        (checks.companions_do_not_matter, lambda run, batch: run(batch) + 1e-3 * len(batch.span)),
        (checks.other_queries_do_not_matter, lambda run, batch: run(batch) + batch.query_time.mean()),
        (checks.readings_matter, deaf),
        (checks.inference_is_repeatable_and_changes_nothing, lambda run, batch: run(batch) + torch.rand(1)),
        (checks.training_lowers_the_loss_of_a_copy, lambda run, batch: run(batch).tanh() / 1000),
    ],
    ids=lambda one: one.__name__,
)
def test_a_fault_is_found(monkeypatch, check, change):
    for own, passes in ((lambda run, batch: run(batch), True), (change, False)):
        monkeypatch.setitem(registry.MODELS, "faulty", faulty(own))
        model = roughen(registry.build("faulty", SHAPE))
        if passes:
            check(model)
        else:
            with pytest.raises(AssertionError):
                check(model)
