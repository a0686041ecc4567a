"""ReIMTS (arXiv 2602.21498): one backbone per level of sub-windows, each fused with the level above."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from offbeat_models.contract import QUANTILES, Batch, Model, ReadsSubWindows, Shape
from offbeat_models.errors import ModelError
from offbeat_models.layers.attention import feed_forward
from offbeat_models.layers.heads import AnchoredHead, Mixing
from offbeat_models.layers.tokens import Tokens
from offbeat_models.ragged import pick
from offbeat_models.reimts.backbones import BACKBONES
from offbeat_models.reimts.backbones.base import HEADS
from offbeat_models.reimts.levels import Level, coarsened, cuts_for, levels
from offbeat_models.reimts.periods import choose_periods

MAX_PARTS = 64  # per window, at the finest level


class Fusion(nn.Module):
    """What a child adds to its own representation: its parent's, weighted by a score of it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, width)

    def forward(self, parent: Tensor) -> Tensor:
        result: Tensor = self.score(parent).relu() * parent
        return result


class Pyramid(ReadsSubWindows):
    """Maps a Batch to (queries, width), from every part of every level. With no periods, it is the backbone alone."""

    def __init__(self, variables: int, backbone: str, periods: Sequence[float], width: int, layers: int) -> None:
        super().__init__()
        if backbone not in BACKBONES:
            raise ModelError(f"there is no backbone named {backbone!r}; choose from {', '.join(BACKBONES)}")
        if width % HEADS:
            raise ModelError(f"a backbone's width must be a multiple of its {HEADS} heads, not {width}")
        if not all(above > period > 0 for above, period in zip([1.0, *periods], periods, strict=False)):
            raise ModelError("each period must be shorter than the one before, and the first than the look-back")
        self.cuts = cuts_for(periods)
        parts = list(accumulate((fan for _, fan in self.cuts), mul, initial=1))
        if parts[-1] > MAX_PARTS:
            raise ModelError(f"these periods cut a window into {parts[-1]} parts, and the limit is {MAX_PARTS}")
        self.variables, self.most_rows = variables, BACKBONES[backbone].most_rows
        self.backbones = nn.ModuleList(BACKBONES[backbone](variables, width, layers) for _ in parts)
        self.fusions = nn.ModuleList(Fusion(width) for _ in periods)
        self.summaries = nn.Linear(sum(parts) * width, width)
        self.readings = nn.Linear(len(parts) * width, width, bias=False)

    def levels(self, batch: Batch) -> list[Level]:
        return levels(coarsened(batch, self.most_rows) if self.most_rows else batch, self.variables, self.cuts)

    def forward(self, batch: Batch) -> Tensor:
        cuts = self.levels(batch)
        encodings = [self.backbones[0](cuts[0], 0.0)]
        backbone: Any
        for backbone, fuse, above, level in zip(self.backbones[1:], self.fusions, cuts, cuts[1:], strict=False):
            encodings.append(backbone(level, fuse(backbone.hand_down(encodings[-1].representation, above, level))))
        by_window = [
            found.summary.unflatten(0, (len(batch.span), len(level.ends))).transpose(1, 2).flatten(2)
            for found, level in zip(encodings, cuts, strict=True)
        ]
        summary = self.summaries(torch.cat(by_window, dim=2))  # (windows, variables or 1, width)
        asked = pick(summary[:, 0], batch.query_window) if summary.shape[1] == 1 else batch.for_queries(summary)
        result: Tensor = asked + self.readings(torch.cat([found.reading for found in encodings], dim=1))
        return result


class ReIMTS(Model):
    """As served: what the pyramid makes of a query goes to the same features, mixing and head as KAFNet's."""

    name = "reimts"
    relative = True

    def __init__(
        self,
        shape: Shape,
        backbone: str = "grafiti",
        periods: Sequence[float] = (0.5, 0.25),
        width: int = 48,
        backbone_width: int = 16,
        layers: int = 1,
    ) -> None:
        sizes = {"width": width, "backbone_width": backbone_width, "layers": layers}
        super().__init__(shape, {"backbone": backbone, "periods": list(periods)} | sizes, QUANTILES)
        self.pyramid = Pyramid(shape.variables, backbone, periods, backbone_width, layers)
        self.fixed_shapes = BACKBONES[backbone].fixed_shapes
        self.norm = nn.LayerNorm(backbone_width)
        self.embed = nn.Linear(shape.features + 1, width)
        self.identity = nn.Parameter(0.3 * torch.randn(shape.variables, width))
        self.feed = feed_forward(width, 2 * width)
        self.mix = Mixing(shape.variables, width)
        self.head = AnchoredHead(shape, width, backbone_width)

    @classmethod
    def options_for(cls, sample: Batch) -> dict[str, Any]:
        return {"periods": choose_periods(sample)}

    def forward(self, batch: Batch) -> Tensor:
        flagged = batch.by_variable(nn.functional.pad(batch.features, (0, 1), value=1.0), self.shape.variables)
        tokens = self.embed(flagged) + self.identity
        layout = Tokens.every(batch, self.shape.variables)
        tokens = self.mix(tokens + self.feed(tokens), layout)
        result: Tensor = self.head(tokens, self.norm(self.pyramid(batch)), batch, layout)
        return result


def alone(backbone: str) -> type[Model]:
    """The model that is named after a backbone: one level, which sees the whole window."""

    class Alone(ReIMTS):
        name = backbone

        def __init__(self, shape: Shape, width: int = 48, backbone_width: int = 16, layers: int = 1) -> None:
            super().__init__(shape, backbone, (), width, backbone_width, layers)
            del self.options["backbone"], self.options["periods"]

        @classmethod
        def options_for(cls, sample: Batch) -> dict[str, Any]:
            return {}

    return Alone
