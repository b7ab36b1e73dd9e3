"""Requests of an exact fit."""

from typing import Self

from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.design.bands import Bands
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.exchangeable import Exchangeable
from silofit_common.likelihoods.likelihood import SentLikelihood
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.ordinal import ProportionalOdds
from silofit_common.limits import MAX_FOLDS
from silofit_common.maths.triangles import upper_size
from silofit_common.packet import Array
from silofit_common.statistics.request import PlanRequest, Sum
from silofit_common.statistics.training import LOSS, NARROW_FROM, ROWS, Fold, LossRequest, Thresholds

OUTSIDE = Sum("whether a fitted value is impossible for the family")


class LikelihoodRequest(PlanRequest):
    """A question about a likelihood at given parameters."""

    follows_a_fit = True
    likelihood: SentLikelihood
    parameters: Array
    fold: Fold | None = None

    @property
    def count(self) -> int:
        """The number of parameters."""
        return self.likelihood.parameter_count(self.plan.width)

    @property
    def coefficients(self) -> Floats:
        return self.likelihood.split(self.parameters)[0]

    @property
    def loss(self) -> Loss:
        return self.likelihood.loss_at(self.parameters)

    @property
    def fold_count(self) -> int:
        return self.fold.folds if self.fold else 1

    @property
    def question(self) -> object:
        return type(self), self.likelihood.kind, self.likelihood.row_loss().kind

    @property
    def bands_of_time(self) -> Bands | None:
        return self.likelihood.bands_of_time

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if self.parameters.shape != (self.count,):
            raise ValueError("the parameters do not fit the design")
        self.likelihood.check_fits(self.plan)
        return self


def _expansion_sums(count: int) -> dict[str, Sum]:
    return {
        "rows": ROWS,
        "loss": LOSS,
        "outside": OUTSIDE,
        "gradient": Sum("a total gradient", (count,)),
        "hessian": Sum("a Gram matrix of the terms, weighted by the fit", (upper_size(count),)),
    }


def _fits_narrow_ring(plan: Plan, loss: Loss) -> bool:
    """Return whether the sums fit it, as they do if the design and a yes/no outcome's weights are at unit size."""
    return plan.width > NARROW_FROM and loss.outcome.is_yes_or_no


class Expand(LikelihoodRequest):
    """The likelihood's value, gradient and Hessian, for one step of Newton's method."""

    route = "query.expand"
    last_step: Array | None = None  # that led here, once the Hessians have turned out to be rough

    @property
    def is_narrow(self) -> bool:
        return _fits_narrow_ring(self.plan, self.loss)

    def sums(self) -> dict[str, Sum]:
        return _expansion_sums(self.count)


class ExpandCorrelated(Expand):
    """One step of GEE, with the totals from which the server estimates the correlation."""

    route = "query.expand_correlated"
    fold: None = None

    def sums(self) -> dict[str, Sum]:
        says = "totals of the squared residuals and of their products within a cluster, and a count of those pairs"
        return super().sums() | {"moments": Sum(says, (3,))}

    @model_validator(mode="after")
    def _check_likelihood(self) -> Self:
        if not isinstance(self.likelihood, Exchangeable):
            raise ValueError("the likelihood has no correlation")
        return self


class OrdinalChecks(LikelihoodRequest):
    """For the score test of proportional odds."""

    route = "evaluate.ordinal_checks"
    fold: None = None

    def sums(self) -> dict[str, Sum]:
        says = "the gradient and the curvature of the fit, at each threshold by itself"
        thresholds = len(self.likelihood.extra) + 1
        return {
            "scores": Sum(says, (thresholds, self.plan.width)),
            "informations": Sum(says, (2 * thresholds - 1, upper_size(self.plan.width))),
        }

    @model_validator(mode="after")
    def _check_likelihood(self) -> Self:
        if not isinstance(self.likelihood, ProportionalOdds):
            raise ValueError("the likelihood has no thresholds")
        return self


class FirstGuess(LossRequest):
    """Before a family has any coefficients, each row is expanded around a guess from its own outcome, as in R's glm."""

    route = "query.first_guess"
    fold: None = None
    mean: float  # of the pooled outcome

    @property
    def is_narrow(self) -> bool:
        return _fits_narrow_ring(self.plan, self.loss)

    def sums(self) -> dict[str, Sum]:
        return _expansion_sums(self.plan.width)


class Trials(LossRequest):
    route = "query.trials"

    direction: Array
    steps: Thresholds

    def sums(self) -> dict[str, Sum]:
        return {"losses": Sum("total losses at trial coefficients", (len(self.steps),))}


class Gram(PlanRequest):
    route = "query.gram"

    folds: int = Field(default=1, ge=1, le=MAX_FOLDS)
    weighted: bool = True
    narrow: bool = False

    @property
    def is_narrow(self) -> bool:
        return self.narrow

    @property
    def fold_count(self) -> int:
        return self.folds

    def sums(self) -> dict[str, Sum]:
        says = "the Gram matrix of the terms and the target" + ", for each fold" * (self.folds > 1)
        return {"rows": Sum(ROWS.says, (self.folds,)), "gram": Sum(says, (self.folds, upper_size(self.plan.width + 1)))}
