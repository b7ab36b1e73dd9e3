"""The losses. A new one is a subclass of `Loss` and a line here, or a call to `LOSSES.register` on both sides."""

from typing import TYPE_CHECKING

from silofit_common.registry import Registry

if TYPE_CHECKING:
    from silofit_common.losses.loss import Loss

LOSSES: "Registry[type[Loss]]" = Registry(
    mse="silofit_common.losses.mse:Squared",
    huber="silofit_common.losses.huber:Huber",
    mae="silofit_common.losses.mae:Absolute",
)
