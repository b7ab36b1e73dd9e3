"""The strategies. A new one is a file here, a line in STRATEGIES, and its name in the job's `strategy` option."""

from collections.abc import Callable

from silofit_server.session import Fit, Session
from silofit_server.strategies.exact import fit_exactly
from silofit_server.strategies.fedavg import FedAvg
from silofit_server.strategies.fedprox import FedProx
from silofit_server.strategies.fedsgd import FedSGD
from silofit_server.strategies.fedsvrg import FedSVRG
from silofit_server.strategies.rounds import in_rounds
from silofit_server.survey.survey import Survey

STRATEGIES: dict[str, Callable[[Session, Survey], Fit]] = {
    "fedavg": in_rounds(FedAvg),
    "fedprox": in_rounds(FedProx),
    "fedsgd": in_rounds(FedSGD),
    "fedsvrg": in_rounds(FedSVRG),
    "exact": fit_exactly,
}
