"""Models of a time to event: Cox's, stratified by site, and the flexible parametric one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self, cast

import numpy as np

from silofit_common.design.blur import variance_factor
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.likelihoods.flexible import Flexible
from silofit_common.likelihoods.smooth_survival import MOST_DEGREE, SmoothSurvival
from silofit_common.maths.triangles import symmetric
from silofit_common.names import listing
from silofit_common.results.estimates import Estimates, JointTest
from silofit_common.results.model import ModelFile
from silofit_common.results.survival import (
    ALL_TERMS,
    ROUGH_CURVE,
    SMOOTH_CURVE,
    CoxModel,
    FlexibleModel,
    concordance_of,
)
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.survival import CoxChecks, FollowUp, SurvivalTotals
from silofit_server.analyses.exact import FitRatios
from silofit_server.analyses.follow_up import (
    is_split_among_unknown_people,
    nearly_by_site,
    numbers_nearly_by_site,
    people_in,
)
from silofit_server.inference.errors import rebased
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.status import other_endings
from silofit_server.survey.survey import Survey

EVENTS_PER_DF = 5
OUTER_SHARE = 0.02  # of the events, beyond each boundary knot


@dataclass(frozen=True)
class FitHazards(FitRatios):
    follow_up: Sums = field(default_factory=dict)
    other_endings: list[str] = field(default_factory=list)

    def fit_requests(self, outline: Fit) -> list[Request]:
        return [FollowUp(plan=outline.plan), *super().fit_requests(outline)]

    def settled(self, session: Session, survey: Survey) -> Self:
        follow_up = session.federation.ask(_follow_up_request(survey)).sums
        if not follow_up["person_time"]:
            raise InputError("Every time is 0, so nobody was followed.")
        if self.analysis.standardises and is_split_among_unknown_people(follow_up):
            raise InputError(
                "A risk is averaged over people, and many rows start just when another stops, as if they were the same "
                "person's. Give --cluster COLUMN, with the column that tells whose row it is. If nobody has several, "
                "add one_row_each = true to each site's policy. A site that reads its table in parts cannot tell "
                "people apart, and needs a larger --memory."
            )
        others = other_endings(self.analysis, survey.plan.selection, survey.declared)
        return replace(super().settled(session, survey), follow_up=follow_up, other_endings=others)

    @property
    def totals(self) -> dict[str, Any]:
        return {
            "events": round(self.follow_up["events"][0]),
            "person_time": float(self.follow_up["person_time"]),
            "people": people_in(self.follow_up),
            "other_endings": self.other_endings,
        }


def _follow_up_request(survey: Survey) -> FollowUp:
    return FollowUp(plan=survey.plan, numbers=tuple(_pooled_squares(survey)))


def _pooled_squares(survey: Survey) -> dict[str, float]:
    """Return the sum of squares about the pooled mean, for each term that is a plain number."""
    spreads = zip(survey.plan.terms, survey.sd.tolist(), strict=True)
    return {term.number: survey.rows * sd**2 for term, sd in spreads if term.number}


@dataclass(frozen=True)
class FitCox(FitHazards):
    curve: SmoothSurvival = field(default_factory=lambda: SmoothSurvival(scale=1.0, power=1.0, hazard=(1.0,)))

    def fit_requests(self, outline: Fit) -> list[Request]:
        totals = SurvivalTotals(plan=outline.plan, curve=self.curve)
        return [*super().fit_requests(outline), totals, CoxChecks(**outline.at_likelihood, curve=self.curve)]

    def settled(self, session: Session, survey: Survey) -> Self:
        if not survey.plan.terms:
            raise InputError("A Cox model needs a term. For the survival of everybody, use --curves.")
        surveyed = super().settled(session, survey)
        request = _follow_up_request(survey)
        by_site = [
            *nearly_by_site(request, surveyed.follow_up, survey.rows),
            *numbers_nearly_by_site(request, surveyed.follow_up, _pooled_squares(survey)),
        ]
        if by_site:
            raise _describes_the_sites(by_site[-1:], "is the same for all or nearly all the people at each site")
        return replace(surveyed, curve=_smooth_survival(session, survey, surveyed.follow_up))

    def model_of(self, fit: Fit, fields: dict[str, Any]) -> CoxModel:
        _check_flat_terms(fit.plan, fit.flat, self.follow_up["varies"].tolist())
        return CoxModel(**fields, **self.totals, time_transform=SMOOTH_CURVE if self.curve.degree else ROUGH_CURVE)

    def measure(self, session: Session, survey: Survey, fit: Fit) -> tuple[ModelFile, Sums]:
        model, sums = super().measure(session, survey, fit)
        assert isinstance(model, CoxModel)
        checks = session.federation.ask(CoxChecks(**fit.at_likelihood, curve=self.curve)).sums
        weighted_events = survey.outcome_mean * survey.rows * fit.plan.mean_weight
        model.log_likelihood -= weighted_events * math.log(fit.plan.mean_weight)
        if not self.analysis.propensity:  # the pairs have no weights, so would be confounded
            model.concordance = concordance_of(checks["pairs"])
        if not fit.separated:
            model.proportional_hazards = _tests_of_proportionality(survey, rebased(fit, sums), checks)
        return model, sums


def _describes_the_sites(names: list[str], finding: str) -> InputError:
    return InputError(
        f"{listing(names)} {finding}, and a Cox model compares people only within a site. To compare people at "
        "different sites, give --family flexible, which has one baseline for all, and no strata().",
        for_sites="A term of the Cox model hardly varies within the sites.",
    )


def _check_flat_terms(plan: Plan, flat: Sequence[str], varies: list[float]) -> None:
    """Refuse those that describe the sites. Any other, such as the period of follow-up, is part of the baseline."""
    of_sites = {name for name, found in zip(plan.selection.features, varies, strict=True) if not found}
    terms = [term for term in plan.terms if term.name in flat]
    if by_site := [term.name for term in terms if all(column in of_sites for column, _ in term.reads)]:
        raise _describes_the_sites(by_site, "is the same for everybody at each site")


def _smooth_survival(session: Session, survey: Survey, follow_up: Sums) -> SmoothSurvival:
    """Fit a smooth survival curve. Without masks, a guarded site gives only the totals for one of degree 0."""
    events = round(follow_up["events"][0])
    is_guarded = any(each.min_count > 1 for each in survey.declared.values())
    most = MOST_DEGREE if session.federation.secure or not is_guarded else 0
    degree = min(max(events // EVENTS_PER_DF - 1, 0), most)
    mean, shape = _gamma_of_events(follow_up)
    curve = SmoothSurvival(scale=mean or 1.0, power=(shape or 1.0) ** 0.6, hazard=(0.0,) * (degree + 1))
    totals = session.federation.ask(SurvivalTotals(plan=survey.plan, curve=curve))
    return curve.fitted(totals["of_events"], totals["of_stops_less_starts"])


def _gamma_of_events(follow_up: Sums) -> tuple[float, float | None]:
    """Fit a gamma distribution to the event times, and return its mean and its shape. Equal times have no shape."""
    mean, mean_log = (follow_up["of_events"] / follow_up["events"]).tolist()
    gap = math.log(mean) - mean_log if mean else 0.0
    if gap < 1e-9:
        return mean, None
    return mean, (3 - gap + math.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)  # Minka's approximation


def _tests_of_proportionality(survey: Survey, fit: Fit, sums: Sums) -> dict[str, JointTest]:
    """Test each term times a function of time (Grambsch and Therneau 1994), as R's cox.zph does.

    These are score tests, which do not hold at a penalised fit.
    """
    if fit.basis is None:
        return {}
    once, twice = map(symmetric, sums["hessians"])
    explained = once @ fit.basis.step
    variance = (
        (twice - explained @ explained.T / survey.rows) / fit.plan.mean_weight * variance_factor(fit.plan.selection)
    )
    names = fit.plan.coefficient_names
    scores = Estimates(names, sums["gradient"], variance, math.inf, frozenset(compress(names, fit.basis.aliased)))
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

    def model_of(self, fit: Fit, fields: dict[str, Any]) -> FlexibleModel:
        return FlexibleModel(**fields, **self.totals, baseline_knots=np.exp(self.likelihood.knots).tolist())


def _knots(follow_up: Sums, df: int) -> tuple[float, ...]:
    """Return quantiles of a gamma distribution fitted to the event times. A true quantile would be somebody's time."""
    from scipy.special import gammaincinv

    mean, shape = _gamma_of_events(follow_up)
    if shape is None:
        raise InputError("All the events are at one time, so there is no hazard over time. Use --family binomial.")
    shares = np.clip(np.linspace(0, 1, df + 1), OUTER_SHARE, 1 - OUTER_SHARE)
    return tuple(np.log(gammaincinv(shape, shares) * mean / shape).tolist())
