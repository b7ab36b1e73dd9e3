"""Newton's method for a likelihood with a baseline. Terms that it cannot tell apart stay at 0."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.errors import InputError, RunError
from silofit_common.maths.newton import Expansion, Newton
from silofit_common.maths.whitening import find_basis
from silofit_common.names import listing
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.fitting import Expand
from silofit_server.federation.totals import Ask
from silofit_server.session.fit import Fit
from silofit_server.solvers.least_squares import check_enough_rows
from silofit_server.solvers.maximum_likelihood import mean_expansion
from silofit_server.survey.survey import Survey

FLAT = 1e-11  # a term's curvature below this is rounding


@dataclass(frozen=True)
class Solution:
    fit: Fit
    value: float  # minus the log-likelihood, with weights whose mean is 1
    information: Floats
    free: Flags  # the parameters that were estimated
    aliased: list[str]
    flat: list[str]  # the terms that are the same for everybody who is compared
    unbounded: list[str]

    @cached_property
    def inverse(self) -> Floats:
        inverse = np.zeros_like(self.information)
        estimated = np.ix_(self.free, self.free)
        inverse[estimated] = np.linalg.pinv(self.information[estimated], 1e-14, hermitian=True)
        return inverse


def maximise(model: ModelSpec, ask: Ask, survey: Survey) -> Solution:
    plan = survey.standardised()
    likelihood = model.likelihood
    names = np.array(plan.coefficient_names)
    check_enough_rows(model, plan, survey.rows)

    @lru_cache(maxsize=1)
    def at(parameters: bytes) -> Expansion | None:
        total = ask(Expand(plan=plan, likelihood=likelihood, parameters=np.frombuffer(parameters)))
        return None if total["outside"] else mean_expansion(total)

    failure = RunError(f"The fit of {model.loss.title} did not converge. No model was saved. Try fewer terms.")
    start = np.append(survey.null_coefficients(model.loss, plan), likelihood.start())
    if (first := at(start.tobytes())) is None:
        raise failure
    free = np.ones(len(start), bool)
    free[: plan.width] = _estimable(model, first.hessian[: plan.width, : plan.width], names.tolist())
    is_flat = np.diag(first.hessian)[1 : plan.width] < FLAT

    def whole(point: Floats, others: Floats = start) -> Floats:
        parameters = others.copy()
        parameters[free] = point
        return parameters

    def expand(point: Floats) -> Expansion | None:
        found = at(whole(point).tobytes())
        return found and Expansion(found.value, found.gradient[free], found.hessian[np.ix_(free, free)], found.rows)

    # A first step that overshoots puts all the weight on a few people, and the guards refuse to answer there.
    newton = Newton(expand=expand, convex=likelihood.convex, log_likelihood=True, may_be_unbounded=True, first_step=0.7)
    minimum = newton.minimise(start[free])
    if minimum is None or (last := at(whole(minimum.point).tobytes())) is None:
        raise failure
    coefficients, extra = likelihood.split(whole(minimum.point))
    runs_off = (
        minimum.unbounded.runs_off(np.eye(len(start))[:, free]) if minimum.unbounded else np.zeros(len(start), bool)
    )
    fit = Fit(
        plan=plan,
        coefficients=coefficients,
        likelihood=likelihood,
        extra=extra,
        spread=1.0,
        rows=survey.rows,
        participation=dict.fromkeys(survey.sites, 1),
    )
    return Solution(
        fit=fit,
        value=last.value * last.rows,
        information=last.hessian * last.rows,
        free=free,
        aliased=names[1:][~free[1 : plan.width] & ~is_flat].tolist(),
        flat=names[1:][is_flat].tolist(),
        unbounded=names[1:][runs_off[1 : plan.width]].tolist(),
    )


def _estimable(model: ModelSpec, curvature: Floats, names: list[str]) -> Flags:
    """Of the intercept and the terms."""
    first = int(model.likelihood.compares_within_sites)  # then the intercept cancels
    if first and len(names) == 1:
        raise InputError("A Cox model needs a term. For the survival of everybody, use --curves.")
    varies = np.diag(curvature) >= FLAT
    varies[:first] = False
    if not varies.any():
        raise InputError(
            f"{listing(names[first:])} is the same for all who are at risk together, and a Cox model compares people "
            "only within a site and a stratum. For a term that describes the sites, give --family flexible, with no "
            "strata()."
        )
    sizes = np.diag(curvature)[varies]
    correlations = np.pad(curvature[np.ix_(varies, varies)] / np.sqrt(np.outer(sizes, sizes)), (0, 1))
    estimable = varies.copy()
    estimable[varies] = ~find_basis(correlations, np.ones(len(sizes)), None, FLAT).aliased
    return estimable
