"""From the sites' levels to one shared list of terms."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from silofit_common.console import Say
from silofit_common.design.plan import INTERCEPT, Plan
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Interaction, Level, Number, Term
from silofit_common.errors import InputError
from silofit_common.fields import by_column
from silofit_common.formula.variables import Variable
from silofit_common.limits import MAX_TERMS
from silofit_common.names import key
from silofit_common.spec.analyses import Fitting
from silofit_common.spec.meaning import tree_meaning
from silofit_common.statistics.survey import Declaration
from silofit_server.survey.levels import reference_level, shared_levels
from silofit_server.survey.shapes import Shapes, features_of, formula_of
from silofit_server.survey.splines import power_columns


class Layout(NamedTuple):
    plan: Plan  # unscaled
    references: dict[str, str]  # each category's reference level
    groups: dict[str, list[str]]  # the columns of each term as the user wrote it


def plan_terms(
    analysis: Fitting,
    selection: Selection,
    declared: Mapping[str, Declaration],
    note: Say,
    shapes: Shapes | None = None,
    has_constant: bool | None = None,
) -> Layout:
    """Lay out the terms. Without `shapes`, curves have stand-ins, which will do for counting the terms.

    `has_constant` says whether the model can fit a constant without these terms. By default, if it has an intercept.
    """
    if has_constant is None:
        has_constant = analysis.model.intercept
    formula = formula_of(analysis, selection)
    names = features_of(formula, selection)
    wanted = by_column(analysis.model.references)
    levels = {}
    references = {}
    if key(target := selection.target or "") in wanted and target not in selection.trees:
        note(f"--reference has no effect on '{target}', since that outcome is read as a number.")
    for variable, column in names.items():
        if column not in selection.categorical:
            if key(column) in wanted:
                raise InputError(f"--reference names '{column}', which is not a category. Add it to --categorical.")
        elif len(found := shared_levels(analysis, column, declared, variable.order)) < 2:
            note(f"Column '{column}' is left out: it is constant.")
        else:
            levels[column] = found
            references[column] = reference_level(analysis, column, found, variable) or found[0]

    def columns_of(variable: Variable, whole: bool) -> Sequence[Term]:
        if (column := names[variable]) in selection.categorical:
            return [
                Level(column=column, level=each)
                for each in levels.get(column, ())
                if whole or each != references[column]
            ]
        if variable.shape:
            return shapes.curves[variable] if shapes else power_columns(variable, column, 0.0, 1.0)
        return [Number(column=column)]

    groups: dict[str, list[Term]] = {}
    crossings = formula.terms
    factors = {each for each in names if names[each] in selection.categorical}
    in_full = _in_full(crossings, factors, set(formula.strata), not has_constant)
    for crossing, wholes in zip(crossings, in_full, strict=True):
        parts = [columns_of(each, each in wholes) for each in crossing]
        check_terms([], sum(map(len, groups.values())) + math.prod(map(len, parts)))
        label = ":".join(each.name if each.shape else names[each] for each in crossing)
        groups.setdefault(label, []).extend(
            Interaction(parts=each[::-1]) if len(each) > 1 else each[0] for each in product(*parts[::-1])
        )
    terms = [term for each in groups.values() for term in each]
    check_terms(terms, len(declared) if analysis.model.site_effects else 0)
    named = {label: [term.name for term in each] for label, each in groups.items()}
    return Layout(Plan.unscaled(selection, tuple(terms), levels), references, named)


def _in_full(
    crossings: Sequence[tuple[Variable, ...]], factors: set[Variable], strata: set[Variable], no_intercept: bool
) -> Iterator[set[Variable]]:
    """Yield each term's factors that keep their reference level: as in R, those whose margin no earlier term has.

    The strata count as an earlier term, since each has a baseline of its own.
    """
    of_strata = {tree_meaning(each.tree) for each in strata}
    for index, crossing in enumerate(crossings):
        rests = {each: set(crossing) - {each} for each in crossing if each in factors}
        wholes = {
            each
            for each, rest in rests.items()
            if not all(other in factors and tree_meaning(other.tree) in of_strata for other in rest)
            and not any(rest <= set(earlier) for earlier in crossings[:index])
        }
        if no_intercept and rests:
            wholes = wholes | {next(iter(rests))}
            no_intercept = False
        yield wholes


def check_terms(terms: list[Term], site_intercepts: int = 0) -> None:
    if (count := len(terms) + site_intercepts) > MAX_TERMS:
        raise InputError(f"The model would have {count:,} terms, and the limit is {MAX_TERMS:,}. Use fewer columns.")
    names = [INTERCEPT, *(term.name for term in terms)]
    if len(set(names)) < len(names):
        raise InputError(
            f"Two terms would be named '{max(names, key=names.count)}'. Rename the column.",
            for_sites="Two terms would have one name.",
        )
