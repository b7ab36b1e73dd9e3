"""how far the slopes are from the pooled fit's after 100 rounds at the defaults, on real data sets"""

import numpy as np

from support import oracles
from support.tables import REAL_SETS, real_set, weights

RUNS = {
    "FedAvg": {},
    "FedAvg, C = 0.5": {"fraction": 0.5},
    "FedAvg, Huber": {"loss": "huber"},
    "FedProx, C = 0.5": {"strategy": "fedprox", "fraction": 0.5},
    **{
        name: {"strategy": name.lower()}
        for name in ("FedProx", "FedAvgM", "FedAdam", "FedYogi", "SCAFFOLD", "FedSVRG", "FedSGD")
    },
}


def main():
    print(f"| Data | {' | '.join(RUNS)} |")
    for name in REAL_SETS:
        data, cells = real_set(name), []
        terms, target = data.pooled()
        for job in RUNS.values():
            model = data.fit(backend="numba", **job)
            best = oracles.huber(terms, target, model.delta) if model.delta else oracles.least_squares(terms, target)
            distance = np.linalg.norm((weights(model, terms) - best)[1:] * terms.std()) / np.linalg.norm(
                best[1:] * terms.std()
            )
            cells.append(f"{distance:.2%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
