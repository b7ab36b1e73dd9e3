import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import silofit
from silofit.compare import generate
from support.tables import ROOT


def test_the_estimator_works_in_a_pipeline_and_a_grid_search(sites):
    table = pd.concat(sites, names=["site"]).reset_index()
    pipeline, x = make_pipeline(StandardScaler(), silofit.FederatedRegressor()), table[["age", "dose"]]
    search = GridSearchCV(pipeline, {"federatedregressor__l2": [10, 0.01]}, cv=3).fit(
        x, table.y, federatedregressor__sites=table.site
    )
    oracle = make_pipeline(StandardScaler(), Ridge(0.01 * len(x))).fit(x, table.y)
    np.testing.assert_allclose(search.predict(x), oracle.predict(x))
    assert list(search.best_estimator_[-1].model_.sites) == list(sites)


@pytest.mark.parametrize(
    ("job", "site"),
    [
        ({"rounds": 3}, None),
        ({"missing": "mean", "rounds": 3}, None),
        ({"strategy": "exact", "site_effects": True}, "site2"),
    ],
)
def test_exported_models_predict_the_same(sites, job, site):
    sites = {name: table.assign(grade=table.index % 3 * 5.0) for name, table in sites.items()}
    if "missing" in job:
        sites["site2"].loc[:5, ["age", "grade"]] = sites["site2"].loc[3:9, ["ward"]] = np.nan
    model, table = silofit.fit(sites, "y", categorical="grade", **job), sites["site2"]
    ours = model.predict(table, site)
    np.testing.assert_allclose(model.to_sklearn(site).predict(table), ours, rtol=0, atol=1e-10, equal_nan=False)
    np.testing.assert_allclose(
        model.to_torch(site)(torch.tensor(model.design(table))).detach()[:, 0], ours, rtol=0, atol=1e-10
    )


def test_a_saved_model_loads_whole_and_shows_as_a_table(sites, tmp_path):
    model = silofit.fit({name: t.rename(columns={"age": "<b>"}) for name, t in sites.items()}, "y", strategy="exact")
    model.save(tmp_path / "m.json")
    assert silofit.load(tmp_path / "m.json").model_dump() == model.model_dump()
    assert '<th scope="row">&lt;b&gt;</th>' in model._repr_html_()
    assert "std error" in model._repr_html_()


@pytest.mark.thorough
def test_the_example_strategy_trains_our_clients():
    model = runpy.run_path(str(ROOT / "examples" / "own_strategy.py"), run_name="__main__")["model"]
    assert model.metrics.r2 > 0.8


@pytest.mark.thorough
def test_under_concept_shift_adapt_beats_the_shared_model_and_the_sites_own_fit():
    errors = []
    for seed in range(6):
        made = generate.linear(12, {"concept-shift": 0.5}, seed, rows=12 * 240, features=10)
        tables = {name: pd.DataFrame(columns) for name, columns in made.named.items()}
        shared = silofit.fit({name: table[:40] for name, table in tables.items()}, "y", strategy="exact")
        for table in tables.values():
            own = [silofit.fit(table[:40], "y", strategy="exact", **job) for job in ({}, {"cv": 5, "l2": 1})]
            models = silofit.adapt(shared, table[:40]), shared, *own
            errors.append([np.mean((model.predict(table[40:]) - table.y[40:]) ** 2) for model in models])
    adapted, *others = np.mean(errors, axis=0)
    assert adapted < min(others)


def test_adapt_writes_a_model_that_predicts(cli, sites, files, tmp_path):
    silofit.fit(sites, "y", rounds=20, loss="huber", out=tmp_path / "shared")
    assert cli("adapt", tmp_path / "shared" / "model.json", files[3], "--out", tmp_path / "own")[0] == 0
    own, shared = (
        np.mean((silofit.load(tmp_path / each).predict(files[3]) - sites["site3"].y) ** 2) for each in ("own", "shared")
    )
    assert own == pytest.approx(silofit.load(tmp_path / "own").metrics.rmse ** 2) and own < shared
