"""The columns of splines and polynomials, as pieces of polynomials that a site can evaluate with NumPy alone."""

import math
from collections.abc import Sequence

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.terms import Curve
from silofit_common.errors import InputError
from silofit_common.formula.variables import Variable
from silofit_common.maths.whitening import find_basis


def spline_columns(variable: Variable, column: str, knots: Sequence[float]) -> list[Curve]:
    """Return the basis of R's `bs` or `ns`. `knots` has the boundary knots first and last."""
    from scipy.interpolate import BSpline

    assert variable.shape
    degree = variable.shape.degree
    (low, *inner, high) = knots
    count = len(inner) + degree + 1
    unit = high - low
    padded = np.array([*[low] * degree, *knots, *[high] * degree])
    mix = np.eye(count)[:, 1:]
    origins = [low, *sorted(set(inner))]
    if natural := variable.shape.family == "ns":  # it does not bend at the boundary, and is straight beyond
        mix = mix @ np.linalg.qr(BSpline(padded, mix, degree)([low, high], nu=2).T, "complete").Q[:, 2:]
        origins = [low, *origins, high]
    spline = BSpline(padded, mix, degree)
    powers = np.array([spline(origins, nu=k) * unit**k / math.factorial(k) for k in range(degree, -1, -1)])
    if natural:
        powers[:-2, [0, -1]] = 0.0
    return _curves(variable, column, unit, origins, powers)


def power_columns(
    variable: Variable, column: str, origin: float, unit: float, mix: Floats | None = None
) -> list[Curve]:
    """Return the powers of (x − origin)/unit from 1 up, or mixtures of those from 0 up."""
    assert variable.shape
    mix = np.eye(variable.shape.columns + 1)[:, 1:] if mix is None else mix
    return _curves(variable, column, unit, [origin], mix[::-1, None, :])


def orthonormal_mix(variable: Variable, gram: Floats) -> Floats:
    """Return the mixtures of R's `poly`, from the Gram matrix of the powers from 0 up."""
    sizes = np.sqrt(np.append(np.diag(gram)[:-1], 1.0))
    basis = find_basis(gram / np.outer(sizes, sizes), np.ones(len(gram) - 1), None)
    if basis.aliased.any():
        raise InputError(f"{variable.name} needs more different values than its degree. Lower the degree.")
    return np.asarray(basis.step[:, 1:] / sizes[:-1, None])


def _curves(variable: Variable, column: str, unit: float, origins: list[float], powers: Floats) -> list[Curve]:
    """Return a curve for each column. `powers` is by power, piece and column."""
    count = powers.shape[2]
    return [
        Curve(
            column=column,
            label=f"{variable.name}{index + 1 if count > 1 else ''}",
            unit=unit,
            breaks=tuple(origins[1:]),
            pieces=tuple((origin, *each) for origin, each in zip(origins, powers[:, :, index].T.tolist(), strict=True)),
        )
        for index in range(count)
    ]
