"""Fits the regressions that correct outside forecasts, by quantile regression on what a network's answers missed."""

from dataclasses import replace

import numpy as np

from offbeat.base.arrays import Flags, Floats
from offbeat.features.guides import Guides
from offbeat.features.series import VALUE, Queries, Series
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.guidance import MEDIAN, OWN_TERMS, Correction, Guidance, Guide, Pairing, Terms, values_at
from offbeat.forecasting.trained import TrainedModel
from offbeat.history import History
from offbeat.settings import Settings
from offbeat.training.batches import with_spans
from offbeat.training.stats import TARGETS, TrainingStats
from offbeat_models import QUANTILES

WINDOWS, CELLS = 1536, 2_000_000  # at most
MAX_GUIDES = 16
LEAST_ROWS = 100
PAIRED_AT = 0.3  # the correlation from which a guide is taken to forecast a variable itself
PRIOR_ORIGINS = 20.0  # worth of belief that the guide needs no correcting, or that without one, the network needs none
OTHERS_DOUBT = 4  # times that belief, for the terms of other guides than the variable's own
LEAST_GAIN = 0.01  # over the network, on data held back from the fit
ROUNDS = 8  # of reweighted least squares
AFRESH_AT = 0.9  # share of a model's experience that the history must hold, to start again from it alone


def guided(
    model: TrainedModel,
    stats: TrainingStats,
    settings: Settings,
    rng: np.random.Generator,
    chances: Floats,
    share: float = 1.0,
) -> TrainedModel:
    """With its guidance that `share` of the way from the first to what the history shows, drawn by `chances`."""
    history, old = stats.history, model.encoder.guidance
    if not (guides := _guides(history)):
        return model
    if old is None or share >= AFRESH_AT or not {own.name for own in guides} <= {own.name for own in old.guides}:
        old = Guidance(guides, model.encoder.feature_timescale)
    count = int(np.clip(CELLS / stats.window_cells, 64, min(WINDOWS, 64 + 2 * history.origins())))
    examples = with_spans(history.draw(rng, count, chances, most=TARGETS), history, rng, share=1.0)
    forecaster, variables = Forecaster(settings, model), history.variables
    series, queries = forecaster.describe(examples.windows, variables), examples.queries
    if (read := old.read(series)) is None:
        return model
    low, high = model.encoder.fence(variables)[queries.variable].T
    sound = stats.weights(history.entity[examples.life[queries.window]], queries.variable) > 0.5
    sound &= (low <= examples.actual) & ((examples.actual <= high) | (queries.span != VALUE))
    sound &= series.find(queries.window, queries.variable) >= 0
    queries, actual = queries.keep(sound), examples.actual[sound]
    # Alternate stretches of time, so that each half has every season, and few rows that say the same as the other's.
    half = (examples.windows.origin[queries.window] // (4 * history.forecast.longest) % 2).astype(bool)
    network, corrections = (
        forecaster.unguided(series, queries),
        {(own.variable, own.span): own for own in old.first},
    )
    for number in np.unique(queries.variable).tolist():
        name, own = variables.names[number], queries.variable == number
        plain = own & (queries.span == VALUE)
        known = corrections.get((name, VALUE))
        pairing = known.pairing if known else _pairing(series, read, queries.keep(plain), actual[plain], old.timescale)
        if pairing.guide < 0 and variables.is_amount(np.array(number)):
            continue
        for span in np.unique(queries.span[own]).tolist():
            rows = np.flatnonzero(own & (queries.span == span))
            found = series.find(queries.window[rows], queries.variable[rows])
            terms = old.terms(series, read, pairing, span, found, queries.time[rows], network[rows])
            kept = terms.cover > 0.99 * terms.cover.max()
            rows, terms = rows[kept], Terms(*(column[kept] for column in terms))
            miss, own_miss = (
                variables.change(queries.variable[rows], centre, actual[rows])
                for centre in (terms.base, network[rows, MEDIAN])
            )
            own_quantiles, blank = (
                network[rows] - network[rows, MEDIAN, None],
                Correction(name, span, pairing, (), (), 0, 0),
            )
            new = _fit(terms, miss, _loss(own_quantiles, own_miss), half[rows], history.origins(), blank)
            before = corrections.get((name, span))
            if new and (not before or before.pairing == pairing):
                corrections[name, span] = _between(before, new, share) if before else new
    guidance = replace(old, corrections=tuple(corrections.values()), first=old.first or tuple(corrections.values()))
    return TrainedModel(model.network, replace(model.encoder, guidance=guidance))


def _guides(history: History) -> tuple[Guide, ...]:
    parts, variables, found = history.surroundings.issues.values(), history.variables, []
    for number in np.flatnonzero(variables.ahead)[:MAX_GUIDES] if parts else ():
        values = np.concatenate([rows["value"][rows["variable"] == number] for rows in parts])
        if len(values := values[~np.isnan(values)]):
            values = values.clip(*np.quantile(values, [0.002, 0.998]))
            mostly_none = (values == 0).mean() > 0.5 and (values > 0).any()
            found.append(
                Guide(variables.names[number], float(values[values > 0].mean() if mostly_none else values.std()) or 1.0)
            )
    return tuple(found)


def _pairing(series: Series, guides: Guides, queries: Queries, actual: Floats, timescale: int) -> Pairing:
    """The guide whose changes are most like the variable's. Names and units need not match."""
    if len(actual) < LEAST_ROWS:
        return Pairing()
    variables, number, found = series.variables, queries.variable[:1], series.find(queries.window, queries.variable)
    turn, amount, last = variables.turn[number][0], variables.is_amount(number)[0], series.features["last"][found]
    best, pairing = PAIRED_AT, Pairing()
    for guide in np.flatnonzero(guides.turn == turn).tolist():
        then, covered = values_at(guides, guide, queries.window, queries.time, timescale)
        now, seen = values_at(guides, guide, queries.window, series.newest[queries.window], timescale)
        if (kept := (covered == 1) & (seen > 0)).sum() < LEAST_ROWS:
            continue
        candidate = Pairing(guide)
        if turn:
            likeness = float(np.cos(2 * np.pi * (actual - then)[kept] / turn).mean())
        elif amount:
            likeness = _correlation((then[kept] > 0) * 1.0, (actual[kept] > 0) * 1.0)
        else:
            x, y = _bulk(then[kept]), _bulk(actual[kept])
            likeness = min(
                abs(_correlation(_bulk((then - now)[kept]), _bulk((actual - last)[kept]))), abs(_correlation(x, y))
            )
            factor = float(np.sign(_correlation(x, y)) * y.std() / (x.std() or 1))
            candidate = Pairing(guide, float(y.mean() - factor * x.mean()), factor)
        if likeness > best:
            best, pairing = likeness, candidate
    return pairing


def _bulk(values: Floats) -> Floats:
    return values.clip(*np.quantile(values, [0.002, 0.998]))


def _correlation(x: Floats, y: Floats) -> float:
    return float(np.mean((x - x.mean()) * (y - y.mean())) / (x.std() * y.std() or np.inf))


def _fit(
    terms: Terms, miss: Floats, network_loss: float, half: Flags, origins: float, blank: Correction
) -> Correction | None:
    """None unless it does better than the network, with each `half` of the rows forecast from the other."""
    if min(half.sum(), (~half).sum()) < LEAST_ROWS // 2:
        return None
    belief, held_back = PRIOR_ORIGINS / origins, np.empty(len(miss))
    beliefs = belief * np.where(np.arange(terms.median.shape[1]) < OWN_TERMS, 1, OTHERS_DOUBT)
    for own in (half, ~half):
        held_back[own] = terms.median[own] @ _regression(terms.median[~own], miss[~own], 0.5, 2 * beliefs)
    # The spread is that of what a fit missed on data that it had not seen.
    spread = np.array(
        [_regression(terms.spread, miss - held_back, level, belief / 100) * (level != 0.5) for level in QUANTILES]
    )
    if not _loss(held_back[:, None] + terms.spread @ spread.T, miss) < (1 - LEAST_GAIN) * network_loss:
        return None
    return replace(
        blank,
        median=tuple(_regression(terms.median, miss, 0.5, beliefs).tolist()),
        spread=tuple(map(tuple, spread.tolist())),
        furthest=float(np.quantile(terms.apart, 0.995)) or 1.0,
        reach=max(int(np.quantile(terms.lead, 0.995)), 1),
    )


def _loss(quantiles: Floats, actual: Floats) -> float:
    levels, miss = np.array(QUANTILES), actual[:, None] - quantiles
    return float(np.maximum(levels * miss, (levels - 1) * miss).sum())


def _regression(terms: Floats, target: Floats, level: float, belief: Floats | float) -> Floats:
    """Of that quantile. `belief` holds each weight towards zero, as a share of the data's own say."""
    size, least = np.sqrt((terms**2).mean(axis=0)) + 1e-300, 0.05 * abs(target).mean() + 1e-300
    scaled, weights, fitted = terms / size, np.full(len(target), 10 * least), np.zeros(terms.shape[1])
    ridge, tilt = (
        np.eye(len(fitted)) * (belief + 1e-6) * len(target) / (20 * least),
        (2 * level - 1) * scaled.sum(axis=0),
    )
    for _ in range(ROUNDS if level == 0.5 else 5 * ROUNDS):
        # Hunter and Lange's majorisation (2000).
        weighted = scaled.T / weights
        fitted = np.linalg.solve(weighted @ scaled + ridge, weighted @ target + tilt)
        weights = np.maximum(abs(target - scaled @ fitted), least)
    result: Floats = fitted / size
    return result


def _between(old: Correction, new: Correction, share: float) -> Correction:
    median, spread = (
        (1 - share) * np.array(a) + share * np.array(b) for a, b in ((old.median, new.median), (old.spread, new.spread))
    )
    furthest, reach = max(old.furthest, new.furthest), max(old.reach, new.reach)
    return Correction(
        old.variable, old.span, old.pairing, tuple(median.tolist()), tuple(map(tuple, spread.tolist())), furthest, reach
    )
