"""A way to find the weights of a horizontal run, and what it hands back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.losses.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.whitening import Basis
from silofit_common.protocol.request import Request
from silofit_common.results.model import RandomEffects, Validation
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey


@dataclass(frozen=True, kw_only=True)
class Fit:
    plan: Plan
    weights: Floats
    loss: Loss  # at its final scale
    spread: float  # roughly the size of a residual
    participation: dict[str, int]
    rows: int = 0
    rounds: int = 1
    quorum: int | None = None  # the fewest sites that may evaluate it; None is all
    basis: Basis | None = None  # set by exact fits with no penalty
    validation: Validation | None = None
    runaway: Floats | None = None  # under separation, the direction in which the likelihood keeps rising
    gap: Floats | None = None  # of a quantile: the change in the weights for each unit of its share
    random: RandomEffects | None = None
    variance: float = 1.0  # of the residuals, beside random effects
    penalty: Penalty | None = None  # on these weights, where they may fall short of the optimum


class Method(ABC):
    @abstractmethod
    def asks(self, plan: Plan) -> list[Request]:
        """One request of each kind that `fit` makes."""

    @abstractmethod
    def fit(self, session: Session, survey: Survey) -> Fit: ...
