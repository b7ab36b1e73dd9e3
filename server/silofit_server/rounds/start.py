"""The coefficients that training starts from."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.design.terms import Level, Term
from silofit_common.errors import InputError
from silofit_common.names import key, level_key
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import term_of
from silofit_common.seeds import generator
from silofit_common.spec.analyses import RegressionByRounds
from silofit_server.survey.survey import Survey


def starting_coefficients(analysis: RegressionByRounds, survey: Survey, plan: Plan, model: ModelFile | None) -> Floats:
    loss = analysis.model.loss
    target = str(plan.selection.target)
    if analysis.random_start:
        size = survey.eta_size(loss) * (1.0 if loss.of_residual else 0.1)
        return survey.null_coefficients(loss, plan) + generator(analysis.seed, "start").normal(
            0, size / np.sqrt(plan.width), loss.shape_of(plan.width)
        )
    if model is None:
        return survey.null_coefficients(loss, plan)
    if loss.outcome.is_unordered or model.loss.outcome.is_unordered:
        raise InputError("--init takes no multinomial model, and a multinomial job takes only --init random.")
    if key(model.target) != key(target):
        raise InputError(f"--init predicts '{model.target}', not '{target}'.")
    if model.link != loss.link.name:
        raise InputError(f"--init has the {model.link} link, and this job has the {loss.link.name} link.")
    if plan.is_built:
        if [term_of(each) for each in model.terms.values()] != list(plan.terms):
            raise InputError(
                "With curves or interactions, the model in --init must have just this job's terms and knots."
            )
        slopes = np.array(list(model.coefficients.values()))
        intercept = model.intercept + slopes @ plan.centre - plan.target_centre
        return plan.rotated(np.concatenate([[intercept] * plan.intercepts, slopes * plan.scale]))
    theirs = {name: term_of(record) for name, record in model.terms.items()}
    effects = {_meaning(term): model.coefficients[name] for name, term in theirs.items()}
    # The two may use different reference levels, so each level is restated against this run's.
    bases = {
        name: effects.get(_meaning(Level(column=name, level=level)), 0.0) for name, level in survey.references.items()
    }
    slopes = np.array([effects.get(_meaning(term), 0.0) - bases.get(term.reads[0][0], 0.0) for term in plan.terms])
    used = {key(column) for term in plan.terms for column, _ in term.reads}
    unused = sum(
        model.coefficients[name] * model.terms[name].mean
        for name, term in theirs.items()
        if not used >= {key(column) for column, _ in term.reads}
    )
    intercept = model.intercept + unused + sum(bases.values()) + slopes @ plan.centre - plan.target_centre
    return plan.rotated(np.concatenate([[intercept] * plan.intercepts, slopes * plan.scale]))


def _meaning(term: Term) -> object:
    """What two spellings of a term have in common."""
    return term.kind, *((key(column), level and level_key(level)) for column, level in term.reads)


def doubts_about_start(survey: Survey, model: ModelFile | None) -> list[str]:
    if (
        model is None
        or not survey.plan.terms
        or set(map(key, model.columns)) & set(map(key, survey.plan.selection.sources))
    ):
        return []
    return ["Warning: the model in --init shares no feature with this job, so training starts from its mean alone."]
