"""A site that serves one approved study holds every request to it, and not only what the server says of its job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from silofit_client.answers.footprint import Footprint
from silofit_common.design.plan import Plan
from silofit_common.design.selection import OFFSET, Selection
from silofit_common.design.terms import Term
from silofit_common.fields import by_column, recodings
from silofit_common.formula.tree import Expr, column_named
from silofit_common.names import key
from silofit_common.spec.meaning import tree_meaning
from silofit_common.statistics.request import Request, refusal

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
        ours = _columns(self.selection, self.unsure)
        theirs = _columns(selection, self.unsure)
        if selection.public and not selection.has_offset and self.selection.has_offset:  # a family's first stages
            selection = selection.but(derived=(*selection.derived, (OFFSET, self.selection.trees[OFFSET])))
        fits = all(a <= b if self.any_subset else a == b for a, b in zip(theirs, ours, strict=True))
        return fits and _rows(selection) == _rows(self.selection)

    def allows(self, request: Request, plan: Plan) -> bool:
        if not self.covers(plan.selection):
            return False
        plans = [plan, plan.imputed.base] if plan.imputed else [plan]
        if not all(self._allows_term(plan.selection, term) for each in plans for term in each.terms):
            return False
        return any(_asks_alike(request, plan, part) for each in self.requests for part in each.parts)

    def _allows_term(self, selection: Selection, term: Term) -> bool:
        if len(term.factors) > 1:
            crossed = {frozenset(map(_compact, each)) for each in self.selection.crossed}
            if frozenset(_compact(column) for column, _ in term.reads) not in crossed:
                return False
        return all(each.is_plain or _value(selection, each.curve_of) in self.curved for each in term.factors)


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
    cleaning = selection.cleaning
    named = (selection.row_weights, selection.cluster, selection.by, selection.id_column)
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


def _asks_alike(asked: Request, plan: Plan, approved: Request) -> bool:
    if asked.question != approved.question or approved.about is None:
        return False
    return asked.fold_count in (1, approved.fold_count) and (bool(approved.about.sites) or not plan.sites)


class Allowance(NamedTuple):
    """What an approved study may spend, over all the runs and restarts of a site."""

    study: str  # names it in the ledger
    cost: float


@dataclass(frozen=True)
class Approval:
    permits: Sequence[Permit]
    allowance: Allowance

    def check(self, request: Request, footprint: Footprint) -> None:
        if footprint.is_plumbing:
            return
        has_noise = footprint.noisy is not None or footprint.will_spend is not None
        permits = [each for each in self.permits if bool(each.cost) == has_noise]
        if footprint.opening and footprint.opening.meaning not in (each.meaning for each in permits):
            raise refusal(REFUSAL, "this analysis is not in the study that the site approved")
        if request.about:
            allowed = any(each.allows(request, request.about) for each in permits)
        elif footprint.counted:
            allowed = any(each.covers(footprint.counted) for each in permits)
        else:
            allowed = footprint.opening is not None
        if not allowed:
            raise refusal(REFUSAL, "this request is no part of the study that the site approved")
