"""Features whose pooled covariance is the identity, so that training converges alike in every direction."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.triangles import symmetric
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.training import NARROW_FROM
from silofit_server.federation.totals import Ask
from silofit_server.survey.survey import Survey


def whitened(analysis: RegressionByRounds, survey: Survey, ask: Ask) -> tuple[Plan, Penalty]:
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
    """The pooled mean of z·z'."""
    narrow = plan.width > NARROW_FROM and survey.target_size < 1e7
    return symmetric(ask(Gram(plan=plan, narrow=narrow))["gram"][0])[:-1, :-1] / survey.rows
