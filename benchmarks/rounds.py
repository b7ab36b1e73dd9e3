"""a FedAvg round over gRPC at 16 sites, beside Flower's start_server with the same local work"""

import logging
import socket
import statistics
import sys

import flwr
import numpy as np

from benchmarks.federations import JOB, module_command, plain_round, running, site_files
from benchmarks.measure import Clock, report
from silofit_client.training.descent import Descent, train
from silofit_common.design.block import Block
from silofit_common.likelihoods.residuals import Squared
from silofit_common.maths.penalty import Penalty

ROUNDS, LOSS = 150, Squared()


class FlowerSite(flwr.client.NumPyClient):
    def __init__(self, path):
        values = np.loadtxt(path, delimiter=",", skiprows=1)
        self.design, self.random = (
            Block(np.column_stack([np.ones(len(values)), values[:, :-1]]), values[:, -1]),
            np.random.default_rng(0),
        )

    def fit(self, parameters, config):
        zeros, loss = np.zeros(21), float(np.mean(self.design.residuals(parameters[0]) ** 2))
        weights, _ = train(
            "numpy",
            self.design,
            Descent(loss=LOSS, step=JOB["lr"], batch_size=32, penalty=Penalty(zeros, zeros), anchor=parameters[0]),
            1,
            self.random,
        )
        return [weights], len(self.design), {"loss": loss}


def flower_round(paths):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    clock = Clock()
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=len(paths),
        min_available_clients=len(paths),
        initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(21)]),
        evaluate_fn=lambda number, *_: clock.round(number, ROUNDS, 0),
    )
    with running(module_command("rounds", address, path) for path in paths):
        flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(ROUNDS), strategy=strategy)
    return clock.median_round()


def main():
    logging.getLogger("flwr").setLevel(logging.ERROR)  # its log lines would slow it
    with site_files(16) as paths:
        ours, theirs = zip(*((plain_round(paths, ROUNDS), flower_round(paths)) for _ in range(3)), strict=True)
    report("silofit", statistics.median(ours), "Flower", statistics.median(theirs), at_most=0.5)


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    flwr.client.start_client(server_address=sys.argv[1], client=FlowerSite(sys.argv[2]).to_client(), insecure=True)
