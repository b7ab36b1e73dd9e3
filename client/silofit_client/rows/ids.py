"""The id column of a party's table. The table must have been read with this column verbatim."""

from typing import Any

import pyarrow.compute as pc

from silofit_client.tables.table import Table
from silofit_common.fields import IdMatching
from silofit_common.statistics.joined import IdStyle
from silofit_common.statistics.request import FaultError

_STYLES: dict[IdStyle, str] = {"leading zeros": r"^0\d+$", "decimal points": r"^\d+\.0+$", "capitals": r"\p{Lu}"}


def comparable_ids(table: Table, id_column: str, matching: IdMatching) -> Any:
    """Arrow text, in composed Unicode form."""
    ids = pc.utf8_normalize(table[id_column].words, "NFC")
    return ids if matching == "strict" else pc.replace_substring_regex(pc.utf8_lower(ids), r"^0*(\d+)(\.0*)?$", r"\1")


def id_styles(table: Table, id_column: str) -> tuple[IdStyle, ...]:
    ids = table[id_column].words
    return tuple(style for style, pattern in _STYLES.items() if pc.match_substring_regex(ids, pattern).true_count)


def distinct_ids(table: Table, id_column: str, matching: IdMatching) -> Any:
    ids = comparable_ids(table, id_column, matching)
    counts = pc.value_counts(ids.drop_null())
    repeated = counts.filter(pc.greater(counts.field("counts"), 1))
    if len(repeated):
        local = (
            f"{table.origin}: the id '{repeated[0]['values'].as_py()}' is on several rows. Keep one row for each id."
        )
        raise FaultError("input", f"column '{id_column}' has duplicate ids", local)
    return ids
