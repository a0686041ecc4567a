"""KAFNet on the dense grid, step by step from its equations, with another model's weights.

Nothing serves from this. It is the oracle that tests hold the sparse code to, and the benchmarks' yardstick.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat_models.contract import Batch
from offbeat_models.kafnet.network import KAFNet, PublishedKAFNet
from offbeat_models.layers.aggregation import KernelAggregation, TimeEmbedding
from offbeat_models.layers.attention import DENOMINATOR_FLOOR, RANDOM_FEATURES, FrequencyBlock
from offbeat_models.layers.tokens import Tokens


@dataclass(frozen=True)
class DenseBatch:
    """Windows padded to L rows. Whatever stands at a masked place is ignored."""

    time: Tensor  # (W, L)
    values: Tensor  # (W, L, N)
    mask: Tensor  # (W, L, N)
    sparse: Batch  # for the queries and features


def densify(batch: Batch, variables: int, fill: float = 0.0, extra_rows: int = 0) -> DenseBatch:
    rows = (int(batch.cell_row.max()) + 1 if len(batch.cell_row) else 1) + extra_rows
    series = batch.cell_series()
    window, variable = batch.series_window[series], batch.series_variable[series]
    time = torch.full((len(batch.span), rows), fill)
    values = torch.full((len(batch.span), rows, variables), fill)
    mask = torch.zeros_like(values, dtype=torch.bool)
    time[window, batch.cell_row] = batch.cell_time
    values[window, batch.cell_row, variable] = batch.cell_value
    mask[window, batch.cell_row, variable] = True
    return DenseBatch(time, values, mask, batch)


def _time_embedding(embedding: TimeEmbedding, time: Tensor) -> Tensor:
    linear, sines, cosines = embedding.angles(time[..., None]).tensor_split([1, 1 + embedding.sines], dim=-1)
    return torch.cat([linear, sines.sin(), cosines.cos()], dim=-1)


def _aggregate(layer: KernelAggregation, dense: DenseBatch) -> Tensor:
    """(W, N, K + 1): the kernel means, then whether the variable was observed."""
    real = dense.mask.any(dim=2)
    time, mask = torch.where(real, dense.time, 0.0), dense.mask.mT
    values = torch.where(mask, dense.values.mT, 0.0)
    channels = torch.stack([values] if layer.published else [values, mask.float()], dim=2).flatten(0, 1)
    smooth = layer.narrow(layer.widen(channels).relu()).reshape(values.shape)
    smooth = smooth + layer.time_mix(_time_embedding(layer.time, time)).mT
    if layer.published:
        first = torch.where(real, time, 1.0).amin(dim=1, keepdim=True)
        last = torch.where(real, time, 0.0).amax(dim=1, keepdim=True)
        time = (time - first) / (last - first + 1e-8)
    exponent = -((time[:, None, :] - layer.centres[:, None]) ** 2) / (2 * (layer.log_widths.exp()[:, None] + 1e-6) ** 2)
    weights = torch.where(mask[:, :, None], exponent[:, None], -1e30).softmax(dim=3)  # (W, N, K, L)
    observed = mask.any(dim=2, keepdim=True)
    means = layer.gates.sigmoid() * (weights @ smooth[..., None])[..., 0]
    return torch.cat([torch.where(observed, means, 0.0), observed.float()], dim=2)


def _block(block: FrequencyBlock, tokens: Tensor, present: Tensor) -> Tensor:
    width = tokens.shape[2]
    spectrum = torch.fft.rfft(block.norm(tokens), norm="forward")
    packed = torch.cat([spectrum.real, -spectrum.imag[..., : width // 2 - 1]], dim=2)
    query, key, value = (
        part.unflatten(2, (block.heads, -1)).transpose(1, 2) for part in block.project(packed).chunk(3, 2)
    )

    def features(vectors: Tensor) -> Tensor:
        angles = vectors @ block.omega + block.beta
        result: Tensor = torch.cat([angles.cos(), angles.sin()], dim=3) / RANDOM_FEATURES**0.5
        return result

    query, key = features(query), features(key) * present[:, None]
    floor = DENOMINATOR_FLOOR * present.sum(dim=1).clamp(min=1)[:, None, None]
    attended = query @ (key.mT @ value) / torch.maximum(query @ key.sum(dim=2)[..., None], floor)
    cosines, sines = block.join(attended.transpose(1, 2).flatten(2)).chunk(2, dim=2)
    tokens = tokens + torch.fft.irfft(torch.complex(cosines, -sines), n=width, norm="forward")
    result: Tensor = tokens + block.feed(tokens)
    return result


def forward(model: KAFNet | PublishedKAFNet, dense: DenseBatch) -> Tensor:
    batch, pooled = dense.sparse, _aggregate(model.aggregate, dense)
    present, variables = torch.ones_like(pooled[..., -1:]), pooled.shape[1]
    if isinstance(model, KAFNet):
        present = pooled[..., -1:]
        pooled = torch.cat([pooled[..., :-1], batch.by_variable(batch.features, variables), present], dim=2)
    tokens = model.embed(pooled) + (model.identity if model.shape.variables else 0)
    if isinstance(model, KAFNet) and model.priors is not None:
        tokens = tokens + batch.by_variable(model.priors[batch.series_prior], variables)
    for block in model.blocks:
        assert isinstance(block, FrequencyBlock)
        tokens = _block(block, tokens, present)
    code = _time_embedding(model.aggregate.time, batch.query_time)
    if isinstance(model, KAFNet):
        answers: Tensor = model.head(model.mix(tokens, layout := Tokens.every(batch, variables)), code, batch, layout)
        return answers
    asked = model.summary(tokens)[batch.query_window, batch.query_variable]
    return torch.as_tensor(model.head(torch.cat([asked, code], dim=1)))
