"""What today's models are shown of a series' history: sums over its believed readings, kept up as each is taken.

Each reading counts for less with age, by a factor of e in `fading`, which is half of `forecast.memory`. The newest
waits outside the sums, since the reading after it may bear it out or show it to be a glitch.
"""

import numpy as np

from offbeat.base.arrays import NEVER, Ints, Record, Records
from offbeat.base.durations import DAY
from offbeat.windows.screening import counter_rise, is_believed
from offbeat.windows.variables import AMOUNT, COUNTER, STATIC
from offbeat_models.runtime.compiled import compiled

DAY_BINS = 24
WEEK_BINS = 28
RECENT = 4  # times as fast as the rest, at which `recent` forgets
CUT_OFF = 30.0  # mean distances from the mean, past which a level counts as no further out
FORGOTTEN = 6  # factors of e, past which a reading has no say at all, not even in where the sums are measured from
SETTLED = 8.0  # readings, before which that distance is not known
NEGLIGIBLE = 1e-4  # a weight that is only what rounding has left of a subtraction
UNSEEN = -1  # `first` of a summary that has had no reading
# Sums are of values less `reference`, each times its weight. `day` and `week` are sums (0) and weights (1) by the time
# of day and of the week. An angle has its cosines in `day`, and its sines in the place of `week`.
SUMS = ("weight", "total", "spread", "moves", "positive", "recent", "recent_weight")
SUMMARY = np.dtype(
    [
        ("first", np.int64),  # the times of the oldest and the newest reading in the sums
        ("newest", np.int64),
        ("last", np.float64),  # the value of that newest
        ("waiting_time", np.int64),
        ("waiting", np.float64),  # NaN if there is none, or it was retracted
        ("previous", np.float64),  # the value before the one that waits, whether or not it was believed
        ("previous_late", np.float64),  # the last value that came out of order
        ("largest", np.float64),  # the size of the largest value that was believed
        ("base_time", np.int64),
        ("base", np.float64),  # a counter's last trusted total
        ("carried_from", np.int64),  # the sums have the readings between these times from a format that had no bins
        ("carried_until", np.int64),
        *((name, np.float32) for name in ("reference", *SUMS)),
        ("variable", np.int32),
        ("day", np.float32, (2, DAY_BINS)),
        ("week", np.float32, (2, WEEK_BINS)),
    ]
)
BLANK = np.zeros(1, SUMMARY)
BLANK["first"] = UNSEEN
BLANK[["waiting_time", "carried_from", "carried_until"]] = NEVER
BLANK[["waiting", "previous", "previous_late", "base"]] = np.nan


@compiled
def place_in(time: int, cycle: int, bins: int) -> tuple[int, int, float]:
    """The two bins whose centres lie either side of a time, and the second one's share of it."""
    position = time % cycle * (bins / cycle)
    before = min(int(position), bins - 1)
    return before, (before + 1) % bins, position - before


@compiled
def scale_weights(row: Record, factor: float, recent_factor: float) -> None:
    row["weight"] *= factor
    row["total"] *= factor
    row["spread"] *= factor
    row["moves"] *= factor
    row["positive"] *= factor
    row["recent"] *= recent_factor
    row["recent_weight"] *= recent_factor
    for part in range(2):
        for place in range(DAY_BINS):
            row["day"][part, place] *= factor
        for place in range(WEEK_BINS):
            row["week"][part, place] *= factor


@compiled
def epoch(row: Record, fading: int) -> int:
    """The time at which a reading has a weight of 1. It moves in whole steps, so that few readings scale a row."""
    return int(row["newest"] // fading * fading)


@compiled
def _move_on(row: Record, time: int, value: float, fading: int) -> None:
    """Makes this reading the newest, and fades the sums if that moves the epoch."""
    before = epoch(row, fading)
    row["newest"] = time
    row["last"] = value
    if epoch(row, fading) > before:
        factor = np.exp((before - epoch(row, fading)) / fading)
        scale_weights(row, factor, factor**RECENT)


@compiled
def remember(row: Record, time: int, value: float, count: float, rule: Record, fading: int) -> None:
    """Adds so many believed readings of one value to the sums. A counter's value is its rise."""
    turn = rule["turn"]
    is_amount = rule["kind"] == AMOUNT or rule["kind"] == COUNTER
    if row["first"] == UNSEEN or time > row["newest"] + FORGOTTEN * fading:
        scale_weights(row, 0.0, 0.0)
        row["first"] = row["newest"] = time
        row["last"] = value
        row["reference"] = 0.0 if is_amount else value
    previous = value if rule["kind"] == COUNTER else row["last"]
    onward = time > row["newest"]
    if onward:
        _move_on(row, time, value, fading)
    row["first"] = min(row["first"], time)
    row["largest"] = max(row["largest"], abs(value))
    faded = np.exp((time - epoch(row, fading)) / fading)
    weight = count * faded
    known = max(np.float64(row["weight"]), 1e-30)
    hour, next_hour, share = place_in(time, DAY, DAY_BINS)
    if turn:
        move = distance = abs((value - previous + turn / 2) % turn - turn / 2)
        bearing = 2 * np.pi * value / turn
        change = np.cos(bearing)
        row["week"][0, hour] += (1 - share) * weight * np.sin(bearing)
        row["week"][0, next_hour] += share * weight * np.sin(bearing)
    else:
        mean = row["total"] / known
        usual = row["spread"] / known
        reach = CUT_OFF * usual if usual and known >= SETTLED and not is_amount else np.inf
        change = min(max(value - row["reference"], mean - reach), mean + reach)
        move = min(abs(value - previous), reach)
        distance = abs(change - mean)
        part, next_part, ahead = place_in(time, 7 * DAY, WEEK_BINS)
        for place, portion in ((part, 1 - ahead), (next_part, ahead)):
            row["week"][0, place] += portion * weight * change
            row["week"][1, place] += portion * weight
    for place, portion in ((hour, 1 - share), (next_hour, share)):
        row["day"][0, place] += portion * weight * change
        row["day"][1, place] += portion * weight
    row["moves"] += weight * (move if onward else row["moves"] / known)
    row["weight"] += weight
    row["total"] += weight * change
    row["spread"] += weight * distance
    row["positive"] += weight * (value > 0)
    row["recent"] += count * faded**RECENT * change
    row["recent_weight"] += count * faded**RECENT


@compiled
def advance(row: Record, time: int, value: float, rule: Record, fading: int) -> float:
    """Judges the waiting reading by this later one, which waits in its turn. Returns what was remembered, or NaN."""
    judged = row["waiting"]
    judged_time = row["waiting_time"]
    following = value
    row["waiting"] = value
    row["waiting_time"] = time
    if time > judged_time + FORGOTTEN * fading:
        scale_weights(row, 0.0, 0.0)
        row["first"] = UNSEEN
        row["largest"] = 0.0
        row["previous"] = row["base"] = np.nan
        return np.nan
    if rule["kind"] == COUNTER and not np.isnan(judged):
        following = value - judged
        judged = _rise(row, judged_time, judged, rule["max_rate"])
    if np.isnan(judged):
        return np.nan
    believed = is_believed(judged, row["previous"], following, row["largest"], rule)
    row["previous"] = judged
    if not believed:
        return np.nan
    remember(row, judged_time, judged, 1.0, rule, fading)
    return float(judged)


@compiled
def _rise(row: Record, time: int, total: float, max_rate: float) -> float:
    """Returns a counter's rise up to the total before the waiting one: NaN for its first, and 0 for a glitch."""
    rise = np.nan
    if not np.isnan(row["base"]):
        elapsed = time - row["base_time"]
        rise = counter_rise(row["base"], total, row["waiting"], elapsed, row["waiting_time"] - time, max_rate)
        if np.isnan(rise):
            return 0.0
    row["base"] = total
    row["base_time"] = time
    return rise


@compiled
def add_late(row: Record, time: int, value: float, rule: Record, fading: int) -> bool:
    """Judges at once a reading that is older than the waiting one, and says whether it was believed."""
    believed = is_believed(value, row["previous_late"], row["waiting"], row["largest"], rule)
    row["previous_late"] = value
    if believed and not row["carried_from"] <= time <= row["carried_until"]:
        remember(row, time, value, 1.0, rule, fading)
    return believed


@compiled
def add_sums(row: Record, other: Record, sign: float, turn: float, fading: int) -> None:
    """Adds another summary's sums to these, or with a `sign` of -1 takes them away."""
    if other["first"] == UNSEEN:
        return
    if row["first"] == UNSEEN:
        row["first"] = row["newest"] = other["first"]
        row["last"] = other["last"]
        row["reference"] = other["reference"]
    if other["newest"] > row["newest"]:
        _move_on(row, other["newest"], other["last"], fading)
    row["first"] = min(row["first"], other["first"])
    faded = np.exp((epoch(other, fading) - epoch(row, fading)) / fading)
    factor = sign * faded
    shift = 0.0 if turn else np.float64(other["reference"]) - row["reference"]
    row["weight"] += factor * other["weight"]
    row["total"] += factor * (other["total"] + shift * other["weight"])
    row["spread"] += factor * other["spread"]
    row["moves"] += factor * other["moves"]
    row["positive"] += factor * other["positive"]
    row["recent"] += sign * faded**RECENT * (other["recent"] + shift * other["recent_weight"])
    row["recent_weight"] += sign * faded**RECENT * other["recent_weight"]
    for place in range(DAY_BINS):
        row["day"][0, place] += factor * (other["day"][0, place] + shift * other["day"][1, place])
        row["day"][1, place] += factor * other["day"][1, place]
    for place in range(WEEK_BINS):
        row["week"][0, place] += factor * (other["week"][0, place] + shift * other["week"][1, place])
        row["week"][1, place] += factor * other["week"][1, place]


@compiled
def tidy(row: Record, turn: float) -> None:
    """Clears what a subtraction has left below zero, or with next to no weight."""
    if row["weight"] < NEGLIGIBLE:
        scale_weights(row, 0.0, 0.0)
        row["first"] = UNSEEN
    if row["recent_weight"] < NEGLIGIBLE:
        row["recent"] = row["recent_weight"] = 0.0
    row["spread"] = max(row["spread"], 0.0)
    row["moves"] = max(row["moves"], 0.0)
    row["positive"] = min(max(row["positive"], 0.0), row["weight"])
    for place in range(DAY_BINS):
        if row["day"][1, place] < NEGLIGIBLE:
            row["day"][0, place] = row["day"][1, place] = 0.0
            if turn:
                row["week"][0, place] = 0.0
    for place in range(0 if turn else WEEK_BINS):
        if row["week"][1, place] < NEGLIGIBLE:
            row["week"][0, place] = row["week"][1, place] = 0.0


@compiled
def recall(
    edges: Ints,
    cells: Records,
    since: Ints,
    table: Records,
    start: Ints,
    places: Ints,
    older: Records,
    begin: Ints,
    end: Ints,
    blank: Records,
    rules: Records,
    fading: int,
) -> tuple[Ints, Records]:
    """Returns where each window's summaries start, and those of its variables. A reading at `since` has weight 1.

    Window w has `cells` from `edges[w]`. Its summaries so far are `table[places]` from `start[w]`, and have yet to take
    in `older[begin[w] : end[w]]`.
    """
    rows = np.empty(len(places) + np.minimum(end - begin, len(rules)).sum(), blank.dtype)
    first = np.zeros(len(since) + 1, np.int64)
    oldest_cell = np.full(len(rules), -1)  # by variable. One that is before the window's edge is another window's.
    place = np.full(len(rules), -1)
    count = 0
    for w in range(len(since)):
        if start[w] < start[w + 1] or begin[w] < end[w]:
            for i in range(edges[w + 1] - 1, edges[w] - 1, -1):
                oldest_cell[cells[i].variable] = i
        for i in range(start[w], start[w + 1]):
            v = table[places[i]].variable
            if oldest_cell[v] >= edges[w] and table[places[i]].waiting_time != NEVER:
                rows[count] = table[places[i]]
                place[v] = count
                count += 1
        for i in range(begin[w], end[w]):
            v = older[i].variable
            if oldest_cell[v] < edges[w] or rules[v].kind == STATIC:
                continue
            if place[v] < first[w]:
                rows[count] = blank[0]
                rows[count].variable = v
                place[v] = count
                count += 1
            row = rows[place[v]]
            if older[i].time > row.waiting_time:
                advance(row, older[i].time, older[i].value, rules[v], fading)
            elif older[i].time < row.waiting_time and rules[v].kind != COUNTER:
                add_late(row, older[i].time, older[i].value, rules[v], fading)
        for i in range(first[w], count):
            cell = cells[oldest_cell[rows[i].variable]]
            if cell.time > rows[i].waiting_time:
                advance(rows[i], cell.time, cell.value, rules[cell.variable], fading)
            factor = np.exp(min((epoch(rows[i], fading) - since[w]) / fading, 1.0))
            scale_weights(rows[i], factor, factor**RECENT)
        first[w + 1] = count
    return first, rows[:count]
