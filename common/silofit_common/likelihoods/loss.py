"""What a fit minimises: a function of each row's target y and its linear predictor η = z·w."""

import math
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.design.outcome import NumericOutcome, Outcome
from silofit_common.likelihoods import LOSSES
from silofit_common.likelihoods.links import IDENTITY, Link
from silofit_common.packet import Packet, sent_by_kind


class Loss(Packet):
    """Its fields are numbers, and travel with each request.

    `gradient` is also compiled, for single numbers and with `self` as a record of the fields. So it may use NumPy's
    elementwise functions and the fields, but no other attribute.
    """

    kind: ClassVar[str]  # its name in LOSSES
    title: ClassVar[str]  # in words, for the summary
    outcome: ClassVar[type[Outcome]] = NumericOutcome
    link: ClassVar[Link] = IDENTITY
    ratio: ClassVar[str | None] = None  # what exp(coefficient) is
    options: ClassVar[dict[str, str]] = {}  # the job options that only this loss reads, and the field that each sets

    # For the solvers
    solver: ClassVar[str] = "quasi-newton"  # the server's solver for an exact fit
    of_residual: ClassVar[bool] = False  # it depends on η − y alone, so the outcome may be centred
    quadratic: ClassVar[bool] = False  # one Gram matrix gives its optimum
    smooth: ClassVar[bool] = True  # if not, it has a `smoothed` form
    convex: ClassVar[bool] = True  # if not, Newton's method takes the expected curvature
    steepest: ClassVar[float] = 1.0  # the curvature for which a step of training must be safe
    curvature_varies: ClassVar[bool] = False  # with the fit, so training by rounds measures its `broad_curvature`
    # What to tell the user if the best fit lies at the edge of the means that the family can have.
    at_the_edge: ClassVar[str] = "its fitted means reach 0. Use --link log"
    scale_per_median: ClassVar[float] = 1.0  # an automatic `scale` is this many times the median size of a residual

    # For inference
    covariance: ClassVar[str | None] = None  # the kind of its standard errors
    errors_take_weights: ClassVar[bool] = True  # those errors hold for weighted rows too
    why_no_errors: ClassVar[str] = "this loss has none"
    known_dispersion: ClassVar[bool] = False  # it is 1, and so tests use the normal distribution
    takes_clusters: ClassVar[bool] = True
    takes_random_effects: ClassVar[bool] = False
    fits_the_mean: ClassVar[bool] = True  # false for a quantile
    leak_may_be_allowed: ClassVar[bool] = False  # a policy's allow_full_batch_mae lifts the rule on `gradient_leak`
    is_squared_near_zero: ClassVar[bool] = False  # so its gradient is that of least squares, but for large residuals

    @property
    def family(self) -> "Family | None":
        """Itself, if it is a generalised linear model's, and so has a variance function and a deviance."""
        return None

    @property
    def is_a_likelihood(self) -> bool:
        """Whether it is a model of the outcome in which a row's weight depends on the fit."""
        return self.known_dispersion or self.family is not None

    def shape_of(self, width: int) -> tuple[int, ...]:
        """Return the shape of the coefficients for a design of this width. A row may have several linear predictors."""
        return (width,)

    def in_words(self) -> str:
        return self.title

    def in_the_log(self) -> dict[str, Any]:
        return {"name": self.kind, **dict(self)}

    @abstractmethod
    def value(self, y: Any, eta: Any) -> Any:
        """Return each row's loss. It is never negative."""

    @abstractmethod
    def gradient(self, y: Any, eta: Any) -> Any:
        """Return the derivative in η."""

    @abstractmethod
    def curvature(self, y: Any, eta: Any) -> Any:
        """Return the second derivative in η."""

    def information(self, y: Any, eta: Any) -> Any:
        """Return the curvature that is expected at this η."""
        return self.curvature(y, eta)

    def broad_curvature(self, y: Any, eta: Any) -> Any:
        """Return a curvature that holds for a long step, and changes smoothly with the fit."""
        return self.information(y, eta)

    @property
    def hessian_parts(self) -> int:
        """How many different weights one row has in the Hessian."""
        return 1

    def broad_hessian(self, block: Block, coefficients: Floats, part: int | None = None) -> Floats:
        """Return the Hessian of the block's total loss, with the `broad_curvature`, or one of the parts of that."""
        return gram_with(block.z, block.weigh(np.asarray(self.broad_curvature(block.y, block.eta(coefficients)))))

    def misjudgement(self, y: Any, eta: Any) -> Any:
        """Return, for an outcome of classes, a figure that is below 0 where a row's own class is the likeliest."""
        return np.abs(self.link.to_mean(eta) - y) - 0.5

    def usual_curvature(self, mean: float, size: float) -> float | None:
        """Return the mean curvature to expect of a target with this mean and sd. None if `steepest` is as good."""
        return None

    def in_torch(self, y: Any, eta: Any) -> Any:
        """Return a total over tensors, for autograd. Unless overridden, it is one whose derivative is `gradient`."""
        return eta.new_tensor(self.gradient(y.cpu().numpy(), eta.detach().cpu().numpy())) @ eta

    def start(self, mean: float) -> float:
        """Return the η from which a fit starts, given the target's pooled mean."""
        return float(self.link.to_eta(mean))

    @property
    def scale(self) -> float | None:
        """The size of residual at which the loss changes its form, if there is one."""
        return None

    def rescaled(self, scale: float) -> Self:
        return self

    def smoothed(self, width: float) -> "Loss":
        """Return a smooth loss that is within `width` of this one."""
        return self

    def steepness(self, size: float) -> float:
        """Return the size of the gradient beside that of squared error, for residuals of this size."""
        return 1.0

    def residual_size(self, mean_loss: float) -> float:
        """Return roughly how large the residuals are at this mean loss."""
        return float(mean_loss**0.5)

    def resolution(self, mean_loss: float) -> float:
        """Return the change in the fitted values against which a solver measures its steps."""
        return min(self.scale or math.inf, math.sqrt(2 * mean_loss))

    def gradient_leak(self, y: Floats, eta: Floats) -> str | None:
        """Return why two total gradients over these rows could differ by exactly one row, if they could."""
        return None


_lgamma = np.frompyfunc(math.lgamma, 1, 1)


def log_factorial(values: Floats) -> Floats:
    different, places = np.unique(values, return_inverse=True)
    return np.asarray(_lgamma(different + 1), np.float64)[places]


def x_log(x: Any, ratio: Any) -> Any:
    """Return x·log(ratio), which is 0 where x is."""
    return x * np.log(np.where(x == 0, 1.0, ratio))


class Family(Loss):
    """The loss of a generalised linear model: half the unit deviance. A subclass is a family with one link."""

    solver = "reweighting"
    curvature_varies = True
    covariance = "classical"

    @property
    def family(self) -> "Family":
        return self

    @abstractmethod
    def variance(self, mean: Any) -> tuple[Any, Any]:
        """Return V(μ) and its derivative."""

    @abstractmethod
    def half_deviance(self, y: Any, mean: Any) -> Any:
        """Return half of each row's deviance, or NaN where the family cannot have that mean."""

    @abstractmethod
    def saturated(self, y: Floats, row_weights: Floats) -> Floats:
        """Return each row's part of the log-likelihood that no fit changes."""

    def log_likelihood(self, deviance: float, saturated: float, rows: int, weight: float) -> float | None:
        """Return the log-likelihood as R works it out for its AIC, if it does."""
        return saturated - deviance / 2

    def guess(self, y: Floats, mean: float) -> Floats:
        """Return each row's μ for the first step."""
        return np.full(len(y), mean)

    def value(self, y: Any, eta: Any) -> Any:
        return np.maximum(self.half_deviance(y, self.link.to_mean(eta)), 0.0)

    def information(self, y: Any, eta: Any) -> Any:
        return self.link.slope(eta) ** 2 / np.maximum(self.variance(self.link.to_mean(eta))[0], 1e-300)

    def curvature(self, y: Any, eta: Any) -> Any:
        variance, change = self.variance(self.link.to_mean(eta))
        turn = self.link.bend(eta) - self.link.slope(eta) * change / np.maximum(variance, 1e-300)
        return self.information(y, eta) + self.gradient(y, eta) * turn

    def usual_curvature(self, mean: float, size: float) -> float:
        return float(self.information(mean, np.float64(self.start(mean))))


SentLoss = Annotated[Loss, *sent_by_kind(Loss, LOSSES, "loss")]
