"""Liang and Zeger's (1986) estimating equations, in which any two rows of a cluster have the same correlation.

They are the gradient of no function, unless the loss is squared error. So `value` is only half of the generalised sum
of the squared Pearson residuals, and no search can rely on it.
"""

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.loss import Loss, SentLoss
from silofit_common.maths.grouping import sums_by
from silofit_common.maths.newton import Expansion


class Exchangeable(Likelihood):
    kind = "exchangeable"
    needs_every_row = True

    loss: SentLoss
    correlation: float = Field(default=0.0, gt=-1, lt=1)

    def row_loss(self, **extra: float) -> Loss:
        return self.loss

    def check_fits(self, plan: Plan) -> None:
        if not plan.selection.clusters_are_correlated:
            raise ValueError("these rows were not chosen for a correlation within clusters")

    def _standardised(self, block: Block, parameters: Floats) -> tuple[Floats, Floats]:
        """Return the design and the Pearson residuals, with the sign of a gradient, as if each row had variance 1."""
        eta = block.eta(parameters)
        root = np.sqrt(np.maximum(np.broadcast_to(self.loss.information(block.y, eta), eta.shape), 1e-300))
        weights = np.sqrt(block.weigh(np.ones(len(block))))
        return block.z * (weights * root)[:, None], weights * self.loss.gradient(block.y, eta) / root

    def _decorrelated(self, block: Block, values: Floats) -> Floats:
        """Multiply each cluster's rows by the inverse of its correlation matrix. They are NaN if it can have none."""
        clusters, sizes = _clusters_of(block)
        of_the_mean = 1 + (sizes - 1) * self.correlation
        shares = self.correlation / np.where(of_the_mean > 0, of_the_mean, np.nan)
        shared = (sums_by(clusters, values, len(sizes)).T * shares).T
        return np.asarray((values - shared[clusters]) / (1 - self.correlation))

    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        design, residuals = self._standardised(block, parameters)
        left = self._decorrelated(block, residuals)
        return Expansion(float(left @ residuals) / 2, left @ design, design.T @ self._decorrelated(block, design))

    def scores(self, block: Block, parameters: Floats) -> Floats:
        design, residuals = self._standardised(block, parameters)
        return np.asarray(design * self._decorrelated(block, residuals)[:, None])

    def moments(self, block: Block, parameters: Floats) -> list[float]:
        """Return the totals of the squared residuals, of their products within a cluster, and of those pairs."""
        clusters, sizes = _clusters_of(block)

        def over_the_pairs(values: Floats) -> float:
            return float(np.square(sums_by(clusters, values, len(sizes))).sum() - values @ values) / 2

        residuals = self._standardised(block, parameters)[1]
        return [float(residuals @ residuals), over_the_pairs(residuals), over_the_pairs(np.sqrt(block.counts))]


def _clusters_of(block: Block) -> tuple[Ints, Ints]:
    """Return each row's cluster, numbered from 0, and each cluster's number of rows."""
    codes = np.arange(len(block)) if block.cluster is None else block.cluster
    _, clusters, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    return clusters, sizes
