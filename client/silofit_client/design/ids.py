"""The id column of a party's table."""

from typing import Any

import pyarrow.compute as pc

from silofit_client.tables.table import Table
from silofit_common.protocol.request import FaultError


def distinct_ids(table: Table, id_column: str) -> Any:
    """The ids as Arrow text in composed Unicode form. The table must have been read with this column verbatim."""
    ids = pc.utf8_normalize(table[id_column].words, "NFC")
    counts = pc.value_counts(ids.drop_null())
    repeated = counts.filter(pc.greater(counts.field("counts"), 1))
    if len(repeated):
        local = (
            f"{table.origin}: the id '{repeated[0]['values'].as_py()}' is on several rows. Keep one row for each id."
        )
        raise FaultError("input", f"column '{id_column}' has duplicate ids", local)
    return ids
