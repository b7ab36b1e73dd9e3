"""Tables with many sites. R's figures are for each one's `to_csv()`."""

from functools import cache

import numpy as np
import pandas as pd

from support.tables import DATA, shipped


@cache
def schools():
    """Thirty sites of unequal size, with random intercepts and slopes."""
    random = np.random.default_rng(5)
    site = np.repeat(np.arange(30), random.integers(15, 70, 30))
    effects = random.multivariate_normal([0, 0], [[0.5, 0.1], [0.1, 0.12]], 30)[site]
    x, girl = random.normal(2 + 0.3 * effects[:, 0], 1).round(2), random.random(len(site)) < 0.5
    eta = -0.4 + effects[:, 0] + (0.5 + effects[:, 1]) * (x - 2) + 0.3 * girl
    columns = {
        "site": [f"s{each:02}" for each in site],
        "x": x,
        "sex": np.where(girl, "f", "m"),
        "w": random.uniform(0.5, 2, len(site)).round(2),
    }
    outcomes = {
        "y": random.normal(10 + eta).round(3),
        "passed": random.binomial(1, 1 / (1 + np.exp(-eta))),
        "days": random.poisson(np.exp(eta)),
    }
    return pd.DataFrame(columns | outcomes | {"flat": (x + np.resize([1, -1], len(site))).round(2)})


def firms():
    """Grunfeld's investment data, with a site for each firm."""
    return shipped("grunfeld").rename(columns={"firm": "site"})


def voters():
    """The 1996 American National Election Study, with a site for each band of income."""
    return shipped("anes96").rename(columns={"income": "site"})


def exam():
    return pd.read_csv(DATA / "exam.csv").rename(columns={"school": "site"})
