"""Lines of text as rows of cells. A line that cannot be read costs only itself."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from offbeat_connectors.dialect import Dialect
from offbeat_connectors.files.header import SEARCH_ROWS, Cells, Header, find_header
from offbeat_connectors.readings import Fault

LONGEST_LINE = 2**20  # characters
SPACES = " "  # as a separator, any run of spaces and tabs
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
Numbered = tuple[int, Cells, str | None]  # its first line, counted from 1; and its fault, if any


def split(lines: Iterator[str], wanted: Sequence[str], dialect: Dialect) -> tuple[Header, Iterator[Numbered]]:
    """The separator is the one that gives the best header. Spaces are the last resort, since any prose has them."""
    top = list(islice(lines, SEARCH_ROWS + (dialect.header_line or 0)))

    def header_by(separator: str) -> Header:
        rows = [_alone(line, separator) for line in top]
        return find_header(
            [row[1:] if separator == SPACES and row[:1] == ["#"] else row for row in rows], wanted, dialect
        )

    headers = {separator: header_by(separator) for separator in dialect.separator or ",;\t|"}
    separator = max(headers, key=lambda separator: headers[separator].fit)
    if not dialect.separator and (spaced := header_by(SPACES)).fit[1] and spaced.fit[:2] > headers[separator].fit[:2]:
        named, fits, _ = headers[separator].fit
        if not fits or (separator == "\t" and not named):
            separator, headers[SPACES] = SPACES, spaced
    header = headers[separator]
    rest = chain(top[header.end :], lines)
    return header, _rows(map(_spaced, rest) if separator == SPACES else rest, separator, header)


def _spaced(line: str) -> str:
    return line.replace("\t", " ").strip()


def _alone(line: str, separator: str) -> Cells:
    text = (_spaced(line) if separator == SPACES else line)[: csv.field_size_limit()]
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])


def _rows(lines: Iterable[str], separator: str, header: Header) -> Iterator[Numbered]:
    """A quoted cell may span lines.

    If that leads nowhere, its first line is the bad one, and the rest are read again.
    """
    source, again, taken, number = iter(lines), deque[str](), list[str](), header.end + 1

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                if len(taken) > 1 and len(cells) < len(header.names):
                    raise csv.Error
                line = taken[0] if len(taken) == 1 else "".join(taken)
                if len(line) > LONGEST_LINE:
                    yield number, [], Fault.TOO_LARGE
                elif ("\0" in line or not line.isascii()) and NOT_TEXT.search(line):
                    yield number, [], Fault.BAD_TEXT
                else:
                    yield number, cells, None
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            large = len(taken[0]) > csv.field_size_limit()
            yield number, [], Fault.BAD_TEXT if "\0" in taken[0] else Fault.TOO_LARGE if large else Fault.BAD_QUOTE
            again.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()
