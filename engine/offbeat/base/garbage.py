"""Settings of Python's garbage collector, for a process that is Offbeat's own."""

import atexit
import gc
import sys


def collect_seldom() -> None:
    """Loading torch, like any batch, makes very many objects, and next to no garbage in cycles."""
    gc.set_threshold(30_000)
    atexit.register(_spare_the_rest)


def _spare_the_rest() -> None:
    """Or the exit would spend over a second on going through them all."""
    if "triton" not in sys.modules:  # torch's compiler, which would list its own objects as leaked
        gc.freeze()
