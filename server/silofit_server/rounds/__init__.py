"""Training by rounds. A new strategy is a file here, a line in ALGORITHMS, and its name in the job's `strategy`."""

from silofit_server.rounds.algorithm import Algorithm
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.rounds.fedprox import FedProx
from silofit_server.rounds.fedsgd import FedSGD
from silofit_server.rounds.fedsvrg import FedSVRG

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedsgd": FedSGD,
    "fedsvrg": FedSVRG,
}
