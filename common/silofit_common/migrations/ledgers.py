"""The entries of ledgers of formats 1 and 2, in the JSON of today's."""

import base64
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np

from silofit_common.maths.sketch import packed, sketch_of
from silofit_common.migrations.selections import typed_selection


def entries_of_format_1(database: sqlite3.Connection) -> Iterator[str]:
    """Yield each set of rows as an entry. Only its hashes were kept, and that table stays, unread."""
    for time, size, view, hashes, summed, narrow in database.execute("SELECT * FROM row_sets").fetchall():
        sketch = packed(sketch_of(np.frombuffer(hashes, "<u8")))
        trace = {
            "size": size,
            "summed": summed.split() if narrow else [],
            "views": {view: base64.urlsafe_b64encode(sketch).decode()} if view else {},
        }
        yield json.dumps({"time": time, "released": True, "trace": trace})


def entry_of_format_2(text: bytes) -> str:
    """Give the entry's use its kind, and rename what the sites agreed on."""
    entry = json.loads(text)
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
