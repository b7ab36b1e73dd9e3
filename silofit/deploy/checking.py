"""`silofit check`: how a site's file is read."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from silofit_client.gate.policy import Policy
from silofit_client.rows.usable import usable_column
from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.design.schema import CATEGORY_KINDS
from silofit_common.figures import number
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import counted, listing
from silofit_common.statistics.request import FaultError
from silofit_common.text_table import TextTable


def describe_table(table: Table, policy: Policy, parts: Iterable[Table] | None = None, extremes: bool = False) -> str:
    """Describe the columns. If the table is the head of a large one, counts and ranges come from its `parts`.

    An extreme is one person's value, and this text is often passed on. So a range is rounded outward unless asked for.
    """
    rows = 0
    missing = Counter[str]()
    ends = defaultdict[str, list[float]](list)
    for part in parts or [table]:
        rows += len(part)
        for name, column in part.columns.items():
            missing[name] += int(column.is_missing.sum())
            if not np.isnan(column.numbers).all():
                ends[name] += [np.nanmin(column.numbers), np.nanmax(column.numbers)]
    lines = []
    for name, column in table.columns.items():
        kind = "category" if column.kind in CATEGORY_KINDS else "number" if column.kind == "mixed" else column.kind
        remarks = "; ".join(_remarks(table, column, policy, missing[name] > rows / 2))
        lines.append([column.name, kind, f"{missing[name]:,}", _values(column, ends[name], extremes), remarks])
    heading = f"{table.origin}: {counted(rows, 'row')}, {counted(len(table.columns), 'column')}."
    return "\n".join(
        [
            heading,
            *[f"It is read in parts. Levels and remarks are those of its first {len(table):,} rows."] * bool(parts),
            *table.notes,
            *policy.doubts(table),
            "",
            TextTable(["column", "read as", "missing", "values", "remarks"], lines).as_text(left=5),
        ]
    )


def _values(column: Column, ends: list[float], extremes: bool) -> str:
    if column.problem or column.kind == "empty":
        return ""
    if column.kind in ("number", "mixed") and ends:
        low, high = min(ends), max(ends)
        if extremes or (low, high) == (0, 1) or not math.isfinite(high - low):
            return f"{number(low)} to {number(high)}"
        unit = 10.0 ** math.floor(math.log10(high - low or abs(high) or 1.0))
        return f"within {number(math.floor(low / unit) * unit)} to {number(math.ceil(high / unit) * unit)}"
    return f"{column.distinct():,} different" if column.distinct() > 12 else listing(column.categories.labels, 4)


def _remarks(table: Table, column: Column, policy: Policy, mostly_missing: bool) -> list[str]:
    remarks = [*filter(None, [column.label]), *column.remarks]
    is_category = column.kind in CATEGORY_KINDS
    if is_category and column.distinct() <= MAX_LEVELS and column.categories.merged:
        remarks.append(f"{listing(column.categories.merged, 4)} merge with other spellings, unless under --keep-case")
    if not column.problem and column.distinct() == 1:
        remarks.append("constant here")
    if mostly_missing:
        remarks.append("mostly missing")
    try:
        policy.check_columns([column.name])
        usable_column(table, column.name, is_category)
    except FaultError as error:
        remarks.append(
            f"refused by {error.fault.text}" if error.fault.kind == "refused" else error.local or error.fault.text
        )
    if policy.guards and column.kind != "empty" and not column.problem and (is_category or column.distinct() <= 2):
        if column.distinct() > policy.max_levels:
            remarks.append(f"too many levels for max_levels = {policy.max_levels}")
        elif np.bincount(column.categories.codes + 1)[1:].min(initial=policy.min_level_rows) < policy.min_level_rows:
            remarks.append(
                f"a level has fewer rows than min_level_rows = {policy.min_level_rows}, so other sites must hide them"
            )
    return remarks
