"""The rows of several uses, side by side, a part of the table at a time. A table that fits in memory is one part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from silofit_client.rows.selected import Rows
from silofit_client.rules.leverage import Leverages
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_client.uses.use import Use, UsedRows
from silofit_common.arrays import Flags
from silofit_common.design.selection import Selection


def id_column_of(uses: Sequence[Use]) -> str | None:
    """Return the column of a join's ids, which is read as text."""
    return next(filter(None, (use.selection.id_column for use in uses)), None)


@dataclass
class Part:
    table: Table  # as it was read
    used: dict[str, UsedRows]  # by the key of each use


class Fingerprints(NamedTuple):
    """Of one use's rows. Only the first ever leaves the site."""

    digest: str
    contents: str
    membership: str


class TableParts:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.leverages: dict[object, Leverages] = {}  # of each set of vectors, since many columns have the same
        self._in_memory: dict[str, UsedRows] = {}
        self._selected: dict[Selection, Rows] = {}
        self._fingerprints: dict[Selection, Fingerprints] = {}

    def keep(self, use: Use, rows: Rows) -> None:
        """Take rows that the site has selected already."""
        if not rows.large:
            self._selected[use.selection] = rows
        if use.selection not in self._fingerprints:
            self._fingerprints[use.selection] = Fingerprints(rows.digest, rows.secret_label, rows.membership)

    def fingerprints(self, use: Use) -> Fingerprints:
        if use.selection not in self._fingerprints:
            self.keep(use, self.site.rows(use.selection))
        return self._fingerprints[use.selection]

    def is_whole(self, uses: Sequence[Use]) -> bool:
        return not self.site.is_large or any(use.selection in self._selected for use in uses)

    def of(self, uses: Sequence[Use]) -> Iterator[Part]:
        if not self.is_whole(uses):
            return self._in_parts(uses)
        return iter([Part(self.site.table(id_column_of(uses)), {use.key: self._whole(use) for use in uses})])

    def _whole(self, use: Use) -> UsedRows:
        if use.key not in self._in_memory:
            if use.selection not in self._selected:
                self._selected[use.selection] = self.site.select_in_memory(use.selection)
            rows = self._selected[use.selection]
            fold_of = rows.fold_of(use.fold_count) if use.fold_count > 1 else ()
            self._in_memory[use.key] = UsedRows(rows, np.asarray(fold_of, np.int64))
        return self._in_memory[use.key]

    def _in_parts(self, uses: Sequence[Use]) -> Iterator[Part]:
        splits = {use.key: _Split(self.site, use) for use in uses}
        for table in self.site.parts():
            yield Part(table, {key: split.next(table) for key, split in splits.items()})


class _Split:
    """A large table's rows are held out, and dealt to folds, over all of its parts at once."""

    def __init__(self, site: Site, use: Use) -> None:
        self._site = site
        self._selection = use.selection
        self._held_out: Flags | None = None
        self._fold_of = np.zeros(0, np.int8)
        self._usable = 0  # the rows so far
        self._training = 0
        if use.selection.test_fraction or use.fold_count > 1:
            whole = site.rows(use.selection)
            self._held_out = whole.large.held_out if whole.large else None
            if use.fold_count > 1:
                self._fold_of = whole.fold_of(use.fold_count)

    def next(self, table: Table) -> UsedRows:
        rows = self._site.select_in_part(table, self._selection)
        held_out = np.zeros(len(rows.train), bool)
        if self._held_out is not None:
            held_out = self._held_out[self._usable : self._usable + len(held_out)]
        rows = replace(rows, selection=self._selection, train=rows.train[~held_out], test=rows.train[held_out])
        fold_of = self._fold_of[self._training : self._training + len(rows.train)]
        self._usable += len(held_out)
        self._training += len(rows.train)
        return UsedRows(rows, fold_of.astype(np.int64))
