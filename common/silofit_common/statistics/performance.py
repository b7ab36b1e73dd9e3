"""Requests about how well given coefficients predict the rows. A row's *score* is its linear predictor.

For a yes/no outcome it is the log odds of the fitted probability, whatever the link. So it is for the risk of an event
by some time, which is called the *horizon*.
"""

from collections import ChainMap
from typing import Annotated, Any, NamedTuple, Self, cast

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.design.bands import Bands
from silofit_common.design.block import Block
from silofit_common.fields import Label
from silofit_common.likelihoods import LOSSES
from silofit_common.likelihoods.cox import Cox, CoxHazard
from silofit_common.likelihoods.flexible import FlexibleHazard
from silofit_common.likelihoods.glm import Logistic
from silofit_common.likelihoods.likelihood import Likelihood, SumOfLosses
from silofit_common.likelihoods.links import LOG, LOG_HAZARD, LOGIT
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.smooth_survival import MOST_DEGREE, SmoothSurvival
from silofit_common.limits import MAX_SITES
from silofit_common.packet import Array, Packet, sent_by_kind
from silofit_common.statistics.request import PlanRequest, Says, Sum
from silofit_common.statistics.survival import PAIR_TOTALS, RANKED_PAIRS
from silofit_common.statistics.training import LossRequest, Thresholds

Degree = Annotated[int, Field(ge=0, le=MOST_DEGREE)]
MOST_FUNCTIONS = 6
TOTALS = 6  # of 1, the outcome, the prediction, the squared error, its square, and the outcome's square


_HAZARDS = {each.kind: each for each in (CoxHazard, FlexibleHazard)}  # no fit sends these, but they give a score


class Horizon(Packet):
    """Somebody with an event by this time counts by the inverse of the chance of being uncensored until then."""

    time: float = Field(gt=0)
    log_hazard: float | None = None  # what the baseline adds to a linear predictor. A Cox model has none
    # The pooled curves up to that time. Without them, a site uses its own rows' Kaplan-Meier estimates.
    survival: SmoothSurvival | None = None
    uncensored: SmoothSurvival | None = None

    @property
    def bands(self) -> Bands:
        return Bands(made_for="risks", cuts=(self.time,))


class Scored(LossRequest):
    loss: Annotated[Loss, *sent_by_kind(Loss, ChainMap(_HAZARDS, cast(Any, LOSSES)), "loss")]
    fold: None = None
    # If each site is predicted by a fit without it, the coefficients of those fits. The sums then show single sites.
    own: dict[Label, tuple[float, ...]] = Field(default={}, max_length=MAX_SITES)

    horizon: Horizon | None = None

    @property
    def bands_of_time(self) -> Bands | None:
        return self.horizon.bands if self.horizon else None

    def at(self, site: str) -> Self:
        return self.but(coefficients=np.array(self.own[site]), own={}) if site in self.own else self

    def scores(self, block: Block) -> Floats:
        eta = block.eta(self.coefficients)
        if self.horizon and self.horizon.log_hazard is not None:
            chances = LOG_HAZARD.to_mean(np.minimum(eta + self.horizon.log_hazard, 30.0))
        elif self.loss.outcome.is_yes_or_no and self.loss.link is not LOGIT:
            chances = self.loss.link.to_mean(eta)
        else:
            return eta
        return np.asarray(LOGIT.to_eta(np.clip(chances, 1e-12, 1 - 1e-12)))

    @property
    def recalibration(self) -> Likelihood | None:
        """The model of the outcome on its score, whose coefficient is the calibration slope. Not every loss has one."""
        loss = self.loss
        if loss.outcome.is_timed:
            return Cox()
        if loss.outcome.is_yes_or_no:
            return SumOfLosses(loss=Logistic())
        return SumOfLosses(loss=loss) if loss.quadratic or (loss.known_dispersion and loss.link is LOG) else None


class Ranks(Scored):
    """The first step to an AUC. It takes no notice of the outcome, so a site's events cannot be told from it."""

    route = "evaluate.ranks"
    thresholds: Thresholds
    held_out: bool = True

    def sums(self) -> dict[str, Sum]:
        says = "counts of fitted probabilities below shared thresholds"
        return {"ranks": Sum(says, (2, len(self.thresholds)))}  # training rows, and held-out ones


class RankTotals(Scored):
    """The second step. `functions` has a few values, such as the pooled rank, for each bin between the thresholds."""

    route = "evaluate.rank_totals"
    thresholds: Thresholds
    functions: Array  # for the training rows and the held-out ones
    held_out: bool = True

    def sums(self) -> dict[str, Sum]:
        says = "totals of the fitted probabilities' pooled ranks, for each outcome"
        return {"rank_totals": Sum(says, (2, 2, self.functions.shape[-1]))}

    @model_validator(mode="after")
    def _check(self) -> Self:
        shape = self.functions.shape
        if len(shape) != 3 or shape[:2] != (2, len(self.thresholds) + 1) or shape[2] > MOST_FUNCTIONS:
            raise ValueError("the functions do not fit the thresholds")
        return self


class Predicted(Scored):
    route = "evaluate.predicted"
    centre: float = 0.0  # of the outcome, for its square

    def sums(self) -> dict[str, Sum]:
        if self.loss.outcome.is_timed:
            return {"totals": Sum(f"counts of rows and of events, and {RANKED_PAIRS}", (2 + PAIR_TOTALS,))}
        return {"totals": Sum("totals of the outcome, of the predictions and of their squared errors", (TOTALS,))}


class EndsBefore(PlanRequest):
    """For the pooled curves of a horizon, whose time is the `curve`'s scale."""

    route = "query.ends_before"
    curve: SmoothSurvival
    # Of the polynomials over the events and over the censorings. Few people get few, or their times could be solved for
    degrees: tuple[Degree, Degree] = (0, 0)

    @property
    def bands_of_time(self) -> Bands:
        return Horizon(time=self.curve.scale).bands

    def sums(self) -> dict[str, Sum]:
        says = "totals of polynomials of the rounded times, over the events, the censorings and all the rows"
        return {
            "of_events": Sum(says, (self.degrees[0] + 1,)),
            "of_censorings": Sum(says, (self.degrees[1] + 1,)),
            "of_stops_less_starts": Sum(says, (2 * self.curve.degree + 2,)),
        }


class RiskTotals(NamedTuple):
    """Over all the rows, over those with an event by the horizon, and over those who lasted until then."""

    rows: float
    expected: float
    events: float  # each by its weight
    squared_weights: float
    greenwood: float  # of the inverse square of the share that was at risk
    events_errors: float  # the weighted squared errors
    events_error_squares: float
    lasted: float
    lasted_errors: float
    lasted_error_squares: float


class Risks(Scored):
    route = "evaluate.risks"
    horizon: Horizon

    def sums(self) -> dict[str, Sum]:
        says = "totals of the events by a time, of the predicted risks and of their squared errors"
        return {"risks": Sum(says, (len(RiskTotals._fields),))}


class Recalibrate(Scored):
    """One step of Newton's method for the calibration line."""

    route = "evaluate.recalibrate"
    line: tuple[float, float]  # its intercept and its slope

    def sums(self) -> dict[str, Sum]:
        says = "the value, gradient and curvature of a fit of the outcome to the predictions"
        return {"loss": Sum(says), "gradient": Sum(says, (2,)), "hessian": Sum(says, (2, 2))}


_OWN = Says("how well the model predicts this site's rows", summary=True)


class OwnFigures(Packet):
    totals: Annotated[Array | None, _OWN] = None
    auc: Annotated[tuple[float, float] | None, _OWN] = None  # with its variance
    slope: Annotated[tuple[float, float] | None, _OWN] = None  # likewise
    risks: Annotated[Array | None, _OWN] = None  # the totals at a horizon


class OwnPerformance(Scored):
    route = "evaluate.own_performance"
    clear = OwnFigures
    centre: float = 0.0
    withheld: bool = False
