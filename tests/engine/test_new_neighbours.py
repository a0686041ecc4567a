"""A change to the entity table makes new neighbours, in other partitions."""

import numpy as np
import polars as pl
import pytest

from helpers import at, checked, make_settings
from offbeat import Engine, Intake
from offbeat.demo import stations
from offbeat.intake.copies import share_batches
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.intake import table_batches
from offbeat.intake.journal import JournalBatch
from offbeat.windows.grid import NEARBY
from offbeat_connectors.log.interface import MAX_RECORD_BYTES

SETTINGS = make_settings(
    entities={"table": "stations.csv"}, neighbours={"count": 2}, variables={"twice": {"derive": "2 * temperature"}}
).without_learning()
BEFORE = EntityTable(stations.table(16))
AFTER = EntityTable(stations.table(16).with_columns(pl.col("latitude", "longitude").shuffle(seed=1)))


def neighbourhoods(partitions, share_at):
    """The table changes at hour 40, and new neighbours' windows are asked for at `share_at`."""
    intake = Intake(SETTINGS, partitions)
    engines = [Engine(SETTINGS) for _ in range(partitions)]
    readings = checked(stations.readings(16, 44), SETTINGS)

    def journal(batches):
        for home, batch in batches:
            applied = engines[home].apply([JournalBatch.decode(*batch.encode(MAX_RECORD_BYTES), None)])
            assert not len(applied.rejected)
            for rows in applied.transfers:
                journal(intake.route(rows.with_columns(source=pl.lit("journal/0/0")), 0).items())

    for hour in range(44):
        if table := {0: BEFORE, 40: AFTER}.get(hour):
            intake.use_table(table)
            journal((home, batch) for home in range(partitions) for batch in table_batches(table, 0))
        if hour == share_at:
            journal(share_batches(SETTINGS, partitions, BEFORE, AFTER, 0))
        journal(intake.route(readings.filter(pl.col("time").is_between(at(hour), at(hour + 1), "left")), 0).items())
    assert sum(engine.accepted for engine in engines) == len(readings)
    return {name: nearby(engine, name) for engine in engines for name in engine.entities.slots}


def nearby(engine, name):
    slots = np.array([engine.entities.slots[name]])
    return engine.outside.around(engine.windows(slots), slots).outside[NEARBY].rows["means"].tolist()


@pytest.mark.parametrize("share_at", [40, 41], ids=["before its next reading", "after it"])
def test_a_new_neighbour_has_its_past_whichever_partition_owns_it(share_at):
    assert neighbourhoods(4, share_at) == neighbourhoods(1, None) != neighbourhoods(4, None)
