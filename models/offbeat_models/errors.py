"""The models' one error. `offbeat_errors` lists them all."""

from offbeat_errors import OffbeatError


class ModelError(OffbeatError):
    """A model cannot be built, loaded, placed on a device or trained."""
