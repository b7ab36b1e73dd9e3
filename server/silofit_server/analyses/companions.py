"""Running the further analyses that one brings with it, and adding what they find to its result."""

import math

from silofit_common.names import listing
from silofit_common.results.loading import as_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.results.sections import Univariable
from silofit_common.spec.analyses import ExactRegression
from silofit_common.spec.companions import balance_of, subgroup_models, univariable_models
from silofit_server.analyses.balance import CheckBalance
from silofit_server.analyses.exposure import subgroups_in
from silofit_server.analyses.lookup import procedure_for
from silofit_server.session.session import Session
from silofit_server.survey.shapes import features_of

WELL_BALANCED = 0.1


def add_companions(session: Session, result: Result) -> None:
    analysis = session.job.analysis
    if analysis.propensity:
        balance = balance_of(analysis)
        result.balance = CheckBalance(balance).run(session.for_companion(balance))
        if apart := [term for term, (_, after) in result.balance.differences.items() if abs(after) > WELL_BALANCED]:
            session.note(
                f"After the weights, the groups still differ by over {WELL_BALANCED} standard deviations in "
                f"{listing(apart)}. Curves or interactions in the propensity model may mend that."
            )
    for variable, companion in subgroup_models(analysis).items():
        own_session = session.for_companion(companion)
        model = as_kind(ModelFile, procedure_for(companion).run(own_session), "A subgroup needs a model.")
        assert own_session.checkpoint.survey and companion.exposure
        names = features_of(companion.model.formula, own_session.checkpoint.survey.plan.selection)
        found = subgroups_in(model, names[companion.exposure], names[variable])
        as_kind(ModelFile, result, "A subgroup needs a model.").subgroups.append(found)
        result.labels |= model.labels
        if unknown := [each.level for each in found.effects if each.estimate is None]:
            session.note(
                f"The exposure's effect has no estimate where {found.variable} is {listing(dict.fromkeys(unknown))}: "
                "some level of the exposure has no rows there, or only one outcome."
            )
    if alone := univariable_models(analysis):
        as_kind(ModelFile, result, "A term alone needs a model.").univariable = _each_alone(session, alone)


def _each_alone(session: Session, companions: list[ExactRegression]) -> Univariable:
    found = Univariable()
    for companion in companions:
        model = as_kind(ModelFile, procedure_for(companion).run(session.for_companion(companion)), "It needs a model.")
        for line in model.coefficient_lines():
            if line.term in model.terms:
                found.estimates[line.term] = line.estimate, line.error, None if math.isinf(line.df or 0) else line.df
        found.tests |= model.tests
    return found
