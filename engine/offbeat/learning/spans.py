"""Calibrates spans' intervals and alert rules' chances on the stream.

A span is known only once all of its readings have come, which may be after the first have left the window. So each
training run forecasts again, from the replay store, a sample of the spans that ended in its cycle.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit

from offbeat.base.arrays import Floats, Ints
from offbeat.base.fairness import fair_weights
from offbeat.features.series import SPANS, Queries, Series
from offbeat.forecasting.calibration import RULE_LOG_ODDS, rule_key, span_key
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history import History
from offbeat.learning.calibrator import STRETCHES, stretch_for, stretch_needed
from offbeat.monitoring.chances import ASKED, chances_past, log_odds_of, logit, questions
from offbeat.monitoring.rules import resolved
from offbeat.settings import AlertSettings, Settings

# By `span_key`, a histogram of the stretch needed. By `rule_key`, three over RULE_LOG_ODDS: of the forecasts, their
# chances, and the crossings that followed. The first of each kind is the count.
Tallies = dict[str, list[list[float]]]
WINDOWS, CELLS = 2048, 1_000_000  # at most, for each length of span
MEMORY = 3000  # spans
PRIOR = 30  # spans' worth of belief, at each of RULE_LOG_ODDS, that the raw chance is right
MOST_STRETCH = 3.0
MISS_LEAD = 2.0  # an entity's misses stand out past this multiple of the next one's
LEAST_SLOPE = 0.2  # of calibrated log-odds against raw ones, so that the order of forecasts is kept


@dataclass(frozen=True)
class _Sample:
    series: Series
    entity: Ints  # per window
    spans: Queries
    actual: Floats
    worth: float  # of each window, since many drawn from few origins say no more than those do

    def weights(self, window: Ints, surprise: Floats) -> Floats:
        return self.worth * fair_weights(self.entity[window], surprise + 0.05, MISS_LEAD) ** 2


def tally(history: History, settings: Settings, cycle: int, forecaster: Forecaster) -> Tallies:
    rules, found = resolved(settings).values(), Tallies()
    horizons = settings.forecast.horizons if forecaster.spans else ()
    for length in sorted({*horizons, *(rule.span for rule in rules)}):
        sample = _draw(history, np.random.default_rng([settings.seed, cycle, 2]), cycle, length, forecaster)
        if length in horizons:
            found |= _tally_spans(sample, length, forecaster)
        for rule in (rule for rule in rules if rule.span == length):
            found |= _tally_rule(sample, rule, forecaster)
    return found


def accumulated(old: Tallies, new: Tallies) -> Tallies:
    """What is no longer asked about is dropped."""
    return (
        {key: (np.exp(-sum(rows[0]) / MEMORY) * np.array(old.get(key, 0)) + rows).tolist() for key, rows in new.items()}
        if new
        else old
    )


def solved(tallies: Tallies, level: float) -> tuple[dict[str, float], dict[str, list[float]]]:
    """A Calibration's `stretches` and `log_odds`."""
    stretches = {
        key: min(float(stretch_for(np.array(rows[0]), level)), MOST_STRETCH)
        for key, rows in tallies.items()
        if len(rows) == 1
    }
    log_odds = {key: _log_odds(*np.array(rows)) for key, rows in tallies.items() if len(rows) == 3}
    return stretches, log_odds


def _log_odds(count: Floats, expected: Floats, crossed: Floats) -> list[float]:
    """Each is moved only by forecasts near it, so that a calm month cannot talk down the chance in a crisis."""
    seen, said = (logit((own + PRIOR * expit(RULE_LOG_ODDS)) / (count + PRIOR)) for own in (crossed, expected))
    rising = isotonic_regression((1 - LEAST_SLOPE) * RULE_LOG_ODDS + seen - said, weights=count + PRIOR).x
    return list((rising + LEAST_SLOPE * RULE_LOG_ODDS).tolist())


def _draw(history: History, rng: np.random.Generator, cycle: int, length: int, forecaster: Forecaster) -> _Sample:
    """As published ones do, each span starts at its window's newest reading."""
    (count, chances), origins = history.recent(rng, cycle, WINDOWS, CELLS), history.origins(cycle)
    life, end = history.moments(rng, count, chances)
    series = forecaster.describe(history.windows(life, end - length), history.variables)
    spans, actual = history.spans(life, series.newest, series.newest + length)
    kept, overlap = series.find(spans.window, spans.variable) >= 0, max(length / history.forecast.timescale, 1)
    return _Sample(series, history.entity[life], spans.keep(kept), actual[kept], min(origins / overlap / count, 1))


def _tally_spans(sample: _Sample, horizon: int, forecaster: Forecaster) -> Iterator[tuple[str, list[list[float]]]]:
    variables, spans = sample.series.variables, sample.spans
    chosen = {
        span_key(name, span, horizon): (spans.variable == number) & (spans.span == SPANS[span])
        for span, names in forecaster.spans.items()
        for name, number in zip(names, variables.find(names).tolist(), strict=True)
    }
    kept = np.logical_or.reduce(list(chosen.values()))
    answers = forecaster.answer(sample.series, spans.keep(kept))
    halves = answers.value - answers.lower, answers.upper - answers.value
    needed, measurable = stretch_needed(sample.actual[kept] - answers.value, *halves)
    for key, own in ((key, own[kept] & measurable) for key, own in chosen.items()):
        weights = sample.weights(spans.window[kept][own], needed[own] > np.searchsorted(STRETCHES, 1))
        yield key, [np.bincount(needed[own], weights, len(STRETCHES) + 1).tolist()]


def _tally_rule(
    sample: _Sample, rule: AlertSettings, forecaster: Forecaster
) -> Iterator[tuple[str, list[list[float]]]]:
    series, spans = sample.series, sample.spans
    asked = questions(rule, series, series.newest)
    raw = chances_past(rule, forecaster.answer(series, asked).quantiles, rule.threshold)
    log_odds, past = log_odds_of(rule, series, asked, raw, rule.threshold)
    own = np.isin(spans.variable, asked.variable[:1]) & np.isin(spans.span, asked.span[ASKED - 1 : ASKED])
    extreme, window = np.full(len(series.newest), np.nan), asked.window[::ASKED]
    extreme[spans.window[own]] = sample.actual[own]
    crossed, chance = rule.side * (extreme[window] - rule.threshold) > 0, expit(log_odds)
    place = np.rint(np.interp(log_odds, RULE_LOG_ODDS, np.arange(len(RULE_LOG_ODDS)))).astype(np.int64)
    for state in (False, True):
        known = np.isfinite(extreme[window]) & (past == state)
        weights = sample.weights(window[known], abs(crossed - chance)[known])
        columns = (weights, weights * chance[known], weights * crossed[known])
        yield rule_key(rule, state), [np.bincount(place[known], one, len(RULE_LOG_ODDS)).tolist() for one in columns]
