"""Training by rounds. Start with fedavg.py and fedprox.py, which are Flower strategies.

A new one is a class here, a line in BUILT_IN, and a line in the spec's STRATEGIES.
"""

from silofit_server.rounds.fedavg import FedAvg
from silofit_server.rounds.fedopt import FedAdam, FedAvgM, FedYogi
from silofit_server.rounds.fedprox import FedProx
from silofit_server.rounds.fedsgd import FedSGD
from silofit_server.rounds.fedsvrg import FedSVRG
from silofit_server.rounds.scaffold import Scaffold
from silofit_server.rounds.strategy import RoundStrategy

BUILT_IN: dict[str, type[RoundStrategy]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedsgd": FedSGD,
    "fedsvrg": FedSVRG,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "scaffold": Scaffold,
}
