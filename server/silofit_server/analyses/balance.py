"""How the treated differ from the others in each variable of a propensity model, before and after its weights."""

from dataclasses import dataclass

import numpy as np

from silofit_common.console import Say, stay_quiet
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.design.selection import ForBalance, Selection
from silofit_common.design.terms import Level, Number, Term
from silofit_common.errors import InputError
from silofit_common.formula.status import is_level
from silofit_common.formula.tree import Expr
from silofit_common.results.exposure import BalanceTable
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import Balance
from silofit_common.statistics.exposure import ByTreatment
from silofit_common.statistics.request import Request
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import declare, opening_requests, treats_the_other_level
from silofit_server.federation.federation import Stage
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import select_model


@dataclass(frozen=True)
class CheckBalance(Procedure[BalanceTable]):
    analysis: Balance

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        return select_model(self.analysis, catalogue, stay_quiet).but(made_for=ForBalance())

    def asks(self, plan: Plan) -> list[Request]:
        return [*opening_requests(self.analysis, plan), ByTreatment(plan=plan)]

    def run(self, session: Session) -> BalanceTable:
        """Return the differences, each in the pooled sd of the two groups without weights, both before and after."""
        assert self.analysis.propensity
        selection, _ = declare(session, self)
        session.federation.stage = Stage("the balance")
        plan = self._plan(session, selection)
        is_reversed = treats_the_other_level(session)
        sums = session.federation.ask(ByTreatment(plan=plan)).sums
        total = {name: each[::-1] if is_reversed else each for name, each in sums.items()}
        rows, weights = total["totals"][:, :1], total["weighted_totals"][:, :1]
        if rows.min() < 2:
            raise InputError("These rows have no treated people, or no others, so there is nothing to weigh.")
        means = total["totals"] / rows
        variances = np.maximum(total["squares"] / rows - means**2, 0.0)
        after = total["weighted_totals"] / weights
        differences = {}
        for place, term in enumerate(plan.terms, 1):
            mean = float(total["totals"][:, place].sum() / rows.sum())
            sd = max(total["squares"][:, place].sum() / rows.sum() - mean**2, 0.0) ** 0.5
            is_share = is_binary(mean + plan.centre[place - 1], sd)
            spread = np.sqrt(np.mean(variances[:, place] * (1.0 if is_share else rows[:, 0] / (rows[:, 0] - 1))))
            if spread > 1e-9 * sd:
                before_and_after = (float(each[1, place] - each[0, place]) / spread for each in (means, after))
                differences[term.name] = tuple(before_and_after)
        return BalanceTable(
            treatment=session.earlier_model.target,
            treated=self._treated(session.earlier_model),
            estimand=self.analysis.propensity.estimand,
            rows=np.rint(rows[:, 0]).tolist(),
            effective_rows=(weights[:, 0] ** 2 / total["squared_weights"]).tolist(),
            differences=differences,
            levels={term.name: (term.column, term.level) for term in plan.terms if isinstance(term, Level)},
        )

    def _treated(self, model: ModelFile) -> Expr:
        """Return the condition that the treated meet."""
        assert self.analysis.propensity
        if (level := self.analysis.propensity.treated) is None:
            return model.event
        return is_level(self.analysis.model.formula.response.tree, level)

    def _plan(self, session: Session, selection: Selection) -> Plan:
        """Return a plan with a term for every level of a category, but for the reference of one with two."""
        model = session.earlier_model
        if model.target in model.derived:
            selection = selection.with_tree(str(selection.target), model.derived[model.target])
        levels = {name: tuple(model.levels[name]) for name in selection.categorical if name in model.levels}
        terms: list[Term] = []
        for name in selection.features:
            own = [
                each for each in levels.get(name, ()) if len(levels[name]) > 2 or each != model.reference_levels[name]
            ]
            is_number = name not in selection.categorical
            terms += [Number(column=name)] if is_number else [Level(column=name, level=each) for each in own]
        known = {name: each.mean for records in (model.features, model.terms) for name, each in records.items()}
        is_as_fitted = {name: selection.trees.get(name) == model.derived.get(name) for name in known}
        centre = [known[term.name] if is_as_fitted.get(term.name) else 0.0 for term in terms]
        return Plan.unscaled(selection, tuple(terms), levels).but(centre=np.array(centre))
