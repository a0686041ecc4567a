"""Settings of Python's garbage collector, for a process that is Offbeat's own."""

import atexit
import gc
import sys


def collect_seldom() -> None:
    """Loading torch, like any batch, makes very many objects, and next to no garbage in cycles."""
    gc.set_threshold(30_000)
    atexit.register(_spare_the_rest)


def calm_collector() -> None:
    """For a process that has loaded all that it needs."""
    gc.freeze()  # or every full collection would go through all of torch, and take a tenth of a second
    collect_seldom()


def _spare_the_rest() -> None:
    """Or the exit would spend over a second on going through them all."""
    if "triton" not in sys.modules:  # torch's compiler, which would list its own objects as leaked
        gc.freeze()
