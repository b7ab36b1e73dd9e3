"""Ordinal regression, with proportional odds and a test of that."""

import math
from typing import Any, Self

import numpy as np

from silofit_common.design.blur import variance_factor
from silofit_common.likelihoods.likelihood import profile_matrix
from silofit_common.likelihoods.ordinal import ProportionalOdds
from silofit_common.maths.triangles import symmetric
from silofit_common.results.estimates import Estimates, JointTest
from silofit_common.results.model import ModelFile
from silofit_common.results.ordinal import OrdinalModel
from silofit_common.statistics.fitting import OrdinalChecks
from silofit_common.statistics.request import Request, Sums
from silofit_server.analyses.exact import FitRatios
from silofit_server.inference.score_tests import names_by_term
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

MOST_TESTED = 400  # coefficients, if each threshold had its own


class FitOrdinal(FitRatios):
    def settled(self, session: Session, survey: Survey) -> Self:
        selection = survey.plan.selection
        levels = len(selection.trees[str(selection.target)].labels)
        return super().settled(session, survey).with_likelihood(ProportionalOdds(levels=levels))

    def fit_requests(self, outline: Fit) -> list[Request]:
        return [*super().fit_requests(outline), OrdinalChecks(**outline.at_likelihood)]

    def model_of(self, fit: Fit, fields: dict[str, Any]) -> OrdinalModel:
        return OrdinalModel(**fields)

    def measure(self, session: Session, survey: Survey, fit: Fit) -> tuple[ModelFile, Sums]:
        """The score test needs the likelihood's own maximum, and rows that are independent."""
        model, sums = super().measure(session, survey, fit)
        assert isinstance(model, OrdinalModel)
        is_testable = self.analysis.errors == "classical" and not (fit.separated or self.analysis.is_companion)
        if is_testable and 0 < len(fit.extra) * len(fit.plan.terms) <= MOST_TESTED:
            checks = session.federation.ask(OrdinalChecks(**fit.at_likelihood)).sums
            model.proportional_odds = _tests_of_proportionality(survey, fit, checks)
        return model, sums


def _tests_of_proportionality(survey: Survey, fit: Fit, sums: Sums) -> dict[str, JointTest]:
    """Test that each threshold after the first has the same slopes as the first."""
    plan = fit.plan
    count, width = sums["scores"].shape
    matrices = list(map(symmetric, sums["informations"]))
    information = sum(np.kron(np.outer(one, one), each) for one, each in zip(np.eye(count), matrices, strict=False))
    for lower, each in enumerate(matrices[count:]):
        pair = np.outer(np.eye(count)[lower], np.eye(count)[lower + 1])
        information += np.kron(pair + pair.T, each)

    # Each column is a direction among all the thresholds' coefficients. The model has the last two sets.
    later = np.eye(count)[:, 1:]
    own_slopes = np.kron(later, np.eye(width)[:, plan.intercepts :])
    thresholds = np.kron(later, (np.arange(width) < plan.intercepts)[:, None])
    directions = np.hstack([own_slopes, thresholds, np.kron(np.ones((count, 1)), np.eye(width))])
    information = directions.T @ information @ directions
    profile = profile_matrix(information, own_slopes.shape[1])
    variance = profile @ information @ profile.T / plan.mean_weight * variance_factor(plan.selection)

    slopes = plan.coefficient_names[plan.intercepts :]
    assert fit.basis
    aliased = {name for name, found in zip(plan.coefficient_names, fit.basis.aliased, strict=True) if found}

    def at_each_threshold(names: list[str]) -> list[str]:
        return [f"{threshold} {name}" for threshold in range(1, count) for name in names]

    values = profile @ (sums["scores"].ravel() @ directions)
    scores = Estimates(at_each_threshold(slopes), values, variance, math.inf, frozenset(at_each_threshold([*aliased])))
    return scores.tests_of({term: at_each_threshold(own) for term, own in names_by_term(slopes, survey.groups).items()})
