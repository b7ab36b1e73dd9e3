"""A regression of sites that have the same columns: survey, fit, evaluate."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from itertools import chain

import numpy as np

from silofit_common.console import Say
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.likelihoods.loss import Family, Loss
from silofit_common.maths.triangles import upper_size
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.results.sections import GlmRecord, Histogram
from silofit_common.results.sites import SiteRecord, metrics_from
from silofit_common.statistics.evaluation import DevianceTotals, Evaluate, Pooled, far_warning
from silofit_common.statistics.performance import Ranks
from silofit_common.statistics.request import Request, Sums
from silofit_server.analyses.model_file import model_fields
from silofit_server.analyses.surveyed import Kind, Surveyed
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Total
from silofit_server.inference.ranking import ranking_of, thresholds_about, totals_request
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

HISTOGRAM_EDGES = np.linspace(-4, 4, 25)  # in typical residuals
FAR_ERROR = 4.0  # times the median site's
FEWEST_ROWS = 10  # of a site whose error is compared
OVERDISPERSED = 1.25


class Regression(Surveyed[Kind, ModelFile]):
    @abstractmethod
    def fit_requests(self, outline: Fit) -> list[Request]:
        """Return one request of each kind that `fit` makes."""

    @abstractmethod
    def fit(self, session: Session, survey: Survey) -> Fit: ...

    @abstractmethod
    def closing_requests(self, fit: Fit) -> list[Request]:
        """Return the sums that `conclude` needs. They share the evaluation's exchange."""

    @abstractmethod
    def conclude(self, session: Session, survey: Survey, fit: Fit, model: ModelFile, sums: Sums) -> None:
        """Add to the model what only this way of fitting can say."""

    @property
    def allows_for_overdispersion(self) -> bool:
        return False

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        outline = Fit.outline(plan, self.analysis.model.likelihood)
        return [*self.fit_requests(outline), *self.evaluation_requests(outline)]

    def evaluation_requests(self, outline: Fit) -> list[Request]:
        """Return one request of each kind that `evaluate` makes."""
        ranks = self._ranks(outline, 0.5)
        totals = [totals_request(ranks, np.zeros((2, len(ranks.thresholds) + 1)), 0)] if ranks else []
        return [self._evaluation(outline, 0.5, (0.0,)), *totals]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        model = self.analysis.model
        if not (survey.plan.terms or model.likelihood.has_baseline):
            if not model.intercept:
                raise InputError("No feature is left, and with --no-intercept there is nothing to fit.")
            session.note("No feature is left, so the model is only an intercept.")
        check_outcome(survey, model.loss)
        if model.loss.quadratic and is_binary(survey.target_mean, survey.target_sd):
            session.note(
                f"'{survey.plan.selection.target}' is 0 or 1, and this is least squares. For odds ratios, give "
                "--family binomial."
            )
        return self.evaluate(session, survey, self.fit(session, survey))

    def evaluate(self, session: Session, survey: Survey, fit: Fit) -> ModelFile:
        session.federation.stage = Stage("the evaluation")
        model, sums = self.measure(session, survey, fit)
        self.conclude(session, survey, fit, model, sums)
        return model

    def _ranks(self, fit: Fit, mean: float) -> Ranks | None:
        """Return the request for the AUC, if any. Beside random effects, the fixed part alone ranks nobody fairly.

        Under propensity weights, the model is of an effect, and is not meant to predict these rows.
        """
        if not fit.loss.outcome.is_yes_or_no or self.analysis.model.formula.random or self.analysis.propensity:
            return None
        return Ranks(**fit.at_loss, thresholds=thresholds_about(mean))

    def _evaluation(self, fit: Fit, mean: float, edges: tuple[float, ...]) -> Evaluate:
        deviance = DevianceTotals(**fit.at_loss, mean=mean) if fit.loss.family else None
        also = (*filter(None, [deviance, self._ranks(fit, mean)]), *self.closing_requests(fit))
        return Evaluate(**fit.at_loss, edges=edges, also=also, by_site=not self.analysis.is_companion)

    def _add_ranking(self, session: Session, survey: Survey, fit: Fit, glm: GlmRecord, total: Total) -> None:
        ranks = self._ranks(fit, survey.outcome_mean)
        if ranks is None or total["impure"]:
            return
        ask = partial(session.federation.ask, sites=total.sites)
        fewest = survey.rows * min(survey.target_mean, 1 - survey.target_mean)
        ranking = ranking_of(ask, ranks, total["ranks"], round(fewest))
        glm.auc = ranking.auc
        glm.test_auc = ranking.held_out_auc
        glm.calibration = list(ranking.calibration)

    def measure(self, session: Session, survey: Survey, fit: Fit) -> tuple[ModelFile, Sums]:
        """Return the model with its figures of fit, and the sums for `conclude`."""
        edges = (HISTOGRAM_EDGES * max(fit.spread, 1e-9 * survey.target_size)).tolist()
        pooled = Pooled(
            rows=survey.rows,
            mean=np.append(survey.plan.fill, survey.target_mean),
            sd=np.append(survey.sd, survey.target_sd),
        )
        request = self._evaluation(fit, survey.outcome_mean, tuple(edges)).but(pooled=pooled)
        total = session.federation.ask(request, need=fit.quorum)
        _note_who_differs_or_is_absent(survey, total, session.note)

        model = ModelFile(**model_fields(session, survey, fit))
        model.metrics = metrics_from(total["train"])
        model.test_metrics = metrics_from(total["test"])
        counts = np.diff([0, *total["below"], total["train"][0]])
        model.residuals = Histogram(edges=edges, counts=np.rint(counts).astype(int).tolist())
        for site, summary in total.clear.items():
            record = model.sites[site]
            record.metrics = summary.metrics
            record.test_metrics = summary.test_metrics
            record.means = summary.means
        if warning := _outlying_sites(model.sites):
            session.note(warning)
        if family := fit.loss.family:
            model.glm = glm_record(survey, fit, family, total.sums, session.note, self.allows_for_overdispersion)
            self._add_ranking(session, survey, fit, model.glm, total)
        return model, total.sums


def _note_who_differs_or_is_absent(survey: Survey, total: Total, note: Say) -> None:
    if far := {site: summary.far for site, summary in total.clear.items() if summary.far}:
        sites = listing((f"'{site}'" for site in far), 5)
        note(f"Warning: {far_warning(list(dict.fromkeys(chain(*far.values()))), f' at {sites}')}")
    if total.left_out:
        note(f"The error figures leave out {listing(total.left_out)}, which did not answer at the end.")
    held_out = sum(survey.declared[site].held_out for site in total.sites)
    if unscored := round(held_out - total["test"][0]):
        note(
            f"{unscored:,} held-out rows are not in the held-out figures: too few for their site's min_rows, or with a "
            "level that training lacks."
        )


def _outlying_sites(sites: Mapping[str, SiteRecord]) -> str | None:
    errors = {name: site.metrics.rmse for name, site in sites.items() if site.metrics and site.rows >= FEWEST_ROWS}
    usual = float(np.median(list(errors.values()))) if len(errors) > 2 else 0.0
    if not usual or not (far := [name for name, error in errors.items() if error > FAR_ERROR * usual]):
        return None
    return (
        f"Warning: at {listing(map(repr, far), 5)}, the error is over {FAR_ERROR:g} times the median site's. If the "
        "data there are right, one model does not suit all the sites. --strategy exact --by-site shows how they differ."
    )


def check_outcome(survey: Survey, loss: Loss) -> None:
    if not loss.family:
        return
    name = survey.plan.selection.target
    if not survey.target_sd:
        raise InputError(f"The outcome '{name}' is the same in every row, so there is nothing to fit.")
    with np.errstate(all="ignore"):
        eta = loss.link.to_eta(np.float64(survey.outcome_mean))
    if not np.isfinite(eta):
        raise InputError(
            f"The outcome '{name}' has a mean that the {loss.link.name} link cannot give, so there is nothing to fit."
        )


def glm_record(survey: Survey, fit: Fit, loss: Family, sums: Sums, note: Say, robust: bool) -> GlmRecord:
    plan = fit.plan
    rows = round(float(sums["train"][0]))
    weight = rows * plan.mean_weight
    rank = fit.basis.rank if fit.basis else plan.width
    record = GlmRecord(deviance=2 * float(sums["loss"]) * plan.mean_weight)
    weights = plan.selection.trees.get(plan.selection.row_weights or "")
    digits = 0 if plan.selection.draw else 6  # of the events
    has_aic = not (weights and weights.op == "*")  # the sums cannot tell a row's trials from its weight
    if fit.random:
        fit.random.criterion = record.deviance = fit.random.criterion - 2 * float(sums["saturated"])
        record.aic = record.deviance + 2 * (rank + upper_size(len(fit.random.sd))) if has_aic else None
        record.events = float(round(survey.outcome_mean * weight, digits))
        return record
    if plan.intercept and not plan.selection.has_offset:
        record.null_deviance = 2 * float(sums["null"])
    if plan.selection.propensity_weights:
        # Such weights make no likelihood, so there is no AIC. And a paper counts people's events, not their weights.
        record.events = float(round(survey.target_mean * survey.rows, digits)) if loss.known_dispersion else None
        return record
    if loss.known_dispersion:
        record.events = float(round(survey.outcome_mean * survey.rows * plan.mean_weight, digits))
    if rows > rank:
        record.dispersion = float(sums["pearson"]) / (rows - rank)
    # An outcome of 0 or 1 cannot be overdispersed. Over unequal times at risk, Pearson's figure only makes it seem so.
    counts = loss.outcome.is_count and not is_binary(survey.target_mean, survey.target_sd)
    counts = counts or bool(sums["impure"] and plan.selection.row_weights)
    if sums["impure"] and not (loss.outcome.is_yes_or_no and plan.selection.row_weights):
        advice = "" if robust else " Consider --errors hc1."
        note(f"Warning: the outcome is not a whole number in every row, so there is no AIC.{advice}")
    elif has_aic and fit.basis and record.deviance > 0:
        likelihood = loss.log_likelihood(record.deviance, float(sums["saturated"]), rows, weight)
        estimated = rank + len(fit.extra) + (0 if loss.known_dispersion else 1)
        record.aic = None if likelihood is None else 2 * (estimated - likelihood)
    if (
        counts
        and not robust
        and (record.dispersion or 0) > max(OVERDISPERSED, 1 + 3 * math.sqrt(2 / max(rows - rank, 1)))
    ):
        note(
            f"Warning: overdispersion. The outcome varies {record.dispersion:.3g} times as much as the family expects, "
            "so classical standard errors are too small. --errors hc1 allows for it."
        )
    return record
