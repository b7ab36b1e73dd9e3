import shutil
import stat

import pytest
from cryptography import x509

from silofit_common.crypto.kit import Kit


@pytest.fixture
def kits(cli, tmp_path):
    assert (
        cli(
            "provision", "--host", "fl.example.org", "--site", "a", "--site", "Bệnh viện 2", "--out", tmp_path / "kits"
        )[0]
        == 0
    )
    return tmp_path / "kits"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def revoked(kits):
    return {entry.serial_number for entry in x509.load_pem_x509_crl((kits / "server" / "revoked.pem").read_bytes())}


def test_keys_are_private_and_the_ca_key_is_in_no_kit(kits):
    secret = {path: data for path, data in contents(kits).items() if b"PRIVATE KEY" in data}
    assert len(set(secret.values())) == len(secret) == 6
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret} == {0o600}
    assert Kit.load(kits / "sites" / "Bệnh viện 2", "site").name == "Bệnh viện 2"


def test_a_rerun_replaces_nothing(cli, kits):
    before = contents(kits)
    assert cli("provision", "--host", "fl.example.org", "--site", "a", "--out", kits)[0] == 0
    assert contents(kits) == before
    shutil.rmtree(kits / "ca")
    assert "not their CA" in cli("provision", "--host", "fl.example.org", "--site", "c", "--out", kits)[2]


@pytest.mark.parametrize(
    "spelled", [lambda action, name: (action, name), lambda action, name: (action, "--site", name)]
)
def test_a_site_can_be_added_renewed_and_revoked(cli, kits, spelled):
    assert cli("provision", "--out", kits, *spelled("--add", "c"))[0] == 0
    first = Kit.load(kits / "sites" / "c", "site")
    assert cli("provision", "--out", kits, *spelled("--add", "C"))[0] == 2
    assert cli("provision", "--out", kits, "--days", 700, *spelled("--renew", "c"))[0] == 0
    second = Kit.load(kits / "sites" / "c", "site")
    assert (
        second.key_pem == first.key_pem
        and (second.certificate.not_valid_after_utc - first.certificate.not_valid_after_utc).days == 335
    )
    assert cli("provision", "--out", kits, *spelled("--revoke", "c"))[0] == 0
    assert revoked(kits) == {first.certificate.serial_number, second.certificate.serial_number}
    assert "stays revoked" in cli("provision", "--out", kits, "--site", "c")[2]
    assert cli("provision", "--out", kits, "--renew")[0] == 0 and len(revoked(kits)) == 2


def test_a_site_can_keep_its_key_and_send_a_signing_request(cli, kits, tmp_path):
    assert cli("provision", "--request", "c", "--out", tmp_path / "own")[0] == 0
    assert cli("provision", "--sign", tmp_path / "own" / "c.csr", "--out", kits)[0] == 0
    assert sorted(path.name for path in (kits / "sites" / "c").iterdir()) == ["ca.pem", "cert.pem", "server.txt"]
    shutil.copytree(kits / "sites" / "c", tmp_path / "own", dirs_exist_ok=True)
    assert Kit.load(tmp_path / "own", "site").name == "c"


@pytest.mark.parametrize(
    "arguments",
    [("--site", "../x", "--host", "h"), ("--site", "a", "--host", "h:7443"), ("--site", "a"), ("--revoke", "a")],
)
def test_bad_arguments_write_nothing(cli, tmp_path, arguments):
    assert cli("provision", "--out", tmp_path / "kits", *arguments)[0] == 2
    assert not list(tmp_path.iterdir())
