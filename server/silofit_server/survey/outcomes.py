"""The levels of an outcome, settled over all the sites: the event, the censored, the treated, or their order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.formula.tree import OF_LEVELS, Expr
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.limits import MAX_CLASSES, MAX_ORDERED_LEVELS
from silofit_common.names import as_number, find_level, key, level_key, listing
from silofit_common.spec.analyses import ExactRegression, Fitting, Propensity
from silofit_common.statistics.survey import Declaration
from silofit_server.survey.disagreements import unmatched_everywhere
from silofit_server.survey.levels import reference_level, shared_levels, stored_orders
from silofit_server.survey.shapes import features_of, formula_of
from silofit_server.survey.status import censoring_and_causes, level_stated_as_no, levels_of_the_column, other_endings

Declared = Mapping[str, Declaration]
Kind = TypeVar("Kind", bound=Fitting)


def with_outcome_levels(analysis: Fitting, selection: Selection, declared: Declared) -> Selection:
    name = selection.target or ""
    tree = selection.trees.get(name)
    if tree is None or tree.op not in OF_LEVELS or selection.outcome is None:
        _check_named_event(analysis, tree, declared)
        return selection
    if selection.outcome.is_timed:
        labels = censoring_and_causes(analysis, selection, declared)
    elif selection.outcome.is_ordered:
        labels = _in_order(analysis, name, declared)
    elif selection.outcome.is_unordered:
        labels = _classes(analysis, name, declared)
    else:
        labels = _event(analysis, name, declared)
    return selection.with_tree(name, tree.but(labels=labels))


def check_named_levels(analysis: Fitting, selection: Selection, declared: Declared) -> None:
    """Raise InputError now for what would stop the analysis later: its outcome's levels, or a reference level."""
    with_outcome_levels(analysis, selection, declared)
    for variable, column in features_of(formula_of(analysis, selection), selection).items():
        if column in selection.categorical:
            reference_level(analysis, column, shared_levels(analysis, column, declared, variable.order), variable)
    if isinstance(analysis, ExactRegression) and (analysis.at or analysis.model.competing):
        check_nothing_competes(analysis, selection, declared)
        _check_competing_levels(analysis.model.competing or (), selection, declared)


def _check_competing_levels(competing: Sequence[str], selection: Selection, declared: Declared) -> None:
    found = levels_of_the_column(selection.trees[str(selection.target)], declared)
    if found and (unknown := [level for level in competing if not find_level(level, found)]):
        raise InputError(
            f"--competing names '{unknown[0]}', and the status has the levels {listing(found)}.",
            for_sites="--competing names a level that the status does not have.",
        )


def check_nothing_competes(analysis: Fitting, selection: Selection, declared: Declared) -> None:
    """Refuse a risk beside levels of the status that may rule the event out, unless the study says what they mean."""
    if not (others := other_endings(analysis, selection, declared)):
        return
    [status] = selection.trees[str(selection.target)].args
    first = "" if status.kind == "truth" else 'write the status as a condition, such as cause == "relapse", and '
    levels = ",".join(others)
    raise InputError(
        f"A risk from this model would count {listing(others)} as censored, and so be too high if nobody can have "
        f"the event after that. For cumulative incidence, fit the status as it is, with --event and "
        f'--competing "{levels}", or use --curves. If they do only end the follow-up, {first}say so with '
        f'--censored "{levels}".',
        for_sites="A risk needs the levels that mean censored.",
    )


def plan_by_group(analysis: Fitting, selection: Selection, declared: Declared) -> Plan:
    """Return the plan of curves or rates, which has the status's levels and the groups, and no term."""
    selection = with_outcome_levels(analysis, selection, declared)
    levels = {}
    for name, variable in zip(selection.features, analysis.model.formula.variables, strict=True):
        found = shared_levels(analysis, name, declared, variable.order)
        first = filter(None, [reference_level(analysis, name, found, variable)])
        levels[name] = tuple(dict.fromkeys([*first, *found]))
    return Plan.unscaled(selection, (), levels)


def _check_named_event(analysis: Fitting, tree: Expr | None, declared: Declared) -> None:
    """Refuse an --event that is none of the outcome's levels, where the sites can name them all."""
    event = analysis.model.event
    if event is None or tree is None or any(each.min_count > 1 for each in declared.values()):
        return
    if f'{tree.args[0]} == "{event}"' in unmatched_everywhere(declared):
        levels = listing(levels_of_the_column(tree, declared))
        raise InputError(
            f"--event names '{event}', and {tree.args[0]} has the levels {levels}.",
            for_sites="--event names a level that no row has.",
        )


def yes_or_no_levels(analysis: Fitting, selection: Selection, declared: Declared) -> tuple[list[str], bool]:
    """Return the other level and the event of an outcome in two words, and whether anything states which is which."""
    name = str(selection.target)
    tree = selection.trees.get(name)
    if tree is None or tree.op != "event":
        return [], True
    response = analysis.model.formula.response
    found = shared_levels(analysis, name, declared, response.order)
    [other] = (level for level in found if level not in tree.labels)
    stated = reference_level(analysis, name, found, response) or level_stated_as_no(name, response, found, declared)
    return [other, *tree.labels], key(stated or "") == key(other)


def _event(analysis: Fitting, name: str, declared: Declared) -> tuple[str, ...]:
    """Return the event of an outcome in two words. As in R, it is the one that is not the reference level."""
    response = analysis.model.formula.response
    if len(found := shared_levels(analysis, name, declared, response.order)) != 2:
        raise InputError(
            f"A yes/no outcome has two levels, and '{name}' has {listing(found)}. Merge them with --recode.",
            for_sites=f"The outcome '{name}' does not have two levels.",
        )
    reference = reference_level(analysis, name, found, response)
    orders = {tuple(map(level_key, each)) for each in stored_orders(name, declared) if len(each) == 2}
    if reference is None and len(orders) > 1 and not response.order:
        reference = _other_than_the_event(name, found)
    return tuple(each for each in found if each != (reference or found[0]))


def _other_than_the_event(name: str, found: Sequence[str]) -> str:
    """Return the level that is not the event by its word alone, for sites that store the two in opposite orders."""
    others = [level for level in found if key(level) not in (key(name), "yes", "true")]
    if len(others) != 1:
        raise InputError(
            f"The sites store the two levels of the outcome '{name}' in opposite orders. Say which is the event, "
            f'with --event "{found[0]}" or --event "{found[1]}".',
            for_sites=f"The sites store the two levels of the outcome '{name}' in opposite orders.",
        )
    return others[0]


def _classes(analysis: Fitting, name: str, declared: Declared) -> tuple[str, ...]:
    """Return a multinomial outcome's levels, with the reference first."""
    response = analysis.model.formula.response
    found = shared_levels(analysis, name, declared, response.order)
    if not 2 <= len(found) <= MAX_CLASSES:
        raise InputError(f"A multinomial outcome has 2 to {MAX_CLASSES} levels, and '{name}' has {len(found):,}.")
    reference = reference_level(analysis, name, found, response) or found[0]
    return reference, *(level for level in found if level != reference)


def with_classes(analysis: Kind, selection: Selection) -> Kind:
    """Return the analysis with a loss that knows how many classes its outcome has, if it has classes."""
    loss = analysis.model.loss
    if not loss.outcome.is_unordered:
        return analysis
    likelihood = SumOfLosses(loss=loss.but(classes=len(selection.trees[str(selection.target)].labels)))
    return replace(analysis, model=replace(analysis.model, likelihood=likelihood))


def _in_order(analysis: Fitting, name: str, declared: Declared) -> tuple[str, ...]:
    """Return an ordinal outcome's levels. Numbers rise. Words need the formula's order, or one that the files store."""
    response = analysis.model.formula.response
    found = shared_levels(analysis, name, declared, response.order)
    if not 2 <= len(found) <= MAX_ORDERED_LEVELS:
        raise InputError(f"An ordered outcome has 2 to {MAX_ORDERED_LEVELS} levels, and '{name}' has {len(found):,}.")
    if response.order or all(as_number(level) is not None for level in found) or response.tree.kind == "truth":
        return found
    places = {level_key(level): place for place, level in enumerate(found)}
    orders = [[places[level_key(level)] for level in each] for each in stored_orders(name, declared)]
    if {place for each in orders for place in each} != set(places.values()) or any(o != sorted(o) for o in orders):
        levels = ", ".join(f'"{level}"' for level in found[:8])
        raise InputError(
            f"The sites' files give the levels of '{name}' no single order. Write them from lowest to highest, as in "
            f"factor({name}, levels = c({levels})) ~ ...",
            for_sites=f"The levels of the outcome '{name}' have no known order.",
        )
    return found


def is_reversed(propensity: Propensity, levels: list[str], is_stated: bool) -> bool:
    """Return whether the treated are those without the propensity model's event.

    `levels` are that model's other level and its event, if its outcome is in words. `is_stated` is whether the data or
    the study say which is which. Only the ATT depends on that. The other weights are the same either way.
    """
    model = propensity.source.model
    treatment = model.formula.response.name
    if propensity.treated is None:
        if propensity.estimand == "att" and not is_stated:
            choices = " or ".join(f'treated = "{level}"' for level in levels)
            raise InputError(
                f"The ATT is the effect in the treated, and the levels of '{treatment}' do not say who those are. "
                f"Add the line {choices}.",
                for_sites=f"The levels of '{treatment}' do not say who the treated are.",
            )
        return False
    if model.event is not None:
        if not find_level(propensity.treated, [model.event]):
            raise InputError(f'The propensity model has event = "{model.event}". Give it the treated level there.')
        return False
    known = levels or ["0", "1"]
    spelled = {"FALSE": "0", "TRUE": "1"}.get(propensity.treated.upper(), "")
    if (treated := find_level(propensity.treated, known) or find_level(spelled, known)) is None:
        raise InputError(
            f"--treated names '{propensity.treated}', and '{treatment}' has the levels {known[0]} and {known[1]}.",
            for_sites="--treated names a level that no row has.",
        )
    return treated == known[0]
