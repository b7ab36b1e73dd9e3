"""The strategies that train by rounds, with the options that each reads besides those that they all do."""

from typing import NamedTuple


class Strategy(NamedTuple):
    title: str
    options: tuple[str, ...]
    needs_plain_sums: bool = False  # so the sites' updates cannot be combined by a median
    takes_noise: bool = False


_LOCAL_TRAINING = ("local_epochs", "batch_size", "backend", "local")
_SERVER_STEP = (*_LOCAL_TRAINING, "server_lr", "momentum")

STRATEGIES = {
    "fedavg": Strategy("FedAvg", _LOCAL_TRAINING, takes_noise=True),
    "fedprox": Strategy("FedProx", (*_LOCAL_TRAINING, "mu"), takes_noise=True),
    "fedsgd": Strategy("FedSGD", (), takes_noise=True),
    "fedsvrg": Strategy("FedSVRG", _LOCAL_TRAINING, needs_plain_sums=True),
    "fedavgm": Strategy("FedAvgM", _SERVER_STEP),
    "fedadam": Strategy("FedAdam", _SERVER_STEP),
    "fedyogi": Strategy("FedYogi", _SERVER_STEP),
    "scaffold": Strategy("SCAFFOLD", (*_LOCAL_TRAINING, "server_lr"), needs_plain_sums=True),
}
EXACT = "exact"
# A Flower strategy of the user's own is named as FILE.py:NAME or MODULE:NAME. A site knows it only as this.
OWN = "custom"
_OWN_STRATEGY = Strategy("Flower strategy", (*_LOCAL_TRAINING, "mu"))
# Flower's strategies that use the sites' replies only through their weighted mean, so a masked total serves them.
FLOWERS_MEANS = ("FedAvg", "FedProx", "FedAvgM", "FedAdagrad", "FedAdam", "FedYogi")
# What --local is at a server: each site has its own rule, which the server cannot name.
SITES_OWN_RULE = "sites"


def is_own(name: str) -> bool:
    return ":" in name


def is_stock_mean(name: str) -> bool:
    """Return whether it names one of Flower's own strategies that only take a mean, and so holds nobody's own code."""
    module, _, class_name = name.rpartition(":")
    return module == "flwr.serverapp.strategy" and class_name in FLOWERS_MEANS


def strategy_named(name: str) -> Strategy:
    return STRATEGIES.get(name, _OWN_STRATEGY)


def strategy_title(name: str) -> str:
    return "Exact" if name == EXACT else strategy_named(name).title
