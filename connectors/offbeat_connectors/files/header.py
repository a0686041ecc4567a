"""Finds a table's header among its first rows: under a title or comments, on one row or several, above its units."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile, zip_longest

from offbeat_connectors.dialect import Dialect, folded, without_zone

SEARCH_ROWS = 200
MAX_NOTE_ROWS = 3  # between the names and the data, such as units and kinds of averaging
Cells = list[str]
# A number, or anything with a date or a time in it. "W/m2" and "10^9/L" are not.
_DATUM = re.compile(r"^[+-]?[\d.,]*\d$|\d[:/-]\d+[:/ -]|\d:\d\d$|\d{4}")


@dataclass(frozen=True)
class Header:
    names: Cells  # which may repeat, or be empty
    units: Cells  # as the row under the names gives them, if that is what it holds
    rows: list[Cells]  # all that it takes up, by which a copy further down is known
    end: int  # how many rows of the file lie above the data
    fit: tuple[int, bool, int]  # wanted names, whether the data are as wide, and words: the more the better


def find_header(rows: Sequence[Cells], wanted: Sequence[str], dialect: Dialect) -> Header:
    """The row with the most `wanted` names; or else the wordiest of those that are as wide as the data."""
    rows, keys = [[cell.strip() for cell in row] for row in rows] or [[]], {folded(without_zone(n)) for n in wanted}
    widths = Counter(width for row in rows if _is_data(row) for width in {len(row), len(_filled(row))} if width > 1)
    usual = {width for width, count in widths.items() if count == max(widths.values())}

    def fit(row: Cells) -> tuple[int, bool, int]:
        words = {cell for cell in row if cell.lstrip("#% ")[:1].isalpha()}
        named = {folded(without_zone(cell)) for cell in row if cell} & keys
        return len(named), not usual.isdisjoint({len(row), len(_filled(row))}), len(words)

    if dialect.columns and not dialect.header_line:
        top = len(list(takewhile(lambda row: not _is_data(row), rows)))
        return Header(list(dialect.columns), [], [], top, fit(list(dialect.columns)))
    first = dialect.header_line - 1 if dialect.header_line else max(range(len(rows)), key=lambda at: fit(rows[at]))
    own, below = rows[first] if first < len(rows) else [], rows[first + 1 : first + 1 + MAX_NOTE_ROWS]
    first, last = _span(rows, first, dialect) if own else (first, first)
    names = list(dialect.columns) or _joined(rows[first : last + 1])
    below = [] if dialect.wordy else rows[last + 1 : last + 1 + MAX_NOTE_ROWS]
    notes = list(takewhile(lambda row: len(row) > 1 and not _is_data(row) and "".join(row), below))
    units = [unit.strip("[]()#") for unit in notes[0]] if notes else []
    return Header(names, units, [*rows[first : last + 1], *notes], last + 1 + len(notes), fit(own))


def _span(rows: list[Cells], place: int, dialect: Dialect) -> tuple[int, int]:
    """The first and last rows of names. One row is too few if names repeat in it and a neighbour tells them apart."""
    if count := dialect.header_lines:
        first = place if dialect.header_line else max(place - count + 1, 0)
        return first, first + count - 1
    for first, last in ((place - 1, place), (place, place + 1)):
        both = rows[max(first, 0) : last + 1]
        if len(both) < 2 or any(map(_is_data, both)) or min(sum(map(bool, row)) for row in both) < 2:
            continue
        gaps = first == place and any(not a and b for a, b in zip_longest(*both) if b) and bool(both[0][0])
        if (_repeats(rows[place]) or gaps) and not _repeats(_joined(both)):
            return first, last
    return place, place


def _joined(rows: Sequence[Cells]) -> Cells:
    """A spreadsheet's merged cell has its text in its first column alone, and covers the rest if they need it."""

    def join(rows: Sequence[Cells]) -> Cells:
        return [" ".join(filter(None, column)) for column in zip_longest(*rows, fillvalue="")]

    if len(rows) < 2 or not _repeats(names := join(rows)):
        return join(rows)
    padded = (row + [""] * (len(names) - len(row)) for row in rows[:-1])
    spread = [list(accumulate(row, _or_left)) for row in padded]
    return [name if own else "" for name, own in zip(join([*spread, rows[-1]]), names, strict=True)]


def _or_left(left: str, cell: str) -> str:
    return cell or left


def _repeats(names: Cells) -> bool:
    return len(set(filter(None, names))) < sum(map(bool, names))


def _filled(row: Cells) -> Cells:
    return row[: max((place + 1 for place, cell in enumerate(row) if cell), default=0)]


def _is_data(row: Cells) -> bool:
    return any(_DATUM.search(cell[:100]) for cell in row)
