"""Models of a time to event: Cox's, stratified by site, and the flexible parametric one."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.likelihoods.flexible import Flexible
from silofit_common.maths.triangles import symmetric
from silofit_common.names import listing
from silofit_common.results.estimates import Estimates, JointTest
from silofit_common.results.survival import ALL_TERMS, CoxModel, FlexibleModel
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.survival import CoxChecks, FollowUp
from silofit_server.analyses.baseline import FitWithBaseline
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.solvers.baseline import Solution
from silofit_server.survey.survey import Survey

EVENTS_PER_DF = 5
OUTER_SHARE = 0.02  # of the events, beyond each boundary knot


@dataclass(frozen=True)
class FitHazards(FitWithBaseline):
    follow_up: Sums = field(default_factory=dict)

    def fit_requests(self, outline: Fit) -> list[Request]:
        return [FollowUp(plan=outline.plan), *super().fit_requests(outline)]

    def settled(self, session: Session, survey: Survey) -> Self:
        status = survey.plan.selection.trees[str(survey.plan.selection.target)]
        if len(status.labels) > 2:
            raise InputError(
                f"The status has the levels {listing(status.labels)}. Name the event, as in "
                f'{status.args[0]} == "{status.labels[-1]}". The other causes then count as censoring.',
                for_sites="The status has more than two levels.",
            )
        follow_up = session.federation.ask(FollowUp(plan=survey.plan)).sums
        if not follow_up["person_time"]:
            raise InputError("Every time is 0, so nobody was followed.")
        return replace(super().settled(session, survey), follow_up=follow_up)

    @property
    def totals(self) -> dict[str, Any]:
        return {"events": round(float(self.follow_up["events"])), "person_time": float(self.follow_up["person_time"])}


class FitCox(FitHazards):
    def fit_requests(self, outline: Fit) -> list[Request]:
        return [*super().fit_requests(outline), CoxChecks(**outline.at_likelihood, rate=1.0)]

    def baseline_rows(self) -> Floats:
        """Each site's baseline stays with it."""
        return np.zeros((0, 1))

    def model_of(self, session: Session, survey: Survey, solution: Solution, fields: dict[str, Any]) -> CoxModel:
        model = CoxModel(**fields, **self.totals)
        plan = solution.fit.plan
        checks = session.federation.ask(CoxChecks(**solution.fit.at_likelihood, rate=model.events / model.person_time))
        weighted_events = survey.outcome_mean * survey.rows * plan.mean_weight
        model.log_likelihood -= weighted_events * math.log(plan.mean_weight)
        right, wrong, alike = checks["pairs"].tolist()
        if right + wrong + alike and not self.analysis.propensity:  # the pairs have no weights, so would be confounded
            model.concordance = (right + alike / 2) / (right + wrong + alike)
        if not solution.unbounded:
            model.proportional_hazards = _tests_of_proportionality(survey, solution, checks.sums)
        return model


def _tests_of_proportionality(survey: Survey, solution: Solution, sums: Sums) -> dict[str, JointTest]:
    """Score tests of each term times a function of time (Grambsch and Therneau 1994), as in R's cox.zph."""
    once, twice = map(symmetric, sums["hessians"])
    plan = solution.fit.plan
    variance = (twice - once @ solution.inverse @ once) / plan.mean_weight
    names = plan.coefficient_names
    scores = Estimates(names, sums["gradient"], variance, math.inf, frozenset([names[0], *solution.aliased]))
    label_of = {name: label for label, group in survey.groups.items() for name in group}
    terms: dict[str, list[str]] = {}
    for name in names[1:]:
        terms.setdefault(label_of.get(name, name), []).append(name)
    return scores.tests_of(terms | ({ALL_TERMS: names} if len(terms) > 1 else {}))


class FitFlexible(FitHazards):
    @property
    def likelihood(self) -> Flexible:
        return cast(Flexible, self.analysis.model.likelihood)

    def settled(self, session: Session, survey: Survey) -> Self:
        surveyed = super().settled(session, survey)
        df = self.likelihood.df
        if (events := surveyed.totals["events"]) < EVENTS_PER_DF * df:
            cure = f"Give --baseline-df {events // EVENTS_PER_DF}" if events >= EVENTS_PER_DF else "Use a wider filter"
            raise InputError(f"--baseline-df {df} needs {EVENTS_PER_DF * df} events, and there are {events}. {cure}.")
        return surveyed.with_likelihood(self.likelihood.but(knots=_knots(surveyed.follow_up, df)))

    def baseline_rows(self) -> Floats:
        """At each knot: the intercept, plus that knot's extra parameter."""
        of_extra = np.delete(np.eye(self.likelihood.df + 1), self.likelihood.middle, axis=1)
        return np.column_stack([np.ones(len(of_extra)), of_extra])

    def model_of(self, session: Session, survey: Survey, solution: Solution, fields: dict[str, Any]) -> FlexibleModel:
        return FlexibleModel(**fields, **self.totals, baseline_knots=np.exp(self.likelihood.knots).tolist())


def _knots(follow_up: Sums, df: int) -> tuple[float, ...]:
    """Quantiles of a gamma distribution that is fitted to the event times. A true quantile would be somebody's time."""
    from scipy.special import gammaincinv

    mean, mean_log = follow_up["of_events"] / follow_up["events"]
    gap = math.log(mean) - mean_log
    if gap < 1e-9:
        raise InputError("All the events are at one time, so there is no hazard over time. Use --family binomial.")
    shape = (3 - gap + math.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)  # Minka's approximation
    shares = np.clip(np.linspace(0, 1, df + 1), OUTER_SHARE, 1 - OUTER_SHARE)
    return tuple(np.log(gammaincinv(shape, shares) * mean / shape).tolist())
