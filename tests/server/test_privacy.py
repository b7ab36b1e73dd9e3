"""Differential privacy: the accounting, the sensitivities, the budget, and what is left of the fit."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf
import tomli_w
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

import silofit
from silofit.compare.baselines import coefficient_error
from silofit.study_files import read_study
from silofit_client.answers.answer import ANSWERS
from silofit_client.gate import private
from silofit_client.gate.budget import Budget
from silofit_client.gate.ledger import Ledger
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.maths.accounting import cost_of
from silofit_common.statistics.request import REQUESTS
from silofit_common.statistics.survey import Declare
from silofit_common.wire.envelope import request_parts
from silofit_server.analyses.lookup import procedure_for
from silofit_server.private.stages import forecast
from silofit_server.report.files import analysis_files
from silofit_server.report.page import Run
from silofit_server.report.summary import summary_text
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites
from support.private import PUBLIC, TRUE, excess_mse, normal_sites, seeded_sampler
from support.tables import among, real_set, write_sites
from support.wiring import Killed, Wiring, lost


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(private, "sampler", seeded_sampler(0))


def careful(folder, **rules):
    (folder / "policy.toml").write_text(tomli_w.dumps(rules))
    return Policy.load(folder / "policy.toml")


def fit(wiring, **job):
    return wiring.fit(**{"strategy": "exact", "epsilon": 1} | PUBLIC | job)


def noisy_requests(wiring, site="site0"):
    return [REQUESTS[e.route].unpack(e.asked["request"]) for e in wiring.log if e.site == site and "noisy" in e.route]


@pytest.mark.parametrize(
    "job",
    [{}, {"strategy": "fedprox", "local_epochs": 3, "rounds": 9, "fraction": 0.7}, {"epsilon": 4, "dp_delta": 1e-9}],
)
def test_the_accounting_agrees_with_googles_accountant(job):
    model, worst = fit(wiring := Wiring(normal_sites(0, 900)), **job), 0
    for site in wiring.tables:
        accountant = PLDAccountant(value_discretization_interval=1e-3)
        for each in noisy_requests(wiring, site):
            accountant.compose(GaussianDpEvent(each.noise_sd(1) / each.sensitivity), each.steps)
        worst = max(worst, accountant.get_epsilon(model.privacy.delta))
    assert model.privacy.epsilon == job.get("epsilon", 1) == pytest.approx(worst, rel=2e-3)


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"strategy": "fedavg", "rounds": 1},
        {
            "strategy": "fedavg",
            "rounds": 1,
            "target": None,
            "formula": "exp(y / 9) ~ a * group + offset(log(b))",
            "family": "poisson",
        },
        {"target": None, "describe": ["a", "b"], "by": "group"},
        {"target": None, "describe": ["a", "group"], "where": "b > 0"},
    ],
)
@pytest.mark.thorough
def test_one_row_moves_no_statistic_by_more_than_its_sensitivity(job, seeded):
    random, table = np.random.default_rng(0), normal_sites(0, 30, 1)["site0"].astype({"a": object})
    fit(wiring := Wiring(normal_sites(0, 3000, 1)), **job)
    values = [np.nan, -1e300, 1e300, np.inf, 0, 100, 37.5, 62.5, -5, 10, 25, -10, 1e-9, 3]

    def exact(request, rows):
        with np.errstate(all="ignore"):
            return request.flatten(ANSWERS[type(request)](Site(name="", source=Source(rows)), request).sums)

    for request in noisy_requests(wiring):
        largest = 0.0
        for _ in range(25):
            one, other = table.copy(), table.copy()
            for each in (one, other):
                each.loc[0] = [
                    [*values, "text"][random.integers(15)],
                    random.choice(values),
                    random.choice(["n", "y", "y", "z"]),
                    random.choice(values),
                ]
            first = exact(request, one)
            largest = max(largest, *(np.linalg.norm(first - exact(request, rows)) for rows in (other, one[1:])))
        assert 0.3 * request.sensitivity < largest <= request.sensitivity * (1 + 1e-12)


@pytest.mark.parametrize(("secure", "honest", "shares"), [("on", None, 3), ("on", 2, 2), ("off", None, 1)])
def test_opendps_noise_has_the_stated_size_and_is_shared_only_under_masks(secure, honest, shares):
    sites = {name: table.assign(a=np.nan) for name, table in normal_sites(0, 90).items()}
    wiring = Wiring(sites, policies={"site1": Policy(min_honest_sites=honest)})
    job = {"target": None, "describe": ["a"], "by": "g", "levels": {"g": list(range(39))}, "secure": secure}
    for table in sites.values():
        table["g"] = 1
    session = wiring.session(**{"epsilon": 1, "bounds": "a=0:1"} | job)
    assert procedure_for(session.job.analysis).run(session).privacy.honest_sites == shares
    [request] = noisy_requests(wiring)
    request = request.but(attempt="")
    noise = session.federation.ask(request)["of a"]
    assert noise.std() == pytest.approx(request.sensitivity * 4.2247 * (3 / shares) ** 0.5, rel=0.1)
    assert not np.array_equal(noise, session.federation.ask(request)["of a"])
    if honest:
        with pytest.raises(silofit.InputError, match="min_honest_sites"):
            session.federation.ask(request.but(honest=3))


def test_nothing_but_names_and_noisy_sums_leaves_and_no_guard_speaks():
    sites = normal_sites(0, 900)
    sites["site0"] = sites["site0"][:2].assign(group=["oncology", "y"], a=["lost", 1e9])
    wiring = Wiring(sites, Policy(disclosure="refuse"))
    model = fit(wiring, secure="off")
    assert wiring.routes() == {"query.propose", "query.private_hello", "query.noisy_gram", "query.finish"}
    assert {part for each in wiring.log for part in each.answered} == {
        "clear",
        "sums",
    } and b"oncology" not in wiring.received()
    assert {site.rows for site in model.sites.values()} == {0} and "assumes nobody else honest" in summary_text(model)


@pytest.mark.thorough
def test_intervals_cover_the_truth(seeded):
    tables = [
        silofit.fit(normal_sites(seed, 4000, 1), "y", strategy="exact", epsilon=1, **PUBLIC).table()
        for seed in range(150)
    ]
    assert (
        0.92
        <= np.mean([(each["conf.low"] < pd.Series(TRUE)) & (pd.Series(TRUE) < each["conf.high"]) for each in tables])
        <= 0.98
    )
    sampling = smf.ols("y ~ a + b + group", normal_sites(0, 4000, 1)["site0"]).fit().bse.a
    assert np.median([each["std.error"].a for each in tables]) / sampling == pytest.approx(
        forecast(1, 1e-6, 4000, 3)[1], rel=0.2
    )


@pytest.mark.parametrize("name", among("randhie", "california", "cps1988", "wine"))
def test_the_fit_is_close_to_the_pooled_one(name, seeded):
    assert excess_mse(real_set(name), 15) < (0.03 if name == "california" else 0.02)


@pytest.mark.parametrize(
    "job",
    [
        {"strategy": "fedsgd", "l2": 0.1},
        {"strategy": "fedprox", "local_epochs": 2, "loss": "huber"},
        {"strategy": "fedavg", "loss": "quantile", "quantile": 0.8},
        {"strategy": "fedavg", "formula": "I(y > 6) ~ a + b + group", "family": "binomial"},
        {"strategy": "fedavg", "formula": "floor(exp(y / 6)) ~ a + b * group", "family": "poisson"},
    ],
)
def test_training_with_noise_comes_near_the_exact_fit_for_any_loss(job, seeded):
    sites, job = normal_sites(0, 60_000), {"formula": "y ~ a + b + group"} | job
    model = silofit.fit(sites, epsilon=2, rounds=30, **PUBLIC | job)
    exact = silofit.fit(sites, **job | {"strategy": "exact"})
    assert coefficient_error(model.coefficients, exact.coefficients, exact) < 0.1


def test_a_description_is_near_the_pooled_one(seeded):
    table = pd.concat((sites := normal_sites(0, 60_000)).values())
    found = silofit.describe(sites, by="group", epsilon=5, **PUBLIC).set_index(["group", "variable", "statistic"]).value
    wanted = table[table.group == "y"].a.describe()[["count", "mean", "std", "25%", "50%"]]
    assert [found["y", "a", each] for each in ("n", "mean", "sd", "q1", "median")] == pytest.approx(
        wanted.tolist(), rel=0.02
    )


def test_an_sd_that_the_noise_swamps_is_left_out_with_a_warning(seeded):
    job = {"target": None, "describe": ["a", "b", "y"], "by": "group", "epsilon": 0.05} | PUBLIC
    found = Wiring(normal_sites(0, 3000)).fit(**job)
    sds = [line.value for line in found.lines if line.statistic == "sd"]
    assert None in sds and 0 not in sds and "noise is as large as the data" in found.caveats[-1]


def test_a_description_whose_noisy_total_is_zero_is_still_written(monkeypatch):
    monkeypatch.setattr(private, "sampler", lambda: lambda values, sensitivity, sd: np.zeros_like(values))
    found = Wiring(normal_sites(0, 300)).fit(target=None, describe=["a", "group"], epsilon=1, **PUBLIC)
    assert found.lines[0].value == 0 and "description.csv" in analysis_files(found, Run())


def test_a_site_with_a_budget_refuses_no_noise_serves_one_job_and_after_a_restart_no_second(processes, cli, tmp_path):
    [path] = write_sites(tmp_path, normal_sites(0, 3000, 1))
    policy, job = (
        ("--policy", tmp_path / "policy.toml"),
        ("--sites", 1, "--formula", "y ~ a", "--strategy", "exact", "--overwrite"),
    )
    noise = "--epsilon", 1, "--bounds", "a=0:100", "--bounds", "y=-10:25"
    careful(tmp_path, max_epsilon=1.2)
    assert "spends ε = 1" in cli("check", path, *policy, *job[:-1], *noise)[1]
    for options, status, words in (((), 2, "only with noise"), (noise, 0, "ε = 1 and"), (noise, 2, "does not cover")):
        client = processes.client(path, *policy)
        assert words in processes.server(*job, *options).ends_with(status)
        client.ends_with(status)
    status, shown, _ = cli("budget", *policy, "--epsilon", 1, "--rows", 20_000)
    assert (
        status == 0
        and "formula = y ~ a" in shown
        and "Spent in all: ε = 1 " in shown
        and "to an exact fit's MSE" in shown
    )


@pytest.mark.parametrize("strategy", ["exact", "fedavg"])
@pytest.mark.parametrize("last", [False, True])
def test_a_resumed_run_gets_the_lost_sum_again_for_nothing(strategy, last, tmp_path):
    sites, policy = normal_sites(0, 3000, 1), careful(tmp_path, max_epsilon=1)
    job = {"strategy": strategy, "out": tmp_path / "out"} | ({} if strategy == "exact" else {"rounds": 6})

    sums = 4 if strategy == "exact" else 9

    def dies_after_the_site_has_answered(site, message, answer):
        reply = answer(message)
        if len(wiring.log) == 2 + (sums if last else sums // 2):
            raise Killed
        return reply

    with pytest.raises(Killed):
        fit(wiring := Wiring(sites, policy, meddle=dies_after_the_site_has_answered), **job)
    assert fit(Wiring(sites, policy), resume=True, **job).privacy.epsilon == 1
    entries = Budget(Ledger(policy.ledger), policy).entries()
    assert len(entries) == sums and sum(e.cost for e in entries) == pytest.approx(cost_of(1, 1e-6))


def test_a_sum_that_is_repeated_after_a_dropout_costs_nothing_more(seeded):
    lose = iter([False] * 3 + [True])

    def meddle(site, message, answer):
        return (
            lost(message)
            if site == "site0" and "noisy" in message.metadata.message_type and next(lose, False)
            else answer(message)
        )

    model = fit(wiring := Wiring(normal_sites(0, 3000), meddle=meddle))
    assert model.privacy.epsilon == 1 and len(noisy_requests(wiring, "site1")) == 5
    assert sum(each.cost for each in wiring.gates["site1"].private.budget.entries()) == pytest.approx(cost_of(1, 1e-6))


def test_a_site_that_is_always_late_does_not_drain_the_others_budgets(tmp_path):
    def meddle(site, message, answer):
        return lost(message) if site == "site0" and "noisy" in message.metadata.message_type else answer(message)

    sites = normal_sites(0, 3000)
    with pytest.raises(silofit.RunError, match="Continue with --resume"):
        fit(wiring := Wiring(sites, meddle=meddle), out=tmp_path, wait=0.5)
    assert sum(each.cost for each in wiring.gates["site1"].private.budget.entries()) == pytest.approx(
        0.1 * cost_of(1, 1e-6)
    )
    assert fit(Wiring(sites), out=tmp_path, resume=True).privacy.epsilon == 1


def test_a_witness_that_cannot_be_written_costs_no_site_anything(tmp_path, cli):
    policy, sites = careful(tmp_path, max_epsilon=9), normal_sites(0, 300)
    [file, *_] = write_sites(tmp_path / "data", sites)
    job = "--target", "y", "--features", "a", "--epsilon", 1, "--bounds", "a=0:100", "--bounds", "y=-10:25"
    assert cli("check", file, *job, "--policy", tmp_path / "policy.toml")[0] == 0
    assert not policy.witness.exists() and not policy.ledger.exists()
    (tmp_path / f".{policy.witness.name}.tmp").mkdir()
    with pytest.raises(silofit.InputError):
        fit(wiring := Wiring(sites, policies={"site0": policy}))
    assert "witness" in wiring.complaints[0]
    assert not any("noisy" in route for route in wiring.routes())


def test_a_column_that_cannot_be_read_stops_the_job_before_anything_is_spent(tmp_path):
    sites = normal_sites(0, 300)
    sites["site0"].assign(b="2,500", a=50, y=1).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(silofit.InputError, match="'b' cannot be read"):
        fit(wiring := Wiring(sites | {"site0": tmp_path / "t.csv"}))
    assert not any("noisy" in route for route in wiring.routes())


@pytest.mark.parametrize("way", ["labels", "label as the new value", "dictionary", "levels of a number"])
@pytest.mark.thorough
def test_no_job_lets_one_row_decide_what_becomes_of_the_others(way, tmp_path, seeded):
    table, labels = normal_sites(0, 1001, 1)["site0"].assign(x=np.arange(1001) % 2 + 1.0), {1: "a", 2: "b", 9: "c"}
    (dictionary := tmp_path / "d.toml").write_text('[columns.x]\ntype = "number"\nmax = 9')
    job, read = {
        "labels": ({"recode": "x:9=2"}, {}),
        "label as the new value": ({"recode": "x:1=9", "where": 'x == "c"'}, {}),
        "dictionary": ({"recode": "x:9=99"}, {"dictionary": dictionary}),
        "levels of a number": ({"where": 'factor(a + 1) != "none" | b > 0'}, {}),
    }[way]
    counts = []
    for first in ({"x": 9.0}, {"x": 2.0, "a": table.a[1]}):
        table.loc[0, list(first)] = list(first.values())
        pyreadstat.write_sav(table, str(path := tmp_path / "t.sav"), variable_value_labels={"x": labels})
        found = silofit.describe([path], ["x"], epsilon=30, bounds=["x=0:9"], read=read, **job)
        counts.append(found.value[found.statistic == "n"].iloc[-1])
    assert min(counts) > 450 and abs(counts[0] - counts[1]) < 30


@pytest.mark.thorough
def test_processes_at_once_cannot_overspend(tmp_path):
    policy = careful(tmp_path, max_epsilon=1)
    script = (
        "import sys, pathlib; from silofit_client.gate import budget as b, ledger, policy\n"
        "rules = policy.Policy.load(pathlib.Path(sys.argv[1])); own = b.Budget(ledger.Ledger(rules.ledger), rules)\n"
        "while True: own.charge(b.cost_of(1, 1e-6) / 60, '', '')"
    )
    racers = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "policy.toml"], stderr=subprocess.PIPE)
        for _ in range(3)
    ]
    assert all(b"does not cover" in each.communicate()[1] for each in racers)
    assert len(Budget(Ledger(policy.ledger), policy).entries()) == 60


@pytest.mark.parametrize("fate", ["removed", "emptied", "scrambled", "rolled back"])
def test_a_ledger_that_is_lost_stops_the_site(fate, tmp_path, cli):
    policy, sites = careful(tmp_path, max_epsilon=9), normal_sites(0, 300, 1)
    fit(Wiring(sites, policy))
    earlier = policy.ledger.read_bytes()
    fit(Wiring(sites, policy))
    policy.ledger.write_bytes({"scrambled": earlier[::-1], "rolled back": earlier}.get(fate, b""))
    if fate == "removed":
        policy.ledger.unlink()
    with pytest.raises(silofit.InputError):
        fit(wiring := Wiring(sites, policy))
    assert not noisy_requests(wiring) and "ledger" in wiring.complaints[0]
    assert cli("budget", "--policy", tmp_path / "policy.toml")[0] == 2


def test_a_study_shares_one_epsilon_and_an_approving_site_allows_no_more(tmp_path):
    analyses = [{"name": "table1", "describe": ["a"]}, {"name": "model", "formula": "y ~ a + group"}]
    (path := tmp_path / "study.toml").write_text(
        tomli_w.dumps({"epsilon": 1, "strategy": "exact", "analysis": analyses} | PUBLIC)
    )
    sites, study = normal_sites(0, 3000), read_study(path)
    for out, failures in (("first", 0), ("after a restart", 2)):
        wiring = Wiring(sites, policies={name: Policy(ledger=tmp_path / name) for name in sites})
        wiring.approve_only(study)
        gate = wiring.gates["site0"]
        exact = gate.answer(
            Declare, request_parts(Declare(selection=gate.custodian.approvals()[0].analyses[1].selection))
        )
        assert list(exact) == ["fault"]
        with closing(StudyFolder(tmp_path / out, study)) as folder:
            assert len(folder.run(ConnectedSites(wiring.grid, 3), lambda job: None).failures) == failures
        if not failures:
            assert sum(each.cost for each in noisy_requests(wiring)) == pytest.approx(cost_of(1, 1e-6))
    assert "one budget. Differential privacy: ε = 1 and" in (tmp_path / "first" / "report.html").read_text()


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"bounds": {"y": (0, 9), "b": (0, 9)}}, "Add --bounds a=LOW:HIGH"),
        ({"levels": (), "target": None, "formula": "y ~ factor(group)"}, "Add --levels group="),
        ({"bounds": "a=5:1"}, "LOW under HIGH"),
        ({"epsilon": None}, "no noise is added"),
        ({"cv": 3}, "cannot go with --cv"),
        ({"loss": "huber"}, "--strategy fedavg"),
        ({"target": None, "formula": "y ~ ns(a, 3)"}, "public knots"),
    ],
)
def test_what_is_missing_or_cannot_work_is_refused_before_anything_is_spent(job, words):
    with pytest.raises(silofit.InputError, match=words):
        fit(wiring := Wiring(normal_sites(0, 300)), **job)
    assert not noisy_requests(wiring)


def test_with_noise_no_cell_changes_how_another_is_read(tmp_path, cli):
    path, job = (
        tmp_path / "a.csv",
        {"by": "city", "levels": {"city": ["Malmö", "Lund"]}, "bounds": "y=0:9", "epsilon": 20},
    )
    rows = "city,y\n" + "Malmö,1\nLund,2\n" * 500

    def count(last_row, **read):
        path.write_bytes(rows.encode() + last_row)
        table = silofit.describe([path], ["y"], read=read, **job)
        return table.query("group == 'Malmö' and variable == '(rows)'").value.item()

    assert count(b'"1,200",3\n') == pytest.approx(500, abs=10)
    with pytest.raises(silofit.InputError, match="--encoding"):
        count("Växjö,3\n".encode("cp1252"))
    (tmp_path / "policy.toml").write_text("max_epsilon = 1")
    status, _, said = cli("client", path, "--server", "127.0.0.1:1", "--insecure", "--policy", tmp_path / "policy.toml")
    assert status == 2 and "--encoding" in said and "Waiting" not in said
