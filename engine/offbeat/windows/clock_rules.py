"""What one time means to one entity's clock. Each takes the entity's ENTITY record, and times in microseconds."""

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Ints, Record, Records
from offbeat.base.durations import SECOND
from offbeat.windows.ticks import TICKS_PER_LOOKBACK
from offbeat.windows.variables import STATIC
from offbeat_connectors.readings import CLOSE, RETRACT, SET
from offbeat_models.runtime.compiled import compiled

ESTABLISHED = 3  # advances of a clock, before which it may itself be the wrong time
HABITUAL = 8  # advances, after which its gaps are known
RESET_RUN = 8  # older times, in step with the wall clock, that show a device's clock to have been set back
SILENT_GAPS = 4  # of the longest recent ones, after which a feed has stopped
SKEW = 300 * SECOND  # two clocks this close agree
SLIGHTLY_FAST = 60 * SECOND  # a time no further ahead of its arrival than this may only have been rounded up
TOO_FAST = 1800 * SECOND  # a live feed's time that is further ahead is likelier mistyped, or in the wrong zone
FADING = 0.9  # of the longest recent gap, at each new one
# What a reading or a retraction is to its entity.
PRESENT, HISTORY, AHEAD, BARRED = range(4)


@compiled
def current(time: int, arrival: int, lookback: int) -> bool:
    """Whether the wall clock bears a time out."""
    return -(lookback // 2) < time - arrival <= min(SKEW, lookback // 4)


@compiled
def on_time(time: int, arrival: int, newest: int) -> bool:
    """Whether a time agrees with the wall clock, while the `newest` that came before it is still in the future."""
    lead = newest - arrival
    return lead > SLIGHTLY_FAST and abs(time - arrival) <= min(SKEW, lead // 4)


@compiled
def early_bit(variable: int) -> int:
    return 1 << (variable % 63)


@compiled
def may_be_corrected(entity: Record, time: int, variable: int, action: int, arrival: int) -> bool:
    """Whether a reading may show that its device's clock was fast. Only the window can say for certain."""
    early = entity["early"] & early_bit(variable) != 0
    return action == SET and early and on_time(time, arrival, entity["clock"])


@compiled
def unexplained(entity: Record, time: int, arrival: int, lookback: int) -> bool:
    """Whether a time is further past the clock than the entity's habits and the wall time gone by account for."""
    jump = time - entity["clock"]
    excess, usual = jump - max(arrival - entity["arrived"], 0), 2 * entity["gap"]
    if entity["support"] < HABITUAL:
        far = jump > lookback and excess > lookback // 2
    else:
        live = abs(entity["arrived"] - entity["clock"]) < lookback // 4
        early = live and min(excess, time - arrival) > max(usual, TOO_FAST)
        far = early or excess > min(max(usual, lookback // 4), lookback)
    return bool(far) and not current(time, arrival, lookback)


@compiled
def standing_of(entity: Record, time: int, action: int, arrival: int, static: bool, lookback: int) -> int:
    running, closed = entity["support"] > 0, entity["closed"]
    old = running and time <= entity["clock"] - lookback
    if time <= closed - lookback and entity["unfounded"]:  # the close came first, and it is the close that is misdated
        return HISTORY if old else PRESENT
    if time <= closed:
        return HISTORY if old or action == RETRACT or time <= closed - lookback else BARRED
    if old:
        return PRESENT if static else HISTORY
    ahead = running and action == SET and time > entity["clock"] and unexplained(entity, time, arrival, lookback)
    return AHEAD if ahead else PRESENT


@compiled
def outvotes(entity: Record, time: int, action: int, arrival: int, lookback: int) -> bool:
    """Adds an older time to the entity's run of them, and says whether they now show its clock to be wrong."""
    if action != SET:
        return False
    clock, support, slack = entity["clock"], entity["support"], lookback // TICKS_PER_LOOKBACK
    untried = 0 < support < ESTABLISHED and abs(entity["arrived"] - clock) >= lookback
    in_future = clock - arrival > lookback // 2 and current(time, arrival, lookback)
    elapsed, advanced = arrival - entity["older_arrived"], time - entity["older_from"]
    if untried or in_future:
        fits = abs(time - entity["older_until"]) < lookback
    else:  # a device's clock keeps pace with the wall's, and a backlog races it
        fits = time >= entity["older_until"] - slack and abs(advanced - elapsed) <= elapsed // 2 + slack
    if not (fits and entity["older_times"]):
        entity["older_from"] = entity["older_until"] = time
        entity["older_arrived"], entity["older_times"] = arrival, 1
        return False
    entity["older_times"] += not entity["older_from"] <= time <= entity["older_until"]
    entity["older_from"], entity["older_until"] = min(entity["older_from"], time), max(entity["older_until"], time)
    if untried or in_future:
        return bool(entity["older_times"] > (support if untried else 1))
    stopped = arrival - entity["arrived"] >= max(SILENT_GAPS * max(entity["gap"], entity["lull"]), min(slack, SKEW))
    return bool(stopped and entity["older_times"] >= RESET_RUN and 0 < advanced <= 2 * elapsed <= 4 * advanced)


@compiled
def in_runs(rows: Records, table: Records) -> Flags:
    kept = np.empty(len(rows), np.bool_)
    for i in range(len(rows)):
        row, entity = rows[i], table[rows[i].slot]
        within = entity.older_from <= row.time <= entity.older_until
        kept[i] = entity.older_times > 0 and row.arrival >= entity.older_arrived and within
    return kept


@compiled
def enter(entity: Record, row: Record, past: bool, lookback: int, change: Record) -> None:
    """Fills in the change that an accepted row makes."""
    time, arrival, before = row["time"], row["arrival"], entity["clock"]
    # A static variable's old reading is mostly out of date. If the window takes it, the Engine owes a forecast.
    if not past and not (row["action"] == SET and entity["support"] and time <= before - lookback):
        if row["action"] == SET and (time > before or entity["support"] == 0):
            if entity["support"] and time - before <= lookback:
                entity["gap"] = max(time - before, int(FADING * entity["gap"]))
                if arrival > entity["arrived"]:
                    entity["lull"] = max(min(arrival - entity["arrived"], lookback), int(FADING * entity["lull"]))
                entity["support"] += 1
            else:
                entity["support"] = 1
            entity["clock"], entity["arrived"], entity["arrived_before"] = time, arrival, entity["arrived"]
            entity["older_times"] = 0
            if time <= entity["closed"]:
                entity["closed"], entity["unfounded"] = NEVER, False
        if entity["clock"] - arrival <= SLIGHTLY_FAST:
            entity["early"] = 0
        elif time - arrival > SLIGHTLY_FAST:
            entity["early"] |= early_bit(row["variable"])
        if entity["waiting"] == NEVER and entity["clock"] != NEVER:
            entity["waiting"] = arrival
        entity["idle"] = 0
    change["time"], change["value"], change["before"], change["clock"] = time, row["value"], before, entity["clock"]
    change["slot"], change["variable"], change["action"] = row["slot"], row["variable"], row["action"]
    change["past"], change["source"], change["record"] = past, row["source"], row["record"]
    change["arrival"] = arrival
    change["remembered"] = past and row["action"] == SET and time > entity["closed"]


@compiled
def accept_ordinary(
    rows: Records, table: Records, unusual: Flags, kind: Ints, lookback: int, out: Records
) -> tuple[Records, Flags, Flags]:
    """Returns the changes, written to `out`; which rows are left for Python; and which of the others were history."""
    left, past, count = np.zeros(len(rows), np.bool_), np.zeros(len(rows), np.bool_), 0
    for i in range(len(rows)):
        row = rows[i]
        entity, standing = table[row.slot], BARRED
        if not (unusual[row.slot] or row.action == CLOSE or (row.action == RETRACT and row.time == entity.clock)):
            standing = standing_of(entity, row.time, row.action, row.arrival, kind[row.variable] == STATIC, lookback)
        # Python comes to the same answer, since adding one time to a run twice changes nothing.
        if standing == HISTORY and not outvotes(entity, row.time, row.action, row.arrival, lookback):
            past[i] = True
        elif standing != PRESENT or may_be_corrected(entity, row.time, row.variable, row.action, row.arrival):
            unusual[row.slot] = left[i] = True
            continue
        enter(entity, row, past[i], lookback, out[count])
        count += 1
    return out[:count], left, past
