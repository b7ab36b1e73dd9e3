"""The rows of a time to event: whose each is, and who passes out of each survival curve or into it.

Follow-up may be split into a row for each period.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from silofit_client.rows.selected import Rows
from silofit_client.rows.usable import present
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.outcome import TimeToEvent
from silofit_common.maths.grouping import members_of
from silofit_common.maths.times import CENSORING, ENTRY

FEWEST_SIGNS = 3


def has_starts(rows: Rows) -> bool:
    outcome = rows.selection.outcome
    return isinstance(outcome, TimeToEvent) and outcome.start is not None


def person_of_each(rows: Rows) -> Ints | None:
    """Return a number for the person of each training row, or None if the table does not tell.

    The policy tells. So does the cluster, unless two of one cluster's rows overlap in time. With neither, each
    row is a person, unless it starts when another stops: that may be a late entry, or the same person going on.
    """
    identity = rows.identity
    if identity.one_row_each:
        return np.arange(rows.counts[0])
    if rows.large:
        return None
    times = rows.times(rows.train)
    if times is None or times.start is None or not times.start.any():
        return np.arange(len(rows.train))
    if identity.column:
        return np.asarray(present(rows.inputs.table, identity.column).categories.codes[rows.train])
    if rows.selection.cluster:
        clusters = rows.clusters[rows.train]
        order = np.lexsort((times.start, clusters))
        if not ((np.diff(clusters[order]) == 0) & (times.start[order][1:] < times.stop[order][:-1])).any():
            return np.asarray(clusters)
    return None if np.isin(times.start[times.start > 0], times.stop).any() else np.arange(len(rows.train))


def may_repeat_people(rows: Rows) -> bool:
    """Return whether rows share the policy's person, or else a cluster, as a person's two eyes do."""
    if rows.identity.one_row_each or rows.person is None:
        return False
    if rows.large:
        return True
    column = rows.identity.column
    codes = present(rows.inputs.table, column).categories.codes if column else rows.clusters
    return len(np.unique(codes[rows.train])) < len(rows.train)


def seems_split(rows: Rows) -> bool:
    """Return whether most rows that start late do so just when another is censored, as in split follow-up."""
    starts, stops = [], []
    for part in rows.parts():
        if (times := part.times(part.train)) and times.start is not None:
            starts.append(times.start[times.start > 0])
            stops.append(times.stop[part.target(part.train) == 0])
    is_late_entry = is_unmatched(np.concatenate(starts), np.concatenate(stops))
    return int(np.count_nonzero(~is_late_entry)) >= max(FEWEST_SIGNS, len(is_late_entry) / 2)


def first_rows(rows: Rows, people: Ints) -> Flags:
    """Return, for each training row, whether it is its person's earliest."""
    times = rows.times(rows.train)
    starts: Floats = np.zeros(len(people)) if times is None or times.start is None else times.start
    order = np.lexsort((starts, people))
    is_first = np.zeros(len(people), bool)
    is_first[order[np.unique(people[order], return_index=True)[1]]] = True
    return is_first


class Passages(NamedTuple):
    group: str  # the level, or "" if there is one curve
    kind: int
    rows: Ints
    times: Floats


def passages_in(rows: Rows, is_whole: bool) -> Iterator[Passages]:
    """Yield the passages of each group and kind that has any.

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
    """Return, for each time, whether it is left over once each of the `others` has matched one equal time."""
    order = np.argsort(times, kind="stable")
    ranked = times[order]
    others = np.sort(others)
    among_equals = np.arange(len(times)) - np.searchsorted(ranked, ranked)
    found = np.zeros(len(times), bool)
    found[order] = among_equals >= np.searchsorted(others, ranked, "right") - np.searchsorted(others, ranked)
    return found
