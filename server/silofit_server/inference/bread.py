"""The pooled curvature at the fit. Standard errors are worked out in a basis that makes it the identity."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.maths.extra_parameters import profile_matrix
from silofit_common.maths.triangles import symmetric, upper
from silofit_common.statistics.request import Sums
from silofit_server.session.fit import Fit


def rebased(fit: Fit, sums: Mapping[str, Floats]) -> Fit:
    if fit.basis is None or "information" not in sums:
        return fit
    step = fit.basis.step
    values, vectors = np.linalg.eigh(step.T @ symmetric(sums["information"]) @ step / fit.rows)
    return replace(fit, basis=replace(fit.basis, step=step @ vectors / np.sqrt(np.maximum(values, 1e-16 * values[-1]))))


def for_the_coefficients(fit: Fit, sums: Sums) -> Sums:
    """The sums, with the information and the sandwich of the coefficients once the extra parameters are estimated."""
    if not fit.own_parameters or "information" not in sums:
        return sums
    profile = profile_matrix(symmetric(sums["information"]), fit.plan.width)
    matrices = sums.keys() & {"information", "sandwich"}
    return sums | {name: upper(profile @ symmetric(sums[name]) @ profile.T) for name in matrices}


def extra_errors(fit: Fit, sums: Sums) -> dict[str, float | None]:
    """The classical standard errors of the extra parameters, on the scale that users know."""
    likelihood = fit.likelihood
    if not fit.own_parameters or fit.extra_is_unbounded or "information" not in sums:
        return dict.fromkeys(fit.own_parameters)
    inverse = np.linalg.pinv(symmetric(sums["information"]) * fit.plan.mean_weight, hermitian=True)
    steps = 1e-5 * np.eye(len(fit.extra))
    slopes = (
        np.array([likelihood.natural(fit.extra + each) - likelihood.natural(fit.extra - each) for each in steps]) / 2e-5
    )
    variances = np.diag(slopes.T @ inverse[fit.plan.width :, fit.plan.width :] @ slopes)
    return dict(zip(likelihood.extra, np.sqrt(np.abs(variances)).tolist(), strict=True))
