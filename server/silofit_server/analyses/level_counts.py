"""The rows and the events at each level of a model's categories, as a paper's table shows them."""

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.limits import SMALLEST_CELL
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.effects import LevelCounts
from silofit_common.statistics.request import Request


def level_count_requests(plan: Plan) -> list[Request]:
    return [LevelCounts(plan=plan)] if plan.selection.categorical else []


def level_counts(model: ModelSpec, plan: Plan, totals: Floats) -> dict[str, dict[str, tuple[int, int | None]]]:
    """A category's events are left out if a level has only one or two, or all but one or two."""
    outcome = plan.selection.outcome
    has_events = outcome is not None and outcome.has_events and not model.formula.trials
    found: dict[str, dict[str, tuple[int, int | None]]] = {}
    pairs = iter(totals[:, :2].tolist())
    for column, levels in plan.levels.items():
        own = {level: next(pairs) for level in levels}
        cells = [each for rows, events in own.values() for each in (events, rows - events)]
        is_shown = has_events and not any(0 < each < SMALLEST_CELL or each % 1 for each in cells)
        found[column] = {
            level: (round(rows), round(events) if is_shown else None) for level, (rows, events) in own.items()
        }
    return found


def level_people(plan: Plan, totals: Floats) -> dict[str, dict[str, int]]:
    """Somebody whose level changes counts at each."""
    people = iter(totals[:, 2].tolist())
    return {column: {level: round(next(people)) for level in levels} for column, levels in plan.levels.items()}
