"""Each column that an analysis touches has one type at all the sites, before any of them works anything out."""

from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.fields import protected
from silofit_common.formula.dates import HOW_TO_USE_DATES, is_date
from silofit_common.formula.roles import Reading
from silofit_common.names import key, listing
from silofit_common.spec.analyses import Analysis
from silofit_server.survey.columns import Catalogue


def with_settled_types(analysis: Analysis, catalogue: Catalogue, selection: Selection) -> Selection:
    """The selection, with the columns whose numbers are codes. Raises InputError where the sites differ."""
    if analysis.noise:  # no cell decides a type there
        return selection
    for reading in selection.readings:
        _check_type(catalogue, reading, key(reading.column) in map(key, analysis.categorical))
    _check_dates(catalogue, selection)
    codes = (each.column for each in selection.readings if _holds_codes(catalogue, each))
    cleaning = selection.cleaning
    return selection.but(cleaning=cleaning.but(codes=tuple(dict.fromkeys([*cleaning.codes, *codes]))))


def _check_type(catalogue: Catalogue, reading: Reading, is_listed: bool) -> None:
    """A column that is listed under --categorical may have words at one site and numbers at another."""
    name = reading.column
    dates, text, labelled = (catalogue.having(name, kind) for kind in ("date", "text", "labelled"))
    numbers = catalogue.having(name, "number") + catalogue.having(name, "category")
    if reading.role == "gaps" or (reading.role == "category" and is_listed and not labelled):
        return
    if dates and (others := text + labelled + numbers):
        raise InputError(
            f"Column '{name}' holds dates at {listing(dates)} but not at {listing(others)}. Write them there as "
            "dates, such as 2020-03-01, and declare any other cell missing with --na."
        )
    if reading.role == "number":  # the codes behind value labels are numbers, and a site says if it has none
        return
    if (words := text + labelled) and numbers and not (reading.values and not reading.words and not text):
        may_be_listed = not reading.values and not labelled
        raise InputError(
            f"Column '{name}' holds {'text' if text else 'labelled codes'} at {listing(words)} but bare numbers at "
            f"{listing(numbers)}. Say what each number means, as in --recode {protected(name, ':')}:1=Yes, in the job "
            f"or at that site's client."
            + (" If they are all levels as they stand, list the column under --categorical." * may_be_listed)
        )
    if reading.words and numbers and not is_listed:
        raise InputError(
            f"Column '{name}' holds numbers at {listing(numbers)}, and is compared with \"{reading.words[0]}\". "
            f"Compare it with a number, or say what each means, as in --recode "
            f"{protected(name, ':')}:1={reading.words[0]}."
        )
    if reading.goes_by_code and text and labelled:
        raise InputError(
            f"Column '{name}' is compared with a code, and has only words at {listing(text)}. Compare it with a label."
        )


def _check_dates(catalogue: Catalogue, selection: Selection) -> None:
    def holds_dates(column: str) -> bool:
        return bool(catalogue.having(column, "date"))

    trees = {**selection.trees, **({"--where": selection.where} if selection.where else {})}
    for name, tree in trees.items():
        if any(len(catalogue.having(column, "empty")) == len(catalogue.having(column)) for column in tree.columns):
            continue  # it leaves no rows, and that says more than its type would
        if is_date(tree, holds_dates) and name not in selection.categorical:
            raise InputError(f"{name} is a date. {HOW_TO_USE_DATES}.")


def _holds_codes(catalogue: Catalogue, reading: Reading) -> bool:
    """Two spellings of a number in one file are two codes. Then every site's numbers are levels as they are spelled."""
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
