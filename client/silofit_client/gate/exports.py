"""The earlier answers that bear on some new uses, and the size rule on what has changed since.

The same sum over two exports of a table shows the people who came, left or changed in between. So each group that was
answered for must have stayed as it was, or have changed by enough people. Keyed hashes know a row again, whatever the
order of the rows and columns, the file's kind and its spellings.
"""

import hmac
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from silofit_client.gate.ledger import LedgerEntry, Trace, distinct_uses
from silofit_client.gate.policy import Policy
from silofit_client.rules.size import Group, IfSmall
from silofit_client.rules.suppression import tag_of
from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_client.uses.parts import TableParts, id_column_of
from silofit_client.uses.use import Use, UsedRows
from silofit_common.arrays import Flags, Ints, Words
from silofit_common.crypto.keys import derive
from silofit_common.errors import InputError
from silofit_common.maths.sketch import BUCKETS, packed, people_apart, rows_apart, sketch_of
from silofit_common.names import key, level_key
from silofit_common.statistics.request import FaultError

MOST_VIEWS_KEPT = 8
MOST_WORDS = 2000  # a text column with more, such as an id, is slow to hash and is passed over


class RowHasher:
    """A row is first folded into one word by a random linear map of its cells, and that word is enciphered.

    A hash of each row's bytes would take longer than the fit.
    """

    def __init__(self, secret: bytes, table: Table) -> None:
        self._secret = secret
        self._views = dict[frozenset[str], Words]()
        self._count = len(table)
        usable = (
            c
            for c in table.columns.values()
            if not c.problem and (c.words is None or not c.is_word.any() or c.distinct() <= MOST_WORDS)
        )
        self.columns = {self.tag(column.name): column for column in usable}

    def tag(self, column: str) -> str:
        return hmac.digest(self._secret, key(column).encode(), "sha256")[:8].hex()

    def has(self, view: str) -> bool:
        return self.columns.keys() >= set(view.split())

    def views_of(self, columns: Iterable[str], rows: Flags) -> list[str]:
        """Return the views of all the columns, and of the first that tells most rows apart."""
        tags = [tag for tag in map(self.tag, columns) if tag in self.columns]
        views = [" ".join(sorted(tags))] if tags else []
        first_rows = np.flatnonzero(rows)[:1000]
        for tag in tags:
            if 2 * len(np.unique(self.columns[tag].numbers[first_rows])) > len(first_rows) > 10:
                return [*views, tag]
        return views

    def hashes(self, tags: Collection[str]) -> Words:
        """Hash every row of the table, by the columns with these tags."""
        if (view := frozenset(tags)) not in self._views:
            if len(self._views) >= MOST_VIEWS_KEPT:
                del self._views[next(reversed(self._views))]
            blocks = np.zeros((self._count, 2), "<u8")
            total, term = np.zeros((2, len(blocks)), np.uint64)
            for tag in view:
                total += np.multiply(self._cells(self.columns[tag]), np.uint64(int(tag, 16) | 1), out=term)
            blocks[:, 0] = total
            cipher = Cipher(algorithms.AES(derive(self._secret, "rows")), modes.ECB()).encryptor()
            self._views[view] = np.frombuffer(cipher.update(blocks.tobytes()), "<u8")[::2]
        return self._views[view]

    def _cells(self, column: Column) -> np.ndarray:
        """Single precision, which is all that some programs export. Adding zero makes −0 the same as 0."""
        cells = np.add(column.numbers, 0, dtype=np.float32).view(np.uint32)
        cells[column.is_missing] = 1
        if column.words is not None and column.is_word.any():
            levels = np.array(
                [int(self.tag(level_key(label))[:8], 16) for label in column.categories.labels], np.uint32
            )
            cells[column.is_word] = levels[column.categories.codes[column.is_word]]
        return cells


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
    """Compare one use in two exports. With fewer new people than terms, the sums could be solved for their rows."""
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
    """Return whether two sets of rows differ, but by fewer than `enough` people."""
    views = then.views.keys() & now.views.keys() if then.by_person == now.by_person else set()
    if not views and then.by_person and now.by_person and then.views and now.views:
        return 0 < people_apart(*(next(iter(each.views.values())) for each in (then, now))) < enough
    if not views:  # the columns by which they were known have gone
        return 0 < abs(then.size - now.size) < enough
    return any(0 < rows_apart(then.views[view], now.views[view], then.by_person) < enough for view in views)


class History:
    def __init__(
        self, stored: Collection[LedgerEntry], new: Sequence[LedgerEntry], parts: TableParts, secret: bytes
    ) -> None:
        self._parts = parts
        self._new_uses = distinct_uses(new)
        asked_again = {entry.identity for entry in new}
        related = [entry for entry in stored if entry.identity not in asked_again and self._is_related(entry)]
        self.relied_on = {site for entry in related for site in entry.relying}
        self.repeatable: list[LedgerEntry] = []  # they can be worked out on today's table
        self._only_traced: list[LedgerEntry] = []
        for entry in related:
            (self.repeatable if self._can_repeat(entry.use) else self._only_traced).append(entry)

        unchanged = {(entry.known_use.key, entry.digest) for entry in new}
        self.to_compare = [
            entry for entry in self.repeatable if entry.trace and (entry.known_use.key, entry.digest) not in unchanged
        ]
        earlier_views = {view for entry in self._only_traced if entry.trace for view in entry.trace.views}
        self.tracings = {use.key: Tracing(use, secret, earlier_views) for use in self._new_uses if use.whole is use}
        for entry in self.to_compare:
            tracing = self.tracings.setdefault(entry.known_use.key, Tracing(entry.known_use, secret))
            tracing.also_under(entry.trace.views if entry.trace else ())

    def _is_related(self, entry: LedgerEntry) -> bool:
        """Return whether it sums one of the same columns, or one that has gone, and so may have a new name."""
        if entry.use is None:
            return True
        summed = {key(column) for use in self._new_uses for column in use.summed}
        table = self._parts.site.head(id_column_of(self._new_uses))
        return any(key(column) in summed or column not in table for column in entry.use.summed)

    def _can_repeat(self, use: Use | None) -> bool:
        site = self._parts.site
        if use is None or (use.selection.is_matched and "matched" not in site.memory):
            return False
        try:
            if self._parts.is_whole(self._new_uses):
                next(self._parts.of([use]))
            else:
                site.select_in_part(site.head(), use.selection)
        except (FaultError, InputError):
            return False
        return True

    def too_near(
        self, new: Sequence[LedgerEntry], policy: Policy
    ) -> Iterator[tuple[LedgerEntry, Sequence[LedgerEntry]]]:
        """Once the tracings are complete: each earlier entry that differs too little, and the new ones that it rules
        out.
        """
        for entry in self.to_compare:
            now = self.tracings[entry.known_use.key].trace(policy)
            if entry.trace and has_changed_too_little(entry.trace, now, policy):
                yield entry, new
        for entry in self._only_traced:
            if near := [each for each in new if _is_near(entry, each, policy)]:
                yield entry, near


def _is_near(earlier: LedgerEntry, new: LedgerEntry, policy: Policy) -> bool:
    """Compare a new entry with an earlier one that cannot be worked out again."""
    if earlier.trace is None or new.trace is None:
        return False
    sums_other_columns = earlier.trace.summed and not set(earlier.trace.summed) & set(new.trace.summed)
    if earlier.use is None and sums_other_columns:
        return False
    return is_nearly(earlier.trace, new.trace, policy.min_level_rows)
