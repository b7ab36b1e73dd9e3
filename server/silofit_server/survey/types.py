"""Each column that an analysis touches has one type at all the sites, before any of them works anything out."""

from silofit_common.design.selection import ColumnType, Selection
from silofit_common.errors import InputError
from silofit_common.fields import protected
from silofit_common.formula.dates import HOW_TO_USE_DATES, is_date
from silofit_common.formula.roles import Reading, readings
from silofit_common.formula.tree import Expr
from silofit_common.names import key, listing
from silofit_common.spec.analyses import Analysis
from silofit_server.survey.columns import Catalogue

_OR_LIST_IT = " If they are all levels as they stand, list the column under --categorical."


def with_settled_types(analysis: Analysis, catalogue: Catalogue, selection: Selection) -> Selection:
    """Return the selection with its columns' types, and with those whose numbers are codes.

    Raises InputError where the sites differ.
    """
    if analysis.noise:  # no cell decides a type there
        return selection
    listed = set(map(key, analysis.categorical))
    lent = analysis.propensity.source.categorical if analysis.propensity else ()
    as_text = listed | set(map(key, (*lent, *selection.cleaning.codes)))
    as_text |= {key(each.column) for each in selection.readings if each.is_quoted}
    for reading in selection.readings:
        _check_type(catalogue, reading, key(reading.column) in (as_text if reading.values else listed))
    dated = _dated_columns(catalogue, selection)
    in_doubt = (each for each in selection.readings if each.role == "gaps" or each.values or each.column in dated)
    types = {each.column: _type_of(catalogue, each, as_text, dated) for each in in_doubt}
    codes = (each.column for each in selection.readings if _holds_codes(catalogue, each))
    cleaning = selection.cleaning
    return selection.but(
        cleaning=cleaning.but(codes=tuple(dict.fromkeys([*cleaning.codes, *codes]))),
        types=tuple((name, kind) for name, kind in types.items() if kind),
    )


def _type_of(catalogue: Catalogue, reading: Reading, as_text: set[str], dated: set[str]) -> ColumnType | None:
    """Return the column's type. One site may hold nothing but a placeholder, and the others show what it stands for."""
    if key(reading.column) in as_text:
        return "levels"
    if reading.column in dated:
        return "date"
    return "number" if catalogue.having(reading.column, "number") else None


def _check_type(catalogue: Catalogue, reading: Reading, is_listed: bool) -> None:
    """Refuse types that differ. A column known to hold levels may have words at one site and numbers at another."""
    name = reading.column
    dates, text, labelled = (catalogue.having(name, kind) for kind in ("date", "text", "labelled"))
    numbers = catalogue.having(name, "number") + catalogue.having(name, "category")
    if reading.role == "gaps" or (reading.role == "category" and is_listed and not labelled):
        return
    others = labelled + numbers + ([] if reading.role == "number" else text)  # a site names the text that is no date
    if dates and others:
        raise InputError(
            f"Column '{name}' holds dates at {listing(dates)} but not at {listing(others)}. Write them there as "
            "dates, such as 2020-03-01, and declare any other cell missing with --na."
        )
    if reading.role == "number":  # the codes behind value labels are numbers, and a site says if it has none
        return
    if is_listed and not labelled:
        return
    if (words := text + labelled) and numbers and not (reading.values and not reading.words and not text):
        raise InputError(
            f"Column '{name}' holds {'text' if text else 'labelled codes'} at {listing(words)} but bare numbers at "
            f"{listing(numbers)}. Say what each number means, as in --recode {protected(name, ':')}:1=Yes, in the job "
            f"or at that site's client." + _OR_LIST_IT * (not labelled)
        )
    if reading.words and numbers and not is_listed:
        raise InputError(
            f"Column '{name}' holds numbers at {listing(numbers)}, and is compared with \"{reading.words[0]}\". "
            f"Compare it with a number, or say what each means, as in --recode "
            f"{protected(name, ':')}:1={reading.words[0]}.{_OR_LIST_IT}"
        )
    if reading.goes_by_code and text and labelled:
        raise InputError(
            f"Column '{name}' is compared with a code, and has only words at {listing(text)}. Compare it with a label."
        )


def _dated_columns(catalogue: Catalogue, selection: Selection) -> set[str]:
    """Return the columns that hold dates. Raises InputError for what cannot be done with them.

    A column with more placeholders than dates is text to its site. If it stands where only a date can, it is among
    these, so that the site names the cell that is no date.
    """
    dated = {name for name in selection.sources if catalogue.having(name, "date")}

    def check(name: str, tree: Expr) -> None:
        if is_date(tree, dated.__contains__) and name not in selection.categorical:
            raise InputError(f"{name} is a date. {HOW_TO_USE_DATES}.")

    trees = {**selection.trees, **({"--where": selection.where} if selection.where else {})}
    for name, tree in trees.items():
        if any(len(catalogue.having(column, "empty")) == len(catalogue.having(column)) for column in tree.columns):
            continue  # it leaves no rows, and that says more than its type would
        try:
            check(name, tree)
        except InputError:
            as_numbers = (each.column for each in readings(tree) if each.role == "number")
            dated |= {column for column in as_numbers if catalogue.having(column, "text")}
            check(name, tree)
    return dated


def _holds_codes(catalogue: Catalogue, reading: Reading) -> bool:
    """Return whether a file spells a number in two ways, as codes. Every site's numbers are then levels as spelled."""
    by_site = catalogue.numbers_spelled.get(key(reading.column), {})
    signs = {"category": ("padded", "twice"), "compared": ("padded",)}.get(reading.role, ())
    twice = [site for site, how in by_site.items() if how in signs]
    if twice and (stored := [site for site, how in by_site.items() if how == "stored"]):
        raise InputError(
            f"Column '{reading.column}' spells a number in two ways at {listing(twice)}, like the codes 0389 and 389. "
            f"At {listing(stored)} it is stored as numbers, which do not tell them apart. Store it as text there. "
            "If both spellings mean the same, merge them with --recode at the client that has them."
        )
    return bool(twice)
