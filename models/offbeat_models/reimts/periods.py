"""Chooses ReIMTS's periods from a sample of the training windows."""

import numpy as np

from offbeat_models.contract import Batch

MAX_PERIODS = 2
MIN_ROWS = 4  # in the newest part of a typical window
LAG_BINS = 48  # per look-back
MIN_PAIRS = 20
MIN_DIP = 0.15


def choose_periods(sample: Batch) -> list[float]:
    """In look-backs. The first is the data's own cycle, if it has one, and otherwise half the look-back. The next
    is half of that, if a typical window has enough rows to fill it."""
    periods = [_cycle(sample) or 0.5]
    while len(periods) < MAX_PERIODS and _typical_rows(sample, periods[-1] / 2) >= MIN_ROWS:
        periods.append(periods[-1] / 2)
    return periods


def _typical_rows(sample: Batch, period: float) -> float:
    recent = sample.cell_time > 1 - period
    rows = (sample.series_window[sample.cell_series()] << 32 | sample.cell_row)[recent].unique()
    return float(np.median(np.bincount(rows.numpy() >> 32, minlength=len(sample.span))))


def _cycle(sample: Batch) -> float | None:
    """Readings a cycle apart are more alike than readings less far apart. This finds the deepest such dip in any
    variable's mean distance from its last reading, which needs no regular grid."""
    series, time, value = sample.cell_series().numpy(), sample.cell_time.numpy(), sample.cell_value.numpy()
    last, variable = sample.series_start.numpy()[series + 1] - 1, sample.series_variable.numpy()[series]
    shape = (variable.max(initial=0) + 1, LAG_BINS + 1)
    place = np.ravel_multi_index((variable, np.rint((time[last] - time) * LAG_BINS).astype(int)), shape, mode="clip")
    gap = abs(value - value[last]).astype(float)
    pairs, total, squares = (np.bincount(place, w, shape[0] * shape[1]).reshape(shape) for w in (None, gap, gap**2))
    mean = np.where(pairs >= MIN_PAIRS, total / pairs.clip(1), np.nan)
    doubt = 3 * np.sqrt((squares / pairs.clip(1) - mean**2).clip(0) / pairs.clip(1))
    peak = np.fmax.accumulate(mean - doubt, axis=1)
    dips = np.nan_to_num(1 - (mean + doubt) / np.where(peak > 0, peak, np.nan)).max(axis=0)
    # Under an eighth of the look-back would make too many parts, and over three quarters next to no cut.
    lags = np.arange(LAG_BINS // 8, 3 * LAG_BINS // 4 + 1)
    deep = lags[dips[lags] >= max(0.9 * dips[lags].max(), MIN_DIP)]
    if not len(deep):
        return None
    # Multiples of a cycle dip about as deeply as it does, so the first dip is the one.
    first = deep[deep < 1.5 * deep[0]]
    return float(first[dips[first].argmax()]) / LAG_BINS
