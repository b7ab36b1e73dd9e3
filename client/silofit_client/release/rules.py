"""The policy, applied to each kind of request. A refusal names the rule and carries no data."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, singledispatchmethod
from typing import TypeVar, cast

import numpy as np

from silofit_client.answers.evaluation import densities_of, scores
from silofit_client.answers.glm import working_weights
from silofit_client.answers.matching import shared_rows
from silofit_client.answers.teaching import labelled_rows
from silofit_client.answers.training import check_streamed_batch
from silofit_client.design.matrix import Block
from silofit_client.design.rows import Rows, too_large_for
from silofit_client.release.guards import dominant_residual
from silofit_client.release.risk import Risk
from silofit_client.release.row_rules import RowRules
from silofit_client.release.shaping import weight_risks
from silofit_common.arrays import Floats
from silofit_common.design.plan import Selection
from silofit_common.losses.binomial import Logistic
from silofit_common.losses.family import Family
from silofit_common.losses.poisson import Poisson
from silofit_common.protocol.centres import Laplace, OwnEstimates, RandomRequest, Without
from silofit_common.protocol.description import Describing
from silofit_common.protocol.evaluation import Densities, Evaluate, Gradient, OwnSlopes, Ranks, Sandwich
from silofit_common.protocol.imputation import Chained
from silofit_common.protocol.joined import Cross, Hashes, Learn, Match, Score, Teach
from silofit_common.protocol.masking import Group
from silofit_common.protocol.noisy import Noisy
from silofit_common.protocol.request import FaultError, ModelRequest, PlanRequest, Request, refusal
from silofit_common.protocol.survey import CountsBelow, Declare, Hello, Means, Spread, Verify
from silofit_common.protocol.training import Gram, Irls, LossRequest, Measure, MeasuringRequest, Train

Counting = TypeVar("Counting", bound=CountsBelow | MeasuringRequest)


class Rules(RowRules):
    def check_group(self, request: Request, group: Group | None) -> None:
        if group is None:
            if request.size and not self.is_own_block(request):
                self.check_unmasked()
            return
        self.check_group_size(len(set(group.members)))

    def check_group_size(self, members: int) -> None:
        if members < 2:
            raise refusal("min_group", "a masked sum needs at least two sites")
        if members < self.policy.min_group:
            raise refusal(f"min_group = {self.policy.min_group}", f"a masked sum would have only {members} sites")

    def check_reopening(self, request: Request, packed: list[bytes], group: Group) -> bytes | None:
        """The same sum over two groups shows the sites between them. Returns a mark to keep once this one is opened."""
        if isinstance(request, ModelRequest | Noisy):  # these are many, and each has weights or noise of its own
            return None
        mark, members = (
            hashlib.sha256(b"\0".join(each)).digest() for each in (packed, map(str.encode, sorted(group.members)))
        )
        opened = self.site.memory.recall("opened") if "opened" in self.site.memory else {}
        if opened.get(mark.hex(), members) != members:
            reason = (
                "this sum was already opened over another group of sites. Start a new run with the sites that remain"
            )
            self.meet([Risk("one group", reason, "The difference would show the sites that left or joined.")])
        return mark + members

    def is_own_block(self, request: Request) -> bool:
        """In a vertical or transfer run, nobody else has this party's columns, so their sums cannot be masked."""
        joined = isinstance(request, PlanRequest) and request.plan.selection.id_column is not None
        if joined:
            self.site.memory.recall("matched")
        return joined and isinstance(request, Means | Spread | CountsBelow | Gram)

    def check_unmasked(self) -> None:
        if self.policy.require_secure:
            raise refusal("require_secure = true", "the sums would not be masked")

    @singledispatchmethod
    def admit(self, request: Request) -> Request:
        """The request as far as the policy allows it. Raises FaultError if it does not allow it at all."""
        if request.size:
            raise refusal("sums", "a sum must name the plan of its rows")
        return request

    @admit.register
    def _hello(self, request: Hello) -> Request:
        if not request.secure:
            self.check_unmasked()
        if request.scoring:
            self._check_scoring()
        return request

    @admit.register
    def _declare(self, request: Declare) -> Request:
        rows, selection = self.judge(request), request.selection
        # The job's own conditions shape these counts, so they count even if no sum follows.
        if (rows.excluded or rows.undefined) and self._knows_rows(selection):
            self.compare_with_ledger(selection, record=True)
        return request.but(least=self.policy.min_level_rows * self.guards)

    def judge(self, request: Declare) -> Rows:
        """The verdict on a whole job. It enters nothing in the ledger."""
        rows = self.rows(request.selection)
        for each in request.manifest:
            self.foresee(each)
        return rows

    def _knows_rows(self, selection: Selection) -> bool:
        """Until the ids are matched, as in `silofit check`, the rows of a joined run are not known."""
        return selection.id_column is None or "matched" in self.site.memory

    def foresee(self, request: Request) -> None:
        """Judge a request of a manifest. The site's own levels and its own fit stand in for the pooled ones."""
        for part in request.parts:
            if not isinstance(part, PlanRequest):
                continue
            selection, rows = part.plan.selection, self._check_rows_of(part)
            if rows.large and isinstance(part, Train):
                check_streamed_batch(part)
            if rows.large and isinstance(part, Laplace):
                raise too_large_for("a family with random effects")
            if self._knows_rows(selection):
                self.compare_with_ledger(selection, part.fold_count)
                if isinstance(part, Teach | Learn):
                    self._check_overlap(part, record=False)
            if isinstance(part, CountsBelow | MeasuringRequest):
                self._in_groups(part)
            if isinstance(part, Sandwich | OwnSlopes) and self.guards:
                look = self.look(rows, rows.train)
                if not isinstance(part, Sandwich) or (part.loss.quadratic and part.clusters != "site"):
                    self._check_squares(part, look.sample.weigh(look.own_fit() - look.sample.y))
            if isinstance(part, LossRequest) and self._may_expose(part):
                look = self.look(rows, rows.train)
                y = look.sample.y[: 0 if isinstance(part, MeasuringRequest) and part.thresholds else None]  # no δ yet
                starts_fitted = isinstance(part, Measure) and part.curvature
                self._check_exposure(
                    part, y, look.own_fit()[: len(y)] if starts_fitted else y * 0 + look.sample.y.mean()
                )

    @admit.register
    def _verify(self, request: Verify) -> Request:
        self.rows(request.selection)
        return request

    @admit.register
    def _any_statistic(self, request: PlanRequest) -> Request:
        self._release_rows_of(request)
        return request

    @admit.register
    def _counts(self, request: CountsBelow) -> Request:
        self._release_rows_of(request)
        return self._in_groups(request)

    @admit.register
    def _own_slopes(self, request: OwnSlopes) -> Request:
        self._release_rows_of(request)
        if self.guards:
            self._check_squares(request, self._each_row(request, lambda block: block.residuals(request.weights)))
        return request

    @admit.register
    def _sandwich(self, request: Sandwich) -> Request:
        self._loss(request)
        if self.guards and request.clusters != "site":  # a site's own total gradient is a plain sum
            self._check_squares(request, self._each_row(request, partial(scores, request)))
        return request

    def _check_squares(self, request: PlanRequest, residuals: Floats) -> None:
        self.meet(dominant_residual(residuals), strict := _is_strict(request))
        if strict:
            cure = "Use classical errors, or --cluster site"
            self.meet(weight_risks(residuals**2, self.policy.min_rows, "the squared residuals", cure), always=True)

    def _each_row(self, request: PlanRequest, of: Callable[[Block], Floats]) -> Floats:
        return np.concatenate([of(block) for block in self._blocks(request)])

    def _blocks(self, request: PlanRequest) -> Iterator[Block]:
        """Of large rows, the sample's."""
        design = self.site.design(request.plan)
        dense = isinstance(request, Sandwich) or not (design.has_codes or isinstance(request, Irls))
        if design.rows.large:
            return replace(design, sampled=True).blocks(hold=False)
        return design.blocks(
            self.site.in_fold(request.plan, request.fold) if isinstance(request, LossRequest) else None,
            as_built=not dense,
        )

    def _check_fitted_weights(self, request: PlanRequest, of: Callable[[Block], Floats]) -> None:
        if self.guards:
            cure = "That happens under separation, or with an extreme value of a feature. Use fewer terms, or --l2"
            risks = weight_risks(self._each_row(request, of), self.policy.min_rows, "the fit's weights", cure)
            self.meet(risks, always=True)

    @admit.register
    def _irls(self, request: Irls) -> Request:
        self._release_rows_of(request)

        def weights_of(block: Block) -> Floats:
            around, _ = working_weights(request, block, block.eta(request.weights))
            return block.weigh(request.loss.information(block.y, around) + 0 * request.loss.value(block.y, around))

        self._check_fitted_weights(request, weights_of)
        return request

    @admit.register
    def _describing(self, request: Describing) -> Request:
        self._release_rows_of(request)
        return request.but(least=max(self.policy.min_level_rows * self.guards, 1))

    @admit.register
    def _random(self, request: RandomRequest) -> Request:
        self._release_rows_of(request)
        self._check_family(request)
        if not (request.loss.quadratic or isinstance(request.loss, Logistic | Poisson)):
            raise refusal("sums", "random effects are for linear, logistic and Poisson models")
        return request

    @admit.register
    def _own_fits(self, request: OwnEstimates | Without) -> Request:
        self._release_rows_of(request)
        if not (request.loss.quadratic or isinstance(request.loss, Family)):
            raise refusal("sums", "a site's own fit is for squared error or a family")
        if isinstance(request, Without):
            if self.site.name in request.sites and not self.policy.share_summaries:
                raise refusal("share_summaries = false", "the fit without this site would show its own sums")
            for point in request.points if isinstance(request.loss, Family) else ():
                self._check_family(request.but(weights=point))
        return request

    @admit.register
    def _chained(self, request: Chained) -> Request:
        if not request.plan.selection.imputes:
            raise refusal("sums", "these rows were not chosen for imputation")
        self._release_rows_of(request)
        if request.plan.selection.weights or request.plan.predicts_by == "count":
            weights, cure = self.site.chains(request.plan).weights(request.feature), "Use --missing drop"
            self.meet(weight_risks(weights, self.policy.min_rows, "the weights of the imputation", cure), always=True)
        return request

    @admit.register
    def _densities(self, request: Densities) -> Request:
        self._release_rows_of(request)
        self._check_fitted_weights(request, partial(densities_of, request))
        return request

    @admit.register
    def _loss(self, request: LossRequest) -> Request:
        self._release_rows_of(request)
        if self._may_expose(request):
            self._check_exposure(request, *self._fitted(request))
        self._check_family(request)
        return self._in_groups(request) if isinstance(request, MeasuringRequest) else request

    def _check_family(self, request: LossRequest) -> None:
        if isinstance(loss := request.loss, Family):
            self._check_fitted_weights(request, lambda b: b.weigh(loss.information(b.y, b.eta(request.weights))))

    @admit.register
    def _gradient(self, request: Gradient) -> Request:
        self._release_rows_of(request)
        self._check_family(request)
        safe = (
            (self.policy.allow_full_batch_mae and not (request.loss.guarded and self.guards))
            or request.loss.quadratic
            or not request.loss.exposure(*self._fitted(request))
        )
        return request if safe else request.but(withheld=True)

    def _fitted(self, request: LossRequest) -> tuple[Floats, Floats]:
        blocks = self._blocks(request)
        y, eta = map(np.concatenate, zip(*((block.y, block.eta(request.weights)) for block in blocks), strict=True))
        return y, eta

    @admit.register
    def _evaluate(self, request: Evaluate | Ranks) -> Request:
        """The counts decide nothing, so they are merged under "warn" too."""
        rows = self._release_rows_of(request)
        self._check_family(request)
        held_out = rows.with_known_levels(request.plan.levels, rows.test)
        allowed = (rows.counts[1] if rows.large else len(held_out)) >= max(self.policy.min_rows, 1)
        if allowed and len(held_out) and (self.refuses or (self.guards and _is_strict(request))):
            target = rows.target(held_out)
            allowed = not any(dominant_residual(target - target.mean()))
        if allowed and request.held_out and (risks := list(self.unseen_level_risks(rows, request.plan.levels))):
            if self.refuses:
                allowed = False
                self.site.tell("the held-out error stays here: a few held-out rows have a level that the fit lacks.")
            else:
                self.meet(risks)
        return request.but(
            held_out=allowed and request.held_out, least=max(self.policy.min_level_rows * self.guards, 1)
        )

    @admit.register
    def _hashes(self, request: Hashes) -> Request:
        self.check_selection(request.selection)
        return request

    @admit.register
    def _match(self, request: Match) -> Request:
        if len(shared_rows(self.site, request)) < self.policy.min_rows:
            raise refusal(f"min_rows = {self.policy.min_rows}", "the overlap is too small")
        return request

    @admit.register
    def _cross(self, request: Cross) -> Request:
        self.rows(
            request.plan.selection, sum(request.widths.values()) - 1, request.fold_count
        )  # the whole model's terms
        self._release_rows_of(request)
        return request

    @admit.register
    def _teach(self, request: Teach) -> Request:
        self._release_rows_of(request)
        self._check_overlap(request, record=True)
        return request

    @admit.register
    def _learn(self, request: Learn) -> Request:
        """Labels are scarce by definition, so min_rows_per_term binds the overlap only. Other rules bind both."""
        self._check_overlap(request, record=True)
        if not (labelled := labelled_rows(self.site, request)):
            return request
        self.check_columns([request.target])
        try:
            self.check_rows(labelled, labelled.train, scope=" among the labelled rows")
            look = self.look(labelled, labelled.train, " among the labelled rows")
            self.meet([*look.dominant_rows(), *look.small_cells()])
            self.meet(self.ledger_risks(labelled, [labelled.train], record=True))
        except FaultError as error:
            if len(labelled.train):
                self.site.say(f"This site's own labels are not used, by {error.fault.text}.")
            return request.but(own_labels=False)
        return request

    @admit.register
    def _score(self, request: Score) -> Request:
        self._check_scoring()
        self.check_selection(request.plan.selection)
        return request

    def _check_scoring(self) -> None:
        if not self.policy.allow_scoring:
            raise refusal("allow_scoring = false", "this site takes no part in joint scoring")

    def _check_overlap(self, request: Teach | Learn, record: bool) -> None:
        everybody, selection = (
            len(self.site.rows(request.plan.selection).train),
            request.plan.selection.but(matched=True),
        )
        outside = everybody - len(self.rows(selection, len(request.plan.terms)).train)
        if isinstance(request, Teach) and 0 < outside < self.policy.min_rows:  # two means would differ by just these
            raise refusal(f"min_rows = {self.policy.min_rows}", "too few rows lie outside the overlap")
        self.compare_with_ledger(selection, record=record)

    def _check_rows_of(self, request: PlanRequest) -> Rows:
        if request.plan.sites and not self.policy.share_summaries:
            raise refusal("share_summaries = false", "site effects would show this site's own means")
        if request.plan.imputed and not request.plan.selection.imputes:
            raise refusal("sums", "these rows were not chosen for imputation")
        if isinstance(request, Describing) != request.plan.selection.describes:
            raise refusal("sums", "rows that were chosen for a description serve nothing else")
        plan = request.plan
        rows = self.rows(plan.selection, len(plan.terms), request.fold_count, _is_strict(request))
        if plan.is_built:
            self.check_built(rows, plan.terms)
        return rows

    def _release_rows_of(self, request: PlanRequest) -> Rows:
        rows = self._check_rows_of(request)
        self.compare_with_ledger(request.plan.selection, request.fold_count, record=True)
        return rows

    def _in_groups(self, request: Counting) -> Counting:
        """Counts below thresholds that the server chooses can close in on one row's value."""
        least = self.policy.min_level_rows
        if not self.guards or least < 2 or (isinstance(request, MeasuringRequest) and not request.thresholds):
            return request
        if self.refuses or _is_strict(request):
            return cast(Counting, request.but(least=least))
        what = "value, as for a median" if isinstance(request, CountsBelow) else "residual, as for an automatic δ"
        self.meet([Risk("counts", f"counts below thresholds can show one row's {what}", '"refuse" would merge them.')])
        return request

    def _may_expose(self, request: LossRequest) -> bool:
        loss = request.loss
        allowed = self.policy.allow_full_batch_mae and not (loss.guarded and self.guards)
        return not (request.gradient_rows is None or allowed or loss.quadratic or isinstance(loss, Family))

    def _check_exposure(self, request: LossRequest, y: Floats, eta: Floats) -> None:
        if not (reason := request.loss.exposure(y, eta)):
            return
        if request.loss.guarded:
            raise refusal("bandwidth", reason)
        if not 0 < (request.gradient_rows or 0) < self.site.rows(request.plan.selection).counts[0]:
            raise refusal("allow_full_batch_mae = false", reason)
        # With short or few steps, the batches of an epoch add up to the whole table's gradient, whatever their size.
        self.meet([Risk("allow_full_batch_mae = false", reason, "Batches do not hide that, since they add up to it.")])


def _is_strict(request: PlanRequest) -> bool:
    """Whether it goes beyond what the first release could ask."""
    newer = isinstance(request, Densities | Ranks | RandomRequest | OwnEstimates | Without) or (
        isinstance(request, Sandwich) and (request.hat is not None or request.clusters is not None)
    )
    guarded = isinstance(request, LossRequest) and request.loss.guarded
    return newer or guarded or request.plan.selection.strict or request.plan.is_built
