"""An expression tree in SQL. It gives what `formula/values.py` gives, function by function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

import numpy as np

from silofit.predict.sql.arithmetic import Arithmetic, Value, constant, truth
from silofit.predict.sql.cells import Cell, cell_of
from silofit.predict.sql.steps import Steps
from silofit.predict.sql.syntax import any_of, case, joined, number, refusal
from silofit_common.formula.tree import OF_A_DATE, Expr
from silofit_common.limits import LARGEST_MAGNITUDE
from silofit_common.maths.piecewise import Piecewise
from silofit_common.names import as_number, key, plain_level
from silofit_common.results.model import ModelFile


def operation(maths: Arithmetic, tree: Expr, operands: Sequence[Value]) -> Value:
    """Return the value of a tree that takes numbers and gives a number."""
    if tree.op in ("number", "NA"):
        return constant((*tree.numbers, np.nan)[0])
    if tree.op == "piecewise":
        return maths.curve(Piecewise.unpacked(tree.numbers), operands[0])
    if tree.op in ("&", "|"):  # SQL's rules for NULL are R's for NA
        conditions = [f"{maths.named(each).sql} <> 0" for each in operands]
        return truth(joined("AND" if tree.op == "&" else "OR", conditions))
    functions: dict[str, Callable[..., Value]] = {
        **{mark: partial(maths.compared, mark) for mark in ("<", "<=", ">", ">=")},
        "==": partial(maths.compared, "="),
        "!": lambda x: maths.compared("=", x, constant(0.0)),
        "+": maths.plus,
        "-": lambda x, y: maths.plus(x, maths.negative(y)),
        "*": lambda *factors: reduce(maths.times, factors),
        "/": maths.over,
        "^": maths.power,
        "negative": maths.negative,
        "as.numeric": lambda x: x,
        "log": maths.log,
        "log2": partial(maths.log_to, 2),
        "log10": partial(maths.log_to, 10),
        "log1p": maths.log1p,
        "exp": maths.exp,
        "sqrt": maths.sqrt,
        "abs": maths.abs,
        "floor": maths.floor,
        "pmin": maths.smaller,
        "pmax": maths.larger,
        "ifelse": maths.either,
    }
    if tree.op not in functions:
        raise refusal(f"{tree.op}() has no form that both SQLite and PostgreSQL work out exactly")
    return functions[tree.op](*operands)


class Trees:
    """Writes the trees of one model. `unreadable` gathers the conditions under which `predict` would refuse a cell."""

    def __init__(self, steps: Steps, model: ModelFile) -> None:
        self._steps = steps
        self._model = model
        self._maths = Arithmetic(steps)
        self.cell: Callable[[str], Cell] = cache(partial(cell_of, steps, model))
        self.unreadable: list[str] = []

    def numbers(self, tree: Expr) -> Value:
        if tree.op == "column":
            cell = self.cell(tree.text)
            self.unreadable += [cell.is_no_number, f"abs({cell.number}) > {LARGEST_MAGNITUDE}"]
            bounded = case([(f"abs({cell.number}) <= {LARGEST_MAGNITUDE}", cell.number)])
            return self._maths.named(Value(bounded, most=LARGEST_MAGNITUDE))
        if tree.op in ("date", *OF_A_DATE):
            raise refusal(f"{tree} works with dates, and SQLite and PostgreSQL share no date type")
        if tree.op not in ("is", "%in%", "is.na"):
            return operation(self._maths, tree, [self.numbers(each) for each in tree.args])
        found = self._among(tree.args[0], tree.labels)
        if tree.op == "is.na":
            return truth(f"{found} IS NULL")
        return Value(f"COALESCE({found}, 0)" if tree.op == "%in%" else found, 1.0, 1.0)

    def _among(self, tree: Expr, labels: Sequence[str]) -> str:
        """Return 1 if the value is one of the labels, 0 if it is another, and NULL if it is missing."""
        if tree.op == "column":
            cell = self.cell(tree.text)
            if self._holds_only_numbers(tree.text):
                self.unreadable.append(cell.is_no_number)
            is_missing, holds = cell.is_missing, any_of(cell.holds_each(labels))
        elif tree.op == "factor" and tree.args[0].op == "column":
            is_missing, holds = f"{self.place(tree, ())} IS NULL", f"{self._among(tree.args[0], labels)} = 1"
        elif tree.kind == "text":
            own = {key(label) for each in tree.walk() for label in _own_labels(each)}
            spellings = [each if key(each) in own else plain_level(each) for each in labels]
            place = self.place(tree, spellings)
            is_missing, holds = f"{place} IS NULL", f"{place} > 0"
        else:
            value = self._maths.named(self.numbers(tree)).sql
            wanted = (found for found in map(as_number, labels) if found is not None)
            is_missing, holds = f"{value} IS NULL", any_of(f"{value} = {number(each)}" for each in wanted)
        return self._steps.name("among", case([(is_missing, "NULL"), (holds, "1")], "0"))

    def _holds_only_numbers(self, column: str) -> bool:
        """Return whether a word in the column is a fault, as n.d. is in a dose, and not one more level."""
        return self._model.column_types.get(column) == "number" and column not in self._model.levels

    def place_of_cell(self, cell: Cell, levels: Sequence[str]) -> str:
        arms = [(holds, str(place)) for place, holds in enumerate(cell.is_each(levels), 1)]
        return self._steps.name("level", case([(cell.is_missing, "NULL"), *arms], "0"))

    def place(self, tree: Expr, levels: Sequence[str]) -> str:
        """Return the value's place among the levels, from 1. It is 0 for any other level, and NULL for none."""
        if tree.op == "column":  # what is worked out from a column does not keep its letter case
            return self.place_of_cell(replace(self.cell(tree.text), cased=False), levels)
        places = {key(level): str(place) for place, level in enumerate(levels, 1)}

        def place_of(label: str) -> str:
            return places.get(key(label), "0")

        if tree.op == "text":
            return place_of(tree.text)
        if tree.op == "factor":
            if not tree.labels:
                return self.place(tree.args[0], levels)
            arms = [(f"{self._among(tree.args[0], tree.labels)} = 1", self.place(tree.args[0], levels))]
        elif tree.op == "relabel":
            factor = tree.args[0]
            pairs = reversed(list(zip(factor.labels, tree.labels, strict=True)))
            arms = [(f"{self._among(factor.args[0], [old])} = 1", place_of(new)) for old, new in pairs]
        elif tree.op == "cut":
            arms = list(zip(self._intervals(tree), map(place_of, tree.labels), strict=True))
        elif tree.kind == "text":  # an ifelse
            test = self._maths.named(self.numbers(tree.args[0])).sql
            yes, no = (self.place(each, levels) for each in tree.args[1:])
            arms = [(f"{test} <> 0", yes), (f"{test} = 0", no)]
        elif tree.kind == "truth":
            value = self._maths.named(self.numbers(tree)).sql
            arms = [(f"{value} = 1", place_of("TRUE")), (f"{value} = 0", place_of("FALSE"))]
        else:
            value = self._maths.named(self.numbers(tree)).sql
            numbers = ((as_number(level), place_of(level)) for level in levels)
            arms = [(f"{value} = {number(found)}", place) for found, place in numbers if found is not None]
            arms.append((f"abs({value}) < {number(np.inf)}", "0"))
        return self._steps.name("level", case(arms))

    def _intervals(self, cut: Expr) -> list[str]:
        value = self._maths.named(self.numbers(cut.args[0])).sql
        count = len(cut.labels)
        above, below = ([mark] * count for mark in ((">=", "<") if cut.text.startswith("[)") else (">", "<=")))
        if cut.text == "[]":
            above[0] = ">="
        if cut.text == "[)]":
            below[-1] = "<="
        ends = list(map(number, cut.numbers))
        return [f"{value} {above[n]} {ends[n]} AND {value} {below[n]} {ends[n + 1]}" for n in range(count)]


def _own_labels(tree: Expr) -> tuple[str, ...]:
    return (tree.text,) if tree.op == "text" else tree.labels if tree.op in ("relabel", "cut") else ()
