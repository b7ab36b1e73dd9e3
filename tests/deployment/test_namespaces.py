"""A server and three sites on four network stacks."""

import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import silofit
from support.processes import rounds_done
from support.tables import write_sites


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The first namespace holds a bridge, and each of the others has a cable to it."""
    names = [f"silofit-{os.getpid()}-{number}" for number in range(4)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here: that needs iproute2 and root")
    try:
        ip("-n", names[0], "link", "add", "hub", "type", "bridge")
        ip("-n", names[0], "address", "add", "10.77.0.1/24", "dev", "hub")
        ip("-n", names[0], "link", "set", "hub", "up")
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
        for path, own in zip(files, inside[1:], strict=True)
    ]
    processes.await_round(3)
    ip("-n", hosts[0], "link", "set", "port2", "nomaster")  # packets vanish, and neither end is told
    server.await_text("so the server waits. Site 'site1'")
    clients[1].await_text("The connection broke")
    assert rounds_done(processes.out) < 300
    ip("-n", hosts[0], "link", "set", "port2", "master", "hub")
    for process in (server, *clients):
        process.ends_with(0)
    assert silofit.load(processes.out).coefficients == silofit.fit(files, "y", rounds=300).coefficients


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
