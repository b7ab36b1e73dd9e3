"""Rows whose features are missing at random, the more often the higher the outcome."""

import numpy as np
import pandas as pd

import silofit

TRUTH = {"x": 1.0, "z": 0.5, "group=b": 1.0}


def with_gaps(seed, rows=300, sites=2):
    random = np.random.default_rng(seed)
    z, b = random.normal(size=rows), random.random(rows) < 0.5
    x = random.normal(0.5 * z + 0.4 * b)
    y = random.normal(x + 0.5 * z + b)
    gone = random.random((2, rows)) < [[0.8], [0.4]] / (1 + np.exp(-1.5 * (y - 1)))
    table = pd.DataFrame(
        {"x": np.where(gone[0], np.nan, x), "z": z, "group": np.where(gone[1], None, np.where(b, "b", "a")), "y": y}
    )
    return {f"site{index}": table[index::sites] for index in range(sites)}


def coverage(seeds, sites=1, **job):
    """The share of the 95% intervals that hold the truth, and the mean estimate, for each coefficient."""
    tables = [
        silofit.fit(with_gaps(seed, sites=sites), "y", strategy="exact", seed=seed, **job).table().loc[list(TRUTH)]
        for seed in seeds
    ]
    truth = pd.Series(TRUTH)
    return sum((t["conf.low"] < truth) & (truth < t["conf.high"]) for t in tables) / len(tables), sum(
        t.estimate for t in tables
    ) / len(tables)
