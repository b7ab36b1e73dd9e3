"""An exact regression: the answer of the pooled rows, with its standard errors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from silofit_common.console import Say
from silofit_common.design.plan import INTERCEPT, Plan
from silofit_common.errors import InputError
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.results.sections import GlmRecord
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.evaluation import Varies
from silofit_common.statistics.request import Request, Sums
from silofit_server.analyses.by_site import add_site_by_site, by_site_requests
from silofit_server.analyses.effects import effects_of, standardise_request
from silofit_server.analyses.level_counts import level_count_requests, level_counts
from silofit_server.analyses.model_file import record_exact_round
from silofit_server.analyses.overdispersion import allow_for_overdispersion
from silofit_server.analyses.regression import Regression
from silofit_server.analyses.shortfall import doubt_about_clusters
from silofit_server.federation.federation import Stage
from silofit_server.inference.bread import extra_errors, for_the_coefficients, rebased
from silofit_server.inference.covariance import COVARIANCES, Covariance, Evidence
from silofit_server.inference.linear import add_inference
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.solvers.least_squares import LeastSquares
from silofit_server.solvers.lookup import SOLVERS
from silofit_server.solvers.mixed import mixed_requests, with_random_effects
from silofit_server.survey.survey import Survey


@dataclass(frozen=True)
class FitExactly(Regression[ExactRegression]):
    analysis: ExactRegression

    @property
    def solver(self) -> type[LeastSquares]:
        return SOLVERS[self.analysis.model.loss.solver]

    @property
    def covariance(self) -> Covariance | None:
        return COVARIANCES[self.analysis.errors] if self.analysis.errors else None

    @property
    def has_robust_errors(self) -> bool:
        return bool(self.covariance and self.covariance.robust)

    @property
    def allows_for_overdispersion(self) -> bool:
        return self.has_robust_errors or self.analysis.checks_dispersion

    def _with_errors(self, errors: str) -> Self:
        return replace(self, analysis=replace(self.analysis, errors=errors, checks_dispersion=False))

    def asks(self, plan: Plan) -> list[Request]:
        """Until the weights and the fit are known, automatic errors may be of either kind. Robust ones ask for more."""
        if self.analysis.errors == "auto" or self.analysis.checks_dispersion:
            return self._with_errors("hc1").asks(plan)
        effects = [standardise_request(self.analysis, plan)] if self.analysis.standardises else []
        return [*super().asks(plan), *effects]

    def run(self, session: Session) -> ModelFile:
        survey = self.survey(session)
        return self.settled(session, survey).with_effects(session, survey)

    def with_effects(self, session: Session, survey: Survey) -> ModelFile:
        model = self.run_on(session, survey)
        if self.analysis.standardises:
            model.effects = effects_of(self.analysis, session, survey, model)
        return model

    def settled(self, session: Session, survey: Survey) -> Self:
        """With all that had to wait for the survey."""
        if self.analysis.errors != "auto":
            return self
        if survey.has_sampling_weights:
            session.note(
                "The weights have fractions, so they are taken as sampling weights, and the errors are robust."
            )
            return self._with_errors("hc1")
        return replace(self, analysis=replace(self.analysis, errors="classical"))

    def with_errors_of(self, model: ModelFile) -> Self:
        """For the later fits of an imputation, which must have the same kind of errors as the first."""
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
        if not (model.site_effects or covariance.is_clustered):
            requests.append(Varies(plan=fit.plan))
        return requests

    def evidence(self, survey: Survey, fit: Fit, sums: Sums) -> Evidence:
        plan = fit.plan
        if fit.loss.known_dispersion and fit.basis:
            squares = (survey.rows - fit.basis.rank) / plan.mean_weight
        elif fit.loss.family:
            squares = float(sums["pearson"]) / plan.mean_weight
        elif plan.selection.row_weights and fit.loss.quadratic:
            squares = float(sums["loss"])
        else:
            squares = float(sums["train"][1])
        return Evidence(rows=survey.rows, loss=fit.loss, squares=squares, sums=sums)

    def conclude(self, session: Session, survey: Survey, fit: Fit, model: ModelFile, sums: Sums) -> None:
        record_exact_round(session, self.analysis.model, survey, fit, float(sums["loss"]) / survey.rows)
        separated = list(fit.separated)
        if separated and model.glm:
            _name_separation(model, model.glm, separated, session.note)
        if fit.extra_is_unbounded:
            session.note(fit.likelihood.unbounded_note)
        model.extra_errors = extra_errors(fit, sums)
        sums = for_the_coefficients(fit, sums)
        evidence = self.evidence(survey, fit, sums)
        add_inference(model, survey, rebased(fit, sums), self.covariance, evidence, session.note, separated)
        if self.analysis.checks_dispersion and self.analysis.errors == "classical":
            allow_for_overdispersion(session, survey, fit, model, evidence, separated)
        if model.inference and (doubt := doubt_about_clusters(model, survey, sums)):
            session.note(doubt)
        if fit.plan.levels:
            model.level_counts = level_counts(self.analysis.model, fit.plan, sums["level_counts"])
        add_site_by_site(self.with_errors_of(model).analysis, session, fit, model)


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


def _name_separation(model: ModelFile, glm: GlmRecord, terms: list[str], note: Say) -> None:
    named = listing(name for name in terms if name != INTERCEPT)
    cure = "Merge levels, drop a term, or add --l2 0.01."
    if glm.deviance < 1e-3:
        raise InputError(
            f"Complete separation: the outcome follows exactly from {named}, so no finite fit exists. {cure}",
            for_sites="The outcome is completely separated, so no finite fit exists.",
        )
    references = [
        f"{column}={level}"
        for column, level in model.reference_levels.items()
        if (others := {name for name, term in model.terms.items() if term.column == column and not term.built})
        and others <= set(terms)
    ]
    if INTERCEPT in terms and references:  # every other level is compared with rows that have no finite estimate
        note(
            f"Warning: separation. At the reference level {listing(references)}, the outcome is always the same. So "
            f"the coefficients of {named} have no finite estimate and get no standard error. Choose another "
            "--reference, or merge levels."
        )
    else:
        where = f"At some value of {named}" if INTERCEPT in terms else f"Where {named} applies"
        note(
            f"Warning: separation. {where}, the outcome is always the same. So that coefficient has "
            f"no finite estimate and gets no standard error. {cure}"
        )
