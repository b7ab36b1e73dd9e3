"""An exact fit of a likelihood whose intercept is part of a baseline, as in survival and ordinal models."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.maths.triangles import symmetric
from silofit_common.names import listing
from silofit_common.results.baseline import BaselineModel
from silofit_common.results.estimates import Estimates
from silofit_common.results.inference import CovarianceMatrix, Inference
from silofit_common.results.model import ModelFile
from silofit_common.statistics.effects import LevelCounts
from silofit_common.statistics.fitting import Expand
from silofit_common.statistics.request import Request
from silofit_server.analyses.by_site import add_site_by_site, by_site_requests
from silofit_server.analyses.exact import FitExactly
from silofit_server.analyses.level_counts import level_count_requests, level_counts, level_people
from silofit_server.analyses.model_file import model_fields, record_exact_round
from silofit_server.federation.federation import Stage
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.solvers.baseline import Solution, maximise
from silofit_server.survey.survey import Survey


@dataclass(frozen=True)
class FitWithBaseline(FitExactly):
    @abstractmethod
    def baseline_rows(self) -> Floats:
        """The matrix that gives the model's `baseline` from the intercept and the likelihood's extra parameters."""

    @abstractmethod
    def model_of(self, session: Session, survey: Survey, solution: Solution, fields: dict[str, Any]) -> BaselineModel:
        """The model of its own kind, given the fields that all have."""

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        return replace(self, analysis=replace(self.analysis, model=replace(self.analysis.model, likelihood=likelihood)))

    def fit_requests(self, outline: Fit) -> list[Request]:
        own = [Expand(**outline.at_likelihood), *level_count_requests(outline.plan), *self.closing_requests(outline)]
        return [*own, *by_site_requests(self.analysis, outline)]

    def closing_requests(self, fit: Fit) -> list[Request]:
        return self.covariance.needs(fit) if self.covariance else []

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        return self.fit_requests(Fit.outline(plan, self.analysis.model.likelihood))

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        session.federation.stage = Stage("the exact fit")
        solution = maximise(self.analysis.model, session.federation.ask, survey)
        fit = solution.fit
        record_exact_round(session, self.analysis.model, survey, fit, solution.value / survey.rows)
        if solution.aliased:
            session.note(
                f"{listing(solution.aliased, 30)} follows from the terms before it, so its coefficient is set to 0."
            )
        if solution.unbounded:
            session.note(
                f"Warning: separation. The coefficient of {listing(solution.unbounded)} has no finite estimate, and "
                "gets no standard error. That happens if a level has no events, or only one outcome. Merge levels, or "
                "drop the term."
            )
        fields: dict[str, Any] = model_fields(session, survey, fit) | {"extra_parameters": {}, "extra_errors": {}}
        to_centred = self._to_centred(fit)
        values = to_centred @ fit.parameters
        fields |= {
            "log_likelihood": -solution.value * fit.plan.mean_weight,
            "baseline": values[: len(self.baseline_rows())].tolist(),
        }
        model = self.model_of(session, survey, solution, fields)
        self._add_inference(session, survey, solution, model, to_centred)
        if fit.plan.levels:
            counts = session.federation.ask(LevelCounts(plan=fit.plan))["level_counts"]
            model.level_counts = level_counts(self.analysis.model, fit.plan, counts)
            if model.people not in (None, survey.rows):
                model.level_people = level_people(fit.plan, counts)
        if solution.flat:
            session.note(
                f"{listing(solution.flat, 30)} is the same for all who are at risk together, so it is part of the "
                "baseline hazard. Its coefficient is set to 0."
            )
        add_site_by_site(self.analysis, session, fit, model)
        return model.with_centred_values(values)

    def _to_centred(self, fit: Fit) -> Floats:
        """From the parameters to the baseline at the terms' means, and the slopes in the data's units."""
        each = np.eye(len(fit.parameters))
        slopes = np.s_[1 : fit.plan.width]
        return np.vstack(
            [self.baseline_rows() @ np.delete(each, slopes, axis=0), each[slopes] / fit.plan.scale[:, None]]
        )

    def _add_inference(
        self, session: Session, survey: Survey, solution: Solution, model: ModelFile, to_centred: Floats
    ) -> None:
        fit = solution.fit
        free = int(solution.free.sum())
        covariance = solution.inverse / fit.plan.mean_weight
        kind = "classical"
        clusters = None
        for request in self.closing_requests(fit):
            total = session.federation.ask(request)
            clusters = round(total["clusters"][0]) if len(total["clusters"]) else None
            if clusters == 1:
                raise InputError("All rows are in one cluster, so there are no clustered errors.")
            covariance = solution.inverse @ symmetric(total["sandwich"]) @ solution.inverse
            kind = "cluster-robust" if clusters else "robust"  # with no small-sample factor, as in R's coxph
        centred = to_centred @ covariance @ to_centred.T
        model.df_resid = survey.rows - free
        model.inference = Inference(
            kind=kind, sigma=1.0, normal=True, clusters=clusters, centred_covariance=centred.tolist()
        )
        names = list(model.coefficients)
        first = len(centred) - len(names)
        unsure = frozenset([*solution.aliased, *solution.flat, *solution.unbounded])
        values = np.array(list(model.coefficients.values()))
        estimates = Estimates(names, values, centred[first:, first:], model.test_df, unsure)
        model.covariance = CovarianceMatrix(terms=names, matrix=estimates.covariance.tolist())
        model.standard_errors = estimates.errors
        groups = {label: group for label, group in survey.groups.items() if set(group).isdisjoint(solution.unbounded)}
        model.tests = estimates.tests_of(groups)
