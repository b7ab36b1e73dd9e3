"""Answers of a description. A cell that the site suppresses is sent as zero, with a mark."""

from collections.abc import Iterator, Sequence

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below, grouped
from silofit_client.answers.footprint import for_description
from silofit_client.answers.uses import ALL_ROWS, Use
from silofit_client.rows.cells import RowCells
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.maths.suppression import hidden_cells
from silofit_common.statistics.description import (
    QUARTILES,
    Describing,
    OwnFigures,
    OwnTally,
    Tally,
    TallyBelow,
    WeightedTally,
)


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


def _cells(site: Site, request: Describing, groups: list[Ints]) -> tuple[Floats, Flags]:
    """The counts, and which of them are suppressed. Every site suppresses those that the screening found too small."""
    rows = site.rows(request.plan.selection)
    use = Use.of(rows.selection)
    names = [*request.groups, ALL_ROWS]

    def suppressed(variable: str | None, level: str = "") -> Flags:
        return np.array([[site.cover.suppresses(*use.table_part(variable, group, level))] for group in names])

    sizes = np.array([[len(each)] for each in groups], np.float64)
    small = _with_complements(sizes, suppressed(None), site.min_count, request.groups, ())
    tables = []
    marks = []
    for name in request.variables:
        if levels := request.levels(name):
            places = _places(rows.columns[name], levels)
            counts = np.array([np.bincount(places[each] + 1, minlength=len(levels) + 1)[1:] for each in groups])
            table = np.column_stack([counts, counts.sum(axis=1)]).astype(np.float64)
            first = np.hstack([*(suppressed(name, level) for level in levels), small])
            marks.append(_with_complements(table, first, site.min_count, request.groups, levels))
        else:
            table = np.array([[len(_present(rows, name, each))] for each in groups], np.float64)
            hidden = np.full(table.shape, site.cover.suppresses(*use.table_part(name, None)) and len(groups) > 1)
            hidden[-1] = site.cover.suppresses(*use.table_part(name, ALL_ROWS))
            marks.append(hidden | hidden[-1])
        tables.append(table)
    hidden = np.hstack([*marks, small])
    return np.where(hidden, 0.0, np.hstack([*tables, sizes])), hidden


def _with_complements(
    table: Floats, small: Flags, min_count: int, groups: Sequence[str], levels: Sequence[str]
) -> Flags:
    """The small cells, and enough others that the margins do not give them back.

    The others are chosen without the site's own counts, so that every site chooses the same. Rare levels that no site
    has named are judged here alone.
    """
    is_other = np.zeros(table.shape, bool)
    is_other[len(groups) - 1] = bool(groups)
    is_other[:, len(levels) - 1] |= bool(levels)
    stand_in = np.where(small, 1.0, np.where(is_other, 0.0, 2.0 * min_count))
    few_others = is_other & (table > 0) & (table < min_count)
    return np.asarray(hidden_cells(stand_in, min_count, small) | few_others)


def _shown_values(site: Site, request: Describing) -> tuple[Floats, Flags, Iterator[tuple[int, int, Floats]]]:
    """The cells, their marks, and the values of each group and number that is not suppressed."""
    rows = site.rows(request.plan.selection)
    cells, hidden = _cells(site, request, groups := group_rows(rows, request))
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


@answers(WeightedTally, for_description)
def weighted_tally(site: Site, request: WeightedTally) -> Answer:
    rows = site.rows(request.plan.selection)
    groups = group_rows(rows, request)
    weights = np.ones(len(rows.places)) if rows.row_weights is None else rows.row_weights
    is_shown = _cells(site, request, groups)[0] > 0
    totals = np.zeros((2, *is_shown.shape))
    moments = np.zeros((2, len(groups), len(request.numbers)))
    for group, chosen in enumerate(groups):
        own = weights[chosen]
        members = []  # of each cell, in the order of `spans`
        for name in request.variables:
            levels = request.levels(name)
            places = _places(rows.columns[name], levels)[chosen] if levels else None
            members += [*(places == place for place in range(len(levels))), ~rows.columns[name].is_missing[chosen]]
        totals[:, group] = np.array([own, own**2]) @ np.array([*members, np.ones(len(chosen))]).T
        for number, name in enumerate(request.numbers):
            centre = 0.0 if request.centres is None else request.centres[group, number]
            values = np.nan_to_num(rows.columns[name].numbers[chosen] - centre)
            moments[:, group, number] = np.array([values, values**2]) @ own * is_shown[group, request.spans[name].start]
    return Answer({"cells": totals[0] * is_shown, "squared_weights": totals[1] * is_shown, "moments": moments})


@answers(TallyBelow, for_description)
def tally_below(site: Site, request: TallyBelow) -> Answer:
    counts = np.zeros(request.thresholds.shape)
    for group, number, values in _shown_values(site, request)[2]:
        counts[group, number] = count_below([values], request.thresholds[group, number], site.min_count, keep_ties=True)
    return Answer({"counts": counts})


@answers(OwnTally, for_description)
def own_tally(site: Site, request: OwnTally) -> Answer:
    cells, hidden, shown = _shown_values(site, request)
    numbers = np.zeros((len(request.numbers), 2 + len(QUARTILES)))
    for _, number, values in shown:
        edges, means = grouped(values, site.min_count, keep_ties=True)
        numbers[number] = (
            values.mean(),
            values.std(ddof=len(values) > 1),
            *np.quantile(np.repeat(means, np.diff(edges)), QUARTILES),
        )
    return Answer(clear=OwnFigures(cells=cells[-1], hidden=1.0 * hidden[-1], numbers=numbers))
