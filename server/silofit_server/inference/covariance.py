"""The kinds of standard errors. Each names the statistic that it needs, and turns its total into a covariance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, cast

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.residuals import Quantile
from silofit_common.maths.triangles import symmetric
from silofit_common.maths.whitening import Basis
from silofit_common.statistics.evaluation import OwnFit, OwnSlopes, Sandwich, Slopes
from silofit_common.statistics.request import Request
from silofit_server.session.fit import Fit


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Pooled totals at the fitted weights."""

    rows: int
    loss: Loss
    squares: float  # of the weighted residuals. For a family, the dispersion times the degrees of freedom
    sums: Mapping[str, Floats]  # those of the statistics that were asked for


class Covariance(ABC):
    name: ClassVar[str]
    robust: ClassVar[bool] = True  # its tests are Wald tests
    is_clustered: ClassVar[bool] = False
    is_normal: ClassVar[bool] = False  # its tests are z tests, whatever the loss
    needs_leverage: ClassVar[bool] = False  # so the fit's basis must be that of its final weights

    def needs(self, fit: Fit) -> list[Request]:
        return []

    def needs_to_compare_sites(self, plan: Plan, coefficients: Floats) -> list[Request]:
        """Return the requests for the test of whether the slopes differ between sites."""
        return [OwnFit(plan=plan, coefficients=coefficients)]

    def obstacle(self, loss: Loss, evidence: Evidence) -> tuple[str, str] | None:
        """Return why these totals give no valid errors, and a note on it for the user."""
        return None

    @abstractmethod
    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        """Return the covariance of the weights of the orthonormal design."""


class Classical(Covariance):
    name = "classical"
    robust = False

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        return np.diag(np.full(basis.rank, evidence.squares / (evidence.rows - basis.rank) / evidence.rows))


class HC1(Covariance):
    name = "hc1"

    def needs(self, fit: Fit) -> list[Request]:
        return [Sandwich(**fit.at_likelihood)]

    def needs_to_compare_sites(self, plan: Plan, coefficients: Floats) -> list[Request]:
        return [] if plan.selection.row_weights else [OwnSlopes(plan=plan, coefficients=coefficients)]

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        return _meat(basis, evidence.sums["sandwich"]) / evidence.rows / (evidence.rows - basis.rank)


class HC3(HC1):
    name = "hc3"
    needs_leverage = True

    def needs(self, fit: Fit) -> list[Request]:
        hat = fit.basis.step / math.sqrt(fit.rows) if fit.basis else np.eye(fit.plan.width)
        return [Sandwich(**fit.at_likelihood, hat=hat)]

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        return _meat(basis, evidence.sums["sandwich"]) / evidence.rows**2


class Clustered(Covariance):
    """With Stata's small-sample factor, CR1."""

    name = "cluster"
    is_clustered = True

    def needs(self, fit: Fit) -> list[Request]:
        clusters: Literal["column", "site"] = "column" if fit.plan.selection.cluster else "site"
        return [Sandwich(**fit.at_likelihood, clusters=clusters)]

    def needs_to_compare_sites(self, plan: Plan, coefficients: Floats) -> list[Request]:
        return []

    def obstacle(self, loss: Loss, evidence: Evidence) -> tuple[str, str] | None:
        return (
            None if evidence.sums["clusters"][0] > 1 else ("there is only one cluster", "All rows are in one cluster.")
        )

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        rows = evidence.rows
        clusters = float(evidence.sums["clusters"][0])
        factor = clusters / (clusters - 1) * (rows - 1) / (rows - basis.rank)
        return _meat(basis, evidence.sums["sandwich"]) * factor / rows**2


class Robust(HC1):
    """With no small-sample factor, as in R's coxph."""

    name = "robust"

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        return _meat(basis, evidence.sums["sandwich"]) / evidence.rows**2


class ClusterRobust(Clustered):
    name = "cluster-robust"

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        return Robust().whitened(basis, evidence)


class OfEstimatingEquations(Robust):
    """Liang and Zeger's sandwich over the clusters, with z tests, as in R's geeglm."""

    name = "gee"
    is_normal = True


class QuantileErrors(Covariance):
    """The sandwich of Hendricks and Koenker, which is `se = "nid"` in R's quantreg."""

    name = "quantile"

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        loss = cast(Quantile, evidence.loss)  # the only loss that names these errors
        return _meat(basis, evidence.sums["spread"]) * loss.share * (1 - loss.share) / evidence.rows**2


def _meat(basis: Basis, triangle: Floats) -> Floats:
    return basis.step.T @ symmetric(triangle) @ basis.step


class HuberH1(Covariance):
    """Huber's H1 form, the default of statsmodels' RLM."""

    name = "huber"

    def needs(self, fit: Fit) -> list[Request]:
        return [Slopes(**fit.at_loss)]

    def obstacle(self, loss: Loss, evidence: Evidence) -> tuple[str, str] | None:
        if evidence.sums["curvature"] and (loss.scale or 0.0) ** 2 >= 1e-12 * evidence.squares / evidence.rows:
            return None
        return (
            "δ is next to nothing beside the residuals",
            "Huber's δ is next to nothing, so this is in effect an MAE fit. If most targets are tied, give a --delta.",
        )

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        rows = evidence.rows
        rank = basis.rank
        inside = evidence.sums["curvature"] / rows
        correction = 1 + rank / rows * (1 - inside) / inside
        variance = (correction / inside) ** 2 * evidence.sums["squared_gradient"] / (rows - rank)
        return np.diag(np.full(rank, variance / rows))


COVARIANCES: dict[str, Covariance] = {
    each.name: each for each in (Classical(), HC1(), HC3(), Clustered(), HuberH1(), QuantileErrors())
}
# What the same names stand for in a model with a baseline.
BESIDE_A_BASELINE = COVARIANCES | {"hc1": Robust(), "cluster": ClusterRobust()}
