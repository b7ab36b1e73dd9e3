"""Rubin's rules: one model from the fits to several completed tables."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from silofit_common.design.plan import INTERCEPT, site_intercept
from silofit_common.errors import InputError
from silofit_common.results.estimates import Estimates
from silofit_common.results.exposure import Effects
from silofit_common.results.inference import CovarianceMatrix, Inference
from silofit_common.results.model import ModelFile
from silofit_common.results.sections import Imputation


class PooledEstimates(NamedTuple):
    estimates: Estimates
    df: dict[str, float]  # Barnard and Rubin's, for each estimate that has an error
    missing_information: dict[str, float]


def rubins_rules(fits: Sequence[Estimates]) -> PooledEstimates:
    count = len(fits)
    values = np.array([each.values for each in fits])
    between = (1 + 1 / count) * np.atleast_2d(np.cov(values.T))
    total = np.mean([each.covariance for each in fits], axis=0) + between
    unsure = frozenset[str]().union(*(each.unsure for each in fits))
    shares = {
        name: between[place, place] / total[place, place]
        for place, name in enumerate(fits[0].names)
        if name not in unsure and total[place, place]
    }
    df = {name: _degrees_of_freedom(share, count, fits[0].df) for name, share in shares.items()}
    missing = {name: (share * (df[name] + 1) + 2) / (df[name] + 3) for name, share in shares.items()}
    joint_df = max(math.floor(min(df.values(), default=1)), 1)
    return PooledEstimates(Estimates(fits[0].names, values.mean(axis=0), total, joint_df, unsure), df, missing)


def pooled_model(models: Sequence[ModelFile], cycles: int) -> ModelFile:
    """Pool the models. The figures of fit are those of the first completed table."""
    inferences = [each.inference for each in models if each.inference]
    if len(inferences) < len(models):
        reason = next(each.no_inference_reason for each in models if each.inference is None)
        raise InputError(f"Rubin's rules need standard errors, and this fit has none: {reason}.")
    first = models[0]
    estimates, df, missing = rubins_rules([each.estimates for each in models])
    centred = rubins_rules([_at_the_means(each, its) for each, its in zip(models, inferences, strict=True)]).estimates
    inference = {
        "sigma": math.sqrt(np.mean([each.sigma**2 for each in inferences])),
        "centred_covariance": centred.covariance.tolist(),
        "vif": {},
        **dict.fromkeys(("overall", "r2", "adjusted_r2", "slopes_differ")),
    }
    values = dict(zip(estimates.names, estimates.values.tolist(), strict=True))
    errors = estimates.errors
    intercept = values.get(INTERCEPT, 0.0)
    site_intercepts = None
    if first.site_intercepts:
        site_intercepts = {site: values[site_intercept(site)] for site in first.site_intercepts}
    if first.site_intercepts and first.has_intercept:  # which is then their mean, and is not among the estimates
        intercept, error = _pooled_number(
            [(each.intercept, (each.standard_errors or {})[INTERCEPT]) for each in models]
        )
        errors = {INTERCEPT: error} | errors
    extra = {
        name: _pooled_number([(each.extra_parameters[name], each.extra_errors[name]) for each in models])
        for name in first.extra_parameters
    }
    pooled = first.model_copy(
        update={
            "intercept": intercept,
            "site_intercepts": site_intercepts,
            "coefficients": {name: values[name] for name in first.coefficients},
            "extra_parameters": {name: value for name, (value, _) in extra.items()},
            "extra_errors": {name: error for name, (_, error) in extra.items()},
            "standard_errors": errors,
            "covariance": CovarianceMatrix(terms=estimates.names, matrix=estimates.covariance.tolist()),
            "tests": estimates.tests_of({label: first.groups[label] for label in first.tests}),
            "inference": inferences[0].model_copy(update=inference),
            "imputation": Imputation(count=len(models), cycles=cycles, df=df, missing_information=missing),
            "effects": _pooled_effects([each.effects for each in models if each.effects], len(models)),
            "restricted_means": _pooled_effects(
                [m.restricted_means for m in models if m.restricted_means], len(models)
            ),
            "glm": first.glm and first.glm.model_copy(update={"aic": None}),
        }
    )
    return pooled.with_centred_values(centred.values)


def _pooled_effects(fits: Sequence[Effects], count: int) -> Effects | None:
    """Pool the standardised means. The degrees of freedom are the fewest of any mean or difference."""
    if len(fits) < count:
        return None
    each = np.eye(len(fits[0].means))
    pooled = rubins_rules([fit.estimates for fit in fits]).estimates
    df = rubins_rules([fit.estimates.combined(np.vstack([each, each[1:] - each[0]])) for fit in fits]).estimates.df
    means = dict(zip(pooled.names, pooled.values.tolist(), strict=True))
    return fits[0].model_copy(update={"means": means, "covariance": pooled.covariance.tolist(), "df": df})


def _pooled_number(fits: Sequence[tuple[float, float | None]]) -> tuple[float, float | None]:
    """Pool one number, from each fit's estimate and its standard error."""
    values = np.array([value for value, _ in fits])
    variances = [error**2 for _, error in fits if error is not None]
    if len(variances) < len(fits):  # it is infinite in some of the tables
        return float(np.median(values)), None
    return float(values.mean()), math.sqrt(np.mean(variances) + (1 + 1 / len(fits)) * values.var(ddof=1))


def _at_the_means(model: ModelFile, inference: Inference) -> Estimates:
    values = model.centred_values
    return Estimates(list(map(str, range(len(values)))), values, np.array(inference.centred_covariance), model.test_df)


def _degrees_of_freedom(share: float, count: int, complete: float) -> float:
    """Return Barnard and Rubin's (1999). `share` is the part of the variance that lies between imputations."""
    complete = min(complete, 1e9)
    return float(1 / (share**2 / (count - 1) + (complete + 3) / ((complete + 1) * complete * (1 - share))))
