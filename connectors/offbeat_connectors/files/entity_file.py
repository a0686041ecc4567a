"""Follows the entity table's file as it changes.

A file that is still being written can look like a whole table with fewer rows, or with a shorter last value. So new and
changed rows count at once, but a row that has gone, or a last row with no line end, counts only once it has stayed so.
"""

import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import polars as pl

from offbeat_connectors.dialect import Dialect
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.entities import THRESHOLD, read_entities
from offbeat_connectors.files.opening import DELIMITED, explained

log = logging.getLogger("offbeat")
SETTLED_SECONDS = 1.0  # since its last change, before which the file is not read
GRACE_SECONDS = 30.0  # for which a row that may have been cut off stays as it was


class _Stamp(NamedTuple):
    modified: float
    size: int
    inode: int


class EntityFile:
    """`rows` are those in force. If the file has become faulty, the log says why, and they stay as they were."""

    def __init__(self, path: Path, dialect: Dialect, most: int, rules: Collection[str] = ()) -> None:
        self._path = path
        self._dialect = dialect
        self._most = most
        self._rules = tuple(rules)
        self._stamp = _stamp(path)
        self._stale = False  # it must be read again, even if it has not changed
        self._listed = read_entities(path, dialect, most, rules)  # as the file has them
        self._unfinished: list[str] = []  # the last row's entity, if its line has no end
        self._doubted: dict[str, float] = {}  # since when, by entity
        self.rows = self._listed
        self.faulty = False

    def use_rules(self, rules: Collection[str]) -> None:
        """Has the next refresh read the file for these rules' columns. A rule that has gone may leave its column."""
        left = [rule for rule in self._rules if rule not in rules and THRESHOLD + rule in self.rows.columns]
        for rule in left:
            log.warning("%s has a column %s with no rule; remove it before a restart", self._path, THRESHOLD + rule)
        self._rules = (*rules, *left)
        self._stale = True

    def is_fresh(self) -> bool:
        """Returns whether the file changed so lately that it may not be whole yet."""
        return self._stamp is not None and abs(time.time() - self._stamp.modified) < GRACE_SECONDS

    def is_settling(self) -> bool:
        """Returns whether the file has a change that is too new to be read."""
        stamp = _stamp(self._path)
        return stamp is not None and stamp != self._stamp and abs(time.time() - stamp.modified) < SETTLED_SECONDS

    def resume_from(self, rows: pl.DataFrame) -> None:
        """Treats the file as a change to these rows, which were in force before this process started."""
        self.rows = rows
        self._stale = False
        self._read()
        self._take_listed()

    def refresh(self) -> bool:
        """Reads the file if it has changed, and returns whether `rows` did."""
        if self.is_settling():
            return False
        before = self.rows
        if self._stale or _stamp(self._path) != self._stamp:
            self._stale = False
            self._read()
        elif not self._doubted or time.monotonic() - min(self._doubted.values()) < GRACE_SECONDS:
            return False
        self._take_listed()
        return not self.rows.equals(before)

    def _read(self) -> None:
        self._stamp = _stamp(self._path)
        try:
            self._listed = read_entities(self._path, self._dialect, self._most, self._rules)
            whole = self._ends_a_line() and _stamp(self._path) == self._stamp
        except ConnectorError as error:
            log.error("%s. The entity table stays as it was.", error)
            self._listed = self.rows
            self._unfinished = []
            self.faulty = True
        else:
            self._unfinished = [] if whole else self._listed["entity"].tail(1).to_list()
            self.faulty = False

    def _ends_a_line(self) -> bool:
        """Returns True too for a workbook, Parquet or a compressed file, none of which can be read if it is cut."""
        if self._path.suffix.lower() not in DELIMITED:
            return True
        with explained(self._path, self._dialect), self._path.open("rb") as file:
            file.seek(max(self._path.stat().st_size - 4, 0))
            return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 pads a character with zeros

    def _take_listed(self) -> None:
        """Puts the file's rows in force, but for the entities that are still in doubt."""
        now = time.monotonic()
        missing = self.rows.join(self._listed, "entity", "anti")["entity"].to_list()
        if newly_missing := len(set(missing) - self._doubted.keys()):
            log.info("%d rows have left the entity table, and are kept for %g seconds", newly_missing, GRACE_SECONDS)
        since = {entity: self._doubted.get(entity, now) for entity in (*missing, *self._unfinished)}
        self._doubted = {entity: began for entity, began in since.items() if now - began < GRACE_SECONDS}
        self._unfinished = [entity for entity in self._unfinished if entity in self._doubted]
        if not self._doubted:
            self.rows = self._listed
            return
        in_doubt = pl.col("entity").is_in(list(self._doubted))
        certain = _without_blank_columns(self._listed.filter(~in_doubt))
        kept = _without_blank_columns(self.rows.filter(in_doubt))
        # Part of a column can look like numbers where the whole is text. Then all of the file waits.
        if all(kept.schema.get(name, kind) == kind for name, kind in certain.schema.items()):
            self.rows = pl.concat([certain, kept], how="diagonal")


def _without_blank_columns(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select(column for column in rows if column.name == "entity" or column.count())


def _stamp(path: Path) -> _Stamp | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return _Stamp(found.st_mtime, found.st_size, found.st_ino)
