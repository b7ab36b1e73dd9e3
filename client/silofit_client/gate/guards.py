"""The guards, applied to the footprint of each request. No sum is worked out until its rows have passed them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from silofit_client.answers.answer import FOOTPRINTS
from silofit_client.answers.footprint import Footprint, GradientOf
from silofit_client.gate.identifiers import repeated_identifier
from silofit_client.gate.ledger import Ledger, LedgerEntry, OpenLedger
from silofit_client.gate.masking import check_unmasked
from silofit_client.gate.policy import Policy
from silofit_client.gate.screening import MOST_DETAILS, Screening
from silofit_client.rows.selected import Rows
from silofit_client.rules.inputs import Stream, Totals, with_known_people
from silofit_client.rules.suppression import Suppression
from silofit_client.rules.weights import Weighed
from silofit_client.site import Site
from silofit_client.uses.bands import BandsUse
from silofit_client.uses.parts import TableParts
from silofit_client.uses.products import ProductsUse
from silofit_client.uses.use import Use, use_of
from silofit_common.arrays import Floats
from silofit_common.statistics.masking import Group
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.request import FaultError, Request, clear_fields, refusal
from silofit_common.statistics.survey import Declare, Opening

Roster = tuple[str, ...]  # the sites of a masked sum. With none, the sum may be seen for this site alone


class Guards:
    def __init__(self, site: Site, policy: Policy, ledger: Ledger) -> None:
        self.site = site
        self.policy = policy
        self.ledger = ledger
        self._limits = policy.limits
        self._released: dict[tuple[str, str, Roster | None], LedgerEntry] = {}
        self.allows_exact = False  # the custodian has waived the blur of the present study
        site.suppression = Suppression(self._limits)
        if policy.ledger:
            site.secret = ledger.secret

    def footprint_of(self, request: Request) -> Footprint:
        if type(request) not in FOOTPRINTS:
            raise refusal("footprint", "this statistic does not say which rows stand behind it")
        footprint = FOOTPRINTS[type(request)](self.site, request)
        if request.size and not (footprint.summed or isinstance(request, Noisy)):
            raise refusal("footprint", "a sum must name the plan of its rows")
        return footprint

    def forget(self) -> None:
        """Begin a new study, which may decide otherwise on what is suppressed or kept back."""
        self._released = {}

    def has_no_rows(self, request: Request, footprint: Footprint) -> bool:
        plan = footprint.summed
        if plan is None or plan.selection.id_column:
            return False
        self._check_permissions(request, footprint)
        return self.site.rows(plan.selection).counts == (0, 0)

    def foresee(
        self, manifest: Iterable[Request], roster: Roster, analysis: str, parts: TableParts | None = None
    ) -> tuple[list[LedgerEntry], list[LedgerEntry]]:
        """Return the uses of rows that these requests need, and those whose figures the site may keep back.

        Raises FaultError if another rule of the policy forbids a request.
        """
        needed: dict[str, LedgerEntry] = {}
        offered: dict[str, LedgerEntry] = {}
        for request in (part for each in manifest for part in each.parts if part.about):
            footprint = self.footprint_of(request)
            self._check_permissions(request, footprint)
            if footprint.feasible:
                footprint.feasible()
            if footprint.gradient and request.about:
                # A scale that is not known yet may expose rows whatever they hold.
                rows = self.site.rows(request.about.selection)
                y = rows.target(rows.train if footprint.gradient.scale_is_known else rows.train[:0])
                self._check_gradient(footprint.gradient, [(y, np.full(len(y), y.mean() if len(y) else 0.0))])
            optional = [use for part in footprint.optional for use in part.footprint.uses if use.is_seen_alone]
            for uses, entries in ((footprint.uses, needed), ([*_own_figures(request, footprint), *optional], offered)):
                for use in uses:
                    # Until the ids are matched, as in `silofit check`, the shared rows of a joined run are not known.
                    if use.key not in entries and ("matched" in self.site.memory or not use.selection.is_matched):
                        rows = self._rows_of(use, footprint)
                        entries[use.key] = LedgerEntry(use=use, digest=rows.digest, roster=roster, analysis=analysis)
                        if parts:
                            parts.keep(use, rows)
        return list(needed.values()), list(offered.values())

    def admit(self, requests: Sequence[Request], footprints: Sequence[Footprint], group: Group | None) -> list[Request]:
        """Return the requests without the optional parts that the guards keep back. Raises FaultError to refuse."""
        self.site.suppression = Suppression(self._limits)
        roster = tuple(sorted(set(group.members))) if group else ()
        for request, footprint in zip(requests, footprints, strict=True):
            self._check_permissions(request, footprint)
            if isinstance(request, Declare):
                needed, _ = self.foresee(request.manifest, (), "")
                self._release([use_of(request.selection)], footprint, None, beside=needed)
            self._release(footprint.uses, footprint, roster if request.size else None)
        self._check_what_follows_the_fit(footprints, group)
        return list(map(self._without_refused_parts, requests, footprints))

    def weighed_once_passed(self, requests: Sequence[Request]) -> list[Weighed]:
        """Return the requests' weightings, whose totals are sums over the rows too."""
        footprints = [self.footprint_of(each) for each in requests]
        if self.has_no_rows(requests[0], footprints[0]):
            return []
        for request, footprint in zip(requests, footprints, strict=True):
            self._check_permissions(request, footprint)
            self._release(footprint.uses, footprint, None)
        return self._weighed(footprints)

    def shows_own_figures(self, request: Request, footprint: Footprint) -> bool:
        """Return whether the answer may hold figures for this site alone. If so, set what those suppress."""
        if not request.asks_for_own_figures or not self.policy.share_summaries:
            return False
        try:
            self._release(_own_figures(request, footprint), footprint, None, is_offered=True)
        except FaultError:
            self.site.tell("figures for this site alone stay here: they, or the other sites', could show a person.")
            return False
        return True

    def _without_refused_parts(self, request: Request, footprint: Footprint) -> Request:
        suppression = self.site.suppression
        for part in footprint.optional:
            try:
                self._check_permissions(request, part.footprint)
                self._check_what_follows_the_fit([part.footprint], None)
                for use in part.footprint.uses:
                    self._release([use], footprint, None, is_offered=use.is_seen_alone)
            except FaultError as error:
                self.site.tell(f"a part of an answer stays here, by {error.fault.text}.")
                request = request.but(**part.without)
        self.site.suppression = suppression
        return request

    def _rows_of(self, use: Use, footprint: Footprint) -> Rows:
        """Return the use's rows. The site keeps those of the last selection, so ask for the request's own if it may."""
        if footprint.summed and footprint.uses[0].selection == use.selection:
            return self.site.rows(footprint.summed.selection)
        return self.site.rows(use.selection)

    def _release(
        self,
        uses: Sequence[Use],
        footprint: Footprint,
        roster: Roster | None,
        beside: Sequence[LedgerEntry] = (),
        is_offered: bool = False,
    ) -> None:
        """Record these uses as released, for a sum over this roster. None is for an answer that holds no pooled sum.

        What no screening has passed is judged now, on this site's rows alone, with whatever is to follow `beside` it.
        """

        def passed(ledger: OpenLedger, use: Use, digest: str) -> list[LedgerEntry]:
            return [entry for entry in ledger.entries(use, digest) if roster is None or entry.roster in ((), roster)]

        for use in uses if self.policy.guards else ():
            digest = self._rows_of(use, footprint).digest
            if (use.key, digest, roster) not in self._released:
                with self.ledger.opened() as ledger:
                    if not passed(ledger, use, digest):
                        is_known = bool(ledger.entries(use, digest))
                        if (
                            roster is not None
                            and use.whole is use
                            and not is_known
                            and ledger.has_passed_other_rows(use)
                        ):
                            raise self._why_other_rows(use, digest)
                        # A sum over a second group would show the sites between the two, so it must pass for any group.
                        for_roster = () if is_known else roster or ()
                        self._screen_alone(ledger, uses, for_roster, beside, footprint, is_offered, bool(roster))
                    entry = max(passed(ledger, use, digest), key=lambda each: (each.roster == roster, each.time))
                    if not entry.released:
                        ledger.enter(entry.but(released=True))
                self._released[use.key, digest, roster] = entry
            agreement = self._released[use.key, digest, roster].agreement
            suppression = self.site.suppression
            if isinstance(use, ProductsUse | BandsUse):
                self.site.suppression = replace(suppression, on_rare_people=(*suppression.on_rare_people, agreement))
            elif use.whole is use or is_offered:
                self.site.suppression = replace(suppression, agreement=agreement)

    def _why_other_rows(self, use: Use, digest: str) -> FaultError:
        """Return the fault for rows that are not those that were screened. Curves pass a level that has no name."""
        if self.site.rows(use.selection).digest == digest:
            return FaultError("changed", "its data has changed since the survey")
        return FaultError(
            "input",
            "a level of the status has too few people to be named. Give --event, so that the other levels count as "
            "censored, or merge it into another with --recode",
        )

    def _screen_alone(
        self,
        ledger: OpenLedger,
        uses: Sequence[Use],
        roster: Roster,
        beside: Sequence[LedgerEntry],
        footprint: Footprint,
        is_offered: bool,
        others_may_help: bool,
    ) -> None:
        """Record the uses as passed if this site's own rows hide everybody in them. Otherwise raise FaultError."""
        parts = TableParts(self.site)
        entries = [
            *(LedgerEntry(use=use, digest=self._rows_of(use, footprint).digest, roster=roster) for use in uses),
            *beside,
        ]
        for entry in entries:
            parts.keep(entry.known_use, self._rows_of(entry.known_use, footprint))
        whole = [entry.but(use=entry.known_use.whole) for entry in entries]
        wanted, offered = (whole, entries) if is_offered else ([*entries, *whole], [])
        screening = Screening(parts, self.policy, ledger, wanted, offered, is_late=True, allows_exact=self.allows_exact)
        found = screening.reasons_at_home(pooled_too=True)
        reasons = [
            f"ledger: it needs {each.lifted_by}, since {each.text}" if each.lifted_by else each.text for each in found
        ]
        if screening.kept_back:
            reasons.append("min_rows: this site is too small for figures of its own")
        if reasons and others_may_help:
            raise FaultError("doubt", "its own rows do not hide everybody")
        if any(each.lifted_by for each in found) and not is_offered:
            raise FaultError("doubt", reasons[0])
        if reasons:
            raise FaultError("refused", ". Also by ".join(reasons), " ".join(screening.details[:MOST_DETAILS]) or None)
        screening.enter(ledger)

    def _check_permissions(self, request: Request, footprint: Footprint) -> None:
        policy = self.policy
        if isinstance(request, Opening) and not request.secure:
            check_unmasked(policy)
        if policy.guards and not (footprint.is_plumbing or policy.person or policy.one_row_each):
            self._check_who_is_who()
        if footprint.scores_rows and not policy.allow_scoring:
            raise refusal("allow_scoring = false", "this site takes no part in joint scoring")
        if footprint.by_own_strategy and policy.guards and not policy.allow_own_strategies:
            reason = "a Flower strategy of the analyst's own can read a site's rows. Use a built-in strategy"
            raise refusal("allow_own_strategies = false", reason)
        if footprint.own_figures and not policy.share_summaries:
            raise refusal("share_summaries = false", footprint.own_figures)
        for selection in filter(None, (footprint.reads, footprint.counted, *(use.selection for use in footprint.uses))):
            policy.check_selection(selection)
        if footprint.summed and type(use := footprint.uses[0]) not in footprint.serves:
            raise refusal("sums", f"rows that were chosen for {use.title} serve nothing else")

    def _check_who_is_who(self) -> None:
        if "repeated" not in self.site.findings:
            column = repeated_identifier(self.site)
            self.site.findings["repeated"] = column
        if column := self.site.findings["repeated"]:
            raise refusal(
                "person",
                f"column '{column}' looks like an id and has repeats, so one person may have several rows. The site's "
                f'policy must say who is who: add person = "{column}", or one_row_each = true if nobody has several',
            )

    def _check_what_follows_the_fit(self, footprints: Sequence[Footprint], group: Group | None) -> None:
        """Apply the rules that no screening can. Raises a refusal, or a doubt that asks for the pooled totals."""
        if not self.policy.guards:
            return
        for footprint in footprints:
            for crowd in footprint.crowds:
                if reason := replace(crowd, stream=self._of_people(crowd.stream, footprint)).refusal(self._limits):
                    raise FaultError("refused", reason)
            if footprint.gradient:
                self._check_gradient(footprint.gradient, footprint.gradient.fitted())
        weighed = self._weighed(footprints)
        for place, each in enumerate(weighed):
            reason = each.refusal(each.totals, self._limits)
            if reason and group:
                if group.weights is None or len(group.weights) != len(weighed):
                    raise FaultError("doubt", "its own rows are too few for these weights", weightings=len(weighed))
                reason = each.refusal(Totals(*group.weights[place]), self._limits)
            if reason:
                raise FaultError("refused", reason)

    def _of_people(self, stream: Stream, footprint: Footprint) -> Stream:
        may_repeat = self.policy.person or any(use.selection.cluster for use in footprint.uses)
        return with_known_people(stream, bool(may_repeat))

    def _weighed(self, footprints: Sequence[Footprint]) -> list[Weighed]:
        weightings = (
            (each, footprint) for footprint in footprints for each in footprint.weightings if self.policy.guards
        )
        try:
            return [Weighed(replace(each, stream=self._of_people(each.stream, of))) for each, of in weightings]
        except FloatingPointError:
            raise FaultError("diverged", "its result is not finite, or is too large to add up") from None

    def _check_gradient(self, gradient: GradientOf, fitted: Iterable[tuple[Floats, Floats]]) -> None:
        """Refuse a loss whose gradients can differ by exactly one row, as most of the rows find it.

        Batches do not hide that, since they add up to it.
        """
        loss = gradient.loss
        if not self.policy.guards or (self.policy.allow_full_batch_mae and loss.leak_may_be_allowed):
            return
        rows: Counter[str | None] = Counter()
        for y, eta in fitted:
            rows[loss.gradient_leak(y, eta)] += len(y)
        if reason := rows.most_common()[0][0]:
            raise refusal("allow_full_batch_mae = false" if loss.leak_may_be_allowed else "bandwidth", reason)


def _own_figures(request: Request, footprint: Footprint) -> list[Use]:
    has_fields = any(says.summary for says in clear_fields(request.clear).values())
    if footprint.summed and has_fields and request.asks_for_own_figures:
        return [footprint.of_this_site(footprint.shows)]
    return []
