"""Jobs with noise."""

import numpy as np
import pandas as pd

import silofit
from support.tables import with_ones


def declared(sites, target, categorical=()):
    """Bounds and levels as an analyst might give them: here, the pooled extremes."""
    table = pd.concat(sites.values()).dropna()
    words = [name for name in table if name in categorical or not pd.api.types.is_numeric_dtype(table[name])]
    bounds = {name: (table[name].min(), table[name].max()) for name in table if name not in words}
    return {"bounds": bounds, "levels": {name: sorted(table[name].unique()) for name in words}}


def excess_mse(real, seeds, **job):
    """The median over runs, as a share of the pooled fit's."""
    table, options = (
        pd.concat(real.sites.values()).dropna(),
        declared(real.sites, real.target, real.options.get("categorical", ())),
    )
    terms, y = real.pooled()
    best = np.mean((y - with_ones(terms) @ np.linalg.lstsq(with_ones(terms), y)[0]) ** 2)
    models = (
        silofit.fit(real.sites, real.target, **{"strategy": "exact", "epsilon": 1} | options | job)
        for _ in range(seeds)
    )
    return np.median([np.mean((each.predict(table) - table[real.target]) ** 2) for each in models]) / best - 1


def seeded_sampler(seed):
    """In place of OpenDP's, which takes no seed. It is for tests that count how often something happens."""
    random = np.random.default_rng(seed)
    return lambda: lambda values, sensitivity, sd: random.normal(values, sd)


def normal_sites(seed, rows, count=3):
    random = np.random.default_rng(seed)
    a, group = random.normal(50, 10, rows), random.random(rows) < 0.4
    b = random.normal(0.05 * a, 1)
    table = pd.DataFrame(
        {"a": a, "b": b, "group": np.where(group, "y", "n"), "y": random.normal(2 + 0.1 * a - 0.5 * b + group, 2)}
    )
    return {f"site{index}": table[index::count] for index in range(count)}


PUBLIC = {"bounds": {"a": (0, 100), "b": (-5, 10), "y": (-10, 25)}, "levels": {"group": ["n", "y"]}}
TRUE = {"(intercept)": 2, "a": 0.1, "b": -0.5, "group=y": 1}
