"""Servers and sites, each on a network stack of its own."""

import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import silofit
from support.consortium import Consortium, study_of
from support.middlemen import PASSWORD, start_nginx, start_tinyproxy
from support.processes import rounds_done, wait_until
from support.tables import ROOT, write_sites
from support.wiring import fit_under_guards


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The first namespace holds a bridge, and each of the others has a cable to it."""
    names = [f"silofit-{os.getpid()}-{number}" for number in range(6)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here: that needs iproute2 and root")
    try:
        ip("-n", names[0], "link", "add", "hub", "type", "bridge")
        ip("-n", names[0], "address", "add", "10.77.0.1/24", "dev", "hub")
        ip("-n", names[0], "link", "set", "hub", "up")
        ip("-n", names[0], "link", "set", "lo", "up")
        for number, name in enumerate(names[1:], 1):
            ip("netns", "add", name)
            ip("-n", names[0], "link", "add", f"port{number}", "type", "veth", "peer", "name", "eth0", "netns", name)
            ip("-n", names[0], "link", "set", f"port{number}", "master", "hub", "up")
            ip("-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_a_tls_run_completes_across_a_partition_that_heals(hosts, processes, files):
    files, processes.address = files[:3], "10.77.0.1:7443"
    kits, inside = (
        processes.provision([path.stem for path in files], "10.77.0.1"),
        [("ip", "netns", "exec", name) for name in hosts],
    )
    server = processes.server(
        "--sites", 3, "--target", "y", "--rounds", 300, "--min-sites", 3, "--keepalive", 1, kits=kits, prefix=inside[0]
    )
    clients = [
        processes.client(path, "--keepalive", 1, kits=kits, prefix=own)
        for path, own in zip(files, inside[1:4], strict=True)
    ]
    processes.await_round(3)
    ip("-n", hosts[0], "link", "set", "port2", "nomaster")  # packets vanish, and neither end is told
    server.await_text("so the server waits. Site 'site1'")
    clients[1].await_text("The connection broke")
    assert rounds_done(processes.out) < 300
    ip("-n", hosts[0], "link", "set", "port2", "master", "hub")
    for process in (server, *clients):
        process.ends_with(0)
    assert silofit.load(processes.out).coefficients == fit_under_guards(files, rounds=300).coefficients


def test_a_link_that_moves_bytes_is_alive_however_slow(hosts, processes, tmp_path):
    """The Gram matrix going up and the model coming down each take many keepalive periods."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 200))).add_prefix("x").rename(columns={"x0": "y"})
    files, processes.address = write_sites(tmp_path, {"slow": table, "quick": table[::-1]}), "10.77.0.1:7443"
    for host, device in ((hosts[0], "port1"), (hosts[1], "eth0")):
        limit = (
            "tc",
            "qdisc",
            "add",
            "dev",
            device,
            "root",
            "tbf",
            "rate",
            "3mbit",
            "burst",
            "32kbit",
            "latency",
            "200ms",
        )
        if subprocess.run(["ip", "netns", "exec", host, *limit], capture_output=True).returncode:
            pytest.skip("this kernel cannot limit a link's rate")
    inside, quick = [("ip", "netns", "exec", name) for name in hosts], ("--keepalive", 0.5)
    (tmp_path / "policy.toml").write_text("min_group = 2")
    job = "--target", "y", "--strategy", "exact", "--secure", "on", "--round-timeout", 60
    server = processes.server("--sites", 2, *job, *quick, prefix=inside[0])
    own = "--policy", "policy.toml", *quick
    for client in [
        processes.client(path, "--out", path.stem, *own, prefix=each)
        for path, each in zip(files, inside[1:], strict=False)
    ]:
        assert "broke" not in client.ends_with(0)
    assert "waits" not in server.ends_with(0) and silofit.load(tmp_path / "slow").target == "y"


def test_a_consortium_with_a_proxy_and_nginx_amends_a_study_twice_and_gains_a_site(hosts, processes, files, tmp_path):
    """The commands below are all that anybody types, and each party's kit is all that travels by hand."""
    inside = [("ip", "netns", "exec", name) for name in hosts]
    processes.address = "127.0.0.1:7443"
    consortium = Consortium(processes, files[:3], "10.77.0.1:443")
    start_nginx(
        processes, re.search(r"```nginx\n(.*?)```", (ROOT / "docs" / "consortium.md").read_text(), re.S)[1], inside[0]
    )
    start_tinyproxy(processes, "10.77.0.6:3128", inside[5])
    ip("-n", hosts[1], "route", "add", "prohibit", "10.77.0.1/32")
    server = consortium.server(prefix=inside[0])
    proxy = ("--proxy", f"http://ward:{PASSWORD}@10.77.0.6:3128")
    sites = [consortium.site(f"site{n}", *proxy * (n == 0), prefix=inside[n + 1]) for n in range(3)]

    def run_version(*formulas):
        analyst = consortium.submit(study_of("Doses", *formulas), prefix=inside[5])
        analyst.await_text("is version")
        study = re.search(r"Study (\w+) is", analyst.said)[1]
        sheets = []
        for name in consortium.files:
            kit = consortium.kits / "sites" / name
            wait_until((kit / "studies" / f"{study}.json").exists, "the study to arrive")
            sheets.append(processes.start("approve", study, "--kit", kit, "--yes").ends_with(0))
        analyst.ends_with(0)
        return study, sheets[0]

    first, sheet = run_version("y ~ age")
    assert "Asked by: statistics" in sheet
    _, sheet = run_version("y ~ age", "y ~ age + dose")
    assert f"What differs from study {first}" in sheet and "Added: m1" in sheet
    third, _ = run_version("y ~ age", "y ~ age + dose", "y ~ age + dose + ward")
    assert server.said.count("is not run again") == 3 and (tmp_path / f"results-{first}" / "m0" / "model.json").exists()
    audit = (consortium.kits / "sites" / "site1" / "audit.jsonl").read_text()
    assert audit.count('"query.gram"') == 3

    consortium.provision("--add", "site3")
    consortium.files["site3"] = files[3]
    sites.append(consortium.site("site3", prefix=inside[4]))
    assert f"Study {third} is" in consortium.submit(tmp_path / "study2.toml", prefix=inside[5]).ends_with(0)
    last, sheet = run_version("y ~ age + dose + ward")
    assert "and are site0, site1, site2, site3" in sheet
    expected = silofit.fit(files, formula="y ~ age + dose + ward").coefficients
    assert silofit.load(tmp_path / "results" / "m0").coefficients == pytest.approx(expected)
    for site in sites:
        site.await_text(f"{last}/report.html")
    assert PASSWORD not in sites[0].said + (consortium.kits / "sites" / "site0" / "audit.jsonl").read_text()
