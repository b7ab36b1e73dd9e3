"""The step rule: how far the sites' local steps go in a round, and how far the server then moves.

A number given to `--lr` is the textbook algorithm. All sites take that step size, and the server averages their
weights. On sites that differ, that average settles away from the pooled fit: a site whose loss is steep reaches its own
optimum after a few steps and stops, so it counts for too little.

So under `--lr auto`, FedAvg is *paced*. It has two step sizes (Karimireddy et al. 2020; Reddi et al. 2021), both
measured in Newton steps. Every site travels the same short *site reach*, on which its loss is nearly straight. The
server stretches their mean update to the *round's reach*.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty, solve_quadratic
from silofit_common.maths.triangles import symmetric, upper
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import CURVATURE_GRID, NARROW_FROM, Curvature, Hessian
from silofit_server.federation.federation import Federation
from silofit_server.federation.totals import Ask
from silofit_server.session.checkpoint import Training
from silofit_server.survey.survey import Survey


class Schedule(NamedTuple):
    """After p passes over all the sites, it is first / (1 + decay·p)."""

    first: float
    decay: float

    def after(self, passes: float, decay: float | None = None) -> float:
        return self.first / (1 + (self.decay if decay is None else decay) * passes)


class Heard(NamedTuple):
    """The sites whose work counts in a round."""

    sites: int
    rows: float
    curvature: float  # the mean of their own, weighted by rows
    site_reach: float  # that they were told to travel


WITH_EVERY_SITE = Schedule(1.0, 0.1)
WITH_SOME_SITES = Schedule(1.5, 0.5)  # it shrinks faster, to calm the swings from one sample of sites to the next
WITH_CONTROLS = Schedule(0.5, 0.06)  # SCAFFOLD's samples agree, but its control variates are a pass old
AT_THE_STEEPEST_SITE = Schedule(0.3, 0.5)  # the site reach, as a share of the way to that site's own optimum

# After h passes, a reach of this over h makes the fit a mean over all the sites that have been heard.
AVERAGING = 3.0

COMMON_DECAY = 0.2  # for each round, where all the sites take one automatic step size
# A last pass that the run cannot finish would leave the fit leaning toward its sites. So it goes less far.
UNFINISHED_PASS = 0.25
FEWEST_PASSES_TO_SETTLE = 5
# A family's curvature holds only nearby. In one round, η may change by this many of its units at the steepest site.
TRUSTED_CHANGE = 4.0
WIDEST_HESSIAN = 1400  # a wider one would not fit in a masked message


@dataclass(frozen=True)
class StepRule:
    analysis: RegressionByRounds
    survey: Survey
    has_controls: bool = False

    @cached_property
    def loss(self) -> Loss:
        return self.analysis.model.loss

    @property
    def unit(self) -> float:
        """What a step is measured in. The gradient of a loss with a kink has no unit, so it takes the target's."""
        if usual := self.loss.usual_curvature(self.survey.outcome_mean, self.survey.target_size):
            return 1 / usual
        return 1.0 if self.loss.smooth else self.survey.target_size

    @property
    def newton_step(self) -> float:
        """The step size that would reach the optimum at once if the features were white."""
        return self.unit / self.loss.steepest

    # One step size for all the sites: a number given to --lr, and FedSGD, FedSVRG and MAE under auto.

    def common_step(
        self, state: Training, number: int, shrinks: bool = True, reach: float = math.inf, mu: float = 0.0
    ) -> float:
        """The step size in this round. Under auto it is 1/L at the steepest site, or `reach` Newton steps if less."""
        analysis = self.analysis
        if analysis.lr == "auto":
            # A family's curvature varies from row to row, and the bound is for the usual one.
            safe = self.newton_step / (state.curvature or 1.0) / (3 if self.loss.family else 1)
            first = min(safe, reach * self.newton_step)
            schedule = Schedule(1 / (1 / first + mu) if mu else first, COMMON_DECAY * shrinks)
        else:
            schedule = Schedule(analysis.lr, 0.0)
        return max(schedule.after(number - 1, analysis.lr_decay), 1e-300)

    # Two step sizes: FedAvg and all that builds on it, under auto.

    @property
    def server_stretches(self) -> bool:
        """A median of the updates is no pooled gradient. The sites then travel the whole reach, with the penalty."""
        return not self.analysis.has_resistant_aggregate

    def _scheduled_reach(self, passes: float, has_every_site: bool) -> float:
        if has_every_site and self.server_stretches:
            return WITH_EVERY_SITE.after(passes, self.analysis.lr_decay)
        return (WITH_CONTROLS if self.has_controls else WITH_SOME_SITES).after(passes, self.analysis.lr_decay)

    def site_reach(self, state: Training, passes: float) -> float:
        """A site divides it among its own local steps, so a large site travels no further than a small one."""
        scheduled = self._scheduled_reach(passes, self.analysis.sums_every_site(len(self.survey.sites)))
        if not self.server_stretches:
            return scheduled
        return min(scheduled, AT_THE_STEEPEST_SITE.after(passes) / (state.curvature or 1.0))

    def round_reach(self, state: Training, number: int, heard: Heard) -> float:
        """Return the Newton steps that a whole cycle of such rounds would travel."""
        count = len(self.survey.sites)
        passes = state.heard / count
        has_every_site = heard.rows == self.survey.rows
        reach = self._scheduled_reach(passes - heard.sites / count, has_every_site)
        if has_every_site or self.has_controls:
            return reach
        as_far_as_is_safe = self.survey.rows / (heard.rows * heard.curvature)
        reach = min(AVERAGING / passes, max(reach, as_far_as_is_safe))
        whole_passes = math.floor(passes + (self.analysis.rounds - number) * heard.sites / count + 1e-9)
        is_unfinished = FEWEST_PASSES_TO_SETTLE <= whole_passes <= passes - heard.sites / count + 1e-9
        return reach * (UNFINISHED_PASS if is_unfinished else 1.0)

    def server_step(self, state: Training, number: int, mean: Floats, heard: Heard) -> Floats:
        """Return the next coefficients, from the mean of those that the sites returned.

        With a share of the rows, a round goes that share of the way, so that a whole pass makes one step.
        """
        start = state.coefficients
        gradient = (start - mean) / (heard.site_reach * self.newton_step)
        move = self._newton_move(
            state, gradient, self.round_reach(state, number, heard) * heard.rows / self.survey.rows
        )
        if self.loss.is_a_likelihood and (length := float(np.linalg.norm(move))):
            trusted = TRUSTED_CHANGE * self.survey.eta_size(self.loss) / math.sqrt(state.curvature or 1.0)
            move = move * min(1.0, trusted / length)
        return start + move

    def _newton_move(self, state: Training, gradient: Floats, reach: float) -> Floats:
        """That share of a Newton step on the penalised loss. It is a proximal step, so a lasso gets its zeros."""
        ridge = 2 * state.l2
        gradient = gradient + ridge * state.coefficients
        if state.hessian is None:  # the whitening made the features' covariance and the ridge add up to 1
            return np.asarray(-reach * gradient / ((1 - state.l2) / self.newton_step + ridge))
        if not np.isfinite(gradient).all():
            return gradient
        start = state.coefficients.ravel()
        ridge, l1 = (np.resize(each, start.shape) for each in (ridge, state.l1))
        hessian = (symmetric(state.hessian) + np.diag(ridge)) / reach
        hessian += np.diag(1e-10 * np.diag(hessian))  # along a dependence among the terms, the coefficients stay
        best = solve_quadratic(hessian, hessian @ start - gradient.ravel(), Penalty(l1, 0 * ridge), start)
        return (best - start).reshape(gradient.shape)

    def measure(self, state: Training, passes: float, federation: Federation) -> None:
        """Before a paced round: ask for the curvatures that it needs and that the state lacks.

        The pooled curvature of squared error never changes. That of another loss is measured anew after 1, 2, 4, 8 and
        so on passes.
        """
        plan = state.plan
        if not self.server_stretches:
            return
        if state.curvature is None:
            state.curvature = steepest_site(plan, 0, federation.ask)
        if state.hessian is None and state.l1.any():
            predictors = np.eye(state.coefficients.size // plan.width)
            state.hessian = (
                upper(np.asarray(np.kron(predictors, covariance_of(plan, self.survey, federation.ask)), np.float64))
                / self.newton_step
            )
        if _measures_hessians(self.loss, plan) and passes >= state.hessian_due:
            request = Hessian(plan=plan, coefficients=state.coefficients, loss=self.loss.rescaled(state.delta))
            total = federation.ask(request, need=self.analysis.quorum(len(self.survey.sites)))
            if len(total.sites) == len(self.survey.sites):  # an absent site's own directions would seem flat
                state.hessian = total["hessian"] / self.survey.rows
            state.hessian_due = max(2 * math.floor(passes), 1)


def requests_of_pacing(analysis: RegressionByRounds, plan: Plan) -> list[Request]:
    """One of each kind that `StepRule.measure` makes, beside the Gram matrix."""
    loss = analysis.model.loss
    if analysis.has_resistant_aggregate:
        return []
    hessian = Hessian(plan=plan, coefficients=np.zeros(loss.shape_of(plan.width)), loss=loss)
    return [Curvature(plan=plan, batch_size=0), *([hessian] if _measures_hessians(loss, plan) else [])]


def _measures_hessians(loss: Loss, plan: Plan) -> bool:
    return loss.curvature_varies and math.prod(loss.shape_of(plan.width)) <= WIDEST_HESSIAN


def steepest_site(plan: Plan, batch_size: int, ask: Ask) -> float:
    """The largest curvature of squared error at any site, rounded up. Under masks, nobody learns whose it is."""
    marks = ask(Curvature(plan=plan, batch_size=batch_size))["marks"]
    return float(CURVATURE_GRID[marks > 0.5].max(initial=CURVATURE_GRID[0]))


def whitened(analysis: RegressionByRounds, survey: Survey, ask: Ask) -> tuple[Plan, Penalty]:
    """Return a plan whose pooled covariance is the identity, so that training converges alike in every direction."""
    plan = survey.standardised()
    penalty = survey.penalty(plan, analysis.model.l1, analysis.model.l2)
    first = plan.intercepts
    if analysis.model.l1 or not plan.terms:  # the lasso's zeros do not survive a rotation
        return plan, penalty
    gram = covariance_of(plan, survey, ask)[first:, first:]
    # Make covariance + ridge the identity, and then turn so that the ridge is still one strength for each weight.
    ridge = np.diag(penalty.l2[first:])
    values, vectors = np.linalg.eigh(gram + ridge)
    useful = values > 1e-12 * np.diag(gram).max()
    whitening = vectors[:, useful] / np.sqrt(values[useful])
    strengths, turn = np.linalg.eigh(whitening.T @ ridge @ whitening)
    rotation = np.eye(plan.width, first + len(strengths))
    rotation[first:, first:] = whitening @ turn
    l2 = np.concatenate([np.zeros(first), np.maximum(strengths, 0.0)])
    return plan.but(rotation=rotation), Penalty(np.zeros_like(l2), l2)


def covariance_of(plan: Plan, survey: Survey, ask: Ask) -> Floats:
    """Return the pooled mean of z·z'."""
    narrow = plan.width > NARROW_FROM and survey.target_size < 1e7
    return symmetric(ask(Gram(plan=plan, narrow=narrow))["gram"][0])[:-1, :-1] / survey.rows
