"""silofit as scikit-learn estimators."""

import warnings
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from silofit.api import fit
from silofit.predict.frames import readable
from silofit.predict.model import Model
from silofit_client.rows.derived import TableInputs
from silofit_client.tables.reading import Source
from silofit_client.tables.typed import as_arrow
from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.fields import recodings
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.formula import parse_formula
from silofit_common.formula.values import numbers_of
from silofit_common.names import counted, key
from silofit_common.results.fitted import link_of
from silofit_common.spec.job import make_job
from silofit_common.spec.strategies import EXACT

_SAMPLE_WEIGHT = "(sample_weight)"
_RIDGE_UNDER_SEPARATION = 0.01


class _Federated(BaseEstimator):  # type: ignore[misc]
    """How both estimators turn X, y, the sites and the weights into a job and its tables."""

    formula: str | None
    where: str | None
    recode: Any
    weights: str | None

    @property
    def _by_name(self) -> bool:
        return bool(self.formula or self.where or self.recode or self.weights)

    @property
    def _outcome(self) -> str:
        if self.formula:
            return make_job(None, formula=self.formula).analysis.anchor
        return "(target)" if self._by_name else "y"

    @property
    def _numbered_columns(self) -> list[str]:
        return [f"x{index}" for index in range(self.n_features_in_)]

    def _job(self, usual: "_Federated") -> dict[str, Any]:
        """Return the options that differ from those of the `usual` estimator, since a job refuses needless ones."""
        defaults = usual.get_params()
        options = self.get_params()
        given = {name: options[name] for name in defaults if name == "strategy" or options[name] != defaults[name]}
        target = {} if self.formula else {"target": self._outcome}
        return {"no_intercept": not given.pop("fit_intercept", True)} | given | target

    def _table_of(self, X: Any, y: Any, *, y_numeric: bool) -> tuple[Any, Any]:
        """Return X as an Arrow table, and y as an array. That is None if only the table has the outcome."""
        if not self._by_name:
            X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=y_numeric, ensure_min_samples=2)
            return pa.table(list(X.T), self._numbered_columns), y.astype(np.float64) if y_numeric else y
        table = _as_table(X)
        if y is None:
            return table, None
        check_consistent_length(range(len(table)), y := np.asarray(y))
        outcome = self._outcome
        if outcome not in table.column_names:
            return table, y
        if _filled_cells(table[outcome]) != _filled_cells(_as_column(y)):
            raise InputError(f"y is not the column '{outcome}' of X, which is the formula's outcome. Give one of them.")
        return table, None

    def _checked_weights(self, sample_weight: Any, rows: int) -> Floats | None:
        if sample_weight is None:
            return None
        if self.weights:
            raise InputError(f"Both sample_weight and the column '{self.weights}' give weights. Give one of them.")
        given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
        weights: Floats = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        if weights.shape != (rows,):
            raise ValueError(f"sample_weight has the shape {weights.shape}. Give one weight for each of {rows} rows.")
        if (weights < 0).any() or not weights.any():
            raise ValueError("sample_weight has a negative weight, or is all zero. Give weights of 0 or more.")
        return weights


def _fit_across(table: Any, sites: Any, weights: Floats | None, job: dict[str, Any]) -> Model:
    sites = np.full(len(table), "site") if sites is None else np.asarray(sites).astype(str)
    check_consistent_length(range(len(table)), sites)
    if weights is not None:  # a site whose rows all weigh 0 takes no part
        table = _with_column(table, _SAMPLE_WEIGHT, weights).filter(weights > 0)
        sites = sites[weights > 0]
        job = job | {"weights": _SAMPLE_WEIGHT}
    model: Model = fit({site: table.filter(sites == site) for site in np.unique(sites).tolist()}, **job)
    return model


def _as_table(X: Any) -> Any:
    if not hasattr(frame := readable(X), "columns"):
        raise InputError("With formula, where, recode or weights, X is a pandas or polars data frame.")
    return as_arrow(frame, "X")


def _as_column(cells: Any) -> Any:
    return as_arrow({"y": cells}, "y")["y"]


def _with_column(table: Any, name: str, cells: Any) -> Any:
    others = table.drop_columns(name) if name in table.column_names else table
    return others.append_column(name, _as_column(cells))


def _filled_cells(column: Any) -> list[Any]:
    return [each for each in column.to_pylist() if not _is_missing(each)]


def _is_missing(cell: Any) -> bool:
    return cell is None or cell != cell


class FederatedRegressor(RegressorMixin, _Federated):  # type: ignore[misc]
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

    def fit(self, X: Any, y: Any = None, sites: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. `sites` names the site of each row. Without it, all rows are at one site.

        Options that name columns need X as a data frame. `y` is then a formula's outcome column, unless X has that.
        """
        table, y = self._table_of(X, y, y_numeric=True)
        table = table if y is None else _with_column(table, self._outcome, y)
        weights = self._checked_weights(sample_weight, len(table))
        self.model_ = _fit_across(table, sites, weights, self._job(FederatedRegressor()))
        slopes = self.model_.coefficients
        self.coef_ = np.array([slopes.get(name, 0.0) for name in (slopes if self._by_name else self._numbered_columns)])
        self.intercept_ = self.model_.intercept
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the scale of the predictions, so that the `y` of a formula for log(cost) is still the cost."""
        check_is_fitted(self)
        if self._by_name and (tree := self.model_.derived.get(self.model_.target)):
            table = _with_column(_as_table(X), tree.columns[0], np.asarray(y))
            y = numbers_of(tree, TableInputs(Source(table).read()))
        return float(super().score(X, y, sample_weight))

    def predict(self, X: Any) -> Floats:
        check_is_fitted(self)
        if self._by_name:
            return np.asarray(self.model_.predict(X))
        eta = validate_data(self, X, dtype=np.float64, reset=False) @ self.coef_ + self.intercept_
        return np.asarray(link_of(self.model_.file).to_mean(eta))


class FederatedClassifier(ClassifierMixin, _Federated):  # type: ignore[misc]
    """A logistic regression that is fitted across sites: binomial for two classes, and multinomial for more.

    The parameters are the job options of the same names. With `l2="auto"` there is a penalty only if the classes are
    completely separated. After `fit` it has `classes_`, `coef_`, `intercept_`, and the `silofit.Model` as `model_`.
    """

    def __init__(
        self,
        strategy: str = "exact",
        *,
        l1: float = 0.0,
        l2: float | str = "auto",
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
    ) -> None:
        self.formula = formula
        self.where = where
        self.recode = recode
        self.weights = weights
        self.strategy = strategy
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

    def fit(self, X: Any, y: Any = None, sites: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. The arguments are those of `FederatedRegressor.fit`."""
        self._refuse_changes_to_the_classes()
        table, y = self._table_of(X, y, y_numeric=False)
        weights = self._checked_weights(sample_weight, len(table))
        labels, has_label = self._labels(table, y)
        check_classification_targets(labels)
        classes, found = np.unique(labels, return_inverse=True)
        places = np.full(len(table), np.nan)
        places[has_label] = found
        weighed = np.unique(found if weights is None else found[weights[has_label] > 0])
        if len(weighed) < 2:
            raise ValueError("The rows that have a weight hold only one class. A classifier needs two classes or more.")
        outcome = places if len(weighed) > 2 else np.where(has_label, places == weighed[1], np.nan)
        job = self._job(FederatedClassifier()) | {"family": "multinomial" if len(weighed) > 2 else "binomial"}
        if len(weighed) > 2 and self.strategy == EXACT and (self.weights or weights is not None):
            job["errors"] = "classical"  # the only kind that a multinomial model has. No prediction depends on it
        self.model_ = self._fit_even_if_separated(_with_column(table, self._outcome, outcome), sites, weights, job)
        self.classes_ = classes
        self._fitted_classes = [*map(int, self.model_.outcome_levels)] if len(weighed) > 2 else weighed.tolist()
        self._take_coefficients()
        return self

    def _refuse_changes_to_the_classes(self) -> None:
        """The model knows each class by its place in `classes_`, so no option can name one."""
        if not self.formula:
            return
        if parse_formula(self.formula).response.tree.op != "column":
            raise InputError("A classifier's formula has a plain column before the ~. Work the classes out in y.")
        options = make_job(None, formula=self.formula, where=self.where, recode=self.recode).options
        filtered = parse_condition(options.where).columns if options.where else []
        if key(self._outcome) in (*map(key, filtered), *recodings(options.recode)):
            raise InputError(
                f"where and recode cannot name '{self._outcome}', which holds the classes. Change it before fit."
            )

    def _labels(self, table: Any, y: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the labels that are not missing, and which rows have one."""
        if not self._by_name:
            return y, np.ones(len(y), bool)
        if y is None and self._outcome not in table.column_names:
            raise InputError(f"The classes are missing. Give y, or a column '{self._outcome}' in X.")
        column = table[self._outcome] if y is None else _as_column(y)
        return np.array(_filled_cells(column)), np.array([not _is_missing(each) for each in column.to_pylist()])

    def _fit_even_if_separated(self, table: Any, sites: Any, weights: Floats | None, job: dict[str, Any]) -> Model:
        try:
            model = _fit_across(table, sites, weights, job)
        except InputError as error:
            if self.l2 != "auto" or not str(error).startswith("Complete separation"):
                raise
            warnings.warn(
                "The classes are completely separated, so no finite fit exists without a penalty. This one has "
                f"l2={_RIDGE_UNDER_SEPARATION}. Set l2 to choose another.",
                ConvergenceWarning,
                stacklevel=3,
            )
            return _fit_across(table, sites, weights, job | {"l2": _RIDGE_UNDER_SEPARATION})
        for note in (each for each in model.notes if each.startswith("Warning: separation")):
            warnings.warn(note.removeprefix("Warning: "), ConvergenceWarning, stacklevel=3)
        return model

    def _take_coefficients(self) -> None:
        """Set `coef_` and `intercept_`: one row for two classes, and otherwise a row for each, with 0 for the first."""
        model = self.model_.file
        terms = list(model.terms) if self._by_name else self._numbered_columns
        self.coef_ = np.zeros((len(self.classes_), len(terms)))
        self.intercept_ = np.full(len(self.classes_), -np.inf)  # a class that no fitted row has gets no chance
        self.intercept_[self._fitted_classes[0]] = 0.0
        for place, against_first in zip(self._fitted_classes[1:], model.comparisons().values(), strict=True):
            self.coef_[place] = [against_first.coefficients.get(term, 0.0) for term in terms]
            self.intercept_[place] = against_first.intercept
        if len(self.classes_) == 2:
            self.coef_, self.intercept_ = self.coef_[1:], self.intercept_[1:]

    def predict_proba(self, X: Any) -> Floats:
        """Return a column of chances for each of `classes_`. A row that cannot be scored has NaN, with a warning."""
        check_is_fitted(self)
        design = self.model_.design(X) if self._by_name else validate_data(self, X, dtype=np.float64, reset=False)
        terms, offset = np.hsplit(design, [self.coef_.shape[1]])
        log_odds = terms @ self.coef_.T + self.intercept_ + offset.sum(axis=1, keepdims=True)
        if len(self.classes_) == 2:
            log_odds = np.column_stack([np.zeros(len(design)), log_odds])
        return np.asarray(softmax(log_odds, axis=1))

    def predict(self, X: Any) -> NDArray[Any]:
        chances = self.predict_proba(X)
        if unscored := int(np.isnan(chances).any(axis=1).sum()):
            raise InputError(
                f"{counted(unscored, 'row')} cannot be scored, so no class can be given. Leave such rows out, or use "
                "predict_proba, which gives them NaN."
            )
        return np.asarray(self.classes_[chances.argmax(axis=1)])
