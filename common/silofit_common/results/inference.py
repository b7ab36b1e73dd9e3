"""What a model records of its standard errors, its tests and their degrees of freedom."""

import base64
import math
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from silofit_common.arrays import Floats
from silofit_common.figures import number, p_value
from silofit_common.maths.triangles import symmetric
from silofit_common.results.record import Record

MOST_PLAIN_ROWS = 256


def _pack(matrix: list[list[float]]) -> Any:
    if len(matrix) <= MOST_PLAIN_ROWS:
        return matrix
    return base64.b64encode(np.array(matrix, "<f8")[np.triu_indices(len(matrix))].tobytes()).decode()


def _unpack(stored: Any) -> list[list[float]]:
    try:
        if not isinstance(stored, str):
            matrix = np.array(stored, np.float64).reshape(len(stored), len(stored))
        else:
            matrix = symmetric(np.frombuffer(base64.b64decode(stored, validate=True), "<f8"))
    except TypeError:
        raise ValueError("is no matrix") from None
    if not np.isfinite(matrix).all():
        raise ValueError("holds a value that is not finite")
    return matrix.tolist()


Symmetric = Annotated[list[list[float]], PlainValidator(_unpack), PlainSerializer(_pack, when_used="json")]


class Freedom(Record):
    """Of any linear combination of some estimates."""

    # Satterthwaite's: how their covariance changes with one standard error of each independent mix of the variances.
    changes: list[Symmetric] = []
    most: list[float | None] = []  # for each estimate: the most that a combination with it has

    def of(self, rows: Floats, variances: Floats) -> Floats:
        """Return the degrees of freedom of each combination, given its variance."""
        found = np.full(len(rows), math.inf)
        if self.changes:
            doubt = sum(np.einsum("ij,ij->i", rows @ np.array(change), rows) ** 2 for change in self.changes)
            found = np.divide(2 * variances**2, doubt, out=found, where=np.greater(doubt, 0))
        if self.most:
            limits = np.where(rows != 0, [each or math.inf for each in self.most], math.inf)
            found = np.minimum(found, limits.min(axis=1))
        return found

    def of_a_test(self, rows: Floats, covariance: Floats) -> float:
        """Return those of the F test of several combinations with this covariance, as in R's lmerTest."""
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


class FTest(Record):
    f: float
    df: tuple[int, int]
    p: float
    robust: bool = False  # a Wald test with the fit's own covariance, instead of the classical F test

    def __str__(self) -> str:
        name = "robust Wald F" if self.robust else "F"
        p = "< 0.001" if self.p < 0.001 else f"= {p_value(self.p)}"
        return f"{name}({self.df[0]:,}, {self.df[1]:,}) = {number(self.f, 4)}, p {p}"


class Inference(Record):
    kind: str  # of covariance
    sigma: float
    about_mean: bool | None = None  # whether R² and the overall test compare with a constant, or with zero
    r2: float | None = None
    adjusted_r2: float | None = None
    overall: FTest | None = None
    slopes_differ: FTest | None = None
    vif: dict[str, float] = {}
    normal: bool = False  # tests use the normal distribution instead of t
    freedom: Freedom | None = None  # of a mixed model, whose tests each have their own degrees of freedom
    clusters: int | None = None  # then t has one degree of freedom fewer than this
    # The covariance with the intercepts taken at the terms' means. Intervals from it survive a column's large offset.
    centred_covariance: Symmetric


class CovarianceMatrix(Record):
    terms: list[str]
    matrix: Symmetric
