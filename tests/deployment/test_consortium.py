"""A server that stays up, and the studies that analysts submit to it."""

import json
import os
import re
import time

import docx
import grpc
import numpy as np
import psutil
import pytest

import silofit
from silofit.analyst import Analyst
from silofit_client.runtime.connection import Dial
from silofit_common.crypto.kit import Kit
from silofit_common.limits import MAX_QUEUE
from silofit_common.wire import desk, transport
from support.consortium import Consortium, study_of
from support.processes import wait_until

# SILOFIT_KILLS=40 and SILOFIT_STUDIES=200 give the full runs.
KILLS = int(os.environ.get("SILOFIT_KILLS", "9"))
STUDIES = int(os.environ.get("SILOFIT_STUDIES", "24"))


@pytest.fixture
def consortium(processes, files):
    return Consortium(processes, files[:3])


def test_a_study_that_waits_holds_up_no_other_and_a_running_site_takes_up_each_decision(consortium, cli, files):
    consortium.server()
    sites = {name: consortium.site(name) for name in ("site0", "site1")}
    first, second = consortium.send(study_of("First", "y ~ age")), consortium.send(study_of("Second", "y ~ dose"))
    consortium.decide(first, sites)
    consortium.decide(second, sites)
    assert consortium.await_state(first, waiting_for=["site2"])["reasons"] == {"site2": "it is not connected"}
    assert json.loads(cli("status", "--kit", consortium.analyst, "--json")[1])["sites"] == [
        {"name": name, "connected": name in sites} for name in consortium.files
    ]
    consortium.site("site2")
    consortium.decide(second, ["site2"])
    consortium.await_state(second, state="finished")
    awaited = "site2 (its custodian has not approved it yet)"
    wait_until(lambda: awaited in cli("status", "--kit", consortium.analyst)[1], "site2 to answer")
    kit = consortium.kits / "sites" / "site2"
    assert f"{first}  First  statistics" in cli("approve", "--kit", kit)[1]
    log = (kit / "audit.jsonl").read_text
    wait_until((kit / "reports" / second / "m0" / "model.json").exists, "the report")
    time.sleep(1.5)
    before = log()
    time.sleep(1.5)
    assert log() == before

    third = consortium.send(study_of("Third", "y ~ ward"))
    wait_until(lambda: third in cli("approve", "--kit", kit)[1], "the third study to arrive")
    cli("withdraw", third, "--kit", consortium.analyst)
    wait_until(lambda: third not in cli("approve", "--kit", kit)[1], "the withdrawn study to go")

    record = consortium.kits / "sites" / "site0" / "studies" / f"{first}.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"until": "2020-01-01"}))
    consortium.await_state(first, waiting_for=["site0", "site2"])
    consortium.decide(first, ["site2"], ("--deny", "Ethics first"))
    with pytest.raises(silofit.InputError, match=r"site2.*Ethics first"):
        silofit.submit(consortium.written(study_of("First", "y ~ age")), consortium.analyst)
    consortium.decide(first)
    model = silofit.submit(consortium.written(study_of("First", "y ~ age")), consortium.analyst)["m0"]
    assert model.secure and model.coefficients == pytest.approx(silofit.fit(files[:3], formula="y ~ age").coefficients)


def test_a_sites_report_has_no_other_sites_own_figures_and_a_model_travels_with_the_study(consortium, files, tmp_path):
    consortium.server()
    for name in consortium.files:
        consortium.site(name, approving=False)
    silofit.fit(files[3], formula="y ~ age", out=tmp_path / "old")
    text = study_of("Old", "y ~ age") + 'site_effects = true\n[[analysis]]\nname = "check"\nvalidate = "old/model.json"'
    assert "RMSE" in consortium.submit(text).ends_with(0)
    study = json.loads((tmp_path / "results" / "submission.json").read_text())["id"]
    folder = consortium.kits / "sites" / "site1" / "reports" / study
    wait_until((folder / "tables.docx").exists, "the report")
    copy, whole = silofit.load(folder / "m0"), silofit.load(tmp_path / "results" / "m0")
    assert list(copy.site_intercepts) == ["site1"] and whole.sites["site0"].metrics and not copy.sites["site0"].metrics
    assert len(docx.Document(folder / "tables.docx").tables) == 2
    seen = whole.file.as_seen_by("site1")
    assert [name for name, each in seen.sites.items() if each.metrics] == list(seen.site_intercepts) == ["site1"]


def test_a_site_without_keep_serving_leaves_after_its_study_and_one_off_the_roster_gets_nothing(consortium, processes):
    consortium.server()
    path = consortium.written("formula = 'y ~ age'")
    outsider = consortium.site("site2")
    leaving = [
        processes.start("client", consortium.files[name], "--kit", consortium.kits / "sites" / name, "--study", path)
        for name in ("site0", "site1")
    ]
    outsider.await_text("Joined")
    for process in (consortium.submit(path, "--site", "site0", "--site", "SITE1"), *leaving):
        process.ends_with(0)
    assert list(silofit.load(processes.folder / "results").sites) == ["site0", "site1"]
    assert not (consortium.kits / "sites" / "site2" / "audit.jsonl").read_text()


def test_wrong_parties_and_bad_submissions_are_refused_and_the_server_goes_on(consortium, cli, tmp_path):
    consortium.provision("--analyst", "second")
    server = consortium.server()
    good, site, second = (
        consortium.written("formula = 'y ~ age'"),
        consortium.kits / "sites" / "site0",
        consortium.kits / "analysts" / "second",
    )
    assert "is a site's kit. Use an analyst's" in cli("submit", good, "--kit", site, "--no-wait")[2]
    assert "is an analyst's kit. Use a site's" in cli("client", consortium.files["site0"], "--kit", second)[2]
    study = consortium.send("formula = 'y ~ age'")

    def refusal(kit, method, request=b""):
        dial = Dial(consortium.processes.address, "", Kit.load(kit, "site", "analyst"))
        with dial.channel() as channel, pytest.raises(grpc.RpcError) as raised:
            list(channel.unary_stream(f"/{transport.SERVICE}/{method}")(request, metadata=dial.metadata()))
        return raised.value.details()

    for method in (desk.SUBMIT, desk.STATUS, desk.FETCH, desk.WITHDRAW):
        assert "only an analyst's kit" in refusal(site, method, study.encode())
    assert "only a site's kit" in refusal(second, transport.JOIN)
    assert "is statistics's" in refusal(second, desk.FETCH, study.encode())
    assert "no study '../ca'" in refusal(second, desk.FETCH, b"../ca")
    silofit.fit(consortium.files["site0"], formula="y ~ age", out=tmp_path / "old")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for text, more, words in [
        ("formula = ", {}, "not valid TOML"),
        (f"target = 'y'\nstrategy = '{tmp_path}/own.py:Own'", {}, "can name no code"),
        (f"target = 'y'\ninit = '{tmp_path}/old'", {}, "can name no file"),
        (f"validate = '{tmp_path}/old/model.json'", {}, "did not come with"),
        (f"config = '{good}'", {}, "no option 'config'"),
        ("validate = 'm.json'", {"models": {"m.json": "{}"}}, "not a silofit model"),
        (study_of("", "y ~ age").replace("m0", "../m0"), {}, "cannot name an analysis"),
        ("formula = 'y ~ age'", {"sites": ["site9"]}, "no site 'site9'"),
        ("#" * 300_000, {}, "256 KiB"),
        ("", {"models": {"m": " " * 9_000_000}}, "8 MiB"),
        ("", {"path": "/"}, "malformed"),
        ("a = " + "[" * 5000, {}, "not valid TOML"),
    ]:
        assert words in refusal(second, desk.SUBMIT, json.dumps({"format": 1, "study": text} | more).encode())
    assert "not a silofit submission" in refusal(second, desk.SUBMIT, b"\xff") and not (tmp_path / "ran").exists()

    waiting = [consortium.send(study_of(f"Study {number}", "y ~ age")) for number in range(MAX_QUEUE - 1)]
    more = "submit", consortium.written("formula = 'y ~ dose'"), "--kit", consortium.analyst, "--no-wait"
    assert "queue is full" in cli(*more)[2]
    assert cli("submit", good, "--kit", second, "--no-wait")[0] == 0
    assert cli("withdraw", study, "--kit", consortium.analyst)[0] == 0 and cli(*more)[0] == 0
    seconds = cli("submit", good, "--kit", second, "--no-wait")[1].strip()
    consortium.provision("--revoke", "second")
    assert "revoked" in cli("status", "--kit", second)[2]
    assert "is revoked" in consortium.await_state(seconds, state="withdrawn")["message"]
    consortium.provision("--revoke", "site2")
    assert "site2 is revoked" in consortium.await_state(waiting[0], state="failed")["message"]
    assert consortium.status(consortium.send(study_of("Study 0", "y ~ age")))["sites"] == ["site0", "site1"]
    assert "would admit this site as 'site0'" in cli("check", "--server", "--kit", site)[1]
    assert server.poll() is None and "Traceback" not in server.said


def test_kills_at_many_moments_leave_the_results_of_an_unbroken_run(consortium, files, tmp_path):
    random = np.random.default_rng(0)
    texts = [
        study_of("Linear", "y ~ age", "y ~ age + dose + ward", "y ~ age * ward"),
        study_of("Logistic", "I(y > 15) ~ age + dose") + 'family = "binomial"\n',
        study_of("Rounds", "y ~ age + dose") + f'strategy = "fedprox"\nloss = "huber"\nrounds = {30 * KILLS}\n',
    ]
    paths = list(map(consortium.written, texts))
    starters = {name: lambda name=name: consortium.site(name, "--keepalive", 1) for name in consortium.files}
    starters |= {"server": consortium.server}
    starters |= {n: lambda n=n: consortium.submit(paths[n], out=f"results{n}") for n in range(3)}
    for path in paths:
        for name in consortium.files:
            assert (
                silofit.cli.status_of(["approve", str(path), "--yes", "--kit", str(consortium.kits / "sites" / name)])
                == 0
            )
    running = {name: start() for name, start in starters.items()}
    servers = [running["server"]]
    for kill in range(KILLS):
        victim = ["server", f"site{random.integers(3)}", int(random.integers(3))][kill % 3]
        sent = consortium.kits / "sites" / "site0" / "audit.jsonl"
        size = sent.stat().st_size if sent.exists() else 0
        wanted = size + int(random.integers(1000, 60_000))
        wait_until(
            lambda wanted=wanted, sent=sent: (
                (sent.exists() and sent.stat().st_size > wanted) or all(running[n].poll() is not None for n in range(3))
            ),
            "the studies to go on",
        )
        running[victim].kill()
        running[victim].wait()
        running[victim] = starters[victim]()
        servers += [running[victim]] * (victim == "server")
    (policy := tmp_path / "standard.toml").touch()
    for number, path in enumerate(paths):
        running[number].ends_with(0)
        for name, whole in silofit.run_study(files[:3], path, policy=policy).items():
            found = silofit.load(tmp_path / f"results{number}" / name)
            assert (found.coefficients, found.standard_errors) == (whole.coefficients, whole.standard_errors)
    ends = re.findall(r"Study (\w+) has ended", "".join(each.said for each in servers))
    assert len(ends) == len(set(ends)) and len(silofit.status(consortium.analyst)["studies"]) == 3


def test_many_studies_leave_memory_and_open_files_as_they_were(consortium):
    server = consortium.server()
    sites = [consortium.site(name) for name in consortium.files]
    analyst = Analyst(consortium.analyst, tell=lambda text: None)
    formulas = ("y ~ age", "y ~ dose", "y ~ age + dose", "y ~ ward")

    def after(numbers):
        for number in numbers:
            study = analyst.send(consortium.written(study_of(f"Study {number}", formulas[number % 4])))
            consortium.decide(study.id)
            assert analyst.wait_for(study).state == "finished"
        wait_until(lambda: all(f"{study.id}{os.sep}report.html" in each.said for each in sites), "the reports")
        time.sleep(0.3)
        return np.array(
            [
                (each.memory_info().rss / 2**20, each.num_fds())
                for each in map(psutil.Process, (server.pid, sites[0].pid))
            ]
        )

    early, late = after(range(STUDIES // 3)), after(range(STUDIES // 3, STUDIES))
    print(early, late)
    assert (late[:, 0] < early[:, 0] * 1.05).all() and (late[:, 1] <= early[:, 1] + 1).all()
