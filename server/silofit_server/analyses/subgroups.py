"""The exposure's effect in each subgroup, from the model in which the two interact."""

import math
from dataclasses import replace

import numpy as np

from silofit_common.errors import InputError
from silofit_common.limits import MAX_EXPOSURE_LEVELS
from silofit_common.results.effects import SubgroupEffect, Subgroups
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import term_of
from silofit_server.analyses.effects import exposure_levels


def subgroups_in(model: ModelFile, exposure: str, variable: str) -> Subgroups:
    """`exposure` and `variable` are features of the model."""
    levels = model.levels.get(variable, [])
    if not 2 <= len(levels) <= MAX_EXPOSURE_LEVELS:
        raise InputError(
            f"A subgroup has 2 to {MAX_EXPOSURE_LEVELS} levels, and '{variable}' has {len(levels) or 1}. "
            f"Cut a number, as in I({variable} > 65)."
        )
    reference, *others = exposure_levels(model, exposure)
    estimates = model.estimates
    own_terms = model.terms_of(exposure)
    empty = _empty_cells(model, exposure, variable)

    def row(of_exposure: str, level: str) -> np.ndarray:
        """The exposure's terms, for somebody with these two levels."""

        def value(name: str) -> float:
            reads = dict(term_of(model.terms[name]).reads)
            return float((reads[exposure] or "1") == of_exposure and reads.get(variable, level) == level)

        return np.array([value(name) if name in own_terms else 0.0 for name in estimates.names])

    effects = []
    errors = np.sqrt(np.abs(np.diag(estimates.covariance)))
    is_aliased = np.isin(estimates.names, list(estimates.unsure)) & (estimates.values == 0)
    is_separated = np.isin(estimates.names, list(estimates.unsure)) & ~is_aliased
    # An empty cell makes a term follow from the rest, and leaves the other cells' contrasts as they are.
    has_unexplained_alias = is_aliased[np.isin(estimates.names, own_terms)].any() and not empty
    every_term = replace(estimates, unsure=frozenset())
    for other in others:
        for level in levels:
            contrast = row(other, level) - row(reference, level)
            found = every_term.combined(contrast[None])
            [error], [df] = found.errors.values(), found.each_df.values()
            # Terms with no finite estimate can cancel. And a robust error is 0 where each cell has one row.
            is_finite = (error or 0.0) < 0.01 * errors[is_separated & (contrast != 0)].min(initial=np.inf)
            has_spread = (error or 0.0) > 1e-6 * errors[~is_separated & (contrast != 0)].max(initial=0.0)
            has_rows = empty.isdisjoint({(other, level), (reference, level)})
            is_known = has_rows and is_finite and has_spread and not has_unexplained_alias
            rows, events = model.level_counts.get(variable, {}).get(level, (None, None))
            effects.append(
                SubgroupEffect(
                    level=level,
                    exposure=f"{exposure}={other}" if exposure in model.levels else exposure,
                    rows=rows,
                    people=model.level_people.get(variable, {}).get(level),
                    events=events,
                    estimate=float(found.values[0]) if is_known else None,
                    error=error if is_known else None,
                    df=None if math.isinf(df) else df,
                )
            )
    interaction = model.terms_of(exposure, variable)
    is_testable = not (has_unexplained_alias or is_separated[np.isin(estimates.names, interaction)].any())
    test = estimates.only(interaction).test() if is_testable else None
    return Subgroups(variable=variable, effects=effects, interaction=test)


def _empty_cells(model: ModelFile, exposure: str, variable: str) -> set[tuple[str, str]]:
    """The pairs of a level of the exposure and one of the variable that no row has.

    A term's mean is the share of the rows in its cell. The cells of the reference levels follow from the margins.
    """
    exposures = exposure_levels(model, exposure)
    shares = {frozenset(term_of(record).reads): record.mean for record in model.terms.values()}
    counts = model.level_counts[variable]
    table = np.zeros((len(exposures), len(counts)))
    reference = list(counts).index(model.reference_levels[variable])
    for line, level in zip(table[1:], exposures[1:], strict=True):
        read = exposure, level if exposure in model.levels else None
        line[:] = [model.rows * shares.get(frozenset([read, (variable, each)]), 0.0) for each in counts]
        if frozenset([read]) in shares:
            line[reference] = model.rows * shares[frozenset([read])] - line.sum()
    table[0] = [rows for rows, _ in counts.values()] - table.sum(axis=0)
    return {(exposures[line], list(counts)[place]) for line, place in np.argwhere(np.abs(table) < 1e-6).tolist()}
