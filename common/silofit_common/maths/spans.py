"""How the cells of a grid of times join into spans that hold enough people.

Cell j runs from edge j to edge j + 1, and includes its end. Edge 0 is time 0, and the last edge stands for infinity.
"""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from silofit_common.arrays import Flags, Floats, Ints


def cells_of(grid: tuple[float, ...], times: Floats) -> Ints:
    return np.searchsorted(grid, times * (1 - 1e-9))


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
