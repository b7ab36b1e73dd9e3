"""Answers of a description. A cell that the site suppresses is sent as zero, with a mark."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import CounterBelow, grouped
from silofit_client.answers.footprint import for_description
from silofit_client.answers.uses import ALL_ROWS, Use
from silofit_client.rows.cells import RowCells
from silofit_client.rows.matrix import fold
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

MOST_HELD = 2**12  # values of each cell, between two parts of a large table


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


def _counts(rows: Rows, request: Describing) -> dict[str, Floats]:
    """By group: each variable's table, and under no name the sizes."""
    groups = group_rows(rows, request)
    tables = {"": np.array([[len(each)] for each in groups], np.float64)}
    for name in request.variables:
        if levels := request.levels(name):
            places = _places(rows.columns[name], levels)
            counts = np.array([np.bincount(places[each] + 1, minlength=len(levels) + 1)[1:] for each in groups])
            tables[name] = np.column_stack([counts, counts.sum(axis=1)]).astype(np.float64)
        else:
            tables[name] = np.array([[len(_present(rows, name, each))] for each in groups], np.float64)
    return tables


def _cells(site: Site, request: Describing) -> tuple[Floats, Flags]:
    """The counts, and which of them are suppressed. Every site suppresses those that the screening found too small."""
    rows = site.rows(request.plan.selection)
    use = Use.of(rows.selection)
    names = [*request.groups, ALL_ROWS]

    def suppressed(variable: str | None, level: str = "") -> Flags:
        return np.array([[site.cover.suppresses(*use.table_part(variable, group, level))] for group in names])

    tables = fold(lambda part: _counts(part, request), rows.parts())
    sizes = tables.pop("")
    small = _with_complements(sizes, suppressed(None), site.min_count, request.groups, ())
    marks = []
    for name, table in tables.items():
        if levels := request.levels(name):
            first = np.hstack([*(suppressed(name, level) for level in levels), small])
            marks.append(_with_complements(table, first, site.min_count, request.groups, levels))
        else:
            hidden = np.full(table.shape, site.cover.suppresses(*use.table_part(name, None)) and len(sizes) > 1)
            hidden[-1] = site.cover.suppresses(*use.table_part(name, ALL_ROWS))
            marks.append(hidden | hidden[-1])
    hidden = np.hstack([*marks, small])
    return np.where(hidden, 0.0, np.hstack([*tables.values(), sizes])), hidden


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
    """The cells, their marks, and part by part the values of each group and number that is not suppressed."""
    cells, hidden = _cells(site, request)
    spans = request.spans
    values = (
        (group, number, _present(rows, name, chosen))
        for rows in site.rows(request.plan.selection).parts()
        for group, chosen in enumerate(group_rows(rows, request))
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
        moments[:, group, number] += values.sum(), values @ values
    return Answer({"cells": cells, "hidden": hidden, "moments": moments, "grouping": [float(site.min_count > 1)]})


@answers(WeightedTally, for_description)
def weighted_tally(site: Site, request: WeightedTally) -> Answer:
    is_shown = _cells(site, request)[0] > 0
    return Answer(fold(partial(_weighted, request, is_shown), site.rows(request.plan.selection).parts()))


def _weighted(request: WeightedTally, is_shown: Flags, rows: Rows) -> dict[str, Floats]:
    groups = group_rows(rows, request)
    weights = np.ones(len(rows.places)) if rows.row_weights is None else rows.row_weights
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
    return {"cells": totals[0] * is_shown, "squared_weights": totals[1] * is_shown, "moments": moments}


@answers(TallyBelow, for_description)
def tally_below(site: Site, request: TallyBelow) -> Answer:
    counters: dict[tuple[int, int], CounterBelow] = {}
    for group, number, values in _shown_values(site, request)[2]:
        new = CounterBelow(request.thresholds[group, number], site.min_count, keep_ties=True, most_held=MOST_HELD)
        counters.setdefault((group, number), new).add(values)
    counts = np.zeros(request.thresholds.shape)
    for cell, counter in counters.items():
        counts[cell] = counter.counts()
    return Answer({"counts": counts})


@answers(OwnTally, for_description)
def own_tally(site: Site, request: OwnTally) -> Answer:
    """A large table's own quartiles are those of its sample."""
    rows = site.rows(request.plan.selection)
    cells, hidden = _cells(site, request)
    numbers = np.zeros((len(request.numbers), 2 + len(QUARTILES)))
    for number, name in enumerate(request.numbers):
        if count := cells[-1, request.spans[name].start]:
            mean = sum(_present(part, name, part.train).sum() for part in rows.parts()) / count
            squares = sum(((_present(part, name, part.train) - mean) ** 2).sum() for part in rows.parts())
            edges, means = grouped(_present(rows, name, rows.train), site.min_count, keep_ties=True)
            quartiles = np.quantile(np.repeat(means, np.diff(edges)), QUARTILES)
            numbers[number] = mean, np.sqrt(squares / max(count - 1, 1)), *quartiles
    return Answer(clear=OwnFigures(cells=cells[-1], hidden=1.0 * hidden[-1], numbers=numbers))
