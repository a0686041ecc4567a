"""Decimal commas and thousands separators, which only a whole file can tell apart."""

from pathlib import Path

import polars as pl

from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.errors import ConnectorError

_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}({}\d{{3}})+({}\d*)?$"
_FLAGGED, _PADDED = r"^[+-]?\d{4,},\w$", r"^[+-]?0\d{3}"  # as NOAA writes 6.4 with the quality 1: +0064,1


class Numbers:
    """Of one file, in order."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self._path, self._dialect, self._decimal = path, dialect, dialect.decimal

    def plain(self, text: pl.Series, rows: pl.Series, name: str = "") -> pl.Series:
        """Text that a plain cast reads rightly."""
        commas = text.str.contains(r"^[+-]?[\d.]*\d,\d[\d,.]*([eE][+-]?\d+)?$")
        if commas.any() and not self._dialect.cell.get(folded(name), self._dialect.cell.get("")):
            self._refuse_flags(text.filter(commas), rows.filter(commas)[0])
        if not self._dialect.decimal:
            self._infer(text, commas, rows)
        grouping, decimal = (r"\.", ",") if self._decimal == "," else (",", r"\.")
        grouped = text.str.contains(_THOUSANDS.format(grouping, decimal))
        text = text.str.replace_all(grouping, "").zip_with(grouped, text)
        return text.str.replace(",", ".") if self._decimal == "," else text

    def _refuse_flags(self, text: pl.Series, row: int) -> None:
        if text.str.contains(_FLAGGED).all() and text.str.contains(_PADDED).any():
            raise ConnectorError(
                f"{self._path}: row {row} has a cell that looks like a padded number, a comma and a quality flag; "
                r"""input.cell = '([+-]?\d+),\w' takes the number, and sent_in, as in { TMP = "0.1 °C" }, """
                "gives its scale if it is in tenths"
            )

    def _infer(self, text: pl.Series, commas: pl.Series, rows: pl.Series) -> None:
        """ "1,5" can only be a decimal comma. "1,234" could be either, and so could any mix of commas and points."""
        points = text.str.contains(r"\d\.\d")
        if (
            commas.any()
            and not self._decimal
            and not text.filter(commas).str.contains(_THOUSANDS.format(",", "x")).all()
        ):
            self._decimal = ","
        if (commas.any() and self._decimal != ",") or (points.any() and self._decimal == ","):
            raise ConnectorError(
                f"{self._path}: row {rows.filter(commas if commas.any() else points)[0]} has a number in which a comma "
                'or a point could mark decimals or thousands; set input.decimal to "," or "."'
            )
        self._decimal = "." if points.any() else self._decimal
