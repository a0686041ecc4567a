"""PrimeNet: time attention from every row to each variable's readings, then a Transformer over rows."""

import torch
from torch import Tensor, nn

from offbeat_models.layers.attention import position_code
from offbeat_models.ragged import pick, sum_by
from offbeat_models.reimts.backbones.base import AfterAttention, Backbone, Encoding, PerVariable, TimeCode
from offbeat_models.reimts.levels import Level

DROPOUT = 0.1


class PrimeNet(Backbone):
    """A query is one more row after its part's last, to which nothing attends."""

    kind = "time"
    most_rows = 256

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__(variables, width, layers)
        self.time = TimeCode(width)
        self.time_query, self.time_key = nn.Linear(width, width), nn.Linear(width, width)
        self.embed, self.position = PerVariable(variables, 2, width), nn.Linear(width, width)
        self.project = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))
        self.finish = nn.ModuleList(AfterAttention(width, DROPOUT) for _ in range(layers))

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        rows, attend = len(level.row_time), _RowAttention(level)
        code = self.time(torch.cat([level.row_time, level.batch.query_time]))
        # One softmax over rows, divided by each variable's share of it, is a softmax over that variable's readings.
        totals = attend(self.time_query(code), self.time_key(code[:rows]), torch.cat(level.dense_rows(), dim=1))
        weighted, share = totals.chunk(2, dim=1)
        channels = torch.stack([weighted, share], dim=2) / (share[..., None] + 1e-6)
        # Rows are counted back from the query, by a code that has no last position.
        back = level.row_start[level.row_part + 1] - torch.arange(rows, device=code.device)
        back = torch.cat([back, torch.zeros_like(level.query_part)])
        tokens = self.embed(channels) + self.position(position_code(back, self.width))
        for project, finish in zip(self.project, self.finish, strict=True):
            query, key, value = project(tokens).chunk(3, dim=1)
            tokens = finish(tokens, attend(query, key[:rows], value[:rows]))
        states = tokens[:rows] + inherited
        summary = sum_by(states, level.row_part, level.parts) / level.row_start.diff().clamp(min=1)[:, None]
        return Encoding(states, summary[:, None], tokens[rows:])


class _RowAttention:
    """From a level's rows, then its queries, to the rows of their own parts. An empty part gives zeros.

    Parts are padded in groups of like length, so that one long window does not cost every other its size.
    """

    def __init__(self, level: Level) -> None:
        asker_part = torch.cat([level.row_part, level.query_part])
        lengths, askers = level.row_start.diff(), torch.bincount(asker_part, minlength=level.parts)
        by_part, first_asker = asker_part.argsort(stable=True), askers.cumsum(0) - askers
        size_class = torch.where(lengths > 0, (lengths + askers + 16).log2().long(), -1)
        self._groups = []
        for size in size_class[lengths > 0].unique():
            chosen = size_class == size
            keys, real_keys = _spread(level.row_start[:-1][chosen], lengths[chosen])
            asking, real_askers = _spread(first_asker[chosen], askers[chosen])
            self._groups.append(
                (keys, real_keys[:, None, None], by_part[asking], real_askers.flatten().nonzero()[:, 0])
            )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # torch's kernel, whose memory is linear in the rows, needs all three to be as wide, in whole vectors.
        wide, scale = -(-max(key.shape[1], value.shape[1]) // 8) * 8, key.shape[1] ** -0.5
        result = query.new_zeros(len(query), value.shape[1])
        query, key, value = (nn.functional.pad(x, (0, wide - x.shape[1])) for x in (query, key, value))
        for keys, real_keys, asking, real in self._groups:
            padded = (
                pick(table, index.flatten()).unflatten(0, index.shape)[:, None]
                for table, index in ((query, asking), (key, keys), (value, keys))
            )
            found = nn.functional.scaled_dot_product_attention(*padded, attn_mask=real_keys, scale=scale)  # type: ignore[misc]
            found = pick(found.flatten(0, 2), real)[:, : result.shape[1]]
            result = result + sum_by(found, asking.flatten()[real], len(result))
        return result


def _spread(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """(ranges, longest) indices, padded with each range's first, and which are real."""
    place = torch.arange(int(lengths.max()), device=starts.device)
    real = place < lengths[:, None]
    return starts[:, None] + place * real, real
