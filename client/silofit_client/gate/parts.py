"""The rows of each use, side by side, a part of the table at a time. A table that fits in memory is one part."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from silofit_client.answers.uses import Use
from silofit_client.rows.selected import Rows, select_rows
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Ints
from silofit_common.errors import InputError


@dataclass
class UsedRows:
    """One use's rows within one part. Every array has a value for each of the part's rows, used or not."""

    rows: Rows
    fold_of: Ints  # for each training row, if the use has folds
    person_column: str | None

    @cached_property
    def mask(self) -> Flags:
        mask = np.zeros(len(self.rows.places), bool)
        mask[self.rows.train] = True
        return mask

    def in_fold(self, fold: int) -> Flags:
        mask = np.zeros_like(self.mask)
        mask[self.rows.train[self.fold_of == fold]] = True
        return mask

    @cached_property
    def people(self) -> Ints | None:
        """A number for each row's person, or None if every row is another person."""
        return people_of(self.rows, self.person_column)


def people_of(rows: Rows, person_column: str | None) -> Ints | None:
    """A cluster stands in for the person if the policy names none. Two people may share a number, which errs safely."""
    column = person_column or rows.selection.cluster
    if column is None:
        return None
    if column not in rows.inputs.table:
        raise InputError(f"The policy's person is '{column}', and {rows.inputs.table.origin} has no such column.")
    categories = rows.inputs.table[column].categories
    numbers = np.array([zlib.crc32(label.lower().encode()) for label in categories.labels] + [0], np.int64)
    return np.asarray(numbers[categories.codes])  # the rows without a person count as one


def id_column_of(uses: Sequence[Use]) -> str | None:
    """A joined run reads the table with its ids as text."""
    return next(filter(None, (use.selection.id_column for use in uses)), None)


@dataclass
class Part:
    table: Table  # as it was read
    used: dict[str, UsedRows]  # by the key of each use


class TableParts:
    def __init__(self, site: Site, person_column: str | None) -> None:
        self.site = site
        self._person = person_column
        self._in_memory: dict[str, UsedRows] = {}
        self._selected: dict[object, Rows] = {}

    def keep(self, use: Use, rows: Rows) -> None:
        """The site has these already, so they need not be selected again."""
        if not rows.large:
            self._selected[use.selection] = rows

    def is_whole(self, uses: Sequence[Use]) -> bool:
        site = self.site
        return not site.is_large or any(use.selection in self._selected for use in uses)

    def of(self, uses: Sequence[Use]) -> Iterator[Part]:
        if not self.is_whole(uses):
            return self._in_parts(uses)
        return iter([Part(self.site.table(id_column_of(uses)), {use.key: self._whole(use) for use in uses})])

    def _whole(self, use: Use) -> UsedRows:
        if use.key not in self._in_memory:
            if use.selection not in self._selected:
                self._selected[use.selection] = self.site.select_in_memory(use.selection)
            rows = self._selected[use.selection]
            fold_of = rows.fold_of(use.folds).astype(np.int64) if use.folds > 1 else np.zeros(0, np.int64)
            self._in_memory[use.key] = UsedRows(rows, fold_of, self._person)
        return self._in_memory[use.key]

    def _in_parts(self, uses: Sequence[Use]) -> Iterator[Part]:
        site = self.site
        splits = {use.key: _Split(site, use) for use in uses}
        for table in site.parts():
            used = {}
            for use in uses:
                cleaned = site.source.clean(table, use.selection.cleaning, site.na)
                rows = select_rows(cleaned, use.selection.but(test_fraction=0.0), site.name, whole=False)
                used[use.key] = UsedRows(*splits[use.key].next(rows), self._person)
            yield Part(table, used)


class _Split:
    """A large table's rows are held out, and dealt to folds, over all of its parts at once."""

    def __init__(self, site: Site, use: Use) -> None:
        self._use = use
        self._held_out: Flags | None = None
        self._fold_of = np.zeros(0, np.int8)
        self._usable = 0  # the rows so far
        self._training = 0
        if use.selection.test_fraction or use.folds > 1:
            whole = site.rows(use.selection)
            self._held_out = whole.large.held_out if whole.large else None
            if use.folds > 1:
                self._fold_of = whole.fold_of(use.folds)

    def next(self, rows: Rows) -> tuple[Rows, Ints]:
        train = rows.train
        if self._held_out is not None:
            train = train[~self._held_out[self._usable : self._usable + len(train)]]
        fold_of = self._fold_of[self._training : self._training + len(train)]
        self._usable += len(rows.train)
        self._training += len(train)
        return replace(rows, selection=self._use.selection, train=train), fold_of.astype(np.int64)
