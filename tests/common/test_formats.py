"""What users stored with a release opens whole. The samples in tests/formats are never edited."""

import json
import shutil
import tomllib
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import silofit
from silofit.compare.baselines import coefficient_error
from silofit.deploy.custodian import OneStudy
from silofit.study_files import read_study
from silofit_client.gate.policy import Policy
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError
from silofit_common.results.loading import load_description
from support import oracles, recorded
from support.tables import ROOT, pooled, with_ones
from support.wiring import Wiring

FIRST, SECOND = ROOT / "tests" / "formats" / "1", ROOT / "tests" / "formats" / "2"
SITES = {path.stem: path for path in sorted((SECOND / "sites").iterdir())}
FIGURES = json.loads((SECOND / "figures.json").read_text())


def estimates(model):
    return {"(intercept)": model.intercept} | model.coefficients


def assert_holds(loaded, stored):
    """Every value of the stored file is still there. A key that did not apply may have gone."""
    if not isinstance(stored, dict):
        assert loaded == stored
        return
    for name, value in stored.items():
        if name != "format" and (name in loaded or value not in (None, [], {})):
            assert_holds(loaded[name], value)


@pytest.mark.parametrize(
    "path",
    [FIRST / "model.json", FIRST / "vertical.json", *sorted((SECOND / "models").iterdir())],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_a_stored_model_opens_whole_and_can_be_saved_again(path, tmp_path):
    model = silofit.load(path)
    model.save(tmp_path / "model.json")
    assert_holds(json.loads((tmp_path / "model.json").read_text()), json.loads(path.read_text()))
    assert silofit.load(tmp_path / "model.json").summary() == model.summary()


@pytest.mark.parametrize("name", FIGURES)
def test_a_stored_model_gives_the_predictions_and_the_table_that_it_gave(name):
    model, recorded_figures = silofit.load(SECOND / "models" / f"{name}.json"), FIGURES[name]
    rows = pd.DataFrame({"g": ["g3", "g200"]}) if name == "wide" else pd.read_csv(SITES["east"]).dropna()[:3]
    np.testing.assert_allclose(model.predict(rows), recorded_figures["predictions"], rtol=1e-12)
    if "confidence" in recorded_figures:
        ends = model.predict_interval(rows, kind="confidence")
        np.testing.assert_allclose(ends, recorded_figures["confidence"], rtol=1e-12)
    for term, line in recorded_figures["table"].items():
        wanted = np.array(list(line.values()), float)
        np.testing.assert_allclose(model.table().loc[term, list(line)], wanted, rtol=1e-9, atol=1e-14)


def test_models_of_format_1_predict():
    model, files = silofit.load(FIRST / "model.json"), sorted(FIRST.glob("*.csv"))
    terms, target = pooled({path: pd.read_csv(path) for path in files})
    np.testing.assert_allclose(model.predict(files), with_ones(terms) @ oracles.least_squares(terms, target))
    model, parties = silofit.load(FIRST / "vertical.json"), recorded.parties()
    with pytest.warns(UserWarning, match="30 rows cannot be scored"):
        errors = model.predict(list(parties.values())) - parties["bank"].y
    assert np.nanmean(errors**2) ** 0.5 == pytest.approx(model.metrics.rmse)


@pytest.mark.parametrize("name", ["plain", "private"])
def test_a_stored_description_opens_whole(name):
    path = SECOND / "descriptions" / f"{name}.json"
    assert_holds(load_description(path).model_dump(mode="json"), json.loads(path.read_text()))


def test_a_stored_dictionary_still_holds_a_file_to_it(cli, tmp_path):
    assert "fits the dictionary" in cli("check", SITES["east"], "--dictionary", SECOND / "dictionary.toml")[1]
    pd.read_csv(SITES["east"]).replace({"ward": {"c": "d"}}).to_csv(tmp_path / "other.csv", index=False)
    assert cli("check", tmp_path / "other.csv", "--dictionary", SECOND / "dictionary.toml")[0] == 2


def test_a_checkpoint_of_format_1_resumes_with_its_job_file_and_policy(tmp_path, capfd):
    shutil.copytree(FIRST / "unfinished", tmp_path / "out")
    files = sorted(FIRST.glob("*.csv"))
    options = {"config": FIRST / "job.toml", "policy": shutil.copy(FIRST / "policy.toml", tmp_path)}
    resumed = silofit.fit(files, out=tmp_path / "out", resume=True, verbose=True, **options)
    assert "Resuming after round 4" in capfd.readouterr().err
    assert resumed.coefficients == pytest.approx(silofit.fit(files, strategy="exact", **options).coefficients, rel=1e-6)


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedsvrg", "exact"])
def test_a_killed_run_of_format_1_finishes_with_its_kits(strategy, tmp_path):
    shutil.copytree(FIRST / "interrupted" / strategy, tmp_path, dirs_exist_ok=True)
    job, sites = json.loads((tmp_path / "checkpoint.json").read_text())["job"], recorded.wards()
    wiring = Wiring(sites, kits={name: Kit.load(FIRST / "kits" / "sites" / name, "site") for name in sites})
    model = wiring.fit(out=tmp_path, resume=True, **job)
    assert "Resuming" in wiring.heard
    assert estimates(model) == pytest.approx(json.loads((tmp_path / "uninterrupted.json").read_text()), rel=1e-3)


@pytest.mark.parametrize("folder", sorted((SECOND / "killed").iterdir()), ids=lambda folder: folder.name)
def test_a_killed_run_of_format_2_finishes(folder, tmp_path, capfd):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model = silofit.fit(SITES, config=folder / "job.toml", out=tmp_path, resume=True, verbose=True)
    if folder.name.startswith("private"):  # what it had spent counts, and the rest is spent now
        assert model.privacy.epsilon == 5
        stages = [json.loads((each / "checkpoint.json").read_text())["spent"]["stages"] for each in (folder, tmp_path)]
        assert stages[0] and stages[1][: len(stages[0])] == stages[0]
        return
    assert "Resuming" in capfd.readouterr().err
    wanted = json.loads((folder / "uninterrupted.json").read_text())
    if model.optimum_distance is not None:  # it goes on by today's step rule, and ends no further from the optimum
        best = silofit.fit(SITES, config=folder / "job.toml", strategy="exact")
        ours, theirs = (coefficient_error(each, best.coefficients, best) for each in (model.coefficients, wanted))
        assert model.rounds == 12 and ours <= theirs
        return
    if model.imputation:  # it imputes anew, by today's method
        wanted = estimates(silofit.fit(SITES, config=folder / "job.toml"))
    assert estimates(model) == pytest.approx(wanted, rel=1e-8)


def test_a_killed_study_finishes_and_keeps_its_finished_analyses(tmp_path):
    shutil.copytree(SECOND / "study", tmp_path, dirs_exist_ok=True)
    results = silofit.run_study(SITES, SECOND / "study.toml", out=tmp_path, resume=True)
    for name, wanted in json.loads((tmp_path / "uninterrupted.json").read_text()).items():
        assert estimates(results[name]) == pytest.approx(wanted, rel=1e-8)
    for kept in ("crude/model.json", "table1/description.json"):
        assert (tmp_path / kept).read_bytes() == (SECOND / "study" / kept).read_bytes()
    assert "table1" in (tmp_path / "report.html").read_text()


def test_a_stored_ledger_still_knows_the_rows_that_it_answered_for(tmp_path):
    shutil.copytree(SECOND / "ledger", tmp_path, dirs_exist_ok=True)
    ages = pd.read_csv(SITES["east"]).age
    wiring = Wiring(SITES, policies={"east": Policy.load(tmp_path / "policy.toml")})
    job = {"target": None, "formula": "y ~ age + dose", "strategy": "exact"}
    assert wiring.fit(where=f"age > {ages[ages > 45].min()}", **job).blurred
    assert wiring.fit(where="age > 45", **job).sites["east"].rows == (ages > 45).sum()


@pytest.mark.parametrize("approved", ["study.toml", "job.toml"])
def test_the_allowance_that_a_stored_ledger_has_spent_is_still_spent(approved, tmp_path, cli):
    shutil.copytree(SECOND / "budget", tmp_path, dirs_exist_ok=True)
    wiring = Wiring(SITES, policies={"east": Policy.load(tmp_path / "policy.toml")})
    study, gate = read_study(tmp_path / approved), wiring.gates["east"]
    gate.custodian = OneStudy(study, gate.site)
    for job in study.analyses.values():
        with pytest.raises(InputError, match="more than the ε that the site approved"):
            wiring.fit(**job.options.model_dump(exclude_defaults=True))
    assert "Spent in all: ε = 2.29 " in cli("budget", "--policy", tmp_path / "policy.toml")[1]


def test_a_stored_authority_issues_kits_that_its_old_ones_trust(cli, tmp_path):
    shutil.copytree(FIRST / "kits", tmp_path, dirs_exist_ok=True)
    assert cli("provision", "--add", "new", "--out", tmp_path)[0] == 0
    assert Kit.load(tmp_path / "sites" / "new", "site").ca_pem == Kit.load(tmp_path / "server", "server").ca_pem


def test_a_stored_flower_app_folder_still_finds_its_apps():
    components = tomllib.loads((FIRST / "app" / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["components"]
    assert isinstance(resolve_name(components["serverapp"]), ServerApp)
    assert isinstance(resolve_name(components["clientapp"]), ClientApp)
