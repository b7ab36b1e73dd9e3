"""Run a Flower strategy of your own against silofit's sites: here, FedAvg with a running average."""

import tempfile
from pathlib import Path

from silofit.demo import write_islands
from silofit.flower import federation  # before flwr, because it switches off Flower's telemetry

# isort: split
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg


class Smoothed(FedAvg):
    last = None

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        [weights] = arrays.to_numpy_ndarrays()
        self.last = weights if self.last is None else 0.7 * weights + 0.3 * self.last
        return ArrayRecord([self.last]), metrics


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_islands(Path(folder))
        with federation(sorted(Path(folder).glob("*.csv")), "body_mass_g") as sites:
            strategy = Smoothed(min_train_nodes=sites.count, min_evaluate_nodes=sites.count)
            result = strategy.start(
                sites.grid, sites.arrays, num_rounds=80, train_config=sites.config, evaluate_config=sites.config
            )
            model = sites.model(result.arrays)
    print(model)
