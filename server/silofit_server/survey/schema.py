"""One meaning for each column's levels and codes, from what the sites declare. Sites that differ stop the run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

from silofit_common.design.schema import ColumnSchema, Vocabulary, clashing_label
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.fields import by_column, protected, recodings
from silofit_common.formula.roles import Reading
from silofit_common.formula.syntax import quoted
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import as_number, key, level_key, level_order, listing, spell
from silofit_common.spec.analyses import Analysis
from silofit_common.statistics.survey import Declaration

Vocabularies = dict[str, Vocabulary]  # of one column, by site


def _by_column(declared: Mapping[str, Declaration]) -> dict[str, Vocabularies]:
    found: dict[str, Vocabularies] = {}
    for site, each in sorted(declared.items()):
        for column, vocabulary in each.vocabularies.items():
            if vocabulary.kind != "empty":
                found.setdefault(column, {})[site] = vocabulary
    return found


def check_schema(analysis: Analysis, selection: Selection, declared: Mapping[str, Declaration]) -> None:
    columns = _by_column(declared)
    listed = set(map(key, analysis.categorical))
    for reading in selection.readings:
        if not (sites := columns.get(reading.column)):
            continue
        if _goes_by_code(selection, reading, sites):
            _check_codings(reading.column, sites)
        has_numbers = any(each.kind == "number" for each in sites.values())
        are_levels = (reading.column, "levels") in selection.types
        has_words = reading.words or any(each.kind == "text" for each in sites.values())
        if has_words and (has_numbers or not are_levels):
            _check_compared_words(selection, reading, sites, are_levels)
    for column in selection.categorical:
        if column not in selection.trees and key(column) not in listed and _is_in_words(columns.get(column, {})):
            _check_shared_levels(analysis, column, declared)


def schema_of(selection: Selection, declared: Mapping[str, Declaration]) -> dict[str, ColumnSchema]:
    schema = {}
    for column, sites in _by_column(declared).items():
        kinds = {each.kind for each in sites.values()}
        is_number = any(each.column == column and each.role == "number" for each in selection.readings)
        levels = {level_key(level): level for each in sites.values() for level in each.levels}
        codes = {key(label): (label, code) for each in sites.values() for label, code in each.codes.items()}
        in_words = _is_in_words(sites) and not is_number and any(as_number(each) is None for each in levels.values())
        schema[column] = ColumnSchema(
            type="date" if "date" in kinds else "words" if in_words else "number",
            levels=tuple(sorted(levels.values(), key=level_order)[:MAX_LEVELS]) if in_words else (),
            codes={} if _clash(sites) else dict(list(codes.values())[:MAX_LEVELS]),
            as_spelled=key(column) in map(key, selection.cleaning.codes),
        )
    return schema


def _is_in_words(sites: Vocabularies) -> bool:
    return any(each.kind in ("text", "labelled") for each in sites.values())


def _goes_by_code(selection: Selection, reading: Reading, sites: Vocabularies) -> bool:
    cleaning = selection.cleaning
    column = key(reading.column)
    changes = recodings(cleaning.recode).get(column, {})
    # A missing code such as 9 does no harm unless some site gives it to a label.
    in_use = {code for each in sites.values() for code in each.codes.values()}
    named = map(as_number, [*by_column(cleaning.na).get(column, ()), *changes, *changes.values()])
    is_partly_labelled = any(each.codes and each.kind == "number" for each in sites.values())
    return reading.goes_by_code or is_partly_labelled or not in_use.isdisjoint(named)


def _clash(sites: Vocabularies) -> tuple[str, str, str] | None:
    """Return two sites whose codings differ, and a label of the first that shows it."""
    codings = {tuple(sorted(each.codes.items())): site for site, each in sites.items() if each.codes}
    for one, other in combinations(sorted(codings.values()), 2):
        if label := clashing_label(sites[one].codes, sites[other].codes):
            return one, other, label
    return None


def _check_codings(column: str, sites: Vocabularies) -> None:
    if clash := _clash(sites):
        one, other, label = clash
        cure = (
            f'Go by its labels, as in {quoted(column)} == "{label}", or list it under --categorical. '
            "In --na and --recode, name labels too. If both sites mean the same, rename a label with --recode at a "
            "client."
        )
        raise InputError(
            f"Column '{column}' is used by its codes, and the sites code it differently: "
            f"{spell(sites[one].codes[label])} is '{label}' at {one}, but not at {other}. {cure}",
            for_sites=f"Column '{column}' is used by its codes, and the sites code it differently.",
        )


def _check_compared_words(selection: Selection, reading: Reading, sites: Vocabularies, are_levels: bool) -> None:
    """Refuse a comparison with a word if a site lacks it and has a level of its own, which may be its spelling.

    Where words and numbers are known to be levels, only a site that shares none of them is in doubt.
    """
    changes = {key(old): new for old, new in recodings(selection.cleaning.recode).get(key(reading.column), {}).items()}
    missing = set(map(key, by_column(selection.cleaning.na).get(key(reading.column), ())))
    levels = {}
    for site, each in sites.items():
        code_of = {key(label): spell(code) for label, code in each.codes.items()}
        kept = (level for level in each.levels if not {key(level), code_of.get(key(level))} & missing)
        renamed = (changes.get(key(level), changes.get(code_of.get(key(level), ""), level)) for level in kept)
        levels[site] = {key(level): level for level in renamed if level}
    holders = Counter(level for each in levels.values() for level in each)
    for word in (word for word in (reading.values if are_levels else reading.words) if holders[key(word)]):
        for site, own in levels.items():
            strange = [level for known_as, level in own.items() if holders[known_as] == 1]
            if key(word) not in own and len(strange) >= (len(own) if are_levels else 1) and len(own) > 1:
                finding = f"'{word}' is rare or absent at {site}, which has"
                raise _other_words(reading.column, site, finding, strange, "--codes" if are_levels else "--categorical")


def _check_shared_levels(analysis: Analysis, column: str, declared: Mapping[str, Declaration]) -> None:
    """Refuse sites whose levels hardly overlap. A column with one level at each site passes, as does factor()."""
    variables = (each for formula in analysis.own_formulas for each in formula.variables)
    if any(each.is_factor and key(each.feature) == key(column) for each in variables):
        return
    levels = {
        site: each.levels[column] for site, each in sorted(declared.items()) if len(each.levels.get(column, ())) > 1
    }
    holders = Counter(level_key(level) for each in declared.values() for level in each.levels.get(column, ()))
    for site, own in levels.items() if len(levels) > 1 else ():
        if all(holders[level_key(level)] == 1 for level in own):
            raise _other_words(column, site, f"No other site shares a level with {site}, which has", own)


def _other_words(
    column: str, site: str, finding: str, levels: Sequence[str], option: str = "--categorical"
) -> InputError:
    trouble = f"Column '{column}' may be coded in another way at {site}."
    return InputError(
        f"{trouble} {finding} {listing(levels, 4)}. If so, give --recode {protected(column, ':')}:OLD=NEW to the job "
        f"or to that site's client. If the sites do have levels of their own, list the column under {option}.",
        for_sites=trouble,
    )
