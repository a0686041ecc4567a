"""Settings of Python's garbage collector, for a process that is Offbeat's own."""

import atexit
import gc


def collect_seldom() -> None:
    """Loading torch, like any batch, makes very many objects, and next to no garbage in cycles."""
    gc.set_threshold(30_000)
    atexit.register(gc.freeze)  # or the exit would spend over a second on going through them
