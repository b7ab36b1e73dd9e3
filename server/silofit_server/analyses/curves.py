"""Survival curves by group, or cumulative incidence under competing risks, with a log-rank test.

Each group's life table comes from the times as they are, or else from people who are grouped in time.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from silofit_common.arrays import Floats, Ints
from silofit_common.console import Say
from silofit_common.design.blur import variance_factor
from silofit_common.design.plan import Plan
from silofit_common.design.selection import ForCurves, Selection
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CURVES, SMALLEST_CELL
from silofit_common.maths.times import CENSORING, ENTRY, cells_of, to_digits, with_ties_joined
from silofit_common.results.curves import Curve, Curves, Point
from silofit_common.results.description import ALL
from silofit_common.spec.analyses import SurvivalCurves
from silofit_common.statistics.curves import CurveRequest, ExactPassages, GroupedPassages, LogRank
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.survey import Declaration
from silofit_common.statistics.survival import FollowUp
from silofit_server.analyses.follow_up import nearly_by_site, people_in
from silofit_server.analyses.log_rank import tests_of_groups
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import declare, opening_requests
from silofit_server.federation.federation import Federation, Stage
from silofit_server.inference.kaplan_meier import LifeTable, time_of_half
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.outcomes import plan_by_group
from silofit_server.survey.selection import select_by_group
from silofit_server.survey.status import other_endings
from silofit_server.survey.survey import site_record

MOST_TICKS = 8
JUST_BEFORE = 1 - 1e-6
# The round times of one decade. Two neighbours differ by 2.5% at most, and every whole number up to 100 is among them.
DECADE = (*range(100, 200, 2), *range(200, 500, 5), *range(500, 1000, 10))


@dataclass(frozen=True)
class GroupPassages:
    lines: Floats  # as `LifeTable.of` takes them
    withheld: list[int] = field(default_factory=list)  # the causes that have too few events
    exact_at: set[float] | None = None  # the times whose number at risk is exact. None is all times


def tick_for(end: float) -> float:
    """Return the round distance between the ticks of an axis that runs to this end."""
    unit = 10.0 ** math.floor(math.log10(end / MOST_TICKS))
    return next(each * unit for each in (1, 2, 2.5, 5, 10) if each * unit * MOST_TICKS >= end)


def multiples(tick: float, count: int) -> list[float]:
    return [float(f"{place * tick:.6g}") for place in range(1, count + 1)]


def exact_passages(federation: Federation, plan: Plan, marks: tuple[float, ...]) -> list[GroupPassages] | None:
    """Ask for each time, or return None if some site keeps them back. One within rounding of a mark is that mark."""
    request = ExactPassages(plan=plan)
    answers = [each.lines for _, each in sorted(federation.ask(request).clear.items())]
    if any(each is None for each in answers):
        return None
    if any(each.ndim != 2 or each.shape[1] != 6 or (np.abs(each[:, 1]) >= request.kinds).any() for each in answers):
        raise InputError("A site's times for the curves are malformed.")
    lines = np.vstack(answers)
    lines[:, 2] = to_digits(with_ties_joined(lines[:, 2]), 12)
    for mark in marks:
        lines[np.isclose(lines[:, 2], mark, rtol=1e-9, atol=0), 2] = mark
    return [GroupPassages(lines[lines[:, 0] == place, 1:]) for place in range(len(request.groups))]


def grouped_request(plan: Plan, mean: float, sd: float, marks: tuple[float, ...], fewest: int) -> GroupedPassages:
    """Return the request for grouped times, on a grid that suits the follow-up times' `mean` and `sd`.

    A cut just before a mark makes its number at risk exact, and a cut at the mark its survival nearly so.
    """
    power = math.floor(math.log10(mean + 3 * sd))
    times = {float(f"{each}e{decade - 2}") for decade in range(power - 4, power + 2) for each in DECADE}
    if sd > 1e-4 * mean:  # on a scale such as age, the times are close together beside their size
        unit = 10.0 ** math.floor(math.log10(sd / 10))
        near = range(math.floor(max(mean - 3 * sd, 50 * unit) / unit), math.ceil((mean + 3 * sd) / unit))
        times |= {float(f"{place * unit:.9g}") for place in near}
    cuts = [*(each * JUST_BEFORE for each in marks), *marks]
    grid = tuple(sorted(times | set(cuts)))
    return GroupedPassages(
        plan=plan.but(selection=plan.selection.but(made_for=ForCurves(grid=grid))),
        marks=tuple(grid.index(each) + 1 for each in cuts),
        fewest=fewest,
    )


def grouped_passages(request: GroupedPassages, sums: Sums, marks: tuple[float, ...]) -> list[GroupPassages]:
    """Return each group's passages, in which the people of a span all pass at their mean time."""
    found = []
    for place in range(len(request.groups)):
        counts, times = sums["counts"][place], sums["times"][place]
        weights, squares = sums["weights"][:, place] if len(sums["weights"]) else (counts, counts)
        squares = squares * variance_factor(request.plan.selection)
        kinds, cells = np.nonzero(counts)
        lines = np.column_stack([kinds, *(each[kinds, cells] for each in (times, counts, weights, squares))])
        timeless = sums["timeless"][place]
        censored_among = np.where(kinds == request.kinds - 1, 0, timeless[kinds, cells])
        lines[:, 1] = to_digits(lines[:, 1] / (lines[:, 2] + censored_among), 9)
        _join_censorings_and_entries(lines, request)
        lines = np.vstack([lines, *_timeless_lines(lines, cells, timeless, request.kinds)])
        exact_at = {mark for mark, is_uncut in zip(marks, sums["uncut"][place], strict=False) if not is_uncut}
        found.append(GroupPassages(lines, (np.flatnonzero(sums["withheld"][place]) + 1).tolist(), exact_at))
    return found


def _join_censorings_and_entries(lines: Floats, request: GroupedPassages) -> None:
    """Give one time to those of one cell. Where follow-up is split into rows, no event may fall between the two."""
    cells = cells_of(request.plan.selection.grid, lines[:, 1])
    is_entry = lines[:, 0] == request.kinds - 1
    for cell in np.intersect1d(cells[is_entry], cells[lines[:, 0] == CENSORING]):
        both = (cells == cell) & (is_entry | (lines[:, 0] == CENSORING))
        lines[both, 1] = to_digits(np.average(lines[both, 1], weights=lines[both, 2]), 9)


def _timeless_lines(lines: Floats, cells: Ints, timeless: Floats, kinds: int) -> list[Floats]:
    """Return lines for a few people without a time. They leave after the others in their span, or enter before."""
    found = []
    for among, cell in zip(*np.nonzero(timeless), strict=True):
        is_entry = among == kinds - 1
        others = lines[(cells == cell) & (lines[:, 0] < kinds - 1 if is_entry else lines[:, 0] == among)]
        _, time, count, weights, squares = others[others[:, 2].argmax()]
        share = timeless[among, cell] / count
        kind, time = (ENTRY, time * JUST_BEFORE) if is_entry else (CENSORING, time)
        found.append(np.array([kind, time, timeless[among, cell], share * weights, share * squares]))
    return found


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
        return select_by_group(self.analysis, catalogue, note).but(made_for=ForCurves())

    def asks(self, plan: Plan) -> list[Request]:
        passages = [ExactPassages(plan=plan), GroupedPassages(plan=plan, marks=(1,))]
        tests = [LogRank(plan=plan)] if plan.selection.features else []
        return [*opening_requests(self.analysis, plan), FollowUp(plan=plan), *passages, *tests]

    def check_levels(self, selection: Selection, declared: Mapping[str, Declaration]) -> None:
        self._plan(selection, declared)

    def _plan(self, selection: Selection, declared: Mapping[str, Declaration]) -> Plan:
        plan = plan_by_group(self.analysis, selection, declared)
        if max(map(len, [plan.selection.trees[str(selection.target)].labels[1:], *plan.levels.values()])) > MAX_CURVES:
            raise InputError(f"--curves draws at most {MAX_CURVES} groups and causes. Merge levels, or use cut().")
        return plan

    def run(self, session: Session) -> Curves:
        federation = session.federation
        selection, declared = declare(session, self)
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
            for curve in _curves_of(group or ALL, passages, request, self.analysis.times, ticks)
        ]
        for reason in dict.fromkeys(
            f"A curve of '{each.group}' is withheld: {each.withheld}." for each in curves if each.withheld
        ):
            session.note(reason)
        is_by_site = any(nearly_by_site(FollowUp(plan=plan), follow_up, rows))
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
            **tests_of_groups(federation.ask, found.plan, is_by_site)._asdict(),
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


def _curves_of(
    group: str, passages: GroupPassages, request: CurveRequest, times: tuple[float, ...], ticks: list[float]
) -> list[Curve]:
    """Return a curve for each cause, with a point at 0, wherever somebody leaves, and at the times and the ticks."""
    marks = *times, *ticks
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
            curve.restricted_means = [(time, *estimator.restricted_mean(time)) for time in times if time <= end]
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
