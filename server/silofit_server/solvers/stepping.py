"""One step of Newton's method and a draw around it, which is how each model of an imputation follows its rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from silofit_common.arrays import Flags, Floats

DEPENDENT = 1e-11  # an eigenvalue of a correlation matrix below this is rounding


def root_of_inverse(matrix: Floats) -> Floats:
    """R with R·R' the inverse of a Gram matrix. Directions in which the rows do not vary get nothing."""
    diagonal = np.abs(np.diag(matrix))
    sizes = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    values, vectors = np.linalg.eigh(matrix / np.outer(sizes, sizes))
    kept = np.abs(values) > DEPENDENT
    return np.asarray(vectors[:, kept] / np.sqrt(np.abs(values[kept])) / sizes[:, None])


@dataclass(frozen=True)
class Damper:
    """Keeps a step from changing the linear predictor by much, over all the rows or within a level.

    Where the rows say little, as under separation, the parameters then drift slowly and do not leap.
    """

    gram: Floats  # a step's mean square change is step·gram·step
    means: Floats  # each row of it gives the mean change in one level

    @classmethod
    def of(cls, gram: Floats, is_level: Flags, extra: int, unit: float) -> Self:
        """From the mean Gram matrix of a design. `extra` parameters follow its columns, each in units of 1."""
        levels = is_level & (np.diag(gram) > 0)
        means = np.pad(gram[levels] / np.diag(gram)[levels, None], ((0, 0), (0, extra))) / unit
        return cls(np.pad(gram, (0, extra)) / unit**2, np.vstack([means, np.eye(len(gram) + extra)[len(gram) :]]))

    def only(self, columns: list[int]) -> "Damper":
        return Damper(self.gram[np.ix_(columns, columns)], self.means[:, columns])

    def length(self, step: Floats) -> float:
        return float(max(np.sqrt(abs(step @ self.gram @ step)), np.abs(self.means @ step).max(initial=0.0) / 2))

    def step(self, gradient: Floats, hessian: Floats, random: np.random.Generator | None, short: bool = True) -> Floats:
        """Toward the minimum of minus a log-likelihood. With `random`, it ends at a draw from the posterior there."""
        root = root_of_inverse(hessian + self.gram + self.means.T @ self.means)
        step = -root @ (gradient @ root)
        if short:
            step = step / max(self.length(step), 1.0)
        return np.asarray(step if random is None else step + root @ random.normal(size=root.shape[1]))
