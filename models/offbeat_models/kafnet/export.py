"""Writes KAFNet's second half as ONNX graphs. After changing a layer, run `python -m offbeat_models.kafnet.export`.

An export takes seconds, so the graphs are kept beside this file. They hold no weights, and no size that comes from
the data, so each serves every model of its form.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.export import Dim

from offbeat_models.contract import Batch, Shape
from offbeat_models.kafnet.network import TwoHalves
from offbeat_models.kafnet.served import FOLDER, FORMS, inputs_of, weights_of
from offbeat_models.layers.tokens import Tokens
from offbeat_models.registry import build
from offbeat_models.samples import Window, random_batch

# Two shapes that differ in every size. Whatever differs between their inputs is left free.
SHAPES = Shape(7, 5, 3, 6, 2, 9), Shape(11, 13, 4, 12, 5, 10)


class _SecondHalf(nn.Module):
    def __init__(self, model: TwoHalves, example: Batch, names: list[str]) -> None:
        super().__init__()
        self._parts = model, example, names  # in a tuple, so that the model's own weights are not exported

    def forward(self, tensors: list[Tensor]) -> Tensor:
        model, example, names = self._parts
        given = dict(zip(names, tensors, strict=True))
        weights = {name: given.pop(name) for name in weights_of(model)}
        pooled, layout = given.pop("pooled"), Tokens(*map(given.pop, Tokens._fields))
        result: Tensor = torch.func.functional_call(model, weights, (pooled, layout, replace(example, **given)))  # type: ignore[arg-type]
        return result


def export(name: str, *, any_variables: bool) -> bytes:
    examples = []
    for count, shape in enumerate(SHAPES, 3):
        model = build(name, replace(shape, variables=0) if any_variables else shape)
        batch = random_batch(shape, [Window(seed, density=0.9) for seed in range(count)])
        assert isinstance(model, TwoHalves)
        inputs = weights_of(model) | inputs_of(batch, model.aggregate(batch), model.lay_out(batch))
        examples.append([tensor.detach().clone() for tensor in inputs.values()])
    free = [
        {axis: Dim.DYNAMIC for axis in range(one.dim()) if one.shape[axis] != other.shape[axis]}
        for one, other in zip(*examples, strict=True)
    ]
    assert isinstance(model, TwoHalves)
    model.forward = model.second_half  # type: ignore[method-assign,assignment]
    program = torch.onnx.export(
        _SecondHalf(model, batch, list(inputs)).eval(),
        (examples[-1],),
        dynamic_shapes=(free,),
        input_names=list(inputs),
        verbose=False,
    )
    assert program
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node, *proto.graph.input, *proto.graph.output):
        del part.metadata_props[:]  # stack traces, with the paths of whoever exported it
    del proto.graph.value_info[:]
    data: bytes = proto.SerializeToString()
    return data


if __name__ == "__main__":
    for (name, any_variables), file in FORMS.items():
        (FOLDER / file).write_bytes(export(name, any_variables=any_variables))
