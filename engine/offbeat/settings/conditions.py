"""A rule's `where`: SQL about an entity's row of the entity table, and its place.

Polars' SQL can read files, so it never sees the user's text. It is given a copy made of known words, constants and
operators, in which each column is numbered.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

PLACE_COLUMNS = ("entity", "ward", "bed")  # which an entity has with no table
_TEXT_COLUMNS = (*PLACE_COLUMNS, "label")
_KEYWORDS = frozenset({"and", "between", "false", "ilike", "in", "is", "like", "not", "null", "or", "true"})
_FUNCTIONS = frozenset({"coalesce", "lower", "upper"})
_TOKEN = re.compile(
    r"""(?P<constant>'(?:[^'\\]|'')*'|(?:[0-9]+\.?[0-9]*|\.[0-9]+))|"(?P<quoted>(?:[^"]|"")+)"|"""
    r"(?P<word>[^\W\d]\w*)(?P<called>(?=\s*\())?|(?P<sign><=|>=|<>|!=|[-(),<>=])|(?P<other>\S)"
)


@dataclass(frozen=True)
class Condition:
    columns: tuple[str, ...]  # in lower case; `sql` calls them c0, c1 and so on
    sql: str

    def holds(self, columns: Sequence["pl.Series"]) -> list[bool]:
        """Says of each entity whether it is true. Raises ValueError if it does not fit the columns' types."""
        import polars as pl  # which takes a moment that settings with no condition should not wait for

        rows = pl.DataFrame({f"c{place}": column for place, column in enumerate(columns)})
        try:
            found = rows.with_columns(found=pl.sql_expr(self.sql))["found"]
        except pl.exceptions.PolarsError:
            raise ValueError("it compares text with a number; put text in single quotes, as in bed = '5'") from None
        if found.dtype != pl.Boolean:
            raise ValueError("it is not a comparison; write it as in ward = 'ICU'")
        return found.fill_null(False).to_list()


@lru_cache(256)
def parse_condition(text: str) -> Condition:
    """Raises ValueError with the cause."""
    columns: dict[str, str] = {}
    tokens = []
    for token in _TOKEN.finditer(text):
        word = (token["word"] or "").lower()
        if token["other"]:
            raise ValueError(f"{token[0]} is not understood; put text in plain single quotes, as in ward = 'ICU'")
        if word in _KEYWORDS or (word in _FUNCTIONS and token["called"] is not None):
            tokens.append(word)
        elif token["called"] is not None:
            raise ValueError(f"there is no function {token[0]}; there are {', '.join(sorted(_FUNCTIONS))}")
        elif word or token["quoted"]:
            name = word or token["quoted"].replace('""', '"').lower()
            tokens.append(columns.setdefault(name, f"c{len(columns)}"))
        else:
            tokens.append(token[0])
    if not columns:
        raise ValueError("it names no column; write it as in ward = 'ICU'")
    condition = Condition(tuple(columns), f"({' '.join(tokens)})")
    _check(condition)
    return condition


def _check(condition: Condition) -> None:
    import polars as pl

    depth = 0
    for sign in re.sub("'[^']*'", "", condition.sql[1:-1]):
        depth += (sign == "(") - (sign == ")")
        if depth < 0:
            raise ValueError("it closes a parenthesis that is not open")
    try:
        pl.sql_expr(condition.sql)
    except pl.exceptions.PolarsError:
        raise ValueError("it is not well-formed SQL; write it as in ward = 'ICU' and bed in ('1', '2')") from None
    if set(condition.columns) <= set(_TEXT_COLUMNS):  # the types of the others are known only once the table is read
        condition.holds([pl.Series(["text"])] * len(condition.columns))
