"""The request of multiple imputation, and the parameters that it carries. Imputed values stay at their site."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, JsonValue, model_validator

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan, Recipe
from silofit_common.likelihoods.likelihood import Likelihood, SentLikelihood
from silofit_common.limits import MAX_IMPUTATIONS
from silofit_common.maths.triangles import upper_size
from silofit_common.packet import Array, Packet
from silofit_common.statistics.request import PlanRequest, Sum

MOST_CYCLES = 100


class FeatureModel(NamedTuple):
    """A normal model of a number, with one row of coefficients. Or a multinomial one, with a row for each class."""

    coefficients: Floats
    sd: float = 0.0


class Draw(NamedTuple):
    """The parameters of every model, in one cycle of one chain."""

    parameters: Floats  # of the analysis
    dispersion: float
    features: dict[str, FeatureModel]

    def flat(self) -> Floats:
        each = (np.append(model.coefficients, model.sd) for model in self.features.values())
        return np.concatenate([self.parameters, [self.dispersion], *each])


class _Sent(Packet):
    likelihood: SentLikelihood


def as_sent(likelihood: Likelihood) -> dict[str, JsonValue]:
    return dict(_Sent(likelihood=likelihood).model_dump(mode="json")["likelihood"])


@dataclass(frozen=True)
class Models:
    """The analysis, and the model of each feature that has gaps."""

    analysis: Plan
    recipe: Recipe

    @cached_property
    def likelihood(self) -> Likelihood:
        return _Sent.model_validate({"likelihood": self.recipe.likelihood}).likelihood

    @property
    def parameters(self) -> int:
        return self.analysis.width + len(self.likelihood.extra)

    @cached_property
    def classes(self) -> dict[str, int]:
        """Of each drawn feature that is no number."""
        return {name: count for name in self.recipe.drawn if (count := self.recipe.classes(name))}

    @cached_property
    def _sizes(self) -> list[int]:
        features = (self.classes.get(name, 1) * self.recipe.predictors + 1 for name in self.recipe.drawn)
        return [self.parameters, 1, *features]

    @property
    def draw_size(self) -> int:
        return sum(self._sizes)

    def draw(self, flat: Floats) -> Draw:
        parameters, dispersion, *rest = np.split(flat, np.cumsum(self._sizes)[:-1])
        features = {
            name: FeatureModel(each[:-1].reshape(-1, self.recipe.predictors), float(each[-1]))
            for name, each in zip(self.recipe.drawn, rest, strict=True)
        }
        return Draw(parameters, float(dispersion[0]), features)

    def sums(self, chains: int) -> dict[str, Sum]:
        classes = sum(self.classes.values())
        predictors = self.recipe.predictors
        return {
            "rows": Sum("for each imputation, the number of rows", (chains,)),
            "outside": Sum("for each imputation, whether a fitted value is impossible", (chains,)),
            "gradient": Sum("for each imputation, the gradient of the analysis", (chains, self.parameters)),
            "hessian": Sum("for each imputation, its information matrix", (chains, upper_size(self.parameters))),
            "pearson": Sum("for each imputation, its sum of squared Pearson residuals", (chains,)),
            "gram": Sum("for each imputation, the Gram matrix of the features", (chains, upper_size(predictors))),
            "class_gradients": Sum(
                "for each imputation, the gradient of each imputed category's model", (chains, classes, predictors)
            ),
            "class_grams": Sum(
                "for each imputation, the Gram matrix of the features weighted by the chance of each imputed level",
                (chains, classes, upper_size(predictors)),
            ),
        }


class Chained(PlanRequest):
    """For each chain, what a step of every model needs, at the chain's last draw and over the rows that it completes.

    With `starts`, each chain has one draw, nothing is imputed, and the sums are over the complete rows. Those get
    secret random weights, or a later sum less this one would be the sum over just the incomplete rows.
    """

    route = "query.chained"

    recipe: Recipe
    draws: Array  # chains × cycles × parameters
    first_chain: int = Field(default=0, ge=0, le=MAX_IMPUTATIONS)
    starts: bool = False

    @cached_property
    def models(self) -> Models:
        return Models(self.plan, self.recipe)

    def sums(self) -> dict[str, Sum]:
        return self.models.sums(len(self.draws))

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.recipe.check(self.plan)
        if self.draws.ndim != 3 or self.draws.shape[2] != self.models.draw_size:
            raise ValueError("the draws do not fit the models")
        if not (0 < len(self.draws) <= MAX_IMPUTATIONS and 0 < self.draws.shape[1] <= MOST_CYCLES):
            raise ValueError("there are too many chains or cycles, or none")
        return self
