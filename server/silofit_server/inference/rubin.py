"""Rubin's rules: one model from the fits to several completed tables."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from silofit_common.design.plan import INTERCEPT
from silofit_common.errors import InputError
from silofit_common.results.estimates import Estimates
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
    """Its figures of fit, and a likelihood's extra parameters, are those of the first completed table."""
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
        **dict.fromkeys(("overall", "r2", "adjusted_r2")),
    }
    values = dict(zip(estimates.names, estimates.values.tolist(), strict=True))
    return first.model_copy(
        update={
            "intercept": values.pop(INTERCEPT, 0.0),
            "coefficients": values,
            "standard_errors": estimates.errors,
            "covariance": CovarianceMatrix(terms=estimates.names, matrix=estimates.covariance.tolist()),
            "tests": estimates.tests_of({label: first.groups[label] for label in first.tests}),
            "inference": inferences[0].model_copy(update=inference),
            "imputation": Imputation(count=len(models), cycles=cycles, df=df, missing_information=missing),
            "glm": first.glm and first.glm.model_copy(update={"aic": None}),
        }
    )


def _at_the_means(model: ModelFile, inference: Inference) -> Estimates:
    """Its estimates, with the intercept taken at the terms' means."""
    estimates = model.estimates
    values = estimates.values.copy()
    if model.has_intercept:
        values[0] += values[1:] @ [term.mean for term in model.terms.values()]
    return replace(estimates, values=values, covariance=np.array(inference.centred_covariance))


def _degrees_of_freedom(share: float, count: int, complete: float) -> float:
    """Barnard and Rubin (1999). `share` is the part of the variance that lies between imputations."""
    complete = min(complete, 1e9)
    return float(1 / (share**2 / (count - 1) + (complete + 3) / ((complete + 1) * complete * (1 - share))))
