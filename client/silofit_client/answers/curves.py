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
    for place, group in enumerate(request.groups):
        sums["at_the_start"][place] = np.count_nonzero((groups == place) & (start == 0))
        steps = list(pairwise(_edges_of(site, request, group)))
        for kind, (members, times) in enumerate(kinds):
            own = times[members & (groups == place)]
            cells = cells_of(grid, own)
            counts, totals = (np.bincount(cells, each, len(grid) + 1) for each in (None, _rounded(grid, own)))
            for first, last in steps:
                sums["counts"][place, kind, last - 1] = counts[first:last].sum()
                sums["times"][place, kind, last - 1] = totals[first:last].sum()
                sums["joined"][place, last - 1] = 0
    return Answer(dict(sums))
