"""The survey's exchanges, and what it leaves for the strategies."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Flags, Floats
from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.likelihoods.links import IDENTITY, INVERSE
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.names import listing
from silofit_common.packet import Array, Packet
from silofit_common.results.sites import SiteRecord
from silofit_common.results.terms import FeatureRecord, TermRecord, record_of
from silofit_common.spec.analyses import Fitting
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import CountsBelow, Declaration, Means, Spread
from silofit_server.federation.totals import Ask
from silofit_server.survey.disagreements import unmatched_everywhere
from silofit_server.survey.moments import COUNTING, SCALERS, Pooled, pooled_moments
from silofit_server.survey.outcomes import with_outcome_levels
from silofit_server.survey.shapes import find_shapes, shape_requests
from silofit_server.survey.terms import plan_terms


class Survey(Packet):
    plan: Plan  # with the job's scaler
    references: dict[str, str]
    declared: dict[str, Declaration]
    sd: Array
    target_mean: float = Field(ge=-1e100, le=1e100)
    target_sd: float = Field(ge=0, le=1e100)
    weighted_mean: float | None = None  # of the target
    mean_offset: float = 0.0
    has_sampling_weights: bool = False  # fractions on whole outcomes, so they count neither people nor trials
    groups: dict[str, list[str]] = {}
    features: dict[str, FeatureRecord] = {}
    knots: dict[str, list[float]] = {}
    empty_cells: dict[str, TermRecord] = {}
    flow: dict[str, int] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sd.shape != (len(self.plan.terms),) or self.plan.rotation is not None:
            raise ValueError("the survey does not fit its terms")
        if (
            not self.rows
            or not set(self.plan.sites) <= self.declared.keys()
            or self.references.keys() != self.plan.levels.keys()
        ):
            raise ValueError("the survey does not fit its sites or its levels")
        return self

    @cached_property
    def rows(self) -> int:
        return sum(site.rows for site in self.declared.values())

    @cached_property
    def most_rows(self) -> int:
        """Of any one site."""
        return max(site.rows for site in self.declared.values())

    @cached_property
    def sites(self) -> list[str]:
        """The sites that have rows."""
        return [site for site, each in self.declared.items() if each.rows]

    def share(self, sites: Iterable[str]) -> float:
        """Return these sites' share of the rows."""
        return sum(self.declared[site].rows for site in sites) / self.rows

    @property
    def target_size(self) -> float:
        """The size of the residuals before training. It is never 0."""
        return float(np.hypot(self.target_sd, self.target_mean - self.plan.target_centre)) or 1.0

    @property
    def outcome_mean(self) -> float:
        """What a model with only an intercept predicts."""
        return self.target_mean if self.weighted_mean is None else self.weighted_mean

    def eta_size(self, loss: Loss) -> float:
        """Return a change in η that matters."""
        if loss.of_residual:
            return self.target_size
        return abs(loss.start(self.outcome_mean)) if loss.link in (IDENTITY, INVERSE) else 1.0

    def standardised(self) -> Plan:
        """Return the plan with every term at unit size, so that units and offsets cost a solver no digits."""
        centre = self.plan.fill if self.plan.intercept else np.zeros_like(self.sd)
        return self.plan.but(centre=centre, scale=np.hypot(self.sd, self.plan.fill - centre))

    def null_coefficients(self, loss: Loss, plan: Plan) -> Floats:
        """Return the coefficients that predict the target's mean for every row."""
        if loss.outcome.is_unordered:  # every class alike
            return np.zeros(loss.shape_of(plan.width))
        coefficients = np.zeros(plan.intercepts + len(plan.terms))
        coefficients[: plan.intercepts] = loss.start(self.outcome_mean) - plan.target_centre - self.mean_offset
        return plan.rotated(coefficients)

    def penalty(self, plan: Plan, l1: float, l2: float) -> Penalty:
        """Return the job's penalty, which acts on its own scaler's weights, restated for another plan's."""
        factor = np.concatenate([np.zeros(plan.intercepts), self.plan.scale / plan.scale])
        return Penalty(l1 * factor, l2 * factor**2)


def site_record(declared: Declaration) -> SiteRecord:
    return SiteRecord(**declared.model_dump(include=set(SiteRecord.model_fields)), least=declared.min_count)


def survey_requests(analysis: Fitting, plan: Plan) -> list[Request]:
    """Return one request of each kind that `survey_terms` makes."""
    asked: list[Request] = [
        Means(plan=plan, with_flow=not analysis.joined),
        Spread(plan=plan),
        *shape_requests(analysis, plan),
    ]
    return (
        [*asked, CountsBelow(plan=plan, thresholds=np.zeros((0, 1)))]
        if SCALERS[analysis.model.scaling] in COUNTING
        else asked
    )


def sites_with_few_rows(declared: Mapping[str, Declaration]) -> list[str]:
    """Return the sites where a filter keeps few people or none, and enough others that the total hides those."""
    few = max(each.min_count for each in declared.values())
    hidden: list[str] = []
    for site in sorted(declared, key=lambda site: declared[site].rows) if few > 1 else ():
        if declared[site].rows < few or (hidden and sum(declared[each].rows for each in hidden) < few):
            hidden.append(site)
    return sorted(hidden)


def check_rows_remain(declared: Mapping[str, Declaration], hidden: Collection[str] = ()) -> None:
    if any(each.rows for each in declared.values()):
        return
    losses = (site_record(each).losses(site) for site, each in declared.items() if site not in hidden)
    unmatched = listing(unmatched_everywhere(declared))
    advice = "Use fewer --features, or --missing mean."
    if any(each.excluded for each in declared.values()):
        advice = "Check the filter" + (f": no row has {unmatched}." if unmatched else ".")
    raise InputError(
        " ".join(["No rows are left anywhere.", *[*filter(None, losses)][:8], advice]),
        for_sites="No rows are left anywhere.",
    )


def report_rows(
    declared: Mapping[str, Declaration], note: Say, imputed: bool = False, hidden: Collection[str] = ()
) -> None:
    """Tell of dropped rows and their causes, but not at the `hidden` sites."""
    shown = {site: site_record(each) for site, each in declared.items() if site not in hidden}
    losses = (each.losses(site) for site, each in shown.items())
    fills = (each.fills(site, imputed) for site, each in shown.items())
    for text in filter(None, [*losses, *fills]):
        note(text)
    if hidden:
        note(f"The filter keeps few or no people at some site, so the rows of {listing(hidden, 50)} are not shown.")


def survey_terms(
    analysis: Fitting,
    ask: Ask,
    selection: Selection,
    declared: dict[str, Declaration],
    note: Say,
    has_constant: bool | None = None,
    with_flow: bool = False,
) -> Survey:
    model = analysis.model
    rows = sum(site.rows for site in declared.values())
    selection, shapes = find_shapes(analysis, ask, with_outcome_levels(analysis, selection, declared), rows, note)
    plan, references, groups = plan_terms(analysis, selection, declared, note, shapes, has_constant)
    mean, sd, weighted, _, left_out = pooled_moments(ask, plan, rows, with_flow)
    declared, flow = with_pooled_flow(declared, left_out)
    weight, weighted_target, offsets, split_weights, split_outcomes = weighted.tolist() or (
        rows,
        rows * mean[-1],
        0,
        0,
        0,
    )
    # Without an intercept a constant column stands in for one, unless it is zero.
    useful = (sd[:-1] > 0) | ((mean[:-1] != 0) & (not model.intercept))
    empty_cells: dict[str, TermRecord] = {}
    for term, keep in zip(plan.terms, useful, strict=True):
        if not keep:
            is_empty = len(term.factors) > 1 and not mean[plan.terms.index(term)]
            empty_cells |= {term.name: record_of(term, 0.0, 0.0)} if is_empty else {}
            note(
                f"Term '{term.name}' is left out: no row is in that cell."
                if is_empty
                else f"Column '{term.name}' is left out: it is constant."
            )
    plan = Plan.unscaled(
        selection, tuple(t for t, keep in zip(plan.terms, useful, strict=True) if keep), plan.levels
    ).but(
        fill=mean[:-1][useful],
        target_centre=mean[-1] if model.loss.of_residual and model.intercept else 0.0,
        intercept=model.intercept,
        mean_weight=weight / rows,
        sites=tuple(site for site, each in declared.items() if each.rows) if model.site_effects else (),
    )
    plan = _scaled(analysis, ask, plan, rows, sd[:-1][useful])
    kept = {term.name for term in plan.terms}
    return Survey(
        plan=plan,
        references=references,
        declared=declared,
        sd=sd[:-1][useful],
        target_mean=mean[-1],
        target_sd=sd[-1],
        groups={label: [name for name in names if name in kept] for label, names in groups.items() if len(names) > 1},
        features=shapes.features,
        knots=shapes.knots,
        empty_cells=empty_cells,
        flow=flow,
        weighted_mean=weighted_target / weight if len(weighted) else None,
        mean_offset=offsets / weight,
        has_sampling_weights=bool(split_weights and (analysis.model.formula.trials or not split_outcomes)),
    )


def _scaled(analysis: Fitting, ask: Ask, plan: Plan, rows: int, sd: Floats) -> Plan:
    numeric: Flags = np.array([term.scaled for term in plan.terms], dtype=bool)
    if not numeric.any():
        return plan
    size = np.where(sd > 0, sd, np.abs(plan.fill))
    pooled = Pooled(
        rows, plan.fill[numeric], size[numeric], lambda edges: ask(CountsBelow(plan=plan, thresholds=edges))["counts"]
    )
    centre = plan.centre.copy()
    scale = plan.scale.copy()
    centre[numeric], scale[numeric] = SCALERS[analysis.model.scaling](pooled)
    return plan.but(centre=centre * plan.intercept, scale=scale)


def with_pooled_flow(
    declared: dict[str, Declaration], totals: dict[str, list[float]]
) -> tuple[dict[str, Declaration], dict[str, int]]:
    """Return the declarations as the result may show them, and those totals of rows that enough people are behind.

    A total less the sites' own counts is what the other sites keep back. If that is a few people, the smallest count
    that was given is withdrawn, which then hides them.
    """
    few = max(each.min_count for each in declared.values())
    declared = dict(declared)
    shown = {step: round(total) for step, (total, people) in totals.items() if people >= few}
    for step, total in shown.items():
        own = {site: count for site, each in declared.items() if (count := _count(each, step))}
        if own and 0 < total - sum(own.values()) < few:
            site = min(own, key=own.__getitem__)
            declared[site] = declared[site].but(excluded=0, dropped=0, missing={}, undefined={}, withdrawn=True)
    return declared, shown


def _count(declared: Declaration, step: str) -> int:
    cause, _, name = step.partition(" ")
    return int(getattr(declared, cause).get(name, 0) if name else getattr(declared, cause))
