"""Generated sites and real data sets. Most come with the test dependencies; SILOFIT_DATA names a folder of more."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from sklearn.datasets import load_diabetes

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ["SILOFIT_DATA"]) if "SILOFIT_DATA" in os.environ else None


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
    table = path if isinstance(path, pd.DataFrame) else pd.read_csv(path)
    columns = [*features, target] if features else table.columns.drop(site_column)
    sites = {str(name): rows[columns] for name, rows in table.groupby(site_column)}
    return RealSet(path, target, sites, {"site_column": site_column, "features": features})


def shipped(name):
    return getattr(sm.datasets, name).load_pandas().data


def _randhie():
    """RAND's health insurance experiment, with a site for each rate of coinsurance."""
    table = shipped("randhie")
    return table, "mdvis", table.lncoins.round(1)


def _fair():
    table = shipped("fair")
    return table, "rate_marriage", table.occupation


def _anes96():
    table = shipped("anes96").drop(columns="logpopul")
    return table, "selfLR", table.educ


def _diabetes():
    table = load_diabetes(as_frame=True, scaled=False).frame
    return table, "target", table.age // 20


SHIPPED = {"randhie": _randhie, "fair": _fair, "anes96": _anes96, "diabetes": _diabetes}


@cache
def real_set(name):
    if name in SHIPPED:
        table, target, site = SHIPPED[name]()
        return _split(table.drop(columns=site.name).assign(site=site.to_numpy()), target, "site")
    if name == "heart":
        paths, features = sorted((DATA / "heart").glob("*.csv")), ["age", "sex", "cp", "trestbps", "exang", "oldpeak"]
        sites = {path.stem: pd.read_csv(path, na_values="?")[[*features, "thalach"]] for path in paths}
        return RealSet(paths, "thalach", sites, {"features": features, "categorical": ["cp"]})
    if name == "wine":
        paths = sorted((DATA / "wine").glob("*.csv"))
        return RealSet(paths, "quality", {path.stem: pd.read_csv(path, sep=";") for path in paths})
    if name == "penguins":
        features = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "sex"]
        return _split(ROOT / "silofit" / "data" / "penguins.csv", "body_mass_g", "island", features)
    if name == "exam":
        return _split(DATA / "exam.csv", "normexam", "school", ["standLRT", "sex", "schavg", "intake"])
    if name == "cps1988":
        return _split(DATA / "cps1988.csv", "wage", "region")
    return _split(DATA / "california_housing.csv", "median_house_value", "ocean_proximity")


REAL_SETS = [*SHIPPED, "penguins", *(["california", "heart", "exam", "cps1988", "wine"] if DATA else [])]


def among(*names):
    """Those of these sets that are at hand."""
    return [name for name in names if name in REAL_SETS]
