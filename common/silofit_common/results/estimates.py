"""Estimates with their covariance. Tests, intervals and Rubin's rules need nothing else of a model."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.results.inference import Freedom
from silofit_common.results.record import Record


class JointTest(Record):
    """A Wald test: F with two degrees of freedom, or χ² with one."""

    statistic: float
    df: list[int | float]
    p: float


@dataclass(frozen=True)
class Estimates:
    names: list[str]
    values: Floats
    covariance: Floats
    df: float  # of t and F tests. It is infinite for z and χ² tests
    unsure: frozenset[str] = frozenset()  # those without a valid standard error
    freedom: Freedom | None = None  # if each has its own degrees of freedom, in place of `df`
    rows: Floats | None = None  # each as a combination of those that `freedom` is about, if they are not those

    @property
    def _rows(self) -> Floats:
        return np.eye(len(self.names)) if self.rows is None else self.rows

    @property
    def each_df(self) -> dict[str, float]:
        if self.freedom is None:
            return dict.fromkeys(self.names, self.df)
        return dict(zip(self.names, self.freedom.of(self._rows, np.diag(self.covariance)).tolist(), strict=True))

    @property
    def errors(self) -> dict[str, float | None]:
        sizes = np.sqrt(np.abs(np.diag(self.covariance))).tolist()
        return {name: None if name in self.unsure else size for name, size in zip(self.names, sizes, strict=True)}

    def combined(self, rows: Floats) -> "Estimates":
        """Return linear combinations of them, one for each row of the matrix."""
        names = [f"combination {place}" for place in range(len(rows))]
        covariance = rows @ self.covariance @ rows.T
        return Estimates(names, rows @ self.values, covariance, self.df, freedom=self.freedom, rows=rows @ self._rows)

    def only(self, names: Collection[str]) -> "Estimates":
        """Return the estimates of these names that have a standard error."""
        places = [place for place, name in enumerate(self.names) if name in names and name not in self.unsure]
        kept = [self.names[place] for place in places]
        covariance = self.covariance[np.ix_(places, places)]
        return Estimates(kept, self.values[places], covariance, self.df, freedom=self.freedom, rows=self._rows[places])

    def test(self, expected: Floats | float = 0.0) -> JointTest | None:
        """Return Wald's test that they all have the expected values.

        There is none if the covariance has too low a rank, as with fewer clusters than terms.
        """
        from scipy.special import chdtrc, fdtrc

        sizes = np.sqrt(np.abs(np.diag(self.covariance)))
        count = len(self.values)
        if not count or not sizes.all():
            return None
        values, vectors = np.linalg.eigh(self.covariance / np.outer(sizes, sizes))
        if values[0] <= 1e-13 * values[-1] or count > self.df:
            return None
        statistic = float(((self.values - expected) / sizes @ vectors) ** 2 @ (1 / values))
        df = self.freedom.of_a_test(self._rows, self.covariance) if self.freedom else self.df
        if math.isinf(df):
            return JointTest(statistic=statistic, df=[count], p=float(chdtrc(count, statistic)))
        f = statistic / count
        return JointTest(statistic=f, df=[count, int(df) if df == int(df) else df], p=float(fdtrc(count, df, f)))

    def tests_of(self, groups: Mapping[str, Collection[str]]) -> dict[str, JointTest]:
        """Test that each group of estimates is zero, for the groups that can be tested."""
        tests = {label: self.only(names).test() for label, names in groups.items()}
        return {label: test for label, test in tests.items() if test}


@dataclass(frozen=True)
class Coefficient:
    """One line of a coefficient table."""

    term: str
    estimate: float
    error: float | None = None
    t: float | None = None
    p: float | None = None
    low: float | None = None  # of the interval
    high: float | None = None
    df: float | None = None

    @classmethod
    def of(cls, term: str, estimate: float, error: float | None, df: float, level: float = 0.95) -> Self:
        if error is None:
            return cls(term, estimate)
        from scipy.special import stdtr, stdtrit

        reach = float(stdtrit(df, (1 + level) / 2)) * error
        t = estimate / error if error else None
        p = None if t is None else 2 * float(stdtr(df, -abs(t)))
        return cls(term, estimate, error, t, p, estimate - reach, estimate + reach, df)
