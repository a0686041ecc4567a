"""ReIMTS's splitting, fusion and periods, and its backbones against plain dense versions of their equations."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from offbeat_models import ModelError, Worker, build
from offbeat_models.checks import CHECKS, SHAPE, Window, random_batch, roughen
from offbeat_models.ragged import pick, softmax_by, sum_by
from offbeat_models.registry import widened
from offbeat_models.reimts.backbones import BACKBONES
from offbeat_models.reimts.backbones.base import HEADS
from offbeat_models.reimts.backbones.graph import NodeUpdate
from offbeat_models.reimts.backbones.primenet import _RowAttention
from offbeat_models.reimts.levels import Level, coarsened, cuts_for, levels
from offbeat_models.reimts.network import Fusion, Pyramid
from offbeat_models.reimts.periods import choose_periods

WINDOWS = [Window(seed, rows) for seed, rows in enumerate([30, 0, 1, 90, 9])]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_keeps_the_contract_under_reimts(backbone, check):
    # Neither period divides the one above, and most windows leave some parts empty.
    check(roughen(build("reimts", SHAPE, backbone=backbone, periods=[0.4, 0.15], layers=2, width=16)))


def one_variable(times, values=None):
    """A window for each row of `times`."""
    times = torch.tensor(np.array(times), dtype=torch.float32)
    windows, rows = times.shape
    return replace(
        random_batch(replace(SHAPE, variables=1), [Window(seed, rows, density=1) for seed in range(windows)]),
        cell_time=times.flatten(),
        **({} if values is None else {"cell_value": torch.tensor(np.array(values)).float().flatten()}),
    )


def test_each_level_is_made_from_the_parts_that_the_batch_names():
    batch = one_variable([np.arange(9) / 8])
    batch = replace(batch, cell_part=torch.tensor([4, 4, 4, 3, 3, 2, 1, 1, 0]))
    whole, tens, fives = levels(batch, 1, cuts_for([10 / 24, 5 / 24]))
    assert (whole.row_start.tolist(), tens.row_start.tolist()) == ([0, 9], [0, 3, 6, 9])
    assert fives.row_start.tolist() == [0, 0, 3, 5, 6, 8, 9]
    assert torch.equal(fives.row_time, batch.cell_time)
    assert set(fives.query_part.tolist()) == {5}


def test_a_long_window_is_coarsened_to_its_newest_readings_and_a_short_one_is_not():
    batch = coarsened(one_variable([np.arange(10) / 9], [np.arange(10)]), 4)
    assert (batch.cell_value.tolist(), batch.series_start.tolist()) == ([0, 3, 6, 9], [0, 4])
    mixed = random_batch(SHAPE, [Window(0, 9), Window(1, 0), Window(2, 900)])
    before, after = (Level.whole(one, SHAPE.variables) for one in (mixed, coarsened(mixed, 50)))
    short = int(before.row_start[1])
    assert after.row_start[1] == short
    assert 40 < after.row_start.diff()[2] <= 50
    assert torch.equal(after.dense_rows()[0][:short], before.dense_rows()[0][:short])
    assert torch.equal(*(one.batch.cell_value[one.batch.series_start[1:] - 1] for one in (before, after)))


@pytest.mark.parametrize("backbone", [name for name in BACKBONES if name != "timecheat"])
def test_room_for_a_new_variable_changes_no_forecast(backbone):
    """TimeCHEAT's variables all attend to each other, present or not."""
    model, batch = roughen(build("reimts", SHAPE, backbone=backbone)), random_batch(SHAPE, WINDOWS)
    torch.testing.assert_close(widened(model, SHAPE.variables + 3)(batch), model(batch))


def test_fusion_is_the_papers():
    fusion, parent = Fusion(4), torch.randn(5, 4)
    torch.testing.assert_close(fusion(parent), torch.relu(parent @ fusion.score.weight.T + fusion.score.bias) * parent)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_level_and_fusion_reaches_the_forecast(backbone):
    torch.manual_seed(0)
    pyramid = roughen(Pyramid(SHAPE.variables, backbone, [0.5, 0.25], width=8, layers=2)).eval()
    pyramid(random_batch(SHAPE, WINDOWS)).square().sum().backward()
    assert [name for name, p in pyramid.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize("backbone", BACKBONES)
def test_backbones_mix_variables_and_heed_times(backbone):
    """The authors' Raindrop does neither, and their TimeCHEAT ignores when a query is for."""
    torch.manual_seed(0)
    pyramid = roughen(Pyramid(SHAPE.variables, backbone, [], width=16, layers=3)).eval()
    batch = random_batch(SHAPE, [Window(0, density=0.7)])
    batch = replace(batch, query_variable=0 * batch.query_variable)
    others = batch.series_variable[batch.cell_series()] != 0
    for change in (
        {"cell_value": batch.cell_value + 3 * others},
        {"cell_time": batch.cell_time**3},
        {"query_time": batch.query_time + 0.3},
    ):
        assert not torch.allclose(pyramid(replace(batch, **change)), pyramid(batch), atol=1e-6), list(change)


def test_edge_lists_match_dense_masked_attention():
    torch.manual_seed(0)
    update, nodes, far_nodes, mask = NodeUpdate(8), torch.randn(5, 8), torch.randn(9, 8), torch.rand(5, 9) < 0.5
    mask[0], edges = False, torch.randn(5, 9, 8)
    own, far = mask.nonzero().T
    key, value = (update.from_far(far_nodes) + update.from_edge(edges)).unflatten(2, (2, HEADS, -1)).unbind(2)
    query = update.query(nodes)
    scores = (query.unflatten(1, (HEADS, -1))[:, None] * key).sum(3) / (8 / HEADS) ** 0.5
    weights = scores.masked_fill(~mask[..., None], -torch.inf).softmax(1).nan_to_num()
    attended = query + (weights[..., None] * value).sum(1).flatten(1)
    torch.testing.assert_close(update(nodes, own, far_nodes, far, edges[mask]), attended + update.out(attended).relu())


def test_grouped_row_attention_matches_one_masked_softmax():
    torch.manual_seed(0)
    level = levels(random_batch(SHAPE, WINDOWS), SHAPE.variables, [(0.25, 4)])[1]
    same_part = torch.cat([level.row_part, level.query_part])[:, None] == level.row_part
    query, key, value = torch.randn(len(same_part), 4), *(torch.randn(len(level.row_part), n) for n in (4, 6))
    expected = (query @ key.T / 2).masked_fill(~same_part, -torch.inf).softmax(1).nan_to_num() @ value
    torch.testing.assert_close(_RowAttention(level)(query, key, value), expected)


def test_gru_d_matches_its_equations_row_by_row():
    torch.manual_seed(0)
    gru = roughen(BACKBONES["gru-d"](SHAPE.variables, 8, 1))
    level = levels(random_batch(SHAPE, WINDOWS), SHAPE.variables, [(0.5, 2), (0.25, 2)])[1]
    expected, (values, masks) = [], level.dense_rows()
    for part in range(level.parts):
        state, last, seen = torch.zeros(1, 8), gru.mean, torch.full((SHAPE.variables,), part % 2 / 2)
        for row in range(*level.row_start[part : part + 2]):
            mask, gap = masks[row], level.row_time[row] - seen
            kept = torch.exp(-gru.input_decay.abs() * gap)
            filled = mask * values[row] + (1 - mask) * (kept * last + (1 - kept) * gru.mean)
            decayed = state * torch.exp(-gru.state_decay(gap[:, None]).relu())
            state = gru.cells[0](gru.embed(torch.stack([filled, mask], 1))[None], decayed)
            last, seen = torch.where(mask > 0, values[row], last), torch.where(mask > 0, level.row_time[row], seen)
            expected.append(state)
    torch.testing.assert_close(gru(level, 0.0).representation, torch.cat(expected))


def test_edge_list_operations_have_the_right_gradients():
    owner, items = torch.tensor([2, 0, 2, 2, 3]), torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    for operation in (lambda x: sum_by(x, owner, 4), lambda x: pick(x, owner), lambda x: softmax_by(x, owner, 4)):
        assert torch.autograd.gradcheck(operation, [items])
    with pytest.raises(IndexError):
        sum_by(items, owner, 3)


@pytest.mark.parametrize(("cycle", "expected"), [(0.5, 0.5), (1 / 3, 1 / 3), (0.25, 0.25), (np.inf, 0.5)])
def test_the_first_period_is_the_datas_own_cycle(cycle, expected):
    rng = np.random.default_rng(0)
    times = np.sort(rng.random((300, 60)), axis=1)
    values = np.sin(2 * np.pi * (times / cycle + rng.random((300, 1)))) + rng.normal(0, 0.1, times.shape).cumsum(1)
    assert choose_periods(one_variable(times, values)) == pytest.approx([expected, expected / 2])


def test_sparse_windows_get_fewer_levels():
    assert choose_periods(one_variable(np.tile(np.linspace(0, 1, 6), (50, 1)))) == [0.5]
    assert choose_periods(random_batch(SHAPE, [Window(0, rows=0)])) == [0.5]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"periods": [1.0]}, "shorter"),
        ({"periods": [0.2, 0.3]}, "shorter"),
        ({"periods": [0.001]}, "limit is 64"),
        ({"backbone": "lstm"}, "choose from grafiti"),
        ({"kernels": 3}, "no option kernels"),
    ],
)
def test_unusable_options_are_named(options, cause):
    with pytest.raises(ModelError, match=cause):
        build("reimts", SHAPE, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backbone", BACKBONES)
def test_cuda_matches_the_cpu(backbone):
    model, batch = roughen(build("reimts", SHAPE, backbone=backbone)), random_batch(SHAPE, WINDOWS)
    expected = Worker(model, "cpu").run(batch)
    torch.testing.assert_close(Worker(model, "cuda").run(batch), expected, rtol=1e-4, atol=1e-4)
