"""What an answer hides, where a small group does not refuse the study: counts, cells of tables, and single values.

An answer hands its figures to the site's `Suppression`, and sends what comes back.
"""

import hmac
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from silofit_client.rules.inputs import Limits, Name, People
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.maths.suppression import hidden_cells

MOST_SORTED = 2**19


def tag_of(salt: bytes, name: Name) -> bytes:
    return hmac.digest(salt, json.dumps(name).encode(), "sha256")[:16]


@dataclass(frozen=True)
class Agreement:
    """What a screening decided about the small groups of an analysis. By default, nothing is hidden."""

    salt: bytes = b""
    suppressed: frozenset[bytes] = frozenset()  # the tags of the parts of a table that are too small
    named: frozenset[bytes] | None = None  # the tags of the levels that this site may name
    # For curves: the people in each cell that has a row, up to the `need` of a span. By the cell's tag, in hex
    tallies: dict[str, int] | None = None
    need: int = 1

    def tally(self, name: Name) -> int | None:
        return (self.tallies or {}).get(tag_of(self.salt, name).hex())

    def suppresses(self, name: Name) -> bool:
        return bool(self.suppressed) and tag_of(self.salt, name) in self.suppressed

    def names(self, name: Name) -> bool:
        return self.named is None or tag_of(self.salt, name) in self.named


@dataclass(frozen=True)
class Suppression:
    limits: Limits = field(default_factory=Limits)
    agreement: Agreement = field(default_factory=Agreement)  # for the present request
    on_rare_people: tuple[Agreement, ...] = ()  # and those on its weighted products and its bands of time

    @property
    def is_in_force(self) -> bool:
        return self.limits.min_count > 1

    def is_rare(self, name: Name) -> bool:
        return any(each.suppresses(name) for each in self.on_rare_people)

    def is_few(self, count: float) -> bool:
        """Return whether a count is too small to be told from 0."""
        return count < self.limits.min_count

    def total_beside(self, total: int, parts: Iterable[int]) -> int:
        """Return a total that does not give back the few rows that its shown parts leave out."""
        shown = sum(parts)
        return shown if total > shown and self.is_few(total - shown) else total

    def raised(self, counts: Floats | float) -> Floats:
        """Return the counts with each small one raised to the fewest that may show."""
        return np.where(np.greater(counts, 0), np.maximum(counts, self.limits.min_count), 0.0)

    def with_complements(self, table: Floats, small: Flags, is_other: Flags) -> Flags:
        """Return the small cells of a table, and enough others that the margins do not give them back.

        The others are chosen without the site's own counts, so that every site chooses the same. `is_other` marks the
        cells of rare levels that no site has named. Those are judged here alone.
        """
        fewest = self.limits.min_count
        stand_in = np.where(small, 1.0, np.where(is_other, 0.0, 2.0 * fewest))
        return np.asarray(hidden_cells(stand_in, fewest, small) | (is_other & (table > 0) & (table < fewest)))

    def count_below(
        self, blocks: Iterable[People], thresholds: Sequence[float] | Floats, keep_ties: bool = False
    ) -> Ints:
        """Count the values below each threshold, in such a way that an interval holds nobody or enough people."""
        if not len(thresholds):
            return np.zeros(0, np.int64)
        if not self.is_in_force:
            return np.asarray(np.sum([np.searchsorted(np.sort(each.values), thresholds) for each in blocks], axis=0))
        counter = CounterBelow(self, thresholds, keep_ties)
        for block in blocks:
            counter.add(block)
        return counter.counts()

    def grouped(self, block: People, keep_ties: bool = False) -> tuple[Floats, Floats]:
        """Return how many rows lie before each group of the sorted values and in all, and each group's mean.

        The groups do not depend on any threshold, so that closing in on a step in the counts finds a group's mean, and
        not one person's value. With `keep_ties`, a group is at its middle value instead if enough people share that, as
        with ages in years.
        """
        need = self.limits.min_count
        if not len(block.values):
            return np.zeros(2), np.zeros(1)
        if block.person is None and block.blur is None:
            values = np.sort(block.values)
            weights = np.ones(len(values))
        else:
            order = np.lexsort((np.zeros(len(block.values)) if block.person is None else block.person, block.values))
            values, weights = block.values[order], np.asarray(block.weights[order], np.float64)
        if block.person is None or need == 1:
            of_each_person = values
            starts = np.arange(max(len(values) // need, 1)) * need
        else:
            person = block.person[order]
            of_each_person = values[np.append(True, (np.diff(values) != 0) | (np.diff(person) != 0))]
            starts = _starts_of_groups(person, need)
        sizes = np.add.reduceat(weights, starts)
        centres = np.add.reduceat(values * weights, starts) / sizes
        if keep_ties:
            middles = values[(starts + np.append(starts[1:], len(values))) // 2]
            holders = np.searchsorted(of_each_person, middles, "right") - np.searchsorted(of_each_person, middles)
            centres = np.where(holders >= need, middles, centres)
        return np.append(0.0, np.cumsum(sizes)), np.maximum.accumulate(centres)


def _starts_of_groups(person: Ints, need: int) -> Ints:
    """Cut a sequence of rows wherever it has met so many people. The last group takes what is left over."""
    ends = []
    met = set()
    for place, each in enumerate(person.tolist(), 1):
        met.add(each)
        if len(met) == need:
            ends.append(place)
            met.clear()
    return np.array([0, *ends[:-1]])


@dataclass
class CounterBelow:
    """The work of `count_below`, for values that come in turns with others."""

    suppression: Suppression
    thresholds: Sequence[float] | Floats
    keep_ties: bool
    most_held: int = MOST_SORTED
    _counted: Floats | float = 0.0
    _held: list[People] = field(default_factory=list)

    def add(self, block: People) -> None:
        if sum(len(each.values) for each in self._held) > 2 * self.most_held:  # what stays is never a short group
            self._counted = self._counted + self._of(self._of_the_held(slice(-self.most_held)))
            self._held = [self._of_the_held(slice(-self.most_held, None))]
        self._held.append(block)

    def counts(self) -> Ints:
        """Return whole numbers, or else each step would be the total of a few secret weights."""
        return np.rint(self._counted + self._of(self._of_the_held(slice(None)))).astype(np.int64)

    def _of_the_held(self, rows: slice) -> People:
        people = [each.person for each in self._held if each.person is not None]
        values = np.concatenate([each.values for each in self._held])
        blur = [each.blur for each in self._held if each.blur is not None]
        return People.with_values(
            np.concatenate(people) if people else None, values, rows, np.concatenate(blur) if blur else None
        )

    def _of(self, block: People) -> Floats:
        edges, means = self.suppression.grouped(block, self.keep_ties)
        return np.asarray(edges[np.searchsorted(means, self.thresholds)])
