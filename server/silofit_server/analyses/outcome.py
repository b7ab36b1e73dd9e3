"""From fitted weights to the model file, in the data's own units."""

from silofit_common.design.stored import record_of
from silofit_common.names import level_order
from silofit_common.results.model import ModelFile
from silofit_server.session.method import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey, site_record


def bare_model(session: Session, survey: Survey, fit: Fit) -> ModelFile:
    """The model before it is evaluated."""
    plan, checkpoint = fit.plan, session.checkpoint
    weights = plan.unrotated(fit.weights)
    slopes = weights[plan.intercepts :] / plan.scale + 0.0
    intercepts = weights[: plan.intercepts] + plan.offset - slopes @ plan.centre
    shares = [survey.declared[site].rows / survey.rows for site in plan.sites] or [1.0] * plan.intercepts
    return ModelFile(
        target=str(plan.selection.target),
        intercept=float(intercepts @ shares),
        coefficients={term.name: slope for term, slope in zip(plan.terms, slopes.tolist(), strict=True)},
        sites={
            site: site_record(each).model_copy(update={"rounds": fit.participation.get(site, 0)})
            for site, each in sorted(survey.declared.items(), key=lambda item: level_order(item[0]))
        },
        rounds=fit.rounds,
        exchanges=session.federation.courier.exchanges,
        secure=checkpoint.secure_reason is None,
        secure_reason=checkpoint.secure_reason,
        delta=fit.loss.scale,
        link=fit.loss.link.name,
        job=session.job.model_dump(mode="json"),
        mode=session.job.mode,
        id_column=session.job.id_column,
        terms={
            term.name: record_of(term, mean, sd)
            for term, mean, sd in zip(plan.terms, plan.fill.tolist(), survey.sd.tolist(), strict=True)
        },
        levels={column: list(levels) for column, levels in plan.levels.items()},
        labels={name: label for each in survey.declared.values() for name, label in each.labels.items()},
        reference_levels=survey.references,
        derived=plan.selection.trees,
        features=survey.features,
        knots=survey.knots,
        empty_cells=survey.empty_cells,
        groups=survey.groups,
        target_mean=survey.target_mean,
        target_sd=survey.target_sd,
        site_intercepts=dict(zip(plan.sites, intercepts.tolist(), strict=True)) if plan.sites else None,
        validation=fit.validation,
        random_effects=fit.random,
    )


def record_exact_round(session: Session, survey: Survey, fit: Fit, loss: float) -> None:
    """An exact fit is one round, however many exchanges it takes."""
    chosen = fit.validation or session.job
    if session.job.penalised:
        loss += survey.penalty(fit.plan, chosen.l1, chosen.l2).value(fit.weights)
    session.setup.store.record({"round": 1, "sites": session.federation.roster, "loss": loss})
