"""The compose files, without a Docker engine: each service's own command runs as a plain process."""

import os
import re
import shutil
import subprocess
import sysconfig

import pandas as pd
import pytest
import yaml

import silofit
from support.consortium import Consortium, study_of
from support.processes import PATIENCE, wait_until
from support.tables import ROOT, write_sites

DOCKER = ROOT / "docker"


@pytest.mark.parametrize("path", [ROOT / "compose.yaml", DOCKER / "compose.yaml", DOCKER / "compose.superlink.yaml"])
def test_docker_compose_accepts_the_file(path):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not on PATH")
    shown = subprocess.run(["docker-compose", "--file", path, "config"], capture_output=True, text=True, check=True)
    services = yaml.safe_load(shown.stdout)["services"]
    for site in ("site1", "site2", "site3"):
        assert [each["source"] for each in services[site]["volumes"]] == [site]
    assert [name for name, each in services.items() if each["user"] != "1000:1000"] == ["setup"]


@pytest.mark.parametrize("name", ["server", "site"])
def test_docker_compose_accepts_the_files_of_a_consortium(name):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not on PATH")
    command = ["docker-compose", "--file", DOCKER / f"compose.{name}.yaml", "config"]
    service = yaml.safe_load(subprocess.run(command, capture_output=True, check=True).stdout)["services"][name]
    assert [each["target"] for each in service["volumes"] if each["type"] == "volume"] == ["/state"]


def compose_up(name, processes, places):
    words = yaml.safe_load((DOCKER / f"compose.{name}.yaml").read_text())["services"][name]["command"]
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    command = [str(places.get(word, word)).replace("$$", "$") for word in words]
    processes.started.append(subprocess.Popen(command, env=environment))
    return processes.started[-1]


@pytest.mark.parametrize("ledger_was", ["in the kit", "on the volume"])
def test_a_site_that_moves_into_compose_keeps_its_ledger(processes, files, cli, ledger_was):
    consortium = Consortium(processes, files[:1])
    kit = consortium.kits / "sites" / "site0"
    (state := processes.folder / "state").mkdir()
    places = {"/kit": consortium.kits / "server", "/state/studies": processes.out, "0.0.0.0:7443": processes.address}
    compose_up("server", processes, places)
    (kit / "policy.toml").chmod(0o444)
    shutil.copy(kit / "policy.toml", state)
    home = kit if ledger_was == "in the kit" else state
    earlier = consortium.site("site0", "--policy", home / "policy.toml")
    first = consortium.written("secure = 'off'\nformula = 'y ~ age'")
    assert cli("approve", first, "--policy", home / "policy.toml", "--yes")[0] == 0
    consortium.submit(first).ends_with(0)
    earlier.kill()
    earlier.wait()

    places = {"/kit": kit, "/state": state, "${SILOFIT_TABLE:-table.csv}": files[0]}
    pd.read_csv(files[0])[1:].to_csv(files[0], index=False)
    for version in range(2):
        site = compose_up("site", processes, places)
        study = consortium.send(study_of(f"Study {version}", "y ~ age") + "secure = 'off'")
        consortium.decide(study)
        consortium.await_state(study, state="finished")
        assert silofit.load(processes.out / study / "m0").blurred  # so it knows what it has released
        site.kill()
        site.wait()
    assert cli("audit", "--kit", kit)[1].count(" y ~ age") == 3


def test_a_site_spools_to_its_volume():
    service = yaml.safe_load((DOCKER / "compose.site.yaml").read_text())["services"]["site"]
    assert "TMPDIR=/state" in service["environment"] and "ledger:/state" in service["volumes"]


@pytest.mark.parametrize(("last_line", "status"), [("The model and its report are in /out.", 0), ("ERROR: refused", 1)])
def test_the_superlink_file_fails_if_its_run_does(tmp_path, last_line, status):
    assert "The model and its report are in" in (ROOT / "silofit" / "flower.py").read_text()
    (tmp_path / "flwr").write_text(f"#!/bin/sh\necho '{last_line}'\n")  # it exits with 0, as Flower's does
    (tmp_path / "flwr").chmod(0o755)
    words = yaml.safe_load((DOCKER / "compose.superlink.yaml").read_text())["services"]["run"]["command"]
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "FLWR_HOME": str(tmp_path)}
    assert subprocess.run([each.replace("$$", "$") for each in words], env=environment).returncode == status


def up(processes, variables):
    """Mounts become folders, and the server's name and port become a loopback address."""
    services, started = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"], {}
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    (volumes := processes.folder / "volumes").mkdir(exist_ok=True)

    def filled(text):
        return re.sub(r"\$\{(\w+):-([^}]*)}", lambda found: str(variables.get(found[1], found[2])), text)

    def launch(service, words):
        mounts = {"/volumes": volumes, "/opt/prepare.py": DOCKER / "prepare.py"}
        for source, target, *_ in (filled(each).split(":") for each in service["volumes"]):
            mounts[target] = DOCKER / source if "/" in source else volumes / source
            if not mounts[target].exists():
                mounts[target].mkdir()
        port = processes.address.split(":")[1]
        words = [
            re.sub(r"\b(server|0\.0\.0\.0):7443", "127.0.0.1:7443", filled(word)).replace("7443", port)
            for word in words
        ]
        words = [str(mounts.get(word, word)) for word in words]
        processes.started.append(subprocess.Popen(words, cwd=mounts.get(service.get("working_dir")), env=environment))
        return processes.started[-1]

    for name, service in services.items():
        for other, need in service.get("depends_on", {}).items():
            if need["condition"] == "service_healthy":
                check = services[other], services[other]["healthcheck"]["test"][1:]
                wait_until(lambda check=check: launch(*check).wait() == 0, f"{other} to be healthy")
            else:
                assert started[other].wait(PATIENCE) == 0
        started[name] = launch(service, service["command"])
    assert [each.wait(PATIENCE) for each in started.values()] == [0] * 5
    return volumes


def test_up_runs_the_demo_and_then_the_users_own_shards(processes, sites, tmp_path):
    variables = {
        "SILOFIT_OUT": tmp_path / "out",
        "SILOFIT_SHARDS": tmp_path / "shards",
        "SILOFIT_USER": f"{os.getuid()}:{os.getgid()}",
    }
    volumes = up(processes, variables)
    model = silofit.load(tmp_path / "out")
    assert list(model.sites) == ["Biscoe", "Dream", "Torgersen"] and model.secure and model.metrics.r2 > 0.8
    assert sorted(path.name for path in (volumes / "site1").glob("[!.]*")) == [
        "audit.jsonl",
        "demo",
        "job.toml",
        "kit",
        "ledger.sqlite",
        "node.toml",
        "policy.toml",
        "table.csv",
    ]

    assert (volumes / "site1" / "table.csv").stat().st_mode & 0o077 == 0

    files = write_sites(tmp_path / "shards", dict(list(sites.items())[:3]))
    (tmp_path / "job.toml").write_text('target = "y"\nstrategy = "exact"\n')
    up(processes, variables | {"SILOFIT_JOB": tmp_path / "job.toml"})
    assert silofit.load(tmp_path / "out").coefficients == silofit.fit(files, "y", strategy="exact").coefficients
