"""Answers of a description. A cell that the site suppresses is sent as zero, with a mark."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import over_the_rows_of
from silofit_client.rows.cells import RowCells
from silofit_client.rows.matrix import added_up
from silofit_client.rows.selected import Rows
from silofit_client.rules.inputs import People
from silofit_client.rules.suppression import CounterBelow
from silofit_client.site import Site
from silofit_client.tables.column import Column
from silofit_client.uses.table import TableUse
from silofit_common.arrays import Flags, Floats, Ints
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

for_description = over_the_rows_of(TableUse)


def group_rows(rows: Rows, request: Describing) -> list[Ints]:
    """Return the rows of each group, and then all."""
    if not (by := rows.selection.by):
        return [rows.train]
    places = _places(rows.columns[by], request.groups)[rows.train]
    return [*(rows.train[places % len(request.groups) == index] for index in range(len(request.groups))), rows.train]


def _places(column: Column, levels: Sequence[str]) -> Ints:
    """Return each row's place among the levels, of which the last takes any other. It is -1 for a missing cell."""
    places = RowCells({"": column}, np.arange(len(column.numbers))).places_among("", levels[:-1])
    return np.where(places == len(levels), -1, places)


def _present(rows: Rows, name: str, chosen: Ints) -> People:
    values = rows.columns[name].numbers[chosen]
    return People.with_values(rows.person_of(chosen), values, ~np.isnan(values), rows.blur_of(chosen))


def _counts(rows: Rows, request: Describing) -> dict[str, Floats]:
    """Count by group: each variable's table, and last, under no name, the sizes."""
    groups = group_rows(rows, request)
    blur = rows.counts_as
    tables = {}
    for name in request.variables:
        if levels := request.levels(name):
            places = _places(rows.columns[name], levels)
            counts = np.array([np.bincount(places[each] + 1, blur[each], len(levels) + 1)[1:] for each in groups])
            tables[name] = np.column_stack([counts, counts.sum(axis=1)]).astype(np.float64)
        else:
            tables[name] = np.array([[_present(rows, name, each).weights.sum()] for each in groups], np.float64)
    return tables | {"": np.array([[blur[each].sum()] for each in groups], np.float64)}


def _cells(site: Site, request: Describing) -> tuple[Floats, Flags]:
    """Return the counts, and which of them are suppressed."""
    tables = added_up(lambda part: _counts(part, request), site.rows(request.plan.selection).parts())
    hidden = TableUse.of(request.plan.selection).hidden_cells(request, tables, site.suppression)
    return np.where(hidden, 0.0, np.hstack(list(tables.values()))), hidden


def _shown_values(site: Site, request: Describing) -> tuple[Floats, Flags, Iterator[tuple[int, int, People]]]:
    """Return the cells, their marks, and part by part the values of each group and number that is not suppressed."""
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
    for group, number, people in shown:
        values = people.values - (0.0 if request.centres is None else request.centres[group, number])
        moments[:, group, number] += (people.weights * values).sum(), people.weights * values @ values
    return Answer(
        {"cells": cells, "hidden": hidden, "moments": moments, "grouping": [float(site.suppression.is_in_force)]}
    )


@answers(WeightedTally, for_description)
def weighted_tally(site: Site, request: WeightedTally) -> Answer:
    is_shown = _cells(site, request)[0] > 0
    return Answer(added_up(partial(_weighted, request, is_shown), site.rows(request.plan.selection).parts()))


def _weighted(request: WeightedTally, is_shown: Flags, rows: Rows) -> dict[str, Floats]:
    groups = group_rows(rows, request)
    weights = np.ones(len(rows.places)) if rows.row_weights is None else rows.row_weights
    totals = np.zeros((2, *is_shown.shape))
    moments = np.zeros((2, len(groups), len(request.numbers)))
    for group, chosen in enumerate(groups):
        own = (weights * rows.counts_as)[chosen]
        members = []  # of each cell, in the order of `spans`
        for name in request.variables:
            levels = request.levels(name)
            places = _places(rows.columns[name], levels)[chosen] if levels else None
            members += [*(places == place for place in range(len(levels))), ~rows.columns[name].is_missing[chosen]]
        totals[:, group] = np.array([own, own * weights[chosen]]) @ np.array([*members, np.ones(len(chosen))]).T
        for number, name in enumerate(request.numbers):
            centre = 0.0 if request.centres is None else request.centres[group, number]
            values = np.nan_to_num(rows.columns[name].numbers[chosen] - centre)
            moments[:, group, number] = np.array([values, values**2]) @ own * is_shown[group, request.spans[name].start]
    return {"cells": totals[0] * is_shown, "squared_weights": totals[1] * is_shown, "moments": moments}


@answers(TallyBelow, for_description)
def tally_below(site: Site, request: TallyBelow) -> Answer:
    counters: dict[tuple[int, int], CounterBelow] = {}
    for group, number, people in _shown_values(site, request)[2]:
        new = CounterBelow(site.suppression, request.thresholds[group, number], keep_ties=True, most_held=MOST_HELD)
        counters.setdefault((group, number), new).add(people)
    counts = np.zeros(request.thresholds.shape)
    for cell, counter in counters.items():
        counts[cell] = counter.counts()
    return Answer({"counts": counts})


def _total(rows: Rows, name: str, centre: float, power: int) -> float:
    parts = (_present(part, name, part.train) for part in rows.parts())
    return float(sum((each.weights * (each.values - centre) ** power).sum() for each in parts))


@answers(OwnTally, for_description)
def own_tally(site: Site, request: OwnTally) -> Answer:
    """Answer with the site's own figures. A large table's quartiles are those of its sample."""
    rows = site.rows(request.plan.selection)
    cells, hidden = _cells(site, request)
    numbers = np.zeros((len(request.numbers), 2 + len(QUARTILES)))
    for number, name in enumerate(request.numbers):
        if count := cells[-1, request.spans[name].start]:
            mean = _total(rows, name, 0.0, 1) / count
            squares = _total(rows, name, mean, 2)
            edges, means = site.suppression.grouped(_present(rows, name, rows.train), keep_ties=True)
            quartiles = np.quantile(np.repeat(means, np.diff(np.rint(edges).astype(int))), QUARTILES)
            numbers[number] = mean, np.sqrt(squares / max(count - 1, 1)), *quartiles
    return Answer(clear=OwnFigures(cells=cells[-1], hidden=1.0 * hidden[-1], numbers=numbers))
