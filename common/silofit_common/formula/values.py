"""The value of a tree in each row. NaN is missing or undefined, and truth is 1 or 0 with R's rules for NA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol

import numpy as np

from silofit_common.arrays import Floats, Ints
from silofit_common.days import iso_day
from silofit_common.formula.tree import FUNCTIONS, OF_A_DATE, Expr
from silofit_common.limits import MAX_LEVELS
from silofit_common.maths.piecewise import Piecewise
from silofit_common.names import as_number, find_level, level_key, spell


@dataclass(frozen=True)
class Coded:
    codes: Ints  # -1 where it is missing
    labels: Sequence[str]

    def among(self, wanted: Sequence[str]) -> Floats:
        keys = {level_key(find_level(each, self.labels) or each) for each in wanted}
        return np.array([*(level_key(label) in keys for label in self.labels), np.nan])[self.codes]


class Inputs(Protocol):
    """Columns by name."""

    def __len__(self) -> int: ...

    def numbers(self, column: str) -> Floats: ...

    def days(self, column: str) -> Floats:
        """Return the days of a column that must hold dates."""

    def coded(self, column: str) -> Coded: ...

    def among(self, column: str, values: Sequence[str]) -> Floats:
        """Return whether each cell holds one of the values, or NaN where it is missing."""


def _years_of(days: Floats) -> Floats:
    return np.asarray(1970 + _months_since_1970(days) // 12)


def _months_of(days: Floats) -> Floats:
    return np.asarray(1 + _months_since_1970(days) % 12)


def _months_since_1970(days: Floats) -> Floats:
    known = np.abs(days) < 1e9
    whole_days = np.floor(np.where(known, days, 0)).astype(np.int64).astype("datetime64[D]")
    return np.where(known, whole_days.astype("datetime64[M]").astype(np.int64), np.nan)


_NUMERIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*FUNCTIONS, "negative")},
    "as.numeric": np.positive,
    "as.Date": np.floor,
    "year": _years_of,
    "month": _months_of,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "pmin": np.minimum,
    "pmax": np.maximum,
    "!": np.logical_not,
    "==": np.equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def numbers_of(tree: Expr, inputs: Inputs) -> Floats:
    op = tree.op
    args = tree.args
    if not args:
        return inputs.numbers(tree.text) if op == "column" else np.full(len(inputs), (*tree.numbers, np.nan)[0])
    if op == "event" and not tree.labels:
        codes = coded_of(args[0], inputs).codes
        return np.where(codes < 0, np.nan, codes > 0)
    if op == "propensity":
        return _propensity_weights(tree.text, numbers_of(args[0], inputs), numbers_of(args[-1], inputs))
    if op == "place":
        return _places(coded_of(args[0], inputs), tree.labels)
    if op in ("is", "%in%", "is.na", "event"):
        found = among(args[0], tree.labels, inputs)
        return 1.0 * np.isnan(found) if op == "is.na" else np.nan_to_num(found) if op == "%in%" else found
    reads_dates = op in OF_A_DATE and args[0].op == "column"
    values = [inputs.days(args[0].text)] if reads_dates else [numbers_of(each, inputs) for each in args]
    if op == "piecewise":
        return Piecewise.unpacked(tree.numbers).at(values[0])
    if op == "ifelse":
        return np.where(np.isnan(values[0]), np.nan, np.where(values[0] != 0, values[1], values[2]))
    unknown = np.isnan(values).any(axis=0)
    if op in ("&", "|"):
        settled = (np.equal(values, 0) if op == "&" else np.abs(values) > 0).any(axis=0)
        return np.where(settled, op == "|", np.where(unknown, np.nan, op == "&"))
    with np.errstate(all="ignore"):
        result = reduce(_NUMERIC[op], values) if len(values) > 1 else _NUMERIC[op](values[0])
    return np.where(unknown, np.nan, result)


def _propensity_weights(estimand: str, treated: Floats, log_odds: Floats) -> Floats:
    with np.errstate(over="ignore"):
        odds_against = np.exp(log_odds * (1 - 2 * treated))  # against the treatment that the row had
    if estimand == "ate":
        return np.asarray(1 + odds_against)
    if estimand == "att":
        return np.where(treated == 1, 1.0, odds_against)
    if estimand == "matching":
        return np.asarray(np.minimum(odds_against, 1.0))
    return np.asarray(1 - 1 / (1 + odds_against))


def _places(coded: Coded, labels: Sequence[str]) -> Floats:
    places = np.append(np.full(len(coded.labels), np.nan) if labels else np.arange(len(coded.labels)), np.nan)
    each_level = Coded(np.arange(len(coded.labels)), coded.labels)
    for place, label in enumerate(labels):
        places[np.flatnonzero(each_level.among([label]))] = place
    return np.asarray(places[coded.codes])


def among(tree: Expr, labels: Sequence[str], inputs: Inputs) -> Floats:
    if tree.op == "column":
        return inputs.among(tree.text, labels)
    if tree.op == "factor" and tree.args[0].op == "column":  # a labelled column also answers to its codes
        return np.where(coded_of(tree, inputs, np.inf).codes < 0, np.nan, among(tree.args[0], labels, inputs))
    if tree.kind == "text":
        return coded_of(tree, inputs, np.inf).among(labels)
    values = numbers_of(tree, inputs)
    wanted = [iso_day(label) if as_number(label) is None else as_number(label) for label in labels]
    return np.where(np.isnan(values), np.nan, np.isin(values, [each for each in wanted if each is not None]))


def coded_of(tree: Expr, inputs: Inputs, most: float = MAX_LEVELS) -> Coded:
    """Raises OverflowError for numbers with over `most` different values."""
    op = tree.op
    args = tree.args
    if op == "column":
        return inputs.coded(tree.text)
    if op == "text":
        return Coded(np.zeros(len(inputs), np.int64), [tree.text])
    if op == "factor":
        inner = coded_of(args[0], inputs, most)
        return (
            replace(inner, codes=np.where(among(args[0], tree.labels, inputs) == 1, inner.codes, -1))
            if tree.labels
            else inner
        )
    if op == "relabel":
        codes = np.full(len(inputs), -1)
        names = list(dict.fromkeys(tree.labels))  # levels with one label merge, as in R
        for level, label in zip(args[0].labels, tree.labels, strict=True):
            codes[among(args[0].args[0], [level], inputs) == 1] = names.index(label)
        return Coded(codes, names)
    if op == "cut":
        return _cut(tree, numbers_of(args[0], inputs))
    if tree.kind == "text":
        test = numbers_of(args[0], inputs)
        (yes, no) = (coded_of(each, inputs, most) for each in args[1:])
        codes = np.where(test != 0, yes.codes, np.where(no.codes < 0, -1, no.codes + len(yes.labels)))
        return Coded(np.where(np.isnan(test), -1, codes), [*yes.labels, *no.labels])
    values = numbers_of(tree, inputs)
    known = np.isfinite(values)
    if len(levels := np.array([0.0, 1.0]) if tree.kind == "truth" else np.unique(values[known])) > most:
        raise OverflowError
    labels = ["FALSE", "TRUE"] if tree.kind == "truth" else [spell(each) for each in levels.tolist()]
    return Coded(np.where(known, np.searchsorted(levels, values), -1), labels)


def _cut(tree: Expr, values: Floats) -> Coded:
    codes = np.searchsorted(tree.numbers, values, "right" if tree.text.startswith("[)") else "left") - 1
    if tree.text == "[]":
        codes[values == tree.numbers[0]] = 0
    if tree.text == "[)]":
        codes[values == tree.numbers[-1]] = len(tree.labels) - 1
    return Coded(np.where(codes < len(tree.labels), codes, -1), tree.labels)
