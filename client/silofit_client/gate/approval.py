"""A site answers only what its custodian has approved.

Every request is checked, whatever the server says of its job.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from silofit_client.answers.footprint import Footprint
from silofit_client.answers.uses import without_constants
from silofit_common.design.plan import Plan
from silofit_common.design.selection import OFFSET, Selection
from silofit_common.design.terms import Term
from silofit_common.fields import by_column, recodings
from silofit_common.formula.propensity import as_it_is, keeps_to_its_terms
from silofit_common.formula.tree import column_named
from silofit_common.names import key
from silofit_common.spec.meaning import tree_meaning
from silofit_common.statistics.request import Request, refusal
from silofit_common.statistics.screening import Decision, Propose

REFUSAL = "approval"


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

    joined: bool = False  # the parties settle among themselves which columns each brings

    def covers(self, selection: Selection) -> bool:
        if self.joined:
            return self._covers_a_party(selection)
        if (weights := selection.propensity_weights) and not keeps_to_its_terms(weights):
            return False
        ours = _columns(self.selection, self.unsure)
        theirs = _columns(selection, self.unsure)
        if selection.public and not selection.has_offset and self.selection.has_offset:  # a family's first stages
            selection = selection.but(derived=(*selection.derived, (OFFSET, self.selection.trees[OFFSET])))
        fits = all(a <= b if self.any_subset else a == b for a, b in zip(theirs, ours, strict=True))
        return fits and _rows(selection) == _rows(self.selection)

    def _covers_a_party(self, selection: Selection) -> bool:
        """A party's rows are used before and after the match, held out or not, and with or without the outcome."""
        ours = self.selection
        stage = {"outcome": ours.outcome, "matched": False, "held_out": False, "test_fraction": ours.test_fraction}
        derived = dict(selection.derived) | {name: tree for name, tree in ours.derived if name == ours.target}
        same_stage = selection.but(**stage, derived=tuple(derived.items()))
        within = all(
            a <= b for a, b in zip(_columns(same_stage, self.unsure), _columns(ours, self.unsure), strict=True)
        )
        known_outcome = selection.outcome is None or _value(selection, selection.target) == _value(ours, ours.target)
        return (
            within
            and known_outcome
            and selection.test_fraction in (0, ours.test_fraction)
            and _rows(same_stage) == _rows(ours)
        )

    def reads_all_of(self, selection: Selection) -> bool:
        """For the ids that are matched and the rows that are scored, of which no sum leaves."""
        ours = self.selection
        return (
            selection.id_column == ours.id_column
            and set(map(key, selection.sources)) <= set(map(key, ours.sources))
            and tree_meaning(selection.where) in ("", tree_meaning(ours.where))
        )

    def allows(self, request: Request, plan: Plan) -> bool:
        if not self.covers(plan.selection):
            return False
        plans = [plan, plan.imputed.analysis] if plan.imputed else [plan]
        if not all(self._allows_term(plan.selection, term) for each in plans for term in each.terms):
            return False
        return any(_asks_alike(request, plan, part) for each in self.requests for part in each.parts)

    def _allows_term(self, selection: Selection, term: Term) -> bool:
        if len(term.factors) > 1:
            crossed = {frozenset(map(_compact, each)) for each in self.selection.crossed}
            if frozenset(_compact(column) for column, _ in term.reads) not in crossed:
                return False
        return all(each.is_plain or _value(selection, each.curve_of) in self.curved for each in term.factors)


def _value(selection: Selection, name: str | None) -> str:
    if not name:
        return ""
    tree = selection.trees.get(name, column_named(name))
    if tree is selection.propensity_weights:  # the fit gives its last part, and the treated level
        treatment, *variables, _ = tree.args
        tree = tree.but(args=(without_constants(treatment), *map(as_it_is, variables)))
    return tree_meaning(without_constants(tree))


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
        [_value(selection, name) for name in (selection.outcome.columns if selection.outcome else [None])],
        selection.clusters_have_effects,
        selection.has_offset and _value(selection, OFFSET),
        tree_meaning(selection.where),
        [key(name or "") for name in named],
        _value(selection, selection.row_weights),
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
    """One approved study."""

    study: str  # its id
    permits: Sequence[Permit]
    allowance: Allowance

    def allows(self, request: Request, footprint: Footprint) -> bool:
        has_noise = footprint.noisy is not None or footprint.will_spend is not None
        permits = [each for each in self.permits if bool(each.cost) == has_noise]
        if footprint.opening and footprint.opening.meaning not in (each.meaning for each in permits):
            return False
        if footprint.scores_rows and request.about:  # the policy's allow_scoring decides on that
            return any(each.joined and each.reads_all_of(request.about.selection) for each in permits)
        if request.about:
            return any(each.allows(request, request.about) for each in permits)
        if footprint.counted:
            return any(each.covers(footprint.counted) for each in permits)
        if footprint.reads:
            return any(each.joined and each.reads_all_of(footprint.reads) for each in permits)
        return footprint.opening is not None or any(each.joined for each in permits)


class Custodian:
    """Whoever approves studies for a site. This one approves nothing, so a site that lacks one answers nothing."""

    def decide(self, proposal: Propose) -> Decision:
        reason = 'it cannot take approvals. Its Flower app must have clientapp = "silofit.supernode:app"'
        return Decision(state="refused", reason=reason)

    def stamp(self) -> object:
        """It changes whenever a decision may have."""
        return None

    def approvals(self) -> Iterable[Approval]:
        """Those in force, the study that was last proposed first."""
        return ()

    def approval_for(self, request: Request, footprint: Footprint) -> Approval:
        for approval in self.approvals():
            if approval.allows(request, footprint):
                return approval
        raise refusal(REFUSAL, "this request is no part of a study that the site has approved")
