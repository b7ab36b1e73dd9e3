"""A regression under multiple imputation: complete the tables, fit each, and pool the fits."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from silofit_common.design.plan import Plan
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.statistics.imputation import Chained
from silofit_common.statistics.request import Request
from silofit_server.analyses.exact import FitExactly
from silofit_server.federation.federation import Stage
from silofit_server.inference.rubin import pooled_model
from silofit_server.session.progress import Progress
from silofit_server.session.session import Session
from silofit_server.session.store import Store
from silofit_server.solvers.chained import run_chains
from silofit_server.survey.survey import Survey


class FitImputed(FitExactly):
    def asks_after_survey(self, plan: Plan) -> list[Request]:
        return [Chained(plan=plan, feature="", chains=1), *super().asks_after_survey(plan)]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        session.federation.stage = Stage("the imputation")
        count = self.analysis.imputations or 0
        chains = run_chains(self.analysis, count, session.federation.ask, survey)
        if chains is None:
            session.note("No cell of a feature is missing, so nothing is imputed.")
            return super().run_on(session, survey)
        for doubt in self._doubts(survey.plan):
            session.note(doubt)
        # The first completed table speaks for all: its notes are kept, and it is the one round of the history.
        silent = replace(session, setup=replace(session.setup, store=Store(None, session.job), progress=Progress()))
        models = []
        for place in range(count):
            completed = survey.but(plan=survey.plan.but(imputed=chains.imputed(place)))
            models.append(super().run_on(silent if place else session, completed))
        return pooled_model(models, chains.cycles)

    def _doubts(self, plan: Plan) -> Iterator[str]:
        selection = plan.selection
        sources = Counter(column for name in selection.features for column in selection.sources_of(name))
        if twice := [name for name, uses in sources.items() if uses > 1]:
            yield (
                f"Each expression of {listing(twice)} is imputed as a variable of its own, "
                "so they may disagree in a row."
            )
        if plan.is_built:
            yield "Cells are imputed from main effects alone, which draws curves and interactions toward zero."
        outcome = self.analysis.model.loss.outcome
        if outcome.predicts_by != "value" or (outcome.is_yes_or_no and selection.row_weights):
            yield (
                "Cells are imputed from linear models, which this family follows only nearly. That draws their "
                "coefficients a few percent toward zero."
            )
