"""How the cells of a grid of times join into the steps of a survival curve.

Edge 0 is time 0, and edge j is the grid's jth time. The edge after the last of those stands for infinity.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import chain


def step_edges(cells: int, preferred: Iterable[Iterable[int]], is_too_small: Callable[[int, int], bool]) -> list[int]:
    """From 0 to the end of the curve. Each edge is kept if the steps on both its sides are large enough."""
    edges = [0, cells + 1]
    for edge in chain(*preferred, range(1, cells + 1)):
        place = bisect_left(edges, edge)
        if not 0 < edge <= cells or edges[place] == edge:
            continue
        if not (is_too_small(edges[place - 1], edge) or is_too_small(edge, edges[place])):
            edges.insert(place, edge)
    return edges[:-1]
