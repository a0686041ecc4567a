"""GRU-D: a recurrence over rows, whose inputs and state decay with each variable's time since its last reading."""

import torch
from torch import Tensor, nn

from offbeat_models.ragged import pick
from offbeat_models.reimts.backbones.base import Backbone, Encoding, PerVariable
from offbeat_models.reimts.levels import Level


class GRUD(Backbone):
    kind = "time"
    most_rows = 256

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__(variables, width, layers)
        self.mean = nn.Parameter(torch.zeros(variables))
        self.input_decay = nn.Parameter(torch.full((variables,), 0.5))  # per look-back
        self.state_decay = PerVariable(variables, 1, width)
        self.embed = PerVariable(variables, 2, width)
        self.cells = nn.ModuleList(nn.GRUCell(width, width) for _ in range(layers))

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        values, mask = level.dense_rows()
        rows, starts = torch.arange(len(mask), device=mask.device), level.row_start
        began = (level.ends - level.period).repeat(len(level.batch.span))
        # Row 0 of each padded table stands for "nothing yet", so row r is at r + 1.
        newest = _padded(torch.where(mask > 0, rows[:, None] + 1, 0).cummax(dim=0).values)

        def last_seen(before_row: Tensor, part: Tensor) -> tuple[Tensor, Tensor]:
            """Per variable, when it was last read in that part, or else the part's start; and that padded row."""
            row = torch.where(newest[before_row] > starts[part, None], newest[before_row], 0)
            return torch.where(row > 0, _padded(level.row_time)[row], began[part, None]), row

        seen, row = last_seen(rows, level.row_part)
        gap = (level.row_time[:, None] - seen).clamp(min=0)
        kept = (-self.input_decay.abs() * gap).exp() * (row > 0)
        filled = torch.where(mask > 0, values, self.mean + kept * (_padded(values).gather(0, row) - self.mean))
        states, decay = self.embed(torch.stack([filled, mask], dim=2)), self._decay(gap)
        for cell in self.cells:
            states = _recur(cell, states, decay, level)
        states = states + inherited

        final = pick(_padded(states), torch.where(starts.diff() > 0, starts[1:], 0))
        seen_by_end = last_seen(starts[1:], torch.arange(level.parts, device=mask.device))[0]
        query_gap = level.batch.query_time[:, None] - seen_by_end[level.query_part]
        return Encoding(states, final[:, None], pick(final, level.query_part) * self._decay(query_gap))

    def _decay(self, gap: Tensor) -> Tensor:
        result: Tensor = (-self.state_decay(gap[..., None]).relu()).exp()
        return result


def _padded(table: Tensor) -> Tensor:
    return torch.cat([table.new_zeros(1, *table.shape[1:]), table])


def _recur(cell: nn.Module, inputs: Tensor, decay: Tensor, level: Level) -> Tensor:
    """The state after each row. All parts step together, longest first, so that those still going are a prefix."""
    step = torch.arange(len(inputs), device=inputs.device) - level.row_start[level.row_part]
    rank = level.row_start.diff().argsort(descending=True, stable=True).argsort()
    order = (step * level.parts + rank[level.row_part]).argsort()
    going = torch.bincount(step).tolist() or [0]
    states = [inputs.new_zeros(going[0], inputs.shape[1])]
    for row, kept in zip(pick(inputs, order).split(going), pick(decay, order).split(going), strict=True):
        states.append(cell(row, states[-1][: len(row)] * kept))
    return pick(torch.cat(states[1:]), order.argsort())
