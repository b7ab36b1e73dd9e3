"""From fitted weights to the model file, in the data's own units."""

import numpy as np

from silofit_common.maths.metrics import metrics_from
from silofit_common.model import Histogram, ModelFile, SiteRecord, TermRecord
from silofit_common.names import level_order, listing
from silofit_common.protocol.training import Evaluate
from silofit_server.inference import Residuals, add_inference
from silofit_server.session import Fit, Session
from silofit_server.survey.survey import Survey

HISTOGRAM_EDGES = np.linspace(-4, 4, 25)


def bare_model(session: Session, survey: Survey, fit: Fit) -> ModelFile:
    """The model before it is evaluated."""
    plan, checkpoint = fit.plan, session.setup.store.checkpoint
    weights = plan.unrotated(fit.weights)
    slopes = weights[plan.intercepts :] / plan.scale + 0.0
    intercepts = weights[: plan.intercepts] + plan.offset - slopes @ plan.centre
    shares = [survey.declared[site].rows / survey.rows for site in plan.sites] or [1.0] * plan.intercepts
    return ModelFile(
        target=str(plan.selection.target),
        intercept=float(intercepts @ shares),
        coefficients={term.name: slope for term, slope in zip(plan.terms, slopes.tolist(), strict=True)},
        sites={
            site: SiteRecord(
                rows=each.rows,
                dropped=each.dropped,
                held_out=each.held_out,
                missing=each.missing,
                rounds=fit.participation.get(site, 0),
            )
            for site, each in sorted(survey.declared.items(), key=lambda item: level_order(item[0]))
        },
        rounds=fit.rounds,
        exchanges=session.federation.courier.exchanges,
        secure=checkpoint.secure_reason is None,
        secure_reason=checkpoint.secure_reason,
        delta=fit.delta,
        job=session.job.model_dump(mode="json"),
        mode=session.job.mode,
        id_column=session.job.id_column,
        terms={
            term.name: TermRecord(column=term.column, level=term.level, mean=mean, sd=sd)
            for term, mean, sd in zip(plan.terms, plan.fill.tolist(), survey.sd.tolist(), strict=True)
        },
        levels={column: list(levels) for column, levels in plan.levels.items()},
        reference_levels=survey.references,
        target_mean=survey.target_mean,
        target_sd=survey.target_sd,
        site_intercepts=dict(zip(plan.sites, intercepts.tolist(), strict=True)) if plan.sites else None,
        validation=fit.validation,
    )


def evaluated_model(session: Session, survey: Survey, fit: Fit) -> ModelFile:
    job, federation = session.job, session.federation
    federation.stage = "the evaluation"
    edges = (HISTOGRAM_EDGES * max(fit.spread, 1e-9 * survey.target_size)).tolist()
    request = Evaluate(
        plan=fit.plan,
        weights=fit.weights,
        loss=job.loss,
        delta=fit.delta or 1.0,
        thresholds=tuple(edges),
        sandwich=job.errors == "hc1",
        own_fit=job.site_effects and job.loss == "mse" and fit.basis is not None,
    )
    total = federation.ask(request, need=fit.quorum)
    if total.left_out:
        session.note(f"The error figures leave out {listing(total.left_out)}, which did not answer at the end.")
    model = bare_model(session, survey, fit)
    model.metrics, model.test_metrics = metrics_from(total["train"]), metrics_from(total["test"])
    if unscored := round(sum(survey.declared[site].held_out for site in total.sites) - total["test"][0]):
        session.note(
            f"{unscored:,} held-out rows are not in the held-out figures: too few for their site's "
            "min_rows, or with a level that training lacks."
        )
    counts = np.diff([0, *total["below"], total["train"][0]])
    model.residuals = Histogram(edges=edges, counts=np.rint(counts).astype(int).tolist())
    for site, summary in total.clear.items():
        record = model.sites[site]
        record.metrics, record.test_metrics, record.means = summary.metrics, summary.test_metrics, summary.means
    if job.exact:
        record_exact_round(session, survey, fit, float(total["loss"]) / survey.rows)
    elif model.metrics and job.loss == "mse" and (model.metrics.r2 or 0) < -0.01 and not job.no_intercept:
        session.note("The model predicts worse than the target's mean would. Try more --rounds, or --strategy exact.")
    residuals = Residuals(float(total["train"][1]), total["huber"], total["sandwich"], total["own_fit"])
    add_inference(model, job, survey, fit, residuals, session.note)
    return model


def record_exact_round(session: Session, survey: Survey, fit: Fit, loss: float) -> None:
    """An exact fit is one round, however many exchanges it takes."""
    chosen = fit.validation or session.job
    if session.job.penalised:
        loss += survey.penalty(fit.plan, chosen.l1, chosen.l2).value(fit.weights)
    session.setup.store.record({"round": 1, "sites": session.federation.roster, "loss": loss})
