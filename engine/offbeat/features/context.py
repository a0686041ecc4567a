"""What a series' longer past suggests: its rhythm, its long memory, and its usual course over a day and a week."""

from dataclasses import dataclass

import numpy as np

from offbeat.base.arrays import Floats, Ints, Record, Records
from offbeat.base.durations import DAY, HOUR
from offbeat.features.rhythm import GRID, GRID_READINGS, LAGS, RHYTHM, describe_rhythm, value_at
from offbeat.features.series import HIGHEST, LOWEST, VALUE, Series
from offbeat.windows.summary import DAY_BINS, WEEK_BINS, place_in
from offbeat_models.runtime.compiled import compiled

# The day's profile takes in the window but for its last hours. The hour now and the hours to come then rest on the
# same days, and today's level cannot pass for a part of the cycle.
UNPROFILED = 2 * HOUR
STRANGE_MEMORY = 300.0  # times the window's spread, past which a memory is of a fault, or of something else
SPAN_POINTS = 12
# In the variable's unit: values less the last, then sizes.
LEVELS = ("recent_mean", "long_mean", "usual", "usual_quarter_ago", "usual_one_ago")
SIZES = ("long_spread", "long_moves", "day_swing", "week_swing")
# `remembered` is the memory's weight in readings, and `reach` the time that it covers. A skill is from -1 to 1: how
# well the memory's profile foretold the window.
_REST = ("remembered", "reach", "long_positive", "day_skill", "week_skill")
CONTEXT = np.dtype([*RHYTHM, *((name, np.float64) for name in (*LEVELS, *SIZES, *_REST))])
# Where a series would be at a later time, less its last value, if it did as each of these says. The first three are
# levels that it was at, and the rest add to the last value a change that it made.
COURSES = ("yesterday", "usual", "last_period", "as_yesterday", "as_usual", "as_last_period", "as_last_week", "trend")


@dataclass(frozen=True)
class Context:
    """Of some of a batch's series."""

    rows: Records  # CONTEXT
    day: Floats  # (series, 2, DAY_BINS) values less the last, and their weights
    week: Floats  # (series, 2, WEEK_BINS) departures from the other days, and their weights


def context_of(series: Series, chosen: Ints, timescale: int) -> Context:
    count = len(chosen)
    context = Context(np.zeros(count, CONTEXT), np.zeros((count, 2, DAY_BINS)), np.zeros((count, 2, WEEK_BINS)))
    cells, memory = (series.start, series.time, series.value), (series.memory, series.remembered)
    turn = series.variables.turn[series.variable]
    _describe(*cells, series.features, *memory, turn, chosen, timescale, context.rows, context.day, context.week)
    return context


@compiled
def _read(profile: Floats, s: int, cycle: int, time: int) -> tuple[float, float]:
    """The value and its weight. Where there is none, as between the hours at which a station reports, both are 0."""
    before, after, share = place_in(time, cycle, profile.shape[2])
    first, second = (1 - share) * profile[s, 1, before], share * profile[s, 1, after]
    return (first * profile[s, 0, before] + second * profile[s, 0, after]) / (first + second + 1e-9), first + second


@compiled
def _settle(sums: Floats, turn: float, day: Floats, s: int) -> tuple[float, float]:
    """From sums of values (or cosines), weights and sines. Returns their mean, and the bins' mean distance from it."""
    total = weight = sines = swing = 0.0
    for hour in range(DAY_BINS):
        total, weight, sines = total + sums[0, hour], weight + sums[1, hour], sines + sums[2, hour]
    mean = _mean(total, weight, sines, turn)
    for hour in range(DAY_BINS):
        day[s, 0, hour], day[s, 1, hour] = _mean(sums[0, hour], sums[1, hour], sums[2, hour], turn), sums[1, hour]
        swing += sums[1, hour] * abs(day[s, 0, hour] - mean)
    return mean, swing / (weight + 1e-9)


@compiled
def _mean(total: float, weight: float, sines: float, turn: float) -> float:
    """That of angles is shrunk as far as they disagree."""
    if turn:
        total = np.arctan2(sines, total) * turn / (2 * np.pi) * np.hypot(sines, total)
    return total / (weight + 1e-9)


@compiled
def _skill(grid: Floats, profile: Floats, s: int, cycle: int, since: int, spacing: float, lag: int) -> float:
    """How alike the changes of the grid and of the profile are, over a `lag` in time."""
    both = squares = 0.0
    stride = min(max(int(lag / spacing), 2), GRID // 4)
    before, known = 0.0, False
    for point in range((GRID - 1) % stride, GRID, stride):
        here, weight = _read(profile, s, cycle, since + int(point * spacing))
        if known and weight > 0:
            seen, foretold = grid[point] - grid[point - stride], here - before
            both, squares = both + seen * foretold, squares + seen * seen + foretold * foretold
        before, known = here, weight > 0
    return 2 * both / squares if squares else 0.0


@compiled
def _open(row: Record, last: float, turn: float, sums: Floats, week: Floats, s: int, own: Record) -> None:
    """Reads a memory into `sums`, `week` and `own`, with values less the last."""
    weight, shift = np.float64(row["weight"]), row["reference"] - last
    own["remembered"], own["reach"] = weight, row["newest"] - row["first"]
    own["long_spread"], own["long_moves"] = row["spread"] / weight, row["moves"] / weight
    own["long_positive"] = row["positive"] / weight
    if turn:
        cosine, sine = np.cos(2 * np.pi * last / turn), np.sin(2 * np.pi * last / turn)
        for hour in range(DAY_BINS):
            x, sums[1, hour], y = row["day"][0, hour], row["day"][1, hour], row["week"][0, hour]
            sums[0, hour], sums[2, hour] = x * cosine + y * sine, y * cosine - x * sine
        return
    own["recent_mean"] = shift + row["recent"] / row["recent_weight"] if row["recent_weight"] > 1e-20 else 0.0
    for hour in range(DAY_BINS):
        sums[0, hour], sums[1, hour] = row["day"][0, hour] + shift * row["day"][1, hour], row["day"][1, hour]
    parts, least = WEEK_BINS // 7, 0.02 * weight / WEEK_BINS
    for part in range(parts if own["reach"] >= 3 * DAY else 0):
        total = days = 0.0
        for place in range(part, WEEK_BINS, parts):
            if row["week"][1, place] > least:
                week[s, 0, place], week[s, 1, place] = row["week"][0, place] / row["week"][1, place], 1.0
                total, days = total + week[s, 0, place], days + 1
        for place in range(part, WEEK_BINS, parts):
            week[s, 0, place] -= week[s, 1, place] * total / max(days, 1.0)
            own["week_swing"] += abs(week[s, 0, place]) / WEEK_BINS


@compiled
def _describe(
    start: Ints,
    time: Ints,
    value: Floats,
    features: Records,
    memory: Records,
    remembered: Ints,
    turns: Floats,
    chosen: Ints,
    timescale: int,
    rows: Records,
    day: Floats,
    week: Floats,
) -> None:
    grid, strays, sums = np.empty(GRID), np.empty(LAGS), np.empty((3, DAY_BINS))
    for s in range(len(chosen)):
        own, seen, turn, place = rows[s], features[chosen[s]], turns[chosen[s]], remembered[chosen[s]]
        first, end = start[chosen[s]], start[chosen[s] + 1]
        until, gridded = time[end - 1], end - first >= GRID_READINGS
        describe_rhythm(time, value, first, end, timescale, grid, strays, own)
        sums.fill(0)
        if place >= 0 and memory[place].weight > 1e-3:
            row = memory[place]
            if not (gridded and row.spread / row.weight > STRANGE_MEMORY * seen.spread > 0):
                _open(row, seen.last, turn, sums, week, s, own)
                own.long_mean = _settle(sums, turn, day, s)[0]
        if own.remembered and gridded:
            spacing = seen.extent / (GRID - 1)
            own.day_skill = _skill(grid, day, s, DAY, time[first], spacing, 3 * HOUR)
            own.week_skill = _skill(grid, week, s, 7 * DAY, time[first], spacing, 12 * HOUR) if own.week_swing else 0.0
        for i in range(first, end):
            if time[i] > until - UNPROFILED:
                break
            change, sine = value[i] - seen.last, 0.0
            if turn:
                change, sine = np.cos(2 * np.pi * change / turn), np.sin(2 * np.pi * change / turn)
            hour, next_hour, share = place_in(time[i], DAY, DAY_BINS)
            for at, portion in ((hour, 1 - share), (next_hour, share)):
                sums[0, at], sums[1, at] = sums[0, at] + portion * change, sums[1, at] + portion
                sums[2, at] += portion * sine
        own.day_swing = _settle(sums, turn, day, s)[1]
        own.usual, own.usual_quarter_ago = _read(day, s, DAY, until)[0], _read(day, s, DAY, until - timescale // 4)[0]
        own.usual_one_ago = _read(day, s, DAY, until - timescale)[0]


@compiled
def _repeated(time: Ints, value: Floats, first: int, end: int, period: int, when: int) -> tuple[float, float, bool]:
    """The level whole periods before `when`, less the last; the change that led to it; and whether there was one."""
    until = time[end - 1]
    back = max(-((until - when) // period), 1) * period
    if when - back < time[first] - period // 24:
        return 0.0, 0.0, False
    level = value_at(time, value, first, end, when - back)
    return level - value[end - 1], level - value_at(time, value, first, end, until - back), True


@compiled
def courses(
    start: Ints,
    time: Ints,
    value: Floats,
    features: Records,
    chosen: Ints,
    rows: Records,
    day: Floats,
    week: Floats,
    found: Ints,
    newest: Ints,
    target: Ints,
    span: Ints,
    expected: Floats,
    timescale: int,
) -> tuple[Floats, Floats]:
    """Per query: its COURSES, and the evidence for yesterday's, for the day's profile (in readings) and the week's.

    For a span, each course is the lowest, highest or mean that it gives along the way.
    """
    out, evidence, one = np.zeros((len(found), len(COURSES))), np.zeros((len(found), 3)), np.zeros(len(COURSES))
    for q in range(len(found)):
        if found[q] < 0:
            continue
        s, first, end = found[q], start[chosen[found[q]]], start[chosen[found[q]] + 1]
        until, points = time[end - 1], 1 if span[q] == VALUE else min(round(expected[q]), SPAN_POINTS)
        (usual, now), (weekly, this_week) = _read(day, s, DAY, until), _read(week, s, 7 * DAY, until)
        for point in range(points):
            when = target[q] - (target[q] - newest[q]) // points * point
            one[0], one[3], yesterday = _repeated(time, value, first, end, DAY, when)
            if rows[s].period:
                one[2], one[5], _ = _repeated(time, value, first, end, max(int(rows[s].period), 1), when)
            else:
                one[2] = one[5] = 0.0
            (one[1], then), (later, that_week) = _read(day, s, DAY, when), _read(week, s, 7 * DAY, when)
            one[4], one[6] = (one[1] - usual) * (min(now, then) > 0), (later - weekly) * this_week * that_week
            one[7] = features[chosen[s]].slope * min((when - until) / timescale, 2.0)
            evidence[q, 0] += yesterday / points
            evidence[q, 1] += min(now, then) / points
            evidence[q, 2] += this_week * that_week / points
            for k in range(len(COURSES)):
                if span[q] in (LOWEST, HIGHEST) and point:
                    out[q, k] = min(out[q, k], one[k]) if span[q] == LOWEST else max(out[q, k], one[k])
                else:
                    out[q, k] += one[k] if span[q] in (LOWEST, HIGHEST) else one[k] / points
    return out, evidence
