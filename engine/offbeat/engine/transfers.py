"""What a merged entity sends to its survivor: its parcels, and its later rows.

They go through the survivor's journal even where one Engine has both, so each Engine stays a function of its journal.
"""

from typing import Any

import msgspec
import numpy as np
import polars as pl

from offbeat.base.arrays import Ints
from offbeat.base.durations import to_datetime
from offbeat.engine.merges import Rank
from offbeat.engine.parcels import Parcel
from offbeat.intake.journal import ENTRIES, NOTES, WINDOW
from offbeat_connectors.decoding import MAX_ROWS
from offbeat_connectors.readings import ABSORB, NAMESAKE

TRANSFERS = pl.Schema({**ENTRIES, **NOTES, WINDOW: pl.Binary()})


class Transfer(msgspec.Struct, frozen=True, tag=True):
    parcel: Parcel
    rank: Rank
    passed: list[str]  # the names that it has been sent on from
    asks: bool = False  # the last of those awaits an Answer
    closed: bool = False  # so it joins a live survivor, and brings none to life


class Answer(msgspec.Struct, frozen=True, tag=True):
    """Tells a merged entity its survivor's name."""

    rank: Rank
    known_as: str


class Outbox:
    """Each row is kept with the `place`, in the batch, of the row that caused it."""

    def __init__(self) -> None:
        self._sent: list[tuple[int, dict[str, Any]]] = []

    def send_row(self, place: int, name: str, row: dict[str, Any]) -> None:
        entity, _, authority = name.partition(NAMESAKE)
        self._sent.append((place, row | {"entity": entity, "authority": authority or None, "source": None}))

    def send(self, place: int, name: str, time: int, message: Transfer | Answer) -> None:
        row = {"time": to_datetime(time), "action": ABSORB, WINDOW: msgspec.msgpack.encode(message)}
        self.send_row(place, name, row)

    def take(self, offsets: Ints) -> list[pl.DataFrame]:
        """Returns any rows as TRANSFERS, given the journal offset of each place.

        They are numbered in the journal's order, however its batches were grouped, so that a repeat can be told.
        """
        if not self._sent:
            return []
        sent = sorted(self._sent, key=lambda one: one[0])
        self._sent = []
        causes = offsets[[place for place, _ in sent]]
        numbers = causes * MAX_ROWS + np.arange(len(causes)) - np.searchsorted(causes, causes)
        columns = [pl.Series(name, [row.get(name) for _, row in sent], kind) for name, kind in TRANSFERS.items()]
        return [pl.DataFrame(columns).with_columns(record=numbers)]
