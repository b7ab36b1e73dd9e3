"""Joint scoring of a vertical model. The server adds masked parts and learns no prediction."""

from dataclasses import dataclass

import numpy as np

from silofit_common.console import Say
from silofit_common.crypto.words import from_bytes
from silofit_common.design.plan import Plan
from silofit_common.design.selection import ForJoin, Selection
from silofit_common.errors import InputError, RunError
from silofit_common.names import listing
from silofit_common.results.other_models import VerticalModel
from silofit_common.results.stored_design import plan_of
from silofit_common.spec.job import Job
from silofit_common.statistics.joined import Score
from silofit_common.statistics.request import Request
from silofit_server.analyses.procedure import Procedure
from silofit_server.federation.federation import Stage
from silofit_server.federation.matching import greet, match_ids, matching_requests
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue


@dataclass(frozen=True)
class Scoring(Procedure[int]):
    """The result is the number of rows that were scored."""

    model: VerticalModel

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        [party] = catalogue.sites
        return self._plan_of(party).selection

    def _plan_of(self, party: str) -> Plan:
        plan = plan_of(self.model, {name for name, owner in self.model.owners.items() if owner == party})
        options = self.model.options
        join = ForJoin(id_column=str(Job.of(options).analysis.id_of(party)), match_ids=options.match_ids)
        return plan.but(selection=plan.selection.but(made_for=join), centre=plan.fill)

    def asks(self, plan: Plan) -> list[Request]:
        return [*matching_requests(plan.selection), Score(plan=plan, coefficients=np.zeros(0), unit=1.0, receiver="")]

    def run(self, session: Session) -> int:
        federation = session.federation
        model = self.model
        holder = self.model.label_holder
        if set(federation.roster) != model.sites.keys():
            raise InputError(
                f"The model was fitted by {listing(model.sites)}, but the parties are {listing(federation.roster)}."
            )
        greet(federation, session.job, scoring=True)
        plans = {party: self._plan_of(party) for party in federation.roster}
        selections = {party: plan.selection for party, plan in plans.items()}
        levels = {party: plan.levels for party, plan in plans.items()}
        rows = match_ids(federation, selections, levels, to_score=True).rows
        federation.stage = Stage("the scoring")
        requests = {
            party: Score(
                plan=plan,
                coefficients=np.array([model.coefficients[t.name] for t in plan.terms]),
                unit=model.target_sd or 1.0,
                receiver=holder,
            )
            for party, plan in plans.items()
        }
        shares = federation.ask_each({party: request for party, request in requests.items() if party != holder}).clear
        try:
            total = np.sum([from_bytes(each.share, 1, rows) for each in shares.values()], axis=0, dtype=np.uint64)
        except ValueError:
            raise RunError("A party sent the wrong number of scores.") from None
        at_means = model.intercept + sum(model.coefficients[name] * term.mean for name, term in model.terms.items())
        federation.ask_each({holder: requests[holder].but(intercept=at_means, others=total.tobytes())})
        return rows
