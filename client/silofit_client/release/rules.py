"""The policy, applied to requests. A refusal names the rule and carries no data."""

from collections.abc import Iterable
from functools import singledispatchmethod
from weakref import ref

import numpy as np

from silofit_client.answers.matching import shared_rows
from silofit_client.answers.teaching import labelled_rows
from silofit_client.design.rows import Rows
from silofit_client.release.policy import Policy
from silofit_client.site import Site
from silofit_common.arrays import Ints
from silofit_common.design.plan import Selection
from silofit_common.names import key
from silofit_common.protocol.evaluation import Evaluate
from silofit_common.protocol.joined import Cross, Hashes, Learn, Match, Score, Teach
from silofit_common.protocol.request import FaultError, PlanRequest, Request, refusal
from silofit_common.protocol.survey import CountsBelow, Declare, Hello, Means, Spread, Verify
from silofit_common.protocol.training import Gram, LossRequest


class Rules:
    def __init__(self, site: Site, policy: Policy) -> None:
        self.site, self.policy = site, policy
        self._judged: ref[Rows] | None = None
        self._allowed: set[tuple[int, int]] = set()  # numbers of terms and of folds, for the rows last judged

    def check_group(self, request: Request, members: int | None) -> None:
        """`members` is the number of sites in the masked sum, or None if it is not masked."""
        if members is None:
            if request.size and not self._is_own_block(request):
                self.check_unmasked()
        elif members < 2:
            raise refusal("min_group", "a masked sum needs at least two sites")
        elif members < self.policy.min_group:
            raise refusal(f"min_group = {self.policy.min_group}", f"a masked sum would have only {members} sites")

    def _is_own_block(self, request: Request) -> bool:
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
        self.rows(request.selection)
        for each in request.manifest:
            self.foresee(each)
        return request

    def foresee(self, request: Request) -> None:
        """Judge a request of a manifest, whose terms and weights are not known yet."""
        for part in request.parts:
            if isinstance(part, PlanRequest):
                self._check_rows_of(part)
            elif isinstance(part, Hello):
                self.admit(part)
            if isinstance(part, LossRequest):
                self._check_exposure(part, np.zeros(0), np.zeros(0))

    @admit.register
    def _verify(self, request: Verify) -> Request:
        self.rows(request.selection)
        return request

    @admit.register
    def _any_statistic(self, request: PlanRequest) -> Request:
        self._check_rows_of(request)
        return request

    @admit.register
    def _loss(self, request: LossRequest) -> Request:
        self._check_rows_of(request)
        if self._shows_whole_gradient(request) and not request.loss.quadratic:
            blocks = self.site.design(request.plan).blocks(self.site.in_fold(request.plan, request.fold))
            y, eta = map(np.concatenate, zip(*((block.y, block.z @ request.weights) for block in blocks), strict=True))
            self._check_exposure(request, y, eta)
        return request

    @admit.register
    def _evaluate(self, request: Evaluate) -> Request:
        rows = self._check_rows_of(request)
        enough = len(rows.with_known_levels(request.plan.levels, rows.test)) >= self.policy.min_rows
        return request if enough else request.but(held_out=False)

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
        terms = sum(request.widths.values()) - 1  # of the whole model
        self.rows(request.plan.selection, terms, request.fold_count)
        return request

    @admit.register
    def _teach(self, request: Teach) -> Request:
        everybody, overlap = self._check_rows_of(request), self._check_overlap(request)
        if 0 < len(everybody.train) - len(overlap.train) < self.policy.min_rows:  # two means would differ by just these
            raise refusal(f"min_rows = {self.policy.min_rows}", "too few rows lie outside the overlap")
        return request

    @admit.register
    def _learn(self, request: Learn) -> Request:
        """Labels are scarce by definition, so min_rows_per_term binds the overlap only. Other rules bind both."""
        self._check_overlap(request)
        if not (labelled := labelled_rows(self.site, request)):
            return request
        self.check_columns([request.target])
        try:
            self.check_rows(labelled, labelled.train, scope=" among the labelled rows")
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

    def _check_overlap(self, request: PlanRequest) -> Rows:
        return self.rows(request.plan.selection.but(matched=True), len(request.plan.terms))

    def _check_rows_of(self, request: PlanRequest) -> Rows:
        if request.plan.sites and not self.policy.share_summaries:
            raise refusal("share_summaries = false", "site effects would show this site's own means")
        return self.rows(request.plan.selection, len(request.plan.terms), request.fold_count)

    def _shows_whole_gradient(self, request: LossRequest) -> bool:
        if request.gradient_rows is None or self.policy.allow_full_batch_mae:
            return False
        return not 0 < request.gradient_rows < len(self.site.rows(request.plan.selection).train)

    def _check_exposure(self, request: LossRequest, y: np.ndarray, eta: np.ndarray) -> None:
        if self._shows_whole_gradient(request) and (reason := request.loss.exposure(y, eta)):
            raise refusal("allow_full_batch_mae = false", reason)

    def rows(self, selection: Selection, terms: int = 0, folds: int = 1) -> Rows:
        """The selected rows, if sums over them, or over each of their folds, may leave."""
        self.check_selection(selection)
        rows = self.site.rows(selection)
        if self._judged is None or self._judged() is not rows:
            self.check_rows(rows, rows.train)
            self._judged, self._allowed = ref(rows), set()
        if (terms, folds) not in self._allowed:
            self._check_terms(len(rows.train), terms, _scope(rows))
            fold_of = rows.fold_of(folds) if folds > 1 else None
            for fold in range(folds) if folds > 1 else ():
                self.check_rows(rows, rows.train[fold_of == fold], terms, " in a cross-validation fold")
            self._allowed.add((terms, folds))
        return rows

    def check_selection(self, selection: Selection) -> None:
        if self.policy.deny_columns or self.policy.allow_columns is not None:
            self.check_columns(name for name in (*selection.features, selection.target, selection.id_column) if name)

    def check_columns(self, names: Iterable[str]) -> None:
        policy = self.policy
        for name in names:
            if key(name) in map(key, policy.deny_columns):
                raise refusal("deny_columns", f"column '{name}' may not be used")
            if policy.allow_columns is not None and key(name) not in map(key, policy.allow_columns):
                raise refusal("allow_columns", f"column '{name}' is not on the list")

    def check_rows(self, rows: Rows, chosen: Ints, terms: int = 0, scope: str = "") -> None:
        policy, scope = self.policy, scope or _scope(rows)
        if len(chosen) < policy.min_rows:
            causes = ", ".join(f"{name} ({count:,})" for name, count in rows.missing.items())
            local = f"{len(chosen):,} usable rows{scope}." + (f" Missing cells: {causes}." if causes else "")
            raise refusal(f"min_rows = {policy.min_rows}", f"too few usable rows{scope}", local)
        self._check_terms(len(chosen), terms, scope)
        for name in rows.columns if policy.min_level_rows > 1 else ():
            for group, count in _groups(rows, name, chosen).items():
                if 0 < count < policy.min_level_rows:
                    raise refusal(
                        f"min_level_rows = {policy.min_level_rows}",
                        f"column '{name}' has a rare level{scope}",
                        f"'{name}' is {group} in {count} row(s){scope}.",
                    )

    def _check_terms(self, rows: int, terms: int, scope: str) -> None:
        if rows < (each := self.policy.min_rows_per_term) * terms:
            raise refusal(f"min_rows_per_term = {each:g}", f"too few rows{scope} for {terms} terms")


def _scope(rows: Rows) -> str:
    return " in the overlap" if rows.selection.matched else ""


def _groups(rows: Rows, name: str, chosen: Ints) -> dict[str, int]:
    """The sets of rows that this column singles out. A number that is nearly constant does so as a category would."""
    column = rows.columns[name]
    gaps = int(column.is_missing[chosen].sum())
    groups = {"filled in": len(chosen) - gaps} if gaps else {}
    if name in rows.selection.categorical:
        return groups | {f"'{level}'": count for level, count in rows.level_counts(name, chosen).items()}
    values = column.numbers[chosen][~column.is_missing[chosen]]
    usual = np.sort(values[:255])[len(values[:255]) // 2] if len(values) else 0.0
    return groups | {f"other than {usual:g}": int(np.count_nonzero(values != usual))}
