"""Ordinal regression, with proportional odds."""

from typing import Any, Self

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.likelihoods.ordinal import ProportionalOdds
from silofit_common.results.ordinal import OrdinalModel
from silofit_server.analyses.baseline import FitWithBaseline
from silofit_server.session.session import Session
from silofit_server.solvers.baseline import Solution
from silofit_server.survey.survey import Survey


class FitOrdinal(FitWithBaseline):
    def settled(self, session: Session, survey: Survey) -> Self:
        selection = survey.plan.selection
        levels = len(selection.trees[str(selection.target)].labels)
        return super().settled(session, survey).with_likelihood(ProportionalOdds(levels=levels))

    def baseline_rows(self) -> Floats:
        """Each threshold, less the intercept."""
        rows = np.eye(len(self.analysis.model.likelihood.extra) + 1)
        rows[:, 0] = -1.0
        return rows

    def model_of(self, session: Session, survey: Survey, solution: Solution, fields: dict[str, Any]) -> OrdinalModel:
        return OrdinalModel(**fields)
