"""A horizontal regression: survey, fit, evaluate."""

from dataclasses import dataclass

import numpy as np

from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.losses.family import Family
from silofit_common.names import listing
from silofit_common.protocol.evaluation import Evaluate, Gradient, Pooled, Varies, far_cure
from silofit_common.protocol.request import Request, Sums
from silofit_common.protocol.training import Gram
from silofit_common.results.metrics import metrics_from
from silofit_common.results.model import INTERCEPT, GlmRecord, Histogram, ModelFile
from silofit_server.analyses.by_site import by_site_requests, heterogeneity
from silofit_server.analyses.outcome import bare_model, record_exact_round
from silofit_server.analyses.shortfall import distance_from_optimum, doubt_about_clusters, outlying_sites
from silofit_server.analyses.surveyed import Surveyed
from silofit_server.federation.federation import Stage
from silofit_server.inference.bread import curvature_requests, rebased
from silofit_server.inference.covariance import Covariance, Evidence
from silofit_server.inference.glm import check_outcome, glm_record, glm_requests, separated_terms
from silofit_server.inference.linear import add_inference
from silofit_server.session.method import Fit, Method
from silofit_server.session.session import Session
from silofit_server.survey.shapes import is_binary
from silofit_server.survey.survey import Survey

WIDEST_JUDGED = 1400  # a wider Gram matrix would not fit in the evaluation's message
HISTOGRAM_EDGES = np.linspace(-4, 4, 25)
APPROXIMATE = "these coefficients are approximate. --strategy exact gives the pooled ones, with standard errors"


@dataclass(frozen=True)
class Regression(Surveyed[ModelFile]):
    method: Method
    covariance: Covariance | None

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        outline = Fit(plan=plan, weights=np.zeros(plan.width), loss=self.loss, spread=1.0, participation={})
        return [
            *self.method.asks(plan),
            self._evaluation(None, outline, (0.0,)),
            *(by_site_requests(self.job, outline) if self.job.by_site else ()),
        ]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        if not survey.plan.terms:
            if self.job.no_intercept:
                raise InputError("No feature is left, and with --no-intercept there is nothing to fit.")
            session.note("No feature is left, so the model is only an intercept.")
        check_outcome(survey, self.loss)
        if self.loss.quadratic and is_binary(survey.target_mean, survey.target_sd):
            session.note(
                f"'{survey.plan.selection.target}' is 0 or 1, and this is least squares. For odds ratios, give "
                "--family binomial."
            )
        return self.evaluate(session, survey, self.method.fit(session, survey))

    def _evaluation(self, survey: Survey | None, fit: Fit, edges: tuple[float, ...]) -> Evaluate:
        job, plan, weights, loss, also = self.job, fit.plan, fit.weights, fit.loss, glm_requests(survey, fit)
        if job.random:  # its errors come with the fit, and the fixed part alone ranks nobody fairly
            also = also[:1]
        elif self.covariance:
            also += [*self.covariance.needs(fit), *curvature_requests(fit)]
            also += [] if job.cluster or job.site_effects else [Varies(plan=plan)]
        if self.covariance and job.site_effects and loss.quadratic:  # for the test of equal slopes
            also += self.covariance.needs_to_compare_sites(plan, weights)
        if not job.exact and loss.smooth and plan.width <= WIDEST_JUDGED:  # to judge how far the rounds have come
            curvature = curvature_requests(fit) if isinstance(loss, Family) else [Gram(plan=plan)]
            also += [Gradient(plan=plan, weights=weights, loss=loss), *curvature]
        return Evaluate(plan=plan, weights=weights, loss=loss, edges=edges, also=tuple(also))

    def _infer(self, session: Session, survey: Survey, fit: Fit, model: ModelFile, sums: Sums) -> None:
        plan, squares, separated = fit.plan, float(sums["train"][1]), separated_terms(fit)
        if separated and model.glm:
            _name_separation(model, model.glm, separated, session.note)
        if fit.random and fit.basis:
            squares = (survey.rows - fit.basis.rank) * fit.variance / (1.0 if fit.loss.quadratic else plan.mean_weight)
            sums = sums | {"information": np.zeros(0)}  # the fit's basis is already that of its information
        elif isinstance(fit.loss, Family) and fit.basis:
            squares = (
                survey.rows - fit.basis.rank if fit.loss.known_dispersion else float(sums["pearson"])
            ) / plan.mean_weight
        elif plan.selection.weights and fit.loss.quadratic:
            squares = float(sums["loss"])
        evidence = Evidence(rows=survey.rows, loss=fit.loss, squares=squares, sums=sums)
        add_inference(model, survey, fit, self.covariance, evidence, session.note, separated)
        if model.inference and (doubt := doubt_about_clusters(model, survey, sums)):
            session.note(doubt)

    def evaluate(self, session: Session, survey: Survey, fit: Fit) -> ModelFile:
        job = self.job
        session.federation.stage = Stage("the evaluation")
        edges = (HISTOGRAM_EDGES * max(fit.spread, 1e-9 * survey.target_size)).tolist()
        mean, sd = np.append(survey.plan.fill, survey.target_mean), np.append(survey.sd, survey.target_sd)
        if self.covariance and self.covariance.needs_leverage:
            for each in curvature_requests(fit):
                fit = rebased(fit, session.federation.ask(each).sums)
        request = self._evaluation(survey, fit, tuple(edges))
        total = session.federation.ask(request.but(pooled=Pooled(rows=survey.rows, mean=mean, sd=sd)), need=fit.quorum)
        for column in dict.fromkeys(name for summary in total.clear.values() for name in summary.far or ()):
            apart = listing(f"'{site}'" for site, summary in total.clear.items() if column in (summary.far or ()))
            session.note(
                f"Warning: column '{column}' at {apart} lies far from the other sites' values. {far_cure(column)}"
            )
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
        if not job.sees_updates and (warning := outlying_sites(model.sites)):
            session.note(warning)
        if isinstance(fit.loss, Family):
            model.glm = glm_record(survey, fit, fit.loss, total.sums, session.note)
        if job.exact:
            record_exact_round(session, survey, fit, float(total["loss"]) / survey.rows)
            self._infer(session, survey, rebased(fit, total.sums), model, total.sums)
            model.heterogeneity = heterogeneity(session, fit) if job.by_site else {}
            return model
        model.no_inference_reason = APPROXIMATE
        model.optimum_distance = None if job.sees_updates else distance_from_optimum(survey, fit, total.sums)
        if (
            model.metrics
            and fit.loss.quadratic
            and (model.metrics.r2 or 0) < -0.01
            and not (job.no_intercept or job.sees_updates)
        ):
            session.note(
                "The model predicts worse than the target's mean would. Try more --rounds, or --strategy exact."
            )
        return model


def _name_separation(model: ModelFile, glm: GlmRecord, terms: list[str], note: Say) -> None:
    named, cure = listing(name for name in terms if name != INTERCEPT), "Merge levels, drop a term, or add --l2 0.01."
    if glm.deviance < 1e-3:
        raise InputError(
            f"Complete separation: the outcome follows exactly from {named}, so no finite fit exists. {cure}",
            for_sites="The outcome is completely separated, so no finite fit exists.",
        )
    references = [
        f"{column}={level}"
        for column, level in model.reference_levels.items()
        if (others := {name for name, term in model.terms.items() if term.column == column and not term.built})
        and others <= set(terms)
    ]
    if INTERCEPT in terms and references:  # every other level is compared with rows that have no finite estimate
        note(
            f"Warning: separation. At the reference level {listing(references)}, the outcome is always the same. So "
            f"the coefficients of {named} have no finite estimate and get no standard error. Choose another "
            "--reference, or merge levels."
        )
    else:
        where = f"At some value of {named}" if INTERCEPT in terms else f"Where {named} applies"
        note(
            f"Warning: separation. {where}, the outcome is always the same. So that coefficient has "
            f"no finite estimate and gets no standard error. {cure}"
        )
