"""A standing consortium is never stale, stuck or forgetful. Each cure that a message names is followed here."""

import json
import re
import resource
import socket
import sqlite3
import threading
import time
from contextlib import closing, contextmanager, suppress

import pandas as pd
import psutil
import pytest

import silofit
from silofit.deploy.facts import data_checksum
from silofit.study_files import read_study
from silofit_client.settings import SiteSettings
from silofit_common.statistics.standing import AskForExport
from silofit_common.wire.envelope import request_parts
from silofit_server.session.store import LOCK_FILE
from support.audits import audit_entries
from support.consortium import Consortium, study_of
from support.processes import free_address, wait_until

pytestmark = pytest.mark.thorough

ENDLESS = study_of("Endless", "y ~ age") + "local_epochs = 10000\nbatch_size = 2\nbackend = 'numpy'\nrounds = 1000\n"
MANY_ROUNDS = "strategy = 'fedavg'\nrounds = 200\n"
STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ "


@pytest.fixture
def consortium(processes, files):
    return Consortium(processes, files[:3])


def receipt(folder):
    return json.loads((folder / "submission.json").read_text())


def await_training(consortium, study):
    wait_until(lambda: f"Study {study}: FedAvg on" in consortium.processes.started[0].said, "the training")


@contextmanager
def unwritable(path):
    """Put a folder in the file's place, which stops root too."""
    kept = path.rename(path.with_name("kept"))
    path.mkdir()
    yield
    path.rmdir()
    kept.rename(path)


def test_the_same_file_runs_anew_after_a_new_export_and_each_result_names_its_own(consortium, files, tmp_path):
    running = consortium.start()
    path = consortium.written(study_of("Monthly", "y ~ age"))
    consortium.decide(consortium.send(path.read_text()))
    assert re.search(r"It ran on .* site0 \(export \w{12}, saved 20", consortium.submit(path).ends_with(0))
    first = receipt(tmp_path / "results")
    assert "No site's table has changed" in consortium.submit(path).ends_with(0)

    consortium.export_anew("site1")
    again = consortium.submit(path)
    again.await_text("The table of site1 is not the one that it last ran on")
    second = silofit.status(consortium.analyst)["studies"][-1]["id"]
    consortium.await_state(second, waiting_for=["site1"], version=2)
    consortium.await_reason(second, "site1", "has not approved")
    consortium.decide(second, ["site1"])
    again.ends_with(0)
    old, new = (silofit.load(tmp_path / each / "m0") for each in (f"results-{first['id']}", "results"))
    assert new.sites["site1"].rows == old.sites["site1"].rows + 20 and new.blurred
    changed = [name for name, each in new.provenance.exports.items() if each != old.provenance.exports[name]]
    mark = new.provenance.exports["site1"].mark
    assert changed == ["site1"] and receipt(tmp_path / "results")["exports"]["site1"]["mark"] == mark
    copy = consortium.kit("site0") / "reports" / second / "report.html"
    wait_until(copy.exists, "the report")
    assert mark in copy.read_text() and mark in (tmp_path / "results" / "report.html").read_text()

    running["site2"].kill()
    running["server"].await_text("'site2' has gone")
    assert "whether the table of site2 has changed" in consortium.submit(path).ends_with(0)
    with pytest.warns(UserWarning, match="--again"):
        silofit.submit(path, consortium.analyst)
    forced = consortium.submit(path, "--again")
    forced.await_text("version 3")
    consortium.site("site2")
    assert "not run again" not in running["server"].said + forced.ends_with(0)


def test_cells_that_change_places_make_a_new_export_and_a_new_order_of_rows_does_not(consortium, tmp_path):
    path = consortium.files["site0"]
    rows = pd.read_csv(path, dtype=str)
    study = read_study(consortium.written(study_of("First", "y ~ age + ward")))

    def marks(table):
        table.to_csv(path, index=False)
        site = SiteSettings(data=path, kit=consortium.kit("site0")).open().site
        return site.export().export, data_checksum(study, site)

    first = marks(rows)
    assert marks(rows[::-1]) == first
    for changed in (rows.assign(y=rows.y[::-1].array), rows.assign(ward=rows.ward[::-1].array)):
        assert not set(marks(changed)) & set(first)


def test_only_the_office_says_which_export_a_site_has(consortium):
    gate = SiteSettings(data=consortium.files["site0"], kit=consortium.kit("site0")).open()
    assert list(gate.answer(AskForExport, request_parts(AskForExport()))) == ["fault"]
    gate.is_office = True
    assert list(gate.answer(AskForExport, request_parts(AskForExport()))) == ["clear"]


def test_a_ledger_that_holds_only_a_cost_is_the_kits_one_too(consortium, tmp_path):
    def ledger_beside(folder):
        (policy := tmp_path / folder / "policy.toml").parent.mkdir()
        policy.write_text('disclosure = "ignore"\nmax_epsilon = 5')
        return SiteSettings(data=consortium.files["site0"], kit=consortium.kit("site0"), policy=policy).open().ledger

    with ledger_beside("first").transaction() as database:
        database.execute("INSERT INTO spending VALUES ('', '', '', '', 0.1, '')")
    with pytest.raises(silofit.InputError, match="has answered with the ledger"), ledger_beside("second").transaction():
        pass


def test_a_long_round_holds_up_nothing_else_and_a_withdrawal_ends_it(processes, files, cli):
    consortium = Consortium(processes, files[:4])
    running = consortium.start()
    endless = consortium.send(ENDLESS, sites=["site0", "site1"])
    consortium.decide(endless, ["site0", "site1"])
    await_training(consortium, endless)
    elsewhere = consortium.send(study_of("Elsewhere", "y ~ age"), sites=["site2", "site3"])
    behind = consortium.send(study_of("Behind", "y ~ dose"), sites=["site0", "site1"])
    consortium.decide(elsewhere, ["site2", "site3"])
    consortium.decide(behind, ["site0", "site1"])
    assert "Levels" in cli("approve", behind, "--kit", consortium.kit("site0"))[1].title()
    consortium.await_state(elsewhere, state="finished")
    consortium.await_state(behind, state="queued")

    coordinator = consortium.kits / "server"
    assert "Endless" in cli("status", "--kit", coordinator)[1]
    assert "use an analyst's" in cli("submit", consortium.written(ENDLESS), "--kit", coordinator, "--no-wait")[2]
    site = psutil.Process(running["site0"].pid)
    before = sum(site.cpu_times()[:2])
    assert cli("withdraw", endless, "--kit", coordinator)[0] == 0
    assert "The coordinator withdrew it" in consortium.status(endless)["message"]
    consortium.await_state(behind, state="finished")
    assert sum(site.cpu_times()[:2]) - before < 5
    assert "so the site stopped its work" in (consortium.kit("site0") / "audit.jsonl").read_text()
    assert consortium.send(ENDLESS, sites=["site0", "site1"]) == endless
    consortium.await_state(endless, state="running")


def test_a_locked_ledger_keeps_a_study_from_no_custodian(consortium):
    consortium.start()
    with closing(sqlite3.connect(consortium.kit("site0") / "ledger.sqlite", isolation_level=None)) as ledger:
        ledger.execute("BEGIN EXCLUSIVE")
        study = consortium.send(study_of("First", "y ~ age"))
        consortium.decide(study)
        consortium.decide(consortium.send(study_of("Second", "y ~ dose")), ["site1", "site2"])
    consortium.await_state(study, state="finished")


def test_a_folder_or_a_table_that_is_away_for_a_moment_stops_nothing_for_good(consortium):
    table = consortium.files["site1"]
    away = table.rename(table.with_suffix(".away"))
    consortium.server()
    sites = {name: consortium.site(name) for name in consortium.files}
    sites["site1"].await_text("Trying again in 2 s")
    away.rename(table)
    sites["site0"].await_text("Joined")
    (blocked := consortium.kit("site0") / "studies").touch()
    study = consortium.send(study_of("First", "y ~ age") + MANY_ROUNDS)
    consortium.await_reason(study, "site0", "for now")
    blocked.unlink()
    consortium.decide(study)
    await_training(consortium, study)
    with unwritable(consortium.kit("site2") / "audit.jsonl"):
        consortium.processes.started[0].await_text("cannot write its audit log")
    consortium.await_state(study, state="finished")


def test_a_study_starts_over_after_a_new_export_or_damage(consortium, processes, files, tmp_path):
    running = consortium.start(approving=False)
    text = study_of("Long", "y ~ age + dose") + MANY_ROUNDS
    study = consortium.send(text)
    await_training(consortium, study)
    running["site1"].kill()
    consortium.export_anew("site1")
    consortium.site("site1")
    consortium.await_state(study, state="finished")
    rows = silofit.fit(files[:3], formula="y ~ age").rows
    assert silofit.load(processes.out / study / "m0").rows == rows and "starts over" in running["server"].said

    for version, damaged in enumerate(("m0/checkpoint.json", "study.json")):
        (processes.out / study / "study.json").write_text("{")  # of the last version
        text = study_of("Long", "y ~ age + dose") + MANY_ROUNDS + f"seed = {version + 1}"
        study = consortium.send(text)
        await_training(consortium, study)
        assert silofit.cli.status_of(["withdraw", study, "--kit", str(consortium.analyst)]) == 0
        wait_until(lambda study=study: not (processes.out / study / LOCK_FILE).exists(), "the study to stop")
        (processes.out / study / damaged).write_text("{")
        consortium.submit(text, out=f"results{version}").ends_with(0)
        assert (processes.out / f"{study}.attempt-1").exists()
    assert "Traceback" not in running["server"].said


def test_a_failed_study_names_its_ways_on_and_both_work(consortium, files):
    consortium.start(approving=False)
    text = study_of("Weights", "y ~ age", "y ~ weight")
    said = consortium.submit(text).ends_with(2)
    assert "submit --again" in said and "Amend the study" in said and not re.search("--resume|--overwrite", said)
    consortium.submit(text.replace("weight", "dose")).ends_with(0)
    for path in files[:3]:
        path.write_text(path.read_text().replace("dose", "weight", 1))
    consortium.submit(text, "--again").ends_with(0)


def test_the_server_waits_out_a_full_disk(consortium, processes):
    running = consortium.start(approving=False)
    server = psutil.Process(running["server"].pid)
    _, most = server.rlimit(resource.RLIMIT_FSIZE)
    server.rlimit(resource.RLIMIT_FSIZE, (5000, most))  # room for its log and its queue, and none for a report
    study = consortium.send(study_of("First", "y ~ age"))
    wait_until(lambda: "cannot write" in consortium.status(study)["message"], "the disk to fill")
    server.rlimit(resource.RLIMIT_FSIZE, (10, most))
    submitted = consortium.submit(study_of("Second", "y ~ dose"))
    submitted.await_text("It cannot write to its disk")
    server.rlimit(resource.RLIMIT_FSIZE, (most, most))
    submitted.ends_with(0)
    consortium.await_state(study, state="finished")


def test_a_database_that_is_down_is_waited_for_and_is_no_reason_for_status_2(consortium, processes):
    source = (
        "--database",
        f"postgresql://site@{free_address()}/wards",
        "--query",
        "SELECT 1",
        "--kit",
        consortium.kit("site0"),
    )
    waiting = processes.start("client", *source, "--keep-serving")
    processes.start("client", *source).ends_with(1)
    waiting.await_text("Trying again in 2 s")


class BusyProxy:
    """It answers 429 until it is let go, and counts its tunnels."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.is_busy = True
        self.tunnels = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self.listener.accept()[0]:
                words = near.recv(4096).decode().split()
                if self.is_busy or not words:
                    near.sendall(b"HTTP/1.1 429 Too Many Requests\r\n\r\n")
                    near.close()
                    continue
                host, port = words[1].split(":")
                far = socket.create_connection((host, int(port)))
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                self.tunnels += 1
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with source, suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)


def test_a_busy_proxy_is_waited_for_and_a_waiting_analyst_keeps_one_tunnel(consortium):
    consortium.server()
    for_site, for_analyst = BusyProxy(), BusyProxy()
    with for_site.listener, for_analyst.listener:
        site = consortium.site("site0", "--proxy", for_site.url)
        submitted = consortium.submit(study_of("First", "y ~ age"), "--proxy", for_analyst.url)
        for process in (site, submitted):
            process.await_text("HTTP 429")
        for_site.is_busy = for_analyst.is_busy = False
        site.await_text("Joined")
        submitted.await_text("site0 (its custodian")
        time.sleep(2)
        assert for_analyst.tunnels <= 2  # one may have been to find out the fault


def test_no_party_can_forge_a_line_and_every_line_of_a_log_has_its_time(consortium, cli):
    running = consortium.start()
    forged = "\\nFORGED approved\\u2028FORGED\\rFORGED"
    submitted = consortium.submit(
        f'title = "T{forged}"\npurpose = "P{forged}"\n[[analysis]]\nname = "m"\nformula = "y ~ age"'
    )
    submitted.await_text("waiting for")
    [study] = (each["id"] for each in silofit.status(consortium.analyst)["studies"])
    kit = consortium.kit("site0")
    wait_until((kit / "studies" / f"{study}.json").exists, "the study")
    shown = [cli("approve", "--kit", kit)[1], cli("approve", study, "--kit", kit)[1]]
    consortium.decide(study, ["site0"], ("--deny", "No\nFORGED"))
    shown += [submitted.ends_with(2), cli("status", "--kit", consortium.analyst)[1], cli("audit", "--kit", kit)[1]]
    running["site0"].await_text("has ended")
    assert all("FORGED" in each and not re.search(r"^ {0,2}FORGED", each, re.MULTILINE) for each in shown)
    for log in (running["server"].said, running["site0"].said):
        assert all(re.match(STAMP, line) for line in log.splitlines())


def test_certificates_warn_in_their_last_30_days_until_they_are_renewed(consortium, cli):
    consortium.provision("--renew", "site1", "--days", "20")
    running = consortium.start()
    warning = "The certificate of the site 'site1' expires on"
    for name in ("server", "site1"):
        running[name].await_text(warning)
    assert warning in cli("status", "--kit", consortium.analyst)[1] and "expires" not in running["site0"].said
    consortium.provision("--renew")
    running["site1"].kill()
    consortium.site("site1").await_text("Joined")
    assert silofit.status(consortium.analyst)["warnings"] == []


def test_a_site_keeps_to_one_ledger_and_its_audit_log_to_its_chain(consortium, cli, tmp_path):
    running = consortium.start(approving=False)
    consortium.submit(study_of("First", "y ~ age + dose + ward")).ends_with(0)
    running["site0"].await_text("Its report is")
    running["site0"].kill()
    running["site0"].wait()
    kit = consortium.kit("site0")
    status, shown, said = cli("audit", "--kit", kit)
    assert status == 0 and "is whole" in said and max(map(len, shown.splitlines())) <= 80
    assert "m0: y ~ age + dose + ward | " in audit_entries(shown)[0]
    lines = (kit / "audit.jsonl").read_text().splitlines(keepends=True)
    for edited in ([*lines[:4], *lines[5:]], [*lines[:4], lines[4].replace('"bytes": ', '"bytes": 1'), *lines[5:]]):
        (tmp_path / "edited.jsonl").write_text("".join(edited))
        status, _, said = cli("audit", "--audit", tmp_path / "edited.jsonl")
        assert status == 2 and "breaks at line 5." in said

    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "policy.toml").touch()
    moved = "--policy", elsewhere / "policy.toml"
    assert f"has answered with the ledger {kit / 'ledger.sqlite'}" in consortium.site("site0", *moved).ends_with(2)
    (kit / "ledger.sqlite").rename(elsewhere / "ledger.sqlite")
    assert "missing or empty" in consortium.site("site0").ends_with(2)
    consortium.site("site0", *moved).await_text("Joined")


@pytest.mark.parametrize("name", ["flow.svg", "silofit.R", "submission.json"])
def test_an_analysis_named_like_a_file_of_the_study_is_refused_at_once(consortium, name):
    said = consortium.submit(study_of("First", "y ~ age").replace("m0", name)).ends_with(2)
    assert "cannot name an analysis" in said
