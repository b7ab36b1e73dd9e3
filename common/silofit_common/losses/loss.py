"""What a fit minimises: a function of each row's target y and its linear predictor η = z·w."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import PlainSerializer, PlainValidator

from silofit_common.arrays import Floats
from silofit_common.losses import LOSSES
from silofit_common.losses.links import IDENTITY, Link
from silofit_common.packet import Packet

if TYPE_CHECKING:
    from silofit_common.job import Job


class Loss(Packet):
    """Its fields are numbers, and travel with each request.

    `gradient` is also compiled, for single numbers and with `self` as a record of the fields. So it may use NumPy's
    elementwise functions and the fields, but no other attribute.
    """

    name: ClassVar[str]
    title: ClassVar[str]  # in words, for the summary
    options: ClassVar[tuple[str, ...]] = ()  # the job options that only this loss reads
    link: ClassVar[Link] = IDENTITY
    of_residual: ClassVar[bool] = False  # it depends on η − y alone, so the target may be centred
    quadratic: ClassVar[bool] = False  # one Gram matrix gives its optimum
    smooth: ClassVar[bool] = True  # if not, it has a `smoothed` form
    steepest: ClassVar[float] = 1.0  # the curvature for which a step of training must be safe
    covariance: ClassVar[str | None] = None  # the kind of its standard errors
    why_no_errors: ClassVar[str] = "this loss has none"
    scale_per_median: ClassVar[float] = 1.0  # an automatic `scale` is this many times the median size of a residual
    domain: ClassVar[Literal["any", "share", "count", "positive"]] = "any"  # of the target
    ratio: ClassVar[str | None] = None  # what exp(coefficient) is
    guarded: ClassVar[bool] = False  # it is newer than the first release, so a site's guards refuse under "warn" too

    @classmethod
    def of(cls, job: "Job") -> Self:
        return cls()

    @abstractmethod
    def value(self, y: Any, eta: Any) -> Any:
        """Each row's loss. It is never negative."""

    @abstractmethod
    def gradient(self, y: Any, eta: Any) -> Any:
        """The derivative in η."""

    @abstractmethod
    def curvature(self, y: Any, eta: Any) -> Any:
        """The second derivative in η."""

    def information(self, y: Any, eta: Any) -> Any:
        """The curvature that is expected at this η."""
        return self.curvature(y, eta)

    def usual_curvature(self, mean: float, size: float) -> float | None:
        """The mean curvature to expect of a target with this mean and sd. None if `steepest` is as good."""
        return None

    def in_torch(self, y: Any, eta: Any) -> Any:
        """A total over tensors, for autograd. Unless overridden, it is one whose derivative is `gradient`."""
        return eta.new_tensor(self.gradient(y.cpu().numpy(), eta.detach().cpu().numpy())) @ eta

    def start(self, mean: float) -> float:
        """The η from which a fit starts, given the target's pooled mean."""
        return float(self.link.to_eta(mean))

    @property
    def scale(self) -> float | None:
        """The size of residual at which the loss changes its form, if there is one."""
        return None

    def rescaled(self, scale: float) -> Self:
        return self

    def smoothed(self, width: float) -> "Loss":
        """A smooth loss that is within `width` of this one."""
        return self

    def steepness(self, size: float) -> float:
        """The size of the gradient beside that of squared error, for residuals of this size."""
        return 1.0

    def residual_size(self, mean_loss: float) -> float:
        """Roughly how large the residuals are at this mean loss."""
        return float(mean_loss**0.5)

    def resolution(self, mean_loss: float) -> float:
        """The change in the fitted values against which a solver measures its steps."""
        return min(self.scale or math.inf, math.sqrt(2 * mean_loss))

    def exposure(self, y: Floats, eta: Floats) -> str | None:
        """Why two total gradients over these rows could differ by exactly one row, if they could."""
        return None


def _take_loss(value: Any) -> Loss:
    if isinstance(value, Loss):
        return value
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in LOSSES:
        raise ValueError("names no loss that is installed here")
    return LOSSES[name].model_validate({field: each for field, each in value.items() if field != "name"})


SentLoss = Annotated[Loss, PlainValidator(_take_loss), PlainSerializer(lambda loss: {"name": loss.name} | dict(loss))]
