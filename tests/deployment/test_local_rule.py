"""A researcher's own rule of local training, which only a site's owner can give it."""

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit.compare.generate import synthetic
from support.tables import ROOT, pooled, weights, with_ones, write_sites

FEDDYN = f"{ROOT / 'examples' / 'feddyn.py'}:feddyn"
RULES = """
def plain(site):
    weights = site.weights
    for batch in site.batches():
        weights = weights - site.lr * len(batch) / 32 * site.gradient(weights, batch)
    return weights

def broken(site):
    return site.state["absent"]

def short(site):
    return [1.0]
"""


@pytest.fixture
def rules(tmp_path):
    (path := tmp_path / "rules.py").write_text(RULES)
    return path


def test_mini_batch_descent_written_as_a_rule_is_fedavg(sites, rules):
    job = {"lr": 0.01, "rounds": 4, "fraction": 0.5, "secure": "on"}
    ours, theirs = (silofit.fit(sites, "y", local=each, **job).coefficients for each in (f"{rules}:plain", None))
    assert ours == pytest.approx(theirs, rel=1e-9)


def test_feddyn_follows_the_papers_update(sites):
    job = {"features": "age,dose", "lr": 0.1, "local_epochs": 3, "batch_size": 0, "fraction": 0.5, "rounds": 6}
    model = silofit.fit(sites, "y", local=FEDDYN, **job)
    whole = pd.concat(sites.values())[["age", "dose", "y"]]
    mean, sd = whole.mean(), whole.std(ddof=0)
    theta, h, own = np.zeros(3), np.zeros(3), dict.fromkeys(sites, 0.0)
    for picked in model.history.sites:
        found = []
        for name in picked:
            z, y, w = (
                with_ones(((sites[name][list(whole)] - mean) / sd)[["age", "dose"]]),
                sites[name].y - mean.y,
                theta,
            )
            for _ in range(3):
                w = w - 0.1 * (2 * z.T @ (z @ w - y) / len(y) - own[name] + (w - theta))
            own[name], h = own[name] - (w - theta), h - len(y) / len(whole) * (w - theta)
            found.append(w)
        average = np.average(found, axis=0, weights=[len(sites[name]) for name in picked])
        theta = average - h
    np.testing.assert_allclose(list(model.coefficients.values()), average[1:] / sd[:2], rtol=1e-10)


def test_feddyn_reaches_the_pooled_fit_where_fedavg_drifts():
    sites = {name: pd.DataFrame(each) for name, each in synthetic(1, 1, sites=6, features=3).named.items()}
    terms, _ = pooled(sites)
    job = {"lr": 0.02, "local_epochs": 20, "batch_size": 0, "rounds": 150}
    best, fedavg, feddyn = (
        weights(silofit.fit(sites, "y", **each), terms)
        for each in ({"strategy": "exact"}, job, job | {"local": FEDDYN})
    )
    assert np.abs(feddyn - best).max() < 0.01 * np.abs(fedavg - best).max()


@pytest.mark.parametrize(
    ("name", "words"),
    [("absent", "cannot be loaded"), ("broken", "failed at line 9"), ("short", "must return an array like `weights`")],
)
def test_a_fault_in_a_rule_gets_a_message(cli, files, rules, tmp_path, name, words):
    job = "--target", "y", "--local", f"{rules}:{name}", "--runtime", "inline"
    status, _, said = cli("fit", *files, *job, "--out", tmp_path / "out")
    assert status == 2 and words in said


def test_compare_sets_a_rule_beside_the_usual_training(cli, files, tmp_path):
    job = "--target", "y", "--local", f"none,{FEDDYN}", "--rounds", 3, "--seeds", 1, "--target-loss", 2
    assert cli("compare", *files, *job, "--out", tmp_path / "out")[0] == 0
    results = pd.read_csv(tmp_path / "out" / "results.csv").query("kind == 'federated'")
    assert list(results.setting) == ["fedavg", "fedavg feddyn"] and results.rounds_to_target[0] == results.rounds_run[0]


def test_a_server_cannot_name_a_rule(cli, tmp_path):
    job = "--target", "y", "--local", FEDDYN, "--sites", 2, "--insecure", "--listen", "127.0.0.1:0"
    status, _, said = cli("server", *job, "--out", tmp_path)
    assert status == 2 and "A server cannot send a local rule" in said


@pytest.mark.thorough
def test_real_sites_train_by_their_own_rule_under_the_default_policy(processes, sites, tmp_path):
    files, kits = write_sites(tmp_path / "data", sites), processes.provision(list(sites))
    (job := tmp_path / "job.toml").write_text('target = "y"\nrounds = 40\nlocal = "sites"\nlr = 0.02')
    clients = [processes.client(path, "--study", job, "--local", FEDDYN, kits=kits) for path in files]
    processes.server("--sites", len(files), "--config", job, kits=kits).ends_with(0)
    assert all("has finished" in client.ends_with(0) for client in clients)
    model = silofit.load(processes.out)
    assert model.secure and model.guarded
    assert model.coefficients == pytest.approx(silofit.fit(sites, formula="y ~ .").coefficients, abs=0.15)
