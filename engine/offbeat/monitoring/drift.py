"""Drift episodes: per variable, in forecast error, level, noise and sampling rate; per entity, in sensors.

A variable has at most one open episode. Opening one restarts all of its monitors, so that the same change is not
found again by a slower signal.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from offbeat.base.arrays import Floats, Ints, Records
from offbeat.base.durations import SECOND
from offbeat.base.episodes import ENDED, Episode
from offbeat.base.fairness import weighted
from offbeat.monitoring.scoring import Scores
from offbeat.monitoring.sensors import SensorChange
from offbeat.monitoring.shifts import RECENT, Blocks, Shift, ShiftDetector
from offbeat.windows.variables import Variables

SETTLED_BLOCKS = 60  # after this many, a shift that has not gone back is the new normal
# An angle's level is watched as its cosine and its sine.
KINDS = {"noise": "noise", "rate": "rate", "level": "level", "sine": "level", "error": "error"}
HABITS = ("pairs", "repeats", "gaps", "gap_squares")
HABIT_MEMORY = 50_000  # readings
MAX_REPEATS = 0.4
ORDINARY_DEVIATIONS = 10  # from the mean of all entities, within which a value is no fault code
MAX_BURSTINESS = 2.5  # mean square gap over squared mean gap: 1 for a regular feed, 2 for random arrivals
Sums = tuple[Ints, Ints, Floats, Floats, Floats]  # time, entity, count, sum and squares


@dataclass
class Watch:
    """One variable's state."""

    blocks: dict[str, Blocks] = field(default_factory=dict)
    open: tuple[str, Shift, Episode] | None = None  # with the signal that opened it
    habits: tuple[float, float, float, float] = (0, 0, 0, 0)  # decayed sums of HABITS, over all entities

    def is_habit(self, change: SensorChange) -> bool:
        """Rain repeats, gusts fall silent and clouds clear, in every station. That is no fault of one sensor."""
        pairs, repeats, gaps, gap_squares = self.habits
        if change.kind == "stuck":
            return repeats > MAX_REPEATS * pairs
        if change.kind == "silent":
            return gap_squares * pairs > MAX_BURSTINESS * gaps**2
        if len((level := self.blocks.get("level", Blocks())).means) < RECENT:
            return False
        mean, square = np.median(level.means), np.median(level.squares)
        return bool((change.value - mean) ** 2 < ORDINARY_DEVIATIONS**2 * (square - mean**2))


class Drift:
    def __init__(self, variables: Variables, span: int, watches: dict[str, Watch], faults: dict[str, int]) -> None:
        """A block of a signal that has a daily cycle covers at least `span` of event time."""
        self._variables, self._span = variables, span
        self.watches, self._faults = watches, faults
        self._monitors: dict[tuple[str, str], ShiftDetector] = {}

    def add(self, stretches: Records, scores: Scores, weights: dict[int, float]) -> list[Episode]:
        """The episodes that opened or ended. `weights` are by entity, where they are not 1."""
        changes: list[Episode] = []
        errors = abs(scores.miss("value"))
        for number in np.union1d(stretches["variable"], scores.rows["variable"]).tolist():
            rows, scored = stretches[stretches["variable"] == number], scores.rows["variable"] == number
            whose, weight = (rows["time"], rows["entity"]), weighted(rows["entity"], weights)
            own = {name: weight * rows[name] for name in (*HABITS, "count", "sum", "other", "squares", "moves")}
            scored_time, scored_entity = scores.rows["time"][scored], scores.rows["entity"][scored]
            worth = weighted(scored_entity, weights)
            signals: dict[str, Sums] = {
                "noise": (*whose, own["pairs"], own["moves"], 0 * weight),
                "rate": (*whose, own["pairs"], own["gaps"], 0 * weight),
                "level": (*whose, own["count"], own["sum"], own["squares"]),
                "error": (scored_time, scored_entity, worth, worth * errors[scored], 0 * worth),
            }
            if self._variables.turn[number]:
                signals["sine"] = (*whose, own["count"], own["other"], own["squares"])
            watch = self.watches.setdefault(self._variables.names[number], Watch())
            decay = np.exp(-own["pairs"].sum() / HABIT_MEMORY)
            pairs, repeats, gaps, squares = (
                float(old * decay + own[n].sum()) for old, n in zip(watch.habits, HABITS, strict=True)
            )
            watch.habits = pairs, repeats, gaps, squares
            changes += self._watch(number, watch, signals)
        return changes

    def add_sensors(self, changes: list[SensorChange]) -> list[Episode]:
        """The episodes that opened or ended. A change heard of twice counts once."""
        episodes = []
        for change in changes:
            identity = json.dumps([change.entity, change.variable, *([change.against] if change.against else [])])
            watch = self.watches.get(change.variable or "")
            if change.end is not None and self._faults.get(identity) == change.start:
                del self._faults[identity]
            elif (
                change.end is None
                and self._faults.get(identity) != change.start
                and not (watch and not change.against and watch.is_habit(change))
            ):
                self._faults[identity] = change.start
            else:
                continue
            episodes.append(_sensor_episode(change))
        return episodes

    def erase(self, entities: Sequence[str], keys: list[int]) -> None:
        for identity in [identity for identity in self._faults if json.loads(identity)[0] in entities]:
            del self._faults[identity]
        for blocks in (blocks for watch in self.watches.values() for blocks in watch.blocks.values()):
            blocks.parts = {key: sums for key, sums in blocks.parts.items() if key not in keys}

    def open_faults(self) -> tuple[int, int]:
        """How many sensors have failed, and how many whole entities are silent."""
        entities = sum(identity.endswith(", null]") for identity in self._faults)
        return len(self._faults) - entities, entities

    def forget(self, name: str, time: int) -> list[Episode]:
        """Stops watching a variable. Returns its open episode, ended."""
        if name not in self.watches:
            return []
        self._restart(name)
        opened = self.watches.pop(name).open
        return [replace(opened[2], end=max(time, opened[2].start))] if opened else []

    def _watch(self, number: int, watch: Watch, signals: dict[str, Sums]) -> list[Episode]:
        name = self._variables.names[number]
        shifts = {signal: self._monitor(name, signal).add(*sums) for signal, sums in signals.items()}
        if watch.open:
            signal, shift, episode = watch.open
            monitor = self._monitor(name, signal)
            recent = monitor.recent()
            size = shift.after - shift.before
            recovered = recent is not None and (recent - shift.before) * size < size**2 / 3
            if not recovered and not shifts.get(signal) and len(monitor.blocks.means) < SETTLED_BLOCKS:
                return []
            ending = " It has gone back." if recovered else " It has not gone back, and now counts as normal."
            ended = replace(
                episode, end=max([*monitor.blocks.times[-1:], episode.start]), description=episode.description + ending
            )
            watch.open = None
            if recovered:
                self._restart(name)
            return [ended]
        for signal, found in shifts.items():
            if found and signal == "error" and found.after < found.before:  # an improvement is no cause for alarm
                del self._monitors[name, signal], watch.blocks[signal]
            elif found:
                episode = Episode(KINDS[signal], name, None, found.start, None, self._describe(number, signal, found))
                watch.open = signal, found, episode
                self._restart(name)
                return [episode]
        return []

    def _monitor(self, name: str, signal: str) -> ShiftDetector:
        if (name, signal) not in self._monitors:
            blocks = self.watches[name].blocks.setdefault(signal, Blocks())
            # Noise is judged by count alone. The others have daily cycles, so their blocks also cover some time.
            span = 0 if signal == "noise" else self._span
            self._monitors[name, signal] = ShiftDetector(blocks, positive=KINDS[signal] != "level", span=span)
        return self._monitors[name, signal]

    def _restart(self, name: str) -> None:
        self.watches[name].blocks.clear()
        for signal in KINDS:
            self._monitors.pop((name, signal), None)

    def _describe(self, number: int, signal: str, shift: Shift) -> str:
        name, way = self._variables.names[number], "rose" if shift.after > shift.before else "fell"
        if KINDS[signal] == "level" and self._variables.turn[number]:
            return f"The usual direction of {name} changed."
        subject, unit = {
            "noise": (f"The typical change between readings of {name}", 1),
            "rate": (f"The seconds between readings of {name}", SECOND),
            "level": (f"The average of {name}", 1),
            "error": (f"The mean forecast error of {name}", 1),
        }[signal]
        return f"{subject} {way} from {shift.before / unit:.5g} to {shift.after / unit:.5g}."


def _sensor_episode(change: SensorChange) -> Episode:
    if change.kind == "stuck":
        description = f"{change.variable} keeps repeating one value, although it used to vary."
    elif change.kind == "wild":
        description = f"{change.variable} keeps sending one value far from all its others, as a fault code would be."
    elif change.against:
        way = "risen" if change.value > 0 else "fallen"
        description = f"{change.variable} has {way} by {abs(change.value):.2g} against {change.against}, for days."
    elif change.for_good:
        description = "The entity never came back, so it is taken to have ended."
    else:
        description = f"{change.variable or 'The entity'} has been silent for far longer than usual."
    cause = ENDED if change.for_good else None
    return Episode(change.kind, change.variable, change.entity, change.start, change.end, description, cause=cause)
