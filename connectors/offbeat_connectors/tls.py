"""TLS as Kafka's and MQTT's clients take it."""

import ssl
from pathlib import Path

from offbeat_connectors.errors import ConnectorError


def tls_context(
    table: str, cafile: Path | None, certfile: Path | None, keyfile: Path | None, password: str | None = None
) -> ssl.SSLContext:
    """It checks the server's certificate and name. `table` is that of the settings, for messages."""
    setting = f"{table}.ssl_cafile"
    try:
        context = ssl.create_default_context(cafile=cafile)
        if certfile:
            setting = f"{table}.ssl_certfile and {table}.ssl_keyfile"
            setting += " with kafka.ssl_key_password" if table == "kafka" else ""
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(certfile, keyfile, password or "")
    except OSError as error:
        cause = "expected PEM files that match" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConnectorError(f"cannot use {setting}: {cause}") from None
    return context
