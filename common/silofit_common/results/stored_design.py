"""From a stored model back to its plan and its selection, and to its design at chosen values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.days import iso_day
from silofit_common.design.plan import Plan
from silofit_common.design.selection import OFFSET, ROW_WEIGHTS, Selection
from silofit_common.design.terms import Cells, values_of
from silofit_common.errors import InputError
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.tree import Expr, column_named
from silofit_common.formula.values import Coded, coded_of, numbers_of
from silofit_common.names import key, listing, spell, suggestion
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import term_of


def plan_of(model: ModelFile, only: Collection[str] | None = None) -> Plan:
    """Return a plan with a column for each of the model's coefficients, or for `only` those, in the data's units."""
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
        missing="mean" if options.missing == "mean" else "drop",
    )
    return Plan.unscaled(selection, terms, levels).but(fill=np.array([each.mean for each in records]), intercept=False)


def selection_of(model: ModelFile) -> Selection:
    """Return the rows that the model's own job would use."""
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


@dataclass(frozen=True)
class _Inputs:
    values: Mapping[str, Sequence[float | str]]  # by the key of each name
    rows: int

    def __len__(self) -> int:
        return self.rows

    def numbers(self, column: str) -> Floats:
        given = self.values[key(column)]
        days = [iso_day(each) if isinstance(each, str) else None for each in given]
        try:
            return np.array([each if day is None else day for each, day in zip(given, days, strict=True)], np.float64)
        except ValueError:
            raise InputError(f"'{column}' takes numbers, or dates such as 2020-03-01.") from None

    def days(self, column: str) -> Floats:
        return self.numbers(column)

    def coded(self, column: str) -> Coded:
        labels = [each if isinstance(each, str) else spell(each) for each in self.values[key(column)]]
        places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
        return Coded(np.array([places[label] for label in labels]), list(places))

    def among(self, column: str, values: Sequence[str]) -> Floats:
        return self.coded(column).among(values)


@dataclass(frozen=True)
class _Cells:
    model: ModelFile
    inputs: _Inputs
    holds_the_rest: bool  # a feature that needs further columns is held fixed, and is no error
    _coded: dict[str, Coded] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.inputs)

    def tree(self, feature: str) -> Expr | None:
        """Return the expression that gives the feature from the chosen values, or None if it is held fixed."""
        tree = self.model.derived.get(feature, column_named(feature))
        lacking = [column for column in tree.columns if key(column) not in self.inputs.values]
        if lacking and key(feature) in self.inputs.values:  # such as log(age), given as it is
            return column_named(feature)
        if 0 < len(lacking) < len(tree.columns) and not self.holds_the_rest:
            raise InputError(f"{feature} also needs a value of '{lacking[0]}'.")
        return None if lacking else tree

    def numbers(self, column: str) -> Floats:
        if tree := self.tree(column):
            return numbers_of(tree, self.inputs)
        held = self.model.features.get(column) or self.model.terms.get(column)
        return np.full(len(self), held.mean if held else 0.0)

    def is_level(self, column: str, level: str) -> Floats:
        if (tree := self.tree(column)) is None:
            return np.full(len(self), float(level == self.model.reference_levels[column]))
        if column not in self._coded:
            self._coded[column] = coded_of(tree, self.inputs)
            known = self.model.levels[column]
            if (self._coded[column].among(known) != 1).any():
                raise InputError(f"'{column}' has only the levels {listing(known)}.")
        coded = self._coded[column]
        if key(column) in map(key, self.model.job.get("keep_case", ())):
            return np.array([label == level for label in coded.labels], np.float64)[coded.codes]
        return coded.among([level])


def design_at(model: ModelFile, values: Mapping[str, Sequence[float | str]], holds_the_rest: bool = False) -> Floats:
    """Return a row for each place in the lists, with every other feature at its mean or its reference level.

    An offset, which is 0 unless its columns are given, is the last column.
    """
    known = [*model.columns, *model.features, *model.levels]
    for name in (name for name in values if key(name) not in map(key, known)):
        raise InputError(f"The model has no column '{name}'.{suggestion(name, known)}")
    rows = max(map(len, values.values()), default=1)
    cells = _Cells(model, _Inputs({key(name): each for name, each in values.items()}, rows), holds_the_rest)
    plan = plan_of(model)
    terms = np.reshape(list(values_of(plan.terms, cells)), (len(plan.terms), rows)).T.copy()
    terms[in_empty_cells(model, cells, plan.selection.features)] = np.nan
    return np.column_stack([terms, cells.numbers(OFFSET)]) if OFFSET in model.derived else terms
