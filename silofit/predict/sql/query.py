"""The query that gives each row of a table its prediction."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce, singledispatch
from itertools import pairwise

import numpy as np

from silofit.predict.columns import Asked, columns_of
from silofit.predict.sql.arithmetic import Arithmetic, Value, constant
from silofit.predict.sql.cells import ROW
from silofit.predict.sql.design import design_of
from silofit.predict.sql.steps import Steps
from silofit.predict.sql.syntax import case, identifier, refusal, text
from silofit_common.arrays import Floats
from silofit_common.design.selection import OFFSET
from silofit_common.results import fitted
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel
from silofit_common.results.ordinal import OrdinalModel

_TO_MEAN: dict[str, Callable[[Arithmetic, Value], Value]] = {
    "identity": Arithmetic.named,
    "log": Arithmetic.exp,
    "logit": Arithmetic.logistic,
    "probit": Arithmetic.normal_cdf,
    "inverse": lambda maths, eta: maths.over(constant(1.0), eta),
}


def to_sql(model: ModelFile, table: str, site: str | None = None, schema: str | None = None) -> str:
    """Return one SELECT of the table's columns and a `prediction`, which is NULL where a row cannot be scored."""
    source = ".".join(identifier(name) for name in (schema, table) if name is not None)
    columns_of(model, _example_rows(model), Asked(site))  # refuses a site that `predict` would refuse
    steps = Steps()
    design = design_of(steps, model)
    prediction = _prediction(model, Arithmetic(steps), design.columns, site)
    subquery = steps.subquery(case([(design.cannot_be_scored, "NULL")], prediction))
    return f"SELECT {ROW}.*, {subquery} AS prediction\nFROM {source} AS {ROW}"


def _example_rows(model: ModelFile) -> Floats:
    """Return a design of two rows: one at the terms' means, and one a little beside them."""
    rows = [[term.mean + shift * term.sd for term in model.terms.values()] for shift in (0.0, 0.1)]
    return np.array([[*row, 0.1] if OFFSET in model.derived else row for row in rows])


@singledispatch
def _prediction(model: ModelFile, maths: Arithmetic, design: list[Value], site: str | None) -> str:
    """Return the linear predictor behind its link, for any kind of model that predicts just that."""
    rows = _example_rows(model)
    own = columns_of(model, rows, Asked(site))["prediction"]
    if own.dtype.kind != "f" or not np.array_equal(own, fitted.predict(model, rows, site), equal_nan=True):
        raise refusal(f"a model of the kind '{model.kind}' does not predict by a linear predictor and a link")
    if model.predicted_link not in _TO_MEAN:
        raise refusal(f"the {model.predicted_link} link has no form that both SQLite and PostgreSQL work out exactly")
    return _TO_MEAN[model.predicted_link](maths, _linear_predictor(model, maths, design, site)).sql


@_prediction.register
def _of_classes(model: MultinomialModel, maths: Arithmetic, design: list[Value], site: str | None) -> str:
    slopes = np.reshape(list(model.coefficients.values()), (len(model.class_intercepts), -1))
    log_odds = [_sum(maths, *line, design) for line in zip(model.class_intercepts.values(), slopes, strict=True)]
    return _likeliest(maths, model.outcome_levels, [constant(0.0), *log_odds])


@_prediction.register
def _of_ordered_levels(model: OrdinalModel, maths: Arithmetic, design: list[Value], site: str | None) -> str:
    below = maths.negative(_linear_predictor(model, maths, design, site))
    at_most = [maths.logistic(maths.plus(constant(threshold), below)) for threshold in model.baseline]
    ends = pairwise([constant(0.0), *at_most, constant(1.0)])
    return _likeliest(maths, model.outcome_levels, [maths.plus(upper, maths.negative(lower)) for lower, upper in ends])


def _linear_predictor(model: ModelFile, maths: Arithmetic, design: list[Value], site: str | None) -> Value:
    return _sum(maths, fitted.intercept_for(model, site), fitted.slopes_of(model, site), design)


def _sum(maths: Arithmetic, intercept: float, slopes: Iterable[float], design: list[Value]) -> Value:
    products = (maths.times(constant(float(slope)), column) for slope, column in zip(slopes, design, strict=True))
    return maths.plus(*products, constant(intercept))


def _likeliest(maths: Arithmetic, levels: Sequence[str], scores: Sequence[Value]) -> str:
    """Return the first of the levels with the highest score."""
    highest = reduce(maths.larger, scores).sql
    return case(
        (f"{maths.named(score).sql} = {highest}", text(level)) for level, score in zip(levels, scores, strict=True)
    )
