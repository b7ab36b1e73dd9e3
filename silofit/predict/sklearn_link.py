"""A fitted linear predictor behind a link, as the last step of a scikit-learn pipeline."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from silofit_common.arrays import Floats
from silofit_common.results.fitted import intercept_for, predict, slopes_of
from silofit_common.results.model import ModelFile


class LinkedRegression(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    def __init__(self, model: ModelFile, site: str | None = None) -> None:
        self.model = model
        self.site = site

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Take the model's coefficients, and learn nothing."""
        self.coef_ = slopes_of(self.model, self.site)
        self.intercept_ = intercept_for(self.model, self.site)
        return self

    def predict(self, X: Any) -> Floats:
        """Return the predictions, with NaN for a row that cannot be scored."""
        return predict(self.model, np.asarray(X), self.site)
