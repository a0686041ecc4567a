"""The one list of what an Engine keeps per entity. `part.py` has the verbs, and `state.py` the loops over the list."""

from offbeat.engine.parts import identity, monitors, readings, surroundings
from offbeat.engine.parts.part import Part

# A part may rely on those above it. They are put and loaded from the top, and dropped and aged from the bottom.
PARTS: tuple[type[Part], ...] = (
    readings.Clock,
    identity.StayStart,
    identity.Place,
    identity.Provenance,
    identity.Closes,
    identity.Reopenings,
    identity.Retractions,
    identity.FormerNames,
    identity.MergedNames,
    surroundings.Copies,
    surroundings.Ahead,
    readings.Memory,
    readings.Inputs,
    readings.Window,
    monitors.Pending,
    monitors.Standing,
    monitors.Recent,
    monitors.Faults,
    monitors.Biases,
    monitors.Watches,
)
