"""Before a vertical run opens any product of two parties' values, it looks for columns that set few people apart.

No party can see that alone: the only diabetic without insulin has one column at a hospital and one at a pharmacy.
"""

from collections.abc import Mapping

import numpy as np

from silofit_common.arrays import Flags
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.statistics.joined import marks_of
from silofit_common.statistics.training import Fold
from silofit_server.federation.crossing import cross_products
from silofit_server.federation.federation import Federation
from silofit_server.survey.survey import Survey


def refuse_rare_pairs(
    federation: Federation, surveys: Mapping[str, Survey], plans: Mapping[str, Plan], rows: int, fold: Fold | None
) -> None:
    fewest = max(each.min_count for survey in surveys.values() for each in survey.declared.values())
    if fewest < 2:
        return
    marks = {party: marks_of(plan) for party, plan in plans.items()}
    norms = {party: np.full(len(own) + 1, rows**0.5) for party, own in marks.items()}
    for (a, b), counts in cross_products(federation, plans, norms, rows, fold, marks=True).items():
        both = counts[:-1, :-1].round()
        only_one = (counts[:-1, -1:] + counts[-1:, :-1]).round() - 2 * both
        (is_level_a, is_value_a), (is_level_b, is_value_b) = (_kinds(surveys[each], marks[each]) for each in (a, b))
        # Two levels that differ by a few people can be subtracted. A number's sum over a few people is their values.
        people = np.where(np.outer(is_level_a, is_level_b), only_one, 0)
        has_a_value = np.outer(is_value_a, is_level_b | is_value_b) | np.outer(is_level_a, is_value_b)
        people = np.where(has_a_value, both, people)
        for first, second in np.argwhere((people > 0) & (people < fewest)):
            where = " in a cross-validation fold" if fold else ""
            raise InputError(
                f"Refused, by min_level_rows = {fewest}: '{marks[a][first][0]}' at '{a}' and '{marks[b][second][0]}' "
                f"at '{b}' together set too few people apart{where}. Leave one of them out, or merge levels."
            )


def _kinds(survey: Survey, marks: list[tuple[str, str | bool]]) -> tuple[Flags, Flags]:
    """Return which marks are levels, as those of a number with two values are, and which a number's other values."""
    moments = {term.number: each for term, *each in zip(survey.plan.terms, survey.plan.fill, survey.sd, strict=True)}
    moments[survey.plan.selection.target] = [survey.target_mean, survey.target_sd]

    def has_two_values(name: str) -> bool:
        mean, sd = moments.get(name, (0.0, -1.0))
        return is_binary(mean, sd) or is_binary(mean - 1, sd)

    is_level = np.array([isinstance(which, str) or has_two_values(name) for name, which in marks], bool)
    return is_level, ~is_level & np.array([which is False for _, which in marks], bool)
