"""The counts behind survival curves. They are given only for steps of time that the screening found large enough."""

from itertools import pairwise

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import over_the_rows
from silofit_client.answers.survival import group_of_each
from silofit_client.answers.uses import Use
from silofit_client.site import Site
from silofit_common.arrays import Floats, Ints
from silofit_common.maths.curve_steps import step_edges
from silofit_common.statistics.survival import CurveSteps

PARTS_OF_A_CELL = 10  # a time is rounded to one of these


def cells_of(grid: tuple[float, ...], times: Floats) -> Ints:
    """A cell includes its end. The cell after the grid's last has no end."""
    return np.searchsorted(grid, times * (1 - 1e-12))


def _rounded(grid: tuple[float, ...], times: Floats) -> Floats:
    marks = np.interp(np.arange(PARTS_OF_A_CELL * len(grid) + 1) / PARTS_OF_A_CELL, range(len(grid) + 1), (0, *grid))
    return np.asarray(marks[np.searchsorted((marks[1:] + marks[:-1]) / 2, times)])


def _to_two_digits(weights: Floats) -> Floats:
    """The exact total of three people's weights could be searched for their values."""
    units = 10.0 ** np.floor(np.log10(weights) - 1)
    return np.asarray(np.round(weights / units) * units)


def _edges_of(site: Site, request: CurveSteps, group: str) -> list[int]:
    use = Use.of(request.plan.selection)
    cells = len(use.selection.grid)
    # If the whole group has only a few events or censorings, the curve can still run up to the first of them.
    has_too_few = site.cover.suppresses(*use.step_name(group, 0, cells + 1))

    def is_too_small(first: int, last: int) -> bool:
        return site.cover.suppresses(*use.step_name(group, first, last, of_anybody=has_too_few and last > cells))

    return step_edges(cells, request.preferred, is_too_small)


@answers(CurveSteps, over_the_rows)
def curve_steps(site: Site, request: CurveSteps) -> Answer:
    grid = request.plan.selection.grid
    block = site.design(request.plan).whole
    stop = block.at_risk.stop
    start = np.zeros(len(block)) if block.at_risk.start is None else block.at_risk.start
    groups = group_of_each(site, request)
    kinds = [*((block.y == kind, stop) for kind in range(len(request.causes) + 1)), (start > 0, start)]
    sums = {name: np.zeros(each.shape) for name, each in request.sums().items()}
    sums["joined"] += 1
    weights = None if block.row_weights is None else _to_two_digits(block.row_weights)
    for place, group in enumerate(request.groups):
        sums["at_the_start"][place] = np.count_nonzero((groups == place) & (start == 0))
        if weights is not None:
            own = weights[(groups == place) & (start == 0)]
            sums["weight_at_the_start"][:, place] = own.sum(), own @ own
        steps = list(pairwise(_edges_of(site, request, group)))
        for kind, (members, times) in enumerate(kinds):
            chosen = members & (groups == place)
            rounded = _rounded(grid, times[chosen])
            summed = [(sums["counts"], np.ones(len(rounded))), (sums["times"], rounded)]
            if weights is not None:
                own = weights[chosen]
                summed += zip(sums["weights"], (own, own**2, own * rounded), strict=True)
            for table, values in summed:
                by_cell = np.bincount(cells_of(grid, times[chosen]), values, len(grid) + 1)
                for first, last in steps:
                    table[place, kind, last - 1] = by_cell[first:last].sum()
        sums["joined"][place, [last - 1 for _, last in steps]] = 0
    return Answer(dict(sums))
