"""The further analyses that one analysis brings with it. Each is approved and screened with it, and runs after it."""

from dataclasses import fields, replace
from typing import cast

from silofit_common.formula.variables import Variable
from silofit_common.spec.analyses import Analysis, Balance, ExactRegression, ModelSpec
from silofit_common.spec.meaning import tree_meaning


def with_companions(analysis: Analysis) -> list[Analysis]:
    balance = [balance_of(analysis)] if analysis.propensity else []
    return [analysis, *balance, *subgroup_models(analysis).values()]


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
    return replace(
        analysis,
        model=replace(analysis.model, formula=formula),
        is_companion=True,
        subgroups=(),
        standardises=False,
        by_site=False,
        leaves_sites_out=False,
    )
