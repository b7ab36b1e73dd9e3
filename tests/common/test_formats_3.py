"""What users stored with commit 1441218 opens whole. The samples in tests/formats/3 are never edited."""

import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import silofit
from silofit.cli import status_of
from silofit_client.gate.ledger import Ledger
from silofit_common.results.loading import load_result
from silofit_server.report.files import analysis_files
from silofit_server.report.page import Run
from support.audits import audit_entries
from support.processes import wait_until
from support.tables import ROOT

THIRD = ROOT / "tests" / "formats" / "3"
CONSORTIUM = THIRD / "consortium"
RESULT_FILES = ("model.json", "description.json", "curves.json", "validation.json")
RESULTS = sorted(path for name in RESULT_FILES for path in THIRD.rglob(name))
MODELS = [path for path in RESULTS if path.name == "model.json"]


def read(path):
    return json.loads(path.read_text())


def tables_in(folder):
    return {path.stem: path for path in sorted((THIRD / folder).iterdir())}


def label(path):
    return path.parent.relative_to(THIRD).as_posix()


SITES = tables_in("sites")
MEMBERS = tables_in("small") | SITES
PREDICTIONS = read(THIRD / "predictions.json")
IDS = read(CONSORTIUM / "ids.json")


def assert_holds(loaded, stored, where=""):
    """Every stored value is still there. Keys may have been added, and one that did not apply may have gone."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            if name != "format" and (name in loaded or value not in (None, [], {})):
                assert name in loaded, where
                assert_holds(loaded[name], value, f"{where}/{name}")
    elif isinstance(stored, list):
        assert len(loaded) == len(stored), where
        for place, value in enumerate(stored):
            assert_holds(loaded[place], value, f"{where}/{place}")
    else:
        assert loaded == stored, where


def assert_has_the_numbers_of(frame, sheet):
    stored = pd.read_csv(sheet)
    if sheet.name == "effects.csv":  # the release had other limits for a risk, and a ratio of two mean logarithms
        is_kept = stored.contrast.str.startswith("difference") if "exposure-log/" in sheet.as_posix() else slice(None)
        frame, stored = frame[is_kept], stored[is_kept].drop(columns=["conf.low", "conf.high"])
    stored = stored.select_dtypes("number")
    np.testing.assert_allclose(frame[stored.columns].astype(float), stored, rtol=1e-9, atol=1e-14, err_msg=str(sheet))


def assert_estimates(model, wanted):
    for column, values in wanted.items():
        assert model.table()[column].dropna().to_dict() == pytest.approx(values, rel=1e-6)


def rows_to_predict(name):
    if name in ("single/vertical", "single/transfer"):
        return pd.merge(*map(pd.read_csv, tables_in("parties").values()))[:3]
    return pd.read_csv(tables_in("visits" if name.startswith("finished/visits") else "sites")["east"]).dropna()[:3]


@pytest.mark.parametrize("path", RESULTS, ids=label)
def test_a_stored_result_opens_whole_and_can_be_saved_again(path, tmp_path):
    result = load_result(path.parent)
    result.save(tmp_path / path.name)
    assert_holds(read(tmp_path / path.name), read(path))
    assert load_result(tmp_path).model_dump_json() == result.model_dump_json()


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_stored_model_predicts_what_it_predicted(name):
    model, rows = silofit.load(THIRD / name), rows_to_predict(name)
    for call in PREDICTIONS[name]:
        given = np.asarray(getattr(model, call["method"])(rows, **call["options"]))
        if np.asarray(call["gave"]).dtype.kind == "U":  # the likeliest levels of an ordinal outcome
            assert given.tolist() == call["gave"]
        else:
            np.testing.assert_allclose(given, call["gave"], rtol=1e-9, err_msg=str(call))


@pytest.mark.parametrize("path", MODELS, ids=label)
def test_a_stored_model_gives_its_summary_and_the_tables_that_it_gave(path):
    model = silofit.load(path)
    assert "coefficient" in model.summary()
    tables = {"coefficients": model.table()} | model.tables()
    for name in ("coefficients", "effects", "subgroups", "balance", "validation"):
        if (sheet := path.with_name(f"{name}.csv")).exists():
            assert_has_the_numbers_of(tables[name], sheet)


@pytest.mark.parametrize("name", ["vertical", "transfer", "adapted"])
def test_a_stored_model_that_no_study_can_hold_gives_a_report(name):
    model = silofit.load(THIRD / "single" / name)
    page = analysis_files(model.file, Run())["report.html"].decode()
    for term in model.coefficients:
        assert term in page


@pytest.mark.parametrize(("name", "data"), [("sites", "sites"), ("private", "sites"), ("visits", "visits")])
def test_a_finished_study_writes_its_reports_anew_from_the_stored_results(name, data, tmp_path):
    stored = THIRD / "finished" / name
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    results = silofit.run_study(tables_in(data), stored.with_suffix(".toml"), out=tmp_path, resume=True)
    for report in ("report.html", "tables.html", "tables.tex", "tables.docx"):
        assert (tmp_path / report).stat().st_size > 0
    for path in (each for each in RESULTS if each.parents[1] == stored):
        analysis = path.parent.name
        assert analysis in (tmp_path / "report.html").read_text()
        assert (tmp_path / analysis / path.name).read_bytes() == path.read_bytes()
        if path.name != "model.json":
            assert_has_the_numbers_of(results[analysis], path.with_suffix(".csv"))


@pytest.mark.parametrize("folder", sorted((THIRD / "killed").iterdir()), ids=lambda folder: folder.name)
def test_a_killed_run_resumes_to_the_figures_of_an_uninterrupted_one(folder, tmp_path, capfd):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model = silofit.fit(SITES, config=folder / "job.toml", out=tmp_path, resume=True, verbose=True)
    assert "Resuming" in capfd.readouterr().err
    assert_estimates(model, read(folder / "uninterrupted.json"))


def test_a_killed_study_finishes_under_its_ledger_and_keeps_its_finished_analyses(tmp_path):
    stored, out = THIRD / "study", tmp_path / "out"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    results = silofit.run_study(SITES, stored / "study.toml", out=out, policy=tmp_path / "policy.toml", resume=True)
    for name, wanted in read(stored / "uninterrupted.json").items():
        assert_estimates(results[name], wanted)
    for kept in ("rounds/model.json", "causes/curves.json"):
        assert (out / kept).read_bytes() == (stored / "out" / kept).read_bytes()
    assert (out / "survival" / "curves.json").exists()
    assert set(results["survival"].group) == {"control", "new"}


@pytest.fixture
def homes(tmp_path):
    """A copy of the folders in which the sites keep their policies, approvals and ledgers."""
    return Path(shutil.copytree(CONSORTIUM / "sites", tmp_path / "sites"))


def test_stored_approvals_list_only_the_study_that_waited(homes, cli):
    assert IDS["waiting"] in cli("approve", "--policy", homes / "west" / "policy.toml")[1]
    assert "No study waits" in cli("approve", "--policy", homes / "east" / "policy.toml")[1]


@pytest.mark.parametrize("site", MEMBERS)
def test_a_stored_approval_is_in_force_and_gives_its_sheet(site, homes, cli):
    sheet = cli("approve", IDS["finished"], "--policy", homes / site / "policy.toml")[1]
    assert "Relapse and survival" in sheet
    assert "Approved on" in sheet


def test_a_stored_approval_of_a_study_file_is_found_by_that_file(homes, cli):
    assert "Approved on" in cli("approve", CONSORTIUM / "finished.toml", "--policy", homes / "west" / "policy.toml")[1]


def test_a_stored_audit_log_shows_each_analysis_under_its_approval(homes, cli):
    status, shown, _ = cli("audit", "--policy", homes / "east" / "policy.toml")
    assert status == 0
    for name in read(CONSORTIUM / "server" / IDS["finished"] / "study.json")["begun"]:
        [line] = [each for each in audit_entries(shown) if f"| {name}: " in each]
        assert f"approved as study {IDS['finished']}" in line


def test_a_stored_ledger_knows_that_a_study_differs_by_one_row_from_an_earlier_one(homes, cli):
    study, policy = CONSORTIUM / "one-fewer.toml", homes / "east" / "policy.toml"
    check = ("check", SITES["east"], "--policy", policy, "--study", study)
    assert "This site would blur it, since its rows differ from those of" in cli(*check)[1]
    assert (homes / "east" / "ledger.sqlite").read_bytes() == (CONSORTIUM / "sites/east/ledger.sqlite").read_bytes()
    (homes / "east" / "ledger.sqlite").unlink()
    assert "would blur" not in cli(*check)[1]


@pytest.mark.parametrize("stored", sorted(THIRD.rglob("ledger.sqlite")), ids=lambda path: path.parent.name)
def test_a_stored_ledger_forgets_no_release(stored, tmp_path):
    def entries(path):
        with closing(sqlite3.connect(path)) as database:
            rows = database.execute("SELECT site, digest, roster, released, entry FROM entries").fetchall()
        return [(*row[:4], json.loads(zlib.decompress(row[4]))) for row in rows]

    def facts(row):
        *filed, entry = row
        selection = entry["use"]["selection"]
        agreed = entry.get("cover") or entry["agreement"]
        hidden = agreed["salt"], sorted(agreed["suppressed"]), sorted(agreed["named"] or ())
        kept = [entry[name] for name in ("time", "analysis", "relying")]
        return json.dumps([filed, selection["features"], selection["where"], hidden, kept])

    before = entries(path := Path(shutil.copy(stored, tmp_path)))
    with Ledger(path).opened() as ledger:
        released = [entry for entry in ledger.entries_of_draw("") if entry.released]
        assert all(ledger.entries(entry.use, entry.digest) for entry in released)
    assert len(released) == sum(row[3] for row in before) > 0
    assert sorted(map(facts, entries(path))) == sorted(map(facts, before))


class StoredConsortium:
    """A copy of the stored consortium. Certificates expire, so a new authority signs the sites' stored keys."""

    def __init__(self, processes):
        self.processes, self.folder = processes, processes.folder
        shutil.copytree(CONSORTIUM, self.folder, dirs_exist_ok=True)
        self.kits = self.folder / "kits"
        self.analyst = self.kits / "analysts" / "statistics"
        host, port = processes.address.split(":")
        self.provision("--host", host, "--port", port, "--analyst", "statistics")
        for name in MEMBERS:
            self.provision("--sign", self.home(name) / f"{name}.csr")
            shutil.copytree(self.kits / "sites" / name, self.home(name), dirs_exist_ok=True)

    def provision(self, *arguments):
        assert status_of(["provision", "--out", str(self.kits), *map(str, arguments)]) == 0

    def home(self, name):
        return self.folder / "sites" / name

    def start_server(self, out):
        listen = ("--listen", self.processes.address, "--kit", self.kits / "server")
        self.processes.start("server", "--keep-serving", *listen, "--out", out).await_text("Listening")

    def start_sites(self):
        for name, table in MEMBERS.items():
            self.processes.start("client", table, "--kit", self.home(name), "--keep-serving")

    def statuses(self):
        return {each["id"]: each for each in silofit.status(self.analyst)["studies"]}

    def send(self, name, **options):
        return silofit.submit(self.folder / f"{name}.toml", self.analyst, wait=False, **options)["id"]

    def settled(self, study):
        """Return the study's status once it has ended, or waits for a custodian."""

        def has_settled():
            status = self.statuses()[study]
            is_unapproved = any("approved" in reason for reason in status["reasons"].values())
            return is_unapproved or status["state"] not in ("waiting", "queued", "running")

        wait_until(has_settled, f"study {study} to end or to wait for a custodian")
        return self.statuses()[study]

    def results(self, name, **options):
        return silofit.submit(self.folder / f"{name}.toml", self.analyst, **options)


def stored_entry(name):
    return read(CONSORTIUM / "server" / "queue" / f"{IDS[name]}.json")


def test_a_standing_server_restarts_on_its_stored_queue(processes):
    consortium = StoredConsortium(processes)
    consortium.start_server("server")
    statuses = consortium.statuses()
    assert list(statuses) == list(IDS.values())
    for name, study in IDS.items():
        kept = ["title", "analyst", "version", "sites", "submitted", "message", "has_results"]
        for key in kept if name == "running" else [*kept, "state"]:
            assert statuses[study][key] == stored_entry(name)[key], (name, key)

    assert consortium.send("finished") == IDS["finished"]
    consortium.results("finished", out=consortium.folder / "fetched")  # that folder holds the earlier receipt
    for path in (each for each in RESULTS if each.parents[1] == CONSORTIUM / "server" / IDS["finished"]):
        assert (consortium.folder / "fetched" / path.parent.name / path.name).read_bytes() == path.read_bytes()

    consortium.start_sites()
    assert consortium.settled(IDS["running"])["state"] == "finished"
    visits = consortium.results("running")["visits"]
    assert_estimates(visits, {"estimate": read(CONSORTIUM / "uninterrupted.json")["visits"]["estimate"]})
    # The counts are overdispersed, so the errors are robust, where the stored run's were classical.
    rows = pd.concat(map(pd.read_csv, MEMBERS.values()))
    oracle = smf.poisson("visits ~ sex", rows).fit(disp=False, cov_type="HC0")
    assert list(visits.table()["std.error"]) == pytest.approx(list(oracle.bse * (oracle.nobs / oracle.df_resid) ** 0.5))

    wait_until(lambda: consortium.statuses()[IDS["waiting"]]["waiting_for"] == ["west"], "only west to be awaited")
    assert status_of(["approve", IDS["waiting"], "--kit", str(consortium.home("west")), "--yes"]) == 0
    wait_until(lambda: consortium.statuses()[IDS["waiting"]]["state"] != "waiting", "west's approval to count")
    assert consortium.settled(IDS["waiting"])["state"] == "finished"


def test_stored_sites_blur_what_they_refused_and_allow_what_they_allowed(processes):
    """The server has no results, so each study is screened and run again.

    The blurred ones come first, because the study that is allowed would fill even an empty ledger.
    """
    consortium = StoredConsortium(processes)
    consortium.start_sites()
    consortium.start_server("empty")

    for name, sites, why in (
        ("without-clinic", {"sites": list(SITES)}, "people of clinic"),
        ("one-fewer", {}, "rows differ"),
    ):
        status = consortium.settled(consortium.send(name, **sites))
        assert status["state"] == "finished", status
        [result] = consortium.results(name).values()
        assert result.blurred
        assert why in " ".join(result.notes)

    study = consortium.send("denied")
    wait_until(lambda: consortium.statuses()[study]["state"] == "denied", "the denial")
    assert "The consent does not cover pain scores" in consortium.statuses()[study]["message"]

    status = consortium.settled(consortium.send("finished"))
    assert status["state"] == "finished", status
    results = consortium.results("finished")
    for path in (CONSORTIUM / "server" / IDS["finished"]).glob("*/model.json"):
        assert results[path.parent.name].coefficients == pytest.approx(read(path)["coefficients"], rel=1e-6)
    assert set(results["survival"].group) == {"control", "new"}
