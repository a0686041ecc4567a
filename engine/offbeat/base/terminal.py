"""Progress and notices, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

LOG_EVERY_SECONDS = 10
# Names from feeds and files are printed here, so nothing is read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). It draws a bar on a terminal, and prints an occasional line elsewhere."""
    if console.is_terminal:
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    console.print(f"{label}...")
    printed = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal printed
        if time.monotonic() - printed >= LOG_EVERY_SECONDS:
            printed = time.monotonic()
            console.print(f"{label}: {done:,} of {total:,}")

    yield report


def printable(text: str, most: int = 300) -> str:
    """A feed's names must not be able to steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:most])
