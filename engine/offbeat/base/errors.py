"""The engine's own errors. `offbeat_errors` lists them all."""

from offbeat_errors import OffbeatError


class UsageError(OffbeatError):
    """A setting or an argument is wrong."""


class StateError(OffbeatError):
    """Stored state cannot be trusted, so the worker stops rather than publish from it."""
