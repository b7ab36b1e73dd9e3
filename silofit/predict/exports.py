"""A model as an object of torch or scikit-learn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.likelihoods.links import IDENTITY
from silofit_common.names import as_number
from silofit_common.results.fitted import intercept_for, link_of, slopes_of
from silofit_common.results.model import ModelFile
from silofit_common.results.stored_design import plan_of


def _refuse_a_baseline(model: ModelFile) -> None:
    if model.predicted_link != model.link or model.loss.outcome.is_timed or model.loss.outcome.is_unordered:
        raise InputError(f"A model of the kind '{model.kind}' has no twin in torch or scikit-learn. Use its predict.")


def to_torch(model: ModelFile, site: str | None) -> Any:
    import torch

    _refuse_a_baseline(model)
    layer = torch.nn.Linear(len(slopes := slopes_of(model, site)), 1, dtype=torch.float64)
    bias = torch.tensor([intercept_for(model, site)], dtype=torch.float64)
    layer.load_state_dict({"weight": torch.tensor(slopes[None]), "bias": bias})
    if link_of(model) is IDENTITY:
        return layer
    from silofit.predict.torch_link import ToMean

    return torch.nn.Sequential(layer, ToMean(model.link))


@dataclass(frozen=True)
class _Probe:
    """Rows in which one column takes these values, with None for a missing one, and every other column is zero."""

    column: str
    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def numbers(self, column: str) -> Floats:
        return np.array(self.values, dtype=float) if column == self.column else np.zeros(len(self))

    def is_level(self, column: str, level: str) -> Floats:
        found = [np.nan if value is None else value == level for value in self.values]
        return np.array(found, dtype=float) if column == self.column else np.zeros(len(self))


def to_sklearn(model: ModelFile, site: str | None, design: Callable[[Any], Floats]) -> Any:
    """Return a Pipeline. That of a linear model of plain columns needs only scikit-learn, and no silofit.

    The weight of each of its inputs is what the model's own plan gives for a row that has only that input.
    """
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

    _refuse_a_baseline(model)
    if model.link != "identity" or model.derived.keys() - {model.target} or plan_of(model).is_built:
        from silofit.predict.sklearn_link import LinkedRegression

        return Pipeline([("terms", FunctionTransformer(design)), ("regression", LinkedRegression(model, site).fit())])
    plan = plan_of(model)
    slopes = slopes_of(model, site)
    gap = [None] if plan.selection.missing == "mean" else []
    steps: list[tuple[str, Any, list[str]]] = []
    example: dict[str, list[Any]] = {}
    coefficients: list[float] = []
    for index, column in enumerate(plan.selection.features):
        if column not in plan.levels:
            steps.append((f"number{index}", SimpleImputer() if gap else "passthrough", [column]))
            example[column] = [model.terms[column].mean]
            coefficients += (plan.block(_Probe(column, [1.0])) @ slopes).tolist()
            continue
        coefficients += (plan.block(_Probe(column, [*plan.levels[column], *gap])) @ slopes).tolist()
        levels: list[Any] = [as_number(level) for level in plan.levels[column]]
        levels = (list(plan.levels[column]) if None in levels else levels) + [np.nan] * len(gap)
        steps.append((f"category{index}", OneHotEncoder(categories=[levels], sparse_output=False), [column]))
        example[column] = levels[:1]
    regression = LinearRegression()
    regression.coef_ = np.array(coefficients)
    regression.intercept_ = intercept_for(model, site)
    regression.n_features_in_ = len(coefficients)
    return Pipeline([("terms", ColumnTransformer(steps).fit(pd.DataFrame(example))), ("regression", regression)])
