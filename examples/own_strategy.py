"""Run a Flower strategy of your own against silofit's sites: here, FedAvg with a step that shrinks geometrically."""

import tempfile
from pathlib import Path

from silofit.demo import write_islands
from silofit.flower import federation  # before flwr, because it switches off Flower's telemetry

# isort: split
from flwr.serverapp.strategy import FedAvg


class Annealed(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.96
        return super().configure_train(server_round, arrays, config, grid)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_islands(Path(folder))
        with federation(sorted(Path(folder).glob("*.csv")), "body_mass_g", rounds=80) as sites:
            model = sites.run(Annealed())
    print(model)
