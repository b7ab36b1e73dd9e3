"""The options about an exposure: its risks, its subgroups and its periods."""

from dataclasses import replace
from typing import Any

from silofit_common.design.bands import cuts_among
from silofit_common.errors import InputError
from silofit_common.formula.formula import parse_formula
from silofit_common.formula.variables import Variable
from silofit_common.names import key, suggestion
from silofit_common.spec.analyses import ModelSpec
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
    periods = _periods(reader, model, exposure)
    if lacks_a_time and not (subgroups or periods):
        raise InputError("For a time to event, --exposure needs --at, the time at which to give the risks.")
    standardises = not lacks_a_time and could_have(Choices(reader.options), MEANS)
    return {"exposure": exposure, "subgroups": subgroups, "standardises": standardises, "at": at, "periods": periods}


def _periods(reader: OptionReader, model: ModelSpec, exposure: Variable) -> tuple[float, ...] | None:
    if not (bands := reader.take("bands")):
        return None
    if not (cuts := cuts_among(bands)):
        raise InputError("--bands needs a time after 0, at which the first period ends.")
    if any(exposure in term and len(term) > 1 for term in model.formula.terms):
        raise InputError("The exposure is in an interaction, so it has no single ratio in a period. Leave that out.")
    return cuts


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
