"""The lines of a description, from its counts and figures."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.results.description import OTHER, ROWS_VARIABLE, Line
from silofit_common.statistics.description import Describing

FIGURES = ("mean", "sd", "q1", "median", "q3")


@dataclass
class Figures:
    """By group, with all the rows last."""

    groups: list[str | None]  # None is not shown
    cells: Floats
    hidden: Flags
    numbers: Floats  # and then by number: the figures of FIGURES
    weights: Floats | None = None  # the total of each cell's, under propensity weights


def table_lines(request: Describing, table: Figures) -> Iterator[Line]:
    cells = np.where(table.hidden, np.nan, table.cells)
    shown = [-1, *(index for index in range(len(cells) - 1) if table.groups[index] and cells[index, -1] != 0)]
    compared = [index for index in shown[1:] if table.groups[index] != OTHER]

    def line(index: int, variable: str, level: str, statistic: str, value: float) -> Line:
        return Line(str(table.groups[index]), variable, level, statistic, float(value) if np.isfinite(value) else None)

    yield from (line(index, ROWS_VARIABLE, "", "n", cells[index, -1]) for index in shown)
    for name, span in request.spans.items():
        counts = cells[:, span]
        levels = request.levels(name)
        with np.errstate(all="ignore"):
            sizes = counts if table.weights is None else table.weights[:, span] + 0 * counts
            shares = sizes[:, :-1] / sizes[:, -1:]
        if not levels:
            figures = np.where(counts > 0, table.numbers[:, request.numbers.index(name)], np.nan)
        for index in shown:
            yield line(index, name, "", "n", counts[index, -1])
            yield line(index, name, "", "missing", cells[index, -1] - counts[index, -1])
            yield from (
                () if levels else (line(index, name, "", *each) for each in zip(FIGURES, figures[index], strict=True))
            )
            for place, level in enumerate(levels):
                if level != OTHER or counts[-1, place] != 0:
                    yield line(index, name, level, "n", counts[index, place])
                    yield line(index, name, level, "percent", 100 * shares[index, place])
        if pairs := list(combinations(compared, 2)):
            apart = [_shares_apart(*shares[[a, b]]) if levels else _means_apart(*figures[[a, b], :2]) for a, b in pairs]
            yield line(-1, name, "", "smd", float(np.mean(apart)))


def _means_apart(one: Floats, other: Floats) -> float:
    spread = math.sqrt((one[1] ** 2 + other[1] ** 2) / 2)
    return float(abs(one[0] - other[0]) / spread) if spread else math.nan


def _shares_apart(one: Floats, other: Floats) -> float:
    """Return the standardised difference of Yang and Dalton (2012), as in R's tableone."""
    if np.isnan(gap := one - other).any():
        return math.nan
    spread = (np.diag(one + other) - np.outer(one, one) - np.outer(other, other)) / 2
    solved = np.linalg.lstsq(spread, gap, rcond=1e-12)[0]
    return math.sqrt(max(float(gap @ solved), 0.0)) if np.allclose(spread @ solved, gap, atol=1e-9) else math.nan
