"""The pairs behind Harrell's concordance: each event, with everybody in its stratum who outlasted it."""

import numpy as np

from silofit_client.rows.matrix import Design
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.maths.grouping import members_of, sums_by


def pairs_within_strata(design: Design, coefficients: Floats) -> Floats:
    """Return the totals of `pairs_in` the whole design, and then three for the jackknife's variance.

    Those are over the people, of the squares and the product of their rightly ranked pairs and all their pairs. A
    large table's are estimated from its sample, and so have the sample's variance.
    """
    block = design.sample
    of_rows = _pairs_of_each_row(block, coefficients) * (len(design) / max(len(block), 1)) ** 2
    people = np.arange(len(block)) if block.person is None else np.unique(block.person, return_inverse=True)[1]
    of_people = sums_by(people, of_rows, len(block))
    right, every = of_people @ [1.0, 0.0, 0.5], of_people.sum(axis=1)
    return np.append(of_rows.sum(axis=0) / 2, [right @ right, right @ every, every @ every])


def pairs_in(block: Block, coefficients: Floats) -> Floats:
    """Count the pairs within a stratum that the coefficients rank rightly, wrongly and alike."""
    return np.asarray(_pairs_of_each_row(block, coefficients).sum(axis=0) / 2)


def _pairs_of_each_row(block: Block, coefficients: Floats) -> Floats:
    pairs = np.zeros((len(block), 3))
    for rows in members_of(block.at_risk.strata):
        if block.y[rows].any():
            pairs[rows] = _in_one_stratum(block.take(rows), coefficients)
    return pairs


def _in_one_stratum(block: Block, coefficients: Floats) -> Floats:
    times = block.at_risk
    ranks = np.unique(block.eta(coefficients).round(12), return_inverse=True)[1]
    counts = block.counts
    events = np.flatnonzero(block.y > 0)

    def ending_later(ends: Floats, ties: Ints) -> Floats:
        """Pair the events with the rows that end after them. A row whose `ties` is 1 comes after an equal time."""
        places = 2 * np.unique(np.append(ends, times.stop[events]), return_inverse=True)[1]
        of_rows, of_events = places[: len(ends)] + ties, places[len(ends) :]
        pairs = _among_earlier(of_events, ranks[events], counts[events], of_rows, ranks)[:, [1, 0, 2]]
        pairs[events] += _among_earlier(-of_rows, ranks, counts, -of_events, ranks[events])
        return pairs

    pairs = ending_later(times.stop, 1 * (block.y == 0))
    if times.start is not None:
        pairs -= ending_later(times.start, np.ones(len(block), np.int64))
    return np.asarray(pairs * counts[:, None])


def _among_earlier(places: Ints, ranks: Ints, counts: Floats, own_places: Ints, own_ranks: Ints) -> Floats:
    """Count, for each own place and rank, those at an earlier place with a lower rank, a higher one, and the same."""
    order = np.argsort(places, kind="stable")
    earlier = np.searchsorted(places[order], own_places)
    lower, not_higher = _count_below(ranks[order], counts[order], earlier, own_ranks + np.array([[0], [1]]))
    everybody = np.append(0.0, np.cumsum(counts[order]))[earlier]
    return np.column_stack([lower, everybody - not_higher, not_higher - lower])


def _count_below(values: Ints, counts: Floats, lengths: Ints, limits: Ints) -> Floats:
    """Return, for each query and each of its limits, how many of the first `length` values are under the limit.

    A length is a sum of powers of two, and so a few blocks. All the blocks of one size are sorted at once.
    """
    found = np.zeros(limits.shape)
    span = int(max(values.max(), limits.max())) + 2
    for bit in range(len(values).bit_length()):
        keys = (np.arange(len(values)) >> bit) * span + values
        order = np.argsort(keys)
        so_far = np.append(0.0, np.cumsum(counts[order]))
        asks = (lengths >> bit) & 1 == 1
        blocks = (lengths[asks] >> bit) - 1
        found[:, asks] += so_far[np.searchsorted(keys[order], blocks * span + limits[:, asks])] - so_far[blocks << bit]
    return found
