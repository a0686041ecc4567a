"""Errors, sorted by whose fault they are. A bad reading is never one: it is counted and set aside."""


class ConnectorError(Exception):
    """A file or a broker cannot be used. The message names the cause and is fit to show to a user."""


class Outage(ConnectorError):
    """The storage cannot be used just now. Trying again may help."""
