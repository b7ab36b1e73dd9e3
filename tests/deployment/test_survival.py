"""Servers and clients that start in any order, stall, crash and come back."""

import os
import re
import signal
import socket
import time

import numpy as np
import pytest

import silofit
from silofit_client.gate.policy import Policy
from support.processes import history, rounds_done, wait_until
from support.tables import ROOT, make_sites, write_sites
from support.wiring import Wiring, fit_under_guards, lost

# All 20 moments run with SILOFIT_KILLS=20.
KILLS = int(os.environ.get("SILOFIT_KILLS", "4"))


def test_sites_that_start_first_join_when_the_server_is_up(processes, files):
    clients = [processes.client(path) for path in files[:2]]
    for client in clients:
        client.await_text("Waiting for the server")
    server = processes.server("--site", "site0", "--site", "site1", "--site", "site2", "--target", "y", "--rounds", 3)
    server.await_text("Waiting for site2")
    assert "not on this run's roster" in processes.client(files[3]).ends_with(1)
    for process in (processes.client(files[2]), server, *clients):
        process.ends_with(0)
    assert silofit.load(processes.out).coefficients == fit_under_guards(files[:3], rounds=3).coefficients
    assert "already finished" in processes.server("--sites", 3, "--target", "y", "--rounds", 3, "--resume").ends_with(0)


def test_with_no_server_a_site_gives_up_with_one_message(processes, files):
    said = processes.client(files[0], "--wait", 1).ends_with(1)
    assert said.count(processes.address) == 1 and "Nothing is listening" in said and "Inside a container" in said


def test_a_refusal_ends_the_run_everywhere_with_status_two(processes, sites, tmp_path):
    files = write_sites(tmp_path, {"big": sites["site0"], "tiny": sites["site1"][:5]})
    for process in (processes.server("--sites", 2, "--target", "y"), *map(processes.client, files)):
        assert "'tiny': refused, by min_rows" in process.ends_with(2)


def test_when_every_site_crashes_the_server_names_them_and_frees_its_port(processes, files):
    clients = [processes.client(path) for path in files[:2]]
    for client in clients:
        client.await_text("Waiting for the server")
    server = processes.server("--sites", 2, "--target", "y", "--rounds", 5000, "--wait", 6)
    processes.await_round(1)
    for client in clients:
        client.kill()
    assert "'site0', 'site1'" in server.ends_with(1).splitlines()[-1]
    socket.create_server(("127.0.0.1", int(processes.address.split(":")[1]))).close()
    assert not (processes.out / "model.json").exists()


def test_the_run_goes_on_when_a_site_vanishes_and_takes_it_back_when_it_returns(processes, files):
    server = processes.server(
        "--sites", 4, "--target", "y", "--rounds", 10**6, "--backend", "numpy", "--round-timeout", 10**5
    )
    clients = [processes.client(path) for path in files]
    processes.await_round(2)
    clients[1].kill()
    server.await_text("Site 'site1' is left out of round")
    processes.await_round(rounds_done(processes.out) + 4)
    assert history(processes.out)[-1]["sites"] == ["site0", "site2", "site3"]
    processes.client(files[1])
    wait_until(lambda: len(history(processes.out)[-1]["sites"]) == 4, "the site to take part again")


def test_a_site_that_computes_for_many_keepalive_periods_is_used(processes, tmp_path):
    [path] = write_sites(tmp_path, make_sites(1, rows=3000))
    job = {"rounds": 1, "batch_size": 1, "local_epochs": 200, "backend": "numpy"}
    server = processes.server(
        "--sites", 1, "--target", "y", "--keepalive", 0.5, *(f"--{k.replace('_', '-')}={v}" for k, v in job.items())
    )
    assert "broke" not in processes.client(path, "--keepalive", 0.5).ends_with(0)
    server.ends_with(0)
    assert silofit.load(processes.out).coefficients == pytest.approx(
        fit_under_guards([path], **job | {"backend": "numba"}).coefficients
    )


def test_fedprox_takes_a_slow_sites_partial_work(processes, tmp_path):
    [path] = write_sites(tmp_path, make_sites(1, rows=3000))
    job = "--strategy", "fedprox", "--rounds", 1, "--batch-size", 1, "--local-epochs", 10**5, "--backend", "numpy"
    server = processes.server("--sites", 1, "--target", "y", "--round-timeout", 4, "--lr", 0.001, *job)
    processes.client(path).ends_with(0)
    server.ends_with(0)
    assert history(processes.out)[0]["partial"] == ["site0"] and silofit.load(processes.out).metrics.r2 > 0.8


def test_the_timeout_drops_a_stalled_site_and_its_late_answer_counts_in_no_other_round(processes, files, sites):
    job = (
        "--target",
        "y",
        "--rounds",
        300,
        "--secure",
        "off",
        "--backend",
        "numpy",
        "--round-timeout",
        3,
        "--keepalive",
        60,
    )
    server, clients = processes.server("--sites", 4, *job), [processes.client(path) for path in files]
    processes.await_round(1)
    clients[2].send_signal(signal.SIGSTOP)
    server.await_text("'site2' is left out of round")
    clients[2].send_signal(signal.SIGCONT)
    assert "did not answer within 3 s" in server.ends_with(0)
    present = [entry["sites"] for entry in history(processes.out)]

    def as_it_went(site, message, answer):
        asked = answer(message)
        number = sum((each.site, each.route) == (site, "train.local") for each in replay.log)
        return (
            lost(message)
            if message.metadata.message_type == "train.local" and site not in present[number - 1]
            else asked
        )

    replay = Wiring(dict(zip(sites, files, strict=True)), Policy(), meddle=as_it_went)
    assert (
        silofit.load(processes.out).coefficients == replay.fit(rounds=300, backend="numpy", secure="off").coefficients
    )


def test_a_server_killed_at_seeded_moments_resumes_to_the_same_model(processes, files, tmp_path):
    files, rounds, random = files[:3], 60 * KILLS, np.random.default_rng(0)
    kits = processes.provision([path.stem for path in files])
    job = "--sites", 3, "--target", "y", "--loss", "huber", "--rounds", rounds, "--resume"
    clients = [processes.client(path, kits=kits) for path in files]
    for moment in [0, *np.sort(random.integers(1, rounds - 30, KILLS - 1))]:
        server = processes.server(*job, kits=kits)
        if moment:
            server.await_text("sites in each round")
            processes.await_round(moment)
        else:
            wait_until(lambda: all("Joined" in client.said for client in clients), "the survey")
        time.sleep(random.uniform(0, 0.03))
        server.kill()
        server.ends_with(-9)
    for process in (processes.server(*job, kits=kits), *clients):
        process.ends_with(0)
    (policy := tmp_path / "standard.toml").touch()
    silofit.fit(files, "y", loss="huber", rounds=rounds, runtime="grpc", policy=policy, out=tmp_path / "whole")
    for name in ("model.json", "history.jsonl"):
        assert (processes.out / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_a_site_that_keeps_serving_stays_when_one_runs_roster_lacks_it_and_stops_cleanly(processes, files):
    left_off = processes.client(files[1], "--keep-serving")
    server = processes.server("--site", "site0", "--target", "y", "--rounds", 1)
    left_off.await_text("Waiting for the next run")
    assert "is locked" in processes.start("fit", files[0], "--target", "y", "--out", processes.out).ends_with(2)
    processes.client(files[0]).ends_with(0)
    server.ends_with(0)
    processes.server("--site", "site1", "--target", "y", "--rounds", 1, "--overwrite").ends_with(0)
    left_off.terminate()
    clean = re.search(r"SuccessExitStatus=(\d+)", (ROOT / "docs" / "consortium.md").read_text())
    assert "The run has finished" in left_off.ends_with(int(clean[1]))


def test_a_site_that_comes_back_with_changed_data_is_told_and_so_is_the_analyst(processes, files, sites):
    server = processes.server("--sites", 3, "--target", "y", "--rounds", 10**6, "--backend", "numpy", "--secure", "off")
    clients = [processes.client(path) for path in files[:3]]
    processes.await_round(2)
    clients[1].kill()
    server.await_text("Site 'site1' is left out of round")
    sites["site1"][1:].to_csv(files[1], index=False)
    assert "data has changed" in processes.client(files[1]).ends_with(2)
    server.await_text("its data has changed")
