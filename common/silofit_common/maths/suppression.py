"""Which cells of a table of counts to hide, so that the others and the margins do not give a small one back."""

import numpy as np

from silofit_common.arrays import Flags, Floats


def hidden_cells(table: Floats, min_count: int, already: Flags | None = None) -> Flags:
    """Return the cells to hide. The last row and column are the totals, unless the table has only one.

    The hidden cells make up a rectangle, so each can be raised and others lowered with every margin unchanged. Along
    each of its lines they add up to `min_count` or more, unless the line's total is hidden too.
    """
    first = ((table > 0) & (table < min_count)) | (False if already is None else already)
    if min(table.shape) > 1:  # two tables that share a margin must hide the same cells of it
        first[-1:] |= hidden_cells(table[-1:], min_count)
    rows = np.asarray(first.any(axis=1))
    columns = np.asarray(first.any(axis=0))
    while _widen(table, rows, columns, min_count) or _widen(table.T, columns, rows, min_count):
        pass
    return np.outer(rows, columns)


def _widen(table: Floats, rows: Flags, columns: Flags, min_count: int) -> bool:
    """Add one column, if a row needs it: its smallest cell that is not zero, or else its total."""
    for line in table[rows] if len(columns) > 1 else ():
        if columns.sum() >= 2 and (columns[-1] or line[columns].sum() >= min_count):
            continue
        free = np.flatnonzero(~columns)
        columns[min(free, key=lambda place: (line[place] <= 0, place == len(line) - 1, line[place]))] = True
        return True
    return False
