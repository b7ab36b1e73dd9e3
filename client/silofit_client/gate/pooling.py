"""The screening of a whole study at one site, and the doubts that the other sites' rows may lift."""

import hashlib
import json
from dataclasses import replace

import numpy as np

from silofit_client.gate.guards import Guards
from silofit_client.gate.ledger import LedgerEntry, OpenLedger
from silofit_client.gate.screening import Screening
from silofit_client.rules.inputs import Name
from silofit_client.rules.names import named_here
from silofit_client.rules.size import CountedGroup, Group, IfSmall
from silofit_client.rules.suppression import Agreement, tag_of
from silofit_client.uses.parts import TableParts
from silofit_client.uses.table import TableUse
from silofit_client.uses.use import Use
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.screening import JudgeCounts, Reason, Screen

_KEPT_BACK = "(the sites that keep their own figures back)"


class PooledScreening:
    def __init__(self, guards: Guards, request: Screen, ledger: OpenLedger) -> None:
        self.request = request
        self.forbidden: list[Reason] = []  # by the policy's other rules
        self.digests: dict[str, str] = {}
        self.has_counts = False
        self._policy = policy = guards.policy
        self._parts = parts = TableParts(guards.site)
        self._first_uses: dict[str, Use] = {}
        wanted: list[LedgerEntry] = []
        self._offered: list[LedgerEntry] = []
        may_show: list[LedgerEntry] = []
        for analysis in request.analyses:
            roster = tuple(sorted(request.roster)) if analysis.pooled and len(set(request.roster)) > 1 else ()
            try:
                needed, offered = guards.foresee(analysis.requests, roster, analysis.name, parts)
            except FaultError as error:
                if error.fault.kind == "refused":  # any other fault ends only that analysis, when its turn comes
                    self.forbidden.append(Reason(analyses=(analysis.name,), text=error.fault.text))
                continue
            wanted += needed
            self._offered += offered
            may_show += offered if policy.share_summaries and guards.site.name not in analysis.keep_back else ()
            if needed:
                self.digests.setdefault(analysis.name, needed[0].digest)
                self._first_uses.setdefault(analysis.name, needed[0].known_use)
        self.at_home = None
        if policy.guards and wanted:
            self.at_home = Screening(parts, policy, ledger, wanted, may_show, request.adds, guards.allows_exact)
        shown = {entry.identity for entry in self.at_home.new if entry.is_own} if self.at_home else ()
        self.shows_own = tuple(dict.fromkeys(entry.analysis for entry in may_show if entry.identity in shown))
        stored = sorted(self.at_home.stored) if self.at_home else ()
        asked = (
            sorted(entry.identity for entry in wanted),
            [each.keep_back for each in request.analyses],
            stored,
            guards.allows_exact,
        )
        self.question = hashlib.sha256(json.dumps(asked).encode()).hexdigest()

    def marks(self) -> dict[str, str]:
        """Return a fingerprint of each analysis's rows and of the table that they are in."""
        site = self._parts.site
        rows = {name: self._parts.fingerprints(use).membership for name, use in self._first_uses.items()}
        return {name: site.keyed("rows", site.checksum, each)[:16] for name, each in rows.items()}

    def final_reasons(self) -> list[Reason]:
        """Return those that no other site's rows can lift."""
        return [*self.forbidden, *(self.at_home.reasons_at_home(pooled_too=False) if self.at_home else ())]

    def _kept_back(self, at_home: Screening) -> dict[Name, tuple[LedgerEntry, CountedGroup]]:
        """Return this site's part of the group of all who give no figures for themselves.

        The pooled figures less those of the other sites are that group's.
        """
        shown = {entry.identity for entry in at_home.new}
        reason = (
            "min_level_rows: the figures that other sites would give for themselves would show the few people of the "
            "rest"
        )
        groups = {}
        for entry in self._offered:
            use = entry.known_use
            if entry.roster and entry.identity not in shown and use.judged_alone is use.whole:
                rest = Group((use.rows_name, _KEPT_BACK), np.zeros(0, bool), self._policy.min_level_rows, reason=reason)
                groups[rest.name] = entry, CountedGroup(of=rest, count=at_home.census_of(use).people)
        return groups

    def doubts(self) -> dict[Name, tuple[LedgerEntry, CountedGroup]]:
        """Return the groups of pooled sums that are too small here, or that want a tally.

        Of two with one name, the one that needs more counts.
        """
        if self.at_home is None:
            return {}
        asked = ((entry, group) for entry, group in self.at_home.groups() if group.is_small or group.wants_a_tally)
        small = sorted(asked, key=lambda each: each[1].of.need)
        doubts = {group.of.name: (entry, group) for entry, group in small if not entry.is_own}
        return doubts | {name: each for name, each in self._kept_back(self.at_home).items() if each[1].is_small}

    def groups_that_hide(self) -> dict[Name, CountedGroup]:
        """Return the groups whose people may hide another site's. Those whom it shows by themselves hide nobody."""
        if self.at_home is None:
            return {}
        alone = [each.known_use for each in self.at_home.new if not each.roster or each.known_use.shows_all_alone]
        shown_uses = {use.whole.key for use in alone}
        # A table has only the count of a level, which `take_counts` suppresses if need be.
        shown = {
            name for use in alone if not isinstance(use.whole, TableUse) for name in self.at_home.census_of(use).groups
        }
        groups = {
            group.of.name: group
            for entry, group in self.at_home.groups()
            if (entry.known_use.whole.key not in shown_uses and group.of.name not in shown)
            or group.is_small
            or group.of.if_small == IfSmall.TALLY
            or group.of.names_a_level
        }
        return groups | {name: group for name, (_, group) in self._kept_back(self.at_home).items()}

    def take_counts(self, counts: JudgeCounts, secret: bytes) -> None:
        """Suppress the cells that every site does, and name the declared levels that enough people have in all."""
        self.has_counts = True
        if self.at_home is None:
            return
        tallies: dict[str, int] = {}
        for doubt, people in counts.tallies:
            tallies[doubt.group.hex()] = max(people, tallies.get(doubt.group.hex(), 0))
        need = max((doubt.need for doubt, _ in counts.tallies), default=1)  # that of the strictest site
        enough = {each.group for each in counts.large_enough} | {doubt.group for doubt, _ in counts.tallies}
        suppressed = frozenset(each.hides for each in counts.too_small if each.hides)
        agreements = []
        for entry in self.at_home.new:
            use = entry.known_use.whole
            census = self.at_home.census_of(use)
            declared = (
                each for each in self.at_home.declared_names(use) if tag_of(secret, (use.rows_name, *each)) in enough
            )
            pooled = Agreement(
                secret, suppressed, frozenset(tag_of(secret, name) for name in (*named_here(census), *declared))
            )
            if any(group.of.is_cell for group in census.groups.values()):
                pooled = replace(pooled, tallies=tallies, need=need)
            agreements.append(self._own_agreement(entry, pooled, self.at_home) if entry.is_own else pooled)
        self.at_home.take_agreements(agreements)

    def _own_agreement(self, entry: LedgerEntry, pooled: Agreement, at_home: Screening) -> Agreement:
        """Return what the site's own figures suppress.

        A model of these rows gives a level's pooled count. Less the other sites' tables, that is a small site's.
        """
        use = entry.known_use.whole
        rows = self._parts.fingerprints(use).membership
        wholes = (each.known_use.whole for each in at_home.new)
        if all(isinstance(each, TableUse) for each in wholes if self._parts.fingerprints(each).membership == rows):
            return entry.agreement
        hidden = (
            group.of.hides for group in at_home.census_of(use).groups.values() if pooled.suppresses(group.of.hides)
        )
        return replace(entry.agreement, suppressed=entry.agreement.suppressed | {tag_of(b"", name) for name in hidden})
