"""From loosely typed columns to a decoded frame: the rules that every format shares."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from offbeat_connectors.cells import read_cells
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.readings import (
    ABSENT_TEXTS,
    CLOSE,
    DECODED,
    MERGE,
    PROVENANCE,
    REOPEN,
    RETRACT,
    SET,
    TIME,
    Fault,
    blank,
    first_reason,
)
from offbeat_connectors.times import EARLIEST, LATEST, read_times

NAMES = ("entity", "variable")
_USUAL_COLUMNS = {"entity": pl.String, "time": TIME, "variable": pl.String, "value": pl.Float64}
_AFTER_UNIT = dict(list(DECODED.items())[DECODED.names().index("unit") + 1 :])
_REST = {"action": DECODED["action"], "unit": DECODED["unit"]} | _AFTER_UNIT


def from_frame(table: pl.DataFrame, timezone: str | None) -> pl.DataFrame:
    """A DECODED frame from entity, time, variable and value, and any of unit, known_at and the fields of events."""
    return from_table(table, Dialect(timezone=timezone))


def from_table(table: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """As `from_frame`, and it may have a `reason`."""
    if len(table) <= 1000 and dialect.words_alone_missing and (usual := _usual_table(table)) is not None:
        return usual
    flags = {"retract": RETRACT, "close": CLOSE, "reopen": REOPEN}
    optional = dict.fromkeys(flags, pl.lit(False)) | dict.fromkeys(
        ("reason", "unit", "merge_into"), pl.lit(None, pl.String)
    )
    table = table.with_columns(**{name: default for name, default in optional.items() if name not in table.columns})
    target = as_names(table["merge_into"]).str.strip_chars()
    target = target.set(target.str.to_lowercase().is_in(ABSENT_TEXTS), None) if target.count() else target
    table = table.with_columns(as_names(table["entity"]), as_names(table["variable"]), detail=target)
    given = {
        action: pl.col(name).cast(pl.String).str.strip_chars().str.to_lowercase().is_in(["true", "1"]).fill_null(False)
        for name, action in flags.items()
    } | {MERGE: pl.col("detail").is_not_null()}
    if table["value"].dtype == pl.String:
        values = {"value": pl.lit(None, pl.Float64), "text": pl.col("value")}
    else:
        values = {"value": pl.col("value").cast(pl.Float64), "text": pl.lit(None, pl.String)}
    action = pl.coalesce(*(pl.when(chosen).then(action) for action, chosen in given.items()), SET)
    reason = pl.col("reason").fill_null(first_reason([(pl.sum_horizontal(given.values()) > 1, Fault.BAD_FIELD)]))
    return to_decoded(table.with_columns(action=action, reason=reason, **values), dialect)


def _usual_table(table: pl.DataFrame) -> pl.DataFrame | None:
    """If it has only the four columns, with their own types, and nothing to mend or refuse."""
    columns = {column.name: column for column in table.get_columns()}
    if {name: own.dtype for name, own in columns.items() if not own.has_nulls()} != _USUAL_COLUMNS or len(columns) > 4:
        return None
    entities, variables = (usual_names(columns[name].to_list()) for name in NAMES)
    times = columns["time"].cast(pl.Int64).to_numpy()
    if not (all(entities) and all(variables) and ((times >= EARLIEST) & (times <= LATEST)).all()):
        return None
    return usual_rows(entities, times, variables, columns["value"])


def usual_names(names: list[str]) -> list[str]:
    """As `to_decoded` would have them."""
    if (whole := "".join(names)).isascii() and whole.isprintable():
        return list(map(str.strip, names)) if " " in whole else names
    return tidy_names(pl.Series(names, dtype=pl.String)).str.strip_chars().to_list()


def usual_rows(
    entities: list[str],
    micros: NDArray[np.int64],
    variables: list[str],
    values: pl.Series,
    units: pl.Series | None = None,
    *more: pl.Series,
) -> pl.DataFrame:
    """A DECODED frame of sound readings, and then any more columns."""
    action, no_unit, *rest = blank(_REST, len(values))
    names = pl.Series("entity", entities, pl.String), pl.Series("variable", variables, pl.String)
    time = pl.Series("time", micros).cast(TIME)
    return pl.DataFrame([names[0], time, names[1], values, action, no_unit if units is None else units, *rest, *more])


def as_names(column: pl.Series) -> pl.Series:
    """pandas keeps whole numbers as floats if one is missing, and databases export them as decimals. 17.0 is "17"."""
    text = (column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)
    return text.str.replace(r"\.0+$", "") if column.dtype.is_numeric() else text


def tidy_names(names: pl.Series) -> pl.Series:
    """Names that look the same are the same: a no-break space is a space, and an accent has one encoding."""
    if names.str.len_bytes().sum() == names.str.len_chars().sum():
        return names
    spaced = names.str.replace_all(r"\p{Zs}", " ").str.replace_all("[\u200b\u200e\u200f\u2060\ufeff]", "")
    return spaced.str.normalize("NFC").str.strip_chars()


def stated_unit(text: pl.Expr) -> pl.Expr:
    text = text.str.strip_chars()
    return pl.when(~text.str.to_lowercase().is_in([*ABSENT_TEXTS, '""'])).then(text)


def to_decoded(raw: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """`raw` has entity, time, variable, value, text, unit, action, and a reason where one is already known.

    A reading that came as a number is in `value`, and one that came as text is in `text`. Where it has `micros`, those
    times stand in for `time`.
    """
    times = read_times(raw["time"], dialect)
    if "micros" in raw.columns and raw["micros"].null_count() < len(raw):
        exact = read_times(raw["micros"].cast(TIME), dialect)
        times = pl.DataFrame([a.zip_with(raw["micros"].is_not_null(), b) for a, b in zip(exact, times, strict=True)])
    raw = _read_known_at(raw, dialect)
    raw = _read_text(raw.with_columns(tidy_names(raw[name].cast(pl.String)) for name in NAMES), dialect)
    raw = _read_targets(raw)
    entity, variable = (pl.col(name).str.strip_chars() for name in NAMES)
    event, is_set, text = pl.col("action") >= CLOSE, pl.col("action") == SET, pl.col("text")
    text = text.str.replace(",", ".") if dialect.decimal == "," else text
    value = pl.col("value").fill_null(text.cast(pl.Float64, strict=False))
    codes = [code for code in dialect.missing if not isinstance(code, str)]
    reason = first_reason(
        [
            ((entity.fill_null("") == "") | (~event & (variable.fill_null("") == "")), Fault.MISSING_FIELD),
            (is_set & value.is_null() & text.is_not_null(), Fault.BAD_VALUE),
        ]
    )
    decoded = raw.with_columns(times["time"], times["second_time"], time_reason=times["reason"]).select(
        entity=entity,
        time="time",
        variable=pl.when(~event).then(variable),
        value=pl.when(is_set & ~value.is_in(codes) if codes else is_set).then(value),
        action="action",
        unit=stated_unit(pl.col("unit").cast(pl.String)),
        **{name: pl.col(name) if name in raw.columns else None for name in PROVENANCE},
        ambiguous=pl.col("second_time").is_not_null(),
        second_time="second_time",
        received="received" if "known_at" in raw.columns else None,
        reason=pl.coalesce("reason", reason, "time_reason"),
    )
    return decoded.cast(DECODED)


def _read_targets(raw: pl.DataFrame) -> pl.DataFrame:
    """The entity that a merge names is spelt as any other."""
    if "detail" not in raw.columns or not (merges := raw["action"] == MERGE).any():
        return raw
    targets = tidy_names(raw["detail"]).str.strip_chars()
    wrong = merges & ((targets == "") | (targets == raw["entity"].str.strip_chars()))
    reason = pl.col("reason").fill_null(first_reason([(pl.lit(wrong), Fault.BAD_FIELD)]))
    return raw.with_columns(detail=targets.zip_with(merges, raw["detail"]), reason=reason)


def _read_known_at(raw: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """A blank is no fault, and any other that is no time is."""
    if "known_at" not in raw.columns or not (given := raw["known_at"]).count():
        return raw.drop("known_at", strict=False)
    if given.dtype == pl.String:
        given = given.set(given.str.strip_chars().str.to_lowercase().is_in([*ABSENT_TEXTS, "nat", "nan"]), None)
    known = read_times(given.fill_nan(None) if given.dtype.is_float() else given, dialect)
    fault = known["reason"].replace(str(Fault.MISSING_FIELD), None)
    received = known["time"].set(known["second_time"].is_not_null(), None)
    return raw.with_columns(known_at=known["time"], received=received, reason=raw["reason"].fill_null(fault))


def _read_text(raw: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    text = raw["text"]
    if not dialect.cell and text.cast(pl.Float64, strict=False).null_count() == text.null_count():
        return raw
    cells = read_cells(text, raw["variable"], dialect)
    return raw.with_columns(cells["text"], cells["unit"].fill_null(raw["unit"].cast(pl.String)))
