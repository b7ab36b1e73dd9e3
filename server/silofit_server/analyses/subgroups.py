"""The exposure's effect in each subgroup, from the model in which the two interact."""

import math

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
    empty = [dict(term_of(record).reads) for record in model.empty_cells.values()]

    def row(of_exposure: str, level: str) -> np.ndarray:
        """The exposure's terms, for somebody with these two levels."""

        def value(name: str) -> float:
            reads = dict(term_of(model.terms[name]).reads)
            return float((reads[exposure] or "1") == of_exposure and reads.get(variable, level) == level)

        return np.array([value(name) if name in own_terms else 0.0 for name in estimates.names])

    effects = []
    is_unsure = np.isin(estimates.names, list(estimates.unsure))
    # A cell without rows makes another term follow from the rest, and then no coefficient means what it should.
    has_aliased_term = any(model.coefficients[name] == 0 for name in own_terms if name in estimates.unsure)
    for other in others:
        for level in levels:
            contrast = row(other, level) - row(reference, level)
            is_empty = any(each.get(variable) == level and exposure in each for each in empty)
            is_known = not (has_aliased_term or is_empty or contrast[is_unsure].any())
            found = estimates.combined(contrast[None])
            [error], [df] = found.errors.values(), found.each_df.values()
            rows, events = model.level_counts.get(variable, {}).get(level, (None, None))
            effects.append(
                SubgroupEffect(
                    level=level,
                    exposure=f"{exposure}={other}" if exposure in model.levels else exposure,
                    rows=rows,
                    events=events,
                    estimate=float(found.values[0]) if is_known else None,
                    error=error if is_known else None,
                    df=None if math.isinf(df) else df,
                )
            )
    interaction = model.terms_of(exposure, variable)
    is_testable = estimates.unsure.isdisjoint(interaction)
    test = estimates.only(interaction).test() if is_testable else None
    return Subgroups(variable=variable, effects=effects, interaction=test)
