"""Decodes and checks records, and routes them to the journal. No I/O and no clock: the time is an argument."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Ints, offsets
from offbeat.base.durations import HOUR
from offbeat.intake.copies import CopyRouter
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.journal import COPY, COPY_TO, ENTRIES, NOTES, WINDOW, JournalBatch, TablePart, partitions_of
from offbeat.intake.normaliser import MAX_NAME_BYTES, Normaliser
from offbeat.settings import Settings
from offbeat_connectors import readings as faults
from offbeat_connectors.decoding import decode
from offbeat_connectors.formats.hl7_ack import acknowledgement
from offbeat_connectors.readings import MERGE, OR, SET, Skip, blank
from offbeat_connectors.repeated_hour import RepeatedHour

TABLE_PART_BYTES = 2**18
# Each completes "the record ...".
ADVICE = faults.ADVICE | {
    "name_too_long": f"has an entity or a variable of over {MAX_NAME_BYTES} bytes",
    "bad_unit": "has a unit that cannot be converted to its variable's, or to the one that its series began in; "
    "give the variable a unit, with unit_aliases for other spellings and molar_mass between mass and amount",
    "superseded": "was issued before a correction of the same reading, which stands",
    "out_of_range": "has a value outside its variable's range; check the unit, or add a code for no value to missing",
    "future": "is dated ahead of this host's clock; check the sender's clock and input.timezone",
    "derived_variable": 'is of a variable that the settings derive; to send it yourself, give it derive = ""',
    "closed": "is dated at or before its entity's close",
    "nothing_to_reopen": "undoes a close that never came, or came longer ago than entities.reopen_within",
    "clock_jump": "is far ahead of its entity's other readings, and none bore it out; check the sender's clock",
    "too_many_entities": "names a new entity past limits.entities",
    "too_many_variables": "names a new variable past limits.variables",
    "too_many_readings": "is for a window that holds limits.entity_readings",
}
SKIPS = tuple(map(str, Skip))
REASONS = tuple(str(reason) for reason in ADVICE if reason not in SKIPS)


@dataclass(frozen=True)
class Checked:
    """Every row given is in `readings`, in `rejected`, or in `left_out`. Extra columns are kept."""

    readings: pl.DataFrame
    rejected: pl.DataFrame  # with `reason`
    left_out: pl.DataFrame  # likewise, through no fault of their sender

    @property
    def skipped(self) -> Counter[str]:
        return count_reasons(self.left_out)

    def then(self, stage: Callable[[pl.DataFrame], tuple[pl.DataFrame, pl.DataFrame]]) -> "Checked":
        """After a further stage, which gives the readings that it keeps and those that it rejects."""
        kept, rejected = stage(self.readings)
        return Checked(kept, pl.concat([self.rejected, rejected], how="diagonal"), self.left_out)

    @property
    def ambiguous(self) -> int:
        """How many of the readings have a local time that came twice, as clocks went back."""
        return int(self.readings.get_column("ambiguous").sum())


class Receipt(NamedTuple):
    """For a sender."""

    accepted: int
    rejected: Counter[str]
    skipped: Counter[str]
    unconfirmed: int  # of those accepted, how many an Engine may yet reject
    advice: dict[str, str]  # for each reason in `rejected`

    def acknowledgement(self, message: bytes, *, always: bool = False) -> bytes | None:
        """In HL7. A message of which any reading stands must not be sent again."""
        text = f"rejected as {', '.join(self.rejected)}" if self.rejected else ""
        return acknowledgement(message, "E" if self.rejected and not self.accepted else "A", text, always=always)


def advice_for(rejected: Mapping[str, Any]) -> str:
    """For one rejected row. It completes "the record ..."."""
    unit = (rejected.get("unit") or "").strip(OR).replace(OR, '" or "')
    advice = ADVICE[rejected["reason"]]
    return (
        advice.replace("a unit that", f'the unit "{unit}", which', 1)
        if unit and rejected["reason"] == "bad_unit"
        else advice
    )


def count_reasons(rows: pl.DataFrame) -> Counter[str]:
    return Counter(dict(rows["reason"].value_counts().iter_rows())) if len(rows) else Counter()


def _too_long(names: pl.Series) -> Flags | bool:
    if len(names) < 1000 and max(map(len, filter(None, names.to_list())), default=0) <= MAX_NAME_BYTES // 4:
        return False  # with no query, whose fixed cost is far more
    too_long: Flags = names.str.len_bytes().to_numpy() > MAX_NAME_BYTES
    return too_long


def _target_too_long(columns: Mapping[str, pl.Series]) -> Flags | bool:
    if "detail" not in columns or not columns["detail"].count():
        return False
    too_long: Flags = (columns["action"].to_numpy() == MERGE) & _too_long(columns["detail"])
    return too_long


def _gathered(rows: pl.DataFrame, places: Ints) -> pl.DataFrame:
    """By column. A whole frame's would wait for Polars' threads, which on busy cores takes milliseconds."""
    index = pl.Series(places.astype(np.uint32))
    return pl.DataFrame([column[index] for column in rows.get_columns()])


def table_batches(table: EntityTable, arrival: int) -> list[JournalBatch]:
    """For every partition. Each fits in one record."""
    parts = int(table.rows.estimated_size() + 8 * len(table) * table.rows.width) // TABLE_PART_BYTES + 1
    pieces = (TablePart(table.part(number, parts), number, parts) for number in range(parts))
    return [JournalBatch(arrival, ENTRIES.to_frame(), table=piece) for piece in pieces]


class Intake:
    def __init__(self, settings: Settings, partitions: int = 1) -> None:
        self.normaliser, self._dialect = Normaliser(settings), settings.dialect()
        self._settings, self._partitions = settings, partitions
        self._copies: CopyRouter | None = None
        self._repeated_hour = RepeatedHour()
        self.use_table(EntityTable())
        self._tolerance = min(HOUR, settings.forecast.lookback // 4)

    def use_table(self, table: EntityTable) -> None:
        """For routing. Engines must be given it too, as `table_batches`."""
        settings = self._settings
        shared = settings.neighbours or (settings.known_ahead and len(table.shared(settings.entities.ahead_from)))
        self._copies = CopyRouter(settings, self._partitions, table) if shared and self._partitions > 1 else None

    def decode(self, records: Sequence[bytes | None]) -> pl.DataFrame:
        """At least one row per record, as [input] describes them, with a `reason` where it is unusable."""
        (decoded := decode(records, self._dialect)).drop_in_place("place")
        return decoded

    def check(self, decoded: pl.DataFrame, now: int | None = None) -> Checked:
        """Gives readings their variables' own names and units, and settles any local time that came twice.

        `now` is the wall clock in microseconds. Without it, as in a backtest, no reading is too far in the future.
        """
        decoded = self._repeated_hour.settle(decoded, now)
        columns = {column.name: column for column in decoded.get_columns()}
        found = self.normaliser.understand(columns["variable"], columns["value"].to_numpy(), columns.get("unit"))
        is_set, times = columns["action"].to_numpy() == SET, columns["time"].cast(pl.Int64).to_numpy()
        cases = {
            Skip.IGNORED: found.ignored,
            "name_too_long": found.too_long | _too_long(columns["entity"]) | _target_too_long(columns),
            Skip.MISSING: is_set & found.missing,
            Skip.NO_SIGNAL: is_set & found.no_signal,
            "bad_unit": is_set & found.bad_unit,
            "out_of_range": found.outside,
            "derived_variable": found.derived,
            "future": ~found.ahead & (times > (np.inf if now is None else now + self._tolerance)),
        }
        if found.variable is not None:
            columns["variable"] = found.variable
        if "known_at" in columns and columns["known_at"].null_count() < len(decoded):
            # Only what is known ahead precedes its time.
            early = pl.Series(~found.ahead) & (columns["known_at"] <= columns["time"])
            columns["known_at"] = columns["known_at"].clone().scatter(early.arg_true(), None)
        if found.value is not None:
            columns["value"] = pl.Series("value", found.value, nan_to_null=True)
        reason, failed = columns.pop("reason"), np.array(list(cases.values()))
        if found.unit is not None:  # a refusal keeps the unit as it was sent, so that it can be named
            columns["unit"] = columns["unit"].zip_with(pl.Series(is_set & found.bad_unit), found.unit)
        judged = pl.DataFrame(list(columns.values()))
        if reason.null_count() == len(reason) and not failed.any():
            return Checked(judged, none := decoded.clear(), none)
        first = pl.Series([*map(str, cases), None]).gather(
            np.where(failed.any(axis=0), failed.argmax(axis=0), len(cases))
        )
        reason = reason.cast(pl.String).fill_null(first)
        skip, left = pl.col("reason").is_in(SKIPS), judged.with_columns(reason).filter(reason.is_not_null())
        return Checked(judged.filter(reason.is_null()), left.filter(~skip), left.filter(skip))

    def route(self, readings: pl.DataFrame, arrival: int) -> dict[int, JournalBatch]:
        """Checked readings, by the journal partition that owns each entity."""
        given = {column.name: column for column in readings.get_columns()}
        if absent := {name: kind for name, kind in ENTRIES.items() if name not in given}:
            given |= zip(absent, blank(absent, len(readings)), strict=True)
        notes = [name for name in (*NOTES, WINDOW) if name in given and given[name].null_count() < len(readings)]
        rows = pl.DataFrame([given[name] for name in (*ENTRIES, *notes)])
        if COPY_TO in given:
            parts = rows.with_columns(given[COPY_TO], pl.lit(True).alias(COPY)).partition_by(COPY_TO)
            return {part[COPY_TO][0]: JournalBatch(arrival, part.drop(COPY_TO)) for part in parts}
        if self._partitions == 1:
            return {0: JournalBatch(arrival, rows)}
        owners = partitions_of(rows["entity"].to_list(), self._partitions)
        if self._copies:
            needed = self._copies.needed(rows, arrival)
            needed[np.arange(len(rows)), owners] = True
            places = {home: np.flatnonzero(needed[:, home]) for home in np.flatnonzero(needed.any(axis=0)).tolist()}
            return {
                home: JournalBatch(arrival, _gathered(rows, own).hstack([pl.Series(COPY, owners[own] != home)]))
                for home, own in places.items()
            }
        order, edges = np.argsort(owners.astype(np.uint16), kind="stable"), offsets(np.bincount(owners)).tolist()
        rows = rows if (owners[:1] == owners).all() else _gathered(rows, order)
        runs = enumerate(pairwise(edges))
        return {
            owner: JournalBatch(arrival, rows.slice(first, end - first)) for owner, (first, end) in runs if first < end
        }
