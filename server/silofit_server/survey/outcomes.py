"""The levels of an outcome, settled over all the sites: which is the event, which means censored, or their order."""

from collections.abc import Mapping, Sequence

from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.fields import protected
from silofit_common.formula.tree import OF_LEVELS
from silofit_common.formula.variables import Variable
from silofit_common.limits import MAX_ORDERED_LEVELS
from silofit_common.names import as_number, key, level_key, listing
from silofit_common.spec.analyses import Fitting
from silofit_common.statistics.survey import Declaration
from silofit_server.survey.levels import reference_level, shared_levels, stored_orders

Declared = Mapping[str, Declaration]

NOBODY = "(nobody is censored)"
# Sorted, "died" comes before "survived". So these are taken for censoring wherever they stand.
_NO_EVENT = (
    "0", "false", "no", "none", "no event", "censored", "censor", "alive", "living", "survived", "survivor", "active",
    "event-free", "event free",
)  # fmt: skip


def with_outcome_levels(analysis: Fitting, selection: Selection, declared: Declared) -> Selection:
    name = selection.target or ""
    tree = selection.trees.get(name)
    if tree is None or tree.op not in OF_LEVELS or selection.outcome is None:
        return selection
    if selection.outcome.is_timed:
        labels = _censoring_and_causes(analysis, name, declared)
    elif selection.outcome.is_ordered:
        labels = _in_order(analysis, name, declared)
    else:
        labels = _event(analysis, name, declared)
    return selection.with_tree(name, tree.but(labels=labels))


def _event(analysis: Fitting, name: str, declared: Declared) -> tuple[str, ...]:
    """Of an outcome in two words, the one that is not the reference level is the event, as in R."""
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
    """Where the sites store the two levels in opposite orders, the order cannot say which is the event."""
    others = [level for level in found if key(level) not in (key(name), "yes", "true")]
    if len(others) != 1:
        raise InputError(
            f"The sites store the two levels of the outcome '{name}' in opposite orders. Say which is not the event, "
            f"as in --reference {protected(name)}={found[0]}.",
            for_sites=f"The sites store the two levels of the outcome '{name}' in opposite orders.",
        )
    return others[0]


def _censoring_and_causes(analysis: Fitting, name: str, declared: Declared) -> tuple[str, ...]:
    """As in R, the first level means censored, and numbers are 0 and 1, or 1 and 2."""
    [status] = analysis.model.formula.response.tree.args
    variable = Variable(str(status), str(status), status)
    found = shared_levels(analysis, name, declared, variable.order)
    _check_one_coding(str(status), {site: set(each.levels.get(name, ())) for site, each in declared.items()})
    censored = reference_level(analysis, next(iter(status.columns)), found, variable) if status.op == "column" else None
    if censored is None and not variable.order:
        censored = next((level for level in found if key(level) in _NO_EVENT), None)
    if censored is None:
        censored = found[0] if len(found) > 1 else NOBODY
    causes = tuple(level for level in found if level != censored)
    if not causes:
        raise InputError(
            f"There are no events: {status} is '{censored}' in every row. Check the status and the filter.",
            for_sites="There are no events.",
        )
    return censored, *causes


def _check_one_coding(status: str, levels: Mapping[str, set[str]]) -> None:
    from_0 = [site for site, own in levels.items() if own == {"0", "1"}]
    from_1 = [site for site, own in levels.items() if own == {"1", "2"}]
    if from_0 and from_1 and not any({"0", "2"} <= own for own in levels.values()):
        raise InputError(
            f"The status {status} is 0 or 1 at {listing(from_0)}, and 1 or 2 at {listing(from_1)}. Give the clients "
            f"of the second kind --recode {status}:1=0 --recode {status}:2=1.",
            for_sites=f"The sites code the status {status} differently.",
        )


def _in_order(analysis: Fitting, name: str, declared: Declared) -> tuple[str, ...]:
    """Numbers rise. Words need the order of the formula, or one that the files store."""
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
