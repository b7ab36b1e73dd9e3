"""The size rule, on what has changed since an earlier answer.

The same sum over two exports of a table shows the people who came, left or changed in between. So each group that
was answered for must have stayed as it was, or have changed by enough people.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from silofit_client.gate.ledger import Trace
from silofit_client.gate.policy import Policy
from silofit_client.gate.row_hashes import RowHasher
from silofit_client.rules.size import Group, IfSmall
from silofit_client.rules.suppression import tag_of
from silofit_client.uses.use import Use, UsedRows
from silofit_common.arrays import Flags, Ints
from silofit_common.maths.sketch import BUCKETS, packed, people_apart, rows_apart, sketch_of

MOST_TO_CHANGE = 50  # a sketch cannot count much further
_NOBODY = packed(np.zeros((2, BUCKETS), np.int64))

CHANGED = (
    "ledger: these rows differ from those of an earlier answer by so few people that comparing the two would "
    "show them. "
    "If the table has changed, serve the earlier export, or wait until more people have been added. "
    "Otherwise use the earlier filter"
)


class Tracing:
    """Builds a use's trace, a part of the table at a time.

    A view is the columns by which a row is known again. The first is all that the use sums.
    A later export may recode or
    drop one of those, so the second is a single column that tells most rows apart.
    """

    def __init__(self, use: Use, secret: bytes, views: Iterable[str] = ()) -> None:
        self._use = use
        self._secret = secret
        self._views = list(views)
        self._size = 0
        self._terms = 0
        self._summed: list[str] = []
        self._whole: dict[str, Ints] = defaultdict(lambda: np.zeros((2, BUCKETS), np.int64))
        self._groups: dict[bytes, Ints] = defaultdict(lambda: np.zeros((2, BUCKETS), np.int64))

    def also_under(self, views: Iterable[str]) -> None:
        self._views += views

    def add(self, hasher: RowHasher, used: UsedRows, groups: Sequence[Group]) -> None:
        if not self._summed:
            self._summed = [hasher.tag(column) for column in self._use.summed]
            self._views = [*hasher.views_of(self._use.summed, used.mask), *self._views]
        self._size += len(used.rows.train)
        self._terms = max(self._terms, self._use.term_count(used))

        def sketch(view: str, members: Flags | Ints) -> Ints:
            buckets = (
                None
                if used.rows.person is None or used.rows.identity.column is None
                else used.rows.person[members] % BUCKETS
            )
            return sketch_of(hasher.hashes(view.split())[members], buckets)

        views = [view for view in dict.fromkeys(self._views) if hasher.has(view)]
        for view in views:
            self._whole[view] += sketch(view, used.mask)
        for each in {each.name: each for each in groups}.values():
            matters = each.if_small != IfSmall.TALLY and (each.level or each.if_small != IfSmall.NOTHING)
            if views and matters and not each.is_whole:
                self._groups[tag_of(self._secret, each.name)] += sketch(views[0], each.members)

    def trace(self, policy: Policy) -> Trace:
        return Trace(
            size=self._size,
            terms=self._terms,
            by_person=policy.person is not None,
            summed=tuple(self._summed),
            views={view: packed(sketch) for view, sketch in self._whole.items()},
            groups={tag.hex(): packed(sketch) for tag, sketch in self._groups.items()},
        )


def has_changed_too_little(then: Trace, now: Trace, policy: Policy) -> bool:
    """For one use, in two exports. With fewer new people than terms, the sums could be solved for their rows."""
    if then.by_person != now.by_person:
        return is_nearly(then, now, policy.min_level_rows)
    if is_nearly(then, now, max(policy.min_rows, policy.min_level_rows, min(then.terms + 1, MOST_TO_CHANGE))):
        return True
    return any(
        0
        < rows_apart(then.groups.get(tag, _NOBODY), now.groups.get(tag, _NOBODY), then.by_person)
        < policy.min_level_rows
        for tag in then.groups.keys() | now.groups.keys()
        if then.views != now.views
    )


def is_nearly(then: Trace, now: Trace, enough: int) -> bool:
    """Whether two sets of rows differ, but by fewer than `enough` people."""
    views = then.views.keys() & now.views.keys() if then.by_person == now.by_person else set()
    if not views and then.by_person and now.by_person and then.views and now.views:
        return 0 < people_apart(*(next(iter(each.views.values())) for each in (then, now))) < enough
    if not views:  # the columns by which they were known have gone
        return 0 < abs(then.size - now.size) < enough
    return any(0 < rows_apart(then.views[view], now.views[view], then.by_person) < enough for view in views)
