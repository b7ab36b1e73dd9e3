"""silofit as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from silofit.api import fit
from silofit_client.rows.derived import TableInputs
from silofit_client.tables.reading import Source
from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.formula.values import numbers_of
from silofit_common.results.fitted import link_of
from silofit_common.spec.job import make_job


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
        formula: str | None = None,
        where: str | None = None,
        recode: Any = (),
        weights: str | None = None,
        family: str = "gaussian",
        link: str = "auto",
        quantile: float = 0.5,
    ) -> None:
        self.formula = formula
        self.where = where
        self.recode = recode
        self.weights = weights
        self.family = family
        self.link = link
        self.quantile = quantile
        self.strategy = strategy
        self.loss = loss
        self.delta = delta
        self.l1 = l1
        self.l2 = l2
        self.scaling = scaling
        self.fit_intercept = fit_intercept
        self.rounds = rounds
        self.fraction = fraction
        self.local_epochs = local_epochs
        self.batch_size = batch_size
        self.lr = lr
        self.mu = mu
        self.seed = seed
        self.backend = backend
        self.runtime = runtime

    @property
    def _by_name(self) -> bool:
        return bool(self.formula or self.where or self.recode or self.weights)

    def _job(self) -> dict[str, Any]:
        options = self.get_params()
        usual = FederatedRegressor().get_params()
        given = {name: value for name, value in options.items() if name == "strategy" or value != usual[name]}
        return {"no_intercept": not given.pop("fit_intercept", True)} | given

    def _fit_frame(self, X: Any, y: Any, sites: Any) -> Self:
        if not hasattr(X, "assign"):
            raise InputError("With formula, where, recode or weights, X is a pandas data frame.")
        job: dict[str, Any] = self._job() | ({} if self.formula else {"target": "(target)"})
        outcome = make_job(None, **{name: job[name] for name in job.keys() & {"formula", "target"}}).analysis.anchor
        if (
            outcome in X
            and y is not None
            and X[outcome].dropna().tolist() != X.assign(y=np.asarray(y))["y"].dropna().tolist()
        ):
            raise InputError(f"y is not the column '{outcome}' of X, which is the formula's outcome. Give one of them.")
        table = X if outcome in X or y is None else X.assign(**{outcome: np.asarray(y)})
        sites = np.full(len(table), "site") if sites is None else np.asarray(sites).astype(str)
        check_consistent_length(table, sites)
        self.model_ = fit({site: table[sites == site] for site in np.unique(sites).tolist()}, **job)
        self.coef_ = np.array(list(self.model_.coefficients.values()))
        self.intercept_ = self.model_.intercept
        return self

    def fit(self, X: Any, y: Any = None, sites: Any = None) -> Self:
        """Fit the model. `sites` names the site of each row. Without it, all rows are at one site.

        Options that name columns need X as a data frame. `y` is then a formula's outcome column, unless X has that.
        """
        if self._by_name:
            return self._fit_frame(X, y, sites)
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        sites = np.full(len(y), "site") if sites is None else np.asarray(sites).astype(str)
        check_consistent_length(y, sites)
        names = [f"x{index}" for index in range(X.shape[1])]
        tables = {
            site: dict(zip(names, X[sites == site].T, strict=True)) | {"y": y[sites == site].astype(np.float64)}
            for site in np.unique(sites).tolist()
        }
        self.model_ = fit(tables, "y", **self._job())
        self.coef_ = np.array([self.model_.coefficients.get(name, 0.0) for name in names])
        self.intercept_ = self.model_.intercept
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the scale of the predictions, so that the `y` of a formula for log(cost) is still the cost."""
        if tree := self.model_.derived.get(self.model_.target):
            y = numbers_of(tree, TableInputs(Source(X.assign(**{tree.columns[0]: np.asarray(y)})).read()))
        return float(super().score(X, y, sample_weight))

    def predict(self, X: Any) -> Floats:
        check_is_fitted(self)
        if self._by_name:
            return np.asarray(self.model_.predict(X))
        eta = validate_data(self, X, dtype=np.float64, reset=False) @ self.coef_ + self.intercept_
        return np.asarray(link_of(self.model_.file).to_mean(eta))
