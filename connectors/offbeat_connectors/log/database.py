"""Topics in one SQLite file. Each has one partition. Blocks, and belongs to the thread that opened it."""

import json
import sqlite3
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.log.interface import Outgoing, Record, Topic

FORMAT = 1
FETCH_BYTES = 8 * 2**20
_REWRITTEN = "(rewritten)"  # among the readers' marks
_HELD = "(held)"  # likewise
_SCHEMA = (
    # `written` counts the bytes ever appended, and a record's `position` is its value before that record.
    "CREATE TABLE topics (name TEXT PRIMARY KEY, configs TEXT, first INTEGER, next INTEGER, written INTEGER)",
    "CREATE TABLE records (topic TEXT, offset INT, time INT, position INT, headers TEXT, key BLOB, value BLOB)",
    "CREATE UNIQUE INDEX places ON records (topic, offset)",
    "CREATE TABLE marks (reader TEXT, topic TEXT, offset INTEGER, metadata TEXT, PRIMARY KEY (reader, topic))",
    f"PRAGMA user_version = {FORMAT}",
)


class Database:
    def __init__(self, path: Path, checkpoints: bool = True) -> None:
        """A command beside a worker leaves `checkpoints` to it, since before SQLite 3.51.3 they can race."""
        self._sql = sqlite3.connect(path, timeout=30, isolation_level=None)
        if (version := self._version()) > FORMAT:
            raise ConnectorError(f"{path} has format {version}, newer than this Offbeat; upgrade Offbeat")
        # FULL puts each commit on the disk before it returns. What is trimmed is overwritten.
        for pragma in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "secure_delete = ON",
            "journal_size_limit = 16000000",
        ):
            self._sql.execute(f"PRAGMA {pragma}")
        if not checkpoints:
            self._sql.execute("PRAGMA wal_autocheckpoint = 0")
        with self._transaction():
            for statement in () if self._version() else _SCHEMA:
                self._sql.execute(statement)

    def close(self) -> None:
        self._sql.close()

    def ensure(self, topics: Sequence[Topic]) -> None:
        with self._transaction():
            rows = [(topic.name, json.dumps(dict(topic.configs))) for topic in topics]
            self._sql.executemany("INSERT OR IGNORE INTO topics VALUES (?, ?, 0, 0, 0)", rows)

    def configs(self) -> dict[str, dict[str, str]]:
        return {name: json.loads(configs) for name, configs in self._sql.execute("SELECT name, configs FROM topics")}

    def bounds(self) -> dict[str, tuple[int, int]]:
        """Each topic's first offset, and the one after its last."""
        return {name: (first, end) for name, first, end in self._sql.execute("SELECT name, first, next FROM topics")}

    def append(self, records: Sequence[Outgoing]) -> list[int]:
        now, rows = time.time_ns() // 10**6, []
        with self._transaction():
            ends = {name: tuple(end) for name, *end in self._sql.execute("SELECT name, next, written FROM topics")}
            for topic, value, key, _, headers in records:
                offset, position = ends[topic]
                described = json.dumps({name: text.decode() for name, text in headers}) if headers else None
                rows.append((topic, offset, now, position, described, key, value))
                ends[topic] = offset + 1, position + len(value) + len(described or "") + 50
            self._sql.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            changed = [(*ends[topic], topic) for topic in {record.topic for record in records}]
            self._sql.executemany("UPDATE topics SET next = ?, written = ? WHERE name = ?", changed)
        return [row[1] for row in rows]

    def fetch(self, topic: str, start: int, most: int) -> list[Record]:
        query = "SELECT offset, time, headers, key, value FROM records WHERE topic = ? AND offset >= ?"
        found, size, rows = (
            list[Record](),
            0,
            self._sql.execute(f"{query} ORDER BY offset LIMIT ?", (topic, start, most)),
        )
        for offset, stamp, described, key, value in rows:
            headers = [(name, text.encode()) for name, text in json.loads(described).items()] if described else []
            found.append(Record(topic, 0, offset, stamp, key, value, headers))
            if (size := size + len(value)) >= FETCH_BYTES:
                break
        rows.close()
        return found

    def marks(self, reader: str) -> dict[str, tuple[int, str]]:
        rows = self._sql.execute("SELECT topic, offset, metadata FROM marks WHERE reader = ?", (reader,))
        return {topic: (offset, metadata) for topic, offset, metadata in rows}

    def mark(self, reader: str, marks: Mapping[str, tuple[int, str]]) -> None:
        with self._transaction():
            rows = [(reader, topic, *mark) for topic, mark in marks.items()]
            self._sql.executemany("INSERT OR REPLACE INTO marks VALUES (?, ?, ?, ?)", rows)

    def trim(self, topic: str, before: int) -> None:
        with self._transaction():
            self._sql.execute("DELETE FROM records WHERE topic = ? AND offset < ?", (topic, before))
            self._sql.execute("UPDATE topics SET first = max(first, min(?, next)) WHERE name = ?", (before, topic))

    def hold(self, topic: str, start: int) -> None:
        if self.marks(_HELD).get(topic) != (start, ""):
            self.mark(_HELD, {topic: (start, "")})

    def configure(self, topic: str, configs: Mapping[str, str]) -> None:
        with self._transaction():
            merged = json.dumps(self.configs()[topic] | dict(configs))
            self._sql.execute("UPDATE topics SET configs = ? WHERE name = ?", (merged, topic))

    def offset_at(self, topic: str, time: int) -> int:
        def written(offset: int) -> int:
            query = "SELECT time FROM records WHERE topic = ? AND offset >= ? ORDER BY offset LIMIT 1"
            return int((self._sql.execute(query, (topic, offset)).fetchone() or (time,))[0])

        offsets = range(*self.bounds()[topic])
        return offsets.start + bisect_left(offsets, time, key=written)

    def remove(self, topic: str, offsets: Sequence[int]) -> None:
        with self._transaction():
            places = [(topic, offset) for offset in offsets]
            self._sql.executemany("DELETE FROM records WHERE topic = ? AND offset = ?", places)

    def rewrite(self, topic: str) -> None:
        """The whole file, if that topic has been trimmed since the last time.

        SQLite overwrites a row that is deleted, but not the copies that it left when it moved that row between pages.
        """
        with self._transaction():  # which waits for another process that is doing this
            first, done = self.bounds()[topic][0], self.marks(_REWRITTEN).get(topic, (0, ""))[0]
        if first > done:
            self._sql.execute("VACUUM")
            self.mark(_REWRITTEN, {topic: (first, "")})

    def scrub(self) -> bool:
        """Empties the write-ahead log, which has earlier copies of pages. False if another connection is using it."""
        return not self._sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def expire(self) -> None:
        """Applies each topic's retention.ms and retention.bytes, to all but the records that are held."""
        held = {topic: offset for topic, (offset, _) in self.marks(_HELD).items()}
        query = "SELECT offset FROM records WHERE topic = ? AND time >= ? AND position >= ? ORDER BY offset LIMIT 1"
        for name, text, first, end, written in self._sql.execute("SELECT * FROM topics").fetchall():
            age, size = (int(json.loads(text).get(f"retention.{what}", -1)) for what in ("ms", "bytes"))
            since = (time.time_ns() // 10**6 - age if age >= 0 else -(2**62)), (written - size if size >= 0 else 0)
            (retained,) = self._sql.execute(query, (name, *since)).fetchone() or (end,)
            if (kept := min(retained, held.get(name, end))) > first:
                self.trim(name, kept)

    def _version(self) -> int:
        return int(self._sql.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._sql.execute("BEGIN IMMEDIATE")
        with self._sql:
            yield
