"""Rubin's rules: one model from the fits to several completed tables."""

import math
from collections.abc import Sequence

import numpy as np

from silofit_common.errors import InputError
from silofit_common.results.coefficients import wald_test
from silofit_common.results.model import INTERCEPT, Covariance, Imputation, ModelFile


def pooled_model(models: Sequence[ModelFile], cycles: int) -> ModelFile:
    first, count = models[0], len(models)
    stored = [(each.covariance, each.inference, each.standard_errors) for each in models]
    whole = [(c, i, e) for c, i, e in stored if c and i and e]
    if len(whole) < count:
        reason = next(each.no_inference_reason for each in models if each.inference is None)
        raise InputError(f"Rubin's rules need standard errors, and this fit has none: {reason}.")
    names, inflation = whole[0][0].terms, 1 + 1 / count
    estimates = np.array(
        [[({INTERCEPT: each.intercept} | each.coefficients)[name] for name in names] for each in models]
    )
    centred = estimates.copy()
    if INTERCEPT in names:
        centred[:, 0] += estimates[:, 1:] @ [term.mean for term in first.terms.values()]
    between, centred_between = (inflation * np.atleast_2d(np.cov(each.T)) for each in (estimates, centred))
    total = np.mean([c.matrix for c, _, _ in whole], axis=0) + between
    errors = {
        name: None if any(e[name] is None for _, _, e in whole) else math.sqrt(total[i, i])
        for i, name in enumerate(names)
    }
    shares = {name: between[i, i] / total[i, i] for i, name in enumerate(names) if errors[name]}
    df = {name: _degrees_of_freedom(share, count, first.test_df) for name, share in shares.items()}
    means = dict(zip(names, estimates.mean(axis=0).tolist(), strict=True))
    inference = {
        "sigma": math.sqrt(np.mean([i.sigma**2 for _, i, _ in whole])),
        "centred_covariance": (np.mean([i.centred_covariance for _, i, _ in whole], axis=0) + centred_between).tolist(),
        "vif": {},
        **dict.fromkeys(("overall", "r2", "adjusted_r2")),
    }
    information = {name: (share * (df[name] + 1) + 2) / (df[name] + 3) for name, share in shares.items()}
    model = first.model_copy(
        update={
            "intercept": means.pop(INTERCEPT, 0.0),
            "coefficients": means,
            "standard_errors": errors,
            "covariance": Covariance(terms=names, matrix=total.tolist()),
            "inference": whole[0][1].model_copy(update=inference),
            "imputation": Imputation(count=count, cycles=cycles, df=df, missing_information=information),
            "glm": first.glm and first.glm.model_copy(update={"aic": None}),
            "format": 2,
        }
    )
    model.tests = {}
    for label in first.tests:
        places = [index for index, name in enumerate(names) if name in first.groups[label] and errors[name]]
        test = wald_test(estimates.mean(axis=0)[places], total[np.ix_(places, places)], model.test_df)
        model.tests |= {label: test} if test else {}
    return model


def _degrees_of_freedom(share: float, count: int, complete: float) -> float:
    """Barnard and Rubin (1999). `share` is the part of the variance that lies between imputations."""
    complete = min(complete, 1e9)
    return float(1 / (share**2 / (count - 1) + (complete + 3) / ((complete + 1) * complete * (1 - share))))
