"""Corrects an outside forecast for an entity, and joins it with the model's own: model output statistics.

A linear regression for each variable follows the network, which never sees the guides. So it serves any model, needs
little data, and leaves the network's own answer wherever the guides are late, absent or beyond belief.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.base.durations import DAY
from offbeat.features.guides import Guides, guides_of, read_at, read_span
from offbeat.features.series import VALUE, Queries, Series
from offbeat.windows.grid import GUIDANCE
from offbeat.windows.variables import shortest_arc
from offbeat_models import QUANTILES
from offbeat_models.runtime.compiled import compiled

MEDIAN, _LOW, _HIGH = (QUANTILES.index(level) for level in (0.5, 0.05, 0.95))
OWN_TERMS, SPREAD_TERMS = 26, 6  # and two more terms for each guide
BELIEVED = 3.0  # times a Correction's `furthest`, past which its guide is not believed, and fades out


@dataclass(frozen=True)
class Guide:
    name: str
    scale: float  # its standard deviation; for an amount, its mean where it is above zero


@dataclass(frozen=True)
class Pairing:
    """The guide that forecasts a variable itself, and what turns it into the variable's unit."""

    guide: int = -1
    offset: float = 0.0
    factor: float = 1.0

    @property
    def in_one_unit(self) -> bool:
        return 0.75 < self.factor < 1.33


@dataclass(frozen=True)
class Correction:
    variable: str
    span: int
    pairing: Pairing
    median: tuple[float, ...]  # the weight of each term
    spread: tuple[tuple[float, ...], ...]  # for each of QUANTILES, that of each spread term
    furthest: float  # that the guide was from the network in training, but for a few
    reach: int  # the furthest ahead that it was forecast in training


class Terms(NamedTuple):
    """By query."""

    base: Floats  # the paired guide, or else the network's median; for an amount, none
    cover: Floats
    apart: Floats  # how far the paired guide is from the network
    lead: Floats  # how far ahead the guide was forecast
    median: Floats  # (queries, terms)
    spread: Floats

    def quantiles(self, median: Floats, spread: Floats) -> Floats:
        centre = self.base + self.median @ median
        return ordered(centre[:, None] + self.spread @ spread.T)


def ordered(quantiles: Floats) -> Floats:
    """In place: none may be on the wrong side of one that is nearer the median."""
    quantiles[:, MEDIAN:] = np.maximum.accumulate(quantiles[:, MEDIAN:], axis=1)
    quantiles[:, MEDIAN::-1] = np.minimum.accumulate(quantiles[:, MEDIAN::-1], axis=1)
    return quantiles


@dataclass(frozen=True)
class Guidance:
    guides: tuple[Guide, ...]
    timescale: int
    corrections: tuple[Correction, ...] = ()
    first: tuple[Correction, ...] = ()  # as `train` made them, from data that the replay store may lack

    def read(self, series: Series) -> Guides | None:
        given = series.outside.get(GUIDANCE)
        return guides_of(series, [guide.name for guide in self.guides]) if given and len(given.rows) else None

    def correct(self, series: Series, queries: Queries, found: Ints, quantiles: Floats) -> None:
        """Changes the network's `quantiles` in place. `found` is each query's series."""
        if (guides := self.read(series)) is None:
            return
        numbers = series.variables.find([own.variable for own in self.corrections])
        for number, own in zip(numbers.tolist(), self.corrections, strict=True):
            asked = np.flatnonzero((queries.variable == number) & (queries.span == own.span) & (found >= 0))
            if not len(asked):
                continue
            network, turn = quantiles[asked], series.variables.turn[number]
            terms = self.terms(series, guides, own.pairing, own.span, found[asked], queries.time[asked], network)
            guided = terms.quantiles(np.array(own.median), np.array(own.spread))
            if turn:
                shift = guided[:, MEDIAN] - network[:, MEDIAN]
                guided += (shortest_arc(shift, turn) - shift)[:, None]
            late = (2 - terms.lead / own.reach).clip(0, 1)
            trust = terms.cover * late * (2 - terms.apart / (BELIEVED * own.furthest)).clip(0, 1)
            quantiles[asked] = network + trust[:, None] * np.nan_to_num(guided - network)

    def terms(
        self, series: Series, guides: Guides, pairing: Pairing, span: int, found: Ints, time: Ints, network: Floats
    ) -> Terms:
        """For queries of one variable."""
        variable, count, widths = (
            series.variable[found[:1]],
            len(found),
            (OWN_TERMS + 2 * len(self.guides), SPREAD_TERMS),
        )
        out = Terms(*np.zeros((4, count)), *(np.zeros((count, width)) for width in widths))
        own = series.start, series.time, series.value, series.window, series.newest
        kind = bool(series.variables.is_amount(variable)[0]), float(series.variables.turn[variable][0])
        scales, paired = (
            np.array([guide.scale for guide in self.guides]),
            (pairing.guide, pairing.offset, pairing.factor),
        )
        asked = span, found, time, network, self.timescale
        _terms(*own, *guides, scales, *paired, *kind, *asked, *out)  # type: ignore[arg-type]
        return out

    def as_issued(self, series: Series, queries: Queries) -> Floats:
        """The outside forecast for each query, with no correction but for its unit. NaN where there is none."""
        found, guides, variables = np.full(len(queries.time), np.nan), self.read(series), series.variables
        for own in self.corrections:
            if guides and own.span == VALUE and (pairing := own.pairing).guide >= 0:
                asked = np.flatnonzero(queries.variable == variables.find([own.variable])[0])
                value, cover = values_at(
                    guides, pairing.guide, queries.window[asked], queries.time[asked], self.timescale
                )
                units = {variables.unit(own.variable), variables.unit(self.guides[pairing.guide].name)}
                if not pairing.in_one_unit if None in units else len(units) > 1:
                    value = pairing.offset + pairing.factor * value
                found[asked] = np.where(cover == 1, variables.confine(queries.variable[asked], value), np.nan)
        return found

    def departures(self, series: Series) -> Floats:
        """Each series' last reading less the guide that forecasts it in the same unit. NaN where there is none."""
        found, guides = np.full(len(series.window), np.nan), self.read(series)
        for own in self.corrections if guides else ():
            if guides and own.span == VALUE and own.pairing.guide >= 0 and own.pairing.in_one_unit:
                chosen = np.flatnonzero(series.variable == series.variables.find([own.variable])[0])
                times = series.time[series.start[chosen + 1] - 1]
                value, cover = values_at(guides, own.pairing.guide, series.window[chosen], times, self.timescale)
                found[chosen] = np.where(cover == 1, series.features["last"][chosen] - value, np.nan)
        return found


def values_at(guides: Guides, guide: int, window: Ints, time: Ints, timescale: int) -> Floats:
    """(2, times): a guide's values, and its cover."""
    return _values_at(*guides[:3], guides.begin[window, guide], guides.end[window, guide], time, timescale)


@compiled
def _values_at(time: Ints, value: Floats, known: Ints, begin: Ints, end: Ints, when: Ints, timescale: int) -> Floats:
    found = np.empty((2, len(when)))
    for i in range(len(when)):
        found[0, i], found[1, i], _ = read_at(time, value, known, begin[i], end[i], when[i], timescale)
    return found


@compiled
def _arc(difference: float, turn: float) -> float:
    return difference - turn * np.rint(difference / turn) if turn else difference


@compiled
def _levelled(amount: float, size: float) -> float:
    """Near the amount while that is small, and never more than `size`."""
    return float(size * (1 - np.exp(-max(amount, 0.0) / size)))


@compiled
def _terms(
    start: Ints,
    own_time: Ints,
    own_value: Floats,
    window: Ints,
    newest: Ints,
    time: Ints,
    value: Floats,
    known: Ints,
    begin: Ints,
    end: Ints,
    turns: Floats,
    scales: Floats,
    pair: int,
    offset: float,
    factor: float,
    amount: bool,
    turn: float,
    span: int,
    found: Ints,
    target: Ints,
    network: Floats,
    timescale: int,
    base: Floats,
    cover: Floats,
    apart: Floats,
    lead: Floats,
    terms: Floats,
    spread: Floats,
) -> None:
    usual, errors = np.zeros((len(scales), 2)), np.zeros(5)
    for q in range(len(found)):
        s, w, when, row = found[q], window[found[q]], target[q], terms[q]
        first, stop = (begin[w, pair], end[w, pair]) if pair >= 0 else (0, 0)
        if q == 0 or s != found[q - 1]:
            _usual(time, value, begin[w], end[w], turns, newest[w], usual)
            own = own_time[start[s] : start[s + 1]], own_value[start[s] : start[s + 1]]
            _errors(own[0], own[1], time, value, known, first, stop, offset, factor, turn, timescale, errors)
        last, median, ahead = own_value[start[s + 1] - 1], network[q, MEDIAN], max(when - newest[w], 0) / timescale
        soon, later = np.exp(-4 * ahead), np.exp(-ahead)
        for g in range(len(scales)):
            here, share, forecast_for = read_at(time, value, known, begin[w, g], end[w, g], when, timescale)
            if g == pair or (pair < 0 and share):
                cover[q] += share if g == pair else share / len(scales)
                lead[q] = max(lead[q], forecast_for)
            if g == pair or amount or not share:
                continue
            if turns[g]:
                row[OWN_TERMS + 2 * g] = share * (np.sin(2 * np.pi * here / turns[g]) - usual[g, 0])
                row[OWN_TERMS + 2 * g + 1] = share * (np.cos(2 * np.pi * here / turns[g]) - usual[g, 1])
                continue
            now, now_share, _ = read_at(time, value, known, begin[w, g], end[w, g], newest[w], timescale)
            here = read_span(time, value, begin[w, g], end[w, g], newest[w], when, VALUE, here) if span else here
            row[OWN_TERMS + 2 * g] = share * min(max((here - usual[g, 0]) / scales[g], -4.0), 4.0)
            row[OWN_TERMS + 2 * g + 1] = share * now_share * later * min(max((here - now) / scales[g], -4.0), 4.0)
        at_end = read_at(time, value, known, first, stop, when, timescale)[0]
        guide = read_span(time, value, first, stop, newest[w], when, span, at_end) if span else at_end
        around = at_end
        for k in range(-3, 4):
            around += (
                _arc(read_at(time, value, known, first, stop, when + k * timescale // 3, timescale)[0] - at_end, turn)
                / 7
            )
        for k in range(0 if span or pair < 0 else 4):
            shifted = when + (k - 2 + k // 2) * timescale // 6
            row[k] = read_at(time, value, known, first, stop, shifted, timescale)[0]
        if amount:
            size = scales[pair] * (4 if span else 1)
            for k in range(4):
                row[k] = _levelled(row[k], size)
                row[4 + k] = _levelled(guide, size * 3.0 ** (k - 1))
            row[8], row[9], row[10] = _levelled(around, size), median, network[q, MEDIAN + 1]
            row[11], row[12] = row[5] * (row[1] + row[2]) / size, row[5] * row[8] / size
            row[13], row[14] = row[5] * network[q, _HIGH] / (network[q, _HIGH] + size), last * later * row[5] / size
            wide = row[4], row[6], row[8], network[q, _HIGH - 1], network[q, -1] * later, network[q, -1]
            for k in range(SPREAD_TERMS):
                spread[q, k] = wide[k]
            continue
        base[q] = offset + factor * guide if pair >= 0 else median
        for k in range(0 if span or pair < 0 else 4):
            row[k] = factor * _arc(row[k] - at_end, turn)
        row[4], row[5] = factor * (around - at_end), _arc(errors[3] - base[q], turn) * errors[4]
        yesterday = when - DAY * max(-((own_time[start[s + 1] - 1] - when) // DAY), 1)
        mine, seen, _ = read_at(own_time, own_value, own_time, start[s], start[s + 1], yesterday, timescale)
        theirs, share, _ = read_at(time, value, known, first, stop, yesterday, timescale)
        row[6] = seen * share * _arc(mine - offset - factor * theirs, turn)
        fading = errors[0], errors[1], errors[2], _arc(last - base[q], turn)
        for k in range(4):
            row[7 + 3 * k], row[8 + 3 * k], row[9 + 3 * k] = fading[k], fading[k] * soon, fading[k] * later
        # Further out, the network's answers on data that it has learned from would flatter it.
        row[19], apart[q] = soon * _arc(median - base[q], turn), abs(_arc(median - base[q], turn))
        hour = when % DAY * (2 * np.pi / DAY)
        row[20], row[21], row[22], row[23] = 1, later, np.sin(hour), np.cos(hour)
        row[24], row[25] = np.sin(2 * hour), np.cos(2 * hour)
        wide = 1.0, soon, later, network[q, _HIGH] - network[q, _LOW], max(lead[q], 0) / timescale, apart[q]
        for k in range(SPREAD_TERMS):
            spread[q, k] = wide[k]


@compiled
def _usual(time: Ints, value: Floats, begin: Ints, end: Ints, turns: Floats, until: int, usual: Floats) -> None:
    """Each guide's mean over the window, or with none there, its first value. An angle's is a sine and a cosine."""
    usual.fill(0)
    for g in range(len(turns)):
        count = 0
        while begin[g] + count < end[g] and (count == 0 or time[begin[g] + count] <= until):
            here = value[begin[g] + count]
            bearing, count = 2 * np.pi * here / (turns[g] or 1.0), count + 1
            usual[g, 0] += ((np.sin(bearing) if turns[g] else here) - usual[g, 0]) / count
            usual[g, 1] += (np.cos(bearing) - usual[g, 1]) / count if turns[g] else 0.0


@compiled
def _errors(
    own_time: Ints,
    own_value: Floats,
    time: Ints,
    value: Floats,
    known: Ints,
    begin: int,
    end: int,
    offset: float,
    factor: float,
    turn: float,
    timescale: int,
    errors: Floats,
) -> None:
    """The readings less the guide: last, over a timescale and over the window. Then its mean there, and 1 if any."""
    recent = weight = 1e-9
    errors.fill(0)
    for i in range(len(own_time)):
        guide, share, _ = read_at(time, value, known, begin, end, own_time[i], timescale)
        guide = offset + factor * guide
        errors[0] = error = share * _arc(own_value[i] - guide, turn)
        errors[2], errors[3], weight = errors[2] + error, errors[3] + share * guide, weight + share
        if own_time[-1] - own_time[i] < timescale:
            errors[1], recent = errors[1] + error, recent + share
    errors[1], errors[2], errors[3], errors[4] = (
        errors[1] / recent,
        errors[2] / weight,
        errors[3] / weight,
        min(weight, 1.0),
    )
