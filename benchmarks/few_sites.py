"""how often 95% intervals hold the mean of a slope that varies between four sites, in 1,000 consortia of each kind"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

import silofit

CONSORTIA = 1000
SIZES = (60, 100, 150, 250)
SLOPE = 1.0


def consortium(seed, between, yes_or_no=False):
    """`between` is the sd of the sites' slopes. A site's own estimate has an error of about 0.1."""
    random = np.random.default_rng(seed)
    sites = {}
    for place, rows in enumerate(SIZES):
        x = random.normal(size=rows * (4 if yes_or_no else 1))
        eta = random.normal(0, 0.5) + random.normal(SLOPE, between) * x
        y = 1 * (random.logistic(size=len(x)) < eta) if yes_or_no else random.normal(eta)
        sites[f"site{place}"] = pd.DataFrame({"x": x, "y": y})
    return sites


def mixed(seed, between):
    return silofit.fit(consortium(seed, between), formula="y ~ x + (1 + x | site)", strategy="exact").table().loc["x"]


def mixed_logistic(seed, between):
    sites = consortium(seed, between, yes_or_no=True)
    return silofit.fit(sites, formula="y ~ x + (1 + x | site)", family="binomial", strategy="exact").table().loc["x"]


def meta_analysis(seed, between):
    model = silofit.fit(consortium(seed, between), formula="y ~ x", by_site=True, strategy="exact")
    line = model.heterogeneity["x"].line("x")
    return {"conf.low": line.low, "conf.high": line.high}


def covers(method, between, seed):
    line = method(seed, between)
    return line["conf.low"] < SLOPE < line["conf.high"]


def main(consortia=CONSORTIA, workers=2):
    spreads = (0.0, 0.1, 0.3, 1.0)
    print("| Method | " + " | ".join(f"sd between sites {each}" for each in spreads) + " |")
    with ProcessPoolExecutor(workers) as pool:
        for method in (mixed, meta_analysis, mixed_logistic):
            shares = (np.mean(list(pool.map(partial(covers, method, each), range(consortia)))) for each in spreads)
            print(f"| {method.__name__} | " + " | ".join(f"{share:.1%}" for share in shares) + " |", flush=True)
