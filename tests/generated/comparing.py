"""Compares figures within stated tolerances."""

import math

from generated.figures import Figures, Name
from generated.oracle import Answer
from generated.studies import Draw

# A figure may differ by this share of its size. The docs state the figures for exact, ordinal and mixed models.
EXACT = 1e-6
RANDOM_EFFECTS = 1e-3
OF_FAMILY = {"ordinal": 1e-4, "multinomial": 1e-5, "huber": 1e-4, "mae": 1e-4, "quantile": 1e-3}
QUANTILE_ERRORS = 1e-2  # they rest on two further quantiles, which are fitted only roughly
SEPARATED = 1e-3  # two fits stop at different points on their way to infinity
AUC = 2e-3  # it comes from binned ranks, and two such may each be 1e-3 off
BLURRED_ERRORS = 1.0  # of its standard errors, that an estimate may move. That is five times its usual move
EVENED_ERRORS = 2.0  # where some last rows are left out
BLURRED_SHARE = 0.1  # that a curve may move
BLURRED_ERROR = 0.5  # of a standard error's size. A robust one in a level of ten moves by a tenth or more
ROUGH_ERROR = 0.15  # where somebody is rare. A level of three moves by about 0.03
FROM_ERRORS = ("low", "high", "p", "statistic", "proportional_hazards")

SPREAD = "spread"  # R's error of a penalised estimate. The product gives none, so it serves only as the estimate's size
OF_ERRORS = ("error", "low", "high", "p", "statistic")
NEAR_ONE = ("p", "statistic", "share", "auc", "r2", "adjusted_r2", "imbalance", "proportional_hazards")


def tolerance_of(draw: Draw, kind: str, is_separated: bool, rows: float) -> float:
    return max(
        OF_FAMILY.get(draw.family, EXACT),
        RANDOM_EFFECTS if draw.random else 0.0,
        QUANTILE_ERRORS if draw.model == "quantile" and kind in OF_ERRORS else 0.0,
        SEPARATED if is_separated else 0.0,
        AUC if kind == "auc" else 0.0,
        2 / rows if kind == "auc" and draw.guarded else 0.0,  # a guarded site ranks its people in threes
    )


def size_of(name: Name, figures: Figures) -> float:
    """Return the size of a figure. One that happens to be near zero takes the size of its kind."""
    kind, *rest = name
    size = abs(figures[name])
    if kind in ("estimate", "low", "high"):
        error = figures.get(("error", *rest)) or figures.get((SPREAD, *rest)) or 0.0
        return max(size, error * (1 if kind == "estimate" else 3))
    if kind == "criterion":
        return 20.0  # only its differences mean anything
    if kind == "sd":
        return max(size, figures.get(("sd", "residual")) or 1.0)
    if kind in ("p", "statistic"):
        return 4 * max(size, 1.0)  # they hold the squares of an estimate and of its error
    return max(size, 1.0) if kind in NEAR_ONE else size


def differences(draw: Draw, got: Figures, right: Figures, is_separated: bool) -> list[str]:
    """Return a line for each of the right figures that is missing or differs."""

    def agrees(name: Name) -> bool:
        if got.get(name) is None or right[name] is None:
            return got.get(name) is right[name]
        tolerance = tolerance_of(draw, name[0], is_separated, got["rows",])
        return abs(got[name] - right[name]) <= tolerance * size_of(name, right)

    differing = (name for name in right if name[0] != SPREAD and not agrees(name))
    return [f"{' / '.join(name)}: got {got.get(name)}, right {right[name]}" for name in differing]


def outside_ranges(got: Figures, ranges: dict[Name, tuple[float, float]]) -> list[str]:
    """Return a line for each approximate figure that is out of its range. A missing figure counts as infinite."""
    return [
        f"{' / '.join(name)}: got {got.get(name)}, right from {low} to {high}"
        for name, (low, high) in ranges.items()
        if not low - 1e-9 <= (math.inf if got.get(name) is None else got[name]) <= high + 1e-9
    ]


def differences_from_r(draw: Draw, got: Figures, answer: Answer, has_rough_errors: bool = False) -> list[str]:
    right = {name: value for name, value in answer.figures.items() if not is_withheld(name, got, answer.figures)}
    ranges = answer.ranges
    if has_rough_errors:
        ranges = {name: each for name, each in ranges.items() if name[0] not in FROM_ERRORS}
        ranges |= {
            name: around(each, ROUGH_ERROR * each) for name, each in right.items() if name[0] == "error" and each
        }
        errors = {name[1:]: each for name, each in right.items() if name[0] == "error"}
        right = {name: each for name, each in right.items() if name not in ranges and name[0] not in FROM_ERRORS}
        right |= {(SPREAD, *name): each for name, each in errors.items()}
    return differences(draw, got, right, "separated" in answer.facts) + outside_ranges(got, ranges)


def differences_when_blurred(draw: Draw, got: Figures, answer: Answer, errors: float) -> list[str]:
    """Compare the estimates, which may move by so many of their errors, those errors, and the curves."""
    right = answer.figures
    ranges = {
        name: (low - BLURRED_SHARE, high + BLURRED_SHARE)
        for name, (low, high) in answer.ranges.items()
        if name[0] == "share" and name[-1] == "estimate"
    }
    for (kind, *rest), error in right.items():
        if kind == "error" and error and right.get(("estimate", *rest)) is not None:
            ranges["estimate", *rest] = around(
                right["estimate", *rest], errors * max(error, got.get((kind, *rest)) or 0)
            )
            if draw.options.get("cluster") != "site":  # an error from a few clusters is itself mostly chance
                ranges[kind, *rest] = around(error, BLURRED_ERROR * error)
    return outside_ranges(got, ranges)


def around(value: float, reach: float) -> tuple[float, float]:
    return value - reach, value + reach


def is_withheld(name: Name, got: Figures, right: Figures) -> bool:
    """Whether this is a level's count of events that is left out since some level has few events, or few without."""
    if name[0] != "events" or len(name) == 1 or got.get(name) is not None:
        return False
    levels = [other for other in right if other[:-1] == name[:-1]]
    return any(0 < count < 3 for each in levels for count in (right[each], right["people", *each[1:]] - right[each]))


def differences_after_a_change(draw: Draw, got: Figures, before: Figures) -> list[str]:
    """Compare with the figures before a change, but for those that are arbitrary or come from a sample of the rows."""
    errors = {name[1:]: value for name, value in before.items() if name[0] == "error"}
    # Where other estimates have errors, one that lacks it and is not zero is on its way to infinity.
    unbounded = {("estimate", *name) for name, error in errors.items() if error is None and any(errors.values())}
    unbounded = {name for name in unbounded if before[name]}
    right = {name: value for name, value in before.items() if name not in unbounded}
    if draw.model == "mae":  # it may have many minima, which share only their loss
        kinds = ("rows", "people") if "weights" in draw.options else ("rows", "people", "mae")
        right = {name: value for name, value in before.items() if name[0] in kinds}
    if draw.stored_as:
        right.pop(("concordance",), None)
        right.pop(("concordance_error",), None)
    return differences(draw, got, right, is_separated=bool(unbounded))
