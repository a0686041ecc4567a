"""A table as CSV, JSON Lines or Parquet."""

from pathlib import Path

import polars as pl

from offbeat_connectors.times import write_times

FORMS = (".csv", ".jsonl", ".parquet")
_FORMULA = r"^([\s]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n'])"  # with the full-width signs, which Excel takes too


def write_table(table: pl.LazyFrame, form: str, path: Path) -> None:
    """In CSV, text that a spreadsheet would run as a formula gets an apostrophe before it, as does an apostrophe."""
    if form == ".parquet":
        table.sink_parquet(path)
        return
    times = [write_times(pl.col(name)) for name, kind in table.collect_schema().items() if kind == pl.Datetime]
    if form == ".jsonl":
        table.with_columns(times).sink_ndjson(path)
    else:  # with a byte-order mark, or Excel would not read it as UTF-8
        table.with_columns(pl.col(pl.String).str.replace(_FORMULA, "'$1")).with_columns(times).sink_csv(
            path, include_bom=True
        )
