"""A likelihood: what an exact fit minimises over a site's rows, with its derivatives.

Its parameters are the design's coefficients, and then any `extra` ones of its own. Every method takes them all in one
vector. Values are totals of minus the log-likelihood, up to a constant, with each row counted by its weight.
"""

import math
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.bands import Bands
from silofit_common.design.block import Block, gram_with
from silofit_common.design.plan import Plan
from silofit_common.likelihoods import LIKELIHOODS
from silofit_common.likelihoods.loss import Loss, SentLoss
from silofit_common.maths.newton import Expansion
from silofit_common.packet import Packet, sent_by_kind


class Likelihood(Packet):
    kind: ClassVar[str]  # its name in LIKELIHOODS
    options: ClassVar[dict[str, str]] = {}  # the job options that only it reads, and the field that each sets
    needs_exact_fit: ClassVar[bool] = True  # training by rounds and noise take only a loss of one row
    has_baseline: ClassVar[bool] = False  # a hazard or thresholds take the place of the intercept
    compares_within_sites: ClassVar[bool] = False  # so it says nothing of a term that is constant in each
    needs_every_row: ClassVar[bool] = False  # in one block, so a site cannot work through its table in parts
    convex: ClassVar[bool] = True
    unbounded_note: ClassVar[str] = "A parameter has no finite estimate."  # said if an extra one runs off to infinity

    @abstractmethod
    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        """Return the value, gradient and Hessian over these rows. With `expected`, the Hessian is the information."""

    @abstractmethod
    def scores(self, block: Block, parameters: Floats) -> Floats:
        """Return each row's part of the gradient, one row each. Robust standard errors come from these."""

    @abstractmethod
    def row_loss(self, **extra: float) -> Loss:
        """Return the loss of one row, at these values of the extra parameters, or else at their starting ones.

        It says how to predict from the coefficients, and gives the deviance and the residuals.
        """

    @property
    def extra(self) -> tuple[str, ...]:
        """The names of its own parameters. Unless they are a baseline, they become keys of model.json."""
        return ()

    @property
    def bands_of_time(self) -> Bands | None:
        """The bands of follow-up, if its sums show each by itself."""
        return None

    def check_fits(self, plan: Plan) -> None:
        """Raise ValueError if it would sum more of this plan's rows than the guards are told of."""

    def baseline(self, block: Block, parameters: Floats) -> Floats | float:
        """Return what a baseline hazard adds to each row's η, so that `loss_at` gives the row's likelihood."""
        return 0.0

    def to_baseline(self) -> Floats:
        """Return the matrix that turns the intercept and the extra parameters into a model's `baseline`.

        It has no rows if there is none, or if each site keeps its own.
        """
        return np.zeros((0, 1 + len(self.extra)))

    def start(self) -> Floats:
        """Return the extra parameters from which a search begins."""
        return np.zeros(len(self.extra))

    def natural(self, extra: Floats) -> Floats:
        """Return the extra parameters as users know them. A search may use another scale, such as the logarithm."""
        return extra

    def parameter_count(self, width: int) -> int:
        return width + len(self.extra)

    def split(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return the coefficients, and the extra parameters."""
        count = len(parameters) - len(self.extra)
        return parameters[:count], parameters[count:]

    def loss_at(self, parameters: Floats) -> Loss:
        values = self.natural(self.split(parameters)[1]).tolist()
        return self.row_loss(**dict(zip(self.extra, values, strict=True)))

    def row_information(self, block: Block, parameters: Floats) -> Floats:
        """Return how much each row counts in the Hessian. The guards look at this, and so does HC3."""
        eta = block.eta(self.split(parameters)[0]) + self.baseline(block, parameters)
        return block.weigh(self.loss_at(parameters).information(block.y, eta))

    def in_the_log(self) -> dict[str, Any]:
        return self.row_loss().in_the_log()


class SumOfLosses(Likelihood):
    """Any loss of one row, as a likelihood."""

    kind = "loss"
    needs_exact_fit = False
    loss: SentLoss

    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        loss = self.loss
        coefficients = self.split(parameters)[0]
        eta = block.eta(coefficients)
        curvature = loss.information if expected or not loss.convex else loss.curvature
        if coefficients.ndim > 1:
            hessian = loss.broad_hessian(block, coefficients)
        else:
            hessian = gram_with(block.z, block.weigh(curvature(block.y, eta)))
        return Expansion(
            value=block.weigh(loss.value(block.y, eta)).sum(),
            gradient=block.totals_with(loss.gradient(block.y, eta)).ravel(),
            hessian=hessian,
        )

    def parameter_count(self, width: int) -> int:
        return math.prod(self.loss.shape_of(width))

    def split(self, parameters: Floats) -> tuple[Floats, Floats]:
        return parameters.reshape(self.loss.shape_of(-1)), parameters[:0]

    def scores(self, block: Block, parameters: Floats) -> Floats:
        return np.asarray(block.z * block.weigh(self.loss.gradient(block.y, block.eta(parameters)))[:, None])

    def row_loss(self, **extra: float) -> Loss:
        return self.loss


SentLikelihood = Annotated[Likelihood, *sent_by_kind(Likelihood, LIKELIHOODS, "likelihood")]


def with_identity(matrix: Floats, extra: int) -> Floats:
    """Return a map of the coefficients, extended so that it leaves the extra parameters as they are."""
    rows, columns = matrix.shape
    return np.block([[matrix, np.zeros((rows, extra))], [np.zeros((extra, columns)), np.eye(extra)]])


def profile_matrix(information: Floats, width: int) -> Floats:
    """Return P such that P·score is the coefficients' score once the extra parameters are estimated too.

    Their information is then P·information·P'.
    """
    explained = information[:width, width:] @ np.linalg.pinv(information[width:, width:], 1e-8, hermitian=True)
    return np.hstack([np.eye(width), -explained])
