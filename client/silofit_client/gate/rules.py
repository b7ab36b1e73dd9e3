"""The policy, applied to footprints. A refusal names the rule and carries no data."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from silofit_client.answers.answer import FOOTPRINTS
from silofit_client.answers.footprint import Footprint, GradientOf
from silofit_client.gate.groups import check_unmasked
from silofit_client.gate.guards import dominant_residual
from silofit_client.gate.history import History, summed_over
from silofit_client.gate.policy import Policy
from silofit_client.gate.risk import Risk
from silofit_client.gate.row_rules import RowRules
from silofit_client.gate.shaping import weight_risks
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.likelihoods.loss import Loss
from silofit_common.statistics.request import FaultError, Request, refusal

AMONG_THE_LABELLED = " among the labelled rows"


class Rules:
    def __init__(self, site: Site, policy: Policy) -> None:
        self.site = site
        self.policy = policy
        self.rows = RowRules(site, policy)
        self.history = History(site, policy)

    def footprint_of(self, request: Request) -> Footprint:
        if type(request) not in FOOTPRINTS:
            raise refusal("footprint", "this statistic does not say which rows stand behind it")
        footprint = FOOTPRINTS[type(request)](self.site, request)
        if request.size and not (footprint.summed or footprint.noisy):
            raise refusal("footprint", "a sum must name the plan of its rows")
        return footprint

    def admit(self, request: Request, footprint: Footprint) -> Request:
        """The request, without the optional parts that the policy keeps back. Raises FaultError to refuse it."""
        self._check_permissions(footprint)
        if selection := footprint.counted:
            rows = self.foresee(selection, footprint.manifest)
            # The job's own conditions shape these counts, so they count even if no sum follows.
            if not footprint.opening and (rows.excluded or rows.undefined) and self._knows_rows(selection):
                self.history.compare(selection, record=True)
        self._check_rows(footprint, record=True)
        self._check_fit(footprint)
        for part in footprint.optional:
            try:
                self.admit(request, part.footprint)
            except FaultError:
                request = request.but(**part.without)
        return request

    def foresee(self, selection: Selection, manifest: Iterable[Request]) -> Rows:
        """The verdict on a whole job, before any sum. It enters nothing in the ledger.

        The site's own levels and its own least-squares fit stand in for the pooled ones.
        """
        rows = self.rows.allowed_rows(selection)
        for part in (part for request in manifest for part in request.parts if part.about):
            footprint = self.footprint_of(part)
            self._check_permissions(footprint)
            self._check_rows(footprint, record=False)
            if footprint.feasible:
                footprint.feasible()
            if footprint.summed:
                self._foresee_fit(self.site.rows(footprint.summed.selection), footprint)
        return rows

    def _check_permissions(self, footprint: Footprint) -> None:
        policy = self.policy
        if footprint.opening and not footprint.opening.secure:
            check_unmasked(policy)
        if footprint.scores_rows and not policy.allow_scoring:
            raise refusal("allow_scoring = false", "this site takes no part in joint scoring")
        if footprint.own_figures and not policy.share_summaries:
            raise refusal("share_summaries = false", footprint.own_figures)
        if footprint.reads:
            policy.check_columns(footprint.reads.sources)

    def _knows_rows(self, selection: Selection) -> bool:
        """Until the ids are matched, as in `silofit check`, the rows of a joined run are not known."""
        return selection.id_column is None or "matched" in self.site.memory

    def _check_rows(self, footprint: Footprint, record: bool) -> None:
        if plan := footprint.summed:
            _check_purpose(plan, footprint)
            rows = self.rows.allowed_rows(plan.selection, max(len(plan.terms), footprint.terms), footprint.folds)
            if plan.is_built:
                self.rows.check_built(rows, plan.terms)
            if record or self._knows_rows(plan.selection):
                self.history.compare(plan.selection, footprint.folds, record)
        if not record and "matched" not in self.site.memory:
            return
        if plan := footprint.overlap:
            shared = plan.selection.but(matched=True)
            self.rows.allowed_rows(shared, len(plan.terms))
            self.history.compare(shared, record=record)
        for people in footprint.headcounts:
            count = people.count()
            if count < self.policy.min_rows and (count or not people.may_be_nobody):
                raise refusal(f"min_rows = {self.policy.min_rows}", people.too_few)
        if footprint.held_out:
            self._check_held_out(footprint.held_out)
        if footprint.labelled and (labelled := footprint.labelled()):
            self._check_labelled(labelled)

    def _check_held_out(self, plan: Plan) -> None:
        rows = self.site.rows(plan.selection)
        scored = rows.with_known_levels(plan.levels, rows.test)
        if (rows.counts[1] if rows.large else len(scored)) < max(self.policy.min_rows, 1):
            raise refusal(f"min_rows = {self.policy.min_rows}", "too few rows are held out")
        if len(scored):
            target = rows.target(scored)
            self.policy.refuse_if(dominant_residual(target - target.mean()))
        try:
            self.policy.refuse_if(self.history.unseen_level_risks(rows, plan.levels))
        except FaultError:
            self.site.tell("the held-out error stays here: a few held-out rows have a level that the fit lacks.")
            raise

    def _check_labelled(self, rows: Rows) -> None:
        """Labels are scarce by definition, so min_rows_per_term does not bind them."""
        inspection = self.rows.inspect(rows, rows.train, AMONG_THE_LABELLED)
        try:
            self.rows.check_sizes(rows, rows.train, scope=AMONG_THE_LABELLED)
            self.policy.refuse_if(chain(inspection.dominant_rows(), inspection.small_cells()))
            self.policy.refuse_if(self.history.near_earlier(rows, [summed_over(rows, rows.train)], record=True))
        except FaultError as error:
            if len(rows.train):
                self.site.say(f"This site's own labels are not used, by {error.fault.text}.")
            raise

    def _check_fit(self, footprint: Footprint) -> None:
        gradient = footprint.gradient
        if gradient and self._minds_exposure(gradient.loss):
            y, eta = gradient.fitted()
            self._check_exposure(gradient, y, eta, len(y))
        if not self.policy.guards:
            return
        for each in footprint.weightings:
            self.policy.refuse_if(weight_risks(each.row_weights(), self.policy.min_rows, each.what, each.cure))
        if footprint.squares:
            self._check_squares(footprint.squares.residuals())

    def _foresee_fit(self, rows: Rows, footprint: Footprint) -> None:
        inspection = self.rows.inspect(rows, rows.train)
        if self.policy.guards and footprint.squares and footprint.squares.by_least_squares:
            self._check_squares(inspection.sample.weigh(inspection.own_fit() - inspection.sample.y))
        gradient = footprint.gradient
        if not gradient or not self._minds_exposure(gradient.loss):
            return
        y = inspection.sample.y
        if gradient.first_at == "unknown":  # only a loss that exposes rows at any scale is refused now
            y = eta = np.zeros(0)
        elif gradient.first_at == "fit":
            eta = inspection.own_fit()
        else:
            eta = np.full(len(y), y.mean())
        self._check_exposure(gradient, y, eta, rows.counts[0])

    def _check_squares(self, residuals: Floats) -> None:
        cure = "Use classical errors, or --cluster site"
        self.policy.refuse_if(dominant_residual(residuals))
        self.policy.refuse_if(weight_risks(residuals**2, self.policy.min_rows, "the squared residuals", cure))

    def _minds_exposure(self, loss: Loss) -> bool:
        may_be_lifted = loss.exposure_may_be_allowed or not self.policy.guards
        return not (self.policy.allow_full_batch_mae and may_be_lifted)

    def _check_exposure(self, gradient: GradientOf, y: Floats, eta: Floats, rows: int) -> None:
        reason = gradient.loss.exposure(y, eta)
        if not reason:
            return
        if not gradient.loss.exposure_may_be_allowed:
            raise refusal("bandwidth", reason)
        if not 0 < gradient.batch_size < rows:
            raise refusal("allow_full_batch_mae = false", reason)
        # With short or few steps, the batches of an epoch add up to the whole table's gradient, whatever their size.
        local = "Batches do not hide that, since they add up to it."
        self.policy.refuse_if([Risk("allow_full_batch_mae = false", reason, local)])


def _check_purpose(plan: Plan, footprint: Footprint) -> None:
    """A description and an imputation have guards of their own, so their rows serve nothing else."""
    if (plan.imputed or footprint.for_imputation) and not plan.selection.imputes:
        raise refusal("sums", "these rows were not chosen for imputation")
    if footprint.for_description != plan.selection.describes:
        raise refusal("sums", "rows that were chosen for a description serve nothing else")
