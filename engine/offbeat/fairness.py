"""How much one entity may count for, in anything that is learned from many."""

import numpy as np

from offbeat.arrays import Floats, Ints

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


def pooled_means(sums: Floats) -> Floats:
    """From a row per entity, of a count and then sums. The highest and lowest means count as the next ones do."""
    counts, odd = sums[:, 0], 1 + len(sums) // ODD_ONE_IN
    means, weights = sums[:, 1:] / counts[:, None], counts.clip(max=limit_of(counts, FAIR_LEAD))
    ranked = np.sort(means, axis=0)
    pooled: Floats = weights @ means.clip(ranked[odd], ranked[-1 - odd]) / weights.sum()
    return pooled


def fair_weights(entity: Ints, amounts: Floats, lead: float = FAIR_LEAD) -> Floats:
    """A weight per row, under which no entity's total stands out. Entities with no rows have no say."""
    number = np.unique(entity, return_inverse=True)[1]
    totals = np.bincount(number, amounts).astype(float)
    return shares_within(totals, limit_of(totals, lead))[number]
