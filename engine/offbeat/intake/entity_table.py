"""What is known of entities besides their readings: their places, their constants, and whose forecasts they use.

Entities go by their keys here, since training data has no names.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import Floats, Ints, Ragged, key_of, keys_of, offsets, places_in
from offbeat.settings import Settings
from offbeat_connectors.files.entities import THRESHOLD
from offbeat_connectors.files.entity_file import EntityFile

if TYPE_CHECKING:
    from scipy.spatial import KDTree

NOBODY = 0  # a key
EARTH_KM = 6371.0
DISTRICT = 256  # entities
CONSTANT = np.dtype([("name", np.int64), ("value", np.float64)])  # with the key of its column's name


class Neighbourhood(NamedTuple):
    """(entities, neighbours), nearest first."""

    keys: Ints
    offsets: Floats | None  # and then east and north, in km. None where there are no coordinates.


def entity_file(settings: Settings) -> EntityFile | None:
    path = settings.entities.table
    return EntityFile(path, settings.dialect(), settings.limits.entities, tuple(settings.alerts)) if path else None


class EntityTable:
    """Never changed once made."""

    def __init__(self, rows: pl.DataFrame | None = None) -> None:
        rows = pl.DataFrame(schema={"entity": pl.String}) if rows is None else rows
        keys = keys_of(rows["entity"].to_list())
        # In one order whatever the file's, so that ties between neighbours are settled alike everywhere.
        order = np.argsort(keys)
        self.rows, self.keys = (
            rows.select(name for name in rows.columns if name == "entity" or rows[name].count())[order],
            keys[order],
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __reduce__(self) -> tuple[type, tuple[pl.DataFrame]]:
        return EntityTable, (self.rows,)

    @property
    def placed(self) -> bool:
        return "latitude" in self.rows.columns

    def part(self, number: int, parts: int) -> pl.DataFrame:
        return self.rows.filter(self.keys % parts == number)

    def with_part(self, rows: pl.DataFrame, number: int, parts: int) -> "EntityTable":
        """With these rows in the place of what `part` would give."""
        others = self.rows.filter(self.keys % parts != number)
        retyped = [name for name, kind in others.schema.items() if rows.schema.get(name, kind) != kind]
        return EntityTable(pl.concat([others.drop(retyped), rows], how="diagonal"))

    def column(self, name: str, keys: Ints) -> pl.Series:
        """Null for an entity that the table lacks."""
        if name not in self.rows.columns:
            return pl.repeat(None, len(keys), eager=True)
        place = pl.Series(places_in(self.keys, keys))
        return self.rows[name].gather(place.set(place < 0, None))

    @cached_property
    def numbers(self) -> dict[str, Floats]:
        """The constants that are numbers, by row. NaN for a blank."""
        numeric = (column for column in self.rows if column.dtype == pl.Float64)
        return {column.name: column.to_numpy() for column in numeric if not column.name.startswith(THRESHOLD)}

    def thresholds(self, rule: str, keys: Ints, default: float) -> Floats:
        if THRESHOLD + rule not in self.rows.columns:
            return np.full(len(keys), default)
        return self.column(THRESHOLD + rule, keys).fill_null(default).to_numpy(writable=True)

    def constants(self, keys: Ints) -> Ragged:
        """Of CONSTANT."""
        values = self._values[places_in(self.keys, keys)]
        given = ~np.isnan(values)
        rows = np.empty(given.sum(), CONSTANT)
        rows["name"], rows["value"] = keys_of(list(self.numbers))[given.nonzero()[1]], values[given]
        return Ragged(offsets(given.sum(axis=1)), rows)

    def sources(self, keys: Ints, default: str | None) -> Ints:
        """The entity whose readings ahead each one uses besides its own, or NOBODY."""
        named = self._sources[places_in(self.keys, keys)]
        return np.where(named == NOBODY, key_of(default) if default else NOBODY, named)

    def shared(self, default: str | None) -> Ints:
        """All that `sources` can give."""
        return np.setdiff1d(np.append(self._distinct_sources, key_of(default) if default else NOBODY), NOBODY)

    def nearest(self, keys: Ints, count: int) -> Neighbourhood:
        """An entity with no coordinates has only NOBODY."""
        (located, tree), found = self._tree, np.full((len(keys), count), NOBODY)
        place, offset = places_in(located, keys), np.zeros((len(keys), count, 2))
        own, count = np.flatnonzero(place >= 0), min(count, len(located) - 1)
        if len(own) and count:
            here = tree.data[place[own]]
            near = tree.query(here, count + 1)[1]
            # It is not always its own nearest: several may stand in one place.
            near = np.take_along_axis(near, np.argsort(near == place[own, None], axis=1, kind="stable")[:, :-1], 1)
            bearing = np.arctan2(here[:, 1], here[:, 0])
            east = np.stack([-np.sin(bearing), np.cos(bearing), np.zeros(len(own))], axis=1)
            axes = np.stack([east, np.cross(here, east)], axis=2)
            found[own, :count], offset[own, :count] = located[near], EARTH_KM * tree.data[near] @ axes
        return Neighbourhood(found, offset)

    def districts(self, keys: Ints) -> Ints:
        """A number that entities share with most of their neighbours. One with no coordinates has its key."""
        place = places_in(self._tree[0], keys)
        return np.where(place >= 0, self._districts[place], keys)

    @cached_property
    def _districts(self) -> Ints:
        return np.argsort(self._tree[1].indices) // DISTRICT

    @cached_property
    def _values(self) -> Floats:
        """With a last row for unknown entities."""
        values = np.array(list(self.numbers.values())).reshape(len(self.numbers), len(self)).T
        return np.pad(values, ((0, 1), (0, 0)), constant_values=np.nan)

    @cached_property
    def _sources(self) -> Ints:
        names = self.rows["ahead_from"].to_list() if "ahead_from" in self.rows.columns else [None] * len(self)
        return np.array([key_of(name) if name else NOBODY for name in (*names, None)])

    @cached_property
    def _distinct_sources(self) -> Ints:
        return np.unique(self._sources)

    @cached_property
    def _tree(self) -> tuple[Ints, "KDTree"]:
        """Of points on a sphere, so that it is right across the date line and at the poles."""
        from scipy.spatial import KDTree  # which takes a moment to load

        located = ~np.isnan(self.numbers["latitude"])
        north, east = (np.radians(self.numbers[name][located]) for name in ("latitude", "longitude"))
        points = np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=1)
        return self.keys[located], KDTree(points)


def panel_size(settings: Settings) -> int:
    """With no coordinates, each entity's neighbours are the same few: those with the lowest keys."""
    return 2 * settings.neighbours.count if settings.neighbours else 0
