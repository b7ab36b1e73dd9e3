"""The guards' verdict on some new uses of a site's rows, beside all that the ledger remembers.

`silofit check`, `silofit approve` and a run all get their verdict here.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from silofit_client.answers.uses import ALL_ROWS, Use
from silofit_client.gate.changes import CHANGED
from silofit_client.gate.history import History
from silofit_client.gate.ledger import LedgerEntry, OpenLedger, distinct_uses
from silofit_client.gate.leverage import mixture_of, whitener
from silofit_client.gate.matrix import SideBySide
from silofit_client.gate.parts import TableParts
from silofit_client.gate.policy import Policy
from silofit_client.gate.row_hashes import RowHasher
from silofit_client.gate.sets import groups_in, sets_of
from silofit_client.gate.size import NAMED, Census, CountedGroup
from silofit_client.gate.wording import leverage_reason
from silofit_client.rows.cover import Cover, Name, tag_of
from silofit_client.site import Site
from silofit_common.names import key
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
        self.final: list[Reason] = []  # no other site's rows can lift these
        self.details: list[str] = []  # they stay at the site
        self.new = _each_once(wanted)
        self.stored = {entry.identity: entry for entry in ledger.entries()}
        self._history = History(self.stored.values(), self.new, self._parts, self._secret)
        self.earlier = self._history.repeatable
        self.relied_on = self._history.relied_on  # the sites whose people are hidden among this one's
        self.census = {use.key: Census(use) for use in distinct_uses(self.new)}
        self._take_census()
        self._check_changes()
        self.new = [entry.but(cover=self._cover_at_home(entry)) for entry in self.new]
        self._check_own_means()
        self.kept_back: list[LedgerEntry] = []
        self._add_offered(offered)

    def _take_census(self) -> None:
        """One pass over the table counts the new groups, and traces their rows and those of earlier entries."""
        tracings = self._history.tracings
        uses = distinct_uses([*self.new, *self._history.to_compare])
        for part in self._parts.of(uses):
            hasher = RowHasher(self._secret, part.table)
            for use in uses:
                used = part.used[use.key]
                sets = list(sets_of(use, used, self._policy))
                if use.key in self.census:
                    self.census[use.key].add(sets, used)
                if use.key in tracings:
                    tracings[use.key].add(hasher, used, sets)
        traces = {name: tracing.trace(self._policy) for name, tracing in tracings.items()}
        self.new = [entry.but(trace=traces.get(entry.known_use.key)) for entry in self.new]
        for entry in self.new:
            for text in self.census[entry.known_use.key].close(self._policy):
                self.final.append(Reason(analyses=(entry.analysis,), text=text))

    def _check_changes(self) -> None:
        for earlier, ruled_out in self._history.too_near(self.new, self._policy):
            analyses = tuple(dict.fromkeys(entry.analysis for entry in ruled_out))
            self.final.append(Reason(analyses=analyses, text=CHANGED))
            self.details.append(f"The earlier answer is that of {earlier.time}.")

    def _cover_at_home(self, entry: LedgerEntry) -> Cover:
        """What this site would name and suppress, with no help from the others."""
        census = self.census_of(entry)
        small = [group.of.hides for group in census.groups.values() if group.is_small and group.of.hides]
        if entry.is_own and entry.known_use.selection.describes:
            small += self._dominated_cells(entry.known_use)
        tallied = {name: group for name, group in census.groups.items() if group.wants_a_tally}
        rare_levels = [name for name in census.declared_names() if (census.use.rows_name, *name) in tallied]
        return Cover(
            suppressed=frozenset(tag_of(b"", name) for name in small),
            named=frozenset(tag_of(b"", name) for name in (*census.named_here(), *rare_levels)),
            tallies={tag_of(b"", name).hex(): min(group.count, group.of.need) for name, group in tallied.items()},
            need=self._policy.min_count,
        )

    def _dominated_cells(self, use: Use) -> Iterator[Name]:
        """A mean and an sd give one huge value back. Where nobody can hide it, a description suppresses them."""
        found: dict[tuple[str, str], list[tuple[float, ...]]] = {}  # each part's count, mean, squares and extremes
        for part in self._parts.of([use]):
            used = part.used[use.key]
            for name in set(use.selection.features) - set(use.selection.categorical):
                numbers = used.rows.columns[name].numbers
                for group, members in [*groups_in(used), (ALL_ROWS, used.mask)]:
                    if len(values := numbers[members & ~np.isnan(numbers)]):
                        figures = len(values), values.mean(), values.var() * len(values), values.min(), values.max()
                        found.setdefault((name, group), []).append(figures)
        for (name, group), of_parts in found.items():
            counts, means, squares, lowest, highest = np.transpose(of_parts)
            mean = counts @ means / counts.sum()
            farthest = max(mean - lowest.min(), highest.max() - mean)
            if lowest.min() < highest.max() and farthest**2 > 2 / 3 * (squares.sum() + counts @ (means - mean) ** 2):
                yield use.table_part(name, ALL_ROWS if group == ALL_ROWS else None)

    def _check_own_means(self) -> None:
        """A site effect makes the site a level of the model, and that level has only this site's people."""
        few = self._policy.min_level_rows
        for entry in self.new:
            if entry.known_use.by_site and 0 < self.census_of(entry).people < few:
                text = (
                    f"min_level_rows = {few}: this site has too few people for an effect or a cluster of its own. "
                    "Leave "
                    "it out with --skip-refusing-sites, or fit without site effects"
                )
                self.final.append(Reason(analyses=(entry.analysis,), text=text))

    def census_of(self, entry: LedgerEntry) -> Census:
        """Of the entry's rows."""
        use = entry.known_use
        return self.census[Use.of(use.selection).but(is_shrunk=use.is_shrunk).key]

    def _add_offered(self, offered: Sequence[LedgerEntry]) -> None:
        """Figures for this site alone are given only if its own rows hide everybody in them."""
        asked = {entry.identity for entry in self.new}
        offered = [entry for entry in _each_once(offered) if entry.identity not in asked]
        somebody_stands_out = bool(offered) and bool(self._everything.standouts)
        for entry in offered:
            entry = entry.but(cover=self._cover_at_home(entry))
            alone = entry.but(use=entry.known_use.but(by_site="all"))
            is_too_small = self.census_of(entry).is_too_small_alone(self._policy)
            if is_too_small or (somebody_stands_out and _doubtful(self._parts, [alone])):
                self.kept_back.append(entry)
            else:
                self.new.append(entry)

    @cached_property
    def _everything(self) -> SideBySide:
        return SideBySide(self._parts, [*self.new, *self.earlier])

    def groups(self) -> Iterator[tuple[LedgerEntry, CountedGroup]]:
        for entry in self.new:
            census = self.census.get(entry.known_use.key)
            yield from ((entry, group) for group in (census.groups.values() if census else ()))

    def small_groups(self) -> Iterator[tuple[LedgerEntry, CountedGroup]]:
        """The groups that are too small at this site alone."""
        return ((entry, group) for entry, group in self.groups() if group.is_small)

    def matrix(self, column: str) -> SideBySide:
        return SideBySide(self._parts, [*self.new, *self.earlier], column)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key(column) for use in distinct_uses(self.new) for column in use.summed))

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
        self.details.append(f"A group{level} has only {group.count} of this site's people.")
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


def _each_once(entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
    """Marked as new. Of two analyses with one use, the first stands for both."""
    first: dict[object, LedgerEntry] = {}
    for entry in entries:
        first.setdefault(entry.identity, entry.but(is_new=True))
    return list(first.values())


def _doubtful(
    parts: TableParts, entries: Sequence[LedgerEntry], columns: Sequence[str] | None = None
) -> dict[str, SideBySide]:
    """A column whose vectors are all among another's needs no test of its own."""
    if columns is None:
        columns = [key(column) for use in distinct_uses(entries) for column in use.summed]
    matrices = {column: SideBySide(parts, entries, column) for column in sorted(columns)}
    widest: dict[str, SideBySide] = {}
    for column, matrix in sorted(matrices.items(), key=lambda item: -len(item[1].slots)):
        if not any(matrix.slots.keys() <= other.slots.keys() for other in widest.values()):
            widest[column] = matrix
    return {column: matrix for column, matrix in widest.items() if matrix.standouts}
