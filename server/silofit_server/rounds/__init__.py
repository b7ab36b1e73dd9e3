"""Training by rounds. A new strategy is a class here, a line in ALGORITHMS, and a line in the spec's STRATEGIES."""

from silofit_server.rounds.algorithm import Algorithm
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.rounds.fedopt import FedAdam, FedAvgM, FedYogi
from silofit_server.rounds.fedprox import FedProx
from silofit_server.rounds.fedsgd import FedSGD
from silofit_server.rounds.fedsvrg import FedSVRG
from silofit_server.rounds.scaffold import Scaffold

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedsgd": FedSGD,
    "fedsvrg": FedSVRG,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "scaffold": Scaffold,
}
