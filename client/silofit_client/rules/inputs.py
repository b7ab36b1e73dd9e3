"""What every rule is given: the policy's limits, and a stream of people.

The stream is the same whether the table is in memory or is read in parts, and whether the rows are all of an analysis,
a fold or those that are held out. It has every row, and says whose each is. So a rule counts people, and never rows.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.maths.grouping import sums_by

Name = tuple[str, ...]  # of a group of people or of a vector. Every site gives the same thing the same name

BUCKETS = 2**20  # totals are kept for this many people. Two who share a bucket count as one, which errs safely


class Identity(NamedTuple):
    """What a site's policy says of who is who."""

    column: str | None = None
    one_row_each: bool = False
    min_count: int = 1  # so many people must share a number of rows, where a selection evens its clusters


@dataclass(frozen=True)
class Limits:
    """The policy's keys of the same names. The defaults here are those of a site without guards."""

    min_rows: int = 0
    min_level_rows: int = 0
    min_rows_per_term: float = 0
    max_levels: int = 40
    max_level_share: float = 1
    max_level_length: int = 10**9
    min_blurred: int = 0  # no key of the policy: the people that a level needs, if its sums have secret weights

    @property
    def min_count(self) -> int:
        """The fewest people that a count may show."""
        return max(self.min_level_rows, 1)


@dataclass(frozen=True)
class People:
    """One block of a stream. Each array has an entry for each of its rows."""

    person: Ints | None  # a number for whose row it is. None if nobody can have several rows
    weights: Floats | Flags  # how much the row counts in the sum. It is 0 for a row that is left out
    values: Floats = field(default_factory=lambda: np.zeros((0, 0)))  # the row's number, or a column for each vector
    places: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # for leverage: the row's number in the file

    @classmethod
    def with_values(
        cls, person: Ints | None, values: Floats, kept: Flags | slice = slice(None), blur: Floats | None = None
    ) -> "People":
        """Return the rows that are kept, each with one value. Its weight is its blur, or else 1."""
        weights = np.broadcast_to(True, len(values)) if blur is None else blur
        return cls(None if person is None else person[kept], weights[kept], values[kept])

    @property
    def blur(self) -> Floats | None:
        """The weights of rows that came from `with_values`, if they have any."""
        return None if self.weights.dtype == bool else np.asarray(self.weights, np.float64)


Stream = Callable[[], Iterable[People]]  # each call is one pass over all the rows


class CannotJudgeError(Exception):
    """The site then sends nothing."""


def with_known_people(stream: Stream, may_repeat: bool) -> Stream:
    """Return a stream that stops at any block whose people are not known, where somebody may have several rows."""

    def checked() -> Iterator[People]:
        for block in stream():
            if may_repeat and (block.person is None or len(block.person) != len(block.weights)):
                raise CannotJudgeError("person: the guards cannot tell whose rows are in this sum")
            yield block

    return checked


def people_by_code(codes: Ints, person: Ints | None, count: int) -> Ints:
    """Count the different people who have each of so many codes, from 0."""
    if person is not None:
        codes = np.unique(person.astype(np.int64) * count + codes) % count
    return np.bincount(codes, minlength=count)


class Totals(NamedTuple):
    weights: float
    squares: float
    people: float  # who have any weight


class WeightsByPerson:
    """Adds up each person's weights over the blocks of a stream."""

    def __init__(self) -> None:
        self._largest = 0.0
        self._totals = np.zeros(3)
        self._people: list[Ints] = []
        self._weights: list[Floats] = []

    def add(self, block: People) -> None:
        weights = np.minimum(np.abs(block.weights, dtype=np.float64), 1e30)
        if block.person is None:
            self._count(weights)
            return
        self._people.append(block.person % BUCKETS)
        self._weights.append(weights)
        if sum(map(len, self._people)) > 2 * BUCKETS:
            self._merge()

    def _merge(self) -> None:
        people, places = np.unique(np.concatenate(self._people), return_inverse=True)
        self._people, self._weights = [people], [sums_by(places, np.concatenate(self._weights), len(people))]

    def _count(self, of_each: Floats) -> None:
        self._largest = max(self._largest, float(of_each.max(initial=0.0)))
        self._totals += of_each.sum(), of_each @ of_each, np.count_nonzero(of_each)

    def close(self) -> tuple[float, Totals]:
        """Return the largest weight that one person has, and the totals over all."""
        if self._people:
            self._merge()
            self._count(self._weights[0])
        return self._largest, Totals(*self._totals.tolist())
