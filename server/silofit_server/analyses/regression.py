"""A horizontal regression: survey, fit, evaluate."""

from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.losses.loss import Loss
from silofit_common.names import listing
from silofit_common.protocol.evaluation import Evaluate, Gradient, Pooled, far_cure
from silofit_common.protocol.request import Request
from silofit_common.protocol.training import Gram
from silofit_common.results.metrics import metrics_from
from silofit_common.results.model import Histogram, ModelFile
from silofit_server.analyses.outcome import bare_model, record_exact_round
from silofit_server.analyses.shortfall import distance_from_optimum, outlying_sites
from silofit_server.analyses.surveyed import Surveyed
from silofit_server.federation.federation import Stage
from silofit_server.inference.covariance import Covariance, Evidence
from silofit_server.inference.linear import add_inference
from silofit_server.session.method import Fit, Method
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

HISTOGRAM_EDGES = np.linspace(-4, 4, 25)
APPROXIMATE = "these coefficients are approximate. --strategy exact gives the pooled ones, with standard errors"


@dataclass(frozen=True)
class Regression(Surveyed[ModelFile]):
    method: Method
    covariance: Covariance | None

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        return [*self.method.asks(plan), self._evaluation(plan, np.zeros(plan.width), self.loss, (0.0,))]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        if not survey.plan.terms:
            if self.job.no_intercept:
                raise InputError("No feature is left, and with --no-intercept there is nothing to fit.")
            session.note("No feature is left, so the model is only an intercept.")
        return self.evaluate(session, survey, self.method.fit(session, survey))

    def _evaluation(self, plan: Plan, weights: Floats, loss: Loss, edges: tuple[float, ...]) -> Evaluate:
        also = self.covariance.needs(plan, weights, loss) if self.covariance else []
        if self.covariance and self.job.site_effects and loss.quadratic:  # for the test of equal slopes
            also += self.covariance.needs_to_compare_sites(plan, weights)
        if not self.job.exact and loss.smooth:  # to judge how far the rounds have come
            also += [Gradient(plan=plan, weights=weights, loss=loss), Gram(plan=plan)]
        return Evaluate(plan=plan, weights=weights, loss=loss, edges=edges, also=tuple(also))

    def evaluate(self, session: Session, survey: Survey, fit: Fit) -> ModelFile:
        job = self.job
        session.federation.stage = Stage("the evaluation")
        edges = (HISTOGRAM_EDGES * max(fit.spread, 1e-9 * survey.target_size)).tolist()
        mean, sd = np.append(survey.plan.fill, survey.target_mean), np.append(survey.sd, survey.target_sd)
        request = self._evaluation(fit.plan, fit.weights, fit.loss, tuple(edges))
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
        if job.exact:
            record_exact_round(session, survey, fit, float(total["loss"]) / survey.rows)
            evidence = Evidence(rows=survey.rows, squares=float(total["train"][1]), sums=total.sums)
            add_inference(model, survey, fit, self.covariance, evidence, session.note)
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
