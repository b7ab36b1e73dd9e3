"""The request of multiple imputation. Imputed values stay at their site."""

from pydantic import Field

from silofit_common.design.plan import Draw, Plan
from silofit_common.fields import Label
from silofit_common.limits import MAX_IMPUTATIONS
from silofit_common.maths.triangles import upper_size
from silofit_common.statistics.request import PlanRequest, Sum


class Chained(PlanRequest):
    """For each chain after these draws: the Gram matrix of the rows in which the feature is not missing."""

    route = "query.chained"
    feature: Label
    chains: int = Field(ge=1, le=MAX_IMPUTATIONS)
    draws: tuple[Draw, ...] = Field(default=(), max_length=5000)

    def sums(self) -> dict[str, Sum]:
        says = "for each imputation, a Gram matrix of the features and the target"
        return {
            "grams": Sum(says, (self.chains, upper_size(self.plan.width + predictors_beside(self.plan)))),
            "squares": Sum("the sum of the squared weights of its rows", ()),
        }


def predictors_beside(plan: Plan) -> int:
    """The target follows the plan's columns, and then the offset if there is one."""
    return 1 + plan.selection.has_offset


def columns_of(plan: Plan, feature: str) -> list[int]:
    return [plan.intercepts + index for index, term in enumerate(plan.terms) if term.reads[0][0] == feature]
