"""Ordinal regression, with proportional odds."""

from typing import Any, Self

from silofit_common.likelihoods.ordinal import ProportionalOdds
from silofit_common.results.ordinal import OrdinalModel
from silofit_server.analyses.exact import FitRatios
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey


class FitOrdinal(FitRatios):
    def settled(self, session: Session, survey: Survey) -> Self:
        selection = survey.plan.selection
        levels = len(selection.trees[str(selection.target)].labels)
        return super().settled(session, survey).with_likelihood(ProportionalOdds(levels=levels))

    def model_of(self, fit: Fit, fields: dict[str, Any]) -> OrdinalModel:
        return OrdinalModel(**fields)
