"""Reads a command's file of readings into a spool, and says what was left out or looks wrong."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from offbeat.base.errors import UsageError
from offbeat.base.terminal import console, printable
from offbeat.intake.intake import Checked, advice_for, count_reasons
from offbeat.intake.journal import NOTES
from offbeat.intake.reconcile import Reconciler
from offbeat.intake.review import review
from offbeat.settings import Settings
from offbeat_connectors.files.reading import read_readings
from offbeat_connectors.files.spool import Spool
from offbeat_connectors.readings import READINGS
from offbeat_connectors.times import one_time

REVIEWED_ROWS = 200_000


def reconciler_for(settings: Settings) -> Reconciler:
    return Reconciler(settings.limits.entities, settings.limits.variables)


@contextmanager
def spooled(
    file: Path, settings: Settings, check: Callable[[pl.DataFrame], Checked], output: Path | None = None
) -> Iterator[Spool]:
    """The whole file is read before any work starts, so that one refused half way has had no effect."""
    left_out: Counter[str] = Counter()
    first: list[dict[str, Any]] = []

    def usable(decoded: pl.DataFrame) -> pl.DataFrame:
        refuse_undated_issues(decoded, settings)
        checked = check(decoded)
        left_out.update(count_reasons(checked.rejected) + checked.skipped)
        reasons = checked.rejected.filter(~pl.col("reason").is_in([row["reason"] for row in first]))
        first.extend(reasons.unique("reason", keep="first", maintain_order=True).rows(named=True))
        return checked.readings.select(*READINGS, *NOTES)

    folder = output and nearest_folder(output)
    with Spool(folder, map(usable, read_readings(file, settings.dialect()))) as spool:
        if left_out:
            where = "".join(f" Row {row['row']} of {row['file']} {printable(advice_for(row), 1000)}." for row in first)
            console.print(f"Rows left out: {listed(left_out)}.{where}")
        if len(spool) and output:
            for doubt in review(spool.readings().head(REVIEWED_ROWS).collect(), settings):
                console.print(f"Check: {printable(doubt, 1000)}.")
        yield spool


def refuse_undated_issues(decoded: pl.DataFrame, settings: Settings) -> None:
    if settings.known_ahead:
        undated = decoded.filter(
            pl.col("known_at").is_null(), pl.col("reason").is_null(), pl.col("value").is_not_null()
        )
        ahead = [name for name in undated["variable"].unique() if settings.variable(name) in settings.known_ahead]
        if ahead:
            row = undated.filter(pl.col("variable").is_in(ahead)).row(0, named=True)
            raise UsageError(
                f"{row['file']}: row {row['row']} gives {row['variable']}, which is known ahead, with no known_at. A "
                "forecast could then use it before it was issued. Add a known_at column with each one's time of issue, "
                "or name yours in input.known_at"
            )


def time_option(option: str, text: str, settings: Settings) -> int:
    try:
        return one_time(text, settings.input.timezone)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def nearest_folder(output: Path) -> Path:
    """The output's, or the one that it will be made in. It is tried before long work, so that it costs none of it."""
    folder = next(path for path in (output, *output.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {output}: {error.strerror}") from None
    return folder


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} as {reason}" for reason, count in counts.most_common()) or "none"
