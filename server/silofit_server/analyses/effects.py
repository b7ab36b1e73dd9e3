"""Standardised means and risks: the model's predictions for the pooled rows, at each level of the exposure."""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.likelihoods.links import LOG_HAZARD
from silofit_common.limits import MAX_EXPOSURE_LEVELS
from silofit_common.results.effects import Effects
from silofit_common.results.fitted import why_no_intervals
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.effects import Standardise
from silofit_server.federation.federation import Stage
from silofit_server.session.session import Session
from silofit_server.survey.shapes import features_of, formula_of
from silofit_server.survey.survey import Survey


def exposure_feature(analysis: ExactRegression, plan: Plan) -> str:
    assert analysis.exposure
    return features_of(formula_of(analysis, plan.selection), plan.selection)[analysis.exposure]


def standardise_request(analysis: ExactRegression, plan: Plan, levels: tuple[str, ...] = ("0", "1")) -> Standardise:
    link = LOG_HAZARD if analysis.at else analysis.model.loss.link
    feature = exposure_feature(analysis, plan)
    return Standardise(plan=plan, coefficients=np.zeros(plan.width), link=link.name, exposure=feature, levels=levels)


def exposure_levels(model: ModelFile, feature: str) -> tuple[str, ...]:
    """The reference level first."""
    if feature in model.levels:
        reference = model.reference_levels[feature]
        levels = reference, *(each for each in model.levels[feature] if each != reference)
        if len(levels) > MAX_EXPOSURE_LEVELS:
            raise InputError(f"An exposure may have {MAX_EXPOSURE_LEVELS} levels, and '{feature}' has {len(levels)}.")
        return levels
    term = model.terms.get(feature)
    if term is None or not is_binary(term.mean, term.sd):
        raise InputError(
            f"The exposure '{feature}' must be a category with two levels or more, or be 0 and 1. Write "
            f"factor({feature}), or cut a number, as in I({feature} > 5)."
        )
    return "0", "1"


def effects_of(analysis: ExactRegression, session: Session, survey: Survey, model: ModelFile) -> Effects | None:
    """The errors are the delta method's. They take the rows' other features as given."""
    feature = exposure_feature(analysis, survey.plan)
    levels = exposure_levels(model, feature)
    reason = why_no_intervals(model)
    if any(model.standard_errors[name] is None for name in model.terms_of(feature) if model.standard_errors):
        reason = "a coefficient of the exposure cannot be estimated"
    if reason or model.inference is None:
        session.note(f"There are no standardised effects: {reason}.")
        return None
    session.federation.stage = Stage("the effects")
    centre = survey.plan.fill if survey.plan.intercept else 0 * survey.plan.fill
    plan = survey.plan.but(centre=centre, scale=np.ones(len(centre)), target_centre=0.0)
    to_coefficients = model.centred_coefficients(analysis.at)
    coefficients: Floats = to_coefficients @ (model.centred_values if plan.intercept else model.estimates.values)
    total = session.federation.ask(standardise_request(analysis, plan, levels).but(coefficients=coefficients))
    gradients = total["gradients"] @ to_coefficients / total["weight"]
    return Effects(
        exposure=feature,
        means=dict(zip(levels, (total["means"] / total["weight"]).tolist(), strict=True)),
        covariance=(gradients @ np.array(model.inference.centred_covariance) @ gradients.T).tolist(),
        df=None if math.isinf(model.test_df) else model.test_df,
        at=analysis.at,
    )
