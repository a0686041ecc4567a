"""mTAN: attention from reference times to each variable's readings, then recurrence over those times."""

import torch
from torch import Tensor, nn

from offbeat_models.ragged import pick, softmax_by, sum_by
from offbeat_models.reimts.backbones.base import Backbone, Encoding, PerVariable, TimeCode
from offbeat_models.reimts.levels import Level

REFERENCES = 8  # per part


class TimeScores(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.time = TimeCode(width)
        self.free, self.reference = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, times: Tensor, references: Tensor) -> Tensor:
        """(times, *references.shape)"""
        keys: Tensor = self.reference(self.time(references))
        return torch.einsum("tw,...w->t...", self.free(self.time(times)), keys / keys.shape[-1] ** 0.5)


class MTAN(Backbone):
    """Its representation is (parts, REFERENCES, width): a draw while training, and the mean when serving."""

    kind = "time"
    fixed_shapes = True

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__(variables, width, layers)
        self.encoder_scores, self.decoder_scores = TimeScores(width), TimeScores(width)
        self.embed = PerVariable(variables, 2, width)
        self.encoder = nn.GRU(width, width // 2, layers, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(width, width // 2, layers, batch_first=True, bidirectional=True)
        self.latent = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2 * width))

    def hand_down(self, parent: Tensor, above: Level, level: Level) -> Tensor:
        """Interpolated at each child's own reference times. A child with no reading is masked."""
        ago = (1 - level.references(REFERENCES)[-level.fan :].flatten()) / above.period
        position = (1 - ago).clamp(min=0) * (REFERENCES - 1)
        shares = (1 - (position[:, None] - torch.arange(REFERENCES, device=parent.device)).abs()).clamp(min=0)
        return (shares @ parent).reshape(level.parts, REFERENCES, self.width) * (level.row_start.diff() > 0)[
            :, None, None
        ]

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        references, nodes = level.references(REFERENCES), level.parts * level.variables
        own_part = level.cell_row * len(references) + level.row_part[level.cell_row] % len(references)
        scores = pick(self.encoder_scores(level.row_time, references).flatten(0, 1), own_part)
        weights = softmax_by(scores, level.cell_node, nodes)
        # The weights of an observed variable sum to 1, which is its mask channel.
        channels = sum_by(
            torch.cat([weights * level.batch.cell_value[:, None], weights], dim=1), level.cell_node, nodes
        )
        channels = channels.reshape(level.parts, level.variables, 2, REFERENCES).permute(0, 3, 1, 2)
        latent, log_spread = self.latent(self.encoder(self.embed(channels))[0]).chunk(2, dim=2)
        if self.training:
            latent = latent + torch.randn_like(latent) * (log_spread - 2).clamp(max=0).exp()
        latent = latent + inherited
        states = self.decoder(latent)[0]
        shares = self.decoder_scores(level.batch.query_time, references[-1]).softmax(dim=1)
        read = pick(states.flatten(1), level.query_part).unflatten(1, (REFERENCES, -1))
        return Encoding(latent, states.mean(dim=1, keepdim=True), (shares[..., None] * read).sum(dim=1))
