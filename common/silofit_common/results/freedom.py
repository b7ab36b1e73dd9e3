"""Degrees of freedom that differ from one estimate to the next, as those of a mixed model do."""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.results.packed import Symmetric
from silofit_common.results.record import Record


class Freedom(Record):
    """Of any linear combination of some estimates."""

    # Satterthwaite's: how their covariance changes with one standard error of each independent mix of the variances.
    changes: list[Symmetric] = []
    most: list[float | None] = []  # for each estimate: the most that a combination with it has

    def of(self, rows: Floats, variances: Floats) -> Floats:
        """For each combination, given its variance."""
        found = np.full(len(rows), math.inf)
        if self.changes:
            doubt = sum(np.einsum("ij,ij->i", rows @ np.array(change), rows) ** 2 for change in self.changes)
            found = np.divide(2 * variances**2, doubt, out=found, where=np.greater(doubt, 0))
        if self.most:
            limits = np.where(rows != 0, [each or math.inf for each in self.most], math.inf)
            found = np.minimum(found, limits.min(axis=1))
        return found

    def of_a_test(self, rows: Floats, covariance: Floats) -> float:
        """For the F test of several combinations with this covariance, as in R's lmerTest."""
        variances, directions = np.linalg.eigh(covariance)
        each = self.of(directions.T @ rows, variances)
        if not self.changes or np.allclose(each, each[0], rtol=0, atol=1e-8):
            return float(each.min())
        if each.min() <= 2:
            return 2.0
        expected = float((1 + 2 / (each - 2)).sum())
        return 2 * expected / (expected - len(each))


def spelled_df(df: float) -> str:
    if math.isinf(df):
        return "∞"
    return f"{df:.0f}" if df >= 100 or df == int(df) else f"{df:.1f}"
