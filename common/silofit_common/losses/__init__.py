"""The losses. A new one is a subclass of `Loss` and a line here, or a call to `LOSSES.register` on both sides."""

from typing import TYPE_CHECKING

from silofit_common.registry import Registry

if TYPE_CHECKING:
    from silofit_common.losses.loss import Loss

_FAMILIES = {
    "binomial-logit": "Logistic",
    "binomial-probit": "Probit",
    "binomial-log": "LogBinomial",
    "poisson-log": "Poisson",
    "poisson-identity": "AdditivePoisson",
    "gamma-inverse": "Gamma",
    "gamma-log": "LogGamma",
    "gamma-identity": "AdditiveGamma",
    "gaussian-log": "LogGaussian",
    "gaussian-inverse": "InverseGaussian",
}
LOSSES: "Registry[type[Loss]]" = Registry(
    mse="silofit_common.losses.mse:Squared",
    huber="silofit_common.losses.huber:Huber",
    mae="silofit_common.losses.mae:Absolute",
    quantile="silofit_common.losses.quantile:Quantile",
    **{name: f"silofit_common.losses.{name.partition('-')[0]}:{kind}" for name, kind in _FAMILIES.items()},
)


def links_of(family: str) -> list[str]:
    """The default first."""
    own = [name.partition("-")[2] for name in LOSSES if name.startswith(f"{family}-")]
    return ["identity"] * (family == "gaussian") + own


def plain_losses() -> list[str]:
    """Those that --loss names. The others are chosen by --family and --link."""
    return [name for name in LOSSES if "-" not in name]
