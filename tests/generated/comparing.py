"""Compares figures within stated tolerances."""

import math

from generated.figures import Figures, Name
from generated.oracle import Answer
from generated.studies import Draw

# An estimate or a limit may differ by this share of its standard error, and any other figure by this share of itself.
EXACT = 1e-6
OF_FAMILY = {"ordinal": 1e-4, "huber": 1e-4, "quantile": 1e-3, "mae": 1e-4}
RANDOM_EFFECTS = 1e-3
SEPARATED = 1e-3  # the two fits stop at different points on their way to infinity
OF_KIND = {"auc": 2e-3}  # it comes from binned ranks, and two such may each be 1e-3 off
IN_STANDARD_ERRORS = ("estimate", "low", "high")
IN_UNITS_OF_ONE = ("p", "share", "statistic", "proportional_hazards", "imbalance", "r2", "adjusted_r2", "sd", "auc")


def tolerance_of(draw: Draw, is_separated: bool) -> float:
    return max(OF_FAMILY.get(draw.family, EXACT), RANDOM_EFFECTS * bool(draw.random), SEPARATED * is_separated)


def size_of(name: Name, figures: Figures) -> float:
    """Return the size of which the tolerance is a share."""
    kind, *rest = name
    size = abs(figures[name])
    if kind in IN_STANDARD_ERRORS:
        return max(size, figures.get(("error", *rest)) or 0.0)
    if kind in IN_UNITS_OF_ONE:
        return max(size, 1.0) * (4 if kind in ("p", "statistic") else 1)  # these hold squares of estimates and errors
    return size


def differences(got: Figures, right: Figures, tolerance: float) -> list[str]:
    """Return a line for each of the right figures that is missing or differs."""
    return [
        f"{' / '.join(name)}: got {got.get(name)}, right {value}"
        for name, value in right.items()
        if not agrees(got.get(name), name, right, tolerance)
    ]


def agrees(value: float | None, name: Name, right: Figures, tolerance: float) -> bool:
    if value is None or right[name] is None:
        return value is right[name]
    return abs(value - right[name]) <= max(tolerance, OF_KIND.get(name[0], 0.0)) * size_of(name, right) + 1e-12


def outside_ranges(got: Figures, ranges: dict[Name, tuple[float, float]]) -> list[str]:
    """Return a line for each approximate figure that is out of its range. A range with no end allows no figure."""
    return [
        f"{' / '.join(name)}: got {got.get(name)}, right from {low} to {high}"
        for name, (low, high) in ranges.items()
        if not low - 1e-9 <= (math.inf if got.get(name) is None else got[name]) <= high + 1e-9
    ]


def differences_from_r(draw: Draw, got: Figures, answer: Answer) -> list[str]:
    tolerance = tolerance_of(draw, "separated" in answer.facts)
    return differences(got, answer.figures, tolerance) + outside_ranges(got, answer.ranges)


def differences_after_a_change(draw: Draw, got: Figures, before: Figures) -> list[str]:
    """A term without a standard error has no estimate to compare, and nor has a sample of the rows a concordance."""
    unsure = {name[1:] for name, value in before.items() if name[0] == "error" and value is None}
    right = {name: value for name, value in before.items() if name[0] != "estimate" or name[1:] not in unsure}
    if draw.stored_as:
        right.pop(("concordance",), None)
    return differences(got, right, tolerance_of(draw, is_separated=bool(unsure)))
