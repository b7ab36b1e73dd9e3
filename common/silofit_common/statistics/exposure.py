"""Requests about an exposure: the mean outcome at each of its levels, and the balance of propensity weights."""

from typing import Self

from pydantic import Field, model_validator

from silofit_common.fields import Label
from silofit_common.likelihoods.links import LINKS
from silofit_common.likelihoods.over_time import FittedHazard
from silofit_common.limits import MAX_EXPOSURE_LEVELS
from silofit_common.names import key
from silofit_common.statistics.request import ModelRequest, PlanRequest, Sum


class AtEachLevel(PlanRequest):
    """A question about the rows as if all had each level of the exposure in turn. Only a person's first row counts."""

    follows_a_fit = True
    exposure: Label
    levels: tuple[Label, ...] = Field(max_length=MAX_EXPOSURE_LEVELS)  # of a number, these are "0" and "1"

    @property
    def question(self) -> object:
        return type(self), key(self.exposure).replace(" ", "")

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        selection = self.plan.selection
        if self.exposure not in selection.features:
            raise ValueError("the exposure is unknown")
        if self.exposure not in selection.categorical and not set(self.levels) <= {"0", "1"}:
            raise ValueError("a number is an exposure only at 0 and 1")
        return self


class Standardise(AtEachLevel, ModelRequest):
    """Each row's fitted mean."""

    route = "evaluate.standardise"
    link: Label

    @property
    def question(self) -> object:
        return super().question, self.link

    def sums(self) -> dict[str, Sum]:
        says = "the total fitted outcome if everybody had each level of the exposure, and its gradient"
        return {
            "means": Sum(says, (len(self.levels),)),
            "gradients": Sum(says, (len(self.levels), self.plan.width)),
            "weight": Sum(says),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.link not in LINKS:
            raise ValueError("the link is unknown")
        return self


class StandardiseOverTime(AtEachLevel):
    """Each row's cumulative incidence of the first cause by a time, and its mean time without any cause up to then.

    The hazards have a coefficient for each column of the design, but for an intercept that all the sites share.
    """

    route = "evaluate.standardise_over_time"
    hazards: tuple[FittedHazard, ...] = Field(min_length=1, max_length=2)
    at: float = Field(gt=0)

    @property
    def question(self) -> object:
        return super().question, self.at

    @property
    def width(self) -> int:
        return len(self.plan.sites) + len(self.plan.terms)

    def sums(self) -> dict[str, Sum]:
        says = "the total fitted risk and time without an event at each level of the exposure, and their gradients"
        return {
            "means": Sum(says, (2, len(self.levels))),
            "gradients": Sum(says, (2, len(self.levels), sum(len(each.values) for each in self.hazards))),
            "weight": Sum(says),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.plan.rotation is not None or any(len(h.values) != len(h.knots) + self.width for h in self.hazards):
            raise ValueError("a hazard does not fit the design")
        return self


class ByTreatment(PlanRequest):
    """The first of each sum is for the untreated, and the second for the treated. A constant goes before the terms."""

    route = "query.by_treatment"

    def sums(self) -> dict[str, Sum]:
        shape = 2, 1 + len(self.plan.terms)
        says = "sums and sums of squares for the treated and for the others"
        weighted = "the same sums under the propensity weights"
        return {
            "totals": Sum(says, shape),
            "squares": Sum(says, shape),
            "weighted_totals": Sum(weighted, shape),
            "squared_weights": Sum(weighted, (2,)),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.plan.selection.outcome is None or self.plan.width != 1 + len(self.plan.terms):
            raise ValueError("the rows are not grouped by their outcome")
        return self
