"""The rows of a private job. No cell can make this fail: a row that cannot be used counts for nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from silofit_client.rows.matrix import block_slices
from silofit_client.rows.usable import present
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.design.selection import OFFSET, Public
from silofit_common.formula.tree import Expr, column_named
from silofit_common.formula.values import Coded, among, coded_of, numbers_of
from silofit_common.limits import LARGEST_MAGNITUDE
from silofit_common.names import key
from silofit_common.statistics.request import FaultError


@dataclass(frozen=True)
class _Inputs:
    table: Table
    public: Public  # numbers are clipped to its bounds

    def __len__(self) -> int:
        return len(self.table)

    def numbers(self, column: str) -> Floats:
        if key(column) in self.public.dates:
            return self.days(column)
        return self._clipped(column, self.table[column].as_typed)

    def days(self, column: str) -> Floats:
        return self._clipped(column, self.table[column].days)

    def _clipped(self, column: str, values: Floats) -> Floats:
        return np.clip(values, *self.public.bounds.get(key(column), (-np.inf, np.inf)))

    def coded(self, column: str) -> Coded:
        levels = self.public.levels.get(key(column), ())
        codes = np.full(len(self), -1)
        for code, level in enumerate(levels):
            codes[self.table[column].holding(level)] = code
        return Coded(codes, levels)

    def among(self, column: str, values: Sequence[str]) -> Floats:
        found = self.table[column]
        return np.where(
            found.is_missing, np.nan, np.any([np.zeros(len(self), bool), *map(found.holding, values)], axis=0)
        )


@dataclass
class BoundedCells:
    """The features of some rows, as a plan's terms read them."""

    inputs: _Inputs
    plan: Plan

    def __len__(self) -> int:
        return len(self.inputs)

    def _tree(self, name: str) -> Expr:
        return self.plan.selection.trees.get(name, column_named(name))

    def numbers(self, column: str) -> Floats:
        if (tree := self._tree(column)).op == "event":  # any other word is missing, and not a no
            return coded_of(tree.args[0], self.inputs, np.inf).among(tree.labels)
        return numbers_of(tree, self.inputs)

    @cached_property
    def codes(self) -> dict[str, Ints]:
        """Each category's place among the plan's levels, or −1."""
        found = {}
        for name, levels in self.plan.levels.items():
            found[name] = np.full(len(self), -1)
            for code, level in enumerate(levels):
                found[name][among(self._tree(name), [level], self.inputs) == 1] = code
        return found

    def is_level(self, column: str, level: str) -> Floats:
        return np.where(self.codes[column] < 0, np.nan, self.codes[column] == self.plan.levels[column].index(level))


def bounded_cells(table: Table, plan: Plan) -> Iterator[BoundedCells]:
    """Block by block, the rows that meet the filter. It sees their values before they are clipped."""
    public = plan.selection.public or Public()
    table = replace(table, columns={key(name): present(table, name) for name in plan.selection.sources})
    wanted = np.arange(len(table))
    where = plan.selection.where
    trees = filter(None, (where, *plan.selection.trees.values()))
    if any(each.op == "event" and not each.labels for tree in trees for each in tree.walk()):
        raise FaultError("input", "an event must name its level, or one row could change it for all the others")
    if where:
        wanted = wanted[np.abs(numbers_of(where, _Inputs(table, public.but(bounds={})))) > 0]
    for piece in block_slices(len(wanted), plan.width):
        yield BoundedCells(_Inputs(table.take(wanted[piece]), public), plan)


def bounded_blocks(table: Table, plan: Plan) -> list[Block]:
    selection = plan.selection
    blocks = []
    for cells in bounded_cells(table, plan):
        y = cells.numbers(selection.target) - plan.target_centre if selection.target else np.zeros(len(cells))
        block = Block(plan.block(cells), y, None, cells.numbers(OFFSET) if selection.has_offset else None)
        values = [
            block.y,
            *(term.values(cells) for term in plan.terms),
            *([] if block.offset is None else [block.offset]),
        ]
        blocks.append(block.take(np.asarray((np.abs(values) <= LARGEST_MAGNITUDE).all(axis=0))))
    return blocks
