"""Requests for survival curves.

A person *passes* out of a curve by being censored or by an event, and into it by entering late. Those are the kinds
of passage: first censoring, then each cause, and last late entry.
"""

from typing import Annotated, Self

from pydantic import Field, model_validator

from silofit_common.design.selection import ForCurves
from silofit_common.limits import MAX_CURVES
from silofit_common.packet import Array, Count, Packet
from silofit_common.statistics.request import PlanRequest, Says, Sum

MOST_MARKS = 40


class CurveRequest(PlanRequest):
    """The plan's one feature, if it has one, makes the groups."""

    @property
    def groups(self) -> tuple[str, ...]:
        return next(iter(self.plan.levels.values()), ("",))

    @property
    def causes(self) -> tuple[str, ...]:
        selection = self.plan.selection
        return selection.trees[str(selection.target)].labels[1:] or ("",)

    @property
    def kinds(self) -> int:
        return len(self.causes) + 2

    @model_validator(mode="after")
    def _check(self) -> Self:
        selection = self.plan.selection
        if not (isinstance(selection.made_for, ForCurves) and selection.target in selection.trees):
            raise ValueError("the rows were not chosen for curves")
        if len(selection.features) > 1 or max(len(self.groups), len(self.causes)) > MAX_CURVES:
            raise ValueError("there are too many curves")
        return self


class PassagesAsTheyAre(Packet):
    """Each line has a group, a kind, a time, and how many passed then, with their weights and squared weights."""

    lines: Annotated[Array | None, Says("each time of an event or a censoring, with its count", unguarded=True)] = None


class ExactPassages(CurveRequest):
    """Only a site without guards gives these, and only if its times are not too many."""

    route = "query.exact_passages"
    clear = PassagesAsTheyAre


class GroupedPassages(CurveRequest):
    """The sites join the cells of the grid into spans, for each kind by itself.

    A span's figures stand in its last cell.
    """

    route = "query.grouped_passages"

    marks: tuple[Count, ...] = Field(default=(), max_length=2 * MOST_MARKS)  # the edges of the grid to cut at first
    fewest: Count = 1  # people in a span. It is the strictest site's need, so that all the sites cut alike

    def sums(self) -> dict[str, Sum]:
        groups = len(self.groups)
        cells = len(self.plan.selection.grid) + 1
        shape = groups, self.kinds, cells
        weighted = (2, *shape) if self.plan.selection.row_weights else (0,)
        return {
            "counts": Sum("counts of events and of censorings, in spans of time that are not too small", shape),
            "times": Sum("the total of their rounded times", shape),
            "weights": Sum("totals of their rounded weights and of their squares", weighted),
            "timeless": Sum(
                "where a group has only a few censorings or late entries, the spans of events that they lie in", shape
            ),
            "uncut": Sum("whether a span runs past each time of the table", (groups, len(self.marks))),
            "withheld": Sum("whether a group has too few events for a curve", (groups, len(self.causes))),
        }


class LogRank(CurveRequest):
    route = "query.log_rank"

    @property
    def compares_incidence(self) -> bool:
        """Whether it also gives Fine and Gray's test, which needs competing causes and no late entry."""
        return len(self.causes) > 1 and getattr(self.plan.selection.outcome, "start", None) is None

    def sums(self) -> dict[str, Sum]:
        says = "each group's events less those expected within the site, and their variance"
        of_incidence = "the same with those still at risk who had a competing cause"
        groups = len(self.groups)
        causes = len(self.causes) if self.compares_incidence else 0
        return {
            "excess": Sum(says, (len(self.causes), groups)),
            "variance": Sum(says, (len(self.causes), groups, groups)),
            "incidence_excess": Sum(of_incidence, (causes, groups)),
            "incidence_variance": Sum(of_incidence, (causes, groups, groups)),
            "withheld": Sum("whether there are too few events for that", (len(self.causes),)),
        }
