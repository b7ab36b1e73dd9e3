"""Survival curves by group, or cumulative incidence under competing risks, with a log-rank test."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import ForCurves, Selection
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CURVES, SMALLEST_CELL
from silofit_common.maths.times import CENSORING, ENTRY
from silofit_common.results.curves import Curve, Curves, Point
from silofit_common.results.description import ALL
from silofit_common.results.estimates import JointTest
from silofit_common.spec.analyses import SurvivalCurves
from silofit_common.statistics.curves import CurveRequest, ExactPassages, GroupedPassages, LogRank
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.survey import Declaration
from silofit_common.statistics.survival import FollowUp
from silofit_server.analyses.follow_up import nearly_by_site, people_in
from silofit_server.analyses.passages import (
    MOST_TICKS,
    GroupPassages,
    exact_passages,
    grouped_passages,
    grouped_request,
    multiples,
    tick_for,
)
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import declare, opening_requests
from silofit_server.federation.federation import Federation, Stage
from silofit_server.inference.kaplan_meier import LifeTable, time_of_half
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.levels import shared_levels
from silofit_server.survey.outcomes import with_outcome_levels
from silofit_server.survey.selection import select_model
from silofit_server.survey.status import other_endings
from silofit_server.survey.survey import site_record


@dataclass(frozen=True)
class _Found:
    plan: Plan  # on which the sites gave these
    groups: list[GroupPassages]
    tick: float
    approximate: str | None = None


@dataclass(frozen=True)
class DrawCurves(Procedure[Curves]):
    analysis: SurvivalCurves

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        """Return the selection. A column that makes groups is a category, even if it holds numbers."""
        model = self.analysis.model
        terms = tuple((replace(each, is_factor=True),) for each in model.formula.variables)
        grouped = replace(model, formula=replace(model.formula, terms=terms))
        selection = select_model(replace(self.analysis, model=grouped), catalogue, note)
        return selection.but(made_for=ForCurves())

    def asks(self, plan: Plan) -> list[Request]:
        passages = [ExactPassages(plan=plan), GroupedPassages(plan=plan, marks=(1,))]
        tests = [LogRank(plan=plan)] if plan.selection.features else []
        return [*opening_requests(self.analysis, plan), FollowUp(plan=plan), *passages, *tests]

    def check_levels(self, selection: Selection, declared: Mapping[str, Declaration]) -> None:
        self._plan(selection, declared)

    def _plan(self, selection: Selection, declared: Mapping[str, Declaration]) -> Plan:
        selection = with_outcome_levels(self.analysis, selection, declared)
        levels = {
            name: shared_levels(self.analysis, name, declared, variable.order)
            for name, variable in zip(selection.features, self.analysis.model.formula.variables, strict=True)
        }
        if max(map(len, [selection.trees[str(selection.target)].labels[1:], *levels.values()])) > MAX_CURVES:
            raise InputError(f"--curves draws at most {MAX_CURVES} groups and causes. Merge levels, or use cut().")
        return Plan.unscaled(selection, (), levels)

    def run(self, session: Session) -> Curves:
        federation = session.federation
        selection, declared, _ = declare(session, self)
        plan = self._plan(selection, declared)
        status = plan.selection.trees[str(selection.target)]
        rows = sum(each.rows for each in declared.values())
        federation.stage = Stage("the curves")
        follow_up = federation.ask(FollowUp(plan=plan)).sums
        found = self._passages(federation, plan, follow_up["of_ends"] / rows, declared)
        request = CurveRequest(plan=found.plan)
        lines = np.vstack([each.lines for each in found.groups])
        everybody = LifeTable.of(lines, request.kinds)
        ticks = _ticks(found.tick, everybody.times.max(initial=0.0))
        curves = [
            curve
            for group, passages in zip(request.groups, found.groups, strict=True)
            for curve in _curves_of(group or ALL, passages, request, (*self.analysis.times, *ticks))
        ]
        for reason in dict.fromkeys(
            f"A curve of '{each.group}' is withheld: {each.withheld}." for each in curves if each.withheld
        ):
            session.note(reason)
        is_by_site = any(nearly_by_site(FollowUp(plan=plan), follow_up, rows))
        tests, why_no_test = _log_rank(federation, found.plan, is_by_site)
        return Curves(
            time=self.analysis.model.formula.times[-1].name,
            by=next(iter(plan.levels), None),
            status=status,
            censoring=status.labels[0],
            causes=list(request.causes),
            other_endings=other_endings(self.analysis, plan.selection, declared),
            curves=curves,
            approximate=found.approximate,
            ticks=[0.0, *ticks],
            people=people_in(follow_up),
            events=round(everybody.events.sum()),
            person_time=float(follow_up["person_time"]),
            median_follow_up=_median_follow_up(everybody),
            log_rank=tests,
            why_no_log_rank=why_no_test,
            labels={name: label for each in declared.values() for name, label in each.labels.items()},
            sites={site: site_record(each) for site, each in declared.items()},
            **session.facts,
        )

    def _passages(
        self, federation: Federation, plan: Plan, moments: Floats, declared: Mapping[str, Declaration]
    ) -> _Found:
        """Ask who enters and leaves each curve, and when. `moments` are the means of the times and of their squares."""
        mean, square = moments.tolist()
        if not mean:
            raise InputError("Every time is 0, so nobody was followed.")
        fewest = max(each.min_count for each in declared.values())
        if fewest == 1 and (groups := exact_passages(federation, plan, self.analysis.times)):
            return _Found(plan, groups, tick_for(max(each.lines[:, 1].max(initial=0.0) for each in groups)))
        sd = math.sqrt(max(square - mean**2, 0.0))
        tick = tick_for(mean + 3 * sd)
        marks = tuple(dict.fromkeys([*self.analysis.times, *multiples(tick, 2 * MOST_TICKS)]))
        request = grouped_request(plan, mean, sd, marks, fewest)
        if federation.secure:  # the sites first find out together how many people each cell has
            federation.screen_late([request], federation.roster)
        reason = "times that differ by under 2.5% were grouped, and taken at their mean"
        if fewest > 1:
            reason = (
                f"so that no single person's time left a site, events and censorings were each put in groups of at "
                f"least {fewest} people, and taken at the group's mean time. A curve can be off by a few people's steps"
            )
        return _Found(request.plan, grouped_passages(request, federation.ask(request).sums, marks), tick, reason)


def _ticks(tick: float, end: float) -> list[float]:
    """Return the ticks up to the end, or only every second or third if they would be too many."""
    tick *= max(math.ceil(math.floor(end / tick) / MOST_TICKS), 1)
    return multiples(tick, math.floor(end / tick + 1e-9))


def _curves_of(group: str, passages: GroupPassages, request: CurveRequest, marks: tuple[float, ...]) -> list[Curve]:
    """Return a curve for each cause, with a point at 0, wherever somebody leaves, and at each mark up to its end."""
    end = passages.lines[:, 1].max(initial=0.0)
    at_the_marks = [[CENSORING, mark, 0, 0, 0] for mark in (0.0, *marks) if mark <= end]
    table = LifeTable.of(np.vstack([passages.lines, *at_the_marks]), request.kinds)
    is_shown = table.counts[:ENTRY].any(axis=0) | (np.isin(table.times, marks) & (table.times > 0))
    at_the_start = round(table.at_risk[0])
    staying = np.maximum(np.append(table.at_risk[1:], 0), 0).round().astype(int)
    n_risk = [
        _exact_at_risk(passages, *each) for each in zip(table.times[is_shown], table.at_risk[is_shown], strict=True)
    ]
    are_competing = len(request.causes) > 1
    estimator = table if passages.exact_at is None else table.halfway_through_the_last_events()
    curves = []
    for number, cause in enumerate(request.causes, 1):
        start = 0.0 if are_competing else 1.0
        curve = Curve(
            group=group,
            cause=cause if are_competing else None,
            points=[Point(0.0, at_the_start, 0, start, start, start)],
            n_risk=[at_the_start],
            withheld=_why_withheld(passages, table, number),
        )
        curves.append(curve)
        if curve.withheld:
            continue
        figures = estimator.incidence(number) if are_competing else estimator.survival()
        columns = table.times, staying, table.counts[number].round().astype(int), *figures
        lines = zip(*(each[is_shown].tolist() for each in columns), strict=True)
        curve.points += [Point._make(None if math.isnan(each) else each for each in line) for line in lines]
        curve.n_risk += n_risk
        if not are_competing:
            middle, low, high = (time_of_half(table.times, each) for each in figures)
            curve.median = middle, low, high
    return curves


def _exact_at_risk(passages: GroupPassages, time: float, at_risk: float) -> int | None:
    if passages.exact_at is None:
        return round(at_risk)
    return round(at_risk) if time in passages.exact_at and not 0 < at_risk < SMALLEST_CELL else None


def _why_withheld(passages: GroupPassages, table: LifeTable, cause: int) -> str | None:
    if cause in passages.withheld:
        return "it has too few events to show. Small sites add up only under masks"
    enters_later = np.cumsum(table.counts[ENTRY][::-1])[::-1] > 0
    runs_dry = enters_later & (table.events > 0) & (table.at_risk - table.events < SMALLEST_CELL)
    if passages.exact_at is not None and runs_dry.any():
        return "so few are at risk early on that it would depend on how they are grouped. Start it at a later time"
    return None


def _median_follow_up(everybody: LifeTable) -> float | None:
    """Return it by the reverse Kaplan-Meier method. There is none with late entry, where a time is no length."""
    if everybody.counts[ENTRY].any() or not len(everybody.times):
        return None
    return time_of_half(everybody.times, everybody.reversed().survival()[0])


def _log_rank(federation: Federation, plan: Plan, is_by_site: bool) -> tuple[dict[str, JointTest], str | None]:
    """Return the test for each cause, and why any is missing."""
    request = LogRank(plan=plan)
    if len(request.groups) < 2:
        return {}, None
    if is_by_site:
        return {}, "it compares groups within sites, and nearly everybody at a site is in the same group"
    sums = federation.ask(request).sums
    tests = {cause: _test_of(sums, place) for place, cause in enumerate(request.causes) if not sums["withheld"][place]}
    known = {cause: test for cause, test in tests.items() if test}
    return known, "there are too few events to compare" if len(known) < len(request.causes) else None


def _test_of(sums: Sums, cause: int) -> JointTest | None:
    """Return one cause's log-rank test. A group that shares no site with another adds no degree of freedom."""
    from scipy.special import chdtrc

    values, vectors = np.linalg.eigh(sums["variance"][cause])
    known = values > 1e-9 * max(values[-1], 1.0)
    if not (df := int(np.count_nonzero(known))):
        return None
    statistic = float((sums["excess"][cause] @ vectors[:, known]) ** 2 @ (1 / values[known]))
    return JointTest(statistic=statistic, df=[df], p=float(chdtrc(df, statistic)))
