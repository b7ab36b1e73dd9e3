"""What the ledger remembers that bears on some new uses, and whether the table has changed too little since."""

from collections.abc import Collection, Iterator, Sequence

from silofit_client.gate.changes import Tracing, has_changed_too_little, is_nearly
from silofit_client.gate.ledger import LedgerEntry, distinct_uses
from silofit_client.gate.policy import Policy
from silofit_client.uses.parts import TableParts, id_column_of
from silofit_client.uses.use import Use
from silofit_common.errors import InputError
from silofit_common.names import key
from silofit_common.statistics.request import FaultError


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
        """Whether it sums one of the same columns, or one that has gone, and so may have a new name."""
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
    """For an earlier entry that cannot be worked out again."""
    if earlier.trace is None or new.trace is None:
        return False
    sums_other_columns = earlier.trace.summed and not set(earlier.trace.summed) & set(new.trace.summed)
    if earlier.use is None and sums_other_columns:
        return False
    return is_nearly(earlier.trace, new.trace, policy.min_level_rows)
