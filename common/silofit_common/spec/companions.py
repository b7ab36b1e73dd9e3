"""The further analyses that one brings with it. A companion is approved and screened with its owner."""

from dataclasses import fields, replace
from typing import Any, cast

from silofit_common.formula.formula import Formula
from silofit_common.formula.status import is_among
from silofit_common.formula.tree import applied
from silofit_common.formula.variables import Variable
from silofit_common.spec.analyses import Analysis, Balance, ExactRegression, ModelSpec
from silofit_common.spec.meaning import tree_meaning


def with_companions(analysis: Analysis) -> list[Analysis]:
    balance = [balance_of(analysis)] if analysis.propensity else []
    models = [competing_model(analysis), *subgroup_models(analysis).values(), *univariable_models(analysis)]
    return [analysis, *balance, *filter(None, models)]


def balance_of(analysis: Analysis) -> Balance:
    """Return the table of balance of each variable of the propensity model, over the analysis's own rows."""
    assert analysis.propensity
    source = analysis.propensity.source
    formula = source.model.formula
    alone = dict.fromkeys((replace(each, name=each.feature, shape=None, scale=None),) for each in formula.variables)
    model = ModelSpec(
        formula=replace(formula, terms=tuple(alone)),
        likelihood=source.model.likelihood,
        references=source.model.references,
        event=source.model.event,
    )
    of_every_kind = {each.name: getattr(analysis, each.name) for each in fields(Analysis)}
    of_every_kind["categorical"] = source.categorical
    return Balance(model=model, rows_of=analysis.needs_of_a_row, **of_every_kind)


def subgroup_models(analysis: Analysis) -> dict[Variable, ExactRegression]:
    """Return, for each variable that makes subgroups, the model in which the exposure's effect differs between them."""
    subgroups: tuple[Variable, ...] = getattr(analysis, "subgroups", ())
    return {each: _with_interaction(cast(ExactRegression, analysis), each) for each in subgroups}


def _with_interaction(analysis: ExactRegression, subgroup: Variable) -> ExactRegression:
    """Add the exposure's interaction with the subgroup, which replaces its column as a plain number or category."""
    assert analysis.exposure
    formula = analysis.model.formula

    def is_the_same(each: Variable) -> bool:
        return tree_meaning(each.tree) == tree_meaning(subgroup.tree) and not each.shape

    terms = [tuple(subgroup if is_the_same(each) else each for each in term) for term in formula.terms]
    is_stratum = any(map(is_the_same, formula.strata))  # which has no effect of its own
    for wanted in [(subgroup,)] * (not is_stratum) + [(analysis.exposure, subgroup)]:
        if set(wanted) not in map(set, terms):
            terms.append(wanted)
    formula = replace(formula, terms=tuple(sorted(terms, key=len)), columns=(*formula.columns, *subgroup.tree.columns))
    return _companion(analysis, formula=formula)


def univariable_models(analysis: Analysis) -> list[ExactRegression]:
    """Return a model of each term alone, on the same rows. An interaction has none."""
    if not (isinstance(analysis, ExactRegression) and analysis.univariable):
        return []
    formula = analysis.model.formula
    alone = (
        replace(formula, terms=(term,), random=_intercepts_of(formula)) for term in formula.terms if len(term) == 1
    )
    return [replace(_companion(analysis, formula=each), rows_of=analysis.needs_of_a_row) for each in alone]


def _intercepts_of(formula: Formula) -> Formula | None:
    """Return the random part without its slopes, which a model of another term cannot have."""
    return formula.random and replace(formula.random, terms=(), intercept=True)


def competing_model(analysis: Analysis) -> ExactRegression | None:
    """Return the model whose event is any of the causes that compete with the analysis's own."""
    if not (isinstance(analysis, ExactRegression) and (competing := analysis.model.competing)):
        return None
    formula = analysis.model.formula
    [status] = formula.response.tree.args
    response = replace(formula.response, tree=applied("place", is_among(status, competing)))
    return _companion(analysis, formula=replace(formula, response=response), event=None, censored=None)


def _companion(analysis: ExactRegression, **of_the_model: Any) -> ExactRegression:
    """Return the analysis with these changes to its model, and with nothing beside that model."""
    return replace(
        analysis,
        model=replace(analysis.model, competing=None, **of_the_model),
        is_companion=True,
        subgroups=(),
        standardises=False,
        at=None,
        periods=None,
        univariable=None,
        by_site=False,
        leaves_sites_out=False,
    )
