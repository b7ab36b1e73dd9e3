"""Generated sites, and the public data sets. A test of a public set skips when the set is absent."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("SILOFIT_DATA", ROOT.parent / "shared" / "data"))


def make_sites(count=4, rows=120, seed=0, noise=1.0):
    """Sites that differ in size, in their features and in their intercept."""
    random, sites = np.random.default_rng(seed), {}
    for index in range(count):
        size = rows + 17 * index
        table = pd.DataFrame(
            {
                "age": random.normal(50 + 3 * index, 10, size),
                "dose": random.gamma(2 + index, 1.5, size),
                "ward": random.choice(["east", "north", "west"], size),
            }
        )
        signal = 4 + 0.3 * table.age - 1.5 * table.dose + 2 * (table.ward == "west") + 0.3 * index
        sites[f"site{index}"] = table.assign(y=signal + noise * random.standard_t(5, size))
    return sites


def write_sites(folder, sites):
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in sites.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    return [folder / f"{name}.csv" for name in sites]


def pooled(sites, target="y", categorical=()):
    """The pooled terms and target, built by pandas."""
    table = pd.concat(sites.values(), ignore_index=True).dropna()
    for name in categorical:
        table[name] = table[name].astype(int).astype("category")
    return pd.get_dummies(table.drop(columns=target), prefix_sep="=", drop_first=True, dtype=float), table[target]


def weights(model, terms):
    """The intercept and then the coefficients, in the order of the oracle's columns."""
    assert set(model.coefficients) == set(terms.columns)
    return np.array([model.intercept, *(model.coefficients[name] for name in terms.columns)])


def errors(model, terms):
    return np.array([model.standard_errors[name] for name in ("(intercept)", *terms.columns)])


def with_ones(terms):
    return np.column_stack([np.ones(len(terms)), terms])


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"the public data set {name} is absent; SILOFIT_DATA names its folder")
    return DATA / name


@dataclass
class RealSet:
    data: object
    target: str
    sites: dict
    options: dict = field(default_factory=dict)

    def fit(self, **options):
        import silofit

        return silofit.fit(self.data, self.target, **self.options | options)

    def pooled(self):
        return pooled(self.sites, self.target, self.options.get("categorical", ()))


def _split(path, target, site_column, features=None):
    table = pd.read_csv(path)
    columns = [*features, target] if features else table.columns.drop(site_column)
    sites = {str(name): rows[columns] for name, rows in table.groupby(site_column)}
    return RealSet(path, target, sites, {"site_column": site_column, "features": features})


@cache
def real_set(name):
    if name == "heart":
        paths, features = sorted(data_file("heart").glob("*.csv")), ["age", "sex", "cp", "trestbps", "exang", "oldpeak"]
        sites = {path.stem: pd.read_csv(path, na_values="?")[[*features, "thalach"]] for path in paths}
        return RealSet(paths, "thalach", sites, {"features": features, "categorical": ["cp"]})
    if name == "wine":
        paths = sorted(data_file("wine").glob("*.csv"))
        return RealSet(paths, "quality", {path.stem: pd.read_csv(path, sep=";") for path in paths})
    if name == "penguins":
        features = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "sex"]
        return _split(ROOT / "silofit" / "data" / "penguins.csv", "body_mass_g", "island", features)
    if name == "exam":
        return _split(data_file("exam.csv"), "normexam", "school", ["standLRT", "sex", "schavg", "intake"])
    if name == "cps1988":
        return _split(data_file("cps1988.csv"), "wage", "region")
    return _split(data_file("california_housing.csv"), "median_house_value", "ocean_proximity")


REAL_SETS = ["california", "heart", "exam", "cps1988", "wine", "penguins"]
