"""From a fit to its model file, in the data's own units."""

from typing import Any

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.limits import SMALLEST_CELL
from silofit_common.names import level_order
from silofit_common.results.terms import record_of
from silofit_common.spec.analyses import Fitting, ModelSpec
from silofit_common.statistics.evaluation import LevelCounts
from silofit_common.statistics.request import Request
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.outcomes import yes_or_no_levels
from silofit_server.survey.schema import schema_of
from silofit_server.survey.survey import Survey, site_record


def model_fields(session: Session, survey: Survey, fit: Fit) -> dict[str, Any]:
    """Return what every kind of model holds before it is evaluated."""
    plan = fit.plan
    coefficients = plan.unrotated(fit.coefficients)
    slopes = coefficients[plan.intercepts :] / plan.scale + 0.0
    intercepts = coefficients[: plan.intercepts] + plan.target_centre - slopes @ plan.centre
    shares = [survey.share([site]) for site in plan.sites] or [1.0] * plan.intercepts
    declared = sorted(survey.declared.items(), key=lambda item: level_order(item[0]))
    moments = zip(plan.terms, plan.fill.tolist(), survey.sd.tolist(), strict=True)
    analysis = session.job.analysis
    assert isinstance(analysis, Fitting)
    words, is_stated = yes_or_no_levels(analysis, plan.selection, survey.declared)
    return session.facts | {
        "outcome_words": words,
        "event_is_stated": is_stated,
        "target": plan.selection.target,
        "link": fit.loss.link.name,
        "intercept": float(intercepts @ shares),
        "coefficients": {term.name: slope for term, slope in zip(plan.terms, slopes.tolist(), strict=True)},
        "site_intercepts": dict(zip(plan.sites, intercepts.tolist(), strict=True)) if plan.sites else None,
        "extra_parameters": fit.own_parameters,
        "extra_errors": dict.fromkeys(fit.own_parameters),
        "delta": fit.loss.scale,
        "sites": {
            site: site_record(each).model_copy(update={"rounds": fit.participation.get(site, 0)})
            for site, each in declared
        },
        "flow": survey.flow,
        "rounds": fit.rounds,
        "exchanges": session.federation.courier.exchanges,
        "id_column": session.job.analysis.id_column,
        "terms": {term.name: record_of(term, mean, sd) for term, mean, sd in moments},
        "levels": {column: list(levels) for column, levels in plan.levels.items()},
        "labels": {name: label for each in survey.declared.values() for name, label in each.labels.items()},
        "column_schema": schema_of(plan.selection, survey.declared),
        "column_types": dict(plan.selection.types),
        "reference_levels": survey.references,
        "derived": plan.selection.trees,
        "features": survey.features,
        "knots": survey.knots,
        "empty_cells": survey.empty_cells,
        "groups": survey.groups,
        "target_mean": survey.target_mean,
        "target_sd": survey.target_sd,
        "validation": fit.cross_validation,
        "random_effects": fit.random,
    }


def record_exact_round(session: Session, model: ModelSpec, survey: Survey, fit: Fit, loss: float) -> None:
    """Record the fit in the history as one round, however many exchanges it took."""
    if model.penalised:
        chosen = fit.cross_validation or model
        loss += survey.penalty(fit.plan, chosen.l1, chosen.l2).value(fit.coefficients)
    session.setup.store.record({"round": 1, "sites": session.federation.roster, "loss": loss})


def level_count_requests(plan: Plan) -> list[Request]:
    return [LevelCounts(plan=plan)] if plan.selection.categorical else []


def level_counts(model: ModelSpec, plan: Plan, totals: Floats) -> dict[str, dict[str, tuple[int, int | None]]]:
    """Return each level's rows and events. A category has no events if a level has one or two, or all but those."""
    outcome = plan.selection.outcome
    has_events = outcome is not None and outcome.has_events and not model.formula.trials
    found: dict[str, dict[str, tuple[int, int | None]]] = {}
    totals = totals.round() if plan.selection.draw else totals
    counts = iter(totals[:, [0, 1, 2 if totals.shape[1] > 2 else 0]].tolist())  # the last is of people
    for column, levels in plan.levels.items():
        own = {level: next(counts) for level in levels}
        cells = [each for _, events, people in own.values() for each in (events, people - events)]
        is_shown = has_events and not any(0 < each < SMALLEST_CELL or each % 1 for each in cells)
        found[column] = {
            level: (round(rows), round(events) if is_shown else None) for level, (rows, events, _) in own.items()
        }
    return found


def level_people(plan: Plan, totals: Floats) -> dict[str, dict[str, int]]:
    """Return each level's people. Somebody whose level changes counts at each."""
    people = iter(totals[:, 2].tolist())
    return {column: {level: round(next(people)) for level in levels} for column, levels in plan.levels.items()}
