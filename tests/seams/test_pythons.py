"""What fails on some supported Python only. `make test-pythons` runs the tests on the oldest and the newest."""

import ast
import re
import sqlite3
from pathlib import Path

from silofit_client.gate.ledger import Ledger

ROOT = Path(__file__).parents[2]


def test_no_pattern_is_possessive_or_atomic():
    """Python 3.11.0 to 3.11.4 match those wrongly."""
    files = (file for folder in ("client", "common", "server", "silofit") for file in (ROOT / folder).rglob("*.py"))
    found = [
        f"{file}:{node.lineno}"
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and re.search(r"[*+?}]\+|\(\?>", str(node.value))
    ]
    assert found == []


def test_the_ledger_opens_where_sqlite_takes_its_options_by_keyword_only(tmp_path, monkeypatch):
    """As it does from Python 3.15."""
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda database, **options: connect(database, **options))
    with Ledger(tmp_path / "ledger").transaction() as database:
        assert database.execute("SELECT 1").fetchone() == (1,)
