"""Patients who are followed over time. R's figures are for each table's `to_csv()`."""

from contextlib import closing
from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd

from silofit_client.gate.policy import Policy
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites
from support.wiring import Wiring


@cache
def cohort(rows=900, seed=0):
    """Times are whole days, so many are tied. One hospital has eight patients, and none of them dies."""
    random = np.random.default_rng(seed)
    site = np.append(np.full(8, 4), random.integers(0, 4, rows - 8))
    age = random.normal(60, 10, rows).round()
    treated = random.random(rows) < 0.5
    stage = random.integers(0, 3, rows)
    eta = 0.03 * (age - 60) - 0.5 * treated + 0.4 * stage + 0.1 * site
    event = np.where(site == 4, np.inf, np.ceil(500 * (random.exponential(size=rows) / np.exp(eta)) ** 0.8))
    end = random.integers(30, 900, rows)
    time = np.minimum(event, end).astype(int)
    died = 1 * (event <= end)
    return pd.DataFrame(
        {
            "site": np.array(list("abcde"))[site],
            "age": age,
            "arm": np.where(treated, "new", "control"),
            "stage": np.array(["I", "II", "III"])[stage],
            "time": time,
            "died": died,
            "entry": (time * random.random(rows) * (random.random(rows) < 0.4)).astype(int),
            "cause": died * random.choice([1, 2], rows, p=[0.7, 0.3]),
            "w": random.uniform(0.5, 3, rows).round(2),
            "family": np.arange(rows) // 3 * 10 + site,
            "grade": np.digitize(random.logistic(eta), [-1, 0.3, 1.5]) + 1,
        }
    )


@cache
def visits():
    """Two to six for each of 150 patients."""
    random = np.random.default_rng(1)
    patient = np.repeat(np.arange(150), random.integers(2, 7, 150))
    week = pd.Series(patient).groupby(patient).cumcount().to_numpy()
    effects = random.multivariate_normal([0, 0], [[1, 0.1], [0.1, 0.09]], 150)[patient]
    eta = effects[:, 0] + (0.2 + effects[:, 1]) * week + 0.5 * (patient % 2) + 0.3 * (patient % 3) - 0.8
    columns = {"site": np.array(list("abc"))[patient % 3], "patient": patient, "week": week, "treated": patient % 2}
    outcomes = {
        "score": random.normal(10 + eta).round(3),
        "well": random.binomial(1, 1 / (1 + np.exp(-eta))),
        "fits": random.poisson(np.exp(eta / 2 + 0.5)),
    }
    return pd.DataFrame(columns | outcomes)


@cache
def treated_by_choice():
    """The older and the sicker get the new drug more often. `relapsed`, `cost` and `stays` are further outcomes."""
    table = cohort(1200)[8:].drop(columns=["entry", "cause", "w", "family", "grade"]).reset_index(drop=True)
    random = np.random.default_rng(2)
    sickness = 0.04 * (table.age - 60) + 0.6 * (table.stage == "III")
    treated = random.logistic(sickness) > 0.3
    eta = sickness - 0.6 * treated + 0.2 * (table.site == "a")
    return table.assign(
        arm=np.where(treated, "new", "control"),
        sex=random.choice(["f", "m"], len(table)),
        bmi=random.normal(27, 4, len(table)).round(1),
        relapsed=1 * (random.logistic(eta) > 0),
        cost=random.normal(100 + 20 * eta, 15).round(1),
        stays=random.poisson(np.exp(eta / 2)),
    )


def guarded(table, **rules):
    """With a site for each value of `site`, under the default policy."""
    return Wiring({name: rows.drop(columns="site") for name, rows in table.groupby("site")}, Policy(**rules))


def fit_guarded(table, formula=None, **job):
    return guarded(table).fit(target=None, formula=formula, **{"secure": "on"} | job)


def run_guarded(wiring, study, out, resume=False):
    """Each analysis's result. It raises the error of any that fails."""
    with closing(StudyFolder(out, study, resume)) as folder:
        sites = ConnectedSites(wiring.grid, len(wiring.tables), tuple(wiring.tables), 0.3, wiring.heard)
        outcome = folder.run(sites, lambda job: None)
    if error := outcome.error():
        raise error
    return outcome.results


def in_periods(table, cuts=(100, 300)):
    """As R's survSplit: a row for each period that a patient reaches, with `id`, `start` and `period`."""
    table = table.assign(id=np.arange(len(table)))
    periods = []
    for period, (start, end) in enumerate(pairwise((0, *cuts, np.inf)), 1):
        rows = table[table.time > start]
        ending = {"time": np.minimum(rows.time, end).astype(int), "died": rows.died * (rows.time <= end)}
        periods.append(rows.assign(start=start, period=period, **ending))
    return pd.concat(periods).sort_values(["id", "start"], ignore_index=True)
