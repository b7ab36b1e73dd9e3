"""A regression under multiple imputation: complete the tables, fit each, and pool the fits."""

from dataclasses import dataclass, replace

import numpy as np

from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.imputation import Chained, Models
from silofit_common.statistics.request import Request
from silofit_server.analyses.exact import FitExactly
from silofit_server.analyses.surveyed import Surveyed
from silofit_server.federation.federation import Stage
from silofit_server.inference.rubin import pooled_model
from silofit_server.session.progress import Progress
from silofit_server.session.session import Session
from silofit_server.session.store import Store
from silofit_server.solvers.chained import CYCLES, Chains
from silofit_server.solvers.recipe import find_recipe, outline_recipe
from silofit_server.survey.survey import Survey


@dataclass(frozen=True)
class FitImputed(Surveyed[ExactRegression, ModelFile]):
    each: FitExactly  # fits one completed table

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        recipe = outline_recipe(self.analysis.model, plan)
        draws = np.zeros((1, 1, Models(plan, recipe).draw_size))
        chained = Chained(plan=plan, recipe=recipe, draws=draws)
        return [Gram(plan=plan, weighted=False), chained]

    def asks(self, plan: Plan) -> list[Request]:
        return [*self.each.asks(plan), *self.asks_after_survey(plan)]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        each = self.each.settled(session, survey)
        session.federation.stage = Stage("the imputation")
        model = each.analysis.model
        ask = session.federation.ask
        robust = each.has_robust_errors
        has_sampling_weights = robust and survey.plan.selection.row_weights is not None
        recipe = find_recipe(model, ask, survey, has_sampling_weights)
        if recipe is None:
            session.note("No cell of a feature is missing, so nothing is imputed.")
            return each.with_effects(session, survey)

        for site, declared in survey.declared.items():
            if lacking := [name for name, cells in declared.filled.items() if cells >= declared.rows]:
                session.note(
                    f"Warning: no row at '{site}' has {listing(lacking)}. All its values there are imputed, as if the "
                    "other sites' relations held there too."
                )

        # Robust errors say that the family's variance may not hold, and only that of a yes or a no always does.
        dispersion = None
        is_yes_or_no = model.loss.outcome.is_yes_or_no and is_binary(survey.target_mean, survey.target_sd)
        if model.loss.known_dispersion and (is_yes_or_no or model.likelihood.has_baseline or not robust):
            dispersion = 1.0 if has_sampling_weights else 1 / survey.plan.mean_weight
        chains = list(Chains(ask, survey, recipe, dispersion).run(self.analysis.imputations or 0, self.analysis.seed))

        # The first completed table speaks for all: its notes are kept, and it is the one round of the history.
        silent = replace(session, setup=replace(session.setup, store=Store(None, session.job), progress=Progress()))
        models = []
        for imputed in chains:
            completed = survey.but(plan=survey.plan.but(imputed=imputed))
            models.append(each.with_effects(silent if imputed.chain else session, completed))
            each = each.with_errors_of(models[0])
        return pooled_model(models, CYCLES)
