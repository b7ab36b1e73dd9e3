"""A survival curve gives its people only in spans of time that hold enough of them, and with rounded times."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.maths.grouping import sums_by
from silofit_common.maths.times import CENSORING, ENTRY, cells_of, to_digits

PARTS_OF_A_CELL = 10  # a time is rounded to one of these
WEIGHT_DIGITS = 2  # the exact total of three people's weights could be searched for their values
COUNT, TIME, WEIGHT, SQUARE = range(4)  # what is added up for each cell


def totals_by_cell(grid: tuple[float, ...], times: Floats, weights: Floats, blur: Floats) -> Floats:
    """Add up some passages in each cell. A time past the grid's end is taken as a tenth further than that."""
    cells = cells_of(grid, times)
    edges = np.array([0.0, *grid, 1.1 * grid[-1]])
    low, width = edges[cells], np.diff(edges)[cells]
    parts = np.clip(np.round((times - low) / width * PARTS_OF_A_CELL), times > 0, PARTS_OF_A_CELL)
    weights = to_digits(weights, WEIGHT_DIGITS)
    values = np.column_stack([np.ones(len(cells)), low + width * parts / PARTS_OF_A_CELL, weights, weights**2])
    return sums_by(cells, values * blur[:, None], len(grid) + 1)


@dataclass(frozen=True)
class Spans:
    """What may be given of one curve. A span's figures stand in its last cell."""

    totals: Floats  # by kind of passage and by cell
    timeless: Floats  # the censorings or late entries that are too few for spans of their own
    uncut: Flags  # whether a span runs past each mark
    withheld: Flags  # the causes that have too few events


def in_spans(by_cell: Floats, people: Ints, is_used: Flags, need: int, marks: Sequence[int]) -> Spans:
    """Join one curve's cells into spans. `people` and `is_used` are what all the sites have, by kind and by cell.

    A cause with too few events counts as censoring, and gets no curve. Censorings or late entries that are too few are
    counted in the spans of the first kind that has enough. The times of those censorings join its totals. Left out,
    they would be the remainder of the total follow-up.
    """
    by_cell, people, is_used = by_cell.copy(), people.copy(), is_used.copy()
    causes = range(1, len(people) - 1)
    spans = Spans(
        np.zeros_like(by_cell), np.zeros(people.shape), np.zeros(len(marks), bool), np.zeros(len(causes), bool)
    )
    for cause in causes:
        if is_used[cause].any() and people[cause].sum() < need:
            spans.withheld[cause - 1] = True
            for each in (by_cell, people, is_used):
                each[CENSORING] += each[cause]
                each[cause] = 0
    has_enough = people.sum(axis=1) >= need
    lead = next((kind for kind in (*causes, CENSORING) if has_enough[kind]), None)
    if lead is None:
        spans.withheld[:] = is_used.any()
        return spans
    for kind in np.flatnonzero(is_used.any(axis=1)):
        shaping = kind if has_enough[kind] else lead
        # A span that is empty of the lead's people could not place the others.
        others = is_used[~has_enough].any(axis=0) if shaping == lead else False
        edges = span_edges(people[shaping], is_used[shaping] | others, need, marks)
        totals = np.add.reduceat(by_cell[kind], edges[:-1])
        last_cells = np.array(edges[1:]) - 1
        spans.uncut[~np.isin(marks, edges)] = True
        if has_enough[kind]:
            spans.totals[kind, last_cells] += totals
        else:
            spans.timeless[lead if kind == CENSORING else ENTRY, last_cells] = totals[:, COUNT]
            spans.totals[lead, last_cells, TIME] += totals[:, TIME] if kind == CENSORING else 0
    return spans


def span_edges(people: Ints, is_used: Flags, need: int, marks: Iterable[int]) -> list[int]:
    """Cut a span in two for as long as both parts hold `need` people. At one of the `marks`, a part may also be empty.

    `people` counts each cell's, and `is_used` says which cells have any row. The other cuts are tried from the coarsest
    to the finest, in an order that no data decide. So an edge says little of where its nearest person is.
    """
    cells = len(people)
    people_before, used_before = (np.cumsum(np.append(0, each)).tolist() for each in (people, is_used))
    edges = [0, cells]

    def is_enough(first: int, last: int, may_be_empty: bool) -> bool:
        is_empty = used_before[first] == used_before[last]
        return people_before[last] - people_before[first] >= need or (may_be_empty and is_empty)

    def cut(edge: int, may_be_empty: bool) -> None:
        place = bisect_left(edges, edge)
        is_new = 0 < edge < cells and edges[place] != edge
        if is_new and is_enough(edges[place - 1], edge, may_be_empty) and is_enough(edge, edges[place], may_be_empty):
            edges.insert(place, edge)

    for edge in marks:
        cut(edge, may_be_empty=True)
    for edge in sorted(range(1, cells), key=lambda edge: -(edge & -edge)):  # by the largest power of 2 that divides it
        cut(edge, may_be_empty=False)
    return edges
