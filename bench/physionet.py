"""PhysioNet/CinC Challenge 2012, read from the files that its publisher ships."""

import sys
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl

SETS = ("set-a", "set-b", "set-c")
HEADER = "Time,Parameter,Value"


def _records(source: Path, name: str) -> Iterator[tuple[str, bytes]]:
    if (source / name).is_dir():
        yield from ((path.name, path.read_bytes()) for path in (source / name).iterdir() if path.is_file())
    elif (path := source / f"{name}.tar.gz").is_file():
        with tarfile.open(path) as archive:
            yield from ((member.name, archive.extractfile(member).read()) for member in archive if member.isfile())
    elif (path := source / f"{name}.zip").is_file():
        with zipfile.ZipFile(path) as archive:
            yield from ((member, archive.read(member)) for member in archive.namelist())
    else:
        sys.exit(f"{source} has no {name}: expected {name}.tar.gz, {name}.zip or a folder named {name}")


def read(source: Path) -> pl.DataFrame:
    """Every line but the record's id: entity, time (minutes from admission), variable and value.

    `source` is a folder with the three sets, packed or not, or a Parquet file with those columns. Stays are in order
    of id, and each keeps its lines in order.
    """
    if source.is_file():
        return pl.read_parquet(source, columns=["entity", "time", "variable", "value"])
    lines = []
    for name in SETS:
        for member, content in _records(source, name):
            if (file := Path(member)).suffix == ".txt" and file.stem.isdigit():
                header, *rows = content.decode("utf-8-sig").strip().splitlines() or [""]
                if header.strip() != HEADER:
                    sys.exit(f'{name}/{file.name} does not start with "{HEADER}"')
                lines.append(pl.DataFrame({"entity": file.stem, "line": pl.Series(rows, dtype=pl.String)}))
    if not lines:
        sys.exit(f"{source} has no record files, such as set-a/132539.txt")
    fields = pl.col("line").str.extract_groups(r"^(?<hour>\d+):(?<minute>\d\d),(?<variable>[^,]*),(?<value>[^,]+)$")
    table = (
        pl.concat(lines)
        .with_columns(pl.col("line").str.strip_chars())
        .filter(pl.col("line") != "")
        .with_columns(fields.struct.unnest())
        .with_columns(pl.col("hour", "minute", "value").cast(pl.Float64, strict=False))
    )
    if len(broken := table.filter(pl.col("value").is_null())):
        sys.exit(f'record {broken["entity"][0]} has a line that is not "HH:MM,name,number": {broken["line"][0]}')
    return (
        table.filter(pl.col("variable") != "RecordID")
        .select("entity", (60 * pl.col("hour") + pl.col("minute")).alias("time"), "variable", "value")
        .sort("entity", "time", maintain_order=True)
    )
