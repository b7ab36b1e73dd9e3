"""Counts of values below thresholds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from silofit_common.arrays import Floats, Ints

MOST_SORTED = 2**19


def count_below(
    pieces: Iterable[Floats], thresholds: Sequence[float] | Floats, min_count: int, keep_ties: bool = False
) -> Ints:
    """The sorted values count in groups of `min_count`, each group at its mean, and the last takes what is left over.

    So an interval holds no row or at least that many. The groups do not depend on the thresholds, so that closing in on
    a step in the counts finds a group's mean, and not one row's value.
    """
    if not len(thresholds):
        return np.zeros(0, np.int64)
    if min_count == 1:
        return np.asarray(np.sum([np.searchsorted(np.sort(each), thresholds) for each in pieces], axis=0))
    counter = CounterBelow(thresholds, min_count, keep_ties)
    for piece in pieces:
        counter.add(piece)
    return counter.counts()


@dataclass
class CounterBelow:
    """The work of `count_below`, for values that come in turns with others."""

    thresholds: Sequence[float] | Floats
    min_count: int
    keep_ties: bool
    most_held: int = MOST_SORTED
    _counted: Ints | int = 0
    _held: list[Floats] = field(default_factory=list)

    def add(self, values: Floats) -> None:
        if sum(map(len, self._held)) > 2 * self.most_held:  # what stays is never a short group
            held = np.concatenate(self._held)
            self._counted = self._counted + self._of(held[: -self.most_held])
            self._held = [held[-self.most_held :].copy()]
        self._held.append(values)

    def counts(self) -> Ints:
        return self._counted + self._of(np.concatenate(self._held))

    def _of(self, values: Floats) -> Ints:
        edges, means = grouped(values, self.min_count, self.keep_ties)
        return np.asarray(edges[np.searchsorted(means, self.thresholds)])


def grouped(values: Floats, min_count: int, keep_ties: bool = False) -> tuple[Ints, Floats]:
    """Where each group of the sorted values starts, with the end last, and each group's mean.

    With `keep_ties`, a group is at its middle value instead if `min_count` rows share that, as with ages in years.
    """
    edges = np.append(np.arange(max(len(values) // min_count, 1)) * min_count, len(values))
    if not len(values):
        return edges, np.zeros(1)
    values = np.sort(values)
    centres = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
    if keep_ties:
        middles = values[(edges[:-1] + edges[1:]) // 2]
        holders = np.searchsorted(values, middles, "right") - np.searchsorted(values, middles)
        centres = np.where(holders >= min_count, middles, centres)
    return edges, np.maximum.accumulate(centres)
