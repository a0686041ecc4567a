"""The connectors' errors. `offbeat_errors` lists them all."""

from offbeat_errors import OffbeatError


class ConnectorError(OffbeatError):
    """A file or a broker cannot be used."""


class Outage(ConnectorError):
    """The storage cannot be used just now. Trying again may help."""
