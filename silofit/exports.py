"""A model as an object of torch or scikit-learn."""

from typing import Any

import numpy as np

from silofit.prediction import intercept_for
from silofit_common.model import ModelFile
from silofit_common.names import as_number


def to_torch(model: ModelFile, site: str | None) -> Any:
    import torch

    layer = torch.nn.Linear(len(model.coefficients), 1, dtype=torch.float64)
    weight = torch.tensor([list(model.coefficients.values())], dtype=torch.float64)
    layer.load_state_dict({"weight": weight, "bias": torch.tensor([intercept_for(model, site)], dtype=torch.float64)})
    return layer


def to_sklearn(model: ModelFile, site: str | None) -> Any:
    """Only scikit-learn's own classes, so that the pipeline can be stored and used without silofit."""
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder

    fills = model.job.get("missing") == "mean"
    steps: list[tuple[str, Any, list[str]]] = []
    example: dict[str, list[Any]] = {}
    weights: list[float] = []
    for index, column in enumerate(model.columns):
        terms = {term.level: name for name, term in model.terms.items() if term.column == column}
        if column not in model.levels:
            steps.append((f"number{index}", SimpleImputer() if fills else "passthrough", [column]))
            example[column] = [model.terms[column].mean]
            weights.append(model.coefficients[column])
            continue
        levels: list[Any] = [as_number(level) for level in model.levels[column]]
        levels = list(model.levels[column]) if None in levels else levels
        weights += [model.coefficients[terms[level]] if level in terms else 0.0 for level in model.levels[column]]
        if fills:
            levels.append(np.nan)
            weights.append(sum(model.coefficients[name] * model.terms[name].mean for name in terms.values()))
        steps.append((f"category{index}", OneHotEncoder(categories=[levels], sparse_output=False), [column]))
        example[column] = levels[:1]
    regression = LinearRegression()
    regression.coef_, regression.intercept_ = np.array(weights), intercept_for(model, site)
    regression.n_features_in_ = len(weights)
    return Pipeline([("terms", ColumnTransformer(steps).fit(pd.DataFrame(example))), ("regression", regression)])
