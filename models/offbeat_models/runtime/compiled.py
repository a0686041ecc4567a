"""Compiles hot loops with Numba, and keeps them on disk between runs.

Numba's own cache goes stale when a function or a constant that a loop uses changes in another file, and it raises if
its files are damaged or the disk is full. It has no option for either. So this file, and no other, reaches into that
cache, and pyproject.toml bounds Numba's version.
"""

import hashlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from numba import njit
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])
_IMPORT = re.compile(r"^ *from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _source(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).read_text(encoding="utf-8") if file and file.endswith(".py") else ""


@cache
def _fingerprint(module: str) -> str:
    """Of its source, and that of every module of Offbeat's, or of its own package, that it imports at any remove."""
    found, waiting, own = set[str](), [module], ("offbeat", module.partition(".")[0])
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            for home, names in _IMPORT.findall(_source(name)):
                if home.startswith(own):
                    members = (f"{home}.{member}" for member in re.findall(r"\w+", names))
                    waiting += [home, *filter(sys.modules.__contains__, members)]
    return hashlib.sha256("".join(map(_source, sorted(found))).encode()).hexdigest()


class _Cache:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._files: Any = FunctionCache(function)
        self._files._cache_file._source_stamp = _fingerprint(function.__module__)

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
