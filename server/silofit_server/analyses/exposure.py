"""What a model says of its exposure: the standardised mean or risk at each level, and the effect in each subgroup."""

import math
from dataclasses import replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.likelihoods.links import LOG_HAZARD
from silofit_common.likelihoods.over_time import FittedHazard
from silofit_common.limits import MAX_EXPOSURE_LEVELS
from silofit_common.results.exposure import Effects, SubgroupEffect, Subgroups
from silofit_common.results.fitted import why_no_intervals
from silofit_common.results.model import ModelFile
from silofit_common.results.survival import FlexibleModel
from silofit_common.results.terms import term_of
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.exposure import Standardise, StandardiseOverTime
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
    """Return the exposure's levels, the reference first."""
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


def over_time_request(
    analysis: ExactRegression, plan: Plan, levels: tuple[str, ...] = ("0", "1")
) -> StandardiseOverTime:
    hazard = FittedHazard(
        knots=(1.0, math.e), values=np.append([0.0, 1.0], np.zeros(len(plan.sites) + len(plan.terms)))
    )
    feature = exposure_feature(analysis, plan)
    return StandardiseOverTime(plan=plan, hazards=(hazard,), at=analysis.at or 1.0, exposure=feature, levels=levels)


def _can_standardise(session: Session, model: ModelFile, feature: str) -> bool:
    exposure_levels(model, feature)  # for its errors
    reason = why_no_intervals(model)
    if any(model.standard_errors[name] is None for name in model.terms_of(feature) if model.standard_errors):
        reason = "a coefficient of the exposure cannot be estimated"
    if reason:
        session.note(f"There are no standardised effects: {reason}.")
    return not reason


def _centred(plan: Plan) -> Plan:
    """Return the plan that goes with a model's `centred_values`."""
    centre = plan.fill if plan.intercept else 0 * plan.fill
    return plan.but(centre=centre, scale=np.ones(len(centre)), target_centre=0.0)


def add_effects_over_time(analysis: ExactRegression, session: Session, survey: Survey, model: FlexibleModel) -> None:
    """Give a flexible model its standardised risks or cumulative incidence, and its restricted means."""
    feature = exposure_feature(analysis, survey.plan)
    if not all(_can_standardise(session, each, feature) for each in model.of_each_cause):
        return
    session.federation.stage = Stage("the effects")
    levels = exposure_levels(model, feature)
    hazards = tuple(each.hazard() for each in model.of_each_cause)
    total = session.federation.ask(over_time_request(analysis, _centred(survey.plan), levels).but(hazards=hazards))
    incidence, model.restricted_means = (
        Effects(
            exposure=feature,
            means=dict(zip(levels, means.tolist(), strict=True)),
            covariance=(gradients @ model.covariance_of_the_causes @ gradients.T).tolist(),
            df=None if math.isinf(model.test_df) else model.test_df,
            at=analysis.at,
        )
        for means, gradients in zip(total["means"] / total["weight"], total["gradients"] / total["weight"], strict=True)
    )
    model.effects = incidence if model.competing else effects_of(analysis, session, survey, model)


def effects_of(analysis: ExactRegression, session: Session, survey: Survey, model: ModelFile) -> Effects | None:
    """Return the standardised means. Their errors are the delta method's, and take the other features as given."""
    feature = exposure_feature(analysis, survey.plan)
    if not _can_standardise(session, model, feature):
        return None
    assert model.inference
    session.federation.stage = Stage("the effects")
    levels = exposure_levels(model, feature)
    plan = _centred(survey.plan)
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


def subgroups_in(model: ModelFile, exposure: str, variable: str) -> Subgroups:
    """Return the exposure's effect at each level of the variable, from the model in which the two interact."""
    levels = model.levels.get(variable, [])
    if not 2 <= len(levels) <= MAX_EXPOSURE_LEVELS:
        raise InputError(
            f"A subgroup has 2 to {MAX_EXPOSURE_LEVELS} levels, and '{variable}' has {len(levels) or 1}. "
            f"Cut a number, as in I({variable} > 65)."
        )
    reference, *others = exposure_levels(model, exposure)
    estimates = model.estimates
    own_terms = model.terms_of(exposure)
    empty = _empty_cells(model, exposure, variable)

    def row(of_exposure: str, level: str) -> np.ndarray:
        """Return the exposure's terms, for somebody with these two levels."""

        def value(name: str) -> float:
            reads = dict(term_of(model.terms[name]).reads)
            return float((reads[exposure] or "1") == of_exposure and reads.get(variable, level) == level)

        return np.array([value(name) if name in own_terms else 0.0 for name in estimates.names])

    effects = []
    errors = np.sqrt(np.abs(np.diag(estimates.covariance)))
    is_aliased = np.isin(estimates.names, list(estimates.unsure)) & (estimates.values == 0)
    is_separated = np.isin(estimates.names, list(estimates.unsure)) & ~is_aliased
    # An empty cell makes a term follow from the rest, and leaves the other cells' contrasts as they are.
    has_unexplained_alias = is_aliased[np.isin(estimates.names, own_terms)].any() and not empty
    every_term = replace(estimates, unsure=frozenset())
    for other in others:
        for level in levels:
            contrast = row(other, level) - row(reference, level)
            found = every_term.combined(contrast[None])
            [error], [df] = found.errors.values(), found.each_df.values()
            # Terms with no finite estimate can cancel. And a robust error is 0 where each cell has one row.
            is_finite = (error or 0.0) < 0.01 * errors[is_separated & (contrast != 0)].min(initial=np.inf)
            has_spread = (error or 0.0) > 1e-6 * errors[~is_separated & (contrast != 0)].max(initial=0.0)
            has_rows = empty.isdisjoint({(other, level), (reference, level)})
            is_known = has_rows and is_finite and has_spread and not has_unexplained_alias
            rows, events = model.level_counts.get(variable, {}).get(level, (None, None))
            effects.append(
                SubgroupEffect(
                    level=level,
                    exposure=f"{exposure}={other}" if exposure in model.levels else exposure,
                    rows=rows,
                    people=model.level_people.get(variable, {}).get(level),
                    events=events,
                    estimate=float(found.values[0]) if is_known else None,
                    error=error if is_known else None,
                    df=None if math.isinf(df) else df,
                )
            )
    interaction = model.terms_of(exposure, variable)
    is_testable = not (has_unexplained_alias or is_separated[np.isin(estimates.names, interaction)].any())
    test = estimates.only(interaction).test() if is_testable else None
    return Subgroups(variable=variable, effects=effects, interaction=test)


def _empty_cells(model: ModelFile, exposure: str, variable: str) -> set[tuple[str, str]]:
    """Return the pairs of a level of the exposure and one of the variable that no row has.

    A term's mean is the share of the rows in its cell. The cells of the reference levels follow from the margins.
    """
    exposures = exposure_levels(model, exposure)
    shares = {frozenset(term_of(record).reads): record.mean for record in model.terms.values()}
    counts = model.level_counts[variable]
    table = np.zeros((len(exposures), len(counts)))
    reference = list(counts).index(model.reference_levels[variable])
    for line, level in zip(table[1:], exposures[1:], strict=True):
        read = exposure, level if exposure in model.levels else None
        line[:] = [model.rows * shares.get(frozenset([read, (variable, each)]), 0.0) for each in counts]
        if frozenset([read]) in shares:
            line[reference] = model.rows * shares[frozenset([read])] - line.sum()
    table[0] = [rows for rows, _ in counts.values()] - table.sum(axis=0)
    return {(exposures[line], list(counts)[place]) for line, place in np.argwhere(np.abs(table) < 1e-6).tolist()}
