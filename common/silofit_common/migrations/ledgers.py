"""The entries of ledgers of formats 1 and 2, in the JSON of today's."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from silofit_common.migrations.selections import typed_selection


def entries_of_format_1(database: sqlite3.Connection) -> Iterator[str]:
    """Yield each set of rows as an exact answer to a question that is not known. Its table stays, unread."""
    for number, time in database.execute("SELECT rowid, time FROM row_sets").fetchall():
        yield json.dumps({"digest": f"set {number}", "time": time, "released": True})


def entry_of_format_2(text: bytes) -> str:
    """Give the entry's use its kind, and rename what the sites agreed on."""
    entry = json.loads(text)
    trace = entry.pop("trace", None)  # by which rows were followed from one export to the next
    if not entry.get("use"):
        entry["digest"] = hashlib.sha256(json.dumps([entry.get("time"), trace]).encode()).hexdigest()
    if "cover" in entry:
        entry["agreement"] = entry.pop("cover")
    if entry.get("use"):
        entry["use"] = _typed_use(entry["use"])
    return json.dumps(entry)


def _typed_use(use: dict[str, Any]) -> dict[str, Any]:
    selection = typed_selection(use["selection"])
    own: dict[str, Any] = {"kind": selection["made_for"]["kind"]}
    if use["folds"] > 1:
        own = {"kind": "folds", "folds": use["folds"]}
    elif use["curves"]:
        own = {"kind": "shapes", "terms": use["curves"]}
    elif use["by_site"]:
        own = {"kind": "site alone", "shows": use["by_site"]}
    elif use["is_shrunk"]:
        own = {"kind": "labels"}
    return own | {"selection": selection}
