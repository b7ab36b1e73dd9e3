"""silofit as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from silofit.api import fit
from silofit_common.arrays import Floats


class FederatedRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A linear model that is fitted across sites. The parameters are the job options of the same names.

    After `fit` it has `coef_`, `intercept_`, and the whole `silofit.Model` as `model_`.
    """

    def __init__(
        self,
        strategy: str = "exact",
        *,
        loss: str = "mse",
        delta: float | str = "auto",
        l1: float = 0.0,
        l2: float = 0.0,
        scaling: str = "standard",
        fit_intercept: bool = True,
        rounds: int = 100,
        fraction: float = 1.0,
        local_epochs: int = 5,
        batch_size: int = 32,
        lr: float | str = "auto",
        mu: float | str = 0.1,
        seed: int = 0,
        backend: str = "auto",
        runtime: str = "inline",
    ) -> None:
        self.strategy, self.loss, self.delta, self.l1, self.l2 = strategy, loss, delta, l1, l2
        self.scaling, self.fit_intercept, self.rounds, self.fraction = scaling, fit_intercept, rounds, fraction
        self.local_epochs, self.batch_size, self.lr, self.mu = local_epochs, batch_size, lr, mu
        self.seed, self.backend, self.runtime = seed, backend, runtime

    def fit(self, X: Any, y: Any, sites: Any = None) -> Self:
        """`sites` names the site of each row. Without it, all rows are at one site."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        sites = np.full(len(y), "site") if sites is None else np.asarray(sites).astype(str)
        check_consistent_length(y, sites)
        names = [f"x{index}" for index in range(X.shape[1])]
        tables = {
            site: dict(zip(names, X[sites == site].T, strict=True)) | {"y": y[sites == site].astype(np.float64)}
            for site in np.unique(sites).tolist()
        }
        options, usual = self.get_params(), FederatedRegressor().get_params()
        given = {name: value for name, value in options.items() if name == "strategy" or value != usual[name]}
        self.model_ = fit(tables, "y", no_intercept=not given.pop("fit_intercept", True), **given)
        self.coef_ = np.array([self.model_.coefficients.get(name, 0.0) for name in names])
        self.intercept_ = self.model_.intercept
        return self

    def predict(self, X: Any) -> Floats:
        check_is_fitted(self)
        return np.asarray(validate_data(self, X, dtype=np.float64, reset=False) @ self.coef_ + self.intercept_)
