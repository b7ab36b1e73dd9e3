"""Links between the linear predictor η and the mean μ of the target."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from silofit_common.maths.normal import normal_cdf, normal_density

Function = Callable[[Any], Any]


def _logistic(eta: Any) -> Any:
    return 1 / (1 + np.exp(-np.maximum(eta, -700)))


@dataclass(frozen=True)
class Link:
    name: str
    to_eta: Function
    to_mean: Function
    slope: Function  # dμ/dη
    bend: Function  # the derivative of that slope, over the slope itself


IDENTITY = Link("identity", lambda mean: mean, lambda eta: eta, np.ones_like, np.zeros_like)
LOG = Link("log", np.log, np.exp, np.exp, np.ones_like)
LOGIT = Link(
    "logit",
    to_eta=lambda mean: np.log(mean / (1 - mean)),
    to_mean=_logistic,
    slope=lambda eta: _logistic(eta) * _logistic(-eta),
    bend=lambda eta: -np.tanh(eta / 2),
)
PROBIT = Link(
    "probit",
    to_eta=np.vectorize(NormalDist().inv_cdf),
    to_mean=normal_cdf,
    slope=normal_density,
    bend=np.negative,
)
INVERSE = Link(
    "inverse",
    to_eta=lambda mean: 1 / mean,
    to_mean=lambda eta: 1 / eta,
    slope=lambda eta: -1 / eta**2,
    bend=lambda eta: -2 / eta,
)
# From the logarithm of a cumulative hazard to the risk of an event.
LOG_HAZARD = Link(
    "cloglog",
    to_eta=lambda mean: np.log(-np.log1p(-mean)),
    to_mean=lambda eta: -np.expm1(-np.exp(eta)),
    slope=lambda eta: np.exp(eta - np.exp(eta)),
    bend=lambda eta: 1 - np.exp(eta),
)
LINKS = {link.name: link for link in (IDENTITY, LOG, LOGIT, PROBIT, INVERSE, LOG_HAZARD)}
