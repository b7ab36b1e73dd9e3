"""`silofit check`: how a site's file is read."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from silofit_client.gate.policy import Policy
from silofit_client.gate.row_rules import RowRules
from silofit_client.rows.usable import usable_column
from silofit_client.site import Site
from silofit_client.tables.column import Column
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.console import stay_quiet
from silofit_common.design.selection import Selection
from silofit_common.figures import number
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import counted, listing
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.survey import CATEGORY_KINDS
from silofit_server.report.summary import table_text


def describe_table(table: Table, policy: Policy, parts: Iterable[Table] | None = None) -> str:
    """If the table is only the head of a large one, counts and ranges come from all its `parts`."""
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
        lines.append([column.name, kind, f"{missing[name]:,}", _values(column, ends[name]), remarks])
    heading = f"{table.origin}: {counted(rows, 'row')}, {counted(len(table.columns), 'column')}."
    return "\n".join(
        [
            heading,
            *[f"It is read in parts. Levels and remarks are those of its first {len(table):,} rows."] * bool(parts),
            *table.notes,
            *policy.doubts(table),
            "",
            table_text(["column", "read as", "missing", "values", "remarks"], lines, left=5),
        ]
    )


def _values(column: Column, ends: list[float]) -> str:
    if column.problem or column.kind == "empty":
        return ""
    if column.kind in ("number", "mixed") and ends:
        return f"{number(min(ends))} to {number(max(ends))}"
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
    site = Site(name="", source=Source(table), say=stay_quiet)
    rules = RowRules(site, policy.model_copy(update={"min_rows": 0, "min_rows_per_term": 0}))
    names = (column.name,)
    try:
        policy.check_columns(names)
        usable_column(table, column.name, is_category)
        if column.kind != "empty" and (is_category or column.distinct() <= 2):
            rules.allowed_rows(Selection(features=names, categorical=names if is_category else ()))
    except FaultError as error:
        remarks.append(
            f"refused by {error.fault.text}" if error.fault.kind == "refused" else error.local or error.fault.text
        )
    return remarks
