"""how far the slopes are from the pooled fit's after 100 rounds at the defaults"""

from functools import cache

import numpy as np
import pandas as pd

import silofit
from silofit.compare.generate import linear, synthetic
from silofit.compare.shifts import parse_shifts
from silofit.launch.local import launch_model
from silofit.launch.order import Launch
from silofit_client.tables.reading import Source
from silofit_common.spec.job import make_job
from support import oracles
from support.tables import REAL_SETS, real_set, weights

SEEDS = range(3)
SYNTHETIC = [(0, 30), (0.5, 30), (1, 30), (1, 100)]  # α and β, and the number of sites
OTHERS = ("FedAvgM", "FedAdam", "FedYogi", "SCAFFOLD", "FedSVRG", "FedSGD")


@cache
def generated(spread, sites, seed):
    return of_shards(synthetic(spread, spread, seed, sites))


def of_shards(shards):
    sources = {f"s{place:03}": Source(each) for place, each in enumerate(shards.tables)}
    whole = pd.concat(map(pd.DataFrame, shards.tables))

    def fit(stragglers=0.0, **job):
        return silofit.Model(
            launch_model(sources, make_job(target="y", **job), Launch(runtime="inline", stragglers=stragglers))
        )

    return fit, whole.drop(columns="y"), whole.y.to_numpy()


def real(name):
    data = real_set(name)
    return data.fit, *data.pooled()


def distance(data, **job):
    fit, terms, target = data
    model = fit(backend="numba", **job)
    best = oracles.huber(terms, target, model.delta) if model.delta else oracles.least_squares(terms, target)
    return np.linalg.norm((weights(model, terms) - best)[1:] * terms.std()) / np.linalg.norm(best[1:] * terms.std())


def line(name, draws, fractions):
    """A cell has the worse of FedAvg and FedProx, for each draw of the data."""
    cells = []
    for loss in ("mse", "huber"):
        for fraction in (1, 1 / 3, 0.1):
            job = {"loss": loss, "fraction": fraction + 1e-9 * (fraction < 1)}
            worse = (max(distance(data, strategy=each, **job) for each in ("fedavg", "fedprox")) for data in draws)
            cells.append(", ".join(f"{100 * each:.2f}" for each in worse) if fraction in fractions else "")
    cells += [f"{100 * max(distance(data, strategy=each.lower()) for data in draws):.2f}" for each in OTHERS]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(seeds=SEEDS):
    headings = [f"{loss}, C = {fraction}" for loss in ("MSE", "Huber") for fraction in ("1", "1/3", "0.1")]
    print(f"| Data, in percent | {' | '.join([*headings, *OTHERS])} |")
    for spread, sites in SYNTHETIC:
        draws = [generated(spread, sites, seed) for seed in seeds]
        line(f"synthetic({spread}, {spread}), {sites} sites", draws, (1, 1 / 3, 0.1))
    for name in REAL_SETS:
        line(name, [real(name)], (1, 1 / 3))
    few_of_many(seeds)


def few_of_many(seeds):
    """FedAvg where a round hears few of the sites."""

    def show(name, draws, **job):
        print(f"| {name} | {', '.join(f'{100 * distance(data, **job):.1f}' for data in draws)} |", flush=True)

    for name, shifts in (("equal", []), ("shifted", ["covariate:2", "concept-shift", "size"])):
        draws = (of_shards(linear(1000, parse_shifts(shifts), seed, rows=50_000)) for seed in seeds)
        show(f"1,000 {name} sites, C = 0.01", draws, fraction=0.01)
    draws = [generated(1, 30, seed) for seed in seeds]
    show("synthetic(1, 1), C = 1/3, 90% stragglers", draws, fraction=0.34, stragglers=0.9)
    show("synthetic(1, 1), C = 1/3, availability 0.3", draws, fraction=0.34, availability=0.3)
