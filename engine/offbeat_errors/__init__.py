"""The root of every error that Offbeat raises on purpose. Its three packages share nothing else.

Under it, errors are sorted by whose fault they are:

- `offbeat.UsageError`: the caller's. A setting or an argument is wrong.
- `offbeat_connectors.errors.ConnectorError`: a file's or a broker's. An `Outage` is one that waiting may mend.
- `offbeat_models.ModelError`: a model's or its device's.
- `offbeat.base.errors.StateError`: what was stored cannot be trusted.

A bad reading is never an error: it is counted and set aside.
"""


class OffbeatError(Exception):
    """Its message names the cause, holds no reading, and is shown to a user without a traceback."""
