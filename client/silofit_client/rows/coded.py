"""A block of the design whose categories stay as codes. Its products are counts and grouped sums."""

from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement, compress
from typing import Any

import numpy as np

from silofit_client.rows.cells import RowCells
from silofit_common.arrays import Floats, Ints
from silofit_common.design.plan import Plan
from silofit_common.design.terms import Term

FEWEST_LEVELS = 64  # with fewer columns that have a level, the dense product is as quick


@dataclass(frozen=True)
class Category:
    """The terms that are each one level of a column, times the same numbers. Of these, a row has at most one."""

    column: str
    numbers: tuple[Term, ...]
    places: Ints  # of its terms in the design
    levels: list[str]
    values: Floats  # those terms' values at a product of 1: for each of their levels, for any other, and for a gap

    def read(self, cells: RowCells) -> tuple[Ints, Floats | None]:
        """Return each row's line of `values`, and the product of its numbers."""
        codes = cells.places_among(self.column, self.levels)
        if not self.numbers:
            return codes, None
        product = reduce(np.multiply, (each.values(cells) for each in self.numbers))
        gap = len(self.levels) + 1
        codes = np.where(np.isnan(product), gap, codes)
        return codes, np.where(codes == gap, 1.0, product)

    def deviations(self, cells: RowCells, centres: Floats) -> tuple[int, Floats, Floats]:
        """Return the rows without a gap, and for each term their total deviation from its centre and its square."""
        codes, product = self.read(cells)
        size = len(self.levels)
        counts = np.bincount(codes, minlength=size + 2)
        present = len(codes) - int(counts[-1])
        zeros = present - counts[:size]
        own = (1.0 if product is None else product) - np.append(centres, [0.0, 0.0])[codes]
        totals, squares = (np.bincount(codes, each, size)[:size] for each in (own, own**2))
        return present, totals - zeros * centres, squares + zeros * centres**2


@dataclass(frozen=True)
class Coding:
    dense: Plan
    places: Ints  # of the dense plan's columns in the design
    categories: list[Category]
    shift: Floats  # what centring takes from each column, if the column's `values` do not allow for it

    @property
    def width(self) -> int:
        return len(self.shift)

    @classmethod
    def of(cls, plan: Plan) -> "Coding | None":
        if plan.rotation is not None or len(plan.terms) < FEWEST_LEVELS:
            return None
        alike: dict[tuple[str, tuple[Term, ...]], dict[str, int]] = {}
        for index, term in enumerate(plan.terms):
            levels = [(column, level) for column, level in term.reads if level is not None]
            if len(levels) == 1:
                [(column, level)] = levels
                numbers = tuple(each for each in term.factors if each.reads[0][1] is None)
                alike.setdefault((column, numbers), {}).setdefault(level, index)
        is_dense = np.ones(len(plan.terms), bool)
        shift = np.zeros(plan.width)
        categories = []
        for (column, numbers), by_level in alike.items():
            own = np.array(list(by_level.values()))
            is_dense[own] = False
            values = np.vstack([np.eye(len(own) + 1, len(own)), plan.fill[own]])
            if numbers:
                shift[own + plan.intercepts] = plan.centre[own] / plan.scale[own]
            values = (values - (0.0 if numbers else plan.centre[own])) / plan.scale[own]
            categories.append(Category(column, numbers, own + plan.intercepts, list(by_level), values))
        if (~is_dense).sum() < FEWEST_LEVELS:
            return None
        vectors = {name: getattr(plan, name)[is_dense] for name in ("fill", "centre", "scale")}
        dense = plan.but(terms=tuple(compress(plan.terms, is_dense)), **vectors)
        return cls(dense, np.flatnonzero(np.append(np.ones(plan.intercepts, bool), is_dense)), categories, shift)

    def matrix(self, cells: RowCells, site: str) -> "CodedMatrix":
        return CodedMatrix(self, self.dense.block(cells, site), [each.read(cells) for each in self.categories])


def _times(*factors: Floats | None) -> Any:
    """None stands for ones."""
    present = [each for each in factors if each is not None]
    return reduce(np.multiply, present) if present else None


@dataclass(frozen=True)
class CodedMatrix:
    """It does what answers ask of a block's z: `z @ w`, `v @ z`, a choice of rows, and a Gram matrix."""

    coding: Coding
    dense: Floats
    read: list[tuple[Ints, Floats | None]]  # for each category

    __array_ufunc__ = None  # so that NumPy leaves `v @ z` to this class

    def __getitem__(self, rows: Any) -> "CodedMatrix":
        read = [(codes[rows], None if product is None else product[rows]) for codes, product in self.read]
        return CodedMatrix(self.coding, self.dense[rows], read)

    def __matmul__(self, coefficients: Floats) -> Floats:
        total = self.dense @ coefficients[self.coding.places] - self.coding.shift @ coefficients
        for category, (codes, product) in zip(self.coding.categories, self.read, strict=True):
            total += _times((category.values @ coefficients[category.places])[codes], product)
        return np.asarray(total)

    def __rmatmul__(self, values: Floats) -> Floats:
        return np.asarray(self._unshifted_totals(values) - values.sum() * self.coding.shift)

    def _unshifted_totals(self, values: Floats) -> Floats:
        total = np.zeros(self.coding.width)
        total[self.coding.places] = values @ self.dense
        for category, (codes, product) in zip(self.coding.categories, self.read, strict=True):
            total[category.places] = np.bincount(codes, _times(values, product), len(category.values)) @ category.values
        return total

    def gram(self, row_weights: Floats | None) -> Floats:
        gram = np.zeros((self.coding.width,) * 2)
        weighted = self.dense.T if row_weights is None else self.dense.T * row_weights
        for place, column in zip(self.coding.places, weighted, strict=True):
            gram[place] = gram[:, place] = self._unshifted_totals(column)
        pairs = combinations_with_replacement(zip(self.coding.categories, self.read, strict=True), 2)
        for (one, (ours, our_product)), (other, (theirs, their_product)) in pairs:
            size = len(one.values), len(other.values)
            weights = _times(row_weights, our_product, their_product)
            totals = np.bincount(ours * size[1] + theirs, weights, size[0] * size[1]).reshape(size)
            gram[np.ix_(one.places, other.places)] = block = one.values.T @ totals @ other.values
            gram[np.ix_(other.places, one.places)] = block.T
        shift = self.coding.shift
        if not shift.any():
            return gram
        weights = np.ones(len(self.dense)) if row_weights is None else row_weights
        change = np.outer(self._unshifted_totals(weights) - weights.sum() * shift / 2, shift)
        return np.asarray(gram - change - change.T)
