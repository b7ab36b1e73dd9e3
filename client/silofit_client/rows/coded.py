"""A block of the design whose categories stay as codes. Its products are counts and grouped sums."""

from dataclasses import dataclass
from itertools import combinations_with_replacement, compress
from typing import Any

import numpy as np

from silofit_client.rows.cells import RowCells
from silofit_common.arrays import Floats, Ints
from silofit_common.design.plan import Plan

FEWEST_LEVELS = 64  # with fewer indicator columns, the dense product is as quick


@dataclass(frozen=True)
class Category:
    column: str
    places: Ints  # of its terms in the design
    levels: list[str]
    values: Floats  # those terms' values: for each of their levels, for any other, and for a missing cell


@dataclass(frozen=True)
class Coding:
    dense: Plan
    places: Ints  # of the dense plan's columns in the design
    categories: list[Category]
    width: int

    @classmethod
    def of(cls, plan: Plan) -> "Coding | None":
        coded = np.array([term.is_plain and not term.number for term in plan.terms], bool)
        if plan.rotation is not None or coded.sum() < FEWEST_LEVELS:
            return None
        categories = []
        for column in plan.levels:
            own = np.flatnonzero(coded & [term.reads[0][0] == column for term in plan.terms])
            values = (np.vstack([np.eye(len(own) + 1, len(own)), plan.fill[own]]) - plan.centre[own]) / plan.scale[own]
            categories.append(
                Category(column, own + plan.intercepts, [str(plan.terms[i].reads[0][1]) for i in own], values)
            )
        vectors = {name: getattr(plan, name)[~coded] for name in ("fill", "centre", "scale")}
        dense = plan.but(terms=tuple(compress(plan.terms, ~coded)), **vectors)
        return cls(dense, np.flatnonzero(np.append(np.ones(plan.intercepts, bool), ~coded)), categories, plan.width)

    def matrix(self, cells: RowCells, site: str) -> "CodedMatrix":
        codes = [cells.places_among(each.column, each.levels) for each in self.categories]
        return CodedMatrix(self, self.dense.block(cells, site), codes)


@dataclass(frozen=True)
class CodedMatrix:
    """It does what answers ask of a block's z: `z @ w`, `v @ z`, a choice of rows, and a Gram matrix."""

    coding: Coding
    dense: Floats
    codes: list[Ints]

    __array_ufunc__ = None  # so that NumPy leaves `v @ z` to this class

    def __getitem__(self, rows: Any) -> "CodedMatrix":
        return CodedMatrix(self.coding, self.dense[rows], [each[rows] for each in self.codes])

    def __matmul__(self, coefficients: Floats) -> Floats:
        total = self.dense @ coefficients[self.coding.places]
        for category, codes in zip(self.coding.categories, self.codes, strict=True):
            total += (category.values @ coefficients[category.places])[codes]
        return total

    def __rmatmul__(self, values: Floats) -> Floats:
        total = np.zeros(self.coding.width)
        total[self.coding.places] = values @ self.dense
        for category, codes in zip(self.coding.categories, self.codes, strict=True):
            total[category.places] = np.bincount(codes, values, len(category.values)) @ category.values
        return total

    def gram(self, row_weights: Floats | None) -> Floats:
        gram = np.zeros((self.coding.width,) * 2)
        weighted = self.dense.T if row_weights is None else self.dense.T * row_weights
        for place, column in zip(self.coding.places, weighted, strict=True):
            gram[place] = gram[:, place] = column @ self
        for (one, ours), (other, theirs) in combinations_with_replacement(
            zip(self.coding.categories, self.codes, strict=True), 2
        ):
            size = len(one.values), len(other.values)
            counts = np.bincount(ours * size[1] + theirs, row_weights, size[0] * size[1]).reshape(size)
            gram[np.ix_(one.places, other.places)] = block = one.values.T @ counts @ other.values
            gram[np.ix_(other.places, one.places)] = block.T
        return gram
