"""The leverage rule: no person may stand out among the vectors that a column is summed with.

A *vector* has a value for each row: a term of a model, the outcome, or just 1 for the rows that an analysis uses. The
sums give the server a column's product with each vector beside it. So if some mixture of the vectors is 1 for one
person and 0 for everybody else, the server has that person's value. The vectors are those of all the answers
in which people count with the same weights: the exact ones, or those of one draw of the blur.

A person's leverage is 1 if there is such a mixture, and is near 0 for one of a crowd. This one test finds a huge value,
a rare combination, a contrived formula, a trimmed weight, and filters that differ by a few people.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from silofit_client.rules.inputs import BUCKETS, Name, People, Stream, WeightsByPerson
from silofit_common.arrays import Floats

MOST_LEVERAGE = 0.9
ROUNDING = 1e-13  # a direction this much smaller than the largest is rounding error, which no sum shows
MOST_NAMED = 6


@dataclass(frozen=True)
class Standout:
    rows: Floats  # all of one person's
    place: int


def _stacked(root: Floats, rows: Floats) -> Floats:
    """Return a square matrix with the Gram matrix of both together. It comes by QR, which keeps tiny directions."""
    return np.asarray(np.linalg.qr(np.vstack([root, rows]), mode="r"))


def whitener(root: Floats) -> Floats:
    """Return W, such that |row·W|² is a row's leverage among the rows behind `root`. It is huge for an unlike row."""
    sizes = np.maximum(np.linalg.norm(root, axis=0), 1e-150)
    _, values, directions = np.linalg.svd(root / sizes)
    return np.asarray(directions.T / np.maximum(values, ROUNDING * max(values[0], 1.0)) / sizes[:, None])


def leverage_of(whitened: Floats) -> float:
    """Return the leverage of a person with these rows: the largest eigenvalue of their block."""
    return float(np.linalg.norm(whitened, 2) ** 2) if np.isfinite(whitened).all() else np.inf


def mixture_of(rows: Floats, white: Floats, sizes: Floats) -> Floats:
    """Return how much each vector, of these sizes, counts in the mixture that sets this person apart."""
    scaled = white * sizes[:, None]
    directions = np.linalg.eigh(scaled.T @ scaled)[1]  # LAPACK's SVD sometimes fails on these, as many gains are equal
    mixtures = scaled @ directions
    whitened = np.nan_to_num(rows @ white) @ directions
    # A tiny direction would outweigh all others, though the person's part in it may be only rounding error.
    is_noise = (np.linalg.norm(mixtures, axis=0) > 1e4) & (np.abs(whitened) < 0.3 * np.abs(whitened).max())
    return np.asarray(np.abs(np.where(is_noise, 0.0, whitened) @ mixtures.T).max(axis=0))


def _row_leverages(rows: Floats, white: Floats) -> Floats:
    whitened = rows @ white
    return np.asarray(np.nan_to_num(np.einsum("ij,ij->i", whitened, whitened), nan=np.inf))


@dataclass(frozen=True)
class Leverages:
    """Those of the people in a stream of so many vectors."""

    stream: Stream
    width: int

    @cached_property
    def root(self) -> Floats:
        """A square matrix with the Gram matrix of all the rows."""
        root = np.zeros((self.width, self.width))
        for block in self.stream() if self.width else ():
            root = _stacked(root, block.values)
        return root

    @cached_property
    def standouts(self) -> list[Standout]:
        """Those whose leverage at this site alone is over the limit."""
        if not self.width or _surely_nobody(self.stream(), self.width):
            return []
        return _over_the_limit(self.stream, whitener(self.root))


def _over_the_limit(stream: Stream, white: Floats) -> list[Standout]:
    totals = np.zeros(BUCKETS)  # the sum over a person's rows is a bound on their leverage
    for block in stream():
        if block.person is None:
            break
        np.add.at(totals, block.person % BUCKETS, _row_leverages(block.values, white))
    rows: dict[int, list[tuple[Floats, int]]] = {}
    for block in stream():
        bounds = _row_leverages(block.values, white) if block.person is None else totals[block.person % BUCKETS]
        for row in np.flatnonzero((bounds > MOST_LEVERAGE) & (block.weights != 0)):
            person = int(block.places[row] if block.person is None else block.person[row])
            rows.setdefault(person, []).append((block.values[row].copy(), int(block.places[row])))
    suspects = (Standout(np.array([values for values, _ in each]), each[0][1]) for each in rows.values())
    return [each for each in suspects if leverage_of(each.rows @ white) > MOST_LEVERAGE]


def _surely_nobody(blocks: Iterable[People], width: int) -> bool:
    """Try a quick pass. Further rows only lower a leverage, so a row that is hidden among some of them is hidden."""
    root = np.zeros((width, width))
    white = whitener(root)
    suspects = np.zeros((0, width))
    for block in blocks:
        if block.person is not None:
            return False
        unlike = block.values[_row_leverages(block.values, white) > MOST_LEVERAGE / 2]
        if len(unlike):
            root = _stacked(root, unlike)
            white = whitener(root)
            suspects = np.vstack([suspects, unlike])
            suspects = suspects[_row_leverages(suspects, white) > MOST_LEVERAGE]
    return not len(suspects)


def dominated(cells: Callable[[], Iterable[tuple[Name, People]]]) -> Iterator[Name]:
    """Yield each cell of a table whose mean and sd would give one person's huge value back.

    That person holds over two thirds of the sum of squares. `cells` gives each cell's values, block by block.
    """
    firsts: dict[Name, float] = {}  # deviations from one of the values are exactly 0 where all are alike
    sums: dict[Name, Floats] = defaultdict(lambda: np.zeros(2))
    for name, block in cells():
        sums[name] += (block.values - firsts.setdefault(name, block.values[0])).sum(), len(block.values)
    squares: dict[Name, WeightsByPerson] = defaultdict(WeightsByPerson)
    for name, block in cells():
        squares[name].add(People(block.person, (block.values - firsts[name] - np.divide(*sums[name])) ** 2))
    for name, by_person in squares.items():
        largest, totals = by_person.close()
        if largest > 2 / 3 * totals.weights:
            yield name


@dataclass(frozen=True)
class Mixture:
    """What is known of the vectors that set a person apart. It holds no value."""

    variables: Sequence[str]
    rows_differ: bool  # they are over different sets of rows
    is_filled_in: bool  # they only mark the cells that are filled in

    @property
    def columns(self) -> str:
        *others, last = [f"'{name}'" for name in self.variables[:MOST_NAMED]] or ["these sums"]
        return f"{', '.join(others)} and {last}" if others else last

    @property
    def reason(self) -> str:
        """Why the study is refused, unless its kind of analysis has better advice."""
        if self.is_filled_in:
            return (
                f"leverage: the one person whose {self.columns} would be filled in would show. Leave out the rows that "
                "lack it"
            )
        if not self.variables:
            return "leverage: the figures that would be seen for single sites would show one person. Leave those out"
        if len(self.variables) == 1:
            return (
                f"leverage: one person stands out in {self.columns}, so its sums would show that person. If the value "
                "is an error, have it mended. Otherwise take a logarithm, merge levels, or limit its range for the "
                "whole study"
            )
        return (
            f"leverage: a combination of {self.columns} sets one person apart, so the sums would show that person. "
            "Leave one of them out, or merge levels"
        )
