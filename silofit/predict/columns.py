"""The columns that a model adds to the rows that it scores. Each kind of model registers its own."""

from dataclasses import dataclass
from functools import singledispatch
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.likelihoods.links import LOGIT
from silofit_common.likelihoods.over_time import incidence_by, restricted_mean
from silofit_common.results import fitted
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel
from silofit_common.results.ordinal import OrdinalModel
from silofit_common.results.survival import FlexibleModel

Columns = dict[str, NDArray[Any]]  # a row that cannot be scored has NaN, or None in place of a text


@dataclass(frozen=True)
class Asked:
    site: str | None = None
    level: float | None = None  # of an interval, if one is wanted
    kind: str = "prediction"  # of that interval
    at: float | None = None  # a time, for the chance of lasting until then
    restricted_mean: bool = False  # the mean time without the event up to then, in place of that chance


@singledispatch
def columns_of(model: ModelFile, design: Floats, asked: Asked) -> Columns:
    if asked.at is not None or asked.restricted_mean:
        raise InputError(
            "Only --family flexible predicts survival at a time. A Cox model leaves each site's baseline at that site."
        )
    columns = {"prediction": fitted.predict(model, design, asked.site)}
    if asked.level is not None:
        columns["lower"], columns["upper"] = fitted.interval(model, design, asked.level, asked.site, asked.kind)
    return columns


@columns_of.register
def _of_ordered_levels(model: OrdinalModel, design: Floats, asked: Asked) -> Columns:
    if asked.level is not None or asked.at is not None:
        raise InputError("An ordinal model predicts the chance of each level, with no interval and no time.")
    return _of_levels(model.outcome_levels, model.probabilities(fitted.linear_predictor(model, design, asked.site)))


@columns_of.register
def _of_classes(model: MultinomialModel, design: Floats, asked: Asked) -> Columns:
    if asked.level is not None or asked.at is not None or asked.site:
        raise InputError("A multinomial model predicts the chance of each class, with no interval, time or site.")
    return _of_levels(model.outcome_levels, model.probabilities(design))


def _of_levels(levels: tuple[str, ...], chances: Floats) -> Columns:
    likeliest = np.array(levels, object)[chances.argmax(axis=1)]
    likeliest[np.isnan(chances).any(axis=1)] = None
    return {"prediction": likeliest} | {
        f"probability {level}": each for level, each in zip(levels, chances.T, strict=True)
    }


@columns_of.register
def _of_survival(model: FlexibleModel, design: Floats, asked: Asked) -> Columns:
    """Return the survival at the time that is asked, or beside competing causes the event's cumulative incidence.

    Without a time it is a hazard ratio, as for a Cox model.
    """
    if asked.at is None:
        if asked.restricted_mean:
            raise InputError("--restricted-mean needs the time up to which it is taken, as in --at 365.")
        return columns_of.dispatch(ModelFile)(model, design, asked)
    if not 0 < asked.at < np.inf or not 0 < (asked.level or 0.5) < 1:
        raise InputError("The time is a number above 0, and the level of an interval is between 0 and 1.")
    if asked.level is not None and model.inference is None:
        raise InputError(f"This model gives no confidence intervals: {model.no_inference_reason}.")
    site = asked.site and fitted.site_of(model, asked.site)

    def with_limits(values: Floats, slopes: Floats, sign: int = 1) -> dict[str, Floats]:
        if asked.level is None:
            return {"prediction": values}
        errors = np.sqrt(np.abs(np.einsum("ij,ij->i", slopes @ model.covariance_of_the_causes, slopes)))
        reach = sign * NormalDist().inv_cdf((1 + asked.level) / 2) * errors
        return {"prediction": values, "lower": values - reach, "upper": values + reach}

    if asked.restricted_mean:
        found = with_limits(*model.by_then(restricted_mean, design, asked.at, site))
        return {name: np.clip(each, 0, asked.at) for name, each in found.items()}
    if model.competing:  # its interval is made on the scale of the log odds
        incidence, slopes = model.by_then(incidence_by, design, asked.at, site)
        incidence = np.clip(incidence, 1e-300, 1 - 1e-12)
        found = with_limits(LOGIT.to_eta(incidence), slopes / (incidence * (1 - incidence))[:, None])
        return {name: LOGIT.to_mean(each) for name, each in found.items()}
    found = with_limits(*model.log_hazard(design, asked.at, site), sign=-1)
    return {name: np.exp(-np.exp(each)) for name, each in found.items()}
