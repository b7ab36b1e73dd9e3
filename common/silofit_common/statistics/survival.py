"""Requests about a time to event. None has a sum for a single event time."""

from typing import Self

from pydantic import model_validator

from silofit_common.design.bands import Bands
from silofit_common.design.selection import ForCurves
from silofit_common.fields import Label
from silofit_common.likelihoods.smooth_survival import SmoothSurvival
from silofit_common.maths.triangles import upper_size
from silofit_common.statistics.evaluation import Varies
from silofit_common.statistics.fitting import LikelihoodRequest
from silofit_common.statistics.request import PlanRequest, Sum

PAIR_TOTALS = 6
RANKED_PAIRS = "counts of the pairs of people whom the fit ranks rightly, wrongly and alike, and their spread"


class FollowUp(PlanRequest):
    """Curves get no totals over the events alone, since nearly everybody may have had one."""

    route = "query.follow_up"

    numbers: tuple[Label, ...] = ()  # the features whose spread within the sites is wanted

    @property
    def indicators(self) -> list[tuple[str, str]]:
        """Each level of each category."""
        return [(column, level) for column, own in self.plan.levels.items() for level in own]

    @property
    def is_of_a_model(self) -> bool:
        return not isinstance(self.plan.selection.made_for, ForCurves)

    def sums(self) -> dict[str, Sum]:
        of_a_model = self.is_of_a_model
        return {
            "person_time": Sum("the total time at risk"),
            "of_ends": Sum("the totals of the follow-up times and of their squares", (2,)),
            "events": Sum("a count of events", (1 * of_a_model,)),
            "of_events": Sum("the totals of the event times and of their logarithms", (2 * of_a_model,)),
            "people": Sum(
                "a count of people if the table says whose each row is, and whether follow-up seems split into rows",
                (3,),
            ),
            **Varies(plan=self.plan).sums(),
            "within_sites": Sum(
                "for each level: its rows, and the rows that have it or lack it, whichever are fewer at the site",
                (len(self.indicators), 2),
            ),
            "spread_within": Sum(
                "for each number: its sum of squares about the site's mean, and the rows that are not at its median",
                (len(self.numbers), 2),
            ),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        selection = self.plan.selection
        if not set(self.numbers) <= set(selection.features) - set(selection.categorical):
            raise ValueError("a number is not among the features")
        return self


class SurvivalTotals(PlanRequest):
    """For the smooth curve by which the test of proportional hazards transforms time."""

    route = "query.survival_totals"

    curve: SmoothSurvival

    def sums(self) -> dict[str, Sum]:
        says = "totals of polynomials of the rounded times, over the events and over all the rows"
        return {
            "of_events": Sum(says, (self.curve.degree + 1,)),
            "of_stops_less_starts": Sum(says, (2 * self.curve.degree + 2,)),
        }


class CoxChecks(LikelihoodRequest):
    """For the test of proportional hazards, each event counts by the curve at its time, and then by its square."""

    route = "evaluate.cox_checks"

    fold: None = None
    curve: SmoothSurvival

    def sums(self) -> dict[str, Sum]:
        says = "the gradient and the curvature of the fit, with early events counting more"
        return {
            "gradient": Sum(says, (self.count,)),
            "hessians": Sum(says, (2, upper_size(self.count))),
            "pairs": Sum(RANKED_PAIRS, (PAIR_TOTALS,)),
        }


class BandTotals(PlanRequest):
    """The events and the time at risk in each band, for each level of the bands' feature if that is a category."""

    route = "query.band_totals"

    bands: Bands

    @property
    def bands_of_time(self) -> Bands:
        return self.bands

    @property
    def groups(self) -> tuple[str, ...]:
        return self.plan.levels.get(self.bands.by or "", ("",))

    def sums(self) -> dict[str, Sum]:
        shape = len(self.groups), self.bands.count
        return {
            "events": Sum("counts of events in each band of time", shape),
            "person_time": Sum(
                "the total time at risk in each band", shape if self.bands.made_for == "rates" else (0,)
            ),
        }
