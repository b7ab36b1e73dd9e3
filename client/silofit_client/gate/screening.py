"""The screening: the guards' verdict on some new uses of a site's rows, beside all that the ledger remembers.

`silofit check`, `silofit approve` and a run all get their verdict here.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from silofit_client.gate.exports import CHANGED, History, RowHasher
from silofit_client.gate.ledger import LedgerEntry, OpenLedger, distinct_uses
from silofit_client.gate.policy import Policy
from silofit_client.gate.vectors import SideBySide
from silofit_client.rules.inputs import Name
from silofit_client.rules.leverage import mixture_of, whitener
from silofit_client.rules.names import judge_names, named_here
from silofit_client.rules.size import Census, CountedGroup
from silofit_client.rules.suppression import Agreement, tag_of
from silofit_client.uses.parts import TableParts
from silofit_client.uses.use import Use
from silofit_common.names import key
from silofit_common.statistics.screening import Reason

MOST_DETAILS = 3


class Screening:
    """`wanted` must all pass. Each of `offered` shows figures of this site alone, and is dropped if it would not."""

    def __init__(
        self,
        parts: TableParts,
        policy: Policy,
        ledger: OpenLedger,
        wanted: Sequence[LedgerEntry],
        offered: Sequence[LedgerEntry] = (),
    ) -> None:
        self._parts = parts
        self._policy = policy
        self._limits = policy.limits
        self._secret = ledger.secret
        self.final: list[Reason] = []  # no other site's rows can lift these
        self.details: list[str] = []  # they stay at the site
        self.new = _each_once(wanted)
        self.stored = {entry.identity: entry for entry in ledger.entries()}
        self._history = History(self.stored.values(), self.new, parts, self._secret)
        self.earlier = self._history.repeatable
        self.relied_on = self._history.relied_on  # the sites whose people are hidden among this one's
        self.census = {use.key: Census() for use in distinct_uses(self.new)}
        self._declared: dict[str, dict[str, list[str]]] = {}  # by use and category: the levels that it spells out
        self._take_census()
        for entry in self.new:
            self.final += (Reason(analyses=(entry.analysis,), text=text) for text in self._final_reasons(entry))
        self._check_changes()
        self.new = [entry.but(agreement=self._agreement_at_home(entry)) for entry in self.new]
        self.kept_back: list[LedgerEntry] = []
        self._add_offered(offered)

    def _take_census(self) -> None:
        """Count the new groups in one pass over the table, and trace their rows and those of earlier entries."""
        tracings = self._history.tracings
        uses = distinct_uses([*self.new, *self._history.to_compare])
        for part in self._parts.of(uses):
            hasher = RowHasher(self._secret, part.table)
            for use in uses:
                used = part.used[use.key]
                groups = list(use.groups(used, self._limits))
                if use.key in self.census:
                    self.census[use.key].add(used.people, groups)
                    self._declared[use.key] = {
                        name: [use.level_key(name, level) for level in use.declared_levels(name)]
                        for name in used.rows.categories
                    }
                if use.key in tracings:
                    tracings[use.key].add(hasher, used, groups)
        traces = {name: tracing.trace(self._policy) for name, tracing in tracings.items()}
        self.new = [entry.but(trace=traces.get(entry.known_use.key)) for entry in self.new]
        for census in self.census.values():
            census.count_each_person_in_one_cell()

    def _final_reasons(self, entry: LedgerEntry) -> Iterator[str]:
        use = entry.known_use
        yield from judge_names(self.census[use.key], self._declared[use.key], self._limits, use.if_unnamed)
        if use.is_seen_alone and (reason := self.census_of(use).reason_against_an_own_mean(self._limits)):
            yield reason

    def _check_changes(self) -> None:
        for earlier, ruled_out in self._history.too_near(self.new, self._policy):
            analyses = tuple(dict.fromkeys(entry.analysis for entry in ruled_out))
            self.final.append(Reason(analyses=analyses, text=CHANGED))
            self.details.append(f"The earlier answer is that of {earlier.time}.")

    def census_of(self, use: Use) -> Census:
        """Return that of all the use's rows."""
        return self.census[use.whole.key]

    def declared_names(self, use: Use) -> list[Name]:
        whole = use.whole
        return [(whole.name_of(name), level) for name, own in self._declared[whole.key].items() for level in own]

    def _agreement_at_home(self, entry: LedgerEntry) -> Agreement:
        """Return what this site would name and suppress, with no help from the others."""
        use = entry.known_use.whole
        census = self.census_of(use)
        small = [group.of.hides for group in census.groups.values() if group.is_small and not group.refuses]
        if entry.is_own:
            small += use.suppressed_when_alone(lambda: (part.used[use.key] for part in self._parts.of([use])))
        tallied = {name: group for name, group in census.groups.items() if group.wants_a_tally}
        rare_levels = [name for name in self.declared_names(use) if (use.rows_name, *name) in tallied]
        return Agreement(
            suppressed=frozenset(tag_of(b"", name) for name in small),
            named=frozenset(tag_of(b"", name) for name in (*named_here(census), *rare_levels)),
            tallies={tag_of(b"", name).hex(): min(group.count, group.of.need) for name, group in tallied.items()},
            need=self._limits.min_count,
        )

    def _add_offered(self, offered: Sequence[LedgerEntry]) -> None:
        """Add each whose figures the site's own rows would hide everybody in, and keep the others back."""
        asked = {entry.identity for entry in self.new}
        offered = [entry for entry in _each_once(offered) if entry.identity not in asked]
        offered = [entry.but(agreement=self._agreement_at_home(entry)) for entry in offered]
        self._everything = SideBySide(self._parts, [*self.new, *offered, *self.earlier])
        for entry in offered:
            alone = [entry.but(use=entry.known_use.judged_alone)]
            is_too_small = self.census_of(entry.known_use).is_too_small_alone(self._limits)
            if is_too_small or (self._everything.leverages.standouts and self._doubtful(alone, _columns_of(alone))):
                self.kept_back.append(entry)
            else:
                self.new.append(entry)

    def groups(self) -> Iterator[tuple[LedgerEntry, CountedGroup]]:
        for entry in self.new:
            census = self.census.get(entry.known_use.key)
            yield from ((entry, group) for group in (census.groups.values() if census else ()))

    def matrix(self, column: str) -> SideBySide:
        return SideBySide(self._parts, [*self.new, *self.earlier], column)

    @property
    def columns(self) -> list[str]:
        return _columns_of(self.new)

    @cached_property
    def doubtful(self) -> dict[str, SideBySide]:
        """For each column in whose sums somebody stands out at this site, the vectors that it is summed with."""
        return self._doubtful([*self.new, *self.earlier], self.columns) if self._everything.leverages.standouts else {}

    def _doubtful(self, entries: Sequence[LedgerEntry], columns: Sequence[str]) -> dict[str, SideBySide]:
        """Test each column, but none whose vectors are all among another's."""
        matrices = {column: SideBySide(self._parts, entries, column) for column in sorted(columns)}
        widest: dict[str, SideBySide] = {}
        for column, matrix in sorted(matrices.items(), key=lambda item: -len(item[1].slots)):
            if not any(matrix.slots.keys() <= other.slots.keys() for other in widest.values()):
                widest[column] = matrix
        return {column: matrix for column, matrix in widest.items() if matrix.leverages.standouts}

    def take_agreements(self, agreements: Sequence[Agreement]) -> None:
        """Take one for each new entry. They follow from the pooled counts, and decide what a description sums."""
        self.new = [entry.but(agreement=each) for entry, each in zip(self.new, agreements, strict=True)]
        self._everything = SideBySide(self._parts, [*self.new, *self.earlier])
        vars(self).pop("doubtful", None)

    def reasons_at_home(self, pooled_too: bool) -> list[Reason]:
        """Return why this site refuses if no other site helps. Without `pooled_too`, only what no help can lift."""
        reasons = list(self.final)
        for entry, group in self.groups():
            is_a_rare_level_too = group.of.names_a_level and group.count < self._limits.min_level_rows
            if group.refuses and not is_a_rare_level_too and (pooled_too or entry.is_own):
                reasons.append(self.reason_for(entry, group))
        for matrix in self.doubtful.values():
            if pooled_too or all(slot.is_own for slot in matrix.slots.values()):
                white = whitener(matrix.leverages.root)
                sizes = np.linalg.norm(matrix.leverages.root, axis=0)
                for person in matrix.leverages.standouts[:MOST_DETAILS]:
                    reasons.append(matrix.reason(mixture_of(person.rows, white, sizes)))
                    self.details.append(f"Row {person.place} stands out.")
        return list(dict.fromkeys(reasons))

    def reason_for(self, entry: LedgerEntry, group: CountedGroup) -> Reason:
        level = f" with {' = '.join(group.of.level)}" if group.of.level else ""
        self.details.append(f"A group{level} has only {group.count} of this site's people.")
        return Reason(analyses=(entry.analysis,), text=group.of.reason)

    def is_outdated(self, ledger: OpenLedger) -> bool:
        """Return whether something else has passed since this screening began."""
        known = {*self.stored, *(entry.identity for entry in self.new)}
        return any(entry.identity not in known for entry in ledger.entries())

    def enter(self, ledger: OpenLedger, relying: Sequence[str] = ()) -> None:
        """Record the new uses as passed. One that was released before stays so."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        stored = {entry.identity: entry for entry in ledger.entries()}
        for entry in self.new:
            before = stored.get(entry.identity, LedgerEntry(time=now))
            all_relying = tuple(sorted({*before.relying, *relying}))
            ledger.enter(entry.but(time=before.time, released=before.released, relying=all_relying))


def _each_once(entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
    """Mark them as new. Of two analyses with one use, the first stands for both."""
    first: dict[object, LedgerEntry] = {}
    for entry in entries:
        first.setdefault(entry.identity, entry.but(is_new=True))
    return list(first.values())


def _columns_of(entries: Sequence[LedgerEntry]) -> list[str]:
    return list(dict.fromkeys(key(column) for use in distinct_uses(entries) for column in use.summed))
