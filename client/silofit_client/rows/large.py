"""The rows that a job uses, from a table that is read in batches.

Sums run over the spool. A sample in memory tells the levels, and stands in for the rows when a fit's weights are
judged. So it keeps a few rows of every level, each number's extremes and rarer values, and the rows of most leverage.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from silofit_client.rows.doubtful import FirstParts
from silofit_client.rows.selected import Large, Rows, select_rows
from silofit_client.rows.spool import Spool
from silofit_client.tables.column import PADDED, spelled_twice
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.fields import recodings
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import key
from silofit_common.statistics.request import FaultError

SAMPLE_CELLS = 2**19
JOINED = "a vertical or transfer run"


def head_of(tables: Iterator[Table]) -> Table | None:
    """The first batch. A column that is empty there shows its kind by cells of a later one."""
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
    """What in the job cannot be done in parts, if anything."""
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


@dataclass(frozen=True)
class Spooled(Large):
    spool: Spool
    like: Rows
    gaps: dict[str, int]
    outcome_levels: list[str]

    @property
    def counts(self) -> tuple[int, int]:
        return self.spool.counts

    @property
    def held_out(self) -> Flags | None:
        return self.spool.held_out

    def digest(self) -> bytes:
        return self.spool.digest()

    def part(self, index: int) -> Rows:
        return self.spool.part(index, self.like)

    def parts(self, random: np.random.Generator | None = None) -> Iterator[Rows]:
        count = len(self.spool.sizes)
        return map(self.part, random.permutation(count).tolist() if random else range(count))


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


def select_large(tables: Iterable[Table], selection: Selection, site: str, min_count: int) -> Rows:
    spool = Spool(selection)
    like = None
    totals = Counter[str]()
    causes = {"missing": Counter[str](), "undefined": Counter[str]()}
    everybody = selection.but(test_fraction=0.0)
    spellings = _Spellings(selection)
    first_parts = FirstParts(selection)
    outcome_levels: dict[str, None] = {}
    for table in tables:
        spellings.check(table)
        first_parts.check(table)
        spool.add(rows := select_rows(table, everybody, site, whole=False))
        like = like or replace(rows, selection=selection)
        outcome_levels |= dict.fromkeys(
            rows.outcome_levels[: MAX_LEVELS + 1] if len(outcome_levels) <= MAX_LEVELS else ()
        )
        totals.update(dropped=rows.dropped, excluded=rows.excluded)
        for kind, counts in causes.items():
            counts.update(getattr(rows, kind))
    if like is None:
        raise InputError("The table has no rows.")
    pa.default_memory_pool().release_unused()
    spool.close(site, [name for name in selection.categorical if like.columns[name].cased])
    counted: dict[str, Any] = {**totals, **{kind: dict(counts) for kind, counts in causes.items()}}
    like = spool.rows_of(spool.part(0, like).raw[:, :0].copy(), replace(like, **counted))
    large = Spooled(spool, like, Counter[str](), list(outcome_levels))
    return replace(_sample(large, max(min_count, 1)), large=large)


def _sample(large: Spooled, min_count: int) -> Rows:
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
        telling = [merged[:, _telling(large.spool.rows_of(merged, large.like), min_count)]]
    return large.spool.rows_of(np.hstack([*plain, *telling]), large.like)


def _first_few(codes: Ints, min_count: int) -> Ints:
    """Of each code."""
    order = np.argsort(codes, kind="stable")
    ranked = codes[order]
    return np.concatenate([order[:min_count], order[min_count:][ranked[min_count:] != ranked[:-min_count]]])


def _telling(rows: Rows, min_count: int) -> Ints:
    if not (count := len(rows.train)):
        return rows.train
    kept = []
    codes = []
    numbers = []
    for name, column in rows.columns.items():
        if name in rows.selection.categorical:
            codes.append(column.categories.codes + 1)
            continue
        values = np.nan_to_num(column.numbers, nan=0.0)
        low = values.min()
        high = values.max()
        numbers.append(values)
        kept += [
            np.flatnonzero(each)[:min_count]
            for each in (values == low, values == high, values != values[0], np.isnan(column.numbers))
        ]
        if low < high and np.isin(values[:50], (low, high)).all() and np.isin(values, (low, high)).all():
            codes.append(1 * (values == high))
    kept += [_first_few(each, min_count) for each in codes]
    for values in (each for each in (rows.row_weights, rows.offsets) if each is not None):
        kept += [np.flatnonzero(each)[:min_count] for each in (values == values[0], values != values[0])]
    if rows.row_weights is not None:
        kept.append(np.array([rows.row_weights.argmax()]))
    if numbers and count > min_count:
        z = np.array(numbers) - np.mean(numbers, axis=1, keepdims=True)
        z /= np.linalg.norm(z, axis=1, keepdims=True) + 1e-300
        leverage = np.square(np.linalg.inv(np.linalg.cholesky(z @ z.T + 1e-12 * np.eye(len(z)))) @ z).sum(axis=0)
        kept.append(np.argpartition(leverage, -min_count)[-min_count:])
    return np.unique(np.concatenate(kept))
