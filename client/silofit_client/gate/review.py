"""The guards' verdict on some new uses of a site's rows, beside all that the ledger remembers.

`silofit check`, `silofit approve` and a run all get their verdict here.
"""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from silofit_client.answers.uses import ALL_ROWS, Use
from silofit_client.gate.changes import CHANGED, Tracing, has_changed_too_little, is_nearly
from silofit_client.gate.ledger import LedgerEntry, OpenLedger
from silofit_client.gate.leverage import mixture_of, whitener
from silofit_client.gate.matrix import SideBySide
from silofit_client.gate.parts import TableParts
from silofit_client.gate.policy import Policy
from silofit_client.gate.row_hashes import RowHasher
from silofit_client.gate.sets import groups_in, sets_of
from silofit_client.gate.size import NAMED, Census, CountedGroup
from silofit_client.gate.wording import leverage_reason
from silofit_client.rows.cover import Cover, Name, tag_of
from silofit_client.rows.selected import select_rows
from silofit_client.site import Site
from silofit_common.errors import InputError
from silofit_common.names import counted, key
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.screening import Reason

MOST_DETAILS = 3


class Review:
    """`wanted` must all pass. Each of `offered` shows figures of this site alone, and is dropped if it would not."""

    def __init__(
        self,
        site: Site,
        policy: Policy,
        ledger: OpenLedger,
        wanted: Sequence[LedgerEntry],
        offered: Sequence[LedgerEntry] = (),
        parts: TableParts | None = None,
    ) -> None:
        self._policy = policy
        self._secret = ledger.secret
        self._parts = parts or TableParts(site, policy.person)
        self._site = site
        self.final: list[Reason] = []  # no other site's rows can lift these
        self.details: list[str] = []  # they stay at the site
        self.new = list({entry.identity: entry.but(is_new=True) for entry in reversed(wanted)}.values())[::-1]
        self.stored = {entry.identity: entry for entry in ledger.entries()}
        self.earlier = self._related(self.stored.values())
        self.census = {use.key: Census(use) for use in _uses(self.new)}
        self._take_census()
        self.new = [entry.but(cover=self._cover_at_home(entry)) for entry in self.new]
        self._check_own_means()
        self.kept_back: list[LedgerEntry] = []
        self._add_offered(offered)

    def _related(self, stored: Collection[LedgerEntry]) -> list[LedgerEntry]:
        """The earlier entries that sum one of the same columns, or one that has gone, and so may have a new name."""
        uses = _uses(self.new)
        summed = {key(column) for use in uses for column in use.summed}
        table = self._site.head(next(filter(None, (use.selection.id_column for use in uses)), None))
        asked_again = {entry.identity for entry in self.new}
        return [
            entry
            for entry in stored
            if entry.identity not in asked_again
            and (entry.use is None or any(key(column) in summed or column not in table for column in entry.use.summed))
        ]

    def _can_repeat(self, use: Use | None) -> bool:
        """Whether an earlier use can be worked out on today's table."""
        site = self._site
        if use is None or (use.selection.matched and "matched" not in site.memory):
            return False
        try:
            if self._parts.is_whole(_uses(self.new)):
                next(self._parts.of([use]))
            else:
                head = site.source.clean(site.head(), use.selection.cleaning, site.na)
                select_rows(head, use.selection, site.name, whole=False)
        except (FaultError, InputError):
            return False
        return True

    def _take_census(self) -> None:
        """One pass over the table counts the new groups, and compares the earlier ones with their traces."""
        policy = self._policy
        lost = [entry for entry in self.earlier if not self._can_repeat(entry.use)]
        repeated = [entry for entry in self.earlier if all(entry is not other for other in lost)]
        known = {(entry.use.key, entry.digest) for entry in self.new if entry.use}
        to_compare = [
            entry for entry in repeated if entry.use and entry.trace and (entry.use.key, entry.digest) not in known
        ]
        lost_views = {view for entry in lost if entry.trace for view in entry.trace.views}
        tracings = {use.key: Tracing(use, self._secret, lost_views) for use in _uses(self.new) if use.is_plain}
        for entry in to_compare:
            assert entry.use and entry.trace
            tracings.setdefault(entry.use.key, Tracing(entry.use, self._secret)).also_under(entry.trace.views)
        uses = _uses([*self.new, *to_compare])
        for part in self._parts.of(uses):
            hasher = RowHasher(self._secret, part.table)
            for use in uses:
                used = part.used[use.key]
                sets = list(sets_of(use, used, policy))
                if use.key in self.census:
                    self.census[use.key].add(sets, used)
                if use.key in tracings:
                    tracings[use.key].add(hasher, used, sets)
        traces = {name: tracing.trace(by_person=policy.person is not None) for name, tracing in tracings.items()}
        self.new = [entry.but(trace=traces.get(_use(entry).key)) for entry in self.new]
        for entry in self.new:
            self.final += [
                Reason(analyses=(entry.analysis,), text=text) for text in self.census[_use(entry).key].close(policy)
            ]

        for entry in to_compare:
            if entry.trace and has_changed_too_little(entry.trace, traces[_use(entry).key], policy):
                self._refuse_as_changed(entry, self.new)
        for entry in lost:
            if then := entry.trace:
                near = [
                    new
                    for new in self.new
                    if new.trace
                    and (entry.use or not then.summed or set(then.summed) & set(new.trace.summed))
                    and is_nearly(then, new.trace, policy.min_level_rows)
                ]
                if near:
                    self._refuse_as_changed(entry, near)
        self.relied_on = {site for entry in self.earlier for site in entry.relying}
        self.earlier = repeated

    def _refuse_as_changed(self, earlier: LedgerEntry, new: Sequence[LedgerEntry]) -> None:
        self.final.append(Reason(analyses=tuple(dict.fromkeys(entry.analysis for entry in new)), text=CHANGED))
        self.details.append(f"The earlier answer is that of {earlier.time}.")

    def _cover_at_home(self, entry: LedgerEntry) -> Cover:
        """What this site would name and suppress, with no help from the others."""
        census = self.census_of(entry)
        small = [group.of.hides for group in census.groups.values() if group.is_small and group.of.hides]
        if entry.is_own and _use(entry).selection.describes:
            small += self._dominated_cells(_use(entry))
        return Cover(
            suppressed=frozenset(tag_of(b"", name) for name in small),
            named=frozenset(tag_of(b"", name) for name in census.named_here()),
        )

    def _dominated_cells(self, use: Use) -> Iterator[Name]:
        """A mean and an sd give one huge value back. Where nobody can hide it, a description suppresses them."""
        [part] = self._parts.of([use])
        used = part.used[use.key]
        for name in set(use.selection.features) - set(use.selection.categorical):
            numbers = used.rows.columns[name].numbers
            for group, members in [*groups_in(used), (ALL_ROWS, used.mask)]:
                values = numbers[members & ~np.isnan(numbers)]
                if len(values) and (squares := (values - values.mean()) ** 2).max() > 2 / 3 * squares.sum():
                    yield use.table_part(name, ALL_ROWS if group == ALL_ROWS else None)

    def _check_own_means(self) -> None:
        """A site effect makes the site a level of the model, and that level has only this site's people."""
        few = self._policy.min_level_rows
        for entry in self.new:
            if _use(entry).by_site and 0 < self.census_of(entry).people < few:
                text = (
                    f"min_level_rows = {few}: this site has too few people for an effect or a cluster of its own. "
                    "Leave "
                    "it out with --skip-refusing-sites, or fit without site effects"
                )
                self.final.append(Reason(analyses=(entry.analysis,), text=text))

    def census_of(self, entry: LedgerEntry) -> Census:
        """Of the entry's rows."""
        use = _use(entry)
        return self.census[Use.of(use.selection).but(is_shrunk=use.is_shrunk).key]

    def _add_offered(self, offered: Sequence[LedgerEntry]) -> None:
        """Figures for this site alone are given only if its own rows hide everybody in them."""
        asked = {entry.identity for entry in self.new}
        offered = [
            entry.but(is_new=True)
            for entry in {each.identity: each for each in offered}.values()
            if entry.identity not in asked
        ]
        offered = [entry.but(cover=self._cover_at_home(entry)) for entry in offered]
        nobody_stands_out = bool(offered) and not self._everything.standouts
        for entry in offered:
            census = self.census_of(entry)
            is_small = census.people < self._policy.min_rows or any(
                group.is_small and not group.of.hides and group.of.name[-1] != NAMED for group in census.groups.values()
            )
            alone = entry.but(use=_use(entry).but(by_site="all"))
            if is_small or not (nobody_stands_out or not _doubtful(self._parts, [alone])):
                self.kept_back.append(entry)
            else:
                self.new.append(entry)

    @cached_property
    def _everything(self) -> SideBySide:
        return SideBySide(self._parts, [*self.new, *self.earlier])

    def small_groups(self) -> Iterator[tuple[LedgerEntry, CountedGroup]]:
        """The groups that are too small at this site alone."""
        for entry in self.new:
            census = self.census.get(_use(entry).key)
            yield from ((entry, group) for group in (census.groups.values() if census else ()) if group.is_small)

    def matrix(self, column: str) -> SideBySide:
        return SideBySide(self._parts, [*self.new, *self.earlier], column)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key(column) for use in _uses(self.new) for column in use.summed))

    @cached_property
    def doubtful(self) -> dict[str, SideBySide]:
        """For each column in whose sums somebody stands out at this site, the vectors that it is summed with."""
        if not self._everything.standouts:
            return {}
        return _doubtful(self._parts, [*self.new, *self.earlier], self.columns)

    def with_covers(self, covers: Sequence[Cover]) -> None:
        """After the pooled counts, which decide what a description sums."""
        self.new = [entry.but(cover=cover) for entry, cover in zip(self.new, covers, strict=True)]
        vars(self).pop("_everything", None)
        vars(self).pop("doubtful", None)

    def reasons_at_home(self, pooled_too: bool) -> list[Reason]:
        """Why this site refuses if no other site helps.

        Without `pooled_too`, only the reasons that no help can lift.
        """
        reasons = list(self.final)
        for entry, group in self.small_groups():
            is_level_too = group.of.name[-1] == NAMED and group.count < self._policy.min_level_rows
            if not group.of.hides and not is_level_too and (pooled_too or entry.is_own):
                reasons.append(self.reason_for(entry, group))
        for matrix in self.doubtful.values():
            slots = list(matrix.slots.values())
            if pooled_too or all(slot.is_own for slot in slots):
                white = whitener(matrix.root)
                sizes = np.linalg.norm(matrix.root, axis=0)
                for person in matrix.standouts[:MOST_DETAILS]:
                    shares = mixture_of(person.rows, white, sizes)
                    reasons.append(leverage_reason(slots, shares[[slot.place for slot in slots]]))
                    self.details.append(f"Row {person.place} stands out.")
        return list(dict.fromkeys(reasons))

    def reason_for(self, entry: LedgerEntry, group: CountedGroup) -> Reason:
        level = f" with {group.of.level[0]} = {group.of.level[1]}" if group.of.level else ""
        self.details.append(
            f"One group has only {counted(group.count, 'person').replace('persons', 'people')}{level} here."
        )
        return Reason(analyses=(entry.analysis,), text=group.of.reason)

    def is_outdated(self, ledger: OpenLedger) -> bool:
        """Whether something else has passed since this review began."""
        known = {*self.stored, *(entry.identity for entry in self.new)}
        return any(entry.identity not in known for entry in ledger.entries())

    def enter(self, ledger: OpenLedger, relying: Sequence[str] = ()) -> None:
        """Enter the new uses as passed. One that was released before stays so."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        stored = {entry.identity: entry for entry in ledger.entries()}
        for entry in self.new:
            before = stored.get(entry.identity, LedgerEntry(time=now))
            ledger.enter(
                entry.but(
                    time=before.time, released=before.released, relying=tuple(sorted({*before.relying, *relying}))
                )
            )


def _use(entry: LedgerEntry) -> Use:
    assert entry.use
    return entry.use


def _uses(entries: Sequence[LedgerEntry]) -> list[Use]:
    return list({entry.use.key: entry.use for entry in entries if entry.use}.values())


def _doubtful(
    parts: TableParts, entries: Sequence[LedgerEntry], columns: Sequence[str] | None = None
) -> dict[str, SideBySide]:
    """A column whose vectors are all among another's needs no test of its own."""
    if columns is None:
        columns = [key(column) for use in _uses(entries) for column in use.summed]
    matrices = {column: SideBySide(parts, entries, column) for column in sorted(columns)}
    widest: dict[str, SideBySide] = {}
    for column, matrix in sorted(matrices.items(), key=lambda item: -len(item[1].slots)):
        if not any(matrix.slots.keys() <= other.slots.keys() for other in widest.values()):
            widest[column] = matrix
    return {column: matrix for column, matrix in widest.items() if matrix.standouts}
