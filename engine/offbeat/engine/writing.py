"""Carries out what the clock rules decide: it derives, shows alert rules the readings, writes windows, and scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import FOREVER, NEVER, Flags, Records, joined
from offbeat.engine.agenda import PASS_CELLS, PASS_WINDOWS
from offbeat.engine.rounds import in_rounds
from offbeat.engine.stores import Stores
from offbeat.intake.journal import ENTRIES
from offbeat.monitoring.evidence import Evidence
from offbeat.monitoring.scoring import Scores
from offbeat.windows.clocks import ROW, Verdict
from offbeat.windows.grid import Windows
from offbeat.windows.joining import write_among
from offbeat.windows.store import CHANGE
from offbeat_connectors.readings import CLOSE, SET

REJECTED = pl.Schema({**ENTRIES, "reason": pl.String()})
_NONE_REJECTED = REJECTED.to_frame()


@dataclass
class Applied:
    """What some batches did. A held reading is in none of these until it is decided."""

    accepted: int = 0
    repeated: int = 0  # rows that Intake journalled twice
    archived: int = 0  # of those accepted: too old for their window, and for training alone
    doubted: int = 0
    thinned: int = 0
    resets: int = 0
    evicted: int = 0
    rejected: pl.DataFrame = field(default_factory=lambda: _NONE_REJECTED)
    scores: list[Scores] = field(default_factory=list)
    evidence: Evidence | None = None
    transfers: list[pl.DataFrame] = field(default_factory=list)  # rows for the journals of entities that others became
    # Erased names, paired with themselves and with any that they merged with.
    linked: list[tuple[str, str]] = field(default_factory=list)


class _Unscored(NamedTuple):
    """Changes that ended a stride or a stay, and what stood just before them."""

    changes: Records
    windows: Windows
    published: list[bytes]


class Writer:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._unscored: list[_Unscored] = []
        self._scores: list[Scores] = []
        self.applied = Applied()  # what has been done since the Engine last took it

    def judge(self, rows: Records) -> None:
        """Has the clock rules decide on ROW records, and carries that out."""
        self._stores.clocks.judge_all(rows, self.enact)

    def enact(self, verdict: Verdict, *, moved_at: int | None = None, joining: bool = False) -> None:
        """Carries out a verdict.

        With the wall time `moved_at`, the changes only move readings, which were judged and learned from before.
        With `joining`, they are a whole window, which goes among one entity's readings.
        """
        stores = self._stores
        self.applied.accepted += verdict.accepted
        self.applied.resets += verdict.resets
        if verdict.rejected:
            rows, reasons = zip(*verdict.rejected, strict=True)
            self.reject(np.array(list(rows), ROW), reasons)
        changes = stores.deriver.expand(verdict.changes, joining=joining)
        if stores.alerts.rules and not verdict.redated:
            self._show_rules(changes, verdict.held, moved_at)
        if not len(changes):
            return
        if moved_at is None:
            stores.collector.see_changes(changes)
        stores.on_changes(changes)
        if joining:
            self._count(*write_among(stores.store, changes, stores.settings.limits.entity_readings))
        else:
            self._write(changes)
        if (past := changes["past"]).any():
            if moved_at is None:
                self.applied.archived += int((past & (changes["action"] == SET)).sum())
            changes = changes.compress(~past)
        lookback = stores.settings.forecast.lookback
        self._owe_for_statics(changes.compress(changes["time"] <= changes["clock"] - lookback))
        for slot in verdict.shaken:
            if stores.clocks.rewind(slot, stores.store.newest(slot)):
                stores.scorer.withdraw(np.array([slot]))
        if stores.alerts.rules or stores.deriver.derivations:
            stores.note_read(changes["variable"][changes["action"] == SET])
        if (changes["action"] == CLOSE).any():
            stores.agenda.drop_closed()

    def take_outside(self, frame: pl.DataFrame, rows: Records) -> Flags:
        """Takes the copies and the readings ahead from a frame and its ROW records. Returns which rows are left."""
        taken = self._stores.outside.take(frame, rows, self._stores.stays.merges.forwarding)
        self.refuse(frame, taken.refused, "too_many_entities")
        self._stores.agenda.note(taken.owed)
        if len(taken.keys):
            self._stores.collector.see_ahead(taken.keys, taken.issued, rows["arrival"][taken.accepted])
        self.applied.accepted += len(taken.keys)
        self.applied.thinned += taken.thinned
        return taken.left

    def score(self) -> None:
        """Scores the strides that have ended since the last call. That is put off, since it costs less in bulk."""
        if not self._unscored:
            return
        stores = self._stores
        changes = joined([one.changes for one in self._unscored], CHANGE)
        windows = Windows.concat([one.windows for one in self._unscored])
        published = [rows for one in self._unscored for rows in one.published]
        self._unscored = []
        forecaster = stores.forecaster
        series = forecaster.describe(windows, stores.variables, whole=bool(windows.outside))
        keys = stores.entities.table["key"][changes["slot"]]
        sampled = stores.collector.sampled(keys)
        scores, settling = stores.scorer.observe(changes, windows, series, published, sampled, forecaster)
        stores.doubted += series.count_doubted(changes["slot"].astype(np.int64), stores.entities.table["doubted"])
        self._scores.append(scores)
        stores.recent.add(keys[settling], scores.rows)
        stores.recent.forget(keys[changes["action"] == CLOSE])
        guided = forecaster.guidance.departures(series) if forecaster.guidance else None
        stores.collector.see_strides(changes, series, scores, settling, stores.ticker.last, guided)

    def take_scores(self) -> list[Scores]:
        self.score()
        scores = self._scores
        self._scores = []
        return scores

    def refuse(self, frame: pl.DataFrame, chosen: Flags, reason: str) -> None:
        """Rejects the chosen rows of a journal's frame."""
        if chosen.any():
            self.add_rejected(frame.filter(chosen).with_columns(reason=pl.lit(reason)))

    def reject(self, rows: Records, reasons: Sequence[str]) -> None:
        """Rejects ROW or CHANGE records."""
        stores = self._stores
        sources = [*stores.repeats.next_record, None]
        names = [*stores.variables.names, None]
        described = pl.DataFrame(
            {
                "entity": [stores.entities.names[slot] for slot in rows["slot"].tolist()],
                "variable": [names[variable] for variable in rows["variable"].tolist()],
                "source": [sources[source] for source in rows["source"].tolist()],
                "reason": reasons,
                **{name: rows[name].copy() for name in ("time", "value", "action", "record")},
            }
        )
        self.add_rejected(described.with_columns(value=pl.when(pl.col("action") == SET).then("value")))

    def add_rejected(self, rows: pl.DataFrame) -> None:
        if len(rows):
            self.applied.rejected = pl.concat([self.applied.rejected, rows.select(REJECTED.names()).cast(REJECTED)])

    def _show_rules(self, changes: Records, held: Records, moved_at: int | None) -> None:
        """Gives alert rules every reading, whether it enters the window, is held, or is too old for it."""
        stores = self._stores
        for slot, time, arrival in changes.compress(changes["action"] == CLOSE)[["slot", "time", "arrival"]].tolist():
            if time != FOREVER:  # which only says that the window is forgotten
                stores.alerts.close(stores.entities.names[slot], time, arrival)
        past = changes["past"]
        if moved_at is not None:
            moved = changes.compress(~past)
            moved["arrival"] = moved_at
            stores.alerts.read(moved, judged=True)
        elif past.any() or len(held):
            aside = stores.deriver.preview(joined([changes.compress(past), held], CHANGE))
            stores.alerts.read(joined([changes.compress(~past), aside], CHANGE))
        else:
            stores.alerts.read(changes)

    def _owe_for_statics(self, old: Records) -> None:
        """Of changes dated before the look-back, those that the window has taken are owed a forecast."""
        if not len(old):
            return
        stores = self._stores
        for slot in np.unique(old["slot"]).tolist():
            sent = set(old.compress(old["slot"] == slot)[["time", "variable"]].tolist())
            if not sent.isdisjoint(stores.windows(np.array([slot])).cells[["time", "variable"]].tolist()):
                stores.entities.owe_forecast(slot, stores.ticker.last)

    def _write(self, everything: Records) -> None:
        """Writes changes to the windows, and first sets aside for scoring each window whose stride or stay they end."""
        stores = self._stores
        for pausing, changes in in_rounds(everything, stores.scorer.pauses(everything)):
            slots = pausing["slot"].astype(np.int64)
            for part in stores.agenda.passes(slots):
                windows = stores.store.cut(slots[part], pausing["before"][part])
                windows = stores.outside.around(windows, slots[part], live=False)
                self._unscored.append(_Unscored(pausing[part], windows, stores.scorer.withdraw(slots[part])))
                waiting = [one.windows for one in self._unscored]
                if sum(len(one.cells) for one in waiting) >= PASS_CELLS or sum(map(len, waiting)) >= PASS_WINDOWS:
                    self.score()
            self._count(*stores.store.write(changes))

    def _count(self, thinned: int, refused: Records) -> None:
        self.applied.thinned += thinned
        if len(refused):
            refused = refused.compress(~self._stores.variables.derived[refused["variable"]])
        if len(refused):
            # A reading that has only been moved was counted when it first came.
            self.applied.accepted -= int((refused["arrival"] != NEVER).sum())
            self.reject(refused, ["too_many_readings"] * len(refused))
