"""GEE, as R's geepack solves it: a scoring step for the coefficients, then moments for the correlation, in turn."""

from dataclasses import replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import InputError, RunError
from silofit_common.likelihoods.exchangeable import Exchangeable
from silofit_common.maths.triangles import symmetric
from silofit_common.statistics.fitting import ExpandCorrelated
from silofit_server.federation.totals import Ask
from silofit_server.session.fit import Fit

MOST_STEPS = 60
TOLERANCE = 1e-7  # of a step in the correlation, and in the coefficients as a share of a residual's size
CURE = "Leave out --correlation, for the usual fit with clustered errors"


def with_correlation(ask: Ask, independent: Fit) -> Fit:
    """Go on from the fit that takes the rows as independent. The result's `variance` is the scale."""
    likelihood = Exchangeable(loss=independent.loss)
    coefficients = independent.coefficients
    last_step: Floats | None = None
    for _ in range(MOST_STEPS):
        total = ask(
            ExpandCorrelated(plan=independent.plan, likelihood=likelihood, parameters=coefficients, last_step=last_step)
        )
        if total["outside"]:
            raise RunError(
                f"GEE came to a correlation or a mean that the rows cannot have. No model was saved. {CURE}."
            )
        squares, products, pairs = total["moments"].tolist()
        if pairs < 0.5 or not squares:
            raise InputError(f"There is no correlation to estimate, since no cluster has two rows that vary. {CURE}.")
        scale = squares / independent.rows
        correlation = products / pairs / scale
        if abs(correlation) >= 1:
            raise RunError(f"The correlation within clusters came to {correlation:.3g}. No model was saved. {CURE}.")
        hessian = symmetric(total["hessian"])
        step = -np.linalg.lstsq(hessian, total["gradient"], rcond=1e-13)[0]
        change = abs(correlation - likelihood.correlation)
        coefficients = coefficients + step
        likelihood = likelihood.but(correlation=correlation)
        if max(change**2, step @ hessian @ step / squares) < TOLERANCE**2:
            unit = independent.loss.steepest if independent.loss.quadratic else 1.0
            return replace(independent, coefficients=coefficients, likelihood=likelihood, variance=scale / unit)
        # The sites size their errors by the last step, so the correlation's counts as one in the first coefficient.
        last_step = step.astype(np.float64)
        last_step[0] += np.copysign(change * np.sqrt(squares / hessian[0, 0]), step[0])
    raise RunError(f"GEE did not converge. No model was saved. {CURE}.")
