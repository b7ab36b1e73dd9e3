"""A category's levels over all the sites: their spelling, their order and the reference."""

from collections import Counter
from collections.abc import Mapping, Sequence

from silofit_common.errors import InputError
from silofit_common.fields import by_column
from silofit_common.formula.variables import Variable
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import as_number, find_level, key, level_key, level_order, listing
from silofit_common.spec.analyses import Analysis, Fitting
from silofit_common.statistics.survey import Declaration
from silofit_server.survey.columns import commonest


def shared_levels(
    analysis: Analysis, column: str, declared: Mapping[str, Declaration], order: Sequence[str]
) -> tuple[str, ...]:
    """Return the levels in the `order` of the formula if it gives one, or else in the files', or else sorted."""
    cased = key(column) in map(key, analysis.cleaning.keep_case)
    spellings: dict[str, list[str]] = {}
    for declaration in declared.values():
        for level in declaration.levels.get(column, ()):
            spellings.setdefault(level_key(level, cased), []).append(level)
    if len(spellings) > MAX_LEVELS:
        raise InputError(
            f"Column '{column}' has {len(spellings):,} levels, and the limit is {MAX_LEVELS}. Leave it out."
        )
    found = sorted(map(commonest, spellings.values()), key=level_order)
    wanted = as_labels(order, column, declared) or _merged(stored_orders(column, declared))
    first = dict.fromkeys(filter(None, (find_level(level, found, cased) for level in wanted)))
    return (*first, *(level for level in found if level not in first))


def as_labels(levels: Sequence[str], column: str, declared: Mapping[str, Declaration]) -> list[str]:
    """Return the levels as labels, since a formula may list a labelled column's levels by their codes."""
    vocabularies = (each.vocabularies[column] for each in declared.values() if column in each.vocabularies)
    labels = {code: label for each in vocabularies if each.kind == "labelled" for label, code in each.codes.items()}
    return [level if (code := as_number(level)) is None else labels.get(code, level) for level in levels]


def stored_orders(column: str, declared: Mapping[str, Declaration]) -> list[tuple[str, ...]]:
    """Return the files' orders, that of most sites first. In a tie, a chosen one goes before the alphabet's."""
    counts = Counter(each.orders[column] for _, each in sorted(declared.items()) if column in each.orders)
    return sorted(counts, key=lambda order: (-counts[order], list(order) == sorted(order, key=level_order)))


def _merged(orders: Sequence[Sequence[str]]) -> list[str]:
    """Merge the orders. The first stands, and a level that only a later one has goes beside its neighbour there."""
    merged: list[str] = []
    for order in orders:
        places = {level_key(level): place for place, level in enumerate(merged)}
        after = next((places[level_key(level)] for level in order if level_key(level) in places), len(merged)) - 1
        added: dict[int, list[str]] = {}
        for level in order:
            after = places.get(level_key(level), after)
            added.setdefault(after, []).extend([] if level_key(level) in places else [level])
        merged = [
            *added.get(-1, ()),
            *(each for place, level in enumerate(merged) for each in (level, *added.get(place, ()))),
        ]
    return merged


def reference_level(analysis: Fitting, column: str, found: Sequence[str], variable: Variable) -> str | None:
    """Return the level that the formula or --reference asks for, if any."""
    for_sites = f"The job names a reference level that column '{column}' does not have."
    if (place := variable.reference_place) is not None:
        if not 1 <= place <= len(found):
            cure = f'A number is a place, as in R. For the level that is named so, write "{place}" in quotes'
            raise InputError(
                f"relevel(): column '{column}' has {len(found)} levels, not {place}. {cure}.", for_sites=for_sites
            )
        return found[place - 1]
    asked = variable.reference or by_column(analysis.model.references).get(key(column), [None])[-1]
    if asked is None:
        return None
    if level := find_level(asked, found, key(column) in map(key, analysis.cleaning.keep_case)):
        return level
    raise InputError(f"Column '{column}' has no level '{asked}'. Its levels are {listing(found)}.", for_sites=for_sites)
