"""From the sites' levels to one shared list of terms."""

from collections.abc import Mapping

from silofit_common.console import Say
from silofit_common.design.plan import Plan, Selection
from silofit_common.design.terms import Level, Number, Term
from silofit_common.errors import InputError
from silofit_common.job import Job, by_column
from silofit_common.limits import MAX_LEVELS, MAX_TERMS
from silofit_common.names import key, level_key, level_order, listing
from silofit_common.protocol.survey import Declaration
from silofit_common.results.model import INTERCEPT
from silofit_server.survey.columns import commonest


def plan_terms(
    job: Job, selection: Selection, declared: Mapping[str, Declaration], note: Say
) -> tuple[Plan, dict[str, str]]:
    """An unscaled plan, and each category's reference level."""
    wanted = by_column(job.reference)
    terms, levels, references = list[Term](), {}, {}
    for column in selection.features:
        if column not in selection.categorical:
            if key(column) in wanted:
                raise InputError(f"--reference names '{column}', which is not a category. Add it to --categorical.")
            terms.append(Number(column=column))
            continue
        cased = key(column) in map(key, job.keep_case)
        found = _shared_levels(column, declared, cased)
        if len(found) < 2:
            note(f"Column '{column}' is left out: it is constant.")
            continue
        reference = found[0]
        for level in wanted.get(key(column), []):
            reference = next((each for each in found if level_key(each, cased) == level_key(level, cased)), "")
            if not reference:
                raise InputError(
                    f"Column '{column}' has no level '{level}'. Its levels are {listing(found)}.",
                    for_sites=f"--reference names a level that column '{column}' does not have.",
                )
        levels[column], references[column] = found, reference
        terms += [Level(column=column, level=level) for level in found if level != reference]
    if job.no_intercept and references:
        forced = listing(f"{column}={level}" for column, level in references.items())
        note(f"With --no-intercept a category still has a reference level, so the fit is through zero at {forced}.")
    check_terms(terms, len(declared) if job.site_effects else 0)
    return Plan.unscaled(selection, tuple(terms), levels), references


def check_terms(terms: list[Term], site_intercepts: int = 0) -> None:
    if (count := len(terms) + site_intercepts) > MAX_TERMS:
        raise InputError(f"The model would have {count:,} terms, and the limit is {MAX_TERMS:,}. Use fewer columns.")
    names = [INTERCEPT, *(term.name for term in terms)]
    if len(set(names)) < len(names):
        raise InputError(
            f"Two terms would be named '{max(names, key=names.count)}'. Rename the column.",
            for_sites="Two terms would have one name.",
        )


def _shared_levels(column: str, declared: Mapping[str, Declaration], cased: bool) -> tuple[str, ...]:
    spellings: dict[str, list[str]] = {}
    for declaration in declared.values():
        for level in declaration.levels.get(column, ()):
            spellings.setdefault(level_key(level, cased), []).append(level)
    if len(spellings) > MAX_LEVELS:
        raise InputError(
            f"Column '{column}' has {len(spellings):,} levels, and the limit is {MAX_LEVELS}. Leave it out."
        )
    return tuple(sorted((commonest(each) for each in spellings.values()), key=level_order))
