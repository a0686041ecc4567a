"""Compiles hot loops with Numba. Its cache on disk only saves time, so a damaged or full one must stop nothing."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from numba import njit
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class _Cache:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._files = FunctionCache(function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files, name)

    def load_overload(self, *key: Any) -> Any:
        try:
            return self._files.load_overload(*key)
        except Exception:  # its files are pickles, which can fail in any way
            with suppress(OSError):
                self._files.flush()
            return None

    def save_overload(self, *entry: Any) -> None:
        with suppress(Exception):
            self._files.save_overload(*entry)


def compiled(function: Function, fastmath: set[str] | bool = False) -> Function:
    """Releases the interpreter's lock while it runs. Division by zero gives what it does in NumPy."""
    dispatcher: Any = njit(nogil=True, fastmath=fastmath, error_model="numpy")(function)
    with suppress(RuntimeError):  # there is no folder that it can write to
        dispatcher._cache = _Cache(function)
    result: Function = dispatcher
    return result


def fused(function: Function) -> Function:
    """May also fuse multiplications with additions."""
    return compiled(function, {"contract", "nsz"})


def reduction(function: Function) -> Function:
    """May also reorder sums, so that they use the CPU's vector units.

    Such a function must write to no array. A loop that does is run in order whenever its arrays happen to lie close
    together in memory, so its sums would change from run to run.
    """
    return compiled(function, {"reassoc", "contract", "nsz"})
