"""The checks that every model must pass. Each takes a model and raises AssertionError if it breaks the contract.

for check in CHECKS:
    check(roughen(build("kafnet", SHAPE)))
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from offbeat_models import storage
from offbeat_models.contract import TENSORS, Batch, Model, Shape
from offbeat_models.registry import build, shared_weights, widened
from offbeat_models.runtime.padding import Padded, Sizes
from offbeat_models.runtime.worker import Worker
from offbeat_models.samples import SHAPE, Window, random_batch, roughen
from offbeat_models.training import Schedule, TrainingBatch, fit, pinball_loss

__all__ = ["CHECKS", "SHAPE", "Window", "random_batch", "roughen"]


def _answers(model: Model, batch: Batch) -> Tensor:
    return torch.from_numpy(Worker(model, "cpu").run(batch))


def _same(found: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def _varied(shape: Shape) -> Batch:
    return random_batch(shape, [Window(seed, rows) for seed, rows in enumerate([20, 0, 1, 2, 300, 7])])


def answers_are_finite_and_ordered(model: Model) -> None:
    """For any number of rows, none included, and for variables with no reading."""
    for batch in (_varied(model.shape), random_batch(model.shape, [Window(0, rows=0)])):
        answers = _answers(model, batch)
        assert answers.shape == (len(batch.query_time), len(model.quantiles))
        assert answers.isfinite().all()
        assert (answers.diff(dim=1) >= 0).all()


def no_queries_give_no_answers(model: Model) -> None:
    assert _answers(model, random_batch(model.shape, [Window(0, queries=0)])).shape == (0, len(model.quantiles))


def companions_do_not_matter(model: Model) -> None:
    windows = [Window(1), Window(2, rows=0), Window(3, rows=200), Window(4, rows=1, density=1)]
    alone = [_answers(model, random_batch(model.shape, [window])) for window in windows]
    _same(_answers(model, random_batch(model.shape, windows)), torch.cat(alone))
    _same(_answers(model, random_batch(model.shape, windows[::-1])), torch.cat(alone[::-1]))


def other_queries_do_not_matter(model: Model) -> None:
    batch = _varied(model.shape)
    chosen = torch.arange(0, len(batch.query_time), 5).flip(0)
    fewer = {name: getattr(batch, name)[chosen] for name in TENSORS if name.startswith("query")}
    _same(_answers(model, replace(batch, **fewer)), _answers(model, batch)[chosen])


def readings_matter(model: Model) -> None:
    """To nearly every answer, and by far more than rounding does."""
    batch = random_batch(model.shape, [Window(0, density=1)])
    moved = (_answers(model, replace(batch, cell_value=batch.cell_value + 3)) - _answers(model, batch)).abs()
    assert moved.amax(dim=1).quantile(0.1) > 1e-4


def inference_is_repeatable_and_changes_nothing(model: Model) -> None:
    batch, before = _varied(model.shape), storage.dump(model, {})
    assert torch.equal(_answers(model, batch), _answers(model, batch))
    assert storage.dump(model, {}) == before
    assert all(torch.equal(getattr(batch, name), getattr(_varied(model.shape), name)) for name in TENSORS)


def serving_matches_training(model: Model) -> None:
    batch = _varied(model.shape)
    _same(_answers(model, batch), model.eval()(batch).detach())


def padding_does_not_matter(model: Model) -> None:
    """If it claims `fixed_shapes`. Tensors on the meta device hold no data, so whatever reads any back fails."""
    if model.fixed_shapes:
        batch, nowhere = _varied(model.shape), torch.device("meta")
        _same(torch.from_numpy(Worker(model, "cpu", padded=True).run(batch)), _answers(model, batch))
        with torch.no_grad():
            copy.deepcopy(model).to(nowhere)(Padded(Sizes.fitting(batch), model.shape, nowhere).batch)


def saving_round_trips(model: Model) -> None:
    loaded, notes = storage.load(storage.dump(model, {"kept": [1, 2]}))
    assert notes == {"kept": [1, 2]}
    assert torch.equal(_answers(loaded, _varied(model.shape)), _answers(model, _varied(model.shape)))


def seeds_reproduce(model: Model) -> None:
    first, again, other = (
        storage.dump(build(model.name, model.shape, seed, **model.options), {}) for seed in (1, 1, 2)
    )
    assert first == again != other


def training_lowers_the_loss_of_a_copy(model: Model, share: float = 0.95) -> None:
    """To `share` of what it was. The default allows for a model with few weights, which 40 steps cannot move far."""
    batch, before = random_batch(model.shape, [Window(0), Window(1, 0), Window(2, 1)]), storage.dump(model, {})
    example = TrainingBatch(batch, 2 * batch.query_time, torch.full_like(batch.query_time, 1 / len(batch.query_time)))
    trained = fit(model, [example] * 40, Schedule(40, rate=0.01, weight_decay=0), "cpu")
    old, new = (pinball_loss(_answers(m, batch), example.target, example.weight, m.quantiles) for m in (model, trained))
    assert new < share * old
    assert storage.dump(model, {}) == before


def training_is_repeatable(model: Model) -> None:
    batch = random_batch(model.shape, [Window(0)])
    batches = [TrainingBatch(batch, batch.query_time, batch.query_time)] * 2
    first, again = (storage.dump(fit(model, batches, Schedule(2, 0.01, 0), "cpu"), {}) for _ in range(2))
    assert first == again


def variables_can_be_added(model: Model) -> None:
    wider = widened(model, model.shape.variables + 2)
    assert all(torch.equal(new, old) for new, old in shared_weights(wider, model))
    batch = random_batch(wider.shape, [Window(0, density=1, queries=100)])
    answers = _answers(wider, batch)
    assert answers.shape == (100, len(model.quantiles))
    assert answers.isfinite().all()
    assert (answers.diff(dim=1) >= 0).all()


CHECKS: tuple[Callable[[Model], None], ...] = (
    answers_are_finite_and_ordered,
    no_queries_give_no_answers,
    companions_do_not_matter,
    other_queries_do_not_matter,
    readings_matter,
    inference_is_repeatable_and_changes_nothing,
    serving_matches_training,
    padding_does_not_matter,
    saving_round_trips,
    seeds_reproduce,
    training_lowers_the_loss_of_a_copy,
    training_is_repeatable,
    variables_can_be_added,
)
