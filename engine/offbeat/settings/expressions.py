"""The SQL of a derived variable.

Polars' SQL can read files and look across rows, so it never sees the user's text. It is given a copy made of known
words, numbers and operators, in which each variable is a numbered column.
"""

import difflib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

_KEYWORDS = "and between case else end false filter in is not null or then true when where"
_TRIGONOMETRY = (
    f"{name}{unit}" for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2") for unit in ("", "d")
)
_FUNCTIONS = "abs cbrt ceil coalesce degrees exp floor greatest if ifnull least ln log10 log2 mod nullif pi pow power"
KEYWORDS, FUNCTIONS = set(_KEYWORDS.split()), {*_FUNCTIONS.split(), "radians", "round", "sign", "sqrt", *_TRIGONOMETRY}
AGGREGATES = {"avg", "count", "first", "last", "max", "median", "min", "quantile_cont", "stddev", "sum", "variance"}
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)|"(?P<quoted>(?:[^"]|"")+)"|"""
    r"(?P<word>[^\W\d]\w*)(?P<called>(?=\s*\())?|(?P<sign><=|>=|<>|!=|[-+*/%(),<>=])|(?P<other>\S)"
)
_HINTS = {
    "^": "write a power as pow(x, 2)",
    "'": 'put a name in double quotes, as in "heart rate"',
    ".": 'put a name with a dot in double quotes, as in "outdoor.temp"',
}


@dataclass(frozen=True)
class Derivation:
    """Times are in microseconds."""

    variable: str
    inputs: tuple[str, ...]  # the variables that `sql` calls c0, c1 and so on
    sql: str
    over: int | None
    max_age: int

    @cached_property
    def expression(self) -> "pl.Expr":
        import polars as pl  # which takes a moment that settings with no expression should not wait for

        return pl.sql_expr(self.sql)

    @property
    def reach(self) -> int:
        """How far back a value can depend on readings."""
        return self.over or self.max_age


def parse(text: str, resolve: Callable[[str], str], *, aggregating: bool) -> tuple[tuple[str, ...], str]:
    """A Derivation's `inputs` and `sql`. Raises ValueError with the cause. `resolve` gives a variable's own name."""
    inputs: dict[str, str] = {}
    tokens = list(_tokens(text, lambda name: inputs.setdefault(resolve(name), f"c{len(inputs)}")))
    if not inputs:
        raise ValueError("it names no variable")
    if (used := AGGREGATES.intersection(tokens)) and not aggregating:
        raise ValueError(f'{min(used)} needs a span, such as over = "24h"; for several variables use least or greatest')
    _try(sql := _written(tokens), len(inputs), aggregating)
    return tuple(inputs), sql


def _tokens(text: str, column: Callable[[str], str]) -> Iterator[str]:
    for token in _TOKEN.finditer(text):
        word = (token["word"] or "").lower()
        if token["other"]:
            raise ValueError(
                f"{token[0]} is not understood; {_HINTS.get(token[0], 'use numbers, names and operators')}"
            )
        if word in ("select", "from", "over"):
            raise ValueError(f"{token[0]} is not allowed: an expression sees only its entity's window")
        if word in KEYWORDS or (token["called"] is not None and word in FUNCTIONS | AGGREGATES):
            yield word
        elif token["called"] is not None:
            nearest = "avg" if word == "mean" else difflib.get_close_matches(word, FUNCTIONS | AGGREGATES, 1, 0)[0]
            raise ValueError(f"there is no function {token[0]}; the nearest is {nearest}")
        elif word or token["quoted"]:
            yield column(token["word"] or token["quoted"].replace('""', '"'))
        else:
            yield token[0]


def _written(tokens: list[str]) -> str:
    """Returns the SQL that Polars is given. Each pair of parentheses becomes one item of those around it."""
    nested: list[list[str]] = [[]]
    for token in tokens:
        if token == "(":
            nested.append([])
        elif token != ")":
            nested[-1].append(token)
        elif len(nested) > 1:
            items = nested.pop()
            function = nested[-1][-1] if nested[-1] else ""
            digits = items[-2:] if function == "round" and items[-2:-1] == [","] else []  # which must stay whole
            inner = f"({' '.join(_in_floats(items[: len(items) - len(digits)]) + digits)})"
            if function in ("first", "last"):  # a span has rows for times at which their variable has no reading
                inner = f"{inner} filter (where {inner} is not null)"
            if len(inner) > 20_000:
                raise ValueError("it nests first and last too deeply")
            nested[-1].append(inner)
        else:
            raise ValueError("it closes a parenthesis that is not open")
    if len(nested) > 1:
        raise ValueError("it leaves a parenthesis open")
    return f"({' '.join(_in_floats(nested[0]))})"


def _in_floats(items: list[str]) -> list[str]:
    """Keeps arithmetic in floats. Polars would take 1.0 for a decimal, and counts and sums of truths for unsigned."""
    written = []
    call_ends = -1
    for place, item in enumerate(items):
        if item in ("count", "sum"):
            call_ends = place + (3 if items[place + 2 : place + 3] == ["filter"] else 1)
            written.append(f"cast({item}")
        elif place == call_ends:
            written.append(f"{item} as double)")
        elif item[0] in "0123456789." and "e" not in item.lower():
            written.append(f"{item}e0")
        elif item in ("+", "-") and place and items[place - 1].endswith((")", "end", "true", "false")):
            written.append(f"+ 0e0 {item}")
        else:
            written.append(item)
    return written


@lru_cache(256)
def _try(sql: str, columns: int, aggregating: bool) -> None:
    import polars as pl

    rows = pl.DataFrame({"time": [1, 2]} | {f"c{place}": [1.0, 2.0] for place in range(columns)})
    try:
        expression = pl.sql_expr(sql)
    except pl.exceptions.PolarsError as error:
        cause = "" if "unable to parse" in str(error) else f" ({str(error).splitlines()[0].partition(': `')[0]})"
        raise ValueError(f"it is not well-formed SQL{cause}; check its operators and arguments") from None
    try:
        found = rows.rolling("time", period="2i").agg(out=expression) if aggregating else rows.select(out=expression)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"it cannot be worked out: {str(error).splitlines()[0]}") from None
    if found["out"].dtype.is_nested():
        raise ValueError("with `over`, each variable must be inside a function such as sum, avg or last")
