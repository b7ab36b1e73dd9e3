"""Each way of singling a person out: it works from ordinary outputs under "ignore", and is stopped under "refuse"."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit_client.answers.counting import count_below
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.seeds import generator
from silofit_common.statistics.survey import Means
from silofit_common.statistics.training import Train
from silofit_server.analyses.lookup import procedure_for
from silofit_server.federation.federation import RefusalError
from silofit_server.study.run import convene, open_session
from support.tables import ROOT, make_sites
from support.ward import save
from support.wiring import Wiring


class Hospitals:
    """Each run meets sites that have just been restarted, with their ledgers on disk."""

    def __init__(self, folder, tables):
        self.folder, self.tables = folder, tables

    def wiring(self, disclosure):
        policies = {
            name: Policy(disclosure=disclosure, ledger=self.folder / f"{name}.{disclosure}") for name in self.tables
        }
        self.last = Wiring(self.tables, policies=policies)
        return self.last

    def run(self, disclosure, **job):
        return self.wiring(disclosure).fit(**{"strategy": "exact", "secure": "on"} | job)

    def refuses(self, rule, site="site1", **job):
        with pytest.raises(InputError, match=f"'{site}'.*: refused, by {rule}") as caught:
            self.run("refuse", **job)
        assert not any({"sums", "masked"} & each.answered.keys() for each in self.last.log)
        assert not any("clear" in e.answered for e in self.last.log if (e.site, e.route) == (site, "query.declare"))
        return str(caught.value)


@pytest.fixture
def hospitals(sites, tmp_path):
    return Hospitals(tmp_path, sites)


def totals(model):
    return model.metrics.rows * np.array([model.terms["age"].mean, model.target_mean])


@pytest.mark.parametrize("way", ["empty cell", "missing code", "test fraction"])
def test_two_runs_whose_rows_differ_by_one(hospitals, way):
    table, base = hospitals.tables["site1"], {"features": "age,ward"}
    table.loc[7, ["age", "dose"]] = 97, np.nan
    second = {
        "empty cell": {},
        "missing code": base | {"na": "age=97"},
        "test fraction": base | {"test_fraction": 1 / 171},
    }[way]
    person = totals(hospitals.run("ignore", **base)) - totals(hospitals.run("ignore", **second))
    assert np.isclose(pd.concat(hospitals.tables.values())[["age", "y"]], person).all(axis=1).any()
    hospitals.run("refuse", **base)
    said = hospitals.refuses("ledger", "site3" if way == "test fraction" else "site1", **second)
    assert "one set of complete rows for all models" in said and not re.search(r" \d", said)
    assert "differ by 1 row(s)" in hospitals.last.complaints[0]
    assert hospitals.run("refuse", features="age").metrics.rows == 582


@pytest.mark.parametrize("job", [{"where": "age > {}", "features": "ward"}, {"formula": "y ~ sqrt(age - {}) + ward"}])
def test_a_run_that_stops_at_the_counts_of_rows_is_remembered(hospitals, job):
    ages = np.sort(hospitals.tables["site1"].age)
    hospitals.tables = {"site1": hospitals.tables["site1"]}

    def above(place):
        limit = ages[place : place + 2].mean()
        return {name: text.format(limit) for name, text in job.items()} | {"secure": "off", "reference": "ward=none"}

    with pytest.raises(InputError, match="has no level 'none'"):
        hospitals.run("refuse", **above(30))
    assert not any("sums" in each.answered for each in hospitals.last.log)
    hospitals.refuses("ledger", **above(31))


def test_a_held_out_row_whose_level_the_fit_never_saw(hospitals):
    table, job = hospitals.tables["site1"], {"test_fraction": 0.2}
    row = table.index[generator(0, "test", "site1").permutation(len(table))[0]]
    table.loc[row, "ward"] = "icu"

    def held_out(disclosure):
        return [hospitals.run(disclosure, features=each, **job).test_metrics.rows for each in ("age", "age,ward")]

    everybody, scored = held_out("ignore")
    assert everybody - scored == 1
    assert held_out("refuse") == [everybody, everybody - int(0.2 * len(table))]


def test_a_cell_that_is_filled_in_or_recoded_counts_as_a_row_that_differs(hospitals):
    hospitals.tables["site1"].loc[7, "age"] = 97
    hospitals.refuses("ledger", na="age=97", missing="mean")
    with pytest.raises(InputError, match="--recode changes too few cells"):
        hospitals.run("refuse", recode="age:97=0")


@pytest.mark.parametrize("ending", [".csv", ".xlsx", ".dta"])
@pytest.mark.thorough
def test_the_ledger_knows_the_rows_of_a_new_export_and_holds_none_that_can_be_read(hospitals, tmp_path, ending):
    table = hospitals.tables["site1"] = hospitals.tables["site1"].round(4).assign(exported=1.0)
    hospitals.run("refuse", features="age,dose,ward")
    again = table.sample(frac=1, random_state=0).iloc[:, ::-1].assign(exported=2.0, ward=lambda t: t.ward.str.upper())
    again = again.rename(columns=str.upper).assign(more=range(len(table)))
    hospitals.tables["site1"] = save(again, tmp_path / f"all{ending}")
    hospitals.run("refuse", features="age")
    hospitals.tables["site1"] = save(again[1:], tmp_path / f"fewer{ending}")
    hospitals.refuses("ledger", features="dose")
    stored = (tmp_path / "site1.refuse").read_bytes()
    values = table[["age", "dose", "y"]].to_numpy().ravel()
    forms = [form for value in values for form in (value.tobytes(), repr(float(value)).encode().ljust(6, b"0"))]
    assert not any(form in stored for form in [*forms, b"west", b"dose"])


def test_a_rare_value_that_one_job_counts_and_another_merges(hospitals):
    for table in hospitals.tables.values():
        table["stage"] = table.index % 3 + 1
    hospitals.tables["site1"].loc[7, "stage"] = 4
    hospitals.run("refuse", features="stage")
    assert "one coding" in hospitals.refuses("ledger", features="stage", categorical="stage", recode="stage:4=3")


def test_the_ledger_knows_rows_that_have_lost_a_column_and_changed_a_coding(hospitals):
    hospitals.run("refuse")
    hospitals.tables["site1"] = hospitals.tables["site1"][1:].drop(columns="age").replace({"east": "E"})
    hospitals.refuses("ledger", features="dose,ward")


@pytest.mark.thorough
def test_of_processes_that_race_for_one_ledger_only_one_gets_its_rows(tmp_path):
    script = f"""
import sys, pathlib, numpy as np
from silofit_client.gate.ledger import Ledger, RowSet
from silofit_client.tables.reading import Source
table, ledger = Source({{"x": np.arange(900.0)}}).read(), Ledger(pathlib.Path({str(tmp_path / "ledger")!r}))
print("ready", flush=True), input()
sets = (RowSet(np.arange(20 * n + int(sys.argv[1])), ["x"]) for n in range(1, 41))
print(*(int(not ledger.near(table, [["x"]], [each], 3, True)) for each in sets))
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [subprocess.Popen([sys.executable, "-c", script, str(extra)], **options) for extra in range(2)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 2
    for racer in racers:
        racer.stdin.write("\n")
    assert np.sum([list(map(int, racer.communicate()[0].split())) for racer in racers], axis=0).tolist() == [1] * 40


def test_a_damaged_ledger_stops_the_site_and_is_named(hospitals, tmp_path):
    (tmp_path / "site1.refuse").write_text("not a database" * 100)
    with pytest.raises(InputError, match="'site1'"):
        hospitals.run("refuse")
    assert "Cannot use the ledger" in hospitals.last.complaints[0]


def diabetics(tables):
    for table in tables.values():
        table["diabetic"] = table["insulin"] = 1.0 * (table.index % 4 == 0)
    tables["site1"].loc[8, "insulin"] = 0.0
    return tables["site1"].loc[8]


def test_two_coefficients_that_add_up_to_one_persons_cost(hospitals):
    person = diabetics(hospitals.tables)
    model = hospitals.run("ignore", features="diabetic,insulin")
    assert model.intercept + model.coefficients["diabetic"] == pytest.approx(person.y)
    assert "'diabetic' and 'insulin' have a rare combination" in hospitals.refuses(
        "min_level_rows", features="diabetic,insulin"
    )
    hospitals.refuses("min_level_rows", target="insulin", features="diabetic", strategy="fedavg")


@pytest.mark.parametrize("rows", [120, 40_000])
def test_leverage_is_found_where_no_cell_is_small(tmp_path, rows):
    tables = {name: table.assign(months=12 * table.age) for name, table in make_sites(3, rows).items()}
    tables["site1"].loc[7, "months"] += 1
    Hospitals(tmp_path, tables).refuses("leverage")


def test_a_vertical_run_that_shows_one_persons_other_columns(hospitals):
    person, table = diabetics(hospitals.tables), hospitals.tables["site1"].reset_index(names="id")
    hospitals.tables = {"site0": table[["id", "y"]], "site1": table[["id", "diabetic", "insulin"]]}
    model = hospitals.run("ignore", mode="vertical", id_column="id")
    assert model.intercept + model.coefficients["diabetic"] == pytest.approx(person.y, rel=1e-6)
    hospitals.refuses("min_level_rows", mode="vertical", id_column="id")
    hospitals.tables["site0"] = table[["id", "age", "y"]][:100]
    hospitals.refuses("min_level_rows", mode="transfer", id_column="id", source="site0")


def test_one_huge_bill(hospitals):
    hospitals.tables["site1"].loc[5, "y"] = 250_000
    model = hospitals.run("ignore")
    assert model.target_mean + model.target_sd * (model.metrics.rows - 1) ** 0.5 == pytest.approx(250_000, rel=1e-5)
    assert "250" not in hospitals.refuses("dominance")


def test_one_huge_residual_under_robust_errors(hospitals):
    table = hospitals.tables["site1"]
    table["y"] = 100 * table.age + 60 * (table.index == 5) + np.sin(table.index)
    hospitals.refuses("dominance", errors="hc1")


def test_a_median_that_is_one_persons_value(hospitals):
    hospitals.tables["site0"] = hospitals.tables["site0"][1:]
    ages, medians = pd.concat(hospitals.tables.values()).age, {}
    for disclosure in ("refuse", "ignore"):
        model = hospitals.run(disclosure, scaling="robust", l2=0.1)
        medians[disclosure] = hospitals.last.store.checkpoint.survey.plan.centre[0]
        assert bool({1, 2} & set(model.residuals.counts)) == (disclosure == "ignore")
    assert np.abs(ages - medians["ignore"]).min() < 1e-5
    assert np.abs(ages - medians["refuse"]).min() > 1e-4 and medians["refuse"] == pytest.approx(ages.median(), rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_no_interval_counts_fewer_rows_than_a_group(seed):
    random = np.random.default_rng(seed)
    values, least = random.normal(size=random.integers(5, 60)).round(seed % 3), random.integers(2, 6)
    edges = np.sort(random.normal(size=200))
    counts = count_below(np.array_split(values, 3), edges, least)
    assert all(step == 0 or step >= least for step in np.diff([0, *counts, len(values)]))
    assert np.abs(counts - (values < edges[:, None]).sum(axis=1)).max() < 2 * least


@pytest.mark.parametrize(
    ("names", "visits", "rule"),
    [([f"Patient {n}" for n in range(50)], 12, "max_levels"), (["a", "b" * 81], 60, "max_level_length")],
)
def test_names_that_become_levels(hospitals, names, visits, rule):
    hospitals.tables = make_sites(3, rows=600)
    hospitals.tables["site1"]["ward"] = np.resize(np.repeat(names, visits), 617)
    assert names[-1] in hospitals.run("ignore").levels["ward"]
    hospitals.refuses(rule)
    assert names[-1].encode() not in hospitals.last.received()


def test_levels_for_most_rows_are_refused_by_their_share(sites):
    with pytest.raises(InputError, match="max_level_share"):
        Wiring(sites, Policy(disclosure="refuse", max_level_share=0.02)).fit()


def test_totals_are_never_opened_with_a_site_and_again_without_it(hospitals, sites):
    def late(site, message, answer):
        if (site, message.metadata.message_type) == ("site1", "query.gram"):
            wiring.gates[site] = Gate(site=wiring.sites[site], policy=Policy(min_rows=10**6))
        return answer(message)

    wiring = Wiring(sites, Policy(), meddle=late)
    with pytest.raises(InputError, match="again without it"):
        wiring.fit(strategy="exact", secure="on", skip_refusing_sites=True)
    assert [each.route for each in wiring.log if each.site == "site0"].count("query.means") == 1

    def reopened(disclosure):  # by a server that tries it all the same
        session = open_session(hospitals.wiring(disclosure).grid, hospitals.last.setup(strategy="exact", secure="on"))
        convene(session)
        request = Means(plan=procedure_for(session.job.analysis).survey(session).plan)
        return session.federation.ask(request)["totals"] - session.federation.ask(request, list(sites)[1:])["totals"]

    assert reopened("ignore")[0] == pytest.approx(sites["site0"].age.sum())
    with pytest.raises(RefusalError, match="already opened"):
        reopened("refuse")


def test_other_sites_levels_are_refused_before_any_sum_and_the_run_can_go_on(sites):
    sites["site0"] = sites["site0"].assign(ward=[f"w{n % 30}" for n in range(120)])
    wiring = Wiring(sites, policies={"site1": Policy(min_rows_per_term=10)})
    assert "site1" not in wiring.fit(strategy="exact", skip_refusing_sites=True).sites
    assert not any("sums" in each.answered for each in wiring.log if each.site == "site1")
    with pytest.raises(InputError, match="min_rows_per_term"):
        (wiring := Wiring(sites, policies={"site0": Policy(min_rows_per_term=10)})).fit()
    assert b"w29" not in wiring.received()


def test_mae_batches_of_nearly_the_whole_table(hospitals):
    """Two rounds' steps, at intercepts on either side of one person's value, differ by that person's row."""
    table = hospitals.tables["site1"][:61]
    hospitals.tables, job = {"site1": table}, {"strategy": "fedavg", "loss": "mae", "batch_size": 60, "secure": "off"}
    hospitals.run("ignore", rounds=1, features="age", scaling="none", **job)
    asked = Train.unpack(next(each for each in hospitals.last.log if each.route == Train.route).asked["request"])
    session = open_session(hospitals.last.grid, hospitals.last.setup(**job))
    convene(session)
    person = table.loc[table.y.idxmax()]

    def gradient(intercept):
        request = asked.but(coefficients=np.array([intercept - asked.plan.target_centre, 0]), epochs=1, step=1e-9)
        return (request.coefficients - session.federation.ask(request)["coefficients"] / 61) * 60 / 1e-9

    assert (gradient(person.y + 0.01) - gradient(person.y - 0.01))[1] / 2 == pytest.approx(person.age, rel=1e-3)
    hospitals.refuses("allow_full_batch_mae", **job)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.thorough
def test_a_refusal_carries_no_number_from_the_data_and_no_sum_leaves_before_it(seed, cli, tmp_path):
    random = np.random.default_rng(seed)
    tables = make_sites(3, rows=int(random.integers(8, 150)), seed=seed)
    for table in tables.values():
        table["flag"] = 1.0 * (random.random(len(table)) < random.choice([0.05, 0.5, 0.5]))
        table.loc[: random.choice([-1, -1, 0, 5]), "dose"] = np.nan
        table.loc[3, "y"] *= random.choice([1, 1, 1, 1, 1000])
    choices = {
        "strategy": ["exact", "fedavg", "fedsvrg"],
        "loss": ["mse", "mse", "huber", "mae"],
        "delta": ["auto", 1e-6, 2.0],
        "missing": ["drop", "mean"],
        "test_fraction": [0, 0, 0.02, 0.3],
        "features": ["age", "age,dose", "age,ward", "dose,ward,flag"],
    }
    job = {name: each[random.integers(len(each))] for name, each in choices.items()} | {"rounds": 2}
    wiring, refusing = Wiring(tables, Policy(disclosure="refuse")), set()
    try:
        wiring.fit(secure="on", **job)
    except InputError:
        faults = {each.site: json.loads(each.answered["fault"][0]) for each in wiring.log if "fault" in each.answered}
        assert not any({"sums", "masked"} & each.answered.keys() for each in wiring.log)
        assert not any(re.search(r"\d", fault["text"].partition(":")[2]) for fault in faults.values())
        refusing = set(faults)
    (tmp_path / "policy.toml").write_text('disclosure = "refuse"')
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in job.items()]
    for name, table in tables.items():  # and `check` gives the same verdict, and leaves no ledger
        status = cli(
            "check", save(table, tmp_path / f"{name}.csv"), "--policy", tmp_path / "policy.toml", "--target=y", *flags
        )[0]
        assert status == 2 * (name in refusing)
    assert not (tmp_path / "ledger.sqlite").exists()


def test_no_error_carries_one_sites_levels_to_another(sites):
    sites["site1"]["ward"] = sites["site1"].ward.replace("west", "hospice")
    wiring = Wiring(sites, Policy())
    with pytest.raises(InputError, match="hospice"):
        wiring.fit(reference="ward=south")
    assert not any(b"hospice" in piece for each in wiring.log for piece in each.asked["request"])


@pytest.mark.parametrize("job", [{}, {"site_effects": True}])
def test_a_sites_model_holds_no_other_sites_figures_and_predicts_the_same(sites, tmp_path, job):
    sites["site2"].loc[:9, "dose"] = np.nan
    wiring = Wiring(sites, Policy())
    wiring.sites["site0"].out = tmp_path
    whole, copy = silofit.Model(wiring.fit(strategy="exact", **job)), silofit.load(tmp_path)
    sent = b"".join(
        next(each for each in wiring.log if (each.site, each.route) == ("site0", "query.finish")).asked["request"]
    )
    other = whole.sites["site2"]
    secrets = [other.metrics.rmse, *other.means.values(), (whole.site_intercepts or {"site2": 0.123456})["site2"]]
    assert not any(repr(each).encode() in sent for each in secrets) and b"dose 10" not in sent
    assert copy.sites["site0"] == whole.sites["site0"] and copy.sites["site2"].missing == {}
    np.testing.assert_allclose(*(each.predict_interval(sites["site0"], site="site0") for each in (copy, whole)))


def test_a_sites_console_says_when_a_run_is_not_masked_and_why(sites, capfd):
    Wiring(dict(list(sites.items())[:2])).fit(rounds=2, secure="off")
    assert capfd.readouterr().err.count("sums are not masked, so the server sees them: --secure is off.") == 2
    Wiring(sites).fit(rounds=2, secure="on")
    assert "not masked" not in capfd.readouterr().err


def test_the_audit_log_tells_jobs_apart_and_names_the_rows_and_the_group(sites, tmp_path):
    sites["site0"].loc[5, "y"], logs = 25.0625, []
    for number, job in enumerate([{}, {"l2": 0.1}, {"features": "age"}, {"na": "age=1"}, {"errors": "hc1"}]):
        wiring = Wiring(sites, Policy())
        wiring.gates["site0"].audit = path = tmp_path / str(number)
        wiring.fit(strategy="exact", secure="on", **job)
        logs.append([json.loads(line) | {"time": 0, "bytes": 0} for line in path.read_text().splitlines()])
    assert len(set(map(json.dumps, logs))) == 5 and "25.0625" not in json.dumps(logs)
    gram = next(each for each in logs[2] if each["request"] == "query.gram")
    assert (gram["columns"], gram["rows"], gram["group"]) == (["y", "age"], 120, list(sites))
    assert logs[1][0]["options"]["job"]["l2"] == "0.1"


def test_a_kit_comes_with_a_policy_that_refuses_and_shows_every_default(processes):
    path = processes.provision(["a"]) / "sites" / "a" / "policy.toml"
    policy = Policy.load(path)
    assert policy == Policy(disclosure="refuse", ledger=path.with_name("ledger.sqlite"))
    path.write_text(re.sub(r"^# (\w+ = )", r"\1", path.read_text(), flags=re.MULTILINE))
    assert Policy.load(path).model_dump() == policy.model_dump() | {"max_level_share": 0.333}


def test_every_documented_client_passes_a_policy():
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])
    commands = re.findall(r"^ *silofit client .*", pages.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 2 and all("--policy" in each for each in commands)


def test_compare_holds_the_sites_to_a_policy(cli, files, tmp_path):
    (tmp_path / "policy.toml").write_text("min_rows = 125")
    status, _, err = cli(
        "compare", *files, "--target", "y", "--policy", tmp_path / "policy.toml", "--out", tmp_path / "out"
    )
    assert status == 2 and "min_rows = 125" in err
