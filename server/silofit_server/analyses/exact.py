"""An exact regression: the answer of the pooled rows, with its standard errors."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from silofit_common.console import Say, stay_quiet
from silofit_common.design.plan import INTERCEPT, Plan, site_intercept
from silofit_common.errors import InputError, RunError
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.names import listing
from silofit_common.results.baseline import BaselineModel, HeldOutFigures
from silofit_common.results.model import ModelFile
from silofit_common.results.survival import concordance_of
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.evaluation import UnseenLoss, Varies
from silofit_common.statistics.fitting import Expand
from silofit_common.statistics.request import Request, Sums
from silofit_server.analyses.by_site import add_site_by_site, by_site_requests
from silofit_server.analyses.exposure import effects_of, standardise_request
from silofit_server.analyses.model_file import (
    level_count_requests,
    level_counts,
    level_people,
    model_fields,
    record_exact_round,
)
from silofit_server.analyses.regression import Regression
from silofit_server.federation.federation import RefusalError, Stage
from silofit_server.inference.covariance import BESIDE_A_BASELINE, COVARIANCES, HC1, Covariance, Evidence
from silofit_server.inference.errors import add_inference, centred, extra_errors, for_the_coefficients, rebased
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.solvers.least_squares import LeastSquares
from silofit_server.solvers.maximum_likelihood import FromAGuess, FromTheNullModel
from silofit_server.solvers.mixed import mixed_requests, with_random_effects
from silofit_server.solvers.robust import ByGradients, BySmoothing, QuantileSolver
from silofit_server.survey.survey import Survey

FEW_CLUSTERS = 30
MUCH_LARGER = 1.2  # of a robust error, beside the classical one
# The solver of an exact fit, by the name that its loss gives.
SOLVERS: dict[str, type[LeastSquares]] = {
    "least-squares": LeastSquares,
    "newton": FromTheNullModel,
    "reweighting": FromAGuess,
    "quasi-newton": ByGradients,
    "quantile": QuantileSolver,
    "smoothing": BySmoothing,
}


@dataclass(frozen=True)
class FitExactly(Regression[ExactRegression]):
    analysis: ExactRegression

    @property
    def solver(self) -> type[LeastSquares]:
        return SOLVERS[self.analysis.model.loss.solver]

    @property
    def covariance(self) -> Covariance | None:
        kinds = BESIDE_A_BASELINE if self.analysis.model.likelihood.has_baseline else COVARIANCES
        return kinds[self.analysis.errors] if self.analysis.errors else None

    @property
    def has_robust_errors(self) -> bool:
        return bool(self.covariance and self.covariance.robust)

    @property
    def allows_for_overdispersion(self) -> bool:
        return self.has_robust_errors or self.analysis.checks_dispersion

    def _with_errors(self, errors: str) -> Self:
        return replace(self, analysis=replace(self.analysis, errors=errors, checks_dispersion=False))

    def asks(self, plan: Plan) -> list[Request]:
        """Return the requests. Automatic errors may turn out to be robust, so those of robust errors are among them."""
        if self.analysis.errors == "auto" or self.analysis.checks_dispersion:
            return self._with_errors("hc1").asks(plan)
        return [*super().asks(plan), *(self.effect_requests(plan) if self.analysis.standardises else ())]

    def effect_requests(self, plan: Plan) -> list[Request]:
        return [standardise_request(self.analysis, plan)]

    def run(self, session: Session) -> ModelFile:
        survey = self.survey(session)
        return self.settled(session, survey).with_effects(session, survey)

    def with_effects(self, session: Session, survey: Survey) -> ModelFile:
        model = self.run_on(session, survey)
        if self.analysis.standardises:
            model.effects = effects_of(self.analysis, session, survey, model)
        return model

    def settled(self, session: Session, survey: Survey) -> Self:
        """Return the procedure with what had to wait for the survey filled in, such as the kind of its errors."""
        if self.analysis.errors != "auto":
            return self
        if survey.has_sampling_weights:
            session.note(
                "The weights have fractions, so they are taken as sampling weights, and the errors are robust."
            )
            return self._with_errors("hc1")
        return replace(self, analysis=replace(self.analysis, errors="classical"))

    def with_errors_of(self, model: ModelFile) -> Self:
        """Return the procedure with this model's kind of errors, which the later fits of an imputation must share."""
        return self._with_errors(model.inference.kind) if self.analysis.checks_dispersion and model.inference else self

    def fit_requests(self, outline: Fit) -> list[Request]:
        return [*self.solver.asks(self.analysis.model, outline.plan), *by_site_requests(self.analysis, outline)]

    def fit(self, session: Session, survey: Survey) -> Fit:
        session.federation.stage = Stage("the exact fit")
        fit = self.solver(self.analysis.model, session.federation.ask, survey).fit()
        if self.covariance and self.covariance.needs_leverage:
            for request in self.solver.curvature_requests(fit):
                fit = rebased(fit, for_the_coefficients(fit, session.federation.ask(request).sums))
        return fit

    def closing_requests(self, fit: Fit) -> list[Request]:
        covariance = self.covariance
        model = self.analysis.model
        counts = level_count_requests(fit.plan)
        if covariance is None:
            return counts
        requests = [*counts, *covariance.needs(fit), *self.solver.curvature_requests(fit)]
        if model.site_effects and fit.loss.quadratic:  # for the test of equal slopes
            requests += covariance.needs_to_compare_sites(fit.plan, fit.coefficients)
        if not (model.site_effects or covariance.is_clustered or fit.likelihood.has_baseline):
            requests.append(Varies(plan=fit.plan))
        return requests

    def evidence(self, survey: Survey, fit: Fit, sums: Sums) -> Evidence:
        plan = fit.plan
        if fit.loss.known_dispersion:
            squares = (survey.rows - (fit.basis.rank if fit.basis else 0)) / plan.mean_weight
        elif fit.loss.family:
            squares = float(sums["pearson"]) / plan.mean_weight
        elif plan.selection.row_weights and fit.loss.quadratic:
            squares = float(sums["loss"])
        else:
            squares = float(sums["train"][1])
        return Evidence(rows=survey.rows, loss=fit.loss, squares=squares, sums=sums)

    def conclude(self, session: Session, survey: Survey, fit: Fit, model: ModelFile, sums: Sums) -> None:
        record_exact_round(session, self.analysis.model, survey, fit, float(sums["loss"]) / survey.rows)
        if fit.extra_is_unbounded and fit.own_parameters:
            session.note(fit.likelihood.unbounded_note)
        model.extra_errors = extra_errors(fit, sums)
        sums = for_the_coefficients(fit, sums)
        evidence = self.evidence(survey, fit, sums)
        add_inference(model, survey, rebased(fit, sums), self.covariance, evidence, session.note)
        if fit.separated:
            session.note(_separation(model, fit.separated))
        if flat := [name for name in fit.flat if name in model.terms]:
            session.note(
                f"{listing(flat, 30)} is the same for all who are at risk together, so it is part of the baseline "
                "hazard. Its coefficient is set to 0."
            )
        if self.analysis.checks_dispersion and self.analysis.errors == "classical":
            _allow_for_overdispersion(session, survey, fit, model, evidence)
        if model.inference and (doubt := _doubt_about_clusters(model, survey, sums)):
            session.note(doubt)
        if fit.plan.levels:
            model.level_counts = level_counts(self.analysis.model, fit.plan, sums["level_counts"])
            if model.people not in (None, survey.rows):
                model.level_people = level_people(fit.plan, sums["level_counts"])
        add_site_by_site(self.with_errors_of(model).analysis, session, survey, fit, model)


class FitRatios(FitExactly):
    """For a likelihood with a baseline. It fits no row's value, so its log-likelihood says how well it fits."""

    @abstractmethod
    def model_of(self, fit: Fit, fields: dict[str, Any]) -> BaselineModel:
        """Return the model of its own kind, given the fields that all have."""

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        return replace(self, analysis=replace(self.analysis, model=replace(self.analysis.model, likelihood=likelihood)))

    def evaluation_requests(self, outline: Fit) -> list[Request]:
        held_out = [UnseenLoss(**outline.at_likelihood, held_out=True)] if self.analysis.model.test_fraction else []
        return [Expand(**outline.at_likelihood), *self.closing_requests(outline), *held_out]

    def measure(self, session: Session, survey: Survey, fit: Fit) -> tuple[ModelFile, Sums]:
        ask = session.federation.ask
        last = ask(Expand(**fit.at_likelihood))
        if last["outside"]:
            raise RunError(f"The fit of {fit.loss.title} did not converge. No model was saved. Try fewer terms.")
        baseline = centred(fit, fit.parameters[:, None])[: len(fit.likelihood.to_baseline()), 0]
        own = {"baseline": baseline.tolist(), "log_likelihood": -float(last["loss"]) * fit.plan.mean_weight}
        model = self.model_of(fit, model_fields(session, survey, fit) | own)
        sums = {"loss": last["loss"], "information": last["hessian"]}
        for request in self.closing_requests(fit):
            sums |= ask(request).sums if request.size else {}
        if self.analysis.model.test_fraction:
            held_out = ask(UnseenLoss(**fit.at_likelihood, held_out=True))
            model.test_figures = _held_out_figures(survey, held_out.sums, session.note)
        return model, sums

    def evaluate(self, session: Session, survey: Survey, fit: Fit) -> ModelFile:
        values = centred(fit, fit.parameters[:, None])[:, 0]
        return super().evaluate(session, survey, fit).with_centred_values(values)


def _held_out_figures(survey: Survey, sums: Sums, note: Say) -> HeldOutFigures | None:
    rows = round(float(sums["rows"]))
    if unscored := sum(each.held_out for each in survey.declared.values()) - rows:
        note(
            f"{unscored:,} held-out rows are not in the held-out figures: they or their events are too few for their "
            "site's policy, or they have a level that training lacks."
        )
    if sums["outside"]:
        note("The model gives a held-out row no chance at all, so those rows have no log-likelihood.")
    if sums["outside"] or not rows:
        return None
    return HeldOutFigures(rows=rows, log_likelihood=-float(sums["loss"]), concordance=concordance_of(sums["pairs"]))


class FitMixed(FitExactly):
    """With random effects. Its standard errors come with the fit."""

    def fit_requests(self, outline: Fit) -> list[Request]:
        random = self.analysis.model.formula.random
        return [*super().fit_requests(outline), *mixed_requests(outline, bool(random and random.terms))]

    def fit(self, session: Session, survey: Survey) -> Fit:
        if self.has_robust_errors:
            raise InputError(
                "Random effects cannot go with sampling weights, and these weights have fractions. "
                "Use --site-effects or --cluster site in place of the random effects."
            )
        if len(survey.sites) < 2 and not self.analysis.model.random_group:
            raise InputError("Random site effects need at least two sites.")
        return with_random_effects(self.analysis, session, survey, super().fit(session, survey))

    def closing_requests(self, fit: Fit) -> list[Request]:
        return level_count_requests(fit.plan)

    def evidence(self, survey: Survey, fit: Fit, sums: Sums) -> Evidence:
        assert fit.basis
        variance = fit.variance if fit.loss.quadratic else 1 / fit.plan.mean_weight
        squares = (survey.rows - fit.basis.rank) * variance
        # The fit's basis is already that of its information.
        return Evidence(rows=survey.rows, loss=fit.loss, squares=squares, sums=sums | {"information": np.zeros(0)})


def _separation(model: ModelFile, terms: Sequence[str]) -> str:
    """Return the warning about these coefficients, which are infinite. Raise InputError if no finite fit is left."""
    named = listing(name for name in terms if name != INTERCEPT)
    cure = "Merge levels, drop a term, or add --l2 0.01."
    if model.glm and model.glm.deviance < 1e-3:
        raise InputError(
            f"Complete separation: the outcome follows exactly from {named}, so no finite fit exists. {cure}",
            for_sites="The outcome is completely separated, so no finite fit exists.",
        )
    if set(terms) <= set(map(site_intercept, model.site_intercepts or ())):
        return (
            f"Warning: separation. {named} has no finite estimate, since the outcome is always the same at that site. "
            "The other sites' estimates stand."
        )
    if model.glm is None:
        return (
            f"Warning: separation. The coefficient of {named} has no finite estimate, and gets no standard error. That "
            f"happens if a level has no events, or only one outcome. {cure}"
        )
    references = [
        f"{column}={level}"
        for column, level in model.reference_levels.items()
        if (others := {name for name, term in model.terms.items() if term.column == column and not term.built})
        and others <= set(terms)
    ]
    if INTERCEPT in terms and references:  # every other level is compared with rows that have no finite estimate
        return (
            f"Warning: separation. At the reference level {listing(references)}, the outcome is always the same. So "
            f"the coefficients of {named} have no finite estimate and get no standard error. Choose another "
            "--reference, or merge levels."
        )
    where = f"At some value of {named}" if INTERCEPT in terms else f"Where {named} applies"
    return (
        f"Warning: separation. {where}, the outcome is always the same. So that coefficient has no finite estimate and "
        f"gets no standard error. {cure}"
    )


def _doubt_about_clusters(model: ModelFile, survey: Survey, sums: Sums) -> str | None:
    if model.inference and (clusters := model.inference.clusters):
        few = (
            f"There are only {clusters} clusters, so the clustered errors are themselves uncertain, and may be too "
            "small."
        )
        return few if clusters < FEW_CLUSTERS else None
    used = {column for term in survey.plan.terms for column, _ in term.reads}
    varying = zip(survey.plan.selection.features, sums.get("varies", ()), strict=False)
    if not (fixed := [f"'{name}'" for name, sites in varying if not sites and name in used]):
        return None
    return (
        f"Warning: {listing(fixed)} is constant within each site, so its standard error is too small if the sites "
        "differ in other ways too. Give --cluster site."
    )


def _allow_for_overdispersion(session: Session, survey: Survey, fit: Fit, model: ModelFile, evidence: Evidence) -> None:
    """Give the model robust errors in place of its classical ones, if any is over a fifth larger.

    The sites are asked for them only if the counts vary more than the family expects.
    """
    if not (model.standard_errors and model.glm and (model.glm.dispersion or 0) > 1):
        return
    [request] = HC1().needs(fit)
    try:
        evidence = replace(evidence, sums={**evidence.sums, **session.federation.ask(request).sums})
    except RefusalError as error:
        raise InputError(
            f"The counts vary more than the family expects, so they may need robust errors. {error} For errors that "
            "take no account of that, give --errors classical."
        ) from None
    fit = rebased(fit, evidence.sums)
    robust = model.model_copy()
    add_inference(robust, survey, fit, HC1(), evidence, stay_quiet)
    errors = robust.standard_errors or {}
    growth = max(((errors[name] or 0) / error for name, error in model.standard_errors.items() if error), default=0)
    if growth > MUCH_LARGER:
        add_inference(model, survey, fit, HC1(), evidence, stay_quiet)
        session.note(
            f"The counts show overdispersion, so the standard errors are robust (HC1). They are up to {growth:.2f} "
            "times the classical ones, which --errors classical gives."
        )
