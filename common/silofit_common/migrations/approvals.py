"""An approval of format 1 knows its table by a plain sum of the cells, which misses cells that change places."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from silofit_common.arrays import Floats


def is_a_plain_sum(checksum: str) -> bool:
    return len(checksum) == 16


def plain_sum(rows: int, columns: Iterable[tuple[Floats, Any]]) -> int:
    """Each column is its numbers, and its words as an Arrow array or None."""
    total = rows
    for numbers, words in columns:
        total += int(np.ascontiguousarray(numbers).view(np.uint64).sum())
        if words is not None:
            total += sum("".join(words.drop_null().to_pylist()).encode())
    return total
