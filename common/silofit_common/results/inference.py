"""What a model records of its standard errors and tests."""

from silofit_common.figures import number, p_value
from silofit_common.results.freedom import Freedom
from silofit_common.results.packed import Symmetric
from silofit_common.results.record import Record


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
