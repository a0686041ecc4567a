"""Errors, sorted by whose fault they are. A bad reading is never an error: it is counted and set aside."""


class UsageError(Exception):
    """A setting, file or argument is wrong. The message names the cause and is shown without a traceback."""


class StateError(Exception):
    """Stored state cannot be trusted, so the worker stops rather than publish from it."""
