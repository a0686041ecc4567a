"""Compiles hot loops with Numba. Its cache on disk only saves time, so a damaged or full one must stop nothing."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from numba import njit
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class _Cache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # its files are pickles, which can fail in any way
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def compiled(function: Function, fastmath: set[str] | bool = False) -> Function:
    """Releases the interpreter's lock while it runs."""
    dispatcher: Any = njit(nogil=True, fastmath=fastmath)(function)
    with suppress(RuntimeError):  # there is no folder that it can write to
        dispatcher._cache = _Cache(function)
    result: Function = dispatcher
    return result


def vectorised(function: Function) -> Function:
    """May also reorder sums, so that they use the CPU's vector units."""
    return compiled(function, {"reassoc", "contract", "nsz"})
