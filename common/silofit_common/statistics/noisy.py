"""Statistics that leave only with noise. Each is a sum over rows of a bounded vector, and states its sensitivity.

That is the most by which adding, removing or changing one row can move the sum, in Euclidean length.
"""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.fields import Label
from silofit_common.likelihoods.loss import SentLoss
from silofit_common.limits import MAX_SITES
from silofit_common.maths.triangles import upper, upper_size
from silofit_common.packet import Array
from silofit_common.statistics.description import Describing
from silofit_common.statistics.request import PlanRequest, Sum

BINS = 32


class Noisy(PlanRequest):
    follows_a_fit = True
    cost: float = Field(ge=1e-20, le=1e6)  # μ², for the whole answer
    honest: int = Field(default=1, ge=1, le=MAX_SITES)  # this many sites' shares make up the noise of a masked sum
    attempt: Label = ""  # a sum that was lost is asked again under the same name, and gets the same answer for nothing

    @property
    @abstractmethod
    def sensitivity(self) -> float: ...

    @property
    def steps(self) -> int:
        """How often the site sums and adds noise. Above 1, each step depends on the last one's own noise."""
        return 1

    def after(self, noisy: Floats, so_far: Floats) -> tuple[Self, Floats]:
        """Return the next step's request, and the answer up to here. This sees only what has noise."""
        return self, noisy

    def sharers(self, members: int) -> int:
        """Return how many sites share the noise. `members` is the size of the masked sum's group, or 1."""
        return min(self.honest, members) if self.steps == 1 else 1

    def question_to(self, group: Sequence[str]) -> str:
        """Return a digest of this request to these sites."""
        return hashlib.sha256(b"\0".join([*self.pack(), *(site.encode() for site in sorted(group))])).hexdigest()

    def noise_sd(self, members: int) -> float:
        """Return what one site adds in each step."""
        return self.sensitivity * math.sqrt(self.steps / self.cost / self.sharers(members))


class NoisyGram(Noisy):
    """Σ u·u' with u = [z, y]·mix, where a row whose u'u is over `clip` is weighted down to that."""

    route = "query.noisy_gram"
    mix: Array
    clip: float = Field(gt=0, le=1e12)

    @property
    def sensitivity(self) -> float:
        return math.sqrt(2) * self.clip

    @property
    def weighting(self) -> Floats:
        """The triangle is sent times this, so that its length is the whole matrix's."""
        return upper(math.sqrt(2) + (1 - math.sqrt(2)) * np.eye(self.plan.width + 1))

    def sums(self) -> dict[str, Sum]:
        return {"gram": Sum("a Gram matrix of clipped rows, with noise", (upper_size(self.plan.width + 1),))}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mix.shape != (self.plan.width + 1,) * 2:
            raise ValueError("the mix does not fit the design")
        return self


class NoisyGradient(Noisy):
    """Each row's gradient times `mix`, clipped to length `clip`, and then a count for the local steps."""

    route = "train.noisy_gradient"
    loss: SentLoss
    coefficients: Array
    mix: Array
    clip: float = Field(gt=0, le=1e60)
    epochs: int = Field(default=1, ge=1, le=1000)
    step: float = Field(default=1.0, gt=0)
    mu: float = Field(default=0.0, ge=0)

    COUNT: ClassVar[float] = 0.5  # a row's entry in the count, as a share of `clip`

    @property
    def sensitivity(self) -> float:
        return 2 * self.clip

    @property
    def steps(self) -> int:
        return self.epochs

    def after(self, noisy: Floats, so_far: Floats) -> tuple[Self, Floats]:
        """Take a local step of FedProx on the whole table. The answer is the move, times the rows over the step."""
        rows = max(noisy[-1] / (self.COUNT * self.clip), 3 * self.noise_sd(1) / self.clip)
        move = noisy[:-1] - self.step * self.mu * so_far[:-1]
        following = self.but(coefficients=self.coefficients - self.step * self.mix @ move / rows)
        return following, so_far + np.append(move, noisy[-1] / self.epochs)

    def sums(self) -> dict[str, Sum]:
        each = "a total of clipped gradients and a count, with noise"
        return {"gradient": Sum(each, (self.plan.width,)), "count": Sum(each)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mix.shape != (self.plan.width,) * 2 or self.coefficients.shape != (self.plan.width,):
            raise ValueError("the weights do not fit the design")
        return self


class NoisyTally(Noisy):
    """By group: a count, the counts of each level, and for each number a histogram, Σx and Σ(2x² − 1), with x in ±1."""

    route = "query.noisy_tally"

    @cached_property
    def layout(self) -> Describing:
        return Describing(plan=self.plan)

    @property
    def sensitivity(self) -> float:
        """A changed row moves a count or a histogram by √2, and a number's two sums by 2.5, at most."""
        numbers = len(self.layout.numbers)
        return math.sqrt(2 + 2 * (len(self.layout.variables) - numbers) + 8.25 * numbers)

    def sums(self) -> dict[str, Sum]:
        layout = self.layout
        each = "counts and clipped sums by group, with noise"
        groups = len(layout.groups) or 1
        widths = {
            name: len(layout.levels(name)) - 1 if name not in layout.numbers else BINS + 2 for name in layout.variables
        }
        return {"rows": Sum(each, (groups,))} | {
            f"of {name}": Sum(each, (groups, width)) for name, width in widths.items()
        }
