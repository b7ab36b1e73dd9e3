"""An exposure's hazard ratio in each period, from a second Cox model that starts at the first one's fit."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.design.bands import Bands
from silofit_common.design.blur import variance_factor
from silofit_common.errors import InputError, RunError
from silofit_common.likelihoods.periods import CoxByPeriod, columns_of
from silofit_common.limits import MAX_EXPOSURE_LEVELS
from silofit_common.maths.newton import Expansion, Newton
from silofit_common.maths.triangles import symmetric
from silofit_common.results.estimates import Estimates
from silofit_common.results.exposure import PeriodEffect, Periods
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.fitting import Expand
from silofit_common.statistics.request import Request
from silofit_common.statistics.survival import BandTotals
from silofit_server.analyses.exposure import exposure_feature
from silofit_server.federation.totals import Ask
from silofit_server.inference.covariance import Covariance
from silofit_server.session.fit import Fit
from silofit_server.solvers.maximum_likelihood import FLAT, FromTheNullModel, mean_expansion


def _by_period(analysis: ExactRegression, fit: Fit) -> tuple[CoxByPeriod, Fit]:
    exposure = exposure_feature(analysis, fit.plan)
    columns = columns_of(fit.plan, exposure)
    if len(columns) >= MAX_EXPOSURE_LEVELS:
        raise InputError(f"An exposure may have {MAX_EXPOSURE_LEVELS} levels, and '{exposure}' has more.")
    likelihood = CoxByPeriod(bands=Bands(made_for="ratios", cuts=analysis.periods or (), by=exposure), columns=columns)
    return likelihood, replace(fit, likelihood=likelihood, extra=likelihood.start())


def period_requests(analysis: ExactRegression, outline: Fit, errors: Covariance) -> list[Request]:
    likelihood, fit = _by_period(analysis, outline)
    return [BandTotals(plan=fit.plan, bands=likelihood.bands), Expand(**fit.at_likelihood), *errors.needs(fit)]


def periods_of(analysis: ExactRegression, ask: Ask, constant: Fit, errors: Covariance) -> Periods:
    """Return the ratios. `constant` is the fit with one ratio for all the follow-up."""
    likelihood, fit = _by_period(analysis, constant)
    plan = fit.plan
    bands = likelihood.bands
    events = ask(BandTotals(plan=plan, bands=bands))["events"].sum(axis=0)
    if not events.all():
        start = (0.0, *bands.cuts)[int(events.argmin())]
        raise InputError(
            f"There is no event in the period that starts at {start:g}. Leave a time out of --bands.",
            for_sites="A period has no event.",
        )
    assert fit.basis
    is_free = np.append(~fit.basis.aliased, np.tile(~fit.basis.aliased[list(likelihood.columns)], len(bands.cuts)))
    fit, information, runs_off = _maximised(ask, fit, is_free)

    # Each row gives one term's slope in one period, in the data's units.
    rows = np.array(
        [
            likelihood.to_coefficients(plan.width, period)[column] / plan.scale[column - plan.intercepts]
            for period in range(bands.count)
            for column in likelihood.columns
        ]
    )
    estimates = _with_covariance(ask, fit, information, is_free, errors).combined(rows)
    is_known = ~runs_off(rows) & rows[:, is_free].any(axis=1)
    df = None if math.isinf(estimates.df) else estimates.df
    figures = iter(zip(is_known.tolist(), estimates.values.tolist(), estimates.errors.values(), strict=True))
    effects = []
    for start, end, count in zip((0.0, *bands.cuts), (*bands.cuts, None), events.tolist(), strict=True):
        for column in likelihood.columns:
            known, estimate, error = next(figures)
            found = {"estimate": estimate, "error": error} if known else {"estimate": None, "error": None}
            term = plan.coefficient_names[column]
            effects.append(PeriodEffect(start=start, end=end, term=term, events=round(count), df=df, **found))
    terms = len(likelihood.columns)
    changes = np.eye(len(rows))[terms:] - np.tile(np.eye(len(rows))[:terms], (len(bands.cuts), 1))
    differ = estimates.combined(changes).test() if is_known.all() else None
    return Periods(exposure=str(bands.by), effects=effects, differ=differ)


def _maximised(ask: Ask, start: Fit, is_free: Flags) -> tuple[Fit, Floats, Callable[[Floats], Flags]]:
    """Return the fit, its information, and a test of which mixtures of its parameters have no finite estimate."""
    last_rough: list[Floats] = []

    def at(point: Floats) -> Fit:
        parameters = start.parameters
        parameters[is_free] = point
        coefficients, extra = start.likelihood.split(parameters)
        return replace(start, coefficients=coefficients, extra=extra)

    def expand(point: Floats) -> Expansion | None:
        fit = at(point)
        total = ask(Expand(**fit.at_likelihood, last_step=fit.parameters - last_rough.pop() if last_rough else None))
        last_rough.extend([fit.parameters] * total.is_rough)
        return None if total["outside"] else mean_expansion(total).only(is_free)

    search = Newton(expand=expand, log_likelihood=True, may_be_unbounded=True, first_step=FromTheNullModel.first_step)
    found = search.minimise(start.parameters[is_free])
    there = found and expand(found.point)
    if not (found and there):
        raise RunError("The fit with a hazard ratio for each period did not converge. Use fewer --bands.")
    values, vectors = np.linalg.eigh(there.hessian)

    def runs_off(rows: Floats) -> Flags:
        rows = rows[:, is_free]
        is_flat = np.abs(rows @ vectors[:, values < FLAT]).sum(axis=1) > 1e-6 * np.abs(rows).sum(axis=1)
        return np.asarray(is_flat | found.unbounded.runs_off(rows) if found.unbounded else is_flat)

    return at(found.point), there.hessian * there.rows, runs_off


def _with_covariance(ask: Ask, fit: Fit, information: Floats, is_free: Flags, errors: Covariance) -> Estimates:
    inverse = np.zeros((len(is_free),) * 2)
    inverse[np.ix_(is_free, is_free)] = np.linalg.pinv(information, 1e-14, hermitian=True)
    covariance = inverse / fit.plan.mean_weight * variance_factor(fit.plan.selection)
    df = math.inf
    for request in errors.needs(fit):
        total = ask(request)
        covariance = inverse @ symmetric(total["sandwich"]) @ inverse
        df = round(total["clusters"][0]) - 1 if errors.is_clustered else df
    return Estimates(list(map(str, range(len(is_free)))), fit.parameters, covariance, df)
