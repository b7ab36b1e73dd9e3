"""Each way of singling a person out: it works from ordinary outputs under "ignore", and is stopped under "refuse".

The guards meet each table in every layout: in memory and streamed, with one row for a person and with several.
"""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit_client.answers.answer import FOOTPRINTS
from silofit_client.answers.footprint import over_the_rows
from silofit_client.gate import steps
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_client.rules.inputs import Limits, People
from silofit_client.rules.suppression import Suppression
from silofit_client.rules.weights import Weighting
from silofit_client.training import descent
from silofit_common.design.outcome import TimeToEvent, YesOrNo
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Number
from silofit_common.errors import InputError
from silofit_common.likelihoods.cox import Cox
from silofit_common.likelihoods.glm import Logistic
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.results.flow import flow_table
from silofit_common.seeds import generator
from silofit_common.spec.job import make_job
from silofit_common.spec.study import Study
from silofit_common.statistics.fitting import Expand
from silofit_common.statistics.performance import Predicted
from silofit_common.statistics.request import Fault
from silofit_common.statistics.survey import Means
from silofit_common.statistics.training import Fold, Train
from silofit_common.wire.envelope import request_parts
from silofit_server.analyses.lookup import procedure_for
from silofit_server.federation.federation import RefusalError
from support.layouts import SMALL_PARTS
from support.tables import make_sites
from support.ward import save
from support.wiring import Wiring


class Hospitals:
    """Each run meets sites that have just been restarted, with their ledgers on disk."""

    def __init__(self, layout, tables):
        self.layout, self.tables = layout, tables
        self.folder = layout.folder
        self.endings = {}  # of the sites whose table is a file of that kind

    def wiring(self, disclosure):
        policies = {
            name: Policy(disclosure=disclosure, ledger=self.folder / f"{name}.{disclosure}") for name in self.tables
        }
        layout = self.layout if disclosure == "refuse" else replace(self.layout, copies=1)
        self.last = layout.wiring(self.tables, policies=policies, endings=self.endings)
        return self.last

    def run(self, disclosure, **job):
        return self.wiring(disclosure).fit(**{"strategy": "exact", "secure": "on"} | job)

    def refuses(self, rule, site="site1", **job):
        with pytest.raises(InputError, match=f"'{site}'.*: refused, by {rule}") as caught:
            self.run("refuse", **job)
        assert not self.last.sent_sums()
        assert not any("clear" in e.answered for e in self.last.log if (e.site, e.route) == (site, "query.declare"))
        return str(caught.value)

    def blurs(self, why, **job):
        model = self.run("refuse", **job)
        assert model.blurred
        assert why in " ".join(model.notes)
        return model


@pytest.fixture
def hospitals(sites, layout):
    return Hospitals(layout, sites)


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
    assert np.isclose(pd.concat(hospitals.tables.values())[["age", "y"]], person, rtol=1e-9, atol=0).all(axis=1).any()
    first = hospitals.run("refuse", **base)
    assert not first.blurred
    person = totals(first) - totals(hospitals.blurs("its rows differ from those of an answer of 20", **second))
    # A leak is exact to the last digits. At five digits, one of these 1,164 cells would now and then match by chance.
    cells = pd.concat(hospitals.tables.values())[["age", "y"]]
    assert not np.isclose(cells, person / hospitals.layout.copies, rtol=1e-9, atol=0).any()
    assert not hospitals.run("refuse", features="age").blurred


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
    hospitals.blurs("its rows differ", **above(31) | {"reference": None})


def test_a_held_out_row_whose_level_the_fit_never_saw(hospitals):
    table, job = hospitals.tables["site1"], {"test_fraction": 0.2}
    row = table.index[generator(0, "test", "site1").permutation(len(table))[0]]
    table.loc[row, "ward"] = "icu"

    def held_out(disclosure):
        return [hospitals.run(disclosure, features=each, **job).test_metrics.rows for each in ("age", "age,ward")]

    everybody, scored = held_out("ignore")
    assert everybody - scored == 1
    if hospitals.layout.copies > 1:  # her other rows are not held out
        hospitals.refuses("min_level_rows", features="age,ward", **job)
        return
    assert held_out("refuse") == [everybody, everybody - int(0.2 * len(table))]


def test_a_cell_that_is_filled_in_or_recoded_counts_as_a_row_that_differs(hospitals):
    hospitals.tables["site1"].loc[7, "age"] = 97
    hospitals.refuses("min_level_rows", na="age=97", missing="mean")
    hospitals.run("refuse")
    hospitals.blurs("could show a person", recode="age:97=50")


@pytest.mark.parametrize("ending", [".csv", ".xlsx", ".dta"])
@pytest.mark.thorough
def test_the_ledger_knows_the_same_rows_in_another_file_and_holds_none_that_can_be_read(hospitals, tmp_path, ending):
    hospitals.tables = {name: each.replace({"ward": {"west": "west wing"}}) for name, each in hospitals.tables.items()}
    table = hospitals.tables["site1"] = hospitals.tables["site1"].round(4).assign(exported=1.0)
    hospitals.run("refuse", features="age,dose,ward")
    again = table.iloc[:, ::-1].assign(exported=2.0, ward=lambda t: t.ward.str.upper())
    again = again.rename(columns=str.upper).assign(more=range(len(table)))
    hospitals.tables["site1"], hospitals.endings["site1"] = again, ending
    hospitals.run("refuse", features="age")
    hospitals.tables["site1"] = again[1:]
    hospitals.blurs("the table has changed", features="dose")
    stored = (tmp_path / "site1.refuse").read_bytes()
    values = table[["age", "dose", "y"]].to_numpy().ravel()
    forms = [form for value in values for form in (value.tobytes(), repr(float(value)).encode().ljust(6, b"0"))]
    assert not any(form in stored for form in [*forms, b"west wing"])


def test_a_rare_value_that_one_job_counts_and_another_merges(hospitals):
    for table in hospitals.tables.values():
        table["stage"] = table.index % 3 + 1
    hospitals.tables["site1"].loc[7, "stage"] = 4
    hospitals.run("refuse", features="stage")
    hospitals.blurs("could show a person", features="stage", categorical="stage", recode="stage:4=3")


def test_the_ledger_knows_rows_that_have_lost_a_column_and_changed_a_coding(hospitals):
    hospitals.run("refuse")
    hospitals.tables["site1"] = hospitals.tables["site1"][1:].drop(columns="age").replace({"east": "E"})
    hospitals.blurs("the table has changed", features="dose,ward", categorical="ward", recode="ward:E=east")


@pytest.mark.thorough
def test_of_processes_that_race_for_one_ledger_only_one_gets_exact_sums(tmp_path):
    script = """
import sys, numpy as np, silofit
table = {"x": np.arange(900.0), "y": np.sin(np.arange(900))}
print("ready", flush=True), input()
for n in range(1, 11):
    where = f"x < {40 * n + int(sys.argv[1])}"
    model = silofit.fit({"a": table}, formula="y ~ 1", where=where, strategy="exact", policy=sys.argv[2])
    print(int(not model.file.blurred))
"""
    (tmp_path / "policy.toml").touch()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [
        subprocess.Popen([sys.executable, "-c", script, str(extra), tmp_path / "policy.toml"], **options)
        for extra in range(2)
    ]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 2
    for racer in racers:
        racer.stdin.write("\n")
    assert np.sum([list(map(int, racer.communicate()[0].split())) for racer in racers], axis=0).tolist() == [1] * 10


def test_an_answer_that_is_given_during_a_screening_counts_against_it(tmp_path, monkeypatch):
    table = {"x": np.arange(900.0), "y": np.sin(np.arange(900))}
    policy = Policy(ledger=tmp_path / "ledger.sqlite")
    job = {"target": None, "formula": "y ~ 1", "strategy": "exact"}
    judge = steps.PooledScreening
    meanwhile = []

    def judge_after_another_run(*arguments):
        monkeypatch.setattr(steps, "PooledScreening", judge)
        meanwhile.append(Wiring({"a": table}, policy).fit(where="x < 400", **job))
        return judge(*arguments)

    monkeypatch.setattr(steps, "PooledScreening", judge_after_another_run)
    model = Wiring({"a": table}, policy).fit(where="x < 401", **job)
    assert not meanwhile[0].blurred
    assert model.blurred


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
    assert "a combination of 'diabetic' and 'insulin'" in hospitals.refuses("leverage", features="diabetic,insulin")
    hospitals.refuses("leverage", target=None, formula="y ~ diabetic + insulin")
    hospitals.refuses("leverage", target="insulin", features="diabetic", strategy="fedavg")


@pytest.mark.parametrize("rows", [120, 40_000])
def test_leverage_is_found_where_no_cell_is_small(layout, rows, monkeypatch):
    for module, name, size in SMALL_PARTS if layout.is_streamed else ():  # as many parts, however many rows
        monkeypatch.setattr(module, name, size * layout.copies * rows // 120)
    tables = {name: table.assign(months=12 * table.age) for name, table in make_sites(3, rows).items()}
    tables["site1"].loc[7, "months"] += 1
    Hospitals(layout, tables).refuses("leverage")


def test_a_vertical_run_that_shows_one_persons_other_columns(hospitals):
    person, table = diabetics(hospitals.tables), hospitals.tables["site1"].reset_index(names="id")
    hospitals.tables = {"site0": table[["id", "y"]], "site1": table[["id", "diabetic", "insulin"]]}
    model = hospitals.run("ignore", mode="vertical", id_column="id")
    assert model.intercept + model.coefficients["diabetic"] == pytest.approx(person.y, rel=1e-6)
    hospitals.refuses("leverage", mode="vertical", id_column="id", features="diabetic,insulin")
    hospitals.tables["site0"] = table[["id", "age", "y"]][:100]
    with pytest.raises(InputError, match="'site1': refused, by leverage"):
        hospitals.run("refuse", mode="transfer", id_column="id", source="site0", features="age,diabetic,insulin")
    assert "query.cross" not in hospitals.last.routes()


def test_one_huge_bill(hospitals):
    hospitals.tables["site1"].loc[5, "y"] = 250_000
    model = hospitals.run("ignore")
    assert model.target_mean + model.target_sd * (model.metrics.rows - 1) ** 0.5 == pytest.approx(250_000, rel=1e-5)
    assert "250" not in hospitals.refuses("leverage")


def test_one_huge_residual_under_robust_errors(hospitals):
    for name, table in hospitals.tables.items():
        table["y"] = 100 * table.age + 60 * (table.index == 5) * (name == "site1") + np.sin(table.index) / 10
    hospitals.refuses("leverage", errors="hc1")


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
    blocks = (People.with_values(None, each) for each in np.array_split(values, 3))
    counts = Suppression(Limits(min_level_rows=least)).count_below(blocks, edges)
    assert all(step == 0 or step >= least for step in np.diff([0, *counts, len(values)]))
    assert np.abs(counts - (values < edges[:, None]).sum(axis=1)).max() < 2 * least


@pytest.mark.parametrize("keep_ties", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_no_step_in_the_counts_lies_at_the_value_of_a_person_with_several_rows(seed, keep_ties):
    random = np.random.default_rng(seed)
    ages = random.normal(60, 10, 30)
    person = random.permutation(np.repeat(np.arange(30), random.integers(1, 9, 30)))
    blocks = (People.with_values(each, ages[each]) for each in np.array_split(person, 3))
    around = np.add.outer(ages, [-1e-9, 1e-9]).ravel()
    below, above = Suppression(Limits(min_level_rows=3)).count_below(blocks, around, keep_ties).reshape(-1, 2).T
    assert below.tolist() == above.tolist()
    assert np.abs(below - (ages[person] < ages[:, None]).sum(axis=1)).max() < 4 * 8


@pytest.mark.parametrize(
    ("names", "visits", "rule"),
    [([f"Patient {n}" for n in range(50)], 12, "max_levels"), (["a", "b" * 81], 60, "max_level_length")],
)
def test_names_that_become_levels(hospitals, names, visits, rule):
    hospitals.tables = make_sites(3, rows=600)
    hospitals.tables["site1"]["ward"] = np.resize(np.repeat(names, visits), 617)
    assert names[-1] in hospitals.run("ignore", categorical="ward").levels["ward"]
    hospitals.refuses(rule)
    assert names[-1].encode() not in hospitals.last.received()


def test_levels_for_most_rows_are_refused_by_their_share(sites, layout):
    with pytest.raises(InputError, match="max_level_share"):
        layout.wiring(sites, Policy(disclosure="refuse", max_level_share=0.02)).fit()


def test_totals_are_never_opened_with_a_site_and_again_without_it(hospitals, sites):
    def late(site, message, answer):
        if (site, message.metadata.message_type) == ("site1", "query.gram"):
            wiring.gates[site] = Gate(
                site=wiring.sites[site], policy=Policy(deny_columns=["age"], require_approval=False)
            )
        return answer(message)

    wiring = Wiring(sites, Policy(), meddle=late)
    with pytest.raises(InputError, match="Repeating them without that site"):
        wiring.fit(strategy="exact", secure="on", skip_refusing_sites=True)
    assert [each.route for each in wiring.log if each.site == "site0"].count("query.means") == 1

    def reopened(disclosure):  # by a server that tries it all the same
        session = hospitals.wiring(disclosure).session(strategy="exact", secure="on")
        request = Means(plan=procedure_for(session.job.analysis).survey(session).plan)
        return session.federation.ask(request)["totals"] - session.federation.ask(request, list(sites)[1:])["totals"]

    assert reopened("ignore")[0] == pytest.approx(sites["site0"].age.sum())
    with pytest.raises(RefusalError, match="already opened"):
        reopened("refuse")


def test_a_refusing_site_sends_no_sum_and_no_level_and_the_run_can_go_on(sites, layout):
    sites["site0"] = sites["site0"].assign(ward=[f"side room {n % 30}" for n in range(120)])
    wiring = layout.wiring(sites)
    assert list(wiring.fit(strategy="exact", skip_refusing_sites=True).sites) == ["site1", "site2", "site3"]
    assert not wiring.sent_sums("site0") and b"side room" not in wiring.received()


def test_mae_batches_of_nearly_the_whole_table(hospitals):
    """Two rounds' steps, at intercepts on either side of one person's value, differ by that person's row."""
    table = hospitals.tables["site1"][:61]
    hospitals.tables, job = {"site1": table}, {"strategy": "fedavg", "loss": "mae", "batch_size": 60, "secure": "off"}
    hospitals.run("ignore", rounds=1, features="age", scaling="none", **job)
    asked = Train.unpack(next(each for each in hospitals.last.log if each.route == Train.route).asked["request"])
    session = hospitals.last.session(**job)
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
        "loss": ["mse", "mse", "mae"],
        "missing": ["drop", "mean"],
        "secure": ["on", "off"],
        "test_fraction": [0, 0, 0.02, 0.3],
        "features": ["age", "age,dose", "age,ward", "dose,ward,flag"],
    }
    job = {name: each[random.integers(len(each))] for name, each in choices.items()} | {"rounds": 2}
    wiring, said = Wiring(tables, Policy()), ""
    try:
        wiring.fit(**job)
    except InputError as error:
        said = str(error)
        assert not wiring.sent_sums()
        assert not re.search(r"\d", re.sub(r"site\d|= \d+:|~ 1", "", said))
    (tmp_path / "policy.toml").touch()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in job.items()]
    for name, table in tables.items():  # `check` gives the same verdict, unless it says that other sites decide it
        path = save(table, tmp_path / f"{name}.csv")
        status, shown, _ = cli("check", path, "--policy", tmp_path / "policy.toml", "--target=y", *flags)
        assert status == 2 * (f"'{name}'" in said) or (status == 0 and "only if the other sites' rows do" in shown)
    assert not (tmp_path / "ledger.sqlite").exists()


def test_no_error_carries_one_sites_levels_to_another(sites, layout):
    sites["site1"]["ward"] = sites["site1"].ward.replace("west", "hospice")
    wiring = layout.wiring(sites)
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
    assert logs[1][1]["options"]["job"]["l2"] == "0.1"


def test_a_kit_comes_with_a_policy_that_refuses_and_shows_every_default(processes):
    path = processes.provision(["a"]) / "sites" / "a" / "policy.toml"
    policy = Policy.load(path)
    assert policy == Policy(disclosure="refuse", ledger=path.with_name("ledger.sqlite"))
    path.write_text(re.sub(r"^# (\w+ = )", r"\1", path.read_text(), flags=re.MULTILINE))
    assert Policy.load(path).model_dump() == policy.model_dump() | {"max_level_share": 0.333}


def test_compare_holds_the_sites_to_a_policy(cli, files, tmp_path):
    (tmp_path / "policy.toml").write_text("min_rows = 600")
    status, _, err = cli(
        "compare", *files, "--target", "y", "--policy", tmp_path / "policy.toml", "--out", tmp_path / "out"
    )
    assert status == 2 and "min_rows = 600" in err


def numbered(tables):
    for place, table in enumerate(tables.values()):
        table["mrn"] = 1000 * place + table.index
        table["sex"] = np.where(table.index % 2, "F", "M")
    return tables["site1"].loc[17]


@pytest.mark.parametrize("size", [1, 1e-4, 1e-8])
@pytest.mark.parametrize("form", ["I(dose + {}) ~ dose + age", "dose ~ dose2 + age + offset({})"])
def test_a_formula_with_a_spike_at_one_person(hospitals, form, size):
    person = numbered(hospitals.tables)
    for table in hospitals.tables.values():
        table["dose2"] = table.dose
    job = {"target": None, "formula": form.format(f"{size} * exp(-50 * (mrn - 1017)^2)")}
    model = hospitals.run("ignore", **job)
    rows = pd.concat(hospitals.tables.values())
    design = np.column_stack([np.ones(len(rows)), rows.dose, rows.age])
    slopes = np.array([model.intercept, *model.coefficients.values()]) - [0, 1, 0]
    found = design.T @ design @ slopes
    assert found[2] / found[0] == pytest.approx(person.age, rel=1e-2)
    hospitals.refuses("(leverage|min_level_rows)", **job)


def test_huber_with_a_delta_that_one_residual_passes(hospitals):
    rows = pd.concat(hospitals.tables.values())
    design = np.column_stack([np.ones(len(rows)), rows.age])
    plain = np.linalg.lstsq(design, rows.y)[0]
    sizes = np.abs(rows.y - design @ plain).to_numpy()
    job = {"features": "age", "loss": "huber", "delta": np.sort(sizes)[-2:].mean()}
    huber = hospitals.run("ignore", **job)
    found = design.T @ design @ (plain - [huber.intercept, huber.coefficients["age"]])
    assert found[1] / found[0] == pytest.approx(rows.age.iloc[sizes.argmax()], rel=1e-3)
    with pytest.raises(InputError, match="the residuals beyond δ"):
        hospitals.run("refuse", **job)
    assert "evaluate.final" not in hospitals.last.routes()


def test_a_copy_of_the_weights_with_one_trimmed(hospitals):
    person = numbered(hospitals.tables)
    for table in hospitals.tables.values():
        table["w"] = 1.0 + table.index % 5
        table["trimmed"] = table.w - (table.mrn == 1017)
    totals = []
    for weights in ("w", "trimmed"):
        hospitals.run("ignore", features="age", weights=weights)
        survey = hospitals.last.store.checkpoint.survey
        totals.append(survey.weighted_mean * survey.plan.mean_weight * survey.rows)
    assert totals[0] - totals[1] == pytest.approx(person.y)
    hospitals.run("refuse", features="age", weights="w")
    hospitals.blurs("could show a person", features="age", weights="trimmed")


def test_three_filters_that_each_differ_by_many_and_together_by_one(hospitals):
    numbered(hospitals.tables)
    filters = [None, 'sex == "F" | mrn == 1018', 'sex == "M"']
    everybody, women_and_him, men = (totals(hospitals.run("ignore", where=each, features="age")) for each in filters)
    np.testing.assert_allclose(
        women_and_him + men - everybody, hospitals.tables["site1"].loc[18, ["age", "y"]].tolist()
    )
    for each in filters[:2]:
        hospitals.run("refuse", where=each, features="age")
    hospitals.blurs("its rows differ", where=filters[2], features="age")


def test_a_missing_code_does_not_show_that_a_person_is_there(hospitals):
    numbered(hospitals.tables)
    assert "drops 1 of" in " ".join(hospitals.run("ignore", features="age,mrn", na="mrn=1017").notes)
    said = []
    for number in (1017, 999):
        wiring = hospitals.layout.wiring(hospitals.tables)
        model = wiring.fit(strategy="exact", features="age,mrn", na=f"mrn={number}")
        table = [line[2:-1] for line in flow_table(model).lines]
        said.append(([note.replace(str(number), "") for note in model.notes], table, model.sites["site1"].dropped))
    assert said[0] == said[1]


def visits(tables):
    return {
        name: table[:48].assign(patient=[f"{name} person {n // 4}" for n in range(48)])
        for name, table in tables.items()
    }


@pytest.mark.parametrize("job", [{"features": "who"}, {"target": None, "describe": ["y"], "by": "who"}])
def test_the_names_of_patients_with_four_visits_each(hospitals, job):
    hospitals.tables = {
        name: each.rename(columns={"patient": "who"}) for name, each in list(visits(hospitals.tables).items())[:3]
    }
    job = job | {"categorical": "who"}
    hospitals.run("ignore", **job)
    assert b"site1 person 7" in hospitals.last.received()
    if "by" in job:
        assert {line.group for line in hospitals.run("refuse", **job).lines} <= {"all", "(other)"}
    else:
        hospitals.refuses("level names", **job)
    assert b"person 7" not in hospitals.last.received()


def test_with_a_person_column_people_are_counted_and_not_rows(sites):
    tables = visits(sites)
    tables["site1"].loc[:7, "ward"] = "hospice"
    job = {"strategy": "exact", "features": "age,ward"}
    assert "ward=hospice" in Wiring(tables, Policy(one_row_each=True)).fit(**job).coefficients
    with pytest.raises(InputError, match="'site1': refused, by min_level_rows = 3: column 'ward'"):
        Wiring(tables, Policy(person="patient")).fit(**job)
    with pytest.raises(InputError, match="only be a cluster, a random group or an id"):
        Wiring(tables, Policy(person="patient")).fit(features="age", where='patient != "x"')
    assert Wiring(tables, Policy(person="patient")).fit(strategy="exact", features="age", cluster="patient").rows == 192


@pytest.mark.parametrize("change", ["swapped", "added", "added, and then split"])
def test_a_new_export_that_differs_by_one_person(hospitals, change):
    numbered(hospitals.tables)
    table = hospitals.tables["site1"]
    later = table.assign(exported=2.0)
    if change == "swapped":
        later.loc[17, ["age", "y"]] = 50.0, 10.0
    first = table.assign(exported=1.0) if change == "swapped" else table.drop(17).assign(exported=1.0)
    filters = ['sex == "F"', 'sex == "M"'] if "split" in change else [None]

    def run(disclosure, rows, where=None):
        hospitals.tables["site1"] = rows
        return totals(hospitals.run(disclosure, features="age", where=where))

    before = run("ignore", first)
    found = sum(run("ignore", later, each) for each in filters) - before
    found = [50, 10] - found if change == "swapped" else found
    np.testing.assert_allclose(found, table.loc[17, ["age", "y"]].tolist())
    run("refuse", first)
    found = sum(run("refuse", later, each) for each in filters) / hospitals.layout.copies - before
    assert "the table has changed" in hospitals.last.heard
    assert not np.isclose([found, [50, 10] - found], table.loc[17, ["age", "y"]].tolist(), rtol=1e-3).any()


@pytest.mark.parametrize("fold", [None, Fold(folds=5, index=0)], ids=["all the rows", "a fold"])
@pytest.mark.parametrize("family", ["binomial", "cox"])
def test_coefficients_that_put_all_of_a_fits_weight_on_one_person(layout, family, fold):
    """Her weight alone is in the Hessian, so two of its entries give her age."""
    table = pd.DataFrame(
        {"age": 20 + 0.6 * np.arange(150), "y": np.arange(150) % 3 > 0, "days": np.arange(150) % 7 + 1.0}
    )
    table = table.astype(float).assign(days=lambda rows: rows.days.where(rows.index != 149, 9.0))
    if family == "cox":  # the oldest is at risk at every death
        outcome, likelihood, parameters = TimeToEvent(name="y", stop="days"), Cox(), [-50 * 109.4, 50.0]
    else:  # only she has a fitted chance that is not near 0 or 1
        outcome, likelihood, parameters = YesOrNo(name="y"), SumOfLosses(loss=Logistic()), [-50 * 109.4, 50.0]
    plan = Plan.unscaled(Selection(outcome=outcome, features=("age",)), (Number(column="age"),), {})
    request = Expand(plan=plan, likelihood=likelihood, parameters=np.array(parameters), fold=fold)
    if family == "binomial" and not fold:
        answer = Wiring({"a": table}).gates["a"].answer(Expand, request_parts(request))
        weight, by_age, _ = request.split(np.frombuffer(answer["sums"][0]))["hessian"]
        assert by_age / weight == pytest.approx(109.4)
    gate = replace(layout, copies=30 if layout.copies > 1 else 1).wiring({"a": table}).gates["a"]
    assert "sums" in gate.answer(Expand, request_parts(request.but(parameters=np.zeros(2))))
    assert "the fit's weights" in Fault.unpack(gate.answer(Expand, request_parts(request))["fault"]).text


def test_a_guard_that_cannot_tell_whose_rows_it_is_given_refuses(sites, monkeypatch):
    def without_people(site, request):
        weights = Weighting("the weights", "", lambda: [People(None, np.ones(48))])
        return over_the_rows(site, request).weighted_by(weights)

    monkeypatch.setitem(FOOTPRINTS, Means, without_people)
    assert Wiring(visits(sites), Policy(one_row_each=True)).fit(strategy="exact", features="age").rows == 192
    with pytest.raises(InputError, match="cannot tell whose rows are in this sum"):
        Wiring(visits(sites), Policy(person="patient")).fit(strategy="exact", features="age")


def test_two_models_that_differ_by_one_person_and_hold_rows_out(hospitals):
    """Each model's totals over its training rows and its held-out rows are those over all its rows."""
    hospitals.tables["site1"].loc[7, "dose"] = np.nan

    jobs = [{"features": each, "test_fraction": 0.3} for each in ("age", "age,dose")]
    with_her, without = (hospitals.run("ignore", **job) for job in jobs)
    assert with_her.rows + with_her.test_metrics.rows - without.rows - without.test_metrics.rows == 1
    hospitals.run("refuse", **jobs[0])
    second = hospitals.run("refuse", **jobs[1])
    assert second.test_metrics.rows == sum(site.held_out for name, site in second.sites.items() if name != "site1")


def test_a_number_that_is_zero_but_in_the_many_visits_of_two_people(sites):
    tables = {name: table.assign(patient=table.index // 12, hours=0.0) for name, table in sites.items()}
    tables["site1"].loc[:23, "hours"] = 10 + np.arange(24) % 12 + np.arange(24) / 100
    assert Wiring(tables, Policy(one_row_each=True)).fit(strategy="exact", features="hours").rows == 582
    with pytest.raises(InputError, match="'hours' has one value for all but a few people"):
        Wiring(tables, Policy(person="patient")).fit(strategy="exact", features="hours")


def test_a_mean_and_an_sd_that_one_person_dominates_are_suppressed(layout, sites):
    table = sites["site0"]
    table.loc[5, "y"] = table.y.mean() + 20 * table.y.std()
    lines = layout.wiring({"a": table}).fit(target=None, describe=["y", "age"]).lines
    means = {line.variable: line.value for line in lines if line.statistic == "mean"}
    assert means == {"y": None, "age": pytest.approx(table.age.mean())}


def test_coefficients_so_steep_that_every_weight_is_zero(layout, sites):
    """Two steps on either side of one person's age differ by her outcome."""
    table = sites["site0"].assign(y=lambda rows: 1.0 * (rows.index % 3 == 0))
    her = table.loc[7]
    plan = Plan.unscaled(Selection(outcome=YesOrNo(name="y"), features=("age",)), (Number(column="age"),), {})

    def answer(wiring, cut):
        request = Predicted(plan=plan, loss=Logistic(), coefficients=1e12 * np.array([-cut, 1.0]))
        return wiring.gates["a"].answer(Predicted, request_parts(request))

    below, above = (np.frombuffer(answer(Wiring({"a": table}), her.age + each)["sums"][0]) for each in (-1e-6, 1e-6))
    _, _, predicted, squared_errors, *_ = below - above
    assert (predicted, squared_errors) == pytest.approx((1, 1 - 2 * her.y))
    assert "are all zero" in Fault.unpack(answer(layout.wiring({"a": table}), her.age + 1e-6)["fault"]).text


def test_an_earlier_studys_cluster_is_not_the_person_of_a_later_one(sites):
    for name, table in sites.items():
        table["surgeon"] = table.index % 12
        table["unit"] = np.where(table.surgeon == 0, f"robot at {name}", "theatre")
    wiring = Wiring(sites, Policy())
    assert wiring.fit(strategy="exact", features="age", cluster="surgeon").inference.clusters == 48
    assert wiring.fit(strategy="exact", features="age,unit").rows == 582


@pytest.mark.parametrize("arms", [("control", "new"), (0, 1), (1, 2)], ids=str)
def test_an_arm_with_one_death_and_a_slope_of_its_own(hospitals, arms):
    """The first score of that slope is her age, less the arm's mean."""
    for table in hospitals.tables.values():
        table["arm"] = np.where(table.index % 5 == 0, arms[1], arms[0])
        table["died"] = 1 * ((table.index % 3 == 0) & (table.index % 5 > 0))
        table["days"] = 30 + table.index * 7 % 400
    hospitals.tables["site1"].loc[10, ["died", "days"]] = 1, 20
    job = {"target": None, "formula": "Surv(days, died) ~ age * arm"}
    site = hospitals.tables["site1"].assign(new=lambda rows: 1.0 * (rows.arm == arms[1])).query("new == 1")
    plan = Plan.unscaled(
        Selection(outcome=TimeToEvent(name="died", stop="days"), features=("age",)), (Number(column="age"),), {}
    )
    request = Expand(plan=plan, likelihood=Cox(), parameters=np.zeros(2))
    sums = Wiring({"a": site}).gates["a"].answer(Expand, request_parts(request))["sums"][0]
    assert site.age.mean() - request.split(np.frombuffer(sums))["gradient"][1] == pytest.approx(site.age[10])
    for each in (job, {"target": None, "formula": "died ~ age * arm", "family": "binomial"}):
        assert "a slope of its own" in hospitals.refuses("min_level_rows", **each)
    assert hospitals.run("refuse", target=None, formula="died ~ age + arm", family="binomial").coefficients["age"]


@pytest.mark.parametrize("loss", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["missing", "empty"])
def test_a_lost_ledger_beside_an_audit_log_stops_the_site_until_it_is_restored(sites, tmp_path, loss):
    ledger, audit = tmp_path / "ledger.sqlite", tmp_path / "audit.jsonl"

    def run():
        wiring = Wiring(sites, Policy(), {"site1": Policy(ledger=ledger)})
        wiring.gates["site1"] = replace(wiring.gates["site1"], audit=audit, complain=said.append)
        return wiring.fit(strategy="exact", features="age").rows

    said = []
    assert run() == 582
    backup = ledger.read_bytes()
    loss(ledger)
    with pytest.raises(InputError, match="'site1'"):
        run()
    assert "is missing or empty" in said[0]
    ledger.write_bytes(backup)
    assert run() == 582
    loss(ledger)
    audit.rename(tmp_path / "earlier.jsonl")
    assert run() == 582


def test_the_server_cannot_replay_the_batches_of_a_site_with_guards(sites, monkeypatch):
    """With the order known, each round is a known function of the rows, and enough rounds can be solved for them."""
    batches = []

    def recording(design, descent):
        def take_steps(coefficients, order):
            batches.append(
                [len(order[start : start + descent.batch_size]) for start in range(0, len(order), descent.batch_size)]
            )
            orders.append(order.tolist())
            return coefficients

        return take_steps

    def first_order(table, policy):
        batches.clear()
        orders.clear()
        Wiring({"a": table}, policy).fit(features="age", rounds=1, local_epochs=1, backend="numpy")
        return orders[0]

    orders = []
    monkeypatch.setattr(descent, "_backend", lambda name: recording)
    table = sites["site0"][:65]
    known = generator(0, "train", "a", 1).permutation(65).tolist()
    assert first_order(table, Policy.unrestricted()) == known
    assert batches == [[32, 32, 1]]
    secret = first_order(table, Policy())
    assert batches == [[21, 21, 21]]
    assert secret != known[:63]
    assert secret == first_order(table, Policy())
    assert secret != first_order(table.assign(y=table.y + 1e-6 * (table.index == 7)), Policy())


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedsvrg", "scaffold"])
def test_equal_batches_in_a_secret_order_end_as_near_the_pooled_fit(sites, strategy):
    pooled = Wiring(sites).fit(strategy="exact")
    model = Wiring(sites, Policy()).fit(strategy=strategy, rounds=60)
    for name, value in pooled.coefficients.items():
        assert model.coefficients[name] == pytest.approx(value, abs=0.1 * pooled.standard_errors[name])


def test_an_approval_binds_the_batch_size_and_the_epochs(sites):
    wiring = Wiring(sites, Policy())
    wiring.approve_only(Study.of(make_job(target="y", rounds=1, secure="off")))
    wiring.fit(rounds=1, secure="off")
    asked = Train.unpack(next(each for each in wiring.log if each.route == Train.route).asked["request"])
    gate = wiring.gates["site0"]
    assert "sums" in gate.answer(Train, request_parts(asked))
    for change in ({"batch_size": 1}, {"epochs": 1}, {"by_own_strategy": True}):
        assert Fault.unpack(gate.answer(Train, request_parts(asked.but(**change)))["fault"]).text.startswith("approval")


@pytest.mark.parametrize("rare", [0, 1])
def test_folds_with_one_or_two_of_an_outcome_are_refused_and_fewer_folds_pass(sites, rare):
    table = sites["site0"].assign(y=lambda rows: np.where(rows.index % 6 == 0, rare, 1 - rare))
    job = {"features": "age", "family": "binomial", "strategy": "exact"}
    with pytest.raises(InputError, match="a cross-validation fold has too few events"):
        Wiring({"a": table}, Policy()).fit(cv=10, **job)
    assert Wiring({"a": table}, Policy()).fit(cv=2, **job).rows == 120


@pytest.mark.parametrize("batch_size", [1, 2, 4, 32, 200])
@pytest.mark.parametrize("rows", [5, 33, 101, 1025])
def test_equal_batches_add_up_to_the_same_step(rows, batch_size):
    usual = descent.Descent(loss=Logistic(), step=1.0, batch_size=batch_size, penalty=None, anchor=np.zeros(1))
    equal = usual.in_equal_batches(rows)
    count, left_over = divmod(len(equal.order(rows, np.random.default_rng(0))), equal.batch_size)
    assert left_over == 0
    assert count * equal.step == pytest.approx(rows / batch_size)
    assert min(batch_size, 2) <= equal.batch_size <= batch_size
