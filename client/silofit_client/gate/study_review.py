"""A study's requests as uses of the site's rows, and the doubts that other sites may lift."""

import hashlib
import json
from collections.abc import Callable

import numpy as np

from silofit_client.gate.ledger import LedgerEntry, OpenLedger
from silofit_client.gate.parts import TableParts
from silofit_client.gate.pooled_leverage import Share
from silofit_client.gate.review import Review
from silofit_client.gate.rules import Rules
from silofit_client.gate.sets import PeopleSet
from silofit_client.gate.size import NAMED, CountedGroup
from silofit_client.rows.cover import Cover, Name, tag_of
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.screening import JudgeCounts, Reason, Screen

KEPT_BACK = "(the sites that keep their own figures back)"


class StudyReview:
    def __init__(self, rules: Rules, request: Screen, ledger: OpenLedger) -> None:
        self.request = request
        self.reasons: list[Reason] = []  # of the policy's other rules
        self.digests: dict[str, str] = {}
        self.column_shares: dict[bytes, Share] = {}
        self.has_counts = False
        self._policy = policy = rules.policy
        parts = TableParts(rules.site, policy.person)
        wanted: list[LedgerEntry] = []
        self._offered: list[LedgerEntry] = []
        for analysis in request.analyses:
            roster = tuple(sorted(request.roster)) if analysis.pooled and len(set(request.roster)) > 1 else ()
            try:
                needed, offered = rules.foresee(analysis.requests, roster, analysis.name, parts)
            except FaultError as error:
                if error.fault.kind == "refused":  # any other fault ends only that analysis, when its turn comes
                    self.reasons.append(Reason(analyses=(analysis.name,), text=error.fault.text))
                continue
            wanted += needed
            self._offered += offered
            if needed:
                self.digests.setdefault(analysis.name, needed[0].digest)
        may_show = policy.share_summaries and rules.site.name not in request.keep_back
        self.review = None
        if policy.guards and wanted:
            self.review = Review(rules.site, policy, ledger, wanted, self._offered if may_show else (), parts)
        self.wanted = len({entry.identity for entry in wanted})
        asked = (
            sorted(entry.identity for entry in wanted),
            request.keep_back,
            sorted(self.review.stored) if self.review else (),
        )
        self.question = hashlib.sha256(json.dumps(asked).encode()).hexdigest()

    def has_reasons(self) -> bool:
        return bool(self.reasons or (self.review and self.review.reasons_at_home(pooled_too=False)))

    def _kept_back(self) -> dict[Name, tuple[LedgerEntry, CountedGroup]]:
        """The pooled figures less those of the sites that give theirs are those of the rest, who make one group."""
        assert self.review
        shown = {entry.identity for entry in self.review.new}
        reason = (
            "min_level_rows: the figures that other sites would give for themselves would show the few people of the "
            "rest"
        )
        groups = {}
        for entry in self._offered:
            if entry.use and entry.roster and entry.identity not in shown:
                people = PeopleSet(
                    (entry.use.rows_name, KEPT_BACK), np.zeros(0, bool), self._policy.min_level_rows, reason
                )
                groups[people.name] = entry, CountedGroup(people, self.review.census_of(entry).people)
        return groups

    def doubts(self) -> dict[Name, tuple[LedgerEntry, CountedGroup]]:
        """The groups of pooled sums that are too small here, or that want a tally.

        Of two with one name, the one that needs more counts.
        """
        if self.review is None:
            return {}
        asked = ((entry, group) for entry, group in self.review.groups() if group.is_small or group.wants_a_tally)
        small = sorted(asked, key=lambda each: each[1].of.need)
        doubts = {group.of.name: (entry, group) for entry, group in small if not entry.is_own}
        return doubts | {name: each for name, each in self._kept_back().items() if each[1].is_small}

    def shares(self) -> dict[Name, Callable[[int], tuple[float, float]]]:
        """For each group, what this site adds toward a need. People whom it shows by themselves hide nobody."""
        if self.review is None:
            return {}
        shown = {
            entry.use.rows_name
            for entry in self.review.new
            if entry.use and (not entry.roster or entry.use.by_site == "all")
        }
        shares: dict[Name, Callable[[int], tuple[float, float]]] = {}
        for census in self.review.census.values():
            for name, group in census.groups.items():
                if census.use.rows_name not in shown or group.is_small or group.of.is_tallied or name[-1] == NAMED:
                    shares[name] = group.share_of
        return shares | {name: group.share_of for name, (_, group) in self._kept_back().items()}

    def take_counts(self, counts: JudgeCounts, secret: bytes) -> None:
        """Every site now suppresses the same cells, and names the declared levels that enough people have in all."""
        self.has_counts = True
        if self.review is None:
            return
        suppressed = frozenset(each.hides for each in counts.uncovered if each.hides)
        tallies: dict[str, int] = {}
        for doubt, people in counts.tallies:
            tallies[doubt.group.hex()] = max(people, tallies.get(doubt.group.hex(), 0))
        need = max((doubt.need for doubt, _ in counts.tallies), default=1)  # that of the strictest site
        covered = {each.group for each in counts.covered} | {doubt.group for doubt, _ in counts.tallies}
        covers = []
        for entry in self.review.new:
            census = self.review.census_of(entry)
            declared = census.declared_names()
            named = [
                *census.named_here(),
                *(each for each in declared if tag_of(secret, (census.use.rows_name, *each)) in covered),
            ]
            pooled = Cover(salt=secret, suppressed=suppressed, named=frozenset(tag_of(secret, name) for name in named))
            if census.use.selection.grid:
                pooled = pooled.but(tallies=tallies, need=need)
            covers.append(entry.cover if entry.is_own else pooled)
        self.review.with_covers(covers)
