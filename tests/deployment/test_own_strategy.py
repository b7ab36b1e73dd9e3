"""A researcher's own Flower strategy runs at the server, against sites that keep their policies."""

import json

import pytest

import silofit
from silofit_client.gate.policy import Policy
from support.processes import history
from support.tables import write_sites
from support.wiring import Wiring

STRATEGY = """
from flwr.serverapp.strategy import FedAvg

class Annealed(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.95
        return super().configure_train(server_round, arrays, config, grid)

class Broken(FedAvg):
    def aggregate_train(self, server_round, replies):
        return 1 / 0
"""


@pytest.fixture
def strategy(tmp_path):
    (path := tmp_path / "mine.py").write_text(STRATEGY)
    return path


def test_it_trains_approving_sites_over_tls_and_they_never_open_its_file(processes, sites, strategy, tmp_path):
    files, kits = write_sites(tmp_path / "data", sites), processes.provision(list(sites))
    (job := tmp_path / "job.toml").write_text('target = "y"\nrounds = 40\nstrategy = "absent/at/sites.py:Other"')
    for path in files:
        policy = kits / "sites" / path.stem / "policy.toml"
        policy.write_text(policy.read_text().replace("# allow_own_strategies = false", "allow_own_strategies = true"))
    clients = [processes.client(path, "--study", job, kits=kits) for path in files]
    server = processes.server("--sites", len(files), "--config", job, "--strategy", f"{strategy}:Annealed", kits=kits)
    assert "Secure aggregation was on" in server.ends_with(0)
    assert all("not masked" not in client.ends_with(0) for client in clients)
    model, rounds = silofit.load(processes.out), history(processes.out)
    assert model.coefficients == pytest.approx(silofit.fit(sites, formula="y ~ .").coefficients, abs=0.1)
    assert model.guarded and len(rounds) == 40 and rounds[-1]["loss"] < rounds[0]["loss"]
    log = (kits / "sites" / files[0].stem / "audit.jsonl").read_text().splitlines()
    assert sum("train" in json.dumps(json.loads(line)) for line in log) >= 40


def test_a_site_that_approved_masked_training_refuses_it(processes, sites, strategy, tmp_path):
    files, kits = write_sites(tmp_path / "data", sites), processes.provision(list(sites))
    (job := tmp_path / "job.toml").write_text('target = "y"')
    for path in files:
        processes.client(path, "--study", job, kits=kits)
    server = processes.server("--sites", len(files), "--target", "y", "--strategy", f"{strategy}:Annealed", kits=kits)
    assert "approval" in server.ends_with(2)


def test_the_default_policy_refuses_it_before_any_sum(sites, strategy):
    wiring = Wiring(sites, Policy())
    with pytest.raises(silofit.InputError, match="allow_own_strategies = false"):
        wiring.fit(strategy=f"{strategy}:Annealed")
    assert not wiring.sent_sums()


@pytest.mark.parametrize(
    ("name", "more", "status", "words"),
    [
        ("Absent", (), 2, "cannot be loaded"),
        ("Broken", ("--secure", "on"), 2, "cannot go with --secure on"),
        ("Broken", (), 1, "failed at line 11"),
    ],
)
def test_a_fault_in_it_gets_a_message(cli, files, strategy, tmp_path, name, more, status, words):
    job = "--target", "y", "--strategy", f"{strategy}:{name}", "--runtime", "inline", *more
    found, _, said = cli("fit", *files, *job, "--out", tmp_path / "out")
    assert found == status and words in said


def test_flowers_fedprox_refuses_a_mu_that_it_would_ignore(cli, files, tmp_path):
    job = "--target", "y", "--strategy", "flwr.serverapp.strategy:FedProx", "--runtime", "inline", "--rounds", 2
    assert cli("fit", *files, *job, "--out", tmp_path / "plain")[0] == 0
    status, _, said = cli("fit", *files, *job, "--mu", 1, "--out", tmp_path / "out")
    assert status == 2 and "FedProx(proximal_mu=...)" in said
