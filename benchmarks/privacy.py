"""the MSE above the pooled fit's under differential privacy, and out/privacy.png beside Flower's own wrapper"""

import logging
import math
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from silofit.flower import federation
from silofit_common.maths.accounting import cost_of
from support.private import excess_mse
from support.tables import among, real_set, with_ones

EPSILONS = (0.1, 0.3, 1, 3, 10)


def flowers_best(real):
    """A changed row can move its site's clipped update by twice the norm, in each round."""
    table, (terms, y) = pd.concat(real.sites.values()), real.pooled()
    best = np.mean((y - with_ones(terms) @ np.linalg.lstsq(with_ones(terms), y)[0]) ** 2)
    with federation(real.sites, real.target, runtime="inline", local_epochs=1, batch_size=256) as sites:

        def excess(epsilon, rounds, norm):
            multiplier = 2 * math.sqrt(rounds / cost_of(epsilon, 1e-6))
            strategy = DifferentialPrivacyServerSideFixedClipping(
                FedAvg(fraction_evaluate=0), multiplier, norm, sites.count
            )
            model = sites.model(strategy.start(sites.grid, sites.arrays, rounds, train_config=sites.config).arrays)
            return np.mean((model.predict(table) - table[real.target]) ** 2) / best - 1

        settings = list(product((1, 3, 10), (0.003, 0.03, 0.1, 0.5)))
        return [min(np.median([excess(each, *setting) for _ in range(3)]) for setting in settings) for each in EPSILONS]


def main():
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for name in among("california", "cps1988", "wine", "exam", "randhie"):
        print(f"  {name}: {excess_mse(real_set(name), 9):.2%}", flush=True)
    real, (figure, axes) = real_set("randhie"), plt.subplots(figsize=(7, 4), layout="constrained")
    lines = {
        "silofit, exact": [excess_mse(real, 7, epsilon=each) for each in EPSILONS],
        "silofit, FedAvg": [excess_mse(real, 3, epsilon=each, strategy="fedavg", rounds=20) for each in EPSILONS],
        "Flower's wrapper around FedAvg": flowers_best(real),
    }
    for label, values in lines.items():
        print(f"  {label}: {', '.join(f'{each:.2%}' for each in values)}")
        axes.loglog(EPSILONS, 100 * np.array(values), "o-", label=label)
    axes.set(xlabel="ε, at δ = 1e-6", ylabel="MSE above the pooled fit's (%)")
    axes.set_xticks(EPSILONS, map(str, EPSILONS))
    axes.legend(frameon=False)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/privacy.png", dpi=110)
