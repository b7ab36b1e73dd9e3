"""imputed slopes against the truth: 300 tables of each kind, a third of one feature missing, 10 imputations"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

import silofit

TABLES = 300
IMPUTATIONS = 10
SPLINE = "ns(x, knots=c(-0.5, 0.5), Boundary.knots=c(-2, 2))"


def expit(eta):
    return 1 / (1 + np.exp(-eta))


def with_gaps(random, table, column):
    """The higher the outcome, the likelier a gap, so the complete rows alone would mislead."""
    return table.assign(**{column: table[column].mask(random.random(len(table)) < 0.1 + 0.5 * table.y.rank(pct=True))})


def rare_feature(random, rows=4000):
    z = random.normal(size=rows)
    b = 1.0 * (random.random(rows) < expit(-3.05 + 0.5 * z))
    table = pd.DataFrame({"b": b, "z": z, "y": 1 * (random.random(rows) < expit(-1.5 + 2.5 * b + 0.5 * z))})
    return with_gaps(random, table, "b"), {"formula": "y ~ b + z", "family": "binomial"}, {"b": 2.5, "z": 0.5}


def stage(random, rows=5000):
    z = random.normal(size=rows)
    place = (np.outer(z, [0, 0.3, 0.6, 0.9]) - np.array([0, 0, 0.3, 1]) + random.gumbel(size=(rows, 4))).argmax(axis=1)
    y = 1 * (random.random(rows) < expit(-1.5 + np.array([0, 1.2, 1.8, 2.5])[place] + 0.5 * z))
    table = pd.DataFrame({"stage": np.array(["I", "II", "III", "IV"])[place], "z": z, "y": y})
    truth = {"stage=II": 1.2, "stage=III": 1.8, "stage=IV": 2.5, "z": 0.5}
    return with_gaps(random, table, "stage"), {"formula": "y ~ stage + z", "family": "binomial"}, truth


def interaction(random, rows=1000):
    z = random.normal(size=rows)
    x = random.normal(0.3 * z)
    table = pd.DataFrame({"x": x, "z": z, "y": random.poisson(np.exp(0.2 + 0.4 * x + 0.3 * z - 0.2 * x * z))})
    truth = {"x": 0.4, "z": 0.3, "x:z": -0.2}
    return with_gaps(random, table, "x"), {"formula": "y ~ x * z", "family": "poisson"}, truth


def gamma(random, rows=1000):
    z = random.normal(size=rows)
    x = random.normal(0.3 * z)
    table = pd.DataFrame({"x": x, "z": z, "y": random.gamma(2, np.exp(0.5 * x + 0.3 * z) / 2)})
    job = {"formula": "y ~ x + z", "family": "gamma", "link": "log"}
    return with_gaps(random, table, "x"), job, {"x": 0.5, "z": 0.3}


def spline(random, rows=1000):
    """The true curve is the spline that fits a bent line best."""
    z = random.normal(size=rows)
    x = random.normal(0.3 * z)
    grid = np.linspace(-2.5, 2.5, 201)
    curve = silofit.fit(
        pd.DataFrame({"x": grid, "y": grid + np.abs(grid + 1)}), formula=f"y ~ {SPLINE}", strategy="exact"
    )
    table = pd.DataFrame({"x": x, "z": z})
    table["y"] = random.normal(curve.predict(table) + 0.5 * z)
    return with_gaps(random, table, "x"), {"formula": f"y ~ {SPLINE} + z"}, curve.coefficients | {"z": 0.5}


CASES = {
    "A 5% yes/no feature, logistic": rare_feature,
    "A stage of four levels, logistic": stage,
    "Poisson with an interaction": interaction,
    "Gamma": gamma,
    "A spline": spline,
}


def trial(case, seed, imputations=IMPUTATIONS):
    """For each slope: its estimate over the truth, and whether its interval holds the truth."""
    table, job, truth = case(np.random.default_rng(seed))
    model = silofit.fit(table, strategy="exact", missing="impute", imputations=imputations, seed=seed, **job)
    lines, truth = model.table().loc[list(truth)], pd.Series(truth)
    return pd.DataFrame(
        {"ratio": lines.estimate / truth, "covers": truth.between(lines["conf.low"], lines["conf.high"])}
    )


def main(tables=TABLES, workers=2):
    print("| Model | Slope | Bias, ± its standard error | Coverage |")
    with ProcessPoolExecutor(workers) as pool:
        for name, case in CASES.items():
            trials = pd.concat(pool.map(partial(trial, case), range(tables)))
            for slope, each in trials.groupby(level=0, sort=False):
                bias = f"{each.ratio.mean() - 1:+.1%} ± {each.ratio.sem():.1%}"
                print(f"| {name} | {slope} | {bias} | {each.covers.mean():.1%} |", flush=True)
