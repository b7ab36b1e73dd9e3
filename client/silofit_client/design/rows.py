"""The rows and columns that a job uses. What is wrong with them is told in full here, and without values elsewhere."""

import hmac
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from silofit_client.design.cells import RowCells, in_blocks, unknown_levels
from silofit_client.tables.column import DOT, LONG, Column, flags
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.plan import Selection
from silofit_common.limits import LARGEST_MAGNITUDE, MAX_LABEL_CHARS, MAX_LEVELS, SMALLEST_MAGNITUDE
from silofit_common.names import level_key, listing
from silofit_common.protocol.request import FaultError
from silofit_common.seeds import generator

ROWS_AT_ONCE = 2**20


@dataclass(frozen=True, kw_only=True)
class Rows:
    selection: Selection
    columns: dict[str, Column]  # the features and the target, under the job's names
    train: Ints
    test: Ints
    dropped: int
    missing: dict[str, int]
    shuffle_label: str
    places: Ints  # each row's number in the file
    digest_key: bytes = b""

    def target(self, rows: Ints) -> Floats:
        name = self.selection.target
        return np.zeros(len(rows)) if name is None else self.columns[name].numbers[rows]

    def cells(self) -> Iterator[RowCells]:
        """The training rows, for work on one term at a time."""
        return in_blocks(self.columns, self.train, ROWS_AT_ONCE)

    def with_known_levels(self, levels: Mapping[str, Sequence[str]], chosen: Ints) -> Ints:
        for name, known in levels.items():
            chosen = chosen[~unknown_levels(self.columns[name], known)[chosen]]
        return chosen

    def remarks(self) -> Iterator[str]:
        """On how these columns were read. They stay at the site."""
        for name, column in self.columns.items():
            yield from (f"column '{name}': {remark}." for remark in column.remarks)
            if name in self.selection.categorical and (merged := column.categories.merged):
                spellings = listing(f"'{text}' ({count:,})" for text, count in merged.items())
                yield f"column '{name}': the spellings {spellings} merge with others that differ in letter case."

    def level_counts(self, name: str, rows: Ints) -> dict[str, int]:
        categories = self.columns[name].categories
        counts = np.bincount(categories.codes[rows] + 1, minlength=len(categories.labels) + 1)[1:]
        return {label: count for label, count in zip(categories.labels, counts.tolist(), strict=True) if count}

    def fold_of(self, folds: int) -> Ints:
        """The fold of each training row."""
        return generator(self.selection.seed, "folds", self.shuffle_label).permutation(len(self.train)) % folds

    @cached_property
    def digest(self) -> str:
        """A fingerprint by which the server notices changed data. The key keeps it from testing guesses."""
        digest = hmac.new(self.digest_key, np.concatenate([self.train, self.test]).tobytes(), "sha256")
        for name, column in self.columns.items():
            if name in self.selection.categorical:
                digest.update(json.dumps([level_key(label) for label in column.categories.labels]).encode())
                digest.update(column.categories.codes.data)
            else:
                digest.update(np.ascontiguousarray(column.numbers).data)
        return digest.hexdigest()[:16]


def select_rows(table: Table, selection: Selection, site: str, matched: Ints | None = None) -> Rows:
    """The table has been cleaned for this selection."""
    names = [*selection.features, *([selection.target] if selection.target else [])]
    columns = {name: usable_column(table, name, name in selection.categorical) for name in names}
    for name in selection.categorical:
        if name in columns:
            _refuse_ids(table, columns[name])
    needed = {
        name: column for name, column in columns.items() if selection.missing == "drop" or name == selection.target
    }
    if selection.id_column:
        needed[selection.id_column] = _present(table, selection.id_column)
    complete = np.ones(len(table), bool)
    for column in needed.values():
        complete &= ~column.is_missing
    kept = np.flatnonzero(complete) if matched is None else matched[complete[matched]]
    label = site if matched is None else ""  # parties must deal their matched rows alike
    held_out = np.zeros(len(kept), bool)
    if count := int(selection.test_fraction * len(kept) + 1e-9):
        held_out[generator(selection.seed, "test", label).permutation(len(kept))[:count]] = True
    missing = {name: count for name, column in needed.items() if (count := int(column.is_missing.sum()))}
    return Rows(
        selection=selection,
        columns=columns,
        train=kept[~held_out],
        test=kept[held_out],
        dropped=int((~complete).sum()),
        missing=missing,
        shuffle_label=label,
        places=table.places,
    )


def usable_column(table: Table, name: str, categorical: bool) -> Column:
    column = _present(table, name)
    if not column.dot_is_level and (dots := column.matching(DOT)).any():
        dot = column.cell(int(dots.argmax()))
        cure = f"Give --missing-marker {dot} if it means missing, or --not-missing . if it is a level"
        raise _cell_fault(table, column, dots, "a bare dot", cure)
    if categorical:
        exact = False if column.digits is None else flags(column.digits.is_valid())
        if (rounded := (np.abs(column.numbers) >= LONG) > exact).any():
            trouble = "a number too long to tell from its neighbours"
            raise _cell_fault(table, column, rounded, trouble, "Store such codes as text")
        return column
    if column.coded is not None:
        column = Column(column.name, column.coded, label=column.label)
    if column.kind == "date":
        raise FaultError("input", f"column '{name}' holds dates. Turn them into a number, such as days since a start")
    if column.is_word.any():
        cure = "Mend it, declare it missing with --na, or list the column under --categorical"
        if 0 < (extra := int(column.is_word.argmin())) <= 5 and extra == column.is_word.sum():
            cure = f"If the header takes more than one row, give --skip-rows {extra}. Otherwise: {cure.lower()}"
        raise _cell_fault(table, column, column.is_word, "text where a number is expected", cure)
    sizes = np.abs(column.numbers)
    largest = np.fmax.reduce(sizes, initial=0.0)
    if largest > LARGEST_MAGNITUDE:
        trouble = "an infinity" if np.isinf(largest) else f"a value beyond {LARGEST_MAGNITUDE:g}"
        raise _cell_fault(table, column, sizes == largest, trouble, "Mend it, or declare it missing with --na")
    if 0 < largest < SMALLEST_MAGNITUDE:
        raise FaultError("input", f"column '{name}' is below {SMALLEST_MAGNITUDE:g} throughout. Change its unit")
    return column


def _present(table: Table, name: str) -> Column:
    if name not in table:
        raise FaultError("input", f"its table has no column '{name}'")
    if problem := table[name].problem:
        text = f"column '{name}' cannot be read without doubt"
        raise FaultError("input", text, f"{table.origin}, column '{name}': {problem}")
    return table[name]


def _cell_fault(table: Table, column: Column, where: Flags, trouble: str, cure: str) -> FaultError:
    row = int(where.argmax())
    local = f"{table.place(row)}, column '{column.name}': '{column.cell(row)[:80]}' is {trouble}. {cure}."
    return FaultError("input", f"column '{column.name}' holds {trouble}", local)


def _refuse_ids(table: Table, column: Column) -> None:
    levels = column.distinct()
    if levels <= 10 * MAX_LEVELS:
        levels = len(column.categories.labels)
    if levels > MAX_LEVELS or levels > max(20, 0.8 * len(table)):
        raise FaultError(
            "input",
            f"column '{column.name}' has too many different values to be a category (the limit is {MAX_LEVELS}, and "
            "most rows must share theirs). If it is an id, name it with --id-column or leave it out of --features",
        )
    if any(len(label) > MAX_LABEL_CHARS for label in column.categories.labels):
        raise FaultError("input", f"column '{column.name}' holds text of over {MAX_LABEL_CHARS} characters")
