"""What a solver or a training loop hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.whitening import Basis
from silofit_common.results.inference import Freedom
from silofit_common.results.sections import CrossValidation, RandomEffects


@dataclass(frozen=True, kw_only=True)
class Fit:
    plan: Plan
    coefficients: Floats  # of the plan's design, and so not in the data's units
    likelihood: Likelihood  # with its loss at its final scale
    extra: Floats = field(default_factory=lambda: np.zeros(0))  # the likelihood's own parameters
    spread: float  # roughly the size of a residual
    participation: dict[str, int]
    rows: int = 0

    # Of an exact fit
    basis: Basis | None = None  # if it has no penalty
    cross_validation: CrossValidation | None = None
    separated: Sequence[str] = ()  # the coefficients that have no finite estimate, the intercept included
    flat: Sequence[str] = ()  # those on which the likelihood does not depend, as Cox's does not on the intercept
    extra_is_unbounded: bool = False
    freedom: Freedom | None = None  # of a mixed model, in the data's units
    quantile_slopes: Floats | None = None  # the change in the coefficients for each unit of a quantile's share
    random: RandomEffects | None = None
    variance: float = 1.0  # of the residuals, beside random effects

    # Of training by rounds
    rounds: int = 1
    quorum: int | None = None  # the fewest sites that may evaluate it. None is all
    penalty: Penalty | None = None
    hessian: Floats | None = None  # the last that steered the rounds, as an upper triangle

    @classmethod
    def outline(cls, plan: Plan, likelihood: Likelihood) -> Self:
        """Return a stand-in for a fit in a manifest."""
        zeros = np.zeros(likelihood.row_loss().shape_of(plan.width))
        return cls(
            plan=plan, coefficients=zeros, likelihood=likelihood, extra=likelihood.start(), spread=1.0, participation={}
        )

    @property
    def parameters(self) -> Floats:
        return np.concatenate([self.coefficients.ravel(), self.extra])

    @property
    def own_parameters(self) -> dict[str, float]:
        """The extra parameters as users know them, unless they are a baseline."""
        if self.likelihood.has_baseline:
            return {}
        return dict(zip(self.likelihood.extra, self.likelihood.natural(self.extra).tolist(), strict=True))

    @cached_property
    def loss(self) -> Loss:
        return self.likelihood.loss_at(self.parameters)

    @property
    def at_loss(self) -> dict[str, Any]:
        """The fields of a request about its loss."""
        return {"plan": self.plan, "coefficients": self.coefficients, "loss": self.loss}

    @property
    def at_likelihood(self) -> dict[str, Any]:
        """The fields of a request about its likelihood."""
        return {"plan": self.plan, "parameters": self.parameters, "likelihood": self.likelihood}
