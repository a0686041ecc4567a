"""How much one entity may count for, in anything that is learned from many."""

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat_models.runtime.compiled import compiled

QUORUM = 4  # entities. Among fewer, nothing tells which is the odd one out.
ODD_ONE_IN = 20  # besides the first, this many entities may have one more among them that stands out
FAIR_LEAD = 1.25  # the most that an entity's total counts for, in multiples of the next largest


def limit_of(sizes: Floats, lead: float) -> float:
    """Given one size per entity: `lead` times the largest that is left once the very largest are set aside."""
    if len(sizes) < QUORUM:
        return np.inf
    rank = len(sizes) - 2 - len(sizes) // ODD_ONE_IN
    return lead * float(np.partition(sizes, rank)[rank])


def shares_within(sizes: Floats, limit: float) -> Floats:
    """The weight, at most 1, that brings each size down to the limit."""
    shares: Floats = np.divide(limit, sizes, out=np.ones(len(sizes)), where=sizes > limit)
    return shares


@compiled
def pooled_mean(counts: Floats, sums: Floats) -> float:
    """From a count and a sum per entity. The largest counts, and the highest and lowest means, count as the next do."""
    if len(counts) < QUORUM:
        return float(sums.sum() / counts.sum())
    odd, means = 1 + len(counts) // ODD_ONE_IN, sums / counts
    ranked, most, total, weights = np.sort(means), FAIR_LEAD * np.sort(counts)[-1 - odd], 0.0, 0.0
    for i in range(len(counts)):
        total += min(counts[i], most) * min(max(means[i], ranked[odd]), ranked[-1 - odd])
        weights += min(counts[i], most)
    return total / weights


def fair_weights(entity: Ints, amounts: Floats, lead: float = FAIR_LEAD) -> Floats:
    """A weight per row, under which no entity's total stands out. Entities with no rows have no say."""
    number = np.unique(entity, return_inverse=True)[1]
    totals = np.bincount(number, amounts).astype(float)
    return shares_within(totals, limit_of(totals, lead))[number]


def weighted(entity: Ints, weights: dict[int, float]) -> Floats:
    found = np.ones(len(entity))
    for key, weight in weights.items():
        found[entity == key] = weight
    return found
