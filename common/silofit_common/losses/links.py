"""Links between the linear predictor η and the mean μ of the target."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

Function = Callable[[Any], Any]
_erfc = np.frompyfunc(math.erfc, 1, 1)


def normal_cdf(x: Any) -> Any:
    """A site need not have SciPy."""
    return 0.5 * np.asarray(_erfc(-x * math.sqrt(0.5)), np.float64)


def _normal_density(x: Any) -> Any:
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _logistic(eta: Any) -> Any:
    return 1 / (1 + np.exp(-np.maximum(eta, -700)))


@dataclass(frozen=True)
class Link:
    name: str
    to_eta: Function
    to_mean: Function
    slope: Function  # dμ/dη
    bend: Function  # its own derivative, over itself


IDENTITY = Link("identity", lambda mean: mean, lambda eta: eta, np.ones_like, np.zeros_like)
LOG = Link("log", np.log, np.exp, np.exp, np.ones_like)
LOGIT = Link(
    "logit",
    lambda mean: np.log(mean / (1 - mean)),
    _logistic,
    lambda eta: _logistic(eta) * _logistic(-eta),
    lambda eta: -np.tanh(eta / 2),
)
PROBIT = Link("probit", np.vectorize(NormalDist().inv_cdf), normal_cdf, _normal_density, np.negative)
INVERSE = Link("inverse", lambda mean: 1 / mean, lambda eta: 1 / eta, lambda eta: -1 / eta**2, lambda eta: -2 / eta)
LINKS = {link.name: link for link in (IDENTITY, LOG, LOGIT, PROBIT, INVERSE)}
