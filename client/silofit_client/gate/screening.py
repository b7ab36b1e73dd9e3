"""The screening: the guards' verdict on some new uses of a site's rows, beside all that the ledger remembers.

`silofit check`, `silofit approve` and a run all get their verdict here.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import product
from typing import NamedTuple

from silofit_client.gate.history import History, needs_blur
from silofit_client.gate.ledger import LedgerEntry, OpenLedger, distinct_uses
from silofit_client.gate.policy import Policy
from silofit_client.gate.vectors import SideBySide, named
from silofit_client.rules.inputs import Limits, Name
from silofit_client.rules.names import judge_names, name_of, named_here
from silofit_client.rules.size import Census, CountedGroup, IfSmall, for_blur
from silofit_client.rules.suppression import Agreement, tag_of
from silofit_client.uses.parts import TableParts
from silofit_client.uses.use import Use, UsedRows
from silofit_common.arrays import Floats
from silofit_common.names import key
from silofit_common.statistics.screening import Reason

MOST_DETAILS = 3
REPEATED = "repeated"


class Scope(NamedTuple):
    """The vectors that one test of leverage takes in: those of one draw, and perhaps only some of them."""

    draw: str
    rows_name: str = ""
    column: str = ""
    repeated: str = ""  # REPEATED if the site in doubt has answered it all before, so that no earlier sum is judged


class Screening:
    """`wanted` must all pass. Each of `offered` shows figures of this site alone, and is dropped if it would not.

    `is_late` if they add to a study that has passed. `allows_exact` if the custodian waives the blur of this study.
    """

    def __init__(
        self,
        parts: TableParts,
        policy: Policy,
        ledger: OpenLedger,
        wanted: Sequence[LedgerEntry],
        offered: Sequence[LedgerEntry] = (),
        is_late: bool = False,
        allows_exact: bool = False,
    ) -> None:
        self._parts = parts
        self._limits = policy.limits
        self._is_late = is_late
        self._wanted = wanted = [entry.but(is_new=True) for entry in wanted]
        self.details: list[str] = []  # they stay at the site
        self.new = _each_once(wanted)
        self.stored = ledger.identities()
        self._histories = {
            draw: History(
                parts, ledger, [each for each in wanted if each.draw == draw], allows_exact and not draw, is_late
            )
            for draw in dict.fromkeys(entry.draw for entry in wanted)
        }
        # No other site's rows can lift these. With one that needs blur, the sites are asked again.
        self.final = [reason for history in self._histories.values() for reason in history.reasons()]
        self.needs_blur = any(reason.lifted_by for reason in self.final)
        self.census = {use.key: Census() for use in distinct_uses(self.new)}
        self._declared: dict[str, dict[str, list[str]]] = {}  # by use and category: the levels that it spells out
        self._matrices: dict[object, SideBySide] = {}
        self.kept_back: list[LedgerEntry] = []
        if self.needs_blur:
            self.new = []
            return
        self._take_census()
        for entry in self.new:
            self.final += (Reason(analyses=self._analyses([entry]), text=text) for text in self._final_reasons(entry))
        self.new = [entry.but(agreement=self._agreement_at_home(entry)) for entry in self.new]
        self._add_offered(offered)

    def _take_census(self) -> None:
        """Count the new groups in one pass over the table."""
        uses = distinct_uses(self.new)
        for part in self._parts.of(uses):
            for use in uses:
                used = part.used[use.key]
                self.census[use.key].add(used.people, use.groups(used, self._limits_of(use, used)))
                self._declared[use.key] = {
                    name: [use.level_key(name, level) for level in use.declared_levels(name)]
                    for name in used.rows.categories
                }
        for census in self.census.values():
            census.count_each_person_in_one_cell()

    def _limits_of(self, use: Use, used: UsedRows) -> Limits:
        """Return the limits for its groups. Each completed table of an imputation has secret weights too."""
        has_secret_weights = use.selection.draw or use.selection.imputes
        is_lowered = self._limits.min_count < 2  # the policy shows groups of one anyway
        return for_blur(self._limits, use.term_count(used)) if has_secret_weights and not is_lowered else self._limits

    def _final_reasons(self, entry: LedgerEntry) -> Iterator[str]:
        use = entry.known_use
        yield from judge_names(self.census[use.key], self._declared[use.key], self._limits, use.if_unnamed)
        if use.is_seen_alone and (reason := self.census_of(use).reason_against_an_own_mean(self._limits)):
            yield reason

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
        groups = (*census.groups.values(), *self.census.get(entry.known_use.key, census).groups.values())
        small = [group.of.hides for group in groups if group.is_small and not group.refuses]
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
        offered = [entry.but(is_new=True) for entry in offered if entry.identity not in asked]
        offered = [entry.but(agreement=self._agreement_at_home(entry)) for entry in _each_once(offered)]
        wanted, self.new = self.new, [*self.new, *offered]
        in_doubt = {draw for draw in self._histories if self.matrix(self._scope(draw)).leverages.standouts}
        self.new = wanted
        for entry in offered:
            history = self._histories[entry.draw]
            alone = [entry.but(use=entry.known_use.judged_alone)]
            if (
                self.census_of(entry.known_use).is_too_small_alone(self._limits)
                or self._has_a_small_group_alone(entry.known_use)
                or (history.is_only_repeated and entry.identity not in history.released)
                or (entry.draw in in_doubt and self._stands_out_in_a_column(alone))
            ):
                self.kept_back.append(entry)
            else:
                self.new.append(entry)

    def _has_a_small_group_alone(self, use: Use) -> bool:
        census = Census()
        for part in self._parts.of([use]) if use.adds_groups_alone else ():
            census.add(part.used[use.key].people, use.groups(part.used[use.key], self._limits))
        return any(group.refuses for group in census.groups.values())

    def _stands_out_in_a_column(self, entries: Sequence[LedgerEntry]) -> bool:
        return any(SideBySide(self._parts, entries, column).leverages.standouts for column in _columns_of(entries))

    def groups(self) -> Iterator[tuple[LedgerEntry, CountedGroup]]:
        for entry in self.new:
            census = self.census.get(entry.known_use.key)
            yield from ((entry, group) for group in (census.groups.values() if census else ()))

    def _scope(self, draw: str, rows_name: str = "", column: str = "") -> Scope:
        """Return one in which this site judges its own people."""
        return Scope(draw, rows_name, column, REPEATED * self._histories[draw].is_only_repeated)

    def matrix(self, scope: Scope) -> SideBySide:
        history = self._histories[scope.draw]
        new = [entry for entry in self.new if entry.draw == scope.draw]
        if scope.rows_name:
            entries = [entry for entry in new if entry.known_use.rows_name == scope.rows_name]
        else:
            entries = [*new, *(() if scope.repeated else history.of_this_table)]
        contents = scope.column, tuple((entry.identity, id(entry.agreement)) for entry in entries)
        if contents not in self._matrices:  # each takes a pass over a large table
            self._matrices[contents] = SideBySide(self._parts, entries, scope.column or None)
        return self._matrices[contents]

    def scopes(self) -> Iterator[Scope]:
        """Yield every scope that some site may ask about."""
        for entry in self.new:
            for rest in product(("", entry.known_use.rows_name), ("", *_columns_of([entry])), ("", REPEATED)):
                yield Scope(entry.draw, *rest)

    def _scopes_to_test(self, draw: str) -> list[Scope]:
        """Beside earlier studies all the columns are judged together, so that a copy of one needs no rule."""
        history = self._histories[draw]
        new = [entry for entry in self.new if entry.draw == draw]
        if history.is_waived:
            scopes = (
                self._scope(draw, each.known_use.rows_name, column) for each in new for column in _columns_of([each])
            )
            return list(dict.fromkeys(scopes))
        if history.earlier and not self._is_late and all(each.known_use.whole.can_be_blurred for each in new):
            return [self._scope(draw)]
        return [self._scope(draw, "", column) for column in sorted(_columns_of(new))]

    @cached_property
    def doubtful(self) -> dict[Scope, SideBySide]:
        """The scopes in which somebody stands out at this site, less those whose vectors are all among another's."""
        widest: dict[Scope, SideBySide] = {}
        for draw in dict.fromkeys(entry.draw for entry in self.new):
            if not self.matrix(self._scope(draw)).leverages.standouts:
                continue
            matrices = {scope: self.matrix(scope) for scope in self._scopes_to_test(draw)}
            for scope, matrix in sorted(matrices.items(), key=lambda item: -len(item[1].slots)):
                others = (other for each, other in widest.items() if each.draw == draw)
                if not any(matrix.slots.keys() <= other.slots.keys() for other in others):
                    widest[scope] = matrix
        return {scope: matrix for scope, matrix in widest.items() if matrix.leverages.standouts}

    def take_agreements(self, agreements: Sequence[Agreement]) -> None:
        """Take one for each new entry. They follow from the pooled counts, and decide what a description sums."""
        self.new = [entry.but(agreement=each) for entry, each in zip(self.new, agreements, strict=True)]
        vars(self).pop("doubtful", None)

    def reasons_at_home(self, pooled_too: bool) -> list[Reason]:
        """Return why this site refuses if no other site helps. Without `pooled_too`, only what no help can lift."""
        reasons = list(self.final)
        for entry, group in self.groups():
            is_a_rare_level_too = group.of.names_a_level and group.count < self._limits.min_level_rows
            if group.refuses and not is_a_rare_level_too and (pooled_too or entry.is_own):
                reasons.append(self.reason_for(entry, group))
        for scope, matrix in self.doubtful.items():
            if pooled_too or all(slot.is_own for slot in matrix.slots.values()):
                for person in matrix.leverages.standouts[:MOST_DETAILS]:
                    reasons.append(self.reason_by_leverage(scope, matrix.shares_of(person), person.place))
        return list(dict.fromkeys(reasons))

    def reasons_about(self, relying: Iterable[str]) -> list[Reason]:
        return [reason for history in self._histories.values() for reason in history.reasons_about(relying)]

    def reason_for(self, entry: LedgerEntry, group: CountedGroup) -> Reason:
        """Word the refusal of a small group. It names a level only if that name would leave the site anyway."""
        of = group.of
        analyses = self._analyses(each for each, other in self.groups() if other.of.name == of.name and other.refuses)
        if of.if_small == IfSmall.EVEN:
            return Reason(analyses=analyses, text=of.reason, lifted_by="evening")
        level = f" with {' = '.join(of.level)}" if of.level else ""
        self.details.append(f"A group{level} has only {group.count} of this site's people.")
        is_named = of.level and name_of(group) in named_here(self.census_of(entry.known_use))
        text = f"{of.reason}. That level is '{of.level.label}'" if of.level and is_named else of.reason
        return Reason(analyses=analyses or self._analyses([entry]), text=text)

    def reason_by_leverage(self, scope: Scope, shares: Floats, place: int) -> Reason:
        """Word it. `shares` says how much each vector counts in the mixture that sets the person in this row apart."""
        matrix = self.doubtful[scope]
        mixture = matrix.mixture(shares)
        involved = matrix.entries_in(shares)
        new = [entry for entry in involved if entry.is_new] or [each for each in self.new if each.draw == scope.draw]
        earlier = [entry for entry in involved if not entry.is_new]
        if not scope.column:  # by itself it may pass, one column at a time
            earlier = earlier or self._histories[scope.draw].earlier
        if not self._histories[scope.draw].separable(new, self._histories[scope.draw].earlier):
            earlier = []
        # All the analyses of one draw have the same rows at every site. Exact ones may differ at another.
        may_differ = not (scope.draw or scope.rows_name) and len({each.known_use.rows_name for each in new}) > 1
        advice = next(filter(None, (entry.known_use.advice(mixture) for entry in new)), None)
        if earlier or (may_differ and new[0].known_use.whole.can_be_blurred):
            others = named(earlier) if earlier else "the study's other analyses"
            reason = needs_blur(new, f"beside {others}, {mixture.columns} could show a person")
            if reason.lifted_by or not advice:
                return reason.but(analyses=self._analyses(new))
        self.details.append(f"Row {place} stands out.")
        return Reason(analyses=self._analyses(new), text=advice or mixture.reason)

    def _analyses(self, entries: Iterable[LedgerEntry]) -> tuple[str, ...]:
        """Return the analyses of these entries, and any others that have one of the same uses."""
        names = {entry.identity: entry.analysis for entry in entries}
        alike = (entry.analysis for entry in self._wanted if entry.identity in names)
        return tuple(dict.fromkeys([*alike, *names.values()]))

    def is_outdated(self, ledger: OpenLedger) -> bool:
        """Return whether something else has passed since this screening began."""
        return not ledger.identities() <= {*self.stored, *(entry.identity for entry in self.new)}

    def enter(self, ledger: OpenLedger, relying: Sequence[str] = ()) -> None:
        """Record the new uses as passed. One that was released before stays so."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for entry in self.new:
            alike = ledger.entries(entry.known_use, entry.digest)
            before = next((each for each in alike if each.roster == entry.roster), entry.but(time=now))
            changes = {"time": before.time, "released": before.released, "analysis": before.analysis or entry.analysis}
            contents = self._histories[entry.draw].contents_of(entry)
            ledger.enter(entry.but(**changes, contents=contents, relying=tuple(sorted({*before.relying, *relying}))))


def _each_once(entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
    """Of two analyses with one use, the first stands for both."""
    first: dict[object, LedgerEntry] = {}
    for entry in entries:
        first.setdefault(entry.identity, entry)
    return list(first.values())


def _columns_of(entries: Sequence[LedgerEntry]) -> list[str]:
    return list(dict.fromkeys(key(column) for use in distinct_uses(entries) for column in use.summed))
