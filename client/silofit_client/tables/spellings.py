"""How a file spells the numbers of a column. Two spellings of one number, such as 0389 and 389, are two codes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow.compute as pc

from silofit_common.limits import MAX_LEVELS
from silofit_common.names import plain_level

PADDED = r"^0\d"


def distinct_spellings(cells: Any) -> frozenset[str] | None:
    """Of cells that are numbers. None if they are measurements: there are many, and none is padded with a zero."""
    sample = cells[: 3 * MAX_LEVELS]
    is_padded = bool(pc.match_substring_regex(sample, PADDED).true_count)
    if not is_padded and len(pc.unique(sample)) > MAX_LEVELS:
        return None
    found = pc.unique(cells).drop_null()
    return frozenset(found.to_pylist()) if len(found) <= (100 if is_padded else 1) * MAX_LEVELS else None


def spelled_twice(spellings: Iterable[str]) -> list[str]:
    """The spellings that share their number with another."""
    numbers = {each: plain_level(each) for each in spellings}
    counts = Counter(numbers.values())
    return sorted(each for each, number in numbers.items() if counts[number] > 1)
