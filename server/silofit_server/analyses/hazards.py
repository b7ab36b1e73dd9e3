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
from silofit_common.likelihoods.smooth_survival import EVENTS_PER_DF, MOST_DEGREE, SmoothSurvival
from silofit_common.maths.triangles import symmetric
from silofit_common.names import listing
from silofit_common.results.estimates import Estimates, JointTest
from silofit_common.results.model import ModelFile
from silofit_common.results.survival import (
    ROUGH_CURVE,
    SMOOTH_CURVE,
    CoxModel,
    FineGrayModel,
    FlexibleModel,
    HazardsModel,
    concordance_error_of,
    concordance_of,
)
from silofit_common.spec.analyses import ExactRegression
from silofit_common.spec.companions import competing_model
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.survival import CoxChecks, FollowUp, SurvivalTotals
from silofit_server.analyses.exact import FitRatios
from silofit_server.analyses.exposure import add_effects_over_time, over_time_request
from silofit_server.analyses.follow_up import (
    is_split_among_unknown_people,
    nearly_by_site,
    numbers_nearly_by_site,
    people_in,
)
from silofit_server.analyses.periods import period_requests, periods_of
from silofit_server.federation.federation import RefusalError
from silofit_server.inference.errors import rebased
from silofit_server.inference.score_tests import names_by_term
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.status import other_endings
from silofit_server.survey.survey import Survey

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


class FitWithinSites(FitHazards):
    """For a model in which each site has its own baseline, so that no term can describe the sites."""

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
        return surveyed

    def measure(self, session: Session, survey: Survey, fit: Fit) -> tuple[ModelFile, Sums]:
        model, sums = super().measure(session, survey, fit)
        assert isinstance(model, HazardsModel)
        _check_flat_terms(fit.plan, fit.flat, self.follow_up["varies"].tolist())
        weighted_events = survey.outcome_mean * survey.rows * fit.plan.mean_weight
        model.log_likelihood -= weighted_events * math.log(fit.plan.mean_weight)
        return model, sums


class FitFineGray(FitWithinSites):
    def model_of(self, fit: Fit, fields: dict[str, Any]) -> FineGrayModel:
        return FineGrayModel(**fields, **self.totals)


@dataclass(frozen=True)
class FitCox(FitWithinSites):
    curve: SmoothSurvival = field(default_factory=lambda: SmoothSurvival(scale=1.0, power=1.0, hazard=(1.0,)))

    def fit_requests(self, outline: Fit) -> list[Request]:
        totals = SurvivalTotals(plan=outline.plan, curve=self.curve)
        checks: list[Request] = [totals, CoxChecks(**outline.at_likelihood, curve=self.curve)]
        checks *= not self.analysis.is_companion
        if self.analysis.periods and self.covariance:
            checks += period_requests(self.analysis, outline, self.covariance)
        return [*super().fit_requests(outline), *checks]

    def settled(self, session: Session, survey: Survey) -> Self:
        surveyed = super().settled(session, survey)
        if self.analysis.is_companion:
            return surveyed
        return replace(surveyed, curve=_smooth_survival(session, survey, surveyed.follow_up))

    def model_of(self, fit: Fit, fields: dict[str, Any]) -> CoxModel:
        return CoxModel(**fields, **self.totals, time_transform=SMOOTH_CURVE if self.curve.degree else ROUGH_CURVE)

    def measure(self, session: Session, survey: Survey, fit: Fit) -> tuple[ModelFile, Sums]:
        model, sums = super().measure(session, survey, fit)
        assert isinstance(model, CoxModel)
        if self.analysis.is_companion:  # only its estimates are shown
            return model, sums
        checks = session.federation.ask(CoxChecks(**fit.at_likelihood, curve=self.curve)).sums
        if not self.analysis.propensity:  # the pairs have no weights, so would be confounded
            model.concordance = concordance_of(checks["pairs"])
            model.concordance_error = concordance_error_of(checks["pairs"])
        if not fit.separated:
            model.proportional_hazards = _tests_of_proportionality(survey, rebased(fit, sums), checks)
        if self.analysis.periods and self.covariance:
            model.periods = periods_of(self.analysis, session.federation.ask, fit, self.covariance)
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
    return scores.tests_of(names_by_term(names[1:], survey.groups))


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

    def effect_requests(self, plan: Plan) -> list[Request]:
        risks = [] if self.analysis.model.competing else super().effect_requests(plan)
        return [*risks, over_time_request(self.analysis, plan)]

    def with_effects(self, session: Session, survey: Survey) -> ModelFile:
        model = self.run_on(session, survey)
        assert isinstance(model, FlexibleModel)
        if companion := competing_model(self.analysis):
            model.competing = _model_of_the_others(session, companion)
        if self.analysis.standardises:
            add_effects_over_time(self.analysis, session, survey, model)
        return model

    def model_of(self, fit: Fit, fields: dict[str, Any]) -> FlexibleModel:
        return FlexibleModel(**fields, **self.totals, baseline_knots=np.exp(self.likelihood.knots).tolist())


def _model_of_the_others(session: Session, companion: ExactRegression) -> FlexibleModel:
    """Fit the hazard of the competing causes. It is kept inside its owner, so it needs no record of the sites."""
    try:
        model = FitFlexible(companion).run(session.for_companion(companion))
    except RefusalError:
        raise
    except InputError as error:
        raise InputError(f"In the model of the competing causes: {error}", for_sites=error.for_sites) from None
    return cast(FlexibleModel, model).model_copy(update={"sites": {}, "flow": {}, "level_counts": {}})


def _knots(follow_up: Sums, df: int) -> tuple[float, ...]:
    """Return quantiles of a gamma distribution fitted to the event times. A true quantile would be somebody's time."""
    from scipy.special import gammaincinv

    mean, shape = _gamma_of_events(follow_up)
    if shape is None:
        raise InputError("All the events are at one time, so there is no hazard over time. Use --family binomial.")
    shares = np.clip(np.linspace(0, 1, df + 1), OUTER_SHARE, 1 - OUTER_SHARE)
    return tuple(np.log(gammaincinv(shape, shares) * mean / shape).tolist())
