"""Survival curves by group, or cumulative incidence under competing risks, with a log-rank test."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CURVES, SMALLEST_CELL
from silofit_common.maths.curve_steps import step_edges
from silofit_common.names import listing, spell
from silofit_common.results.curves import Curve, Curves, Point
from silofit_common.results.description import ALL
from silofit_common.results.estimates import JointTest
from silofit_common.spec.analyses import SurvivalCurves
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.survival import CurveSteps, FollowUp, LogRank
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import declare, opening_requests
from silofit_server.federation.federation import Stage
from silofit_server.inference.kaplan_meier import (
    Step,
    cumulative_incidence,
    survival_curve,
    time_of_half,
    under_weights,
)
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.levels import shared_levels
from silofit_server.survey.outcomes import with_outcome_levels
from silofit_server.survey.selection import select_model
from silofit_server.survey.survey import site_record

MOST_TICKS = 8
CELLS_PER_TICK = 10
MANY_LEFT = 1 / 3  # of those at risk
MOST_DOUBT = 0.004  # a curve ends before the unknown order within its steps could move it by more than this sd


@dataclass(frozen=True)
class DrawCurves(Procedure[Curves]):
    analysis: SurvivalCurves

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        """A column that makes groups is a category, even if it holds numbers."""
        model = self.analysis.model
        terms = tuple((replace(each, is_factor=True),) for each in model.formula.variables)
        grouped = replace(model, formula=replace(model.formula, terms=terms))
        return select_model(replace(self.analysis, model=grouped), catalogue, note)

    def asks(self, plan: Plan) -> list[Request]:
        tests = [LogRank(plan=plan)] if plan.selection.features else []
        return [*opening_requests(self.analysis, plan), FollowUp(plan=plan), CurveSteps(plan=plan), *tests]

    def run(self, session: Session) -> Curves:
        federation = session.federation
        formula = self.analysis.model.formula
        selection, declared, _ = declare(session, self)
        selection = with_outcome_levels(self.analysis, selection, declared)
        censoring, *causes = selection.trees[str(selection.target)].labels
        levels = {
            name: shared_levels(self.analysis, name, declared, variable.order)
            for name, variable in zip(selection.features, formula.variables, strict=True)
        }
        if max(map(len, [causes, *levels.values()])) > MAX_CURVES:
            raise InputError(f"--curves draws at most {MAX_CURVES} groups and causes. Merge levels, or use cut().")
        federation.stage = Stage("the curves")
        plan = Plan.unscaled(selection, (), levels)
        follow_up = federation.ask(FollowUp(plan=plan))
        ticks, grid = _grid(follow_up["of_ends"] / sum(each.rows for each in declared.values()), self.analysis.times)
        preferred = tuple(tuple(grid.index(time) + 1 for time in times) for times in (self.analysis.times, ticks))
        request = CurveSteps(plan=plan.but(selection=selection.but(grid=grid)), preferred=preferred)
        if federation.secure:  # the sites first find out together which steps would be too small
            federation.screen_late([request], federation.roster)
        counted = _Counted(request, federation.ask(request).sums)
        curves = [each for place in range(len(request.groups)) for each in counted.curves(place, session.note)]
        _note_missing_times(curves, self.analysis.times, session.note)
        everybody = [] if len(formula.times) > 1 else counted.steps()  # a row with a start is only part of a follow-up
        reverse = survival_curve([step.reversed() for step in everybody]) if everybody else []
        tests = federation.ask(LogRank(plan=plan)).sums if len(request.groups) > 1 else None
        return Curves(
            time=formula.times[-1].name,
            by=next(iter(levels), None),
            censoring=censoring,
            causes=causes,
            curves=curves,
            ticks=[0.0, *ticks],
            events=round(float(follow_up["events"])),
            person_time=float(follow_up["person_time"]),
            median_follow_up=time_of_half([each.time for each in reverse], [each.estimate for each in reverse]),
            log_rank=_log_rank_tests(causes, tests) if tests else {},
            labels={name: label for each in declared.values() for name, label in each.labels.items()},
            sites={site: site_record(each) for site, each in declared.items()},
            **session.facts,
        )


def _grid(moments: Floats, asked: tuple[float, ...]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The ticks of the axis, and all the times that a step may end at. They reach three sds past the mean time."""
    mean, square = moments.tolist()
    end = mean + 3 * math.sqrt(max(square - mean**2, 0.0))
    if not end:
        raise InputError("Every time is 0, so nobody was followed.")
    unit = 10.0 ** math.floor(math.log10(end / MOST_TICKS))
    tick = next(each * unit for each in (1, 2, 2.5, 5, 10) if each * unit * MOST_TICKS >= end)
    cells = range(1, CELLS_PER_TICK * math.ceil(end / tick) + 1)
    times = [float(f"{place * tick / CELLS_PER_TICK:.6g}") for place in cells]
    return tuple(times[CELLS_PER_TICK - 1 :: CELLS_PER_TICK]), tuple(sorted({*times, *asked}))


@dataclass(frozen=True)
class _Counted:
    request: CurveSteps
    sums: Sums

    def steps(self, groups: slice = slice(None)) -> list[Step]:
        """Of these groups together. Sites without guards join no cells, so that is done here too."""
        grid = (0.0, *self.request.plan.selection.grid)
        start = float(self.sums["at_the_start"][groups].sum())
        is_joined = self.sums["joined"][groups].sum(axis=0) > 0
        counts, times = (
            np.cumsum(np.pad(self.sums[name][groups].sum(axis=0), ((0, 0), (1, 0))), axis=1)
            for name in ("counts", "times")
        )
        at_risk = start - counts[:-1].sum(axis=0) + counts[-1]

        def is_too_small(first: int, last: int) -> bool:
            if last == len(grid):
                return bool(0 < at_risk[first] < SMALLEST_CELL)
            inside = counts[:, last] - counts[:, first]
            return bool(is_joined[last - 1] or ((inside > 0) & (inside < SMALLEST_CELL)).any())

        edges = step_edges(len(grid) - 1, self.request.preferred, is_too_small)
        wanted = {edge for each in self.request.preferred for edge in each}
        moves = [last for first, last in pairwise(edges) if (counts[:, last] != counts[:, first]).any()]
        kept = sorted({0, *moves, *(edge for edge in edges if edge in wanted and at_risk[edge])})
        earlier = dict(zip(edges[1:], edges, strict=False))  # nothing happens between the kept edge before and this
        return [
            Step(
                grid[earlier[last]],
                grid[last],
                at_risk[first],
                *(each[:, last] - each[:, first] for each in (counts, times)),
            )
            for first, last in pairwise(kept)
        ]

    def curves(self, place: int, note: Say) -> list[Curve]:
        group = self.request.groups[place] or ALL
        causes = self.request.causes
        steps = _while_sure(self.steps(slice(place, place + 1)))
        if not steps:
            note(
                f"There is no curve for '{group}': its events and censorings are too few for steps of {SMALLEST_CELL} "
                "people. Small sites add up only under masks."
            )
            return []
        if steps[-1].left > MANY_LEFT * max(step.at_risk for step in steps):
            note(
                f"The curve of '{group}' ends at {spell(steps[-1].end)}, with {steps[-1].left:,.0f} still at risk. "
                "After that, its events or its censorings are too few for short steps."
            )
        if len(causes) > 1:
            return [
                Curve(group=group, cause=cause, points=self._points(place, steps, number))
                for number, cause in enumerate(causes, 1)
            ]
        points = self._points(place, steps, None)
        times, _, _, estimates, lows, highs = map(list, zip(*points, strict=True))
        median = time_of_half(times, estimates), time_of_half(times, lows), time_of_half(times, highs)
        return [Curve(group=group, points=points, median=median)]

    def _points(self, place: int, steps: list[Step], cause: int | None) -> list[Point]:
        """Under propensity weights, the numbers at risk and of events are still those of people."""
        points = survival_curve(steps) if cause is None else cumulative_incidence(steps, cause)
        if not len(self.sums["weights"]):
            return points
        edges = [0, *(self.request.plan.selection.grid.index(step.end) + 1 for step in steps)]
        so_far = np.cumsum(np.pad(self.sums["weights"][:, place], ((0, 0), (0, 0), (1, 0))), axis=2)[:, :, edges]
        weights, squares, times = np.diff(so_far).transpose(0, 2, 1)
        at_the_start, its_squares = self.sums["weight_at_the_start"][:, place]
        weighted = [
            Step(step.start, step.end, at_the_start - weights[:n].sum(), weights[n], times[n], round(step.events))
            for n, step in enumerate(steps)
        ]
        of_those_left = np.eye(1, squares.shape[1]) * max(its_squares - squares.sum(), 0.0)
        return under_weights(points, weighted, np.vstack([squares, of_those_left]), cause)


def _while_sure(steps: list[Step]) -> list[Step]:
    chance = 1.0
    sd = 0.0
    for count, step in enumerate(steps):
        through = step.survival()[0]
        sd = math.hypot(sd * through, chance * step.doubt)
        chance *= through
        if sd > MOST_DOUBT:
            return steps[:count]
    return steps


def _note_missing_times(curves: list[Curve], times: tuple[float, ...], note: Say) -> None:
    lacking = (f"{spell(time)} for '{each.group}'" for each in curves for time in times if each.at(time) is None)
    if found := list(dict.fromkeys(lacking)):
        note(f"There is no estimate at {listing(found)}: the curve ends earlier, or a step there would be too small.")


def _log_rank_tests(causes: list[str], sums: Sums) -> dict[str, JointTest]:
    """A group that shares no site with another adds no degree of freedom."""
    from scipy.special import chdtrc

    tests = {}
    for cause, excess, variance in zip(causes, sums["excess"], sums["variance"], strict=True):
        values, vectors = np.linalg.eigh(variance)
        if df := int(np.count_nonzero(known := values > 1e-9 * max(values[-1], 1.0))):
            statistic = float((excess @ vectors[:, known]) ** 2 @ (1 / values[known]))
            tests[cause] = JointTest(statistic=statistic, df=[df], p=float(chdtrc(df, statistic)))
    return tests
