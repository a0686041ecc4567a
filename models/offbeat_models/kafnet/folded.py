"""KAFNet for inference on the CPU: weights folded once, then a few compiled passes over each batch.

A layer norm's scale, the Fourier transforms, the random features and the attention's output map are all linear, so
each joins its neighbour in one matrix. The served form makes no token for a variable that is neither observed nor
asked for, since such tokens affect nothing.
"""

from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from offbeat_models.contract import TENSORS, Batch
from offbeat_models.kafnet import folded_loops as loops
from offbeat_models.kafnet.network import KAFNet, PublishedKAFNet
from offbeat_models.layers.attention import FrequencyBlock
from offbeat_models.layers.heads import DIRECT_GAIN
from offbeat_models.layers.kernels import aggregate
from offbeat_models.runtime.vector import F, Floats, multiply, padded

Affine = tuple[Tensor, Tensor]  # weight (inputs, outputs) and bias, in float64
_NO_FLOOR, _RELU = F(-np.inf), F(0)


def _affine(layer: Any) -> Affine:
    """Of a Linear; or of a LayerNorm, less its standardising."""
    weight = layer.weight.double()
    return weight.diag() if isinstance(layer, nn.LayerNorm) else weight.T, layer.bias.double()


def _chain(*steps: Affine) -> Affine:
    return reduce(lambda first, then: (first[0] @ then[0], first[1] @ then[0] + then[1]), steps)


def _unbiased(weight: Tensor) -> Affine:
    return weight.double(), weight.new_zeros(weight.shape[1]).double()


def _array(tensor: Tensor) -> Floats:
    return np.array(tensor.detach().numpy(), np.float32, order="C")


def _widened(tensor: Tensor) -> Floats:
    return _array(nn.functional.pad(tensor, (0, padded(tensor.shape[-1]) - tensor.shape[-1])))


class _Map(NamedTuple):
    weight: Floats
    bias: Floats

    @classmethod
    def of(cls, *steps: Affine) -> "_Map":
        weight, bias = _chain(*steps)
        return cls(_widened(weight), _widened(bias[None]))

    def __call__(self, rows: Floats, floor: F = _NO_FLOOR) -> Floats:
        out = np.empty((len(rows), self.weight.shape[1]), np.float32)
        multiply(rows, 0, len(rows), len(self.weight), self.weight, self.bias, out, floor)
        return out

    def add(self, rows: Floats, to: Floats, floor: F = _NO_FLOOR) -> None:
        """Leaves the bias out."""
        multiply(rows, 0, len(rows), len(self.weight), self.weight, to, to, floor)


class _Residual:
    """tokens += outer(relu(inner(norm(tokens))))"""

    def __init__(self, feed: Any) -> None:
        self._inner, self._outer = _Map.of(_affine(feed[0]), _affine(feed[1])), _Map.of(_affine(feed[3]))

    def __call__(self, tokens: Floats, normed: Floats) -> None:
        self._outer.add(self._inner(normed, _RELU), tokens)
        loops.add_row(tokens, self._outer.bias)


class _Block:
    def __init__(self, block: FrequencyBlock) -> None:
        spectrum = _unbiased(block.to_spectrum.T)
        weight, bias = _chain(_affine(block.norm), spectrum, _affine(block.project))
        join, join_bias = _chain(_affine(block.join), _unbiased(block.from_spectrum.T))
        weight, bias = weight.unflatten(1, (3, block.heads, -1)), bias.unflatten(0, (3, block.heads, -1))
        self.heads = []
        for head, back in enumerate(join.chunk(block.heads)):
            query, key, value = ((weight[:, part, head], bias[part, head]) for part in range(3))
            features = block.omega[head].double(), block.beta[head, 0].double()
            angles = [_chain(query, features), _chain(key, features)]
            value = _chain(value, _unbiased(back))
            # The extra column of ones sums to the denominator.
            counted = nn.functional.pad(value[0], (0, 1)), nn.functional.pad(value[1], (0, 1), value=1.0)
            both = torch.cat([angles[0][0], angles[1][0]], 1), torch.cat([angles[0][1], angles[1][1]])
            self.heads.append((_Map.of(both), _Map.of(counted)))
        self.bias, self.feed = _widened(join_bias[None]), _Residual(block.feed)


class FoldedKAFNet:
    """A copy of the model's weights as they stood. Safe to call from several threads."""

    @torch.no_grad()
    def __init__(self, model: KAFNet | PublishedKAFNet) -> None:
        self._served, self._variables = isinstance(model, KAFNet), model.shape.variables
        self._width, pool = model.embed.out_features, model.aggregate
        self._cell_weights = list(map(_array, pool.loop_weights()))
        self._frequency, self._phase = self._cell_weights[3:5]
        gates = nn.functional.pad(pool.gates.sigmoid(), (0, model.embed.in_features - len(pool.gates)), value=1.0)
        self._embed = _Map.of(_unbiased(gates.diag()), _affine(model.embed))
        # A model that takes any variable has one row for all of them.
        self._identity = _widened(model.embed.bias + (model.identity if self._variables else torch.zeros(1, 1)))
        priors = model.priors if isinstance(model, KAFNet) else None
        self._priors = None if priors is None else _widened(nn.functional.pad(priors, (0, 0, 0, 1)))
        self._blocks = [_Block(block) for block in model.blocks if isinstance(block, FrequencyBlock)]
        out: nn.Module
        if isinstance(model, KAFNet):
            head, mix = model.head, model.mix
            self._down, self._up = _Map.of(*map(_affine, mix.down)), _Map.of(_affine(mix.up))
            self._matrices, self._feed = _widened(mix.matrices), _Residual(mix.feed)
            summary, question = _chain(*map(_affine, head.token)), _affine(head.query)
            self._direct = _Map.of(summary, (DIRECT_GAIN * _affine(head.direct)[0], DIRECT_GAIN * head.direct.bias))
            hidden, out = head.hidden[1], head.out
        else:
            (from_token, from_time), bias = _affine(model.head[0])[0].tensor_split([self._width]), model.head[0].bias
            summary = _chain(_affine(model.summary), _unbiased(from_token))
            question, hidden, out = (from_time, torch.as_tensor(bias).double()), model.head[2], model.head[4]
        self._summary, self._question = _Map.of((summary[0], summary[1] + question[1])), _Map.of(question)
        self._hidden, self._out = _Map.of(_affine(hidden)), _Map.of(_affine(out))

    def __call__(self, batch: Batch) -> Floats:
        given = SimpleNamespace(**{name: getattr(batch, name).contiguous().numpy() for name in TENSORS})
        series = given.series_window, given.series_variable
        variables, asking = self._variables or batch.variables_used(), (given.query_window, given.query_variable)
        layout = loops.lay_out(len(given.span), variables, *series, *asking, not self._served)
        start, variable, token_series, asked = layout
        position = given.cell_time
        if not self._served:
            position = loops.stretch(given.span, given.series_window, given.series_start, position)
        cells = given.series_start, given.cell_row, given.cell_value, given.cell_time, position
        pooled, *_ = aggregate(*cells, *self._cell_weights)
        tokens = self._identity.take(variable, axis=0, mode="clip")
        if self._priors is not None:
            tokens += self._priors.take(np.append(given.series_prior, -1)[token_series], axis=0)
        self._embed.add(loops.describe(token_series, pooled, given.features, self._served), tokens)
        attended = (token_series >= 0) | (not self._served)
        for block in self._blocks:
            normed = loops.standardise(tokens, self._width)
            for angles, values in block.heads:
                loops.attend(tokens, start, attended, angles(normed), values(normed), self._width)
            loops.add_row(tokens, block.bias)
            block.feed(tokens, loops.standardise(tokens, self._width))
        if self._served:
            if self._variables:
                channels = self._down(loops.standardise(tokens, self._width))
                self._up.add(loops.mix(channels, start, variable, attended, self._matrices), tokens)
            loops.add_row(tokens, self._up.bias)
            self._feed(tokens, loops.standardise(tokens, self._width))
            tokens = loops.standardise(tokens, self._width)
        hidden = self._summary(tokens).take(asked, axis=0)
        questions = loops.ask(given.query_time, self._frequency, self._phase, given.query_features)
        self._question.add(questions, hidden, _RELU)
        outputs = self._out(self._hidden(hidden, _RELU))
        if not self._served:
            return outputs[: len(given.query_time), :1].copy()
        anchoring = given.anchor, given.step, given.leans, given.query_leans, given.query_features
        return loops.anchor(outputs, self._direct(tokens), asked, token_series, *anchoring)
