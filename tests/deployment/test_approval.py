"""A site answers only what its custodian has approved, with nothing but its kit."""

import json
import stat

import pytest

import silofit
from silofit_client import free_memory
from support.audits import audit_entries
from support.clinic import clinics, pooled_clinics
from support.tables import write_sites

STUDY = """title = "Costs <b>by</b> age"
purpose = "A paper"
analyst = "The coordinating centre"
strategy = "exact"
[[analysis]]
name = "table1"
describe = ["age", "ward"]
[[analysis]]
name = "crude"
formula = "cost ~ age + ward + mrn"
"""
MORE = '[[analysis]]\nname = "more"\nformula = "visits ~ bmi"\n'


@pytest.fixture
def consortium(processes, tmp_path):
    tables = dict(list(clinics(pooled_clinics().assign(mrn=range(800))).items())[:2])
    (tmp_path / "study.toml").write_text(STUDY)
    return write_sites(tmp_path / "data", tables), processes.provision(list(tables)), tables


def test_a_study_waits_for_approval_runs_masked_and_shows_in_the_audit(processes, consortium, cli, tmp_path):
    files, kits, tables = consortium
    a, b = (kits / "sites" / name for name in "ab")
    serve = "--sites", 2, "--config", tmp_path / "study.toml"
    for path in files:
        processes.client(path, "--keep-serving", kits=kits, approving=False)
    server = processes.server(*serve, "--wait", 60, kits=kits)
    server.await_text("Waiting for a, b to approve study")
    study = cli("approve", "--kit", a)[1].splitlines()[1].split()[0]
    status, shown, _ = cli(
        "approve", study, "--kit", a, "--yes", "--until", "2999-01-01", "--sheet", tmp_path / "sheet.html"
    )
    for words in (
        "A paper",
        "2999-01-01",
        "Take care with 'mrn'",
        "ward: east, north, west",
        "a different person",
        study,
    ):
        assert status == 0 and words in shown
    assert "Costs &lt;b&gt;" in (tmp_path / "sheet.html").read_text() and str(tables["a"].cost.max()) not in shown
    assert "Not approved yet" in cli("approve", tmp_path / "study.toml", "--kit", b)[1]
    cli("approve", tmp_path / "study.toml", "--kit", b, "--yes")
    server.ends_with(0)
    assert silofit.load(processes.out / "crude").secure and (a / "ledger.sqlite").exists()
    assert "no disclosure guards" not in (processes.out / "report.html").read_text()
    assert stat.S_IMODE((a / "audit.jsonl").stat().st_mode) == 0o600
    lines = audit_entries(cli("audit", "--kit", a)[1])
    assert len(lines) == 3 and f"approved study {study}, 'Costs <b>by</b> age', until 2999-01-01" in lines[0]
    assert "crude: cost ~ age" in lines[2] and f"approved as study {study}" in lines[2]

    (tmp_path / "study.toml").write_text(STUDY + MORE)
    assert "Added: more" in cli("approve", tmp_path / "study.toml", "--kit", a, "--deny", "Not covered by consent")[1]
    assert "Not covered by consent" in processes.server(*serve, "--resume", kits=kits).ends_with(2)
    assert (
        "Not covered by consent" in " ".join(audit_entries(cli("audit", "--kit", a)[1]))
        and "crude" in (processes.out / "report.html").read_text()
    )

    (tmp_path / "study.toml").write_text(STUDY)
    tables["a"][20:].to_csv(files[0], index=False)
    said = processes.server(*serve, "--screen", "--wait", 12, kits=kits).ends_with(2)
    assert "waiting for a to approve" in said and "table has changed" in cli("approve", study, "--kit", a)[1]
    cli("approve", study, "--kit", a, "--deny", "Changed my mind")
    later = audit_entries(cli("audit", "--kit", a)[1])
    assert later[:3] == lines and "denied study" in later[-1]


def test_the_screening_alone_opens_nothing_and_a_study_sees_the_file_as_it_is_when_it_starts(
    processes, consortium, tmp_path
):
    files, kits, tables = consortium
    study = tmp_path / "study.toml"
    for client in [processes.client(path, "--keep-serving", "--study", study, kits=kits) for path in files]:
        client.await_text("Waiting for the server")
    assert "passes at 2 sites" in processes.server("--sites", 2, "--config", study, "--screen", kits=kits).ends_with(0)
    log = [json.loads(line) for line in (kits / "sites" / "a" / "audit.jsonl").read_text().splitlines()]
    assert not processes.out.exists() and not any("sums" in each["kind"] for each in log)
    tables["a"][10:].to_csv(files[0], index=False)
    processes.server("--sites", 2, "--config", study, kits=kits).ends_with(0)
    assert silofit.load(processes.out / "crude").sites["a"].rows == len(tables["a"]) - 10


def test_a_containers_memory_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("300000000\n")
    monkeypatch.setattr(free_memory, "LIMIT_FILES", (tmp_path / "memory.max", tmp_path / "absent"))
    assert free_memory.free_memory() == 300_000_000
