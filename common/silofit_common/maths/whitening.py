"""An orthonormal basis of the pooled design, from Gram matrices alone (repeated Cholesky QR).

One Gram matrix squares the condition number. So while it is ill-conditioned, the sites are asked for the Gram matrix of
their design times the basis found so far. That also tells a column that is nearly dependent from one that is dependent.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.errors import RunError

GRAM_NOISE = 1e-13  # a pivot below this, relative to the terms that made it, is rounding error
DATA_NOISE = 1e-14  # a combination this small, relative to its columns' own values, is zero
WELL_CONDITIONED = 1e4
WIDE = 64  # columns
WELL_ENOUGH_IF_WIDE = 1e7  # eight digits then stay, and a second pass would take many times as long as the first
MOST_PASSES = 8


@dataclass(frozen=True)
class Basis:
    rotation: Floats | None  # the design of the last Gram matrix is Z·rotation
    gram: Floats  # that matrix, with the target last, over the row count
    step: Floats  # Z·rotation·step is orthonormal
    nulls: Floats  # each row is a combination of the columns that is zero
    aliased: Flags  # the columns that were left out to break those

    @property
    def dependent(self) -> Flags:
        return np.asarray((np.abs(self.nulls) > 1e-4 * np.abs(self.nulls).max(axis=1, keepdims=True)).any(axis=0))

    @property
    def rank(self) -> int:
        return int(self.step.shape[1])

    @property
    def full(self) -> Floats:
        return self.step if self.rotation is None else self.rotation @ self.step

    def least_squares(self) -> Floats:
        return self.step @ (self.step.T @ self.gram[:-1, -1])


def find_basis(
    gram: Floats, sizes: Floats, gram_of: Callable[[Floats], Floats] | None, noise: float = GRAM_NOISE
) -> Basis:
    """Return the basis. `sizes` are the columns' root mean squares before centring, in the design's units.

    With `gram_of` None there is no second look, and a pivot within the noise counts as dependence.
    """
    width = len(sizes)
    rotation = None
    columns = np.arange(width)
    found = np.zeros((0, width))
    aliased = np.zeros(width, bool)
    for _ in range(MOST_PASSES):
        current = np.eye(width) if rotation is None else rotation
        step, nulls, amplification = _orthonormalise(gram[:-1, :-1], current, sizes, noise, gram_of is None)
        following = current @ step
        for position, null in nulls.items():
            found = np.vstack([found, null])
            aliased[column := columns[position]] = True
            following -= np.outer(null / null[column], following[column])
        following[aliased] = 0.0
        if gram_of is None or (not nulls and amplification < _most_amplification(width)):
            return Basis(rotation, gram, step, found, aliased)
        rotation = following
        columns = np.delete(columns, list(nulls))
        gram = gram_of(rotation)
    raise RunError("The columns are so nearly dependent that no stable fit was found. Drop some, or add --l2.")


def _most_amplification(width: int) -> float:
    return WELL_ENOUGH_IF_WIDE if width > WIDE else WELL_CONDITIONED


def _orthonormalise(
    gram: Floats, rotation: Floats, sizes: Floats, noise: float, last_look: bool
) -> tuple[Floats, dict[int, Floats], float]:
    """Return the inverse Cholesky factor, column by column, skipping the columns that the earlier ones explain."""
    width = len(gram)
    diagonal = np.diag(gram)
    if width > WIDE:  # the usual case at once, where the loop would be slow
        with suppress(np.linalg.LinAlgError):
            step = np.linalg.inv(np.linalg.cholesky(gram)).T
            amplification = float((diagonal @ step**2).max())
            if (
                amplification < _most_amplification(width)
                and (DATA_NOISE * (sizes @ np.abs(rotation @ step)) < 1).all()
            ):
                return step, {}, amplification
    step = np.zeros((width, width))
    kept = 0
    nulls = {}
    amplification = 1.0
    for column in range(width):
        along = gram[column] @ step[:, :kept]
        combination = -step[:, :kept] @ along
        combination[column] = 1.0
        bulk = float(combination**2 @ diagonal)
        pivot = max(diagonal[column] - float(along @ along), noise * bulk)
        original = rotation @ combination
        if pivot**0.5 <= DATA_NOISE * (np.abs(original) @ sizes) or (last_look and pivot <= noise * bulk):
            nulls[column] = original
            continue
        step[:, kept] = combination / pivot**0.5
        kept = kept + 1
        amplification = max(amplification, bulk / pivot)
    return step[:, :kept], nulls, amplification
