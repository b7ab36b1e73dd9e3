"""Cross-validation along a path of penalties."""

from collections.abc import Callable, Sequence

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.quadratic import solve_quadratic
from silofit_common.results.sections import CrossValidation
from silofit_common.spec.analyses import ModelSpec

PenaltyOf = Callable[[float, float], Penalty]


def penalty_path(
    model: ModelSpec, gram: Floats, penalty_of: PenaltyOf, points: int, steepness: float = 1.0
) -> list[tuple[float, float]]:
    """(l1, l2) from strong to weak, in the job's own ratio; the lasso if it gives neither.

    `steepness` is the size of the loss's derivative beside that of MSE.
    """
    l1, l2 = (model.l1, model.l2) if model.l1 or model.l2 else (1.0, 0.0)
    factors = penalty_of(1.0, 1.0).l1
    slopes = factors > 0
    if l1:  # start where every slope is zero
        strongest = float((2 * np.abs(gram[:-1, -1][slopes]) / factors[slopes]).max(initial=0.0)) / l1 or 1.0
    else:
        strongest = 1e2 / l2 / float(np.exp(2 * np.log(factors[slopes]).mean()))
    multiples = strongest * steepness * np.logspace(0, -4 if l1 else -7, points)
    return [(float(l1 * each), float(l2 * each)) for each in multiples]


def cross_validate(
    folds: int, path: Sequence[tuple[float, float]], fold_losses: Callable[[int], Sequence[float]], rows: int
) -> CrossValidation:
    """`fold_losses` gives a held-out fold's total loss at each point of the path, as far as it goes."""
    losses = np.sum(list(zip(*map(fold_losses, range(folds)), strict=False)), axis=1) / rows
    l1, l2 = path[int(losses.argmin())]
    return CrossValidation(
        folds=folds, l1=l1, l2=l2, path=[(*point, loss) for point, loss in zip(path, losses.tolist(), strict=False)]
    )


def least_squares(gram: Floats, penalty: Penalty, start: Floats | None = None) -> Floats:
    """Penalised least squares from [Z y]'[Z y] over the row count."""
    return solve_quadratic(
        2 * gram[:-1, :-1], 2 * gram[:-1, -1], penalty, np.zeros(len(gram) - 1) if start is None else start
    )


def squared_error(gram: Floats, coefficients: Floats) -> float:
    extended = np.append(coefficients, -1.0)
    return max(float(extended @ gram @ extended), 0.0)


def validate_least_squares(model: ModelSpec, grams: Floats, counts: Floats, penalty_of: PenaltyOf) -> CrossValidation:
    """From one Gram matrix for each fold, with no further exchange."""
    whole = grams.sum(axis=0)
    rows = int(counts.sum())
    path = penalty_path(model, whole / rows, penalty_of, points=60)

    def fold_losses(fold: int) -> list[float]:
        rest = (whole - grams[fold]) / max(rows - counts[fold], 1)
        coefficients = None
        losses = []
        for point in path:
            coefficients = least_squares(rest, penalty_of(*point), coefficients)
            losses.append(squared_error(grams[fold], coefficients))
        return losses

    return cross_validate(len(grams), path, fold_losses, rows)
