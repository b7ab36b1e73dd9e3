"""Requests about a time to event. None has a sum for a single event time."""

from typing import Self

from pydantic import Field, model_validator

from silofit_common.design.plan import Plan
from silofit_common.limits import MAX_CURVE_TIMES, MAX_CURVES
from silofit_common.maths.triangles import upper_size
from silofit_common.packet import Count
from silofit_common.statistics.fitting import LikelihoodRequest
from silofit_common.statistics.request import PlanRequest, Sum


class FollowUp(PlanRequest):
    route = "query.follow_up"

    def sums(self) -> dict[str, Sum]:
        return {
            "events": Sum("a count of events"),
            "person_time": Sum("the total time at risk"),
            "of_ends": Sum("the totals of the follow-up times and of their squares", (2,)),
            "of_events": Sum("the totals of the event times and of their logarithms", (2,)),
        }


class CoxChecks(LikelihoodRequest):
    """For the test of proportional hazards, each event counts by g = exp(−rate × its time), and then by g²."""

    route = "evaluate.cox_checks"

    fold: None = None
    rate: float = Field(gt=0)

    def sums(self) -> dict[str, Sum]:
        says = "the gradient and the curvature of the fit, with early events counting more"
        return {
            "gradient": Sum(says, (self.count,)),
            "hessians": Sum(says, (2, upper_size(self.count))),
            "pairs": Sum("counts of the pairs of people whom the fit ranks rightly, wrongly and alike", (3,)),
        }


class CurveRequest(PlanRequest):
    """The plan's one feature, if it has one, makes the groups."""

    @property
    def groups(self) -> tuple[str, ...]:
        return groups_of(self.plan)

    @property
    def causes(self) -> tuple[str, ...]:
        selection = self.plan.selection
        return selection.trees[str(selection.target)].labels[1:] or ("",)

    @model_validator(mode="after")
    def _check(self) -> Self:
        selection = self.plan.selection
        if not (selection.outcome and selection.outcome.is_timed and selection.target in selection.trees):
            raise ValueError("the outcome is no time to event")
        if len(selection.features) > 1 or max(len(self.groups), len(self.causes)) > MAX_CURVES:
            raise ValueError("there are too many curves")
        return self


def groups_of(plan: Plan) -> tuple[str, ...]:
    return next(iter(plan.levels.values()), ("",))


class CurveSteps(CurveRequest):
    """Who leaves and who enters in each step of time. The sites join the cells of the grid into steps.

    A step's figures stand in its last cell. Their kinds are the censorings, each cause's events, and the late entries.
    """

    route = "query.curve_steps"

    preferred: tuple[tuple[Count, ...], ...] = Field(default=(), max_length=MAX_CURVE_TIMES)  # edges to try first

    def sums(self) -> dict[str, Sum]:
        cells = len(self.plan.selection.grid) or 1
        shape = len(self.groups), len(self.causes) + 2, cells
        weighted = "totals of those people's rounded weights, of their squares, and of the weights times the times"
        return {
            "at_the_start": Sum("the people at risk at the start, in each group", shape[:1]),
            "counts": Sum("counts of events and of censorings, in steps of time that are not too small", shape),
            "times": Sum("the total of their rounded times", shape),
            "weights": Sum(weighted, (3, *shape) if self.plan.selection.row_weights else (0,)),
            "weight_at_the_start": Sum(weighted, (2, *shape[:1]) if self.plan.selection.row_weights else (0,)),
            "joined": Sum("which steps were joined to be large enough", (len(self.groups), cells)),
        }


class LogRank(CurveRequest):
    route = "query.log_rank"

    def sums(self) -> dict[str, Sum]:
        says = "each group's events less those expected within the site, and their variance"
        groups = len(self.groups)
        return {
            "excess": Sum(says, (len(self.causes), groups)),
            "variance": Sum(says, (len(self.causes), groups, groups)),
        }
