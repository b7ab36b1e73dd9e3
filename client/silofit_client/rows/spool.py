"""The usable rows of a table that is larger than memory: a typed copy on the site's own disk, read a part at a time.

The copy has no name, so it goes with the process.
"""

import hashlib
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from silofit_client.rows.derived import TableInputs, category_of
from silofit_client.rows.selected import Rows
from silofit_client.tables.column import Categories, Column
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.selection import OFFSET, ROW_WEIGHTS, Selection
from silofit_common.formula.values import Coded
from silofit_common.limits import MAX_LEVELS
from silofit_common.maths.times import to_digits
from silofit_common.names import key
from silofit_common.seeds import generator
from silofit_common.statistics.request import FaultError

PART_CELLS = 2**19
TIME_DIGITS = 10


@dataclass
class Spool:
    selection: Selection
    labels: dict[str, dict[str, int]] = field(default_factory=dict)  # each category's spellings, with their codes
    sizes: list[int] = field(default_factory=list)
    held_out: Flags | None = None
    _names: list[str] = field(default_factory=list)
    _file: IO[bytes] = field(default_factory=lambda: tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    _waiting: list[Floats] = field(default_factory=list)
    hash: Any = field(default_factory=hashlib.sha256)
    _categories: dict[str, tuple[Categories, Ints]] = field(default_factory=dict)

    def add(self, rows: Rows) -> None:
        """Add the rows of one batch, none of them held out."""
        self.hash.update(rows.secret_label.encode())  # of the cells: what is derived changes once it is scaled
        values = {"(place)": rows.places, "(person)": rows.person, ROW_WEIGHTS: rows.row_weights, OFFSET: rows.offsets}
        for name, column in rows.columns.items():
            values[name] = column.numbers
            if name in _times_of(self.selection):  # so times that differ by rounding error are tied across the parts
                values[name] = to_digits(column.numbers, TIME_DIGITS)
            if name in self.selection.categorical:
                known = self.labels.setdefault(name, {})
                codes = [known.setdefault(label, len(known)) for label in column.categories.labels]
                values[name] = np.array([*codes, -1])[column.categories.codes]
                if len(known) > MAX_LEVELS:
                    raise FaultError("input", f"column '{name}' has more than {MAX_LEVELS:,} levels")
        present = {name: each for name, each in values.items() if each is not None}
        self._names = list(present)
        chosen = slice(None) if len(rows.train) == len(rows.places) else rows.train
        self._waiting.append(np.array([each[chosen] for each in present.values()], np.float64))
        if sum(each.size for each in self._waiting) >= PART_CELLS // 2:
            self.flush()

    def flush(self) -> None:
        part = np.hstack(self._waiting) if len(self._waiting) != 1 else self._waiting[0]
        self._waiting = []
        try:
            part.tofile(self._file)
        except OSError:
            local = f"There is no room in {tempfile.gettempdir()} for a copy of the job's columns. Set TMPDIR."
            raise FaultError("error", "it has no room on its disk", local) from None
        self.sizes.append(part.shape[1])

    def close(self, site: str, cased: Collection[str]) -> None:
        """Finish the copy, and hold out the very rows that the same table would in memory."""
        if self._waiting:
            self.flush()
        for name, known in self.labels.items():
            column = replace(category_of(name, Coded(np.arange(len(known)), list(known))), cased=name in cased)
            self._categories[name] = column.categories, np.append(column.categories.codes, -1)
        if count := int(self.selection.test_fraction * (total := sum(self.sizes)) + 1e-9):
            generator(self.selection.seed, "test", site).shuffle(order := np.arange(total, dtype=np.uint32))
            self.held_out = np.zeros(total, bool)
            for start in range(0, count, PART_CELLS):
                self.held_out[order[start : min(start + PART_CELLS, count)]] = True

    def part(self, index: int, like: Rows) -> Rows:
        start = sum(self.sizes[:index])
        self._file.seek(8 * len(self._names) * start)
        values = np.fromfile(self._file, np.float64, len(self._names) * self.sizes[index]).reshape(len(self._names), -1)
        held_out = None if self.held_out is None else self.held_out[start : start + self.sizes[index]]
        return self.rows_of(values, like, held_out)

    def rows_of(self, values: Floats, like: Rows, held_out: Flags | None = None) -> Rows:
        own = dict(zip(self._names, values, strict=True))
        columns = {}
        for name, first in like.columns.items():
            if name in self._categories:
                categories, places = self._categories[name]
                columns[name] = coded_column(first, replace(categories, codes=places[own[name].astype(np.int64)]))
            else:
                columns[name] = Column(first.name, own[name], label=first.label, remarks=first.remarks)
        held_out = np.zeros(values.shape[1], bool) if held_out is None else held_out
        table = Table(
            like.inputs.table.origin,
            {key(name): each for name, each in columns.items()},
            own["(place)"].astype(np.int64),
        )
        return replace(
            like,
            columns=columns,
            inputs=TableInputs(table),
            train=np.flatnonzero(~held_out),
            test=np.flatnonzero(held_out),
            row_weights=own.get(ROW_WEIGHTS),
            offsets=own.get(OFFSET),
            person=own["(person)"].astype(np.int64) if "(person)" in own else None,
            large=None,
            raw=values,
        )


def _times_of(selection: Selection) -> tuple[str, ...]:
    outcome = selection.outcome
    return outcome.values[1:] if outcome and outcome.is_timed else ()


def coded_column(like: Column, categories: Categories) -> Column:
    """Make a column of categories. Its numbers are its codes, which only tell its missing cells."""
    column = Column(
        like.name, np.where(categories.codes < 0, np.nan, categories.codes), label=like.label, cased=categories.cased
    )
    vars(column)["categories"] = categories
    return column
