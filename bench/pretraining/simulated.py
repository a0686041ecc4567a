"""Simulated feeds, for what the real ones lack: every cadence, and steps, ramps, pulses and cycles of every length."""

import numpy as np
from scipy.signal import lfilter

from offbeat.base.durations import DAY, HOUR, SECOND

MINUTE = 60 * SECOND
GAPS = [SECOND, 10 * SECOND, MINUTE, 5 * MINUTE, 5 * MINUTE, 10 * MINUTE, *[15 * MINUTE] * 3, 30 * MINUTE, HOUR, DAY]


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + 1e-9)


def _smoothed(values: np.ndarray, *constants: float) -> np.ndarray:
    """By one exponential filter for each time constant, in readings."""
    for constant in constants:
        values = lfilter([1 - np.exp(-1 / constant)], [1, -np.exp(-1 / constant)], values)
    return values


def _wandering(rng: np.random.Generator, time: np.ndarray, gap: int) -> np.ndarray:
    slow = _between(rng, 1, 600)
    constants = [slow, *(_between(rng, 0.3, slow / 2 + 1) for _ in range(rng.choice(3, p=[0.4, 0.45, 0.15])))]
    unrest = np.exp(rng.uniform(0, 0.7) * _standard(_smoothed(rng.normal(size=len(time)), _between(rng, 5, 200))))
    return _smoothed(unrest * rng.standard_t(rng.uniform(3, 12), len(time)), *constants)


def _cycle(rng: np.random.Generator, time: np.ndarray, gap: int) -> np.ndarray:
    """Mostly of a day, and then often lower on two days of the week. Its size wanders, and so may its phase."""
    period = (
        DAY if gap < DAY and rng.random() < 0.75 else 7 * DAY if rng.random() < 0.3 else gap * _between(rng, 5, 200)
    )
    turns = time / period
    drift = _standard(_smoothed(rng.normal(size=(2, len(time))), *[min(period / gap, len(time))] * 2))
    phase = turns + drift[0] * (0.01 if period in (DAY, 7 * DAY) else 0.2) * rng.random()
    sharpness = rng.uniform(0.7, 2.5)
    shape = sum(rng.rayleigh() / k**sharpness * np.sin(2 * np.pi * (k * phase + rng.random())) for k in range(1, 7))
    shape = _standard(shape)
    shape = shape.clip(rng.uniform(-1, 0.5)) if rng.random() < 0.25 else shape
    shape = (shape - shape.min()) * np.exp(rng.uniform(0, 0.5) ** 1.5 * drift[1])
    if period == DAY and rng.random() < 0.4:
        shape *= np.where((turns + rng.uniform(0, 7)) % 7 < 2, rng.uniform(0.2, 0.95), 1)
    return shape


def _pulses(rng: np.random.Generator, time: np.ndarray, gap: int) -> np.ndarray:
    """Events that rise quickly and fade slowly. They come at random, or at about the same hours of each day."""
    apart = _between(rng, 8, 300)
    chance = np.full(len(time), 1 / apart)
    if gap < HOUR and rng.random() < 0.6:
        hours, blur = rng.random(rng.integers(1, 6)), _between(rng, 0.005, 0.05)
        days = np.arange(time[0] // DAY, time[-1] // DAY + 1)[:, None]
        events = ((days + hours + rng.normal(0, blur, (len(days), len(hours)))).ravel() * DAY - time[0]) // gap
        chance, apart = 0.15 * chance + 0.9 * np.isin(np.arange(len(time)), events), DAY / gap / len(hours)
    sizes = (rng.random(len(time)) < chance) * rng.lognormal(0, rng.uniform(0.2, 0.9), len(time))
    fading = apart * _between(rng, 0.04, 0.6)
    rises = [fading * _between(rng, 0.1, 1) for _ in range(rng.integers(3))]
    return _smoothed(sizes, fading, *rises) * (1 if rng.random() < 0.8 else -1)


def _steps(rng: np.random.Generator, time: np.ndarray, gap: int) -> np.ndarray:
    changes = rng.random(len(time)) < 1 / _between(rng, 10, 500)
    levels = rng.standard_t(2.5, changes.sum() + 1)
    return (levels.cumsum() if rng.random() < 0.6 else levels)[changes.cumsum()]


def _ramps(rng: np.random.Generator, time: np.ndarray, gap: int) -> np.ndarray:
    changes = rng.random(len(time)) < 1 / _between(rng, 15, 500)
    climb = rng.normal(rng.choice([0, 0, 2, -2]), 1, changes.sum() + 1)[changes.cumsum()].cumsum()
    return climb % (np.ptp(climb) * _between(rng, 0.005, 0.1) + 1e-9) if rng.random() < 0.3 else climb


def _states(rng: np.random.Generator, time: np.ndarray, gap: int) -> np.ndarray:
    """Rests at one end of a few coarse levels, and leaves it for spells in which it moves among the others."""
    unrest = _standard(_wandering(rng, time, gap)) - rng.uniform(-0.8, 1.3)
    held = (rng.random(len(time)) < _between(rng, 0.1, 1)).cumsum()
    depth = (unrest + rng.normal(0, rng.uniform(0, 0.5), held[-1] + 1)[held])[np.searchsorted(held, held)].clip(0)
    depth = 1 - np.exp(-_between(rng, 0.5, 8) * depth)
    return np.round((1 - depth if rng.random() < 0.7 else depth) * _between(rng, 3, 100))


PARTS = {_wandering: 0.8, _cycle: 0.55, _pulses: 0.35, _steps: 0.2, _ramps: 0.12}


def _variable(rng: np.random.Generator, time: np.ndarray, gap: int) -> np.ndarray:
    if rng.random() < 0.15:
        return _states(rng, time, gap)
    parts = [part for part, chance in PARTS.items() if rng.random() < chance] or [_steps]
    values = _standard(sum(_between(rng, 0.15, 1) * _standard(part(rng, time, gap)) for part in parts))
    values += rng.normal(0, _between(rng, 0.003, 0.6) * (rng.random() < 0.8), len(time))
    match rng.integers(8):
        case 0:
            values = _standard(np.exp(rng.uniform(0.3, 1) * values.clip(-4, 4)))
        case 1:
            values = values.clip(max=rng.uniform(-0.5, 1.5))
        case 2:
            values = values.clip(rng.uniform(-1.5, 1))
    values += -values.min() if rng.random() < 0.3 else _between(rng, 0.1, 300)
    if rng.random() < 0.1:
        values += (rng.random(len(time)) < 0.004) * rng.normal(0, 8, len(time))
    return np.round(values * (steps := _between(rng, 1, 100))) / steps if rng.random() < 0.6 else values


def feed(rng: np.random.Generator, readings: int) -> tuple[int, np.ndarray, np.ndarray]:
    """The gap, the times, and the values of a few variables, of which one may follow another."""
    gap, count = int(rng.choice(GAPS)), int(rng.choice([1, 2, 3, 6]))
    time = rng.integers(18_000, 20_000) * DAY + gap * np.arange(readings // count)
    values = np.stack([_variable(rng, time, gap) for _ in range(count)])
    if count > 1 and rng.random() < 0.3:
        values[1] += values[1].std() * rng.normal(0, 2) * _standard(np.roll(values[0], rng.integers(4)))
    return gap, time, values
