"""A regression under multiple imputation: complete the tables, fit each, and pool the fits."""

from dataclasses import replace

from silofit_common.design.plan import Plan
from silofit_common.names import listing
from silofit_common.protocol.imputation import Chained
from silofit_common.protocol.request import Request
from silofit_common.results.model import ModelFile
from silofit_server.analyses.regression import Regression
from silofit_server.exact.chained import run_chains
from silofit_server.federation.federation import Stage
from silofit_server.inference.rubin import pooled_model
from silofit_server.session.progress import Progress
from silofit_server.session.session import Session
from silofit_server.session.store import Store
from silofit_server.survey.survey import Survey


class Imputing(Regression):
    def asks_after_survey(self, plan: Plan) -> list[Request]:
        return [Chained(plan=plan, feature="", chains=1), *super().asks_after_survey(plan)]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        session.federation.stage = Stage("the imputation")
        if (chains := run_chains(self.job, self.loss, session.federation.ask, survey)) is None:
            session.note("No cell of a feature is missing, so nothing is imputed.")
            return super().run_on(session, survey)
        sources = [
            column for name in survey.plan.selection.features for column in survey.plan.selection.sources_of(name)
        ]
        if twice := [name for name in dict.fromkeys(sources) if sources.count(name) > 1]:
            session.note(
                f"Each expression of {listing(twice)} is imputed as a variable of its own, so they may disagree "
                "in a row."
            )
        if survey.plan.is_built:
            session.note("Cells are imputed from main effects alone, which draws curves and interactions toward zero.")
        if self.loss.domain != "any" and (self.loss.domain != "share" or self.job.weights):
            session.note(
                "Cells are imputed from linear models, which this family follows only nearly. That draws their "
                "coefficients a few percent toward zero."
            )
        # The first completed table speaks for all: its notes are kept, and it is the one round of the history.
        later = replace(session, setup=replace(session.setup, store=Store(None, self.job), progress=Progress()))
        models = [
            super(Imputing, self).run_on(
                later if chain else session, survey.but(plan=survey.plan.but(imputed=chains.imputed(chain)))
            )
            for chain in range(self.job.imputations)
        ]
        return pooled_model(models, chains.cycles)
