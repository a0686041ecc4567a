"""Values that come as text: with a unit or a flag, as a compass point, or as a word for no value."""

import re
from functools import lru_cache

import polars as pl

from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.readings import ABSENT_TEXTS

# In lower case. Weather archives write M or MM for missing, T for a trace too small to measure, and VRB for a wind with
# no one direction. Home Assistant writes unavailable and unknown.
_NO_VALUE = {*ABSENT_TEXTS, "nan", "m", "mm", "t", "trace", "vrb", "calm", "unavailable", "unknown", "missing"}
_RUBBED_OUT = r"^(?:[-*/?_]+(?:[.,][-*/]+)?|#[a-z/0]+[!?])$"  # such as --.-, //// and a spreadsheet's #DIV/0!
_POINTS = ["n", "nne", "ne", "ene", "e", "ese", "se", "sse", "s", "ssw", "sw", "wsw", "w", "wnw", "nw", "nnw"]
_BEARINGS = {point: str(22.5 * place) for place, point in enumerate(_POINTS)}
_BEARINGS |= {word: _BEARINGS[word[0]] for word in ("north", "east", "south", "west")}
_DIRECTION = re.compile(r"dir|bearing|heading|drct|^wind$|^wd$")
# Only what is surely a unit. Other letters may be a flag, or a dashboard's K for thousands.
_UNITS = (
    r"[°º] ?[CF]?|%[A-Z]{0,2}|[CF]|deg ?[CF]?|[a-zA-Zμ]{0,5}[23]?(?:/[a-zA-Zμ]{1,4}[23]?)+"
    r"|[kmhμcM]?(?:Pa|bar|V|A|W|Wh|Hz|m|g)|m[lL]|mb|(?:mm|in) ?Hg|in|ft|mi|mph|kph|kmh|kn|kts?|knots|lbs?"
    r"|[br]pm|pp[mb]|lx|lux|dBm?|psi"
)
_WITH_UNIT = rf"^(?P<value>[+-]?[\d.,]*\d) ?(?P<unit>{_UNITS})$"
# With an accountant's (2.5) and 2.5-, which are then refused as values, and not passed over as words.
_NUMBER = r"^[(+-]?[\d.,]*\d\.?([eE][+-]?\d+)?[)-]?$"


def read_cells(text: pl.Series, variable: pl.Series, dialect: Dialect) -> pl.DataFrame:
    """`text`, cut down to its number, or null if it means no value; and the `unit` that it stated."""
    own, names = _tidy(text), variable.drop_nulls().unique().to_list()
    cells = pl.DataFrame({"text": own, "variable": variable}).with_columns(unit=pl.lit(None, pl.String))
    word, codes = pl.col("text").str.to_lowercase(), _codes(dialect.missing)
    absent = pl.when(~word.is_in(codes) & ~word.str.contains(_RUBBED_OUT)).then("text")
    patterns = {name: dialect.cell.get(folded(name), dialect.cell.get("")) for name in names}
    for pattern in sorted(set(filter(None, patterns.values()))):
        chosen = pl.col("variable").is_in([name for name in names if patterns[name] == pattern])
        cells = _pick(cells.with_columns(absent), pattern, chosen)
    if angles := [name for name in names if is_direction(name, dialect)]:
        bearing = pl.when(pl.col("variable").is_in(angles)).then(word.replace_strict(_BEARINGS, default=None))
        cells = cells.with_columns(text=bearing.fill_null(pl.col("text")))
    return _pick(cells.with_columns(absent), _WITH_UNIT, pl.lit(True)).drop("variable")


def may_be_reading(text: str, name: str, dialect: Dialect) -> bool:
    """Whether `read_cells` may find a number in it, or a code for none."""
    word = text.strip().lower()
    return (
        word in _codes(dialect.missing)
        or (word in _BEARINGS and is_direction(name, dialect))
        or bool(dialect.cell.get(folded(name)) or (dialect.cell.get("") and any(map(str.isdigit, text))))
        or bool(re.match(_WITH_UNIT, text.strip()[:40]))
    )


def is_direction(name: str, dialect: Dialect) -> bool:
    return dialect.known.get(key := folded(name)) in dialect.angles or bool(_DIRECTION.search(key))


def looks_numeric(text: pl.Series) -> pl.Series:
    return text.str.contains(_NUMBER)


@lru_cache(64)
def _codes(missing: tuple[float | str, ...]) -> frozenset[str]:
    return frozenset(_NO_VALUE | {code.strip().lower() for code in missing if isinstance(code, str)})


def _pick(cells: pl.DataFrame, pattern: str, chosen: pl.Expr) -> pl.DataFrame:
    """The number is the group named `value`, or else the first. A cell that does not match is left as it is."""
    groups, whole = re.compile(pattern).groupindex, f"^(?:{pattern})$"
    number = pl.when(chosen).then(pl.col("text").str.extract(whole, groups.get("value", 1)))
    unit = pl.when(chosen).then(pl.col("text").str.extract(whole, groups["unit"])) if "unit" in groups else None
    return cells.with_columns(text=number.fill_null(pl.col("text")), unit=pl.coalesce("unit", unit))


def _tidy(column: pl.Series) -> pl.Series:
    """Spreadsheets also export a true minus sign, and several kinds of space between thousands."""
    text = column.str.replace("º", "°").str.normalize("NFKC").str.strip_chars().str.replace("\N{MINUS SIGN}", "-")
    return text.str.replace_all(" ", "").zip_with(text.str.contains(r"^[+-]?\d{1,3}( \d{3})+([.,]\d*)?$"), text)
