"""From a stored model back to the plan and the selection that a site works with."""

from collections.abc import Collection

import numpy as np

from silofit_common.arrays import Flags
from silofit_common.design.plan import Plan
from silofit_common.design.selection import OFFSET, ROW_WEIGHTS, Selection
from silofit_common.design.terms import Cells
from silofit_common.formula.expressions import parse_condition
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import term_of


def plan_of(model: ModelFile, only: Collection[str] | None = None) -> Plan:
    """A plan with a column for each of the model's coefficients, or for `only` those, in the data's own units."""
    records = [record for name, record in model.terms.items() if only is None or name in only]
    terms = tuple(map(term_of, records))
    columns = tuple(dict.fromkeys(column for term in terms for column, _ in term.reads))
    levels = {column: tuple(model.levels[column]) for column in columns if column in model.levels}
    options = model.options
    selection = Selection(
        features=columns,
        categorical=tuple(levels),
        derived=tuple((name, tree) for name, tree in model.derived.items() if name in (*columns, OFFSET)),
        cleaning=model.cleaning,
        types=tuple(model.column_types.items()),
        match_ids=options.match_ids,
        missing="mean" if options.missing == "mean" else "drop",
    )
    return Plan.unscaled(selection, terms, levels).but(fill=np.array([each.mean for each in records]), intercept=False)


def selection_of(model: ModelFile) -> Selection:
    """The rows that the model's own job would use."""
    options = model.options
    return plan_of(model).selection.but(
        outcome=model.loss.outcome(name=model.target),
        derived=tuple(model.derived.items()),
        where=parse_condition(options.where) if options.where else None,
        row_weights=ROW_WEIGHTS if ROW_WEIGHTS in model.derived else options.weights,
    )


def in_empty_cells(model: ModelFile, cells: Cells, features: Collection[str]) -> Flags:
    found = np.zeros(len(cells), bool)
    for term in map(term_of, model.empty_cells.values()):
        if all(column in features for column, _ in term.reads):
            found |= np.abs(term.values(cells)) > 0
    return found
