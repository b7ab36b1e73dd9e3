"""Joint scoring of a vertical model. The server adds masked parts and learns no prediction."""

import numpy as np

from silofit_common.crypto.words import from_bytes
from silofit_common.errors import InputError, RunError
from silofit_common.model import ModelFile
from silofit_common.names import listing
from silofit_common.protocol.joined import Score
from silofit_common.protocol.plan import Plan, Selection, Term
from silofit_server.joined.matching import greet, match_ids
from silofit_server.session import Session


def score_jointly(session: Session, model: ModelFile) -> int:
    """Returns the number of rows that were scored."""
    federation, holder = session.federation, str(model.label_holder)
    if set(federation.roster) != model.sites.keys():
        raise InputError(
            f"The model was fitted by {listing(model.sites)}, but the parties are {listing(federation.roster)}."
        )
    greet(session, str(model.id_column), scoring=True)
    plans = {party: _plan_of(session, model, party) for party in federation.roster}
    rows = match_ids(
        session, {p: plan.selection for p, plan in plans.items()}, {p: plan.levels for p, plan in plans.items()}
    ).rows
    federation.stage = "the scoring"
    requests = {
        party: Score(
            plan=plan,
            weights=np.array([model.coefficients[t.name] for t in plan.terms]),
            unit=model.target_sd or 1.0,
            receiver=holder,
        )
        for party, plan in plans.items()
    }
    shares = federation.ask_each({party: request for party, request in requests.items() if party != holder}).clear
    try:
        others = np.sum([from_bytes(each.share, 1, rows) for each in shares.values()], axis=0, dtype=np.uint64)
    except ValueError:
        raise RunError("A party sent the wrong number of scores.") from None
    at_means = model.intercept + sum(model.coefficients[name] * term.mean for name, term in model.terms.items())
    federation.ask_each({holder: requests[holder].but(intercept=at_means, others=others.tobytes())})
    return rows


def _plan_of(session: Session, model: ModelFile, party: str) -> Plan:
    records = [term for name, term in model.terms.items() if (model.owners or {}).get(name) == party]
    columns = tuple(dict.fromkeys(term.column for term in records))
    levels = {column: tuple(model.levels[column]) for column in columns if column in model.levels}
    job = session.job
    selection = Selection(
        target=None,
        features=columns,
        categorical=tuple(levels),
        na=job.na,
        missing=job.missing,
        id_column=model.id_column,
    )
    means = np.array([term.mean for term in records])
    terms = tuple(Term(column=term.column, level=term.level) for term in records)
    return Plan.unscaled(selection, terms, levels).but(fill=means, centre=means, intercept=False)
