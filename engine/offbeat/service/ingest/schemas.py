"""The schema registry that the settings name."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

from offbeat.base.errors import UsageError
from offbeat.settings import Settings
from offbeat_connectors.tls import tls_context

if TYPE_CHECKING:
    from offbeat_connectors.registry.client import Registry


def open_registry(settings: Settings) -> AbstractAsyncContextManager["Registry | None"]:
    if not (own := settings.registry):
        return nullcontext()
    try:
        from offbeat_connectors.registry.client import Registry
    except ImportError:
        raise UsageError("[registry] needs more libraries: pip install 'offbeat[registry]'") from None
    login = (own.username, own.secret("password") or "") if own.username else None
    tls = tls_context("registry", own.ssl_cafile, own.ssl_certfile, own.ssl_keyfile)
    return Registry(own.url.get_secret_value(), login, tls)
