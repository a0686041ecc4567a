"""KAFNet on the CPU: compiled loops sum over the observed cells, and ONNX Runtime runs the layers that follow."""

from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from offbeat_models.contract import Batch, Model
from offbeat_models.kafnet.network import KAFNet, PublishedKAFNet, TwoHalves
from offbeat_models.layers.kernels import aggregate
from offbeat_models.layers.tokens import Tokens
from offbeat_models.runtime.vector import Floats

FOLDER = Path(__file__).with_name("graphs")
# By a model's name, and whether it takes any variables.
FORMS = {("kafnet", False): "kafnet.onnx", ("kafnet", True): "any.onnx", ("kafnet-published", False): "published.onnx"}
_READ = ("series_prior", "features", "anchor", "step", "leans", "query_time", "query_features", "query_leans")


def weights_of(model: Model) -> dict[str, Tensor]:
    """Those of the second half."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {
        name: tensor.detach()
        for name, tensor in named
        if not name.startswith("aggregate.") or name.startswith("aggregate.time.")
    }


def inputs_of(batch: Batch, pooled: Tensor, layout: Tokens) -> dict[str, Tensor]:
    return {"pooled": pooled, **layout._asdict()} | {name: getattr(batch, name) for name in _READ}


@cache
def _session(file: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False  # it would keep a plan for every size of batch
    return onnxruntime.InferenceSession(FOLDER / file, options, ["CPUExecutionProvider"])


class ServedKAFNet:
    """Safe to call from several threads."""

    def __init__(self, model: TwoHalves, session: Any) -> None:
        self._model, self._session = model, session
        self._weights = {name: tensor.contiguous().numpy() for name, tensor in weights_of(model).items()}
        self._cell_weights = [tensor.detach().contiguous().numpy() for tensor in model.aggregate.loop_weights()]
        self._gates = model.aggregate.gates.detach().sigmoid().numpy()

    @classmethod
    def of(cls, model: Model) -> "ServedKAFNet | None":
        """None for other models, and for a KAFNet whose options give it layers or sizes that no graph has."""
        file = FORMS.get((model.name, not model.shape.variables))
        if not (file and isinstance(model, TwoHalves) and type(model) in (KAFNet, PublishedKAFNet)):
            return None
        session, weights = _session(file), weights_of(model)
        taken = {one.name: one.shape for one in session.get_inputs()}
        fits = weights.keys() == taken.keys() - {"pooled", *Tokens._fields, *_READ} and all(
            size == wanted or isinstance(wanted, str)
            for name, tensor in weights.items()
            for size, wanted in zip(tensor.shape, taken[name], strict=True)
        )
        return cls(model, session) if fits and taken["pooled"][1] == len(model.aggregate.gates) else None

    def __call__(self, batch: Batch) -> Floats:
        cells = (tensor.contiguous().numpy() for tensor in self._model.aggregate.cells(batch))
        pooled = torch.from_numpy(aggregate(*cells, *self._cell_weights)[0] * self._gates)
        inputs = {name: tensor.numpy() for name, tensor in inputs_of(batch, pooled, self._model.lay_out(batch)).items()}
        answers: Floats = self._session.run(None, self._weights | inputs)[0]
        return answers
