"""A fitted model as an expression, so that another analysis can use its predictions as it would use a column.

A site works the tree out row by row, as it does any formula, and the predictions stay there.
"""

from pydantic import ValidationError

from silofit_common.design.selection import OFFSET
from silofit_common.design.terms import Read
from silofit_common.errors import InputError
from silofit_common.formula.tree import Expr, applied, column_named, constant
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import TermRecord, term_of


def fitted_weights(unfitted: Expr, model: ModelFile, is_reversed: bool = False) -> Expr:
    """Return the weights with the log odds of their fitted model. If `is_reversed`, its event is not the treatment."""
    intercepts = model.site_intercepts
    by_site = intercepts and Expr(op="by_site", labels=tuple(intercepts), numbers=tuple(intercepts.values()))
    log_odds = linear_predictor_expression(model.model_copy(update={"empty_cells": {}}), by_site or None)
    treatment = unfitted.args[0]
    if treatment.op == "event":
        treatment = model.derived[model.target]
    return unfitted.but(
        args=(treatment, *unfitted.args[1:-1], applied("negative", log_odds) if is_reversed else log_odds)
    )


def linear_predictor_expression(model: ModelFile, intercept: Expr | None = None) -> Expr:
    """Return the linear predictor, by default at a typical site. It has no value in a row that cannot be scored."""
    fills = model.options.missing == "mean"
    try:
        parts = [intercept or constant(model.intercept)]
        for name, record in model.terms.items():
            term = _term_expression(model, record)
            if fills:
                term = applied("ifelse", _lacks_a_cell(term), constant(record.mean), term)
            parts.append(applied("*", constant(model.coefficients[name]), term))
        for record in model.empty_cells.values():
            in_the_cell = applied(">", applied("abs", _term_expression(model, record)), constant(0.0))
            parts.append(
                applied("ifelse", Expr(op="%in%", args=(in_the_cell,), labels=("1",)), Expr(op="NA"), constant(0.0))
            )
        if OFFSET in model.derived:
            parts.append(model.derived[OFFSET])
        return applied("+", *parts) if len(parts) > 1 else parts[0]
    except ValidationError:
        raise InputError(f"The model of {model.target} has too many terms for another analysis to use.") from None


def _lacks_a_cell(term: Expr) -> Expr:
    gaps = [applied("is.na", column_named(column)) for column in term.columns]
    return applied("|", *gaps) if len(gaps) > 1 else gaps[0]


def _term_expression(model: ModelFile, record: TermRecord) -> Expr:
    def expression_of(read: Read) -> Expr:
        feature, level = read
        tree = model.derived.get(feature) or column_named(feature)
        if level is None:
            return tree
        category = tree if tree.op == "column" else applied("factor", tree)
        known = Expr(op="factor", args=(category,), labels=tuple(model.levels[feature]))
        return Expr(op="is", args=(known,), labels=(level,))

    return term_of(record).expression(expression_of)
