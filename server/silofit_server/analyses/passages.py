"""Getting the life table of each group: from the times as they are, or else from people who are grouped in time."""

import math
from dataclasses import dataclass, field

import numpy as np

from silofit_common.arrays import Floats, Ints
from silofit_common.design.plan import Plan
from silofit_common.design.selection import ForCurves
from silofit_common.errors import InputError
from silofit_common.maths.times import CENSORING, ENTRY, cells_of, to_digits, with_ties_joined
from silofit_common.statistics.curves import ExactPassages, GroupedPassages
from silofit_common.statistics.request import Sums
from silofit_server.federation.federation import Federation

MOST_TICKS = 8
JUST_BEFORE = 1 - 1e-6
# The round times of one decade. Two neighbours differ by 2.5% at most, and every whole number up to 100 is among them.
DECADE = (*range(100, 200, 2), *range(200, 500, 5), *range(500, 1000, 10))


@dataclass(frozen=True)
class GroupPassages:
    lines: Floats  # as `LifeTable.of` takes them
    withheld: list[int] = field(default_factory=list)  # the causes that have too few events
    exact_at: set[float] | None = None  # the times whose number at risk is exact. None is all times


def tick_for(end: float) -> float:
    """Return the round distance between the ticks of an axis that runs to this end."""
    unit = 10.0 ** math.floor(math.log10(end / MOST_TICKS))
    return next(each * unit for each in (1, 2, 2.5, 5, 10) if each * unit * MOST_TICKS >= end)


def multiples(tick: float, count: int) -> list[float]:
    return [float(f"{place * tick:.6g}") for place in range(1, count + 1)]


def exact_passages(federation: Federation, plan: Plan, marks: tuple[float, ...]) -> list[GroupPassages] | None:
    """Ask for each time, or return None if some site keeps them back. One within rounding of a mark is that mark."""
    request = ExactPassages(plan=plan)
    answers = [each.lines for _, each in sorted(federation.ask(request).clear.items())]
    if any(each is None for each in answers):
        return None
    if any(each.ndim != 2 or each.shape[1] != 6 or (np.abs(each[:, 1]) >= request.kinds).any() for each in answers):
        raise InputError("A site's times for the curves are malformed.")
    lines = np.vstack(answers)
    lines[:, 2] = to_digits(with_ties_joined(lines[:, 2]), 12)
    for mark in marks:
        lines[np.isclose(lines[:, 2], mark, rtol=1e-9, atol=0), 2] = mark
    return [GroupPassages(lines[lines[:, 0] == place, 1:]) for place in range(len(request.groups))]


def grouped_request(plan: Plan, mean: float, sd: float, marks: tuple[float, ...], fewest: int) -> GroupedPassages:
    """Return the request for grouped times, on a grid that suits the follow-up times' `mean` and `sd`.

    A cut just before a mark makes its number at risk exact, and a cut at the mark its survival nearly so.
    """
    power = math.floor(math.log10(mean + 3 * sd))
    times = {float(f"{each}e{decade - 2}") for decade in range(power - 4, power + 2) for each in DECADE}
    if sd > 1e-4 * mean:  # on a scale such as age, the times are close together beside their size
        unit = 10.0 ** math.floor(math.log10(sd / 10))
        near = range(math.floor(max(mean - 3 * sd, 50 * unit) / unit), math.ceil((mean + 3 * sd) / unit))
        times |= {float(f"{place * unit:.9g}") for place in near}
    cuts = [*(each * JUST_BEFORE for each in marks), *marks]
    grid = tuple(sorted(times | set(cuts)))
    return GroupedPassages(
        plan=plan.but(selection=plan.selection.but(made_for=ForCurves(grid=grid))),
        marks=tuple(grid.index(each) + 1 for each in cuts),
        fewest=fewest,
    )


def grouped_passages(request: GroupedPassages, sums: Sums, marks: tuple[float, ...]) -> list[GroupPassages]:
    """Return each group's passages, in which the people of a span all pass at their mean time."""
    found = []
    for place in range(len(request.groups)):
        counts, times = sums["counts"][place], sums["times"][place]
        weights, squares = sums["weights"][:, place] if len(sums["weights"]) else (counts, counts)
        kinds, cells = np.nonzero(counts)
        lines = np.column_stack([kinds, *(each[kinds, cells] for each in (times, counts, weights, squares))])
        timeless = sums["timeless"][place]
        censored_among = np.where(kinds == request.kinds - 1, 0, timeless[kinds, cells])
        lines[:, 1] = to_digits(lines[:, 1] / (lines[:, 2] + censored_among), 9)
        _join_censorings_and_entries(lines, request)
        lines = np.vstack([lines, *_timeless_lines(lines, cells, timeless, request.kinds)])
        exact_at = {mark for mark, is_uncut in zip(marks, sums["uncut"][place], strict=False) if not is_uncut}
        found.append(GroupPassages(lines, (np.flatnonzero(sums["withheld"][place]) + 1).tolist(), exact_at))
    return found


def _join_censorings_and_entries(lines: Floats, request: GroupedPassages) -> None:
    """Give one time to those of one cell. Where follow-up is split into rows, no event may fall between the two."""
    cells = cells_of(request.plan.selection.grid, lines[:, 1])
    is_entry = lines[:, 0] == request.kinds - 1
    for cell in np.intersect1d(cells[is_entry], cells[lines[:, 0] == CENSORING]):
        both = (cells == cell) & (is_entry | (lines[:, 0] == CENSORING))
        lines[both, 1] = to_digits(np.average(lines[both, 1], weights=lines[both, 2]), 9)


def _timeless_lines(lines: Floats, cells: Ints, timeless: Floats, kinds: int) -> list[Floats]:
    """Return lines for a few people without a time. They leave after the others in their span, or enter before."""
    found = []
    for among, cell in zip(*np.nonzero(timeless), strict=True):
        is_entry = among == kinds - 1
        others = lines[(cells == cell) & (lines[:, 0] < kinds - 1 if is_entry else lines[:, 0] == among)]
        _, time, count, weights, squares = others[others[:, 2].argmax()]
        share = timeless[among, cell] / count
        kind, time = (ENTRY, time * JUST_BEFORE) if is_entry else (CENSORING, time)
        found.append(np.array([kind, time, timeless[among, cell], share * weights, share * squares]))
    return found
