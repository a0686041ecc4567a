"""The parts that turn an encoder into a good rolling forecaster: variable mixing and an anchored quantile head."""

import torch
from torch import Tensor, nn

from offbeat_models.contract import QUANTILES, Batch, Shape
from offbeat_models.layers.attention import feed_forward

MIXING_CHANNELS = 16
DIRECT_GAIN = 0.3  # slows the direct path, which would otherwise overfit first


class Mixing(nn.Module):
    """Lets each variable read the others, through a learned variable-by-variable matrix per channel."""

    def __init__(self, variables: int, width: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, MIXING_CHANNELS))
        self.matrices = nn.Parameter(torch.zeros(MIXING_CHANNELS, variables, variables))  # channel, from, to
        self.up = nn.Linear(MIXING_CHANNELS, width)
        self.feed = feed_forward(width, 2 * width)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        if self.matrices.numel():
            channels = (self.down(tokens) * present).permute(2, 0, 1).contiguous()
            tokens = tokens + self.up((channels @ self.matrices).permute(1, 2, 0))
        else:
            tokens = tokens + self.up.bias
        result: Tensor = tokens + self.feed(tokens)
        return result


class AnchoredHead(nn.Module):
    """Quantiles around the anchor plus a change.

    The change is a free term plus a share of each of the leans, so that returning to the mean takes the
    same weights whatever the distance. The free term includes a product of token and query features, which makes a
    daily cycle cheap to learn. One gate scales it all: variables that mostly repeat need exactly no change.
    """

    def __init__(self, shape: Shape, width: int, code_width: int) -> None:
        super().__init__()
        self.token = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.query = nn.Linear(code_width + shape.query_features, width)
        self.hidden = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.sizes = [1, 1, 1, shape.leans + shape.query_leans, len(QUANTILES) - 1]
        self.out = nn.Linear(width, sum(self.sizes))
        self.direct = nn.Linear(width, shape.query_features)
        for weights in (*self.out.parameters(), *self.direct.parameters()):
            nn.init.zeros_(weights)  # an untrained model is persistence

    def forward(self, tokens: Tensor, query_code: Tensor, batch: Batch) -> Tensor:
        def asked(per_series: Tensor, absent: float = 0.0) -> Tensor:
            return batch.for_queries(batch.by_variable(per_series, tokens.shape[1], absent))

        question = self.query(torch.cat([query_code, batch.query_features], dim=1))
        summary = self.token(tokens)
        outputs = self.out(self.hidden(batch.for_queries(summary) + question))
        gate, size, free, shares, gaps = outputs.split(self.sizes, dim=1)
        step = asked(batch.step[:, None], absent=1.0) * (4 * torch.tanh(size / 4)).exp()
        free = free + DIRECT_GAIN * (batch.for_queries(self.direct(summary)) * batch.query_features).sum(
            1, keepdim=True
        )
        leans = torch.cat([asked(batch.leans), batch.query_leans], dim=1)
        change = step * free + (shares * leans).sum(dim=1, keepdim=True)
        ladder = nn.functional.pad(nn.functional.softplus(gaps).cumsum(dim=1), (1, 0))
        spread = ladder - ladder[:, QUANTILES.index(0.5), None]
        result: Tensor = asked(batch.anchor[:, None]) + torch.sigmoid(2 * gate) * change + step * spread
        return result
