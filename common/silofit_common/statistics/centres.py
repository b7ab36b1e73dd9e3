"""Requests about how the sites differ: random effects, and each site's own fit."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.fields import Label
from silofit_common.limits import MAX_SITES
from silofit_common.maths.triangles import upper_size
from silofit_common.packet import Array, Packet
from silofit_common.statistics.fitting import LikelihoodRequest
from silofit_common.statistics.request import Says, Sum
from silofit_common.statistics.training import LossRequest

MAX_RANDOM = 4
GROUPS = Sum("a count of the groups that have random effects")
_OWN_FIT = Says("the site's own coefficients and their standard errors", summary=True)


class RandomRequest(LossRequest):
    """A group's effects are Λ·u with u standard normal, on the columns z·mix. Λ is relative to the residual sd.

    The groups are the selection's clusters, or else the whole site is one.
    """

    fold: None = None
    mix: Array

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.plan.selection.cluster and not self.plan.selection.clusters_have_effects:
            raise ValueError("these clusters were not chosen to have random effects")
        if self.mix.ndim != 2 or len(self.mix) != self.plan.width or not 0 < self.mix.shape[1] <= MAX_RANDOM:
            raise ValueError("the random part does not fit the design")
        return self

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if not self.loss.takes_random_effects:
            raise ValueError("random effects are for linear, logistic and Poisson models")
        return self

    def factor(self, theta: Floats) -> Floats:
        """Return Λ, from its lower triangle."""
        found = np.zeros((self.mix.shape[1],) * 2)
        found[np.tril_indices(len(found))] = theta
        return found


class Profile(RandomRequest):
    """The site's share of a linear mixed model's likelihood, at each of several θ."""

    route = "query.profile"
    thetas: Array

    def sums(self) -> dict[str, Sum]:
        each = "the Gram matrix of the terms and the target, less what the random effects explain"
        count = len(self.thetas)
        return {
            "gram": Sum(each, (count, upper_size(self.plan.width + 1))),
            "log_det": Sum(each, (count,)),
            "groups": GROUPS,
        }


class Laplace(RandomRequest):
    """Half the site's share of the deviance, with its derivatives in the coefficients and then in θ."""

    route = "query.laplace"
    theta: Array

    def sums(self) -> dict[str, Sum]:
        each = "the site's share of the likelihood, with its derivatives"
        size = self.plan.width + len(self.theta)
        return {
            "loss": Sum(each),
            "gradient": Sum(each, (size,)),
            "hessian": Sum(each, (upper_size(size),)),
            "groups": GROUPS,
        }


class Effects(Packet):
    effects: Annotated[Array | None, Says("the site's own random effects", summary=True)] = None


class OwnEffects(RandomRequest):
    route = "query.own_effects"
    clear = Effects
    theta: Array

    @model_validator(mode="after")
    def _check_group(self) -> Self:
        if self.plan.selection.cluster:
            raise ValueError("the effects of groups within a site never leave it")
        return self


class OwnCoefficients(Packet):
    """In the data's units, the intercept first. An error of 0 marks what the site's rows cannot tell."""

    estimates: Annotated[Array | None, _OWN_FIT] = None
    errors: Annotated[Array | None, _OWN_FIT] = None
    obstacle: Annotated[Literal["small", "no events", "unsettled"] | None, _OWN_FIT] = None


class OwnEstimates(LikelihoodRequest):
    route = "query.own_estimates"
    clear = OwnCoefficients
    fold: None = None
    errors: Literal["classical", "hc1", "hc3"] = "classical"


class LeaveOneSiteOut(LikelihoodRequest):
    """A Newton step of the fit without each of these sites. Their totals show those sites' own sums."""

    route = "query.leave_one_site_out"
    fold: None = None
    sites: tuple[Label, ...] = Field(max_length=MAX_SITES)
    points: Array  # the parameters of each fit

    def sums(self) -> dict[str, Sum]:
        each = "gradients and weighted Gram matrices for the fits that leave a site out"
        count = len(self.sites)
        width = self.count
        return {"gradients": Sum(each, (count, width)), "hessians": Sum(each, (count, upper_size(width)))}
