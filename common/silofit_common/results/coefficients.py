"""A model's coefficient table: estimates, standard errors, tests and intervals."""

from dataclasses import dataclass

from silofit_common.results.model import INTERCEPT, ModelFile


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

    reach, rows = float(stdtrit(model.df_resid, 0.975)), []
    for term, estimate in estimates.items():
        if (error := model.standard_errors.get(term)) is None:
            rows.append(Coefficient(term, estimate))
            continue
        t = estimate / error if error else None
        p = None if t is None else 2 * float(stdtr(model.df_resid, -abs(t)))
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
