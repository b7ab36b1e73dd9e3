"""Models whose intercept gives way to a baseline: a hazard over time, or the thresholds between ordered levels."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.results.model import ModelFile


class BaselineModel(ModelFile):
    """`intercept` only centres the terms, so that a fitted value is a ratio to a row with the pooled means."""

    gives_only_ratios = True

    baseline: list[float] = []  # for that row. `centred_covariance` is of these, and then of the coefficients
    log_likelihood: float

    @property
    def has_intercept(self) -> bool:
        return False

    @property
    def predicted_link(self) -> str:
        return "log"

    @property
    def fitted_value(self) -> str:
        return f"{self.loss.ratio} to a row with every term at its pooled mean"

    def centred_rows(self, terms: Floats, intercepts: Sequence[float]) -> Floats:
        return np.hstack([np.zeros((len(terms), len(self.baseline))), terms - self.term_means])

    @property
    def centred_values(self) -> Floats:
        return np.array([*self.baseline, *self.coefficients.values()])

    @property
    def centred_covariance(self) -> Floats:
        assert self.inference
        return np.array(self.inference.centred_covariance).reshape((len(self.centred_values),) * 2)

    def with_centred_values(self, values: Floats) -> Self:
        baseline, slopes = np.split(values, [len(values) - len(self.terms)])
        return self.model_copy(update={"baseline": baseline.tolist(), "intercept": -float(slopes @ self.term_means)})
