"""A study: many analyses on one connection, approved once, with the tables of a paper."""

from contextlib import closing

import docx
import numpy as np
import pandas as pd
import pytest

import silofit
from silofit.deploy.custodian import OneStudy
from silofit.study_files import read_study
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.spec.meaning import meaning_of
from silofit_common.statistics.screening import ApprovalState
from silofit_server.analyses import surveyed
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites
from support.clinic import clinics, pooled_clinics
from support.followed import guarded, run_guarded, treated_by_choice
from support.tables import write_sites
from support.wiring import Killed, Wiring, dying_after, lost

STUDY = """
title = "Costs <b> & 100%"
strategy = "exact"
where = "age > 40"

[[analysis]]
name = "table1"
describe = ["age", "sex"]
by = "site"

[[analysis]]
name = "crude"
target = "cost"
features = ["age"]

[[analysis]]
name = "adjusted"
formula = "cost ~ ns(age, 2) + scale(bmi) * sex"
by_site = true

[[analysis]]
name = "deaths"
formula = "died ~ age + (1 | site)"
family = "binomial"

[[analysis]]
name = "rounds"
formula = "log(cost) ~ age"
strategy = "fedavg"
rounds = 6
"""
EXTRA = '\n[[analysis]]\nname = "extra"\nformula = "cost ~ educ"\n'


def written(folder, text, name="study.toml"):
    (folder / name).write_text(text)
    return folder / name


def run_on(wiring, path, out, resume=False):
    with closing(StudyFolder(out, read_study(path), resume)) as folder:
        return folder.run(ConnectedSites(wiring.grid, 4, tuple(wiring.tables), 0.3, wiring.heard), lambda job: None)


def test_sites_serve_their_approved_study_and_nothing_of_one_with_a_further_analysis(processes, tmp_path):
    files = write_sites(tmp_path, dict(list(clinics().items())[:3]))
    respelled = STUDY.replace("ns(age, 2) + scale(bmi) * sex", "SEX*scale( bmi )+ns(age,df=2)")
    approved = written(tmp_path, respelled.replace("age > 40", "(Age>40.0)"), "approved.toml")
    for text, status in ((STUDY + EXTRA, 2), (STUDY, 0)):
        clients = [processes.client(path, "--study", approved, "--out", tmp_path / path.stem) for path in files]
        said = processes.server("--sites", 3, "--config", written(tmp_path, text)).ends_with(status)
        assert ("'extra' is not in the study that the site approved" in said) == bool(status)
        assert (processes.out / "table1" / "description.csv").exists() == (not status)
        for client in clients:
            assert client.ends_with(status).count("Joined") == 1
    rows = pooled_clinics().query("age > 40 and site != 'd'")
    for folder in (processes.out, tmp_path / "a"):
        slope = silofit.load(folder / "crude").coefficients["age"]
        assert slope == pytest.approx(np.polyfit(rows.age, rows.cost, 1)[0])


@pytest.mark.parametrize(
    "job",
    [
        {"formula": "cost ~ age + bmi"},
        {"formula": "cost ~ age", "where": "age > 31"},
        {"formula": "cost ~ factor(age)"},
        {"formula": "cost ~ age", "errors": "hc1"},
        {"formula": "cost ~ age", "na": "age=50"},
        {"formula": "cost ~ age", "test_fraction": 0.1},
        {"formula": "cost ~ age", "site_effects": True},
        {"formula": "cost ~ poly(age, 2)"},
    ],
)
def test_a_server_that_claims_an_approved_analysis_still_gets_nothing_else(job, tmp_path, monkeypatch):
    study, wiring = (
        read_study(written(tmp_path, 'formula = "cost ~ age"\nstrategy = "exact"')),
        Wiring(clinics(), Policy()),
    )
    wiring.approve_only(study)
    monkeypatch.setattr(OneStudy, "decide", lambda *given: ApprovalState(state="approved"))
    monkeypatch.setattr(surveyed, "meaning_of", lambda job: meaning_of(study.only_job.analysis))
    assert wiring.fit(target=None, formula="cost ~ age", strategy="exact").coefficients
    with pytest.raises(silofit.InputError, match="no part of a study"):
        wiring.fit(target=None, strategy="exact", **job)


def test_a_killed_study_resumes_in_the_analysis_that_it_was_in_and_reads_each_table_once(tmp_path, monkeypatch):
    path, reads, read = written(tmp_path, STUDY), [], Source.read
    monkeypatch.setattr(Source, "read", lambda *given: reads.append(1) or read(*given))
    whole = run_on(wiring := Wiring(clinics(), Policy()), path, tmp_path / "whole")
    assert len(reads) == 4 and not whole.failures
    with pytest.raises(Killed):
        run_on(Wiring(clinics(), Policy(), meddle=dying_after(len(wiring.log) - 24)), path, tmp_path / "out")
    with pytest.raises(silofit.InputError, match="--resume"):
        run_on(wiring, path, tmp_path / "out")
    resumed = run_on(wiring := Wiring(clinics(), Policy()), path, tmp_path / "out", resume=True)
    assert (
        "query.declare" not in wiring.routes()
        and resumed.results["rounds"].coefficients == whole.results["rounds"].coefficients
    )
    assert (tmp_path / "out" / "tables.tex").read_text() == (tmp_path / "whole" / "tables.tex").read_text()


def test_analyses_share_their_round_trips_and_give_what_they_would_alone(tmp_path, monkeypatch):
    terms = ["arm", "arm + age", "arm + stage", "age + bmi", "arm * sex", "stage", "sex + age", "bmi", "age", "sex"]
    models = [
        f'[[analysis]]\nname = "m{place}"\nformula = "relapsed ~ {each}"\nfamily = "binomial"\n'
        for place, each in enumerate(terms)
    ]
    table = '[[analysis]]\nname = "table1"\ndescribe = ["age", "bmi", "stage"]\nby = "arm"\n'
    wirings = [guarded(treated_by_choice()) for _ in range(3)]
    monkeypatch.setattr(Site, "has_room_for_lanes", property(lambda site: site is not wirings[2].sites["b"]))
    one, together, in_turn = (
        run_guarded(wiring, read_study(written(tmp_path, text)), None)
        for wiring, text in zip(wirings, (models[1], *[table + "".join(models)] * 2), strict=True)
    )
    trips = [each.grid.round_trips for each in wirings]
    assert trips[1] <= 2 * one["m1"].exchanges and list(together) == ["table1", *(f"m{n}" for n in range(10))]
    assert all(together[name].to_json() == in_turn[name].to_json() for name in together)
    assert trips[2] > 5 * trips[1]


def test_a_resumed_study_mixes_no_two_versions_of_the_data_and_no_fit_replaces_its_report(tmp_path):
    path = written(tmp_path, 'strategy = "exact"' + EXTRA)
    run_on(Wiring(clinics()), path, tmp_path / "out")
    written(tmp_path, 'strategy = "exact"' + EXTRA + EXTRA.replace("extra", "later"))
    report = (tmp_path / "out" / "report.html").read_bytes()
    with pytest.raises(silofit.InputError, match="has changed since the study began"):
        run_on(Wiring(clinics(pooled_clinics()[5:])), path, tmp_path / "out", resume=True)
    assert (tmp_path / "out" / "report.html").read_bytes() == report
    with pytest.raises(silofit.InputError, match="holds a study"):
        silofit.fit(clinics(), "cost", out=tmp_path / "out")


def test_one_key_gives_every_model_the_same_rows_and_check_foresees_the_ledger(cli, tmp_path):
    table = pooled_clinics().assign(bmi=lambda rows: rows.bmi.where(rows.index != 0))
    files, policy = write_sites(tmp_path, clinics(table)), written(tmp_path, 'disclosure = "refuse"', "policy.toml")
    own, path = tmp_path / f"{table.site[0]}.csv", written(tmp_path, STUDY)
    status, shown, _ = cli("check", own, "--study", path, "--policy", policy)
    assert status == 0 and not (tmp_path / "ledger.sqlite").exists()
    assert "This site would blur it, since its rows differ from those of 'crude'" in shown
    written(tmp_path, "same_rows = true\n" + STUDY)
    status, shown, _ = cli("check", own, "--study", path, "--policy", policy)
    assert status == 0 and shown.count("The policy allows") == 5 and "the site's own random effects" in shown
    results = silofit.run_study(files, path, policy=policy)
    assert (
        {each.metrics.rows for each in list(results.values())[1:]}
        == {results["table1"].value[0]}
        == {(table.dropna().age > 40).sum()}
    )


def test_a_failed_analysis_loses_no_other_and_users_text_stays_text(cli, tmp_path):
    odd = r"=a&b_{c}%\input<i>"
    files = write_sites(tmp_path, clinics(pooled_clinics().replace({"sex": {"m": odd}, "ward": {"west": odd}})))
    cannot_be_fitted = '["age"]\nwhere = "age > 400"'
    study = STUDY.replace('["age"]', cannot_be_fitted).replace('["age", "sex"]', '["age", "ward"]')
    status, shown, said = cli(
        "fit", *files, "--config", written(tmp_path, study), "--out", out := tmp_path / "out", "--runtime", "inline"
    )
    assert status == 2 and "No rows are left" in said and "odds ratio" in shown
    cells = {
        cell.text.strip()
        for table in docx.Document(out / "tables.docx").tables
        for row in table.rows
        for cell in row.cells
    }
    assert {odd, "adjusted", "deaths"} <= cells
    assert r"=a\&b\_\{c\}\%\textbackslash{}input\textless{}i" in (out / "tables.tex").read_text()
    page = (out / "report.html").read_text()
    assert "<i>" not in page and "<b>" not in page and "Laplace approximation" in page and "did not finish" in page
    assert ",'=a&b" in (out / "table1" / "description.csv").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (STUDY.replace('"crude"', '"../crude"'), "cannot name an analysis"),
        (STUDY.replace('"crude"', '"Table1"'), "two analyses"),
        (STUDY.replace("by_site", "bysite"), "analysis 'adjusted'.*by_site"),
        (STUDY.replace('by = "site"', 'family = "poisson"'), "takes no --family"),
        ("samerows = true" + STUDY, "Did you mean 'same_rows'"),
        ("[analysis]\nname = 'a'", r"each under \[\[analysis"),
    ],
)
def test_a_faulty_study_file_is_refused_with_the_place(text, words, tmp_path):
    with pytest.raises(silofit.InputError, match=words):
        read_study(written(tmp_path, text))


def test_a_notebook_asks_one_thing_after_another_while_the_sites_stay(processes, tmp_path):
    tables = dict(list(clinics().items())[:3])
    clients, rows = [processes.client(path) for path in write_sites(tmp_path, tables)], pd.concat(tables.values())
    with silofit.serve(listen=processes.address, sites=3, insecure=True, strategy="exact") as sites:
        means = sites.describe(["age"], by="sex").query("statistic == 'mean'").set_index("group").value
        with pytest.raises(silofit.InputError, match="Did you mean"):
            sites.fit("cost ~ agee")
        model = sites.fit("cost ~ age")
    assert (
        means["f"] == pytest.approx(rows.age[rows.sex == "f"].mean())
        and model.secure
        and "<table" in model._repr_html_()
    )
    for client in clients:
        assert client.ends_with(0).count("Joined") == 1


@pytest.mark.thorough
def test_the_demo_study_runs_under_a_careful_policy(cli, tmp_path):
    status, shown, _ = cli("demo", "--study", "--out", tmp_path)
    assert status == 0 and "SD of intercepts" in shown and (tmp_path / "adjusted" / "forest-1.svg").exists()


def test_a_site_that_returns_with_other_rows_between_two_analyses_stops_the_study(tmp_path):
    def returns(site, message, answer):
        reply = answer(message)
        if (site, message.metadata.message_type) == ("b", "query.finish"):
            wiring.sites[site].source = Source(clinics()["b"][30:])
            wiring.restart(site)
        return reply

    wiring = Wiring(clinics(), Policy(), meddle=returns)
    with pytest.raises(silofit.InputError, match="data of b has changed"):
        run_on(wiring, written(tmp_path, STUDY), tmp_path / "out")
    assert [path.parent.name for path in (tmp_path / "out").glob("*/report.html")] == ["crude"]


def test_an_amendment_loses_nothing_and_a_resume_makes_good_what_is_missing(tmp_path):
    path, out = written(tmp_path, "same_rows = true\n" + STUDY), tmp_path / "out"
    silofit.run_study(clinics(), path, out=out)
    assert "applied no disclosure guards" in (out / "report.html").read_text()
    before = {each: each.read_bytes() for each in out.rglob("*") if each.suffix in (".json", ".html", ".tex")}
    written(tmp_path, "same_rows = true\n" + STUDY + EXTRA)
    with pytest.raises(silofit.InputError, match="same_rows is on"):
        silofit.run_study(clinics(), path, out=out, resume=True)
    (out / "tables.docx").unlink()
    silofit.run_study(clinics(), written(tmp_path, "same_rows = true\n" + STUDY), out=out, resume=True)
    assert (out / "tables.docx").exists() and before == {each: each.read_bytes() for each in before}


def test_a_site_that_missed_the_end_of_an_analysis_gets_its_model_later(tmp_path):
    def misses(site, message, answer):
        if (site, message.metadata.message_type) == ("b", "query.finish") and not missed:
            missed.append(site)
            return lost(message)
        return answer(message)

    missed, wiring = [], Wiring(clinics(), Policy(), meddle=misses)
    wiring.sites["b"].out = tmp_path / "b"
    run_on(wiring, written(tmp_path, 'strategy = "exact"' + EXTRA), tmp_path / "out")
    assert missed and silofit.load(tmp_path / "b" / "extra").coefficients


def test_a_site_too_many_stops_the_run(tmp_path):
    with (
        closing(StudyFolder(tmp_path / "out", read_study(written(tmp_path, STUDY)))) as folder,
        pytest.raises(silofit.InputError, match="Name those that belong"),
    ):
        folder.run(ConnectedSites(Wiring(clinics()).grid, 3), lambda job: None)


def test_a_job_asks_and_stores_what_a_study_of_that_one_analysis_does(tmp_path):
    keys = 'formula = "cost ~ ns(age, 2) + sex"\n'
    as_job, as_study = Wiring(clinics(), Policy()), Wiring(clinics(), Policy())
    run_on(as_job, written(tmp_path, keys, "job.toml"), tmp_path / "job")
    run_on(as_study, written(tmp_path, f'[[analysis]]\nname = "only"\n{keys}'), tmp_path / "study")
    job_asked, study_asked = (
        [each.route for each in wiring.log if each.site == min(wiring.tables)] for wiring in (as_job, as_study)
    )
    assert study_asked == [*job_asked, "query.finish"]
    folders = tmp_path / "job", tmp_path / "study" / "only"
    assert {path.name for path in folders[0].iterdir()} == {path.name for path in folders[1].iterdir()}
    assert (folders[0] / "model.json").read_bytes() == (folders[1] / "model.json").read_bytes()


def test_a_missing_starting_model_stops_a_study_before_any_analysis(cli, tmp_path):
    files = write_sites(tmp_path / "data", clinics())
    study = written(tmp_path, STUDY + f"init = '{tmp_path / 'gone.json'}'\n")
    status, _, said = cli("fit", *files, "--config", study, "--runtime", "inline", "--out", tmp_path / "out")
    assert status == 2
    assert "gone.json" in said
    assert not any((tmp_path / "out").iterdir())
