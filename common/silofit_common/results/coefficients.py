"""A model's coefficient table: estimates, standard errors, tests and intervals."""

import math
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.results.model import INTERCEPT, JointTest, ModelFile


@dataclass(frozen=True)
class Coefficient:
    term: str
    estimate: float
    error: float | None = None
    t: float | None = None
    p: float | None = None
    low: float | None = None  # of the 95% interval
    high: float | None = None
    vif: float | None = None


def coefficients(model: ModelFile) -> list[Coefficient]:
    estimates = {} if model.job.get("no_intercept") else {INTERCEPT: model.intercept}
    estimates |= {
        f"(intercept {site})": value for site, value in (model.site_intercepts or {}).items()
    } | model.coefficients
    if not model.standard_errors or not model.inference or not model.df_resid:
        return [Coefficient(term, estimate) for term, estimate in estimates.items()]
    from scipy.special import stdtr, stdtrit

    rows = []
    for term, estimate in estimates.items():
        if (error := model.standard_errors.get(term)) is None:
            rows.append(Coefficient(term, estimate))
            continue
        df = model.imputation.df.get(term, model.test_df) if model.imputation else model.test_df
        reach = float(stdtrit(df, 0.975))
        t = estimate / error if error else None
        p = None if t is None else 2 * float(stdtr(df, -abs(t)))
        rows.append(
            Coefficient(
                term,
                estimate,
                error,
                t,
                p,
                estimate - reach * error,
                estimate + reach * error,
                model.inference.vif.get(term),
            )
        )
    return rows


def wald_test(estimates: Floats, covariance: Floats, df: float) -> JointTest | None:
    """That all the estimates are zero. None if the covariance has too low a rank, as with fewer clusters than terms."""
    from scipy.special import chdtrc, fdtrc

    sizes, count = np.sqrt(np.abs(np.diag(covariance))), len(estimates)
    if not count or not sizes.all():
        return None
    values, vectors = np.linalg.eigh(covariance / np.outer(sizes, sizes))
    if values[0] <= 1e-13 * values[-1] or count > df:
        return None
    statistic = float((estimates / sizes @ vectors) ** 2 @ (1 / values))
    if math.isinf(df):
        return JointTest(statistic=statistic, df=[count], p=float(chdtrc(count, statistic)))
    return JointTest(statistic=statistic / count, df=[count, int(df)], p=float(fdtrc(count, df, statistic / count)))
