"""Where a spline's knots go, and the range over which a number's effect is drawn. Both are pooled quantiles."""

import math
from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Number
from silofit_common.errors import InputError
from silofit_common.formula.variables import Shape, Variable
from silofit_common.statistics.survey import CountsBelow
from silofit_server.federation.totals import Ask
from silofit_server.survey.quantiles import quantiles, rounded, usual_size

# A boundary knot leaves out this share of the rows, or this many. An extreme would be one person's value.
OUTER_SHARE = 0.01
OUTER_ROWS = 5
ABOVE_ALL = 1e200


class Range(NamedTuple):
    low: float
    high: float
    inner: list[float]  # the knots that a spline leaves to the data


def find_ranges(
    ask: Ask, selection: Selection, features: dict[Variable, str], moments: dict[str, tuple[float, float]], rows: int
) -> dict[Variable, Range]:
    """To ten digits where they make knots. Otherwise they only bound a plot, and one pass will do."""
    if not features:
        return {}
    plan = Plan.unscaled(selection, tuple(Number(column=name) for name in features.values()), {})

    def count_below(edges: Floats) -> Floats:
        return ask(CountsBelow(plan=plan, thresholds=edges, fills_gaps=False))["counts"]

    splines = [each.shape if each.shape and each.shape.family in ("bs", "ns") else None for each in features]
    counts = np.array([[0, rows, rows]] * len(splines))
    if selection.missing == "mean" or any(each and each.boundary and _knot_count(each) for each in splines):
        counts = count_below(np.array([_limits(each) for each in splines]))
    present = np.maximum(counts[:, 2], 2)
    most = max(map(_knot_count, splines))
    shares = [_shares(_knot_count(each), most, *own) for each, own in zip(splines, counts.tolist(), strict=True)]

    mean, sd = np.array([moments[name] for name in features.values()]).T
    sd = np.where(sd > 0, sd, 1.0) * np.sqrt(rows / present)
    makes_knots = any(each and (_knot_count(each) or each.boundary is None) for each in splines)
    precision, digits = (2e-11, 9) if makes_knots else (0.1, 1)
    found, doubt = quantiles(
        count_below,
        present,
        np.array(shares),
        (mean - 10.1 * sd, mean + 10.2 * sd),  # Cantelli's inequality
        lambda found, doubt: doubt.max(axis=1) <= precision * usual_size(found, doubt, sd),
        cuts=256,
    )
    lines = rounded(found, usual_size(found, doubt, sd), digits)
    return {
        variable: Range(low, high, inner[: _knot_count(spline)])
        for variable, spline, (low, high, *inner) in zip(features, splines, lines, strict=True)
    }


def _knot_count(spline: Shape | None) -> int:
    return spline.inner_knots if spline and spline.knots is None else 0


def _limits(spline: Shape | None) -> tuple[float, float, float]:
    """Thresholds that count the cells below the boundary knots, those not above them, and all that have a value."""
    low, high = spline.boundary if spline and spline.boundary else (-ABOVE_ALL, ABOVE_ALL)
    return low, math.nextafter(high, math.inf), ABOVE_ALL


def _shares(knots: int, most: int, below: float, not_above: float, present: float) -> list[float]:
    """Of the two ends, and then of `most` knots. As in R, knots divide the rows inside the boundary evenly."""
    outer = min(max(OUTER_SHARE, OUTER_ROWS / max(present, 1)), 0.2)
    inside = max(not_above - below - 1, 0)
    places = [below + inside * min(index + 1, knots) / (knots + 1) for index in range(most)]
    return [outer, 1 - outer, *(min(place / max(present - 1, 1), 1.0) for place in places)]


def knots_of(variable: Variable, found: Range, note: Say) -> list[float]:
    shape = variable.shape
    assert shape
    low, high = shape.boundary or (found.low, found.high)
    if shape.knots:  # the boundary makes room for knots that were asked for
        margin = (max(high, shape.knots[-1]) - min(low, shape.knots[0])) / 20
        low = low if low < shape.knots[0] else shape.knots[0] - margin
        high = high if high > shape.knots[-1] else shape.knots[-1] + margin
    if not low < high:
        raise InputError(f"{variable.name} has nearly all its rows at one value. Give Boundary.knots, or use cut().")
    wanted = shape.knots or found.inner
    if len(inner := sorted({each for each in wanted if low < each < high})) < len(wanted):
        note(f"{variable.name} has fewer columns than asked for, because some of its knots fall together.")
    return [low, *inner, high]
