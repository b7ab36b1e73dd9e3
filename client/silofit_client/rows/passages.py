"""Who passes out of each survival curve or into it, and when. The guards count what an answer sums."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from silofit_client.rows.selected import Rows
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.maths.grouping import members_of
from silofit_common.maths.spans import CENSORING, ENTRY


class Passages(NamedTuple):
    group: str  # the level, or "" if there is one curve
    kind: int
    rows: Ints
    times: Floats


def passages_in(rows: Rows, is_whole: bool) -> Iterator[Passages]:
    """Of each group and kind that has any.

    A censoring and an entry at one time, as where follow-up is split into rows, leave the same number at risk. Both are
    left out, if these are all of the table's rows. In a part of a table, that would depend on where the part ends.
    """
    features = rows.selection.features
    categories = rows.columns[features[0]].categories if features else None
    times = rows.times(rows.train)
    assert times is not None
    kinds = rows.target(rows.train).astype(np.int64)
    start = np.zeros(len(kinds)) if times.start is None else times.start
    codes = categories.codes[rows.train] if categories else np.zeros(len(kinds), np.int64)
    for members in members_of(codes):
        group = categories.labels[codes[members[0]]] if categories else ""
        by_kind = {int(kinds[members[own[0]]]): members[own] for own in members_of(kinds[members])}
        censored = by_kind.get(CENSORING, members[:0])
        entering = members[start[members] > 0]
        by_kind[ENTRY] = entering
        if is_whole and len(entering):
            by_kind[CENSORING] = censored[is_unmatched(times.stop[censored], start[entering])]
            by_kind[ENTRY] = entering[is_unmatched(start[entering], times.stop[censored])]
        for kind, own in by_kind.items():
            if len(own):
                yield Passages(group, kind, rows.train[own], (start if kind == ENTRY else times.stop)[own])


def is_unmatched(times: Floats, others: Floats) -> Flags:
    """For each time, whether it is left over once each of the `others` has matched one equal time."""
    order = np.argsort(times, kind="stable")
    ranked = times[order]
    others = np.sort(others)
    among_equals = np.arange(len(times)) - np.searchsorted(ranked, ranked)
    found = np.zeros(len(times), bool)
    found[order] = among_equals >= np.searchsorted(others, ranked, "right") - np.searchsorted(others, ranked)
    return found
