"""Results that appear whole or not at all, and never take the place of someone else's file."""

import json
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import polars as pl

from offbeat_connectors.errors import ConnectorError

SUMMARY = "summary.json"
RESULTS = ("forecasts.parquet", "alerts.parquet", "chances.parquet", "report.html", SUMMARY)  # of a backtest
_SUMMARY_KEYS = {"accepted", "rejected", "relative_mae", "scores"}  # which every release has written
_COLUMNS = {
    "forecasts.parquet": {"entity", "origin", "lower", "upper"},
    "alerts.parquet": {"rule", "start", "cause"},
    "chances.parquet": {"origin", "rule", "chance"},
}


def is_result(path: Path) -> bool:
    """Whether a backtest wrote this file."""
    with suppress(OSError, ValueError, TypeError, RecursionError, pl.exceptions.PolarsError):
        if path.name in _COLUMNS:
            return _COLUMNS[path.name] <= set(pl.scan_parquet(path, glob=False).collect_schema())
        if path.name == SUMMARY:
            return path.stat().st_size < 2**26 and set(json.loads(path.read_bytes())) >= _SUMMARY_KEYS
        if path.name in RESULTS:
            with path.open("rb") as page:
                return b"<title>Offbeat" in page.read(2**14)
    return False


@contextmanager
def replacing(*paths: Path) -> Iterator[Sequence[Path]]:
    """Gives private drafts to write, which then replace `paths` together. A failure leaves all as they were."""
    drafts = [path.with_name(f".{path.name}.{os.getpid()}") for path in paths]
    try:
        paths[0].parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            for path, draft in zip(paths, drafts, strict=True):
                _sweep(path)
                draft.touch(0o600)
            yield drafts
            for draft in drafts:
                with draft.open("r+b") as written:
                    os.fsync(written.fileno())
            with _uninterrupted():
                for path, draft in zip(paths, drafts, strict=True):
                    draft.replace(path)
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
    except (OSError, pl.exceptions.ComputeError) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise ConnectorError(f"cannot write {paths[0] if len(paths) == 1 else paths[0].parent}: {cause}") from None


def _sweep(path: Path) -> None:
    """Removes the drafts of a process that was killed as it wrote them."""
    for draft in path.parent.glob(f".{path.name}.[0-9]*"):
        if draft.suffix[1:].isdecimal():
            draft.unlink(missing_ok=True)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    heard: list[int] = []
    try:
        usual = {
            stop: signal.signal(stop, lambda number, _: heard.append(number))
            for stop in (signal.SIGINT, signal.SIGTERM)
        }
    except ValueError:  # another thread than the main one, which no signal interrupts
        usual = {}
    try:
        yield
    finally:
        for stop, handler in usual.items():
            signal.signal(stop, handler)
        for number in heard:
            signal.raise_signal(number)
