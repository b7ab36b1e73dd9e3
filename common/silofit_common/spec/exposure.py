"""The options about an exposure, and the companions that they bring: a table of balance, and each subgroup's model.

A companion is approved and screened with its analysis, and runs after it.
"""

from dataclasses import fields, replace
from typing import Any, cast

from silofit_common.errors import InputError
from silofit_common.formula.formula import parse_formula
from silofit_common.formula.variables import Variable
from silofit_common.names import key, suggestion
from silofit_common.spec.analyses import Analysis, Balance, ExactRegression, ModelSpec
from silofit_common.spec.combinations import MEANS, Choices, could_have
from silofit_common.spec.meaning import tree_meaning
from silofit_common.spec.models import check_terms_are_known_at_entry
from silofit_common.spec.reading import OptionReader


def read_exposure(reader: OptionReader, model: ModelSpec) -> dict[str, Any]:
    """Return the fields of an exact regression that are about its exposure."""
    name = reader.take("exposure")
    if name is None:
        return {}
    exposure = _exposure_in(model, name)
    subgroups = tuple(_subgroup(model, exposure, text) for text in reader.take("subgroups"))
    check_terms_are_known_at_entry(model.formula, subgroups)
    at = reader.take("at") if model.formula.times else None
    lacks_a_time = bool(model.formula.times) and not at
    if lacks_a_time and not subgroups:
        raise InputError("For a time to event, --exposure needs --at, the time at which to give the risks.")
    standardises = not lacks_a_time and could_have(Choices(reader.options), MEANS)
    return {"exposure": exposure, "subgroups": subgroups, "standardises": standardises, "at": at}


def _variable_written(text: str, option: str) -> Variable:
    variables = parse_formula(f"`(outcome)` ~ {text}" if "(" in text else f"`(outcome)` ~ `{text}`").variables
    if len(variables) != 1:
        raise InputError(f"{option} cannot be '{text}'. Name a column, or write a condition as I(age > 65).")
    return variables[0]


def _exposure_in(model: ModelSpec, name: str) -> Variable:
    variables = model.formula.variables
    found = [each for each in variables if key(name).replace(" ", "") == key(each.feature).replace(" ", "")]
    if not found:
        nearest = suggestion(name, [each.feature for each in variables])
        raise InputError(f"The exposure '{name}' must be a term of the formula, by name.{nearest}")
    exposure = found[0]
    if exposure.shape or exposure.scale:
        raise InputError(f"The exposure must be a category, or 0 and 1. For a number, cut it, as in I({name} > 5).")
    columns = set(map(key, exposure.tree.columns))
    for other in variables:
        if other != exposure and columns & set(map(key, other.tree.columns)):
            raise InputError(
                f"The exposure is also inside {other.name}, which would not change with it. Write an interaction as "
                f"{exposure.name}:other."
            )
    return exposure


def _subgroup(model: ModelSpec, exposure: Variable, text: str) -> Variable:
    if key(text) == "site":
        raise InputError("For the exposure's effect at each site, give --by-site.")
    if model.formula.has_dot:
        raise InputError("--subgroups needs a formula that names its terms, with no dot.")
    subgroup = _variable_written(text, "--subgroups")
    if subgroup.shape or subgroup.scale or set(map(key, subgroup.tree.columns)) & set(map(key, exposure.tree.columns)):
        raise InputError(f"A subgroup is a category other than the exposure, such as sex or I(age > 65), not '{text}'.")
    for term in model.formula.terms:
        others = [each for each in term if each != exposure and tree_meaning(each.tree) != tree_meaning(subgroup.tree)]
        if exposure in term and others:
            raise InputError(
                f"The exposure interacts with {others[0].name}, so it has no single effect in a subgroup of "
                f"{subgroup.name}. Give the subgroups in an analysis without that interaction."
            )
    return replace(subgroup, is_factor=True)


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
