"""How much one entity may count for, in anything that is learned from many."""

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints
from offbeat_models.runtime.compiled import compiled

QUORUM = 4  # entities. Among fewer, nothing tells which is the odd one out.
ODD_ONE_IN = 20  # besides the first, this many entities may have one more among them that stands out
FAIR_LEAD = 1.25  # the most that an entity's total counts for, in multiples of the next largest


@compiled
def outliers_among(entities: int) -> int:
    """Returns how many of so many entities may stand out, and are set aside before the rest give a limit."""
    return 1 + entities // ODD_ONE_IN


def limit_of(sizes: Floats, lead: float) -> float:
    """Given one size per entity, returns `lead` times the largest that is left once outliers are set aside."""
    if len(sizes) < QUORUM:
        return np.inf
    rank = len(sizes) - 1 - outliers_among(len(sizes))
    return lead * float(np.partition(sizes, rank)[rank])


def fair_shares(sizes: Floats, lead: float, counted: Flags | None = None, least_limit: float = 0.0) -> Floats:
    """Returns the weight, at most 1, that brings each entity's size down to the limit that those `counted` give."""
    limit = max(limit_of(sizes if counted is None else sizes[counted], lead), least_limit)
    shares: Floats = np.divide(limit, sizes, out=np.ones(len(sizes)), where=sizes > limit)
    return shares


def fair_weights(entity: Ints, amounts: Floats, lead: float = FAIR_LEAD) -> Floats:
    """Returns a weight per row, under which no entity's total stands out. Entities with no rows have no say."""
    number = np.unique(entity, return_inverse=True)[1]
    return fair_shares(np.bincount(number, amounts).astype(float), lead)[number]


@compiled
def pooled_mean(counts: Floats, sums: Floats) -> float:
    """Returns the mean, from a count and a sum per entity. Outlying counts and means count as the next do."""
    if len(counts) < QUORUM:
        return float(sums.sum() / counts.sum())
    outliers = outliers_among(len(counts))
    means = sums / counts
    ranked = np.sort(means)
    weights = np.minimum(counts, FAIR_LEAD * np.sort(counts)[-1 - outliers])
    bounded = np.minimum(np.maximum(means, ranked[outliers]), ranked[-1 - outliers])
    return float((weights * bounded).sum() / weights.sum())


def weighted(entity: Ints, weights: dict[int, float]) -> Floats:
    """Returns each row's weight, which is 1 unless its entity has one."""
    found = np.ones(len(entity))
    for key, weight in weights.items():
        found[entity == key] = weight
    return found
