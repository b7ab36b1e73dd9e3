"""The cures that `submit`, `approve` and `client` name for a slip. test_ordinary_weeks.py has those for a fault."""

import re
import shlex
import shutil

import pytest

import silofit
from support.consortium import Consortium, study_of
from support.tables import ROOT

pytestmark = pytest.mark.thorough


@pytest.fixture
def consortium(processes, files):
    return Consortium(processes, files[:3])


def test_an_analysts_slips(consortium, processes, cli, tmp_path):
    path = consortium.written(study_of("First", "y ~ age"))
    submit = "submit", path, "--kit", consortium.analyst
    one_off = processes.server("--target", "y", "--sites", 3, kits=consortium.kits)
    one_off.await_text("Listening")
    assert "It needs --keep-serving" in cli(*submit, "--no-wait")[2]
    one_off.kill()
    one_off.wait()
    consortium.start(approving=False)
    assert "Give --out DIR" in cli(*submit)[2]
    assert "Choose another --out" in cli(*submit, "--out", consortium.kits)[2]
    assert cli(*submit, "--out", tmp_path / "first")[0] == 0
    (tmp_path / "first" / "submission.json").write_text("{")
    assert "Choose another --out" in cli(*submit, "--out", tmp_path / "first")[2]
    assert cli(*submit, "--out", tmp_path / "second")[0] == 0

    consortium.provision("--add", "site3")
    consortium.files["site3"] = consortium.files["site0"].with_stem("site3")
    consortium.site("site3", approving=False).await_text("Joined")
    assert "give --site for each site" in cli(*submit, "--out", tmp_path / "second")[2]
    assert cli(*submit, "--out", tmp_path / "second", *(f"--site={name}" for name in consortium.files))[0] == 0
    assert len(silofit.load(tmp_path / "second" / "m0").sites) == 4


def test_a_custodians_slips(consortium, cli):
    running = consortium.start()
    study = consortium.send(study_of("First", "y ~ age"))
    for name in consortium.files:
        running[name].await_text("To read and approve it")
        named = shlex.split(re.search(r"approve it: silofit (.*)", running[name].said)[1])
        assert "add --yes" in cli(*named)[1]
        assert "Leave it out to list" in cli("approve", "0123", *named[2:])[2]
        assert study in cli("approve", *named[2:])[1]
        assert "not both" in cli(*named, "--yes", "--deny", "No")[2]
        assert "needs a reason" in cli(*named, "--yes", "--exact", "")[2]
        assert cli(*named, "--yes", "--exact", "final analysis of corrected data")[0] == 0
    consortium.await_state(study, state="finished")


def test_a_clients_slips(consortium, processes):
    assert "Leave out --name" in consortium.site("site0", "--name", "north").ends_with(2)
    path = consortium.written("formula = 'y ~ age'\nsecure = 'off'")
    server = processes.server("--config", path, "--sites", 1)
    client = "client", consortium.files["site0"], "--server", processes.address, "--insecure"
    homeless = processes.start(*client)
    homeless.await_text("start the client again with --study FILE")
    homeless.kill()
    homeless.wait()
    for process in (processes.start(*client, "--study", path), server):
        process.ends_with(0)


def test_a_released_servers_kit_can_ask_for_the_status_once_it_is_renewed(processes, cli):
    released = ROOT / "tests" / "formats" / "1" / "kits"
    kits = shutil.copytree(released, processes.folder / "kits")
    status = "status", "--kit", kits / "server", "--server", processes.address
    assert "silofit provision --renew" in cli(*status)[2]
    assert cli("provision", "--renew", "--host", "127.0.0.1", "--out", kits)[0] == 0
    processes.server("--keep-serving", kits=kits).await_text("Listening")
    assert "No study has been submitted" in cli(*status)[1]
