"""What an alert rule asks of a forecast: the chance that a reading will cross its threshold, at any time in a span."""

import numpy as np
from scipy import special

from offbeat.base.arrays import Flags, Floats, Ints
from offbeat.features.series import HIGHEST, LOWEST, VALUE, Queries, Series
from offbeat.forecasting.calibration import RULE_LOG_ODDS, Calibration, rule_key
from offbeat.forecasting.forecaster import chance_above
from offbeat.settings import AlertSettings

LEADS = 4  # evenly spaced up to a rule's horizon
ASKED = LEADS + 1  # of each window: those, and the span


def questions(rule: AlertSettings, series: Series, origins: Ints) -> Queries:
    """Of every window that has its variable."""
    (number,) = series.variables.find([rule.variable])
    window = series.window[series.variable == number]
    times = origins[window, None] + rule.within * np.arange(1, ASKED + 1).clip(max=LEADS) // LEADS
    spans = np.tile([*[VALUE] * LEADS, HIGHEST if rule.side > 0 else LOWEST], len(window))
    return Queries(window.repeat(ASKED), np.full(times.size, number), times.ravel(), spans)


def log_odds_of(rule: AlertSettings, series: Series, asked: Queries, quantiles: Floats) -> tuple[Floats, Flags]:
    """Per window asked about: those of the span's chance, and whether the last reading is past the threshold.

    To cross at some time is at least as likely as to be past at any one, which the blend may know better.
    """
    turned = quantiles if rule.side > 0 else -quantiles[:, ::-1]
    chance = chance_above(turned, np.full(len(quantiles), rule.side * rule.threshold)).reshape(-1, ASKED).max(axis=1)
    last = series.features["last"][series.find(asked.window[::ASKED], asked.variable[::ASKED])]
    # No model is as sure as its tails say. Near-certainties keep their order, within reach of the calibration.
    beyond = (raw := logit(chance)) - (within := raw.clip(RULE_LOG_ODDS[0], RULE_LOG_ODDS[-1]))
    return within + np.sign(beyond) * np.log1p(abs(beyond)) / 3, rule.side * (last - rule.threshold) > 0


def chances(
    rule: AlertSettings, series: Series, asked: Queries, quantiles: Floats, calibration: Calibration
) -> tuple[Ints, Floats]:
    """The windows asked about, and each one's chance as calibrated."""
    log_odds, past = log_odds_of(rule, series, asked, quantiles)
    for state in (False, True):
        if found := calibration.log_odds.get(rule_key(rule, state)):
            log_odds += (past == state) * np.interp(log_odds, RULE_LOG_ODDS, found - RULE_LOG_ODDS)
    return asked.window[::ASKED], special.expit(log_odds)


def logit(chance: Floats) -> Floats:
    log_odds: Floats = special.logit(chance.clip(1e-9, 1 - 1e-9))
    return log_odds
