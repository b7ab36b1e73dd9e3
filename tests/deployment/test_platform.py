"""Kits that are copied or forged, caches that are damaged, and what Windows does differently."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from silofit import cli as command_line
from silofit.deploy import provisioning
from silofit.deploy.authority import signing_request
from silofit.launch import sandbox
from silofit_common import files
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError
from silofit_server.grids.admission import Admission, Caller, RefusedError
from support.tables import ROOT

WINDOWS = types.SimpleNamespace(platform="win32")


def test_a_revocation_list_counts_by_its_signature_and_not_by_its_date(processes, cli):
    ours, theirs = processes.provision(["a"]), processes.provision(["a"], folder="theirs")
    listed, caller = (
        ours / "server" / "revoked.pem",
        Caller("a", "", Kit.load(ours / "sites" / "a", "site").certificate),
    )
    cli("provision", "--out", ours, "--revoke", "a")
    os.utime(listed, (0, 0))
    door = Admission(kit := Kit.load(ours / "server", "server"), None)
    listed.write_bytes((theirs / "server" / "revoked.pem").read_bytes())
    door.refresh()
    with pytest.raises(RefusedError, match="revoked"):
        door.check(caller)
    with pytest.raises(InputError, match="not signed by this federation's CA"):
        Admission(kit, None)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_renewal_keeps_every_host_whatever_the_files_times(processes, cli, sign):
    kits = processes.provision(["a"], host="one.invalid")
    cli("provision", "--out", kits, "--host", "two.invalid")
    for number, path in enumerate(sorted((kits / "ca" / "issued").iterdir())):
        os.utime(path, (0, 1000 + sign * number))
    said = cli("provision", "--out", kits, "--renew")[2]
    assert "one.invalid" in said and "two.invalid" in said


@pytest.mark.parametrize("curve", [ec.SECP521R1(), ec.SECP256K1()])
def test_a_key_that_tls_cannot_use_is_not_signed(processes, cli, tmp_path, curve):
    (tmp_path / "b.csr").write_bytes(signing_request("b", ec.generate_private_key(curve)))
    status, _, err = cli("provision", "--out", processes.provision(["a"]), "--sign", tmp_path / "b.csr")
    assert status == 2 and "P-256" in err


def test_a_damaged_kernel_cache_fails_no_run_and_each_loss_has_its_own(tmp_path):
    script = (
        "import silofit; BOTH = 'numba', 'numpy'; table = {'x': [1., 2, 3, 5], 'y': [1., 3, 2, 9]}\n"
        "for loss in ('mse', 'mae'):\n"
        "    a, b = (silofit.fit([table], 'y', loss=loss, rounds=2, backend=each).intercept for each in BOTH)\n"
        "    assert abs(a - b) < 1e-9"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)
        indexes = list(tmp_path.rglob("*.nbi"))
        assert len(indexes) == 2
        for path in (indexes[0], *tmp_path.rglob("*.nbc")):
            path.write_bytes(path.read_bytes()[:40])


def test_a_vertical_run_of_too_many_parties_is_refused_without_waiting(cli, tmp_path):
    job = "--target", "y", "--mode", "vertical", "--id-column", "id", "--out", tmp_path
    status, _, err = cli("server", "--listen", "127.0.0.1:0", "--insecure", "--sites", 17, *job)
    assert status == 2 and "2 to 16 parties" in err


@pytest.mark.parametrize(
    ("name", "user", "said"),
    [
        ("a.ods", "1000:1000", "1 tables for 0 site"),
        ("a.docx", "1:1", "not a kind of table"),
        ("a.csv", "1000", "1000:1000"),
    ],
)
def test_the_docker_setup_never_falls_back_on_the_demo_data(tmp_path, name, user, said):
    (tmp_path / name).touch()
    command = (
        sys.executable,
        ROOT / "docker" / "prepare.py",
        tmp_path,
        tmp_path,
        ROOT / "docker" / "job.toml",
        tmp_path,
        user,
    )
    shown = subprocess.run(command, capture_output=True, text=True)
    assert said in shown.stderr and "Traceback" not in shown.stderr


def test_on_windows_an_open_file_is_waited_for_and_csv_files_are_marked(tmp_path, monkeypatch):
    busy, replace = iter([True, True]), Path.replace

    def when_free(draft, path):
        if next(busy, False):
            raise PermissionError(13, "Access is denied")
        return replace(draft, path)

    monkeypatch.setattr(files, "sys", WINDOWS)
    monkeypatch.setattr(Path, "replace", when_free)
    files.write_atomically(tmp_path / "t.csv", files.csv_bytes([["âge"]]))
    assert (tmp_path / "t.csv").read_text(encoding="utf-8") == "\ufeffâge\n"


def test_on_windows_reserved_names_are_refused_and_processes_end_without_signals(monkeypatch):
    for module in (provisioning, sandbox):
        monkeypatch.setattr(module, "sys", WINDOWS)
    with pytest.raises(InputError, match="Windows cannot"):
        provisioning.kit_name("CON")
    process, commands = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE), []
    monkeypatch.delattr(os, "killpg")
    monkeypatch.setattr(subprocess, "run", lambda command, **options: commands.append(command) or process.kill())
    sandbox._end(process.pid, process.wait)
    assert process.poll() is not None and commands[0][:3] == ["taskkill", "/F", "/T"]


def test_click_is_left_to_read_the_arguments_so_that_it_expands_wildcards_on_windows(monkeypatch):
    given = []
    monkeypatch.setattr(command_line.signal, "signal", lambda *_: None)
    monkeypatch.setattr(command_line.cli, "main", lambda arguments, *_, **__: given.append(arguments))
    monkeypatch.setattr(sys, "stdout", None)
    with pytest.raises(SystemExit):
        command_line.main()
    assert given == [None]
