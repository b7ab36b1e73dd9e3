"""Multinomial logistic regression: log(P(y = k) / P(y = 0)) = η_k, where y is the place of a row's class, from 0.

It is the one loss with several linear predictors. The coefficients and η have a row for each class but the reference.
"""

import math
from itertools import combinations
from typing import Any

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.design.outcome import UnorderedLevel
from silofit_common.likelihoods.links import LOGIT
from silofit_common.likelihoods.loss import Loss
from silofit_common.limits import MAX_CLASSES


def _with_the_reference(eta: Floats) -> Floats:
    return np.vstack([np.zeros(eta.shape[1]), eta])


def log_chances(eta: Floats) -> Floats:
    """Return the logarithm of each class's chance, in a row for each, with the reference first."""
    shifted = (every := _with_the_reference(eta)) - every.max(axis=0)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=0)))


def _is_own(y: Floats, classes: int) -> Any:
    return y == np.arange(classes)[:, None]


class Multinomial(Loss):
    kind = "multinomial-logit"
    title = "multinomial logistic regression"
    outcome = UnorderedLevel
    link = LOGIT
    ratio = "odds ratio"
    steepest = 0.5
    curvature_varies = True
    known_dispersion = True
    covariance = "classical"

    classes: int = Field(default=2, ge=2, le=MAX_CLASSES)

    def shape_of(self, width: int) -> tuple[int, ...]:
        return self.classes - 1, width

    def value(self, y: Any, eta: Any) -> Any:
        return -log_chances(eta)[np.asarray(y, np.int64), np.arange(len(y))]

    def gradient(self, y: Any, eta: Any) -> Any:
        return (np.exp(log_chances(eta)) - _is_own(y, len(eta) + 1))[1:]

    def curvature(self, y: Any, eta: Any) -> Any:
        """Return one figure for each row: the sum of the second derivatives in each η."""
        chances = np.exp(log_chances(eta))[1:]
        return (chances * (1 - chances)).sum(axis=0)

    @property
    def hessian_parts(self) -> int:
        return math.comb(self.classes, 2)

    def broad_hessian(self, block: Block, coefficients: Floats, part: int | None = None) -> Floats:
        """It is a sum over the pairs of classes, in which a row weighs the product of their two chances."""
        chances = np.exp(log_chances(block.eta(coefficients)))
        width = coefficients.shape[1]
        hessian = np.zeros((self.classes, width, self.classes, width))
        pairs = list(combinations(range(self.classes), 2))
        for one, other in pairs if part is None else [pairs[part]]:
            gram = gram_with(block.z, block.weigh(chances[one] * chances[other]))
            hessian[one, :, other] = hessian[other, :, one] = -gram
            hessian[one, :, one] += gram
            hessian[other, :, other] += gram
        return hessian[1:, :, 1:].reshape(coefficients.size, coefficients.size)

    def misjudgement(self, y: Any, eta: Any) -> Any:
        every = _with_the_reference(eta)
        is_own = _is_own(y, len(every))
        return np.where(is_own, -np.inf, every).max(axis=0) - np.where(is_own, every, 0.0).sum(axis=0)

    def start(self, mean: float) -> float:
        return 0.0
