"""Pooled fits that share no code with silofit."""

from fractions import Fraction

import numpy as np
import scipy.optimize

from support.tables import with_ones


def least_squares(terms, target):
    return np.linalg.lstsq(with_ones(terms), target)[0]


def mean_loss(loss, residuals, delta=None):
    sizes = np.abs(np.asarray(residuals))
    if loss == "huber":
        return np.where(sizes <= delta, sizes**2 / 2, delta * (sizes - delta / 2)).mean()
    return (sizes**2 if loss == "mse" else sizes).mean()


def huber(terms, target, delta):
    """Iteratively reweighted least squares, run until it stops moving."""
    design, target = with_ones(terms), np.asarray(target, dtype=float)
    scale = np.linalg.norm(design, axis=0)
    fitted = np.linalg.lstsq(design / scale, target)[0]
    for _ in range(2000):
        root = np.sqrt(delta / np.maximum(np.abs(design / scale @ fitted - target), delta))
        last, fitted = fitted, np.linalg.lstsq(design / scale * root[:, None], target * root)[0]
        if np.abs(fitted - last).max() <= 1e-13 * np.abs(fitted).max():
            break
    return fitted / scale


def least_absolute_error(terms, target):
    """The optimum of the linear program, from its dual."""
    design = with_ones(((terms - terms.mean()) / terms.std()).to_numpy())
    target = np.asarray(target - target.median(), dtype=float)
    result = scipy.optimize.linprog(
        -target, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(-1, 1), method="highs-ipm"
    )
    return -result.fun / len(target)


def scaled(terms):
    """Standard scaling, with indicators left as they are. Returns the terms and their scales."""
    scale = np.where(["=" in name for name in terms.columns], 1.0, terms.std(ddof=0))
    return (terms - terms.mean()) / scale, scale


def rational_least_squares(design, target):
    """The coefficients and their standard errors, from the normal equations in exact arithmetic."""
    x, y = (np.vectorize(Fraction)(np.asarray(each, dtype=float)) for each in (design, target))
    rows, width = x.shape
    system = np.column_stack([x.T @ x, x.T @ y, np.eye(width, dtype=int).astype(object)])
    for pivot in range(width):
        row = system[pivot] / system[pivot, pivot]
        system -= np.outer(system[:, pivot], row)
        system[pivot] = row
    variance = ((y - x @ system[:, width]) ** 2).sum() / (rows - width)
    return system[:, width].astype(float), np.sqrt((variance * np.diag(system[:, width + 1 :])).astype(float))
