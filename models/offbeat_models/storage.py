"""A model as bytes: one safetensors file with the weights, a JSON manifest and a digest of both."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from offbeat_models.contract import Model, Shape
from offbeat_models.errors import ModelError
from offbeat_models.registry import build

FORMAT = 3


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _digest(tensors: dict[str, Tensor]) -> bytes:
    return hashlib.sha256(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))).digest()


def dump(model: Model, notes: dict[str, Any]) -> bytes:
    """`notes` is any JSON that must travel with the weights, such as scalers."""
    manifest = {
        "format": FORMAT,
        "name": model.name,
        "shape": asdict(model.shape),
        "options": model.options,
        "notes": notes,
    }
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    tensors["_manifest"] = _as_tensor(json.dumps(manifest).encode())
    return safetensors.torch.save(tensors | {"_digest": _as_tensor(_digest(tensors))})


def load(data: bytes) -> tuple[Model, dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(data)
        if tensors.pop("_digest").numpy().tobytes() != _digest(tensors):
            raise ModelError("it is damaged: its contents do not match their checksum")
        manifest = json.loads(tensors.pop("_manifest").numpy().tobytes())
    except (SafetensorError, KeyError) as error:
        raise ModelError("it is damaged, or not an Offbeat model") from error
    if manifest["format"] > FORMAT:
        raise ModelError(f"it has format {manifest['format']}, and this Offbeat reads up to {FORMAT}; upgrade Offbeat")
    model = build(manifest["name"], Shape(**manifest["shape"]), **manifest["options"])
    model.load_state_dict(tensors)
    return model, manifest["notes"]
