"""Rows in groups that are numbered from 0."""

import math

import numpy as np

from silofit_common.arrays import Floats, Ints


def sums_by(groups: Ints, values: Floats, count: int) -> Floats:
    """Return the total of each of `count` groups. A row's value may be a number, a vector or a matrix."""
    columns = values.reshape(len(values), math.prod(values.shape[1:])).T
    totals = np.array([np.bincount(groups, each, count) for each in columns], np.float64)
    return totals.T.reshape(count, *values.shape[1:])


def members_of(groups: Ints) -> list[Ints]:
    """Return the rows of each group that has any, in their order."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(groups) else []
