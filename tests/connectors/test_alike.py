import polars as pl
import pytest

from offbeat_connectors.dialect import Dialect
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files import alike
from offbeat_connectors.files.reading import read_readings

LONG, WIDE = "entity;time;variable;value\n", "time;HR;MAP\n"
T = [f"2026-03-01T0{hour}:00:00Z" for hour in range(4)]
USUAL = {LONG: f"a;{T[0]};HR;80.5\na;{T[1]};MAP;\na;{T[2]};HR;70\n", WIDE: f"{T[0]};80.5;70\n{T[1]};;71\n"}


def outcome(folder, dialect):
    try:
        frames = list(read_readings(folder, dialect))
    except ConnectorError as error:
        return 0, str(error)
    return len(frames), pl.concat(frames).rows()


@pytest.mark.parametrize(
    ("header", "odd", "together"),
    [
        (LONG, f"b;{T[0]};HR;81", True),
        (WIDE, f"{T[3]};1;2\r\n", True),
        (LONG, f"b;{T[0]};HR;81,5\n", False),
        (LONG, f"b;{T[0]};hr;81\n", False),
        (LONG, f"b;{T[0]};HR;high\n", False),
        (LONG, f"b;{T[0]};HR;81\n\nb;{T[1]};HR;82\n", False),
        (LONG, f'b;{T[0]};HR;81\nb;{T[2]};HR;81\n"b;{T[1]};HR;82\n', False),
        (LONG, "b;2026030101;HR;1\nb;2026030102;HR;2\nb;2026030103;HR;3\n", False),
        (LONG, "b;2026-03-01 01:00;HR;1\n", False),
        (LONG, "", False),
        (WIDE, f"UTC;bpm;kPa\n{T[0]};80;9\n", False),
        (WIDE, f"{T[0]};80;9\n{T[0]};81;10\n", False),
        (WIDE, f"{T[0]};fast;9\n", False),
    ],
)
def test_small_files_give_together_what_they_give_alone(tmp_path, monkeypatch, header, odd, together):
    for number in range(9):
        (tmp_path / f"bed{number}.csv").write_text(header + (odd if number == 4 else USUAL[header]), newline="")
    dialect = Dialect(entity="$file") if header == WIDE else Dialect()
    frames, found = outcome(tmp_path, dialect)
    monkeypatch.setattr(alike, "RUN_FILES", 1)
    assert (frames == 1, found) == (together, outcome(tmp_path, dialect)[1])
