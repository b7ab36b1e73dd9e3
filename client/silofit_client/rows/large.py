"""The rows that a job uses, from a table that is read in batches.

Sums and guards run over the spool. A sample in memory tells the levels, and gives the few figures that need all the
rows at once. So it keeps a row of every level, and each number's extremes.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from silofit_client.rows.doubtful import FirstParts
from silofit_client.rows.selected import Large, Rows, select_rows, some_of
from silofit_client.rows.spool import Spool
from silofit_client.rules.inputs import Identity
from silofit_client.tables.column import PADDED, spelled_twice
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats, Ints
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.fields import recodings
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import key
from silofit_common.statistics.request import FaultError

SAMPLE_CELLS = 2**19
JOINED = "a vertical or transfer run"


def head_of(tables: Iterator[Table]) -> Table | None:
    """Return the first batch. A column that is empty there shows its kind by cells of a later one."""
    if (head := next(tables, None)) is None:
        return None
    columns = dict(head.columns)
    while (empty := [name for name, c in columns.items() if c.kind == "empty"]) and (
        later := next(tables, None)
    ) is not None:
        for name in empty:
            if (column := later.columns.get(name)) and column.kind != "empty":
                columns[name] = column.take(np.resize(np.flatnonzero(~column.is_missing), len(head)))
    return replace(head, columns=columns)


def needs_whole_table(selection: Selection, table: Table) -> str | None:
    """Return what in the job cannot be done in parts, if anything."""
    reasons = {
        JOINED: selection.id_column,
        "grouping the rows by a column": selection.cluster,
        "more than four columns of strata": len(getattr(selection.outcome, "strata", ())) > 4,
        "--recode on a number": any(
            name in table and name not in map(key, selection.categorical) and table[name].kind == "number"
            for name in recodings(selection.cleaning.recode)
        ),
    }
    return next((what for what, applies in reasons.items() if applies), None)


class _Spellings:
    """The server settles which columns hold codes from a table's first rows. A later part must not overturn that."""

    def __init__(self, selection: Selection) -> None:
        self._seen = {each.column: set[str]() for each in selection.readings if each.role in ("category", "compared")}
        self._categories = {each.column for each in selection.readings if each.role == "category"}

    def check(self, table: Table) -> None:
        for name, seen in self._seen.items():
            if name not in table or table[name].as_spelled or len(seen) > 100 * MAX_LEVELS:
                continue
            seen |= table[name].spellings or set()
            if any(name in self._categories or re.match(PADDED, each) for each in spelled_twice(seen)):
                raise FaultError(
                    "input", f"column '{name}' spells a number in two ways, like 0389 and 389. Give --codes {name}"
                )


def select_large(tables: Iterable[Table], selection: Selection, site: str, identity: Identity) -> Rows:
    spool = Spool(selection)
    like = None
    totals = Counter[str]()
    causes = {"missing": Counter[str](), "undefined": Counter[str]()}
    left_out: dict[str, Ints] = {}
    everybody = selection.but(test_fraction=0.0)
    spellings = _Spellings(selection)
    first_parts = FirstParts(selection)
    outcome_levels: dict[str, None] = {}
    for table in tables:
        spellings.check(table)
        first_parts.check(table)
        spool.add(rows := select_rows(table, everybody, site, whole=False, identity=identity))
        like = like or replace(rows, selection=selection)
        outcome_levels |= dict.fromkeys(
            rows.outcome_levels[: MAX_LEVELS + 1] if len(outcome_levels) <= MAX_LEVELS else ()
        )
        totals.update(dropped=rows.dropped, excluded=rows.excluded)
        for step, people in rows.left_out.items():
            left_out[step] = some_of(np.append(left_out.get(step, people), people))
        for kind, counts in causes.items():
            counts.update(getattr(rows, kind))
    if like is None:
        raise InputError("The table has no rows.")
    pa.default_memory_pool().release_unused()
    spool.close(site, [name for name in selection.categorical if like.columns[name].cased])
    counted: dict[str, Any] = {**totals, **{kind: dict(counts) for kind, counts in causes.items()}}
    like = spool.rows_of(spool.part(0, like).raw[:, :0].copy(), replace(like, left_out=left_out, **counted))
    held_out = 0 if spool.held_out is None else int(np.count_nonzero(spool.held_out))
    large = Large(
        part=partial(spool.part, like=like),
        part_count=len(spool.sizes),
        counts=(sum(spool.sizes) - held_out, held_out),
        held_out=spool.held_out,
        digest=spool.hash.digest(),
        gaps=Counter[str](),
        outcome_levels=list(outcome_levels),
    )
    return replace(_sample(large, partial(spool.rows_of, like=like)), large=large)


def _sample(large: Large, rows_of: Callable[[Floats], Rows]) -> Rows:
    plain = list[Floats]()
    telling = list[Floats]()
    for part in large.parts():
        values = part.raw if len(part.train) == part.raw.shape[1] else part.raw[:, part.train]
        if part.selection.missing == "mean":
            for name, column in part.columns.items():
                large.gaps[name] += int(column.is_missing[part.train].sum())
        step = max(large.counts[0] * len(values) // SAMPLE_CELLS, 1)
        plain.append(values[:, ::step].copy())
        merged = np.hstack([*telling, np.delete(values, np.s_[::step], axis=1)])
        telling = [merged[:, _telling(rows_of(merged))]]
    return rows_of(np.hstack([*plain, *telling]))


def _telling(rows: Rows) -> Ints:
    """Return a row of each level, and those with each number's least and greatest value."""
    if not len(rows.train):
        return rows.train
    kept = [np.zeros(0, np.int64)]
    for name, column in rows.columns.items():
        if name in rows.selection.categorical:
            kept.append(np.unique(column.categories.codes, return_index=True)[1])
        elif not np.isnan(column.numbers).all():
            kept.append(np.array([np.nanargmin(column.numbers), np.nanargmax(column.numbers)]))
    return np.unique(np.concatenate(kept))
