"""The vectors of a use: one value for each row of the table, and 0 outside the use's rows.

The sums give the server a column's product with each vector that is summed beside it. So if some mixture of those
vectors is 1 for one person and 0 for everybody else, the server has that person's value.
The leverage rule looks for that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from silofit_client.answers.uses import ALL_ROWS, Use
from silofit_client.gate.parts import UsedRows
from silofit_client.gate.sets import groups_in, levels_in
from silofit_client.rows.cells import RowCells
from silofit_client.rows.cover import Cover
from silofit_client.rows.imputing import starting_weights
from silofit_common.arrays import Flags
from silofit_common.design.selection import OFFSET
from silofit_common.names import key

GAP = "(is missing)"


@dataclass(frozen=True)
class Vector:
    rows_name: str
    term: tuple[str, ...]  # its name among the vectors of the same rows. The constant's is empty
    mask: Flags
    factors: tuple[Any, ...] = ()  # it is their product. A missing cell counts as 0
    variables: tuple[str, ...] = ()  # for messages

    def times(self, other: "Vector") -> "Vector":
        term = tuple(sorted([*self.term, *other.term]))
        return Vector(
            self.rows_name, term, self.mask, (*self.factors, *other.factors), (*self.variables, *other.variables)
        )


def vectors_by_column(use: Use, used: UsedRows, cover: Cover) -> dict[str, list[Vector]]:
    """For the key of each column that the use sums, the vectors that it is summed with."""
    if use.selection.describes:
        return _of_a_description(use, used, cover)
    vectors = _of_a_model(use, used)
    selection = use.selection
    if (
        selection.id_column and not selection.matched
    ):  # of a party's rows beyond the shared ones, only means and sds leave
        return {
            key(column): [each for each in vectors if set(selection.sources_of(*each.variables)) <= {column}]
            for column in use.summed
        }
    return {key(column): vectors for column in use.summed}


def _of_a_model(use: Use, used: UsedRows) -> list[Vector]:
    rows = used.rows
    constant = Vector(use.rows_name, (), used.mask)
    if use.by_site == "means":
        vectors = [constant]
    elif use.curves:
        cells = RowCells(rows.columns, np.arange(len(used.mask)))
        vectors = [
            replace(
                constant,
                term=(term.model_dump_json(),),
                factors=(term.values(cells),),
                variables=tuple(name for name, _ in term.reads),
            )
            for term in use.curves
        ]
    else:
        vectors = [constant, *_terms(use, used, constant)]
    weighted = vectors  # the survey's sums have no weights, and the fit's have
    if use.selection.by and use.by_site != "means" and not use.curves:
        # A table of balance has each treatment's sums. There a weight multiplies one term, never a product of two.
        treated = _number(use, constant, use.selection.by, rows.columns[use.selection.by].numbers)
        vectors += [each.times(treated) for each in vectors if use.selection.by not in each.variables]
        weighted = [constant, treated]
    if rows.row_weights is not None:
        weights = _number(use, constant, str(use.selection.row_weights), rows.row_weights)
        vectors += [each.times(weights) for each in weighted]
    if use.selection.imputes:  # an imputation starts from the complete rows, by weights that differ between analyses
        start = replace(constant, term=(f"(start of {Use.of(use.selection).key})",), factors=(starting_weights(rows),))
        vectors += [each.times(start) for each in vectors if GAP not in each.term]
    if use.folds == 1:
        return vectors
    folds = {f"{use.rows_name} fold {fold} of {use.folds}": used.in_fold(fold) for fold in range(use.folds)}
    return [replace(each, rows_name=name, mask=mask) for name, mask in folds.items() for each in vectors]


def _number(use: Use, constant: Vector, name: str, values: Any) -> Vector:
    return replace(constant, term=(use.name_of(name),), factors=(values,), variables=(name,))


def _terms(use: Use, used: UsedRows, constant: Vector) -> Iterator[Vector]:
    """The features, with every level of a category; their interactions; the outcome; and the offset."""
    rows = used.rows
    of_each: dict[str, list[Vector]] = {}
    for name, column in rows.columns.items():
        if use.selection.is_for_curves and name == use.selection.target:  # nothing is summed by status, but in spans
            of_each[name] = []
        elif name in rows.categories:
            of_each[name] = [
                replace(
                    constant,
                    term=(f"{use.name_of(name)}={use.level_name(name, label)}",),
                    factors=(members,),
                    variables=(name,),
                )
                for label, members in levels_in(rows.categories[name], used.mask)
            ]
        else:
            of_each[name] = [_number(use, constant, name, column.numbers)]
    for names in [*((name,) for name in rows.columns), *use.selection.crossed]:
        for parts in product(*(of_each[name] for name in names)):
            yield reduce(Vector.times, parts)
        if use.selection.missing == "mean":  # a missing cell is filled with a value of the server's
            gaps = used.mask & np.logical_or.reduce([rows.columns[name].is_missing for name in names])
            if gaps.any():
                yield replace(constant, term=(GAP, *sorted(map(use.name_of, names))), factors=(gaps,), variables=names)
    if rows.offsets is not None:
        yield _number(use, constant, OFFSET, rows.offsets)


def _of_a_description(use: Use, used: UsedRows, cover: Cover) -> dict[str, list[Vector]]:
    """Each variable is summed by itself, in each group that is not suppressed. A number is summed with its square."""
    selection = use.selection
    by_column: dict[str, list[Vector]] = {}
    constant = Vector(use.rows_name, (), used.mask)
    groups = [
        replace(
            constant,
            term=(f"{use.name_of(str(selection.by))}={use.level_name(str(selection.by), label)}",),
            factors=(members,),
            variables=(str(selection.by),),
        )
        for label, members in groups_in(used)
    ]
    if not cover.suppresses(*use.table_part(None, ALL_ROWS)):
        counted_in = [constant] if cover.suppresses(*use.table_part(None, None)) else [constant, *groups]
        by_column = {key(name): [constant] if name == selection.by else counted_in for name in selection.categorical}
    for name in selection.features:
        if name in selection.categorical or cover.suppresses(*use.table_part(name, ALL_ROWS)):
            continue
        column = used.rows.columns[name]
        shown = [constant] if cover.suppresses(*use.table_part(name, None)) else [constant, *groups]
        values = _number(use, constant, name, column.numbers)
        present = replace(values, term=("present", *values.term), factors=(~column.is_missing,))
        by_column[key(name)] = [group.times(each) for group in shown for each in (present, values)]
    if used.rows.row_weights is None:
        return by_column
    weights = _number(use, constant, str(selection.row_weights), used.rows.row_weights)
    return {column: [*vectors, *(each.times(weights) for each in vectors)] for column, vectors in by_column.items()}
