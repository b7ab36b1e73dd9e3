"""A curve that is made of polynomials, as splines are."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from silofit_common.arrays import Floats


@dataclass(frozen=True)
class Piecewise:
    """Piece i starts at breaks[i − 1], and the outer pieces have no end.

    Each piece is its origin, and then the coefficients of the powers of (x − origin)/unit, the highest first.
    """

    unit: float
    breaks: tuple[float, ...]
    pieces: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        sizes = set(map(len, self.pieces))
        if len(self.pieces) != len(self.breaks) + 1 or len(sizes) != 1 or not 3 <= min(sizes) <= 12 or self.unit <= 0:
            raise ValueError("the pieces do not fit the breaks")

    def at(self, x: Floats) -> Floats:
        piece = np.searchsorted(self.breaks, x, "right")
        origins, highest, *lower = np.array(self.pieces).T
        x = (x - origins.take(piece)) / self.unit
        total = highest.take(piece)
        for coefficients in lower:  # Horner's rule
            total *= x
            total += coefficients.take(piece)
        return np.asarray(total)

    def packed(self) -> tuple[float, ...]:
        """Return it as one list of numbers, for an expression."""
        return (self.unit, len(self.breaks), *self.breaks, *chain(*self.pieces))

    @classmethod
    def unpacked(cls, numbers: Sequence[float]) -> Self:
        """Return the curve that was `packed` so. Raise ValueError if the numbers are no curve."""
        unit, count, *rest = numbers
        if not 0 <= count < len(rest):
            raise ValueError("the pieces do not fit the breaks")
        pieces = np.reshape(rest[int(count) :], (int(count) + 1, -1))
        return cls(unit, tuple(rest[: int(count)]), tuple(map(tuple, pieces.tolist())))
