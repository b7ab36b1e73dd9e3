"""The features, the target and the offset that a formula works out from a table's columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from silofit_client.rows.usable import present, refuse_ids, usable_column, usable_days
from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats
from silofit_common.days import iso_day
from silofit_common.design.selection import Selection
from silofit_common.formula.tree import Expr
from silofit_common.formula.values import Coded, coded_of, numbers_of
from silofit_common.limits import LARGEST_MAGNITUDE
from silofit_common.names import as_number
from silofit_common.statistics.request import FaultError


@dataclass
class TableInputs:
    table: Table
    whole: bool = True  # false for one batch of a table
    _numbers: dict[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table)

    def numbers(self, column: str) -> Floats:
        if column not in self._numbers:
            found = present(self.table, column)
            if (
                found.kind == "text"
                and (found.is_missing | (yes := found.holding("true")) | found.holding("false")).all()
            ):
                self._numbers[column] = np.where(found.is_missing, np.nan, yes)
            elif found.kind == "text":
                text = f"column '{column}' holds text where a number is expected. Compare it, as in {column} == \"yes\""
                raise FaultError("input", text)
            elif found.kind == "date":
                self._numbers[column] = self.days(column)
            else:
                self._numbers[column] = usable_column(self.table, column, categorical=False).as_typed
        return self._numbers[column]

    def days(self, column: str) -> Floats:
        return usable_days(self.table, column)

    def coded(self, column: str) -> Coded:
        refuse_ids(self.table, found := usable_column(self.table, column, categorical=True), self.whole)
        return Coded(found.categories.codes, found.categories.labels)

    def among(self, column: str, values: Sequence[str]) -> Floats:
        found = usable_column(self.table, column, categorical=True)
        if found.kind == "date" and any(iso_day(value) is not None for value in values):
            self.days(column)  # a date in doubt would quietly match nothing
        holds = np.zeros(len(self), bool)
        for value in values:
            holds |= found.holding(value)
        return np.where(found.is_missing, np.nan, holds)


def column_of(inputs: TableInputs, selection: Selection, name: str) -> Column:
    """Return a column of the table, or one that is derived. Where that is undefined, as log(0) is, it is missing."""
    categorical = name in selection.categorical
    if (tree := selection.trees.get(name)) is None:
        return usable_column(inputs.table, name, categorical)
    if categorical:
        try:
            coded = coded_of(tree, inputs)
        except OverflowError:
            raise FaultError("input", f"'{name}' has too many different values to be a category") from None
        return category_of(name, coded)
    if tree.kind == "text":
        raise FaultError("input", f"'{name}' is text where a number is expected")
    values = numbers_of(tree, inputs)
    return Column(name, np.where(np.abs(values) <= LARGEST_MAGNITUDE, values, np.nan))


def lacks_value(inputs: TableInputs, tree: Expr) -> Flags:
    if tree.op == "column":
        return present(inputs.table, tree.text).is_missing
    if tree.kind == "text":
        return (
            lacks_value(inputs, tree.args[0])
            if tree.op == "factor" and not tree.labels
            else coded_of(tree, inputs).codes < 0
        )
    return ~(np.abs(numbers_of(tree, inputs)) <= LARGEST_MAGNITUDE)


def category_of(name: str, coded: Coded) -> Column:
    cells = pa.array(list(coded.labels), pa.string()).take(pa.array(coded.codes, mask=coded.codes < 0))
    return Column(name, np.full(len(coded.codes), np.nan), cells, typed_category=True)


def meeting(inputs: TableInputs, condition: Expr | None) -> Flags:
    """Return the rows that meet the condition. As in R's `subset`, one in which it is NA does not."""
    return np.ones(len(inputs), bool) if condition is None else np.abs(numbers_of(condition, inputs)) > 0


def cells_with_compared_words(table: Table, selection: Selection) -> Iterator[tuple[str, Flags]]:
    """Yield each comparison with a word, and the cells that hold the word."""
    for tree in filter(None, (selection.where, *selection.trees.values())):
        for each in tree.walk():
            if each.op in ("is", "%in%") and each.args[0].op == "column":
                name = each.args[0].text
                truth = not {"TRUE", "FALSE"}.isdisjoint(map(str.upper, each.labels))
                codes_count = table[name].kind == "text" and not truth  # as in sex == 1, where the file has words
                words = [w for w in each.labels if (codes_count or as_number(w) is None) and w not in ("TRUE", "FALSE")]
                yield from ((f'{name} == "{word}"', table[name].holding(word)) for word in words)
