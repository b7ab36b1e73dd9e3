"""The policy, applied to the footprint of each request. No sum is worked out until its rows have passed the guards."""

from collections.abc import Iterable, Sequence

import numpy as np

from silofit_client.answers.answer import FOOTPRINTS
from silofit_client.answers.footprint import Footprint, GradientOf
from silofit_client.answers.uses import Use
from silofit_client.gate.groups import check_unmasked
from silofit_client.gate.ledger import Ledger, LedgerEntry, OpenLedger
from silofit_client.gate.parts import TableParts
from silofit_client.gate.policy import Policy
from silofit_client.gate.review import MOST_DETAILS, Review
from silofit_client.gate.weights import Weighed, check_weights
from silofit_client.rows.cover import Cover
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.selection import Selection
from silofit_common.statistics.masking import Group
from silofit_common.statistics.request import FaultError, Request, clear_fields, refusal
from silofit_common.statistics.screening import Reason


class Rules:
    def __init__(self, site: Site, policy: Policy, ledger: Ledger, complain: Say) -> None:
        self.site = site
        self.policy = policy
        self.ledger = ledger
        self.complain = complain
        self._passed: dict[
            tuple[str, str, tuple[str, ...] | None], LedgerEntry | None
        ] = {}  # released, or for good kept back

    def footprint_of(self, request: Request) -> Footprint:
        if type(request) not in FOOTPRINTS:
            raise refusal("footprint", "this statistic does not say which rows stand behind it")
        footprint = FOOTPRINTS[type(request)](self.site, request)
        if request.size and not (footprint.summed or footprint.noisy):
            raise refusal("footprint", "a sum must name the plan of its rows")
        return footprint

    def forget(self) -> None:
        """A new study may decide otherwise on what is suppressed or kept back."""
        self._passed = {}

    def has_no_rows(self, footprint: Footprint) -> bool:
        plan = footprint.summed
        if plan is None or plan.selection.id_column:
            return False
        self._check_permissions(footprint)
        return self.site.rows(plan.selection).counts == (0, 0)

    def foresee(
        self, manifest: Iterable[Request], roster: tuple[str, ...], analysis: str, parts: TableParts | None = None
    ) -> tuple[list[LedgerEntry], list[LedgerEntry]]:
        """The uses of rows that these requests need, and those that would only add figures for this site alone.

        Raises FaultError if another rule of the policy forbids a request.
        """
        needed: dict[str, LedgerEntry] = {}
        offered: dict[str, LedgerEntry] = {}
        for request in (part for each in manifest for part in each.parts if part.about):
            footprint = self.footprint_of(request)
            self._check_permissions(footprint)
            if footprint.feasible:
                footprint.feasible()
            if footprint.gradient and not footprint.gradient.scale_is_known:
                self._check_exposure(footprint.gradient, np.zeros(0), np.zeros(0))  # it may expose rows at any scale
            elif footprint.gradient and request.about:
                self._check_exposure(footprint.gradient, *_about_the_mean(self.site.rows(request.about.selection)))
            own_figures = _own_figures(request, footprint)
            for uses, entries in ((footprint.uses, needed), ([own_figures] if own_figures else [], offered)):
                for use in uses:
                    if use.key not in entries and self._knows_rows(use.selection):
                        rows = self._rows_of(use, footprint)
                        entries[use.key] = LedgerEntry(use=use, digest=rows.digest, roster=roster, analysis=analysis)
                        if parts:
                            parts.keep(use, rows)
        return list(needed.values()), list(offered.values())

    def admit(self, requests: Sequence[Request], footprints: Sequence[Footprint], group: Group | None) -> list[Request]:
        """The requests, without the optional parts that the policy keeps back. Raises FaultError to refuse them."""
        self.site.cover = Cover()
        roster = tuple(sorted(set(group.members))) if group else ()
        for request, footprint in zip(requests, footprints, strict=True):
            self._check_permissions(footprint)
            if footprint.counted and not footprint.opening:
                needed, _ = self.foresee(footprint.manifest, (), "")
                self._release([Use.of(footprint.counted)], footprint, None, needed)
            self._release(footprint.uses, footprint, roster if request.size else None)
            self._check_headcounts(footprint)
            if footprint.gradient and self._minds_exposure(footprint.gradient):
                self._check_exposure(footprint.gradient, *footprint.gradient.fitted())
        check_weights(self.weighed(footprints), group)
        return list(map(self._without_refused_parts, requests, footprints))

    def weighed(self, footprints: Sequence[Footprint]) -> list[Weighed]:
        if not self.policy.guards:
            return []
        return [
            Weighed(weighting, self.site.rows(footprint.summed.selection) if footprint.summed else None, self.policy)
            for footprint in footprints
            for weighting in footprint.weightings
        ]

    def weighed_once_passed(self, footprints: Sequence[Footprint]) -> list[Weighed]:
        """Totals of weights are sums over the rows too."""
        if self.has_no_rows(footprints[0]):
            return []
        for footprint in footprints:
            self._check_permissions(footprint)
            self._release(footprint.uses, footprint, None)
        return self.weighed(footprints)

    def shows_own_figures(self, request: Request, footprint: Footprint) -> bool:
        """Whether the answer may hold figures for this site alone. It then also sets what those suppress."""
        if not request.asks_for_own_figures:
            return False
        use = _own_figures(request, footprint)
        if use is None or not self.policy.share_summaries or not self.policy.guards:
            return self.policy.share_summaries
        try:
            self._release([use], footprint, None, optional=True)
        except FaultError:
            self.site.tell("figures for this site alone stay here: they, or the other sites', could show a person.")
            return False
        return True

    def _without_refused_parts(self, request: Request, footprint: Footprint) -> Request:
        for part in footprint.optional:
            cover = self.site.cover
            try:
                self.admit([request], [part.footprint], None)
            except FaultError as error:
                self.site.tell(f"a part of an answer stays here, by {error.fault.text}.")
                request = request.but(**part.without)
            self.site.cover = cover
        return request

    def _knows_rows(self, selection: Selection) -> bool:
        """Until the ids are matched, as in `silofit check`, the shared rows of a joined run are not known."""
        return not selection.matched or "matched" in self.site.memory

    def _rows_of(self, use: Use, footprint: Footprint) -> Rows:
        """The site keeps the rows of the last selection, so the request's own is asked for if it is the same rows."""
        selection = footprint.summed.selection if footprint.summed else None
        return self.site.rows(
            selection if selection and Use.of(selection).selection == use.selection else use.selection
        )

    def _release(
        self,
        uses: Sequence[Use],
        footprint: Footprint,
        roster: tuple[str, ...] | None,
        beside: Sequence[LedgerEntry] = (),
        optional: bool = False,
    ) -> None:
        """Enter these uses as released, if they have passed for a sum over this roster.

        None is for an answer with no sum.

        What no screening has passed is judged now, on this site's rows alone, with whatever is to follow `beside` it.
        """
        if not self.policy.guards:
            return
        for use in uses:
            digest = self._rows_of(use, footprint).digest
            if (use.key, digest, roster) not in self._passed:
                with self.ledger.opened() as ledger:
                    stored = ledger.entries(use, digest)
                    if not any(roster is None or entry.roster in ((), roster) for entry in stored):
                        # A sum over a second group would show the sites between the two, so it must pass for any group.
                        wanted = [
                            LedgerEntry(
                                use=each,
                                digest=self._rows_of(each, footprint).digest,
                                roster=() if stored else roster or (),
                            )
                            for each in uses
                        ]
                        if roster is not None and use.is_plain and not stored and ledger.has_passed_other_rows(use):
                            raise FaultError("changed", "its data has changed since the survey")
                        self._judge_alone(ledger, [*wanted, *beside], bool(roster), optional, footprint)
                        stored = ledger.entries(use, digest)
                    fitting = [entry for entry in stored if roster is None or entry.roster in ((), roster)]
                    entry = max(fitting, key=lambda each: (each.roster == roster, each.time))
                    if not entry.released:
                        ledger.enter(entry.but(released=True))
                self._passed[use.key, digest, roster] = entry
            if (passed := self._passed[use.key, digest, roster]) and (use.is_plain or optional):
                self.site.cover = passed.cover

    def _judge_alone(
        self, ledger: OpenLedger, wanted: list[LedgerEntry], may_ask: bool, optional: bool, footprint: Footprint
    ) -> None:
        parts = TableParts(self.site, self.policy.person)
        for entry in wanted:
            assert entry.use
            parts.keep(entry.use, self._rows_of(entry.use, footprint))
        plain = [entry.but(use=Use.of(entry.use.selection)) for entry in wanted if entry.use and not entry.use.is_plain]
        review = Review(
            self.site, self.policy, ledger, plain if optional else [*wanted, *plain], wanted if optional else (), parts
        )
        reasons = review.reasons_at_home(pooled_too=True)
        if review.relied_on:
            reasons.append(
                Reason(text="ledger: other sites' people are hidden among this site's, so those sites must take part")
            )
        if review.kept_back:
            reasons.append(Reason(text="min_rows: this site is too small for figures of its own"))
        if reasons and may_ask:
            raise FaultError("doubt", "its own rows do not hide everybody")
        if reasons:
            raise FaultError(
                "refused",
                ". Also by ".join(each.text for each in reasons),
                " ".join(review.details[:MOST_DETAILS]) or None,
            )
        review.enter(ledger)

    def _check_permissions(self, footprint: Footprint) -> None:
        policy = self.policy
        if footprint.opening and not footprint.opening.secure:
            check_unmasked(policy)
        if footprint.scores_rows and not policy.allow_scoring:
            raise refusal("allow_scoring = false", "this site takes no part in joint scoring")
        if footprint.own_figures and not policy.share_summaries:
            raise refusal("share_summaries = false", footprint.own_figures)
        for selection in filter(None, (footprint.reads, footprint.counted, *(use.selection for use in footprint.uses))):
            policy.check_selection(selection)
        if footprint.summed:
            summed = footprint.summed.selection
            if footprint.for_description != summed.describes:
                raise refusal("sums", "rows that were chosen for a description serve nothing else")
            if summed.is_for_curves and not footprint.for_curves:
                raise refusal("sums", "rows that were chosen for curves serve nothing else")
            if footprint.for_balance != (summed.by is not None and not summed.describes):
                raise refusal("sums", "rows that were chosen for a table of balance serve nothing else")

    def _check_headcounts(self, footprint: Footprint) -> None:
        if not self.policy.guards:
            return
        per_term = self.policy.min_rows_per_term
        if (
            footprint.summed
            and footprint.terms
            and self.site.rows(footprint.summed.selection).counts[0] < per_term * footprint.terms
        ):
            raise refusal(
                f"min_rows_per_term = {per_term:g}", f"too few shared rows for the model's {footprint.terms} terms"
            )
        for people in footprint.headcounts:
            count = people.count()
            if count < self.policy.min_rows and (count or not people.may_be_nobody):
                raise refusal(f"min_rows = {self.policy.min_rows}", people.too_few)

    def _minds_exposure(self, gradient: GradientOf) -> bool:
        return self.policy.guards and not (self.policy.allow_full_batch_mae and gradient.loss.exposure_may_be_allowed)

    def _check_exposure(self, gradient: GradientOf, y: Floats, eta: Floats) -> None:
        """With some losses, two gradients differ by exactly one row.

        Batches do not hide that, since they add up to it.
        """
        if self._minds_exposure(gradient) and (reason := gradient.loss.exposure(y, eta)):
            raise refusal(
                "allow_full_batch_mae = false" if gradient.loss.exposure_may_be_allowed else "bandwidth", reason
            )


def _own_figures(request: Request, footprint: Footprint) -> Use | None:
    has_fields = any(says.summary for says in clear_fields(request.clear).values())
    if footprint.summed and has_fields and request.asks_for_own_figures:
        return Use.of(footprint.summed.selection).but(by_site=footprint.shows)
    return None


def _about_the_mean(rows: Rows) -> tuple[Floats, Floats]:
    """The outcome, and the fit from which training starts."""
    y = rows.target(rows.train)
    return y, np.full(len(y), y.mean() if len(y) else 0.0)
