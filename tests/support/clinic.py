"""Four clinics with outcomes of every family. R's figures are for `pooled_clinics().to_csv()`, read as `d`."""

from functools import cache

import numpy as np
import pandas as pd

import silofit
from silofit_client.gate.policy import Policy
from support.wiring import Wiring


@cache
def pooled_clinics(rows=800):
    random = np.random.default_rng(11)
    site = random.choice(4, rows, p=[0.3, 0.3, 0.2, 0.2])
    table = pd.DataFrame(
        {
            "site": np.array(list("abcd"))[site],
            "age": random.normal(50 + 3 * site, 11).round(1),
            "bmi": random.lognormal(3.25, 0.15, rows).round(2),
            "sex": random.choice(["f", "m"], rows),
            "ward": random.choice(["east", "north", "west"], rows),
            "educ": random.integers(1, 5, rows),
            "years": random.uniform(0.5, 4, rows).round(2),
            "w": random.uniform(0.5, 3, rows).round(2),
            "home": 1000 * site + random.integers(0, 25, rows),
        }
    )
    table["unit"] = np.where((site == 3) & (random.random(rows) < 0.5), "icu", random.choice(["day", "night"], rows))
    table["plan"] = np.where(table.ward == "west", "basic", random.choice(["basic", "full"], rows))
    age, male = (table.age - 54) / 11, table.sex == "m"
    eta = 0.5 * age + 0.15 * age**2 + 0.4 * male - 0.3 * age * male + 0.3 * (table.ward == "west") + 0.1 * site
    table["cost"] = random.gamma(6, np.exp(3 + 0.4 * eta) / 6).round(3)
    table["died"] = (random.random(rows) < 1 / (1 + np.exp(1.2 - eta))).astype(int)
    table["visits"] = random.poisson(table.years * np.exp(0.6 * eta))
    return table


def clinics(table=None):
    table = pooled_clinics() if table is None else table
    return {name: rows.drop(columns="site") for name, rows in table.groupby("site")}


def fit_clinics(formula, table=None, policy=None, **job):
    """Exact and masked, and by default under the standard policy."""
    wiring = Wiring(clinics(table), policy or Policy())
    return silofit.Model(wiring.fit(**{"target": None, "formula": formula, "strategy": "exact", "secure": "on"} | job))


def estimates(model):
    rows = [row for row in model.coefficient_lines() if row.estimate]
    return [row.estimate for row in rows], [row.error for row in rows]
