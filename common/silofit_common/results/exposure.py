"""What a model says of its exposure, and how well propensity weights balance the treated and the others."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from silofit_common.figures import exp
from silofit_common.formula.tree import Expr
from silofit_common.results.estimates import Coefficient, Estimates, JointTest
from silofit_common.results.record import Record

DIFFERENCE, RATIO = "difference", "ratio"
Scale = Literal["plain", "log", "logit"]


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

    def of_levels(self, scale: Scale = "plain") -> list[Coefficient]:
        """Return each level's mean. Its interval is made on the `scale`, so that it holds only possible values."""
        lines = [self._line(level, np.eye(len(self.means))[place], mean) for place, (level, mean) in self._listed()]
        return [_on_the_scale(line, scale) for line in lines]

    def contrasts(self, log_base: float | None = None) -> dict[tuple[str, str], Coefficient]:
        """Return each level against the reference, by kind and level. A ratio's interval and test are its logarithm's.

        With `log_base`, the means are of logarithms to that base, and a ratio is that of the geometric means.
        """
        (_, (_, first)), *others = self._listed()
        each = np.eye(len(self.means))
        found = {}
        for place, (level, mean) in others:
            suffix = f" {level}" if len(others) > 1 else ""
            found[DIFFERENCE, level] = self._line(DIFFERENCE + suffix, each[place] - each[0], mean - first)
            if log_base:
                unit = math.log(log_base)
                logs = self._line(RATIO + suffix, unit * (each[place] - each[0]), unit * (mean - first))
            elif first > 0 and mean > 0:
                logs = self._line(RATIO + suffix, each[place] / mean - each[0] / first, math.log(mean / first))
            else:
                continue
            found[RATIO, level] = replace(as_ratio(logs), error=exp(logs.estimate) * (logs.error or 0.0))
        return found

    def _listed(self) -> list[tuple[int, tuple[str, float]]]:
        return list(enumerate(self.means.items()))

    def _line(self, name: str, gradient: np.ndarray, value: float) -> Coefficient:
        error = math.sqrt(abs(gradient @ np.array(self.covariance) @ gradient))
        return Coefficient.of(name, value, error, self.df or math.inf)


def _on_the_scale(line: Coefficient, scale: Scale) -> Coefficient:
    mean = line.estimate
    if scale == "plain" or line.high is None or not 0 < mean < (1 if scale == "logit" else math.inf):
        return line
    if scale == "log":
        factor = exp((line.high - mean) / mean)
        return replace(line, low=mean / factor, high=mean * factor)
    factor = exp((line.high - mean) / (mean * (1 - mean)))
    odds_against = (1 - mean) / mean
    return replace(line, low=1 / (1 + odds_against * factor), high=1 / (1 + odds_against / factor))


def as_ratio(line: Coefficient) -> Coefficient:
    """Return the line with its estimate and interval exponentiated. The standard error stays on the log scale."""
    low, high = (None if each is None else exp(each) for each in (line.low, line.high))
    return replace(line, estimate=exp(line.estimate), low=low, high=high)


class SubgroupEffect(Record):
    """On the scale of the coefficients."""

    level: str
    exposure: str  # the term, such as arm=new
    rows: int | None
    people: int | None = None  # if somebody has several rows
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


class PeriodEffect(Record):
    """On the scale of the coefficients."""

    start: float
    end: float | None  # the last period has none
    term: str
    events: int  # in the period
    estimate: float | None  # None if the exposure's level or its reference has no event then
    error: float | None
    df: float | None = None

    @property
    def line(self) -> Coefficient | None:
        return (
            None if self.estimate is None else Coefficient.of(self.term, self.estimate, self.error, self.df or math.inf)
        )


class Periods(Record):
    """Of the model in which the exposure has its own hazard ratio in each period."""

    exposure: str
    effects: list[PeriodEffect]
    differ: JointTest | None  # that the ratio is the same in all


class BalanceTable(Record):
    treatment: str
    treated: Expr | None = None  # the condition that the treated meet
    estimand: str
    rows: tuple[int, int]  # the untreated, and the treated
    effective_rows: tuple[float, float]
    differences: dict[str, tuple[float, float]]  # for each term, the standardised one before and after the weights
    levels: dict[str, tuple[str, str]] = {}  # the column and the level of each term that is a category's
