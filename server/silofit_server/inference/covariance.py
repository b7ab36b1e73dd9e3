"""The kinds of standard errors. Each names the statistic that it needs, and turns its total into a covariance."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.losses.loss import Loss
from silofit_common.maths.whitening import Basis
from silofit_common.protocol.evaluation import OwnFit, OwnSlopes, Sandwich, Slopes
from silofit_common.protocol.request import Request, symmetric


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Pooled totals at the fitted weights."""

    rows: int
    squares: float  # of the residuals
    sums: Mapping[str, Floats]  # those of the statistics that were asked for


class Covariance(ABC):
    name: ClassVar[str]
    robust: ClassVar[bool] = True  # its tests are Wald tests

    def needs(self, plan: Plan, weights: Floats, loss: Loss) -> list[Request]:
        return []

    def needs_to_compare_sites(self, plan: Plan, weights: Floats) -> list[Request]:
        """For the test of whether the slopes differ between sites."""
        return [OwnFit(plan=plan, weights=weights)]

    def obstacle(self, loss: Loss, evidence: Evidence) -> tuple[str, str] | None:
        """Why these totals give no valid errors, and a note on it for the user."""
        return None

    @abstractmethod
    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        """The covariance of the weights of the orthonormal design."""


class Classical(Covariance):
    name = "classical"
    robust = False

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        return np.diag(np.full(basis.rank, evidence.squares / (evidence.rows - basis.rank) / evidence.rows))


class HC1(Covariance):
    name = "hc1"

    def needs(self, plan: Plan, weights: Floats, loss: Loss) -> list[Request]:
        return [Sandwich(plan=plan, weights=weights)]

    def needs_to_compare_sites(self, plan: Plan, weights: Floats) -> list[Request]:
        return [OwnSlopes(plan=plan, weights=weights)]

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        meat = basis.step.T @ symmetric(evidence.sums["sandwich"]) @ basis.step
        return np.asarray(meat / evidence.rows / (evidence.rows - basis.rank))


class HuberH1(Covariance):
    """Huber's H1 form, the default of statsmodels' RLM."""

    name = "huber"

    def needs(self, plan: Plan, weights: Floats, loss: Loss) -> list[Request]:
        return [Slopes(plan=plan, weights=weights, loss=loss)]

    def obstacle(self, loss: Loss, evidence: Evidence) -> tuple[str, str] | None:
        if evidence.sums["curvature"] and (loss.scale or 0.0) ** 2 >= 1e-12 * evidence.squares / evidence.rows:
            return None
        return (
            "δ is next to nothing beside the residuals",
            "Huber's δ is next to nothing, so this is in effect an MAE fit. If most targets are tied, give a --delta.",
        )

    def whitened(self, basis: Basis, evidence: Evidence) -> Floats:
        rows, rank = evidence.rows, basis.rank
        inside = evidence.sums["curvature"] / rows
        correction = 1 + rank / rows * (1 - inside) / inside
        variance = (correction / inside) ** 2 * evidence.sums["squared_gradient"] / (rows - rank)
        return np.diag(np.full(rank, variance / rows))


COVARIANCES: dict[str, Covariance] = {each.name: each for each in (Classical(), HC1(), HuberH1())}
