"""Which rows of a time to event are a person's first. Follow-up may be split into a row for each period."""

import numpy as np

from silofit_client.rows.passages import is_unmatched
from silofit_client.rows.selected import Rows
from silofit_client.rows.usable import present
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.outcome import TimeToEvent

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
    """Whether most of the rows that start late do so just when another is censored, as in follow-up that is split."""
    starts, stops = [], []
    for part in rows.parts():
        if (times := part.times(part.train)) and times.start is not None:
            starts.append(times.start[times.start > 0])
            stops.append(times.stop[part.target(part.train) == 0])
    is_late_entry = is_unmatched(np.concatenate(starts), np.concatenate(stops))
    return int(np.count_nonzero(~is_late_entry)) >= max(FEWEST_SIGNS, len(is_late_entry) / 2)


def first_rows(rows: Rows, people: Ints) -> Flags:
    """For each training row, whether it is its person's earliest."""
    times = rows.times(rows.train)
    starts: Floats = np.zeros(len(people)) if times is None or times.start is None else times.start
    order = np.lexsort((starts, people))
    is_first = np.zeros(len(people), bool)
    is_first[order[np.unique(people[order], return_index=True)[1]]] = True
    return is_first
