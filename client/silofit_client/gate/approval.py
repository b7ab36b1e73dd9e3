"""A site answers only what its custodian has approved. It checks every request, whatever the server says of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from silofit_client.answers.footprint import Footprint
from silofit_client.uses.use import use_of, without_constants
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Cleaning, Public, Selection
from silofit_common.design.terms import Term
from silofit_common.fields import by_column, recodings
from silofit_common.formula.propensity import as_it_is, keeps_to_its_terms
from silofit_common.formula.tree import Expr, column_named
from silofit_common.names import key, listing
from silofit_common.packet import Packet
from silofit_common.spec.meaning import tree_meaning
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.performance import Scored
from silofit_common.statistics.request import Request, refusal
from silofit_common.statistics.screening import ApprovalState, Propose
from silofit_common.statistics.survey import Opening, PrivateHello

REFUSAL = "approval"

# Every field of a selection must equal the approved one's, in meaning, except these. They follow from the tables of
# all the sites, which this one cannot know.
NOT_COMPARED = (
    "types",  # they only decide what is refused
    "codes",  # of the cleaning: the columns in which some site spells a number in two ways, as 0389 and 389
    "draw",  # this and the next only take away from what an answer shows
    "evens_clusters",
)


@dataclass(frozen=True)
class ApprovedAnalysis:
    """What one approved analysis may ask, worked out from the study's file and this site's own columns."""

    meaning: str
    selection: Selection
    requests: tuple[Request, ...]  # one of each kind
    any_subset: bool  # its features are all that the sites share, which may be fewer than this site has
    cost: float  # of its noise
    curved: frozenset[str]  # the meanings of the features that may make splines or polynomials
    unsure: frozenset[str]  # the keys of columns that are empty here, and so may be categories elsewhere
    is_masked: bool
    may_skip_sites: bool
    coefficients: tuple[float, ...] | None = None  # of the stored model that it validates

    def covers(self, selection: Selection) -> bool:
        if (weights := selection.propensity_weights) and not keeps_to_its_terms(weights):
            return False
        use = use_of(selection)
        asked = _meanings(use.as_approved(self.selection), self.unsure)
        approved = _meanings(self.selection, self.unsure)
        may_be_fewer = ("features", "crossed", "needed") if self.any_subset or use.may_have_fewer_columns else ()
        return all(
            asked[field] <= approved[field] if field in may_be_fewer else asked[field] == approved[field]
            for field in asked
        )

    def joins_by_all_of(self, selection: Selection) -> bool:
        """Return whether it covers the ids that are matched or the rows that are scored, of which no sum leaves."""
        ours = self.selection
        return (
            ours.id_column is not None
            and selection.id_column == ours.id_column
            and set(map(key, selection.sources)) <= set(map(key, ours.sources))
            and tree_meaning(selection.where) in ("", tree_meaning(ours.where))
        )

    def allows(self, request: Request, plan: Plan) -> bool:
        if not self.covers(plan.selection):
            return False
        if isinstance(request, Scored) and not self._allows_coefficients(request):
            return False
        plans = [plan, plan.imputed.analysis] if plan.imputed else [plan]
        if not all(self._allows_term(plan.selection, term) for each in plans for term in each.terms):
            return False
        return any(_asks_alike(request, plan, part) for each in self.requests for part in each.parts)

    def _allows_coefficients(self, request: Scored) -> bool:
        """A screening asks with zeros in their place."""
        asked = request.plan.in_data_units(request.coefficients)
        if self.coefficients is None or not (asked.any() or request.own):
            return True
        return not request.own and asked.tolist() == list(self.coefficients)

    def _allows_term(self, selection: Selection, term: Term) -> bool:
        if len(term.factors) > 1 and _compact(column for column, _ in term.reads) not in map(
            _compact, self.selection.crossed
        ):
            return False
        return all(each.is_plain or _variable(selection, str(each.curve_of)) in self.curved for each in term.factors)


def _meanings(selection: Selection, unsure: frozenset[str]) -> dict[str, Any]:
    """Return what each field means, however it is spelled and in whatever order."""
    outcome = selection.outcome.columns if selection.outcome else ()
    named = {*selection.features, *outcome, selection.row_weights}
    categories = {name for name in selection.categorical if key(name) not in unsure}
    of_sets = {
        "features": {(_variable(selection, name), name in categories) for name in selection.features},
        "categorical": {_variable(selection, name) for name in categories - {*selection.features}},
        "derived": {name: _variable(selection, name) for name in selection.trees.keys() - named},
        "crossed": set(map(_compact, selection.crossed)),
        "needed": {tree_meaning(tree) for _, tree in selection.needed},
    }
    return of_sets | _of_fields(selection, selection, of_sets)


def _of_fields(selection: Selection, packet: Packet, done: Iterable[str] = ()) -> dict[str, Any]:
    fields = (name for name in type(packet).model_fields if name not in (*NOT_COMPARED, *done))
    return {name: _meaning(selection, getattr(packet, name)) for name in fields}


def _meaning(selection: Selection, value: object) -> object:
    match value:
        case str():
            return _variable(selection, value)
        case Expr():
            return tree_meaning(value)
        case Cleaning():
            na = {column: set(codes) for column, codes in by_column(value.na).items()}
            of_sets = {"na": na, "recode": recodings(value.recode), "keep_case": set(map(key, value.keep_case))}
            return of_sets | _of_fields(selection, value, of_sets)
        case Packet() if not isinstance(value, Public):
            return type(value), _of_fields(selection, value)
        case tuple():
            return [_meaning(selection, each) for each in value]
    return value


def _variable(selection: Selection, name: str) -> str:
    tree = selection.trees.get(name, column_named(name))
    if tree is selection.propensity_weights:  # the fit gives its last part, and the treated level
        treatment, *variables, _ = tree.args
        tree = tree.but(args=(without_constants(treatment), *map(as_it_is, variables)))
    return tree_meaning(without_constants(tree))


def _compact(names: Iterable[str]) -> frozenset[str]:
    return frozenset(key(name).replace(" ", "") for name in names)


def _asks_alike(asked: Request, plan: Plan, approved: Request) -> bool:
    if asked.question != approved.question or approved.about is None:
        return False
    if _bands(asked, plan) not in (None, _bands(approved, approved.about)):
        return False
    return asked.fold_count in (1, approved.fold_count) and (bool(approved.about.sites) or not plan.sites)


def _bands(request: Request, plan: Plan) -> object:
    bands = request.bands_of_time
    return bands and (bands.made_for, bands.cuts, bands.by and _variable(plan.selection, bands.by))


class ApprovedSpending(NamedTuple):
    """What an approved study may spend on noise, over all the runs and restarts of a site."""

    study: str  # names it in the ledger
    cost: float


@dataclass(frozen=True)
class Approval:
    """One approved study."""

    study: str  # its id
    analyses: Sequence[ApprovedAnalysis]
    spending: ApprovedSpending
    sites: tuple[str, ...] = ()  # its roster, once a server has named one
    exact: str = ""  # the custodian's reason to answer exactly, where the site would blur

    def check_company(self, sites: Sequence[str], is_the_roster: bool) -> None:
        """Refuse a sum or a screening among other sites than were approved."""
        may_be_fewer = not is_the_roster or all(each.may_skip_sites for each in self.analyses)
        if self.sites and not (set(sites) <= set(self.sites) and (may_be_fewer or set(sites) == set(self.sites))):
            raise refusal(REFUSAL, f"the study was approved for the sites {listing(self.sites, 50)}")

    def check_unmasked(self, request: Request, footprint: Footprint) -> None:
        unmasked = replace(self, analyses=[each for each in self.analyses if not each.is_masked])
        if not unmasked.allows(request, footprint):
            raise refusal(
                REFUSAL,
                "the study was approved with masked sums, which need at least two sites. To show this site's own sums, "
                'have it approved with secure = "off"',
            )

    def allows(self, request: Request, footprint: Footprint) -> bool:
        analyses = [each for each in self.analyses if bool(each.cost) == isinstance(request, Noisy | PrivateHello)]
        if isinstance(request, Opening) and request.meaning not in (each.meaning for each in analyses):
            return False
        if request.about and not footprint.scores_rows:  # the policy's allow_scoring decides on that
            return any(each.allows(request, request.about) for each in analyses)
        if footprint.counted:
            return any(each.covers(footprint.counted) for each in analyses)
        if footprint.reads:
            return any(each.joins_by_all_of(footprint.reads) for each in analyses)
        return isinstance(request, Opening) or any(each.selection.id_column for each in analyses)


class Custodian:
    """Whoever approves studies for a site. This one approves nothing, so a site that lacks one answers nothing."""

    def decide(self, proposal: Propose) -> ApprovalState:
        reason = 'it cannot take approvals. Its Flower app must have clientapp = "silofit.supernode:app"'
        return ApprovalState(state="refused", reason=reason)

    def stamp(self) -> object:
        """Return a value that changes whenever a decision may have."""
        return None

    def approvals(self) -> Iterable[Approval]:
        """Return those in force, the study that was last proposed first."""
        return ()

    def approval_for(self, request: Request, footprint: Footprint) -> Approval:
        for approval in self.approvals():
            if approval.allows(request, footprint):
                return approval
        raise refusal(REFUSAL, "this request is no part of a study that the site has approved")
