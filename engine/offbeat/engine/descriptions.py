"""What is known of entities besides their readings: their labels, places and units."""

from collections.abc import Mapping, Sequence

from offbeat.engine.locations import Location
from offbeat.engine.outside import Outside
from offbeat.forecasting.forecasts import Description
from offbeat.intake.reconcile import Reconciler
from offbeat_connectors.readings import IN


def describe(
    outside: Outside, locations: Mapping[str, Location], reconciler: Reconciler, names: Sequence[str]
) -> dict[str, Description]:
    """Returns each entity's label, place and units, where any is known. The feed's place outranks the table's."""
    found = outside.descriptions(names)
    if not (locations or reconciler):
        return found
    for name in names:
        description = found.get(name, Description())
        if location := locations.get(name):
            ward, _, bed = location.detail.partition(IN)
            description = description._replace(ward=ward or None, bed=bed or None)
        found[name] = description._replace(units=reconciler.units(name))
    return found
