"""The jobs that the first release ran still give its numbers. tests/formats/1 holds what it gave."""

import json
import shutil
import tomllib
from pkgutil import resolve_name

import joblib
import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import silofit
from silofit_common.crypto.kit import Kit
from silofit_server.rounds.fedavg import FedAvg
from support import recorded
from support.tables import ROOT
from support.wiring import Wiring

FOLDER = ROOT / "tests" / "formats" / "1"
RECORD = json.loads((FOLDER / "outputs.json").read_text())
SAME_ARITHMETIC = recorded.arithmetic() == RECORD["arithmetic"]


def assert_same(found, wanted, tolerance):
    assert [(name, value is None) for name, value in found.items()] == [(n, v is None) for n, v in wanted.items()]
    np.testing.assert_allclose(*([value or 0 for value in each.values()] for each in (found, wanted)), rtol=tolerance)


def tolerance_of(tables, job):
    """The same bits, unless the rows fill several blocks. Another BLAS rounds in its own way, which solvers amplify."""
    if SAME_ARITHMETIC:
        return 1e-12 if tables == "large" else 0
    return 1e-3 if tables == "powers" or job.get("loss", "mse") != "mse" else 1e-8


def estimates(model):
    return {"(intercept)": model.intercept} | model.coefficients


@pytest.mark.parametrize(
    "run", RECORD["runs"], ids=lambda run: " ".join(map(str, [run["tables"], *run["job"].values()]))
)
def test_a_recorded_job_gives_the_same_numbers(run, monkeypatch):
    if "lr" not in run["job"]:  # the automatic step has a newer rule, and only a resumed run keeps the first
        monkeypatch.setattr(FedAvg, "paces", lambda *_: False)
        run = run | {"job": run["job"] | {"sampling": "independent"}}
    model = silofit.fit(getattr(recorded, run["tables"])(), "y", **run["job"])
    tolerance = tolerance_of(run["tables"], run["job"])
    if run["job"].get("loss") == "mae" and not SAME_ARITHMETIC:  # its optimum may be a flat stretch, not a point
        assert estimates(model) == pytest.approx(run["coefficients"], abs=0.005)
        assert model.metrics.rmse == pytest.approx(run["rmse"], rel=1e-4)
        return
    assert_same(estimates(model), run["coefficients"], tolerance)
    assert_same(model.standard_errors or {}, run["standard_errors"] or {}, tolerance)
    assert_same(
        model.model_dump(include={"delta", "rounds"}), {name: run[name] for name in ("rounds", "delta")}, tolerance
    )
    assert model.exchanges <= run["exchanges"] or not SAME_ARITHMETIC


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedsvrg", "exact"])
def test_an_interrupted_run_finishes_with_its_kits_and_gives_the_same_numbers(strategy, tmp_path):
    shutil.copytree(FOLDER / "interrupted" / strategy, tmp_path, dirs_exist_ok=True)
    job, sites = json.loads((tmp_path / "checkpoint.json").read_text())["job"], recorded.wards()
    wiring = Wiring(sites, kits={name: Kit.load(FOLDER / "kits" / "sites" / name, site=True) for name in sites})
    model = wiring.fit(out=tmp_path, resume=True, **job)
    assert "Resuming" in wiring.heard
    assert_same(estimates(model), json.loads((tmp_path / "uninterrupted.json").read_text()), tolerance_of("wards", job))


def test_a_stored_authority_issues_kits_that_its_old_ones_trust(cli, tmp_path):
    shutil.copytree(FOLDER / "kits", tmp_path, dirs_exist_ok=True)
    assert cli("provision", "--add", "new", "--out", tmp_path)[0] == 0
    assert Kit.load(tmp_path / "sites" / "new", site=True).ca_pem == Kit.load(tmp_path / "server", site=False).ca_pem


def test_a_stored_estimator_and_a_stored_vertical_model_predict():
    table, estimator = recorded.wards()["site0"], joblib.load(FOLDER / "estimator.joblib")
    x = table[["age", "dose"]].to_numpy()
    np.testing.assert_allclose(estimator.model_.predict({"x0": x[:, 0], "x1": x[:, 1]}), estimator.predict(x))
    assert "x1" in estimator.model_.summary()
    model, parties = silofit.load(FOLDER / "vertical.json"), recorded.parties()
    with pytest.warns(UserWarning, match="30 rows cannot be scored"):
        errors = model.predict(list(parties.values())) - parties["bank"].y
    assert np.nanmean(errors**2) ** 0.5 == pytest.approx(model.metrics.rmse)


def test_a_flower_app_folder_still_finds_its_apps():
    components = tomllib.loads((FOLDER / "app" / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["components"]
    assert isinstance(resolve_name(components["serverapp"]), ServerApp)
    assert isinstance(resolve_name(components["clientapp"]), ClientApp)


@pytest.mark.parametrize(
    "name",
    [
        *(f"silofit:{name}" for name in ("fit", "load", "adapt", "Model", "FederatedRegressor")),
        *(f"silofit:{name}" for name in ("InputError", "RunError", "SilofitError")),
        "silofit.cli:main",
        "silofit.cli.reference:options_table",
        "silofit.demo:PENGUINS",
        "silofit.demo:write_islands",
        "silofit.flower:federation",
    ],
)
def test_a_documented_import_still_works(name):
    assert resolve_name(name)
