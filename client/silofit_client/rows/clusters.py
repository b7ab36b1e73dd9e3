"""Evening the sizes of clusters. Random effects weigh a person by their number of rows, so a rare one would show."""

import numpy as np

from silofit_client.rules.inputs import people_by_code
from silofit_common.arrays import Flags, Ints
from silofit_common.maths.grouping import members_of


def rows_beyond_a_common_size(clusters: Ints, person: Ints, usable: Flags, need: int) -> Flags:
    """Return the last rows that some clusters must lose, so that each size is that of `need` people.

    From the largest size down, sizes are joined until they hold enough people, and all are cut to the least of those.
    The one or two people who may be left over have the fewest rows, and lose them all.
    """
    rows = np.flatnonzero(usable)
    beyond = np.zeros(len(usable), bool)
    if not len(rows):
        return beyond
    sizes = np.bincount(clusters[rows])[clusters[rows]]
    people = people_by_code(sizes, person[rows], int(sizes.max()) + 1)
    kept = np.arange(len(people))
    waiting: list[int] = []
    for size in np.flatnonzero(people)[::-1].tolist():
        waiting = [] if people[size] >= need and not waiting else [*waiting, size]
        kept[waiting] = size
        if people[waiting].sum() >= need:
            waiting = []
    if people[waiting].sum() < people.sum():  # else the site has no more, and others must hide them
        kept[waiting] = 0
    for own in members_of(clusters[rows]):
        beyond[np.sort(rows[own])[kept[len(own)] :]] = True
    return beyond
