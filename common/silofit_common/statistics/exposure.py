"""Requests about an exposure: the mean outcome at each of its levels, and the balance of propensity weights."""

from typing import Self

from pydantic import Field, model_validator

from silofit_common.fields import Label
from silofit_common.likelihoods.links import LINKS
from silofit_common.limits import MAX_EXPOSURE_LEVELS
from silofit_common.names import key
from silofit_common.statistics.request import ModelRequest, PlanRequest, Sum


class Standardise(ModelRequest):
    """Each row's fitted mean if it had each level of the exposure. Only a person's first row counts."""

    route = "evaluate.standardise"
    link: Label
    exposure: Label
    levels: tuple[Label, ...] = Field(max_length=MAX_EXPOSURE_LEVELS)  # of a number, these are "0" and "1"

    @property
    def question(self) -> object:
        return type(self), self.link, key(self.exposure).replace(" ", "")

    def sums(self) -> dict[str, Sum]:
        says = "the total fitted outcome if everybody had each level of the exposure, and its gradient"
        return {
            "means": Sum(says, (len(self.levels),)),
            "gradients": Sum(says, (len(self.levels), self.plan.width)),
            "weight": Sum(says),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        selection = self.plan.selection
        if self.link not in LINKS or self.exposure not in selection.features:
            raise ValueError("the link or the exposure is unknown")
        if self.exposure not in selection.categorical and not set(self.levels) <= {"0", "1"}:
            raise ValueError("a number is an exposure only at 0 and 1")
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
