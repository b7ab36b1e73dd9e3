"""how far the slopes (and in brackets the MSE) are from the pooled fit on the public data sets, by rounds"""

import numpy as np

from support import oracles
from support.tables import REAL_SETS, real_set, weights, with_ones

RUNS = [
    ("fedsgd", 100),
    ("fedavg", 10),
    ("fedavg", 100),
    ("fedprox", 100),
    ("fedsvrg", 10),
    ("fedsvrg", 50),
    ("exact", 1),
]


def main():
    print("| Data | " + " | ".join(f"{strategy}, {rounds}" for strategy, rounds in RUNS) + " |")
    for name in REAL_SETS:
        data = real_set(name)
        terms, target = data.pooled()
        design, best, cells = with_ones(terms), oracles.least_squares(terms, target), []
        for strategy, rounds in RUNS:
            ours = weights(data.fit(strategy=strategy, rounds=rounds, backend="numba"), terms)
            excess = np.mean((design @ ours - target) ** 2) / np.mean((design @ best - target) ** 2) - 1
            distance = np.linalg.norm((ours - best)[1:] * terms.std()) / np.linalg.norm(best[1:] * terms.std())
            cells.append(
                f"{distance:.0e}".replace("e-0", "e-") if distance < 1e-3 else f"{distance:.1%} ({excess:.2%})"
            )
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
