"""TLS contexts from the files that the settings name."""

import ssl
from pathlib import Path

from offbeat_connectors.errors import ConnectorError


def tls_context(
    table: str,
    cafile: Path | None,
    certfile: Path | None,
    keyfile: Path | None,
    password: str | None = None,
    *,
    authority: str = "ssl_cafile",
    serving: bool = False,
) -> ssl.SSLContext:
    """A client's checks the server's certificate and name. A server's with a `cafile` insists on a client's.

    `table` and `authority` are the settings' names, for messages.
    """
    setting = f"{table}.{authority}"
    try:
        purpose = ssl.Purpose.CLIENT_AUTH if serving else ssl.Purpose.SERVER_AUTH
        context = ssl.create_default_context(purpose, cafile=cafile)
        if serving and cafile:
            context.verify_mode = ssl.CERT_REQUIRED
        if certfile:
            setting = f"{table}.ssl_certfile and {table}.ssl_keyfile"
            setting += " with kafka.ssl_key_password" if table == "kafka" else ""
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(certfile, keyfile, password or "")
    except OSError as error:
        cause = "expected PEM files that match" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConnectorError(f"cannot use {setting}: {cause}") from None
    return context
