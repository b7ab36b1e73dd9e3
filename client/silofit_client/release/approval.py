"""A site that serves one approved study holds every request to it, and not only what the server says of its job."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from silofit_common.design.plan import Selection
from silofit_common.design.terms import Curve, Interaction, Level, Number
from silofit_common.formula.tree import Expr, column_named
from silofit_common.job import by_column, recodings
from silofit_common.meaning import tree_meaning
from silofit_common.names import key
from silofit_common.protocol.masking import NewKey, Recover, Unmask
from silofit_common.protocol.request import PlanRequest, Request, refusal
from silofit_common.protocol.survey import Declare, Finish, Hello, Identify, PrivateHello, Verify
from silofit_common.protocol.training import LossRequest
from silofit_common.results.model import OFFSET

REFUSAL = "--study"


@dataclass(frozen=True)
class Permit:
    """What one approved analysis may ask, worked out from the study's file and this site's own columns."""

    meaning: str
    selection: Selection
    requests: tuple[Request, ...]  # one of each kind
    any_subset: bool  # its features are all that the sites share, which may be fewer than this site has
    cost: float  # of its noise
    curved: frozenset[str]  # the meanings of the features that may make curves
    unsure: frozenset[str]  # the keys of columns that are empty here, and so may be categories elsewhere

    def covers(self, selection: Selection) -> bool:
        ours, theirs = _columns(self.selection, self.unsure), _columns(selection, self.unsure)
        if selection.public and not selection.has_offset and self.selection.has_offset:  # a family's first stages
            selection = selection.but(derived=(*selection.derived, (OFFSET, self.selection.trees[OFFSET])))
        fits = all(a <= b if self.any_subset else a == b for a, b in zip(theirs, ours, strict=True))
        return fits and _rows(selection) == _rows(self.selection)

    def allows(self, request: PlanRequest) -> bool:
        if not self.covers(request.plan.selection):
            return False
        crossed = _columns(self.selection, self.unsure)[1]
        plans = [request.plan, *([request.plan.imputed.base] if request.plan.imputed else [])]
        for term in (term for plan in plans for term in plan.terms):
            parts = term.parts if isinstance(term, Interaction) else (term,)
            if len(parts) > 1 and frozenset(_compact(column) for column, _ in term.reads) not in crossed:
                return False
            if any(
                not isinstance(p, Number | Level)
                and not (isinstance(p, Curve) and _value(request.plan.selection, p.column) in self.curved)
                for p in parts
            ):
                return False
        return any(_asks_alike(request, part) for each in self.requests for part in each.parts)


def _asks_alike(asked: PlanRequest, approved: Request) -> bool:
    if type(asked) is not type(approved) or not isinstance(approved, PlanRequest):
        return False
    losses = [each.loss.name for each in (asked, approved) if isinstance(each, LossRequest)]
    fits = asked.fold_count in (1, approved.fold_count) and bool(asked.plan.sites) <= bool(approved.plan.sites)
    return fits and len(set(losses)) < 2


def without_constants(tree: Expr) -> Expr:
    """Without what comes from pooled sums: the event's level, and the constants of `scale`."""
    if tree.op == "event":
        return tree.but(labels=())
    if tree.op == "/" and tree.args[0].op == "-" and tree.args[1].op == tree.args[0].args[1].op == "number":
        return without_constants(tree.args[0].args[0])
    return tree


def _value(selection: Selection, name: str | None) -> str:
    return tree_meaning(without_constants(selection.trees.get(name, column_named(name)))) if name else ""


def _columns(selection: Selection, unsure: frozenset[str]) -> tuple[set[object], set[object], set[object]]:
    features = {(_value(selection, n), n in selection.categorical and key(n) not in unsure) for n in selection.features}
    crossed = {frozenset(map(_compact, each)) for each in selection.crossed}
    return {*features}, {*crossed}, {tree_meaning(tree) for _, tree in selection.needed}


def _compact(name: str) -> str:
    return key(name).replace(" ", "")


def _rows(selection: Selection) -> object:
    cleaning, named = selection.cleaning, (selection.weights, selection.cluster, selection.by, selection.id_column)
    return (
        _value(selection, selection.target),
        selection.has_offset and _value(selection, OFFSET),
        tree_meaning(selection.where),
        [key(name or "") for name in named],
        ({column: set(codes) for column, codes in by_column(cleaning.na).items()}, recodings(cleaning.recode)),
        set(map(key, cleaning.keep_case)),
        selection.public,
        selection.model_dump(
            include={"missing", "test_fraction", "seed", "matched", "held_out", "imputes", "describes"}
        ),
    )


def check_approved(request: Request, permits: Sequence[Permit]) -> None:
    if isinstance(request, Hello | Declare | Verify):  # their answers are exact
        permits = [each for each in permits if not each.cost]
    if isinstance(request, Hello | PrivateHello | Verify) and request.meaning not in (each.meaning for each in permits):
        raise refusal(REFUSAL, "this analysis is not in the study that the site approved")
    if isinstance(request, PlanRequest):
        allowed = any(each.allows(request) for each in permits)
    elif isinstance(request, Declare | Verify):
        allowed = any(each.covers(request.selection) for each in permits)
    else:
        allowed = isinstance(request, Hello | PrivateHello | Finish | Identify | NewKey | Unmask | Recover)
    if not allowed:
        raise refusal(REFUSAL, "this request is no part of the study that the site approved")


class Allowance(NamedTuple):
    """What an approved study may spend, over all the runs and restarts of a site."""

    study: str  # names it in the ledger
    cost: float

    @classmethod
    def of(cls, permits: Sequence[Permit]) -> Self:
        meanings = " ".join(sorted(each.meaning for each in permits))
        return cls(hashlib.sha256(meanings.encode()).hexdigest(), sum(each.cost for each in permits))
