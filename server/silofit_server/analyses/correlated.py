"""A marginal model of clustered rows, by generalised estimating equations."""

from dataclasses import replace

from silofit_common.errors import InputError
from silofit_common.likelihoods.exchangeable import Exchangeable
from silofit_common.results.model import ModelFile
from silofit_common.results.sections import WorkingCorrelation
from silofit_common.statistics.evaluation import Information, Sandwich
from silofit_common.statistics.fitting import ExpandCorrelated
from silofit_common.statistics.request import Request, Sums
from silofit_server.analyses.exact import FEW_CLUSTERS, FitExactly
from silofit_server.analyses.model_file import level_count_requests
from silofit_server.inference.covariance import Covariance, OfEstimatingEquations
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.solvers.estimating_equations import with_correlation
from silofit_server.survey.survey import Survey


class FitCorrelated(FitExactly):
    @property
    def covariance(self) -> Covariance:
        return OfEstimatingEquations()

    def fit_requests(self, outline: Fit) -> list[Request]:
        return [*super().fit_requests(outline), ExpandCorrelated(**_correlated(outline).at_likelihood)]

    def fit(self, session: Session, survey: Survey) -> Fit:
        independent = super().fit(session, survey)
        if independent.separated:
            raise InputError(
                "There is separation, so some coefficient has no finite estimate, and GEE has no solution. Merge "
                "levels, or drop a term. Without --correlation, the result names that coefficient.",
                for_sites="There is separation, so GEE has no solution.",
            )
        return with_correlation(session.federation.ask, independent)

    def closing_requests(self, fit: Fit) -> list[Request]:
        at_the_fit = _correlated(fit).at_likelihood
        return [*level_count_requests(fit.plan), Sandwich(**at_the_fit, clusters="column"), Information(**at_the_fit)]

    def conclude(self, session: Session, survey: Survey, fit: Fit, model: ModelFile, sums: Sums) -> None:
        """Its tests are z tests, so the standard errors are not told the number of clusters."""
        assert isinstance(fit.likelihood, Exchangeable)
        clusters = round(float(sums["clusters"][0]))
        if clusters < 2:
            raise InputError("All rows are in one cluster, so GEE has no standard errors.")
        if clusters < FEW_CLUSTERS:
            session.note(f"There are only {clusters} clusters, so the errors of GEE may be too small.")
        unit = fit.loss.steepest if fit.loss.quadratic else 1.0  # as the sites halve the scores of squared error
        others = {name: each for name, each in sums.items() if name != "clusters"}
        super().conclude(session, survey, fit, model, others | {"information": sums["information"] / unit})
        model.gee = WorkingCorrelation(correlation=fit.likelihood.correlation, scale=fit.variance, clusters=clusters)
        if model.glm:
            model.glm.aic = None


def _correlated(fit: Fit) -> Fit:
    """Return the fit as it is, or give an outline the likelihood that its fit will have."""
    return fit if isinstance(fit.likelihood, Exchangeable) else replace(fit, likelihood=Exchangeable(loss=fit.loss))
