"""What an alert rule asks of a forecast: the chance that a reading will cross its threshold, at any time in a span."""

import numpy as np
from scipy import special

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.base.durations import SECOND
from offbeat.features.series import HIGHEST, LOWEST, VALUE, Queries, Series
from offbeat.forecasting.calibration import RULE_LOG_ODDS, Calibration, rule_key
from offbeat.forecasting.forecaster import chance_above
from offbeat.forecasting.novelty import MEDIAN
from offbeat.settings import AlertSettings

LEADS = 4  # evenly spaced up to a rule's horizon
ASKED = LEADS + 1  # of each window: those, and the span
# What a forecast says of one rule and window: the chance, the span's median, and the likely time of a crossing.
OUTLOOK = np.dtype([("chance", np.float64), ("extreme", np.float64), ("crossing", np.int64)])


def questions(rule: AlertSettings, series: Series, origins: Ints) -> Queries:
    """Of every window that has its variable."""
    (number,) = series.variables.find([rule.variable or ""])
    window = series.window[series.variable == number]
    times = origins[window, None] + rule.span * np.arange(1, ASKED + 1).clip(max=LEADS) // LEADS
    spans = np.tile([*[VALUE] * LEADS, HIGHEST if rule.side > 0 else LOWEST], len(window))
    return Queries(window.repeat(ASKED), np.full(times.size, number), times.ravel(), spans)


def chances_past(rule: AlertSettings, quantiles: Floats, thresholds: Floats | float) -> Floats:
    """(windows, ASKED), uncalibrated."""
    turned, each = quantiles if rule.side > 0 else -quantiles[:, ::-1], np.zeros(len(quantiles) // ASKED) + thresholds
    return chance_above(turned, (rule.side * each).repeat(ASKED)).reshape(-1, ASKED)


def log_odds_of(
    rule: AlertSettings, series: Series, asked: Queries, past: Floats, thresholds: Floats | float
) -> tuple[Floats, Flags]:
    """Per window asked about: those of the span's chance, and whether the last reading is past the threshold.

    To cross at some time is at least as likely as to be past at any one, which the blend may know better.
    """
    chance = past.max(axis=1)
    last = series.features["last"][series.find(asked.window[::ASKED], asked.variable[::ASKED])]
    # No model is as sure as its tails say. Near-certainties keep their order, within reach of the calibration.
    beyond = (raw := logit(chance)) - (within := raw.clip(RULE_LOG_ODDS[0], RULE_LOG_ODDS[-1]))
    return within + np.sign(beyond) * np.log1p(abs(beyond)) / 3, rule.side * (last - thresholds) > 0


def outlook(
    rule: AlertSettings, series: Series, asked: Queries, quantiles: Floats, thresholds: Floats, calibration: Calibration
) -> tuple[Ints, Records]:
    """The windows asked about, and each one's OUTLOOK. `thresholds` are of all the windows."""
    window, found = asked.window[::ASKED], np.empty(len(quantiles) // ASKED, OUTLOOK)
    each = chances_past(rule, quantiles, thresholds[window])
    log_odds, past = log_odds_of(rule, series, asked, each, thresholds[window])
    for state in (False, True):
        if tuned := calibration.log_odds.get(rule_key(rule, state)):
            log_odds += (past == state) * np.interp(log_odds, RULE_LOG_ODDS, tuned - RULE_LOG_ODDS)
    medians = rule.side * (rule.side * quantiles[:, MEDIAN]).reshape(-1, ASKED).max(axis=1)
    found["chance"], found["extreme"] = (
        special.expit(log_odds),
        series.variables.confine(asked.variable[::ASKED], medians),
    )
    step = max(min(SECOND, rule.span // 60), 1)  # any finer, and it would show the rounding of its batch
    early = np.rint(rule.span * (1 - _share_until_crossing(each)) / step).astype(np.int64) * step
    found["crossing"] = asked.time[LEADS::ASKED] - early
    return window, found


def _share_until_crossing(chances: Floats) -> Floats:
    """Of the span, by which the chance of being past the threshold has risen half way to its highest."""
    risen = np.maximum.accumulate(np.pad(np.nan_to_num(chances[:, :LEADS]), ((0, 0), (1, 0))), axis=1)
    steps, left = np.diff(risen, axis=1), risen[:, -1:] / 2 - risen[:, :-1]
    share: Floats = (left / np.maximum(steps, 1e-300)).clip(0, 1).mean(axis=1)
    return share


def logit(chance: Floats) -> Floats:
    log_odds: Floats = special.logit(chance.clip(1e-9, 1 - 1e-9))
    return log_odds
