"""The parts that turn an encoder into a good rolling forecaster: variable mixing and an anchored quantile head."""

import torch
from torch import Tensor, nn

from offbeat_models.contract import QUANTILES, Batch, Shape
from offbeat_models.layers.attention import feed_forward
from offbeat_models.layers.tokens import Tokens, look_up, with_zeros
from offbeat_models.ragged import pick

MIXING_CHANNELS = 16
DIRECT_GAIN = 0.3  # slows the direct path, which would otherwise overfit first
_GAPS = len(QUANTILES) - 1


def _softplus(values: Tensor) -> Tensor:
    """ONNX Runtime's own is not vectorised, and takes a twelfth of the network's time."""
    return (values + (size := values.abs())) / 2 + (1 + (-size).exp()).log()


class Mixing(nn.Module):
    """Lets each variable read the others, through a learned variable-by-variable matrix per channel."""

    def __init__(self, variables: int, width: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, MIXING_CHANNELS))
        self.matrices = nn.Parameter(torch.zeros(MIXING_CHANNELS, variables, variables))  # channel, from, to
        self.up = nn.Linear(MIXING_CHANNELS, width)
        self.feed = feed_forward(width, 2 * width)

    def forward(self, tokens: Tensor, layout: Tokens) -> Tensor:
        if self.matrices.numel():
            sent = look_up(with_zeros(self.down(tokens).flatten(0, 1)), layout.place)  # (W, variables, channels)
            heard = (sent.permute(2, 0, 1).contiguous() @ self.matrices).permute(1, 2, 0)
            firsts = torch.arange(tokens.shape[0], device=tokens.device)[:, None] * sent.shape[1]
            tokens = tokens + self.up(look_up(heard.flatten(0, 1), firsts + layout.variable))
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
        # A gate, a size and a free term; each lean's share; and the gaps between quantiles.
        self.out = nn.Linear(width, 3 + shape.leans + shape.query_leans + _GAPS)
        self.direct = nn.Linear(width, shape.query_features)
        for weights in (*self.out.parameters(), *self.direct.parameters()):
            nn.init.zeros_(weights)  # an untrained model is persistence
        below = (torch.arange(_GAPS)[:, None] < torch.arange(len(QUANTILES))).float()
        self.ladder: Tensor  # sums the gaps between the median and each quantile
        self.register_buffer("ladder", below - below[:, QUANTILES.index(0.5), None], persistent=False)

    def forward(self, tokens: Tensor, query_code: Tensor, batch: Batch, layout: Tokens) -> Tensor:
        question = self.query(torch.cat([query_code, batch.query_features], dim=1))
        summary, series = self.token(tokens), layout.series.flatten().index_select(0, layout.asked)
        outputs = self.out(self.hidden(layout.for_queries(summary) + question))
        leans = torch.cat([pick(with_zeros(batch.leans), series), batch.query_leans], dim=1)
        gate, size, free, shares, gaps = outputs.split([1, 1, 1, leans.shape[1], _GAPS], dim=1)
        step = pick(nn.functional.pad(batch.step, (1, 0), value=1.0), series)[:, None]
        step = step * (4 * torch.tanh(size / 4)).exp()
        direct = (layout.for_queries(self.direct(summary)) * batch.query_features).sum(1, keepdim=True)
        change = step * (free + DIRECT_GAIN * direct) + (shares * leans).sum(dim=1, keepdim=True)
        median = pick(nn.functional.pad(batch.anchor, (1, 0)), series)[:, None] + torch.sigmoid(2 * gate) * change
        result: Tensor = median + step * (_softplus(gaps) @ self.ladder)
        return result
