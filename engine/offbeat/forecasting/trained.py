"""A network with its encoder: everything that serving needs, and its form on disk."""

import hashlib
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from offbeat.base.durations import format_duration
from offbeat.base.errors import UsageError
from offbeat.forecasting.calibration import PRETRAINED
from offbeat.forecasting.encoding import Encoder
from offbeat.forecasting.scalers import FENCE_WIDTHS
from offbeat.intake.units import same_unit
from offbeat.settings import Settings, VariableSettings
from offbeat.windows.variables import KINDS
from offbeat_connectors.files.writing import replacing
from offbeat_models import Model, ModelError, storage

FILE_NAME = "model.safetensors"


@dataclass(frozen=True)
class TrainedModel:
    network: Model
    encoder: Encoder
    stored: bytes | None = field(default=None, init=False, repr=False)  # as read, so that any format keeps its version

    @cached_property
    def version(self) -> str:
        """Names the weights and scalers, in forecasts."""
        return PRETRAINED if self.encoder.general else self.version_of(self.to_bytes())

    @staticmethod
    def version_of(data: bytes) -> str:
        return hashlib.sha256(data).hexdigest()[:8]

    def to_bytes(self) -> bytes:
        return self.stored or storage.dump(self.network, asdict(self.encoder))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        network, notes = storage.load(data)
        notes["scalers"] = [_upgraded_scaler(scaler) for scaler in notes["scalers"]]
        model = cls(network, msgspec.convert(notes, Encoder))
        object.__setattr__(model, "stored", data)
        return model

    def save(self, folder: str | Path) -> None:
        with replacing(Path(folder) / FILE_NAME) as (draft,):
            draft.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder) / FILE_NAME
        try:
            return cls.from_bytes(path.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read the model {path}: {error.strerror}; `offbeat train` makes one") from None
        except ModelError as error:
            raise UsageError(f"cannot use the model {path}: {error}") from None

    def misfit(self, settings: Settings) -> str | None:
        """Why this model cannot serve under `settings`, if it cannot."""
        encoder = self.encoder
        if encoder.lookback != settings.forecast.lookback:
            return f'it was trained with forecast.lookback = "{format_duration(encoder.lookback)}"'
        if encoder.horizon < settings.forecast.longest and not encoder.general:
            return f'it was trained for forecast.horizons of up to "{format_duration(encoder.horizon)}"'
        for scaler in encoder.scalers:
            declared = settings.variables.get(scaler.variable, VariableSettings())
            if not same_unit(scaler.unit, declared.unit):
                return f'it was trained with variables.{scaler.variable}.unit = "{scaler.unit}"'
            if scaler.kind != KINDS[declared.kind]:
                return f'it was trained with variables.{scaler.variable}.kind = "{list(KINDS)[scaler.kind]}"'
        return None


def _upgraded_scaler(stored: dict[str, Any]) -> dict[str, Any]:
    """Gives an earlier release's scaler the levels that it has met: to a step beyond the bulk inside its fence."""
    low, high = stored["fence"]
    inset = (high - low) * FENCE_WIDTHS / (2 * FENCE_WIDTHS + 1) - stored["step"]
    bulk = low + inset, high - inset
    return {"unit": None, "cadence": None} | stored | {name: stored.get(name) or bulk for name in ("familiar", "seen")}
