"""Answers of a description. A cell that the site suppresses is sent as zero, with a mark."""

from collections.abc import Iterator, Sequence

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below, grouped
from silofit_client.answers.footprint import for_description
from silofit_client.rows.cells import RowCells
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.maths.suppression import hidden_cells
from silofit_common.statistics.description import QUARTILES, Describing, OwnFigures, OwnTally, Tally, TallyBelow


def group_rows(rows: Rows, request: Describing) -> list[Ints]:
    """Those of each group, and then all."""
    if not (by := rows.selection.by):
        return [rows.train]
    places = _places(rows.columns[by], request.groups)[rows.train]
    return [*(rows.train[places % len(request.groups) == index] for index in range(len(request.groups))), rows.train]


def _places(column: Column, levels: Sequence[str]) -> Ints:
    """Each row's place among the levels, of which the last takes any other. It is -1 where the cell is missing."""
    places = RowCells({"": column}, np.arange(len(column.numbers))).places_among("", levels[:-1])
    return np.where(places == len(levels), -1, places)


def _present(rows: Rows, name: str, chosen: Ints) -> Floats:
    values = rows.columns[name].numbers[chosen]
    return np.asarray(values[~np.isnan(values)])


def _telling(values: Floats, min_count: int) -> bool:
    """Whether their mean and sd would show a few rows: one huge value, or the few that differ from all the others."""
    if min_count < 2 or not len(values):
        return False
    squares = (values - values.mean()) ** 2
    return bool(0 < np.count_nonzero(values != np.median(values)) < min_count or squares.max() > 2 / 3 * squares.sum())


def _cells(rows: Rows, request: Describing, groups: list[Ints], min_count: int) -> tuple[Floats, Flags]:
    sizes = np.array([[len(each)] for each in groups], np.float64)
    tables = []
    marks = []
    small = hidden_cells(sizes, min_count)
    for name in request.variables:
        if levels := request.levels(name):
            places = _places(rows.columns[name], levels)
            table = np.array(
                [np.bincount(places[each] + 1, minlength=len(levels) + 1)[1:] for each in groups], np.float64
            )
            table = np.column_stack([table, table.sum(axis=1)])
            first = small & (np.arange(table.shape[1]) == len(levels))
        else:
            values = [_present(rows, name, each) for each in groups]
            table = np.array([[len(each)] for each in values], np.float64)
            first = small | [[_telling(v, min_count)] for v in values]
        tables.append(table)
        marks.append(hidden_cells(table, min_count, first))
    hidden = np.hstack([*marks, small])
    return np.where(hidden, 0.0, np.hstack([*tables, sizes])), hidden


def _shown_values(site: Site, request: Describing) -> tuple[Floats, Flags, Iterator[tuple[int, int, Floats]]]:
    """The cells, their marks, and the values of each group and number that is not suppressed."""
    rows = site.rows(request.plan.selection)
    cells, hidden = _cells(rows, request, groups := group_rows(rows, request), site.min_count)
    spans = request.spans
    values = (
        (group, number, _present(rows, name, chosen))
        for group, chosen in enumerate(groups)
        for number, name in enumerate(request.numbers)
        if cells[group, spans[name].start]
    )
    return cells, hidden, values


@answers(Tally, for_description)
def tally(site: Site, request: Tally) -> Answer:
    cells, hidden, shown = _shown_values(site, request)
    moments = np.zeros((2, len(cells), len(request.numbers)))
    for group, number, values in shown:
        values = values - (0.0 if request.centres is None else request.centres[group, number])
        moments[:, group, number] = values.sum(), values @ values
    return Answer({"cells": cells, "hidden": hidden, "moments": moments, "grouping": [float(site.min_count > 1)]})


@answers(TallyBelow, for_description)
def tally_below(site: Site, request: TallyBelow) -> Answer:
    counts = np.zeros(request.thresholds.shape)
    for group, number, values in _shown_values(site, request)[2]:
        counts[group, number] = count_below([values], request.thresholds[group, number], site.min_count)
    return Answer({"counts": counts})


@answers(OwnTally, for_description)
def own_tally(site: Site, request: OwnTally) -> Answer:
    cells, hidden, shown = _shown_values(site, request)
    numbers = np.zeros((len(request.numbers), 2 + len(QUARTILES)))
    for _, number, values in shown:
        edges, means = grouped(values, site.min_count)
        numbers[number] = (
            values.mean(),
            values.std(ddof=len(values) > 1),
            *np.quantile(np.repeat(means, np.diff(edges)), QUARTILES),
        )
    return Answer(clear=OwnFigures(cells=cells[-1], hidden=1.0 * hidden[-1], numbers=numbers))
