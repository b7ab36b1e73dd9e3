"""Ledgers of format 1. They kept the sorted hashes of each set of rows, and not the question that chose it."""

import base64
import json
import sqlite3

import numpy as np

from silofit_common.maths.sketch import packed, sketch_of


def entries_of_format_1(database: sqlite3.Connection) -> list[str]:
    """Each set as an entry of today's, in JSON. Its own table stays, unread."""
    entries = []
    for time, size, view, hashes, summed, narrow in database.execute("SELECT * FROM row_sets").fetchall():
        sketch = packed(sketch_of(np.frombuffer(hashes, "<u8")))
        trace = {
            "size": size,
            "summed": summed.split() if narrow else [],
            "views": {view: base64.urlsafe_b64encode(sketch).decode()} if view else {},
        }
        entries.append(json.dumps({"time": time, "released": True, "trace": trace}))
    return entries
