"""What a formula's transforms need from the pooled rows: means, sds, knots and orthogonal polynomials."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Curve, Number
from silofit_common.errors import InputError
from silofit_common.formula.formula import Formula
from silofit_common.formula.tree import applied, constant
from silofit_common.formula.variables import Shape, Variable
from silofit_common.maths.triangles import symmetric
from silofit_common.names import key
from silofit_common.results.terms import FeatureRecord
from silofit_common.spec.analyses import Fitting
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import CountsBelow
from silofit_server.federation.totals import Ask
from silofit_server.survey.moments import pooled_moments, quantiles, rounded, usual_size
from silofit_server.survey.splines import orthonormal_mix, power_columns, spline_columns

# A boundary knot leaves out this share of the rows, or this many. An extreme would be one person's value.
OUTER_SHARE = 0.01
OUTER_ROWS = 5
ABOVE_ALL = 1e200


@dataclass
class Shapes:
    curves: dict[Variable, list[Curve]] = field(default_factory=dict)
    knots: dict[str, list[float]] = field(default_factory=dict)
    features: dict[str, FeatureRecord] = field(default_factory=dict)


def formula_of(analysis: Fitting, selection: Selection) -> Formula:
    """Return the analysis's formula, with the terms that this selection has the features for."""
    reserved = analysis.reserved_columns
    formula = analysis.model.formula.with_dot(
        name for name in selection.features if name not in selection.trees and key(name) not in reserved
    )
    known = set(map(key, selection.features))
    terms = (term for term in formula.terms if all(key(formula.feature_of(each)) in known for each in term))
    return replace(formula, terms=tuple(terms))


def features_of(formula: Formula, selection: Selection) -> dict[Variable, str]:
    names = {key(name): name for name in selection.features}
    return {each: names[key(formula.feature_of(each))] for each in formula.variables}


def _drawn(formula: Formula, selection: Selection) -> list[str]:
    """Return the numbers behind curves and interactions."""
    names = features_of(formula, selection)
    found = (names[each] for term in formula.terms for each in term if each.shape or len(term) > 1)
    return [name for name in dict.fromkeys(found) if name not in selection.categorical]


def shape_requests(analysis: Fitting, plan: Plan) -> list[Request]:
    formula = formula_of(analysis, plan.selection)
    if not _drawn(formula, plan.selection):
        return []
    orthogonal = any(each.shape and each.shape.family == "poly" for each in formula.variables)
    counts = CountsBelow(plan=plan, thresholds=np.zeros((0, 1)))
    return [counts, Gram(plan=plan)] if orthogonal else [counts]


def find_shapes(analysis: Fitting, ask: Ask, selection: Selection, rows: int, note: Say) -> tuple[Selection, Shapes]:
    """Return the shapes, and the selection with the constants of each `scale` in its trees."""
    formula = formula_of(analysis, selection)
    names = features_of(formula, selection)
    drawn = _drawn(formula, selection)
    shapes = Shapes()
    scaled = {names[each]: each.scale for each in names if each.scale}
    scaled |= {selection.target: formula.response.scale} if formula.response.scale and selection.target else {}
    if not (drawn or scaled):
        return selection, shapes
    numbers = list(dict.fromkeys([*drawn, *(name for name in scaled if name != selection.target)]))
    plan = Plan.unscaled(selection, tuple(Number(column=name) for name in numbers), {})
    mean, sd, *_ = pooled_moments(ask, plan, rows)
    moments = dict(zip([*numbers, selection.target], zip(mean.tolist(), sd.tolist(), strict=True), strict=True))
    for name in (*scaled, *(names[each] for each in names if each.shape)):
        if not moments[name][1]:
            raise InputError(f"'{name}' is constant, so it cannot be scaled or make a curve. Leave it out.")
    placed = {each: name for each, name in names.items() if name in drawn}
    ranges = find_ranges(ask, selection, placed, {name: moments[name] for name in drawn}, rows)
    for variable, name in names.items():
        if (shape := variable.shape) is None:
            continue
        if shape.family in ("bs", "ns"):
            shapes.knots[variable.name] = knots = knots_of(variable, ranges[variable], note)
            shapes.curves[variable] = spline_columns(variable, name, knots)
        elif shape.family == "raw":
            shapes.curves[variable] = power_columns(variable, name, 0.0, 1.0)
        else:
            powers = Plan.unscaled(selection, tuple(power_columns(variable, name, *moments[name])), {})
            mix = orthonormal_mix(variable, symmetric(ask(Gram(plan=powers, weighted=False))["gram"][0]))
            shapes.curves[variable] = power_columns(variable, name, *moments[name], mix)
    trees = dict(selection.trees)
    moves = dict[str, tuple[float, float]]()
    for name, (centres, divides) in scaled.items():  # R divides by the root mean square about the centre, with n − 1
        centre = moments[name][0] * centres
        size = (
            math.hypot(moments[name][1], moments[name][0] - centre) * math.sqrt(rows / (rows - 1)) if divides else 1.0
        )
        trees[name] = applied("/", applied("-", trees[name], constant(centre)), constant(size))
        moves[name] = (centre, size)
    for variable, name in placed.items():
        (average, spread) = moments[name]
        (centre, size) = moves.get(name, (0.0, 1.0))
        ends = (0.0, 1.0) if is_binary(average, spread) else ranges[variable][:2]
        average, low, high = ((each - centre) / size for each in (average, *ends))
        shapes.features[name] = FeatureRecord(mean=average, low=low, high=high)
    return selection.but(derived=tuple(trees.items())), shapes


class Range(NamedTuple):
    low: float
    high: float
    inner: list[float]  # the knots that a spline leaves to the data


def find_ranges(
    ask: Ask, selection: Selection, features: dict[Variable, str], moments: dict[str, tuple[float, float]], rows: int
) -> dict[Variable, Range]:
    """Find each number's range: to ten digits where it makes knots, and in one pass where it only bounds a plot."""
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
    """Return thresholds that count the cells below the boundary knots, those not above them, and all with a value."""
    low, high = spline.boundary if spline and spline.boundary else (-ABOVE_ALL, ABOVE_ALL)
    return low, math.nextafter(high, math.inf), ABOVE_ALL


def _shares(knots: int, most: int, below: float, not_above: float, present: float) -> list[float]:
    """Return the shares of the two ends, and then of `most` knots. As in R, those divide the rows inside evenly."""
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
