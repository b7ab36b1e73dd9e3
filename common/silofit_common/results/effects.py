"""What a model says of its exposure, and how well propensity weights balance the treated and the others."""

import math
from dataclasses import replace

import numpy as np

from silofit_common.figures import exp
from silofit_common.results.estimates import Coefficient, Estimates, JointTest
from silofit_common.results.record import Record

DIFFERENCE, RATIO = "difference", "ratio"


class Effects(Record):
    """The mean outcome of the pooled rows if everybody had each level of the exposure. The reference level is first."""

    exposure: str
    means: dict[str, float]
    covariance: list[list[float]]
    df: float | None = None  # of its t intervals. None is for normal ones
    at: float | None = None  # the time of a risk

    @property
    def estimates(self) -> Estimates:
        values = np.array(list(self.means.values()))
        return Estimates(list(self.means), values, np.array(self.covariance), self.df or math.inf)

    def of_levels(self) -> list[Coefficient]:
        return [self._line(level, np.eye(len(self.means))[place], mean) for place, (level, mean) in self._listed()]

    def contrasts(self) -> dict[tuple[str, str], Coefficient]:
        """By kind and level: each against the reference. A ratio's interval and test are those of its logarithm."""
        (_, (_, first)), *others = self._listed()
        each = np.eye(len(self.means))
        found = {}
        for place, (level, mean) in others:
            suffix = f" {level}" if len(others) > 1 else ""
            found[DIFFERENCE, level] = self._line(DIFFERENCE + suffix, each[place] - each[0], mean - first)
            if first > 0 and mean > 0:
                logs = self._line(RATIO + suffix, each[place] / mean - each[0] / first, math.log(mean / first))
                found[RATIO, level] = replace(as_ratio(logs), error=mean / first * (logs.error or 0.0))
        return found

    def _listed(self) -> list[tuple[int, tuple[str, float]]]:
        return list(enumerate(self.means.items()))

    def _line(self, name: str, gradient: np.ndarray, value: float) -> Coefficient:
        error = math.sqrt(abs(gradient @ np.array(self.covariance) @ gradient))
        return Coefficient.of(name, value, error, self.df or math.inf)


def as_ratio(line: Coefficient) -> Coefficient:
    """From the scale of the logarithm. The standard error stays on it."""
    low, high = (None if each is None else exp(each) for each in (line.low, line.high))
    return replace(line, estimate=exp(line.estimate), low=low, high=high)


class SubgroupEffect(Record):
    """On the scale of the coefficients."""

    level: str
    exposure: str  # the term, such as arm=new
    rows: int | None
    events: int | None
    estimate: float | None  # None if the subgroup lacks a level of the exposure, or has no events at one
    error: float | None
    df: float | None = None

    @property
    def line(self) -> Coefficient | None:
        return (
            None
            if self.estimate is None
            else Coefficient.of(self.level, self.estimate, self.error, self.df or math.inf)
        )


class Subgroups(Record):
    """Of one variable, from the model with its interaction with the exposure."""

    variable: str
    effects: list[SubgroupEffect]
    interaction: JointTest | None


class BalanceTable(Record):
    treatment: str
    estimand: str
    rows: tuple[int, int]  # the untreated, and the treated
    effective_rows: tuple[float, float]
    differences: dict[str, tuple[float, float]]  # for each term, the standardised one before and after the weights
    levels: dict[str, tuple[str, str]] = {}  # the column and the level of each term that is a category's
