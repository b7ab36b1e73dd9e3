"""The plan of a private job, from its declared bounds and levels alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Public, Selection
from silofit_common.errors import InputError
from silofit_common.formula.tree import column_named
from silofit_common.formula.values import Coded, coded_of, numbers_of
from silofit_common.limits import LARGEST_MAGNITUDE
from silofit_common.names import as_number, key
from silofit_common.results.terms import FeatureRecord
from silofit_common.seeds import generator
from silofit_common.spec.analyses import Fitting
from silofit_common.statistics.survey import Declaration
from silofit_server.survey.outcomes import with_outcome_levels
from silofit_server.survey.shapes import Shapes, features_of, formula_of
from silofit_server.survey.splines import power_columns, spline_columns
from silofit_server.survey.terms import Layout, plan_terms

POINTS = 2000


@dataclass(frozen=True)
class _Imagined:
    """Rows that span the declared ranges, their corners included. They show what values an expression can take."""

    public: Public

    def __len__(self) -> int:
        return POINTS

    def numbers(self, column: str) -> Floats:
        if bounds := self.public.bounds.get(key(column)):
            shares = np.clip(generator(0, "imagined", key(column)).uniform(-0.3, 1.3, POINTS), 0, 1)
            return np.asarray(bounds[0] * (1 - shares) + bounds[1] * shares)
        if key(column) not in self.public.levels:
            raise InputError(
                f"With --epsilon, column '{column}' must be declared. Add --bounds {column}=LOW:HIGH, or "
                f"--levels {column}=A,B,C."
            )
        coded = self.coded(column)
        if None in (values := [as_number(label) for label in coded.labels]):
            raise InputError(f"Column '{column}' is used as a number, and its --levels are words.")
        return np.array(values, np.float64)[coded.codes]

    def days(self, column: str) -> Floats:
        if key(column) not in self.public.dates:
            raise InputError(
                f"With --epsilon, the date '{column}' needs its range. Add --bounds {column}=1920-01-01:2030-01-01."
            )
        return self.numbers(column)

    def coded(self, column: str) -> Coded:
        if not (levels := self.public.levels.get(key(column))):
            raise InputError(f"With --epsilon, the category '{column}' needs its levels. Add --levels {column}=A,B,C.")
        return Coded(generator(0, "imagined", key(column)).integers(len(levels), size=POINTS), levels)

    def among(self, column: str, values: Sequence[str]) -> Floats:
        if key(column) in self.public.levels:
            return self.coded(column).among(values)
        return np.round(generator(0, "imagined", key(column), *values).random(POINTS))


@dataclass(frozen=True)
class _Cells:
    inputs: _Imagined
    selection: Selection

    def __len__(self) -> int:
        return POINTS

    def numbers(self, column: str) -> Floats:
        return numbers_of(self.selection.trees.get(column, column_named(column)), self.inputs)

    def coded(self, column: str) -> Coded:
        try:
            return coded_of(self.selection.trees.get(column, column_named(column)), self.inputs)
        except OverflowError:
            raise InputError(f"'{column}' has no fixed levels. Use cut().") from None

    def is_level(self, column: str, level: str) -> Floats:
        return self.coded(column).among([level])


class PublicPlan(NamedTuple):
    layout: Layout  # its plan takes each term's range to ±1
    reach: float  # half the target's range, about the plan's offset
    shapes: Shapes


def _span(name: str, values: Floats) -> tuple[float, float]:
    """Return the middle of the range, and half its width."""
    if not len(values := values[np.abs(values) <= LARGEST_MAGNITUDE]):
        raise InputError(f"'{name}' has no value within the --bounds.")
    return float(values.max() + values.min()) / 2, float(np.ptp(values)) / 2 or 1.0


def _declared(selection: Selection) -> tuple[_Cells, dict[str, tuple[str, ...]], dict[str, tuple[float, float]]]:
    """Return rows that span what was declared, each category's levels, and each number's middle and half-range."""
    public = selection.public or Public()
    outcome = selection.outcome
    if outcome and outcome.is_yes_or_no and key(outcome.name) not in public.levels:
        public = public.but(bounds={key(outcome.name): (0.0, 1.0)} | public.bounds)
    cells = _Cells(_Imagined(public), selection)
    levels = {name: tuple(dict.fromkeys(cells.coded(name).labels)) for name in selection.categorical}
    ends = {name: _span(name, cells.numbers(name)) for name in selection.features if name not in selection.categorical}
    return cells, levels, ends


def public_description(selection: Selection) -> Plan:
    cells, levels, ends = _declared(selection)
    for name in ends:
        if key(name) not in cells.inputs.public.bounds:
            raise InputError(f"To describe '{name}' with --epsilon, add --bounds {name}=LOW:HIGH.")
    return Plan.unscaled(selection, (), levels)


def public_plan(analysis: Fitting, selection: Selection, note: Say) -> PublicPlan:
    cells, levels, ends = _declared(selection)
    target = str(selection.target)
    if (tree := selection.trees.get(target)) and tree.op == "event":
        levels[target] = tuple(coded_of(tree.args[0], cells.inputs).labels)
    declared = {"": Declaration(rows=0, held_out=0, dropped=0, missing={}, levels=levels, digest="")}
    selection = with_outcome_levels(analysis, selection, declared)
    shapes = Shapes()
    formula = formula_of(analysis, selection)
    for variable, name in features_of(formula, selection).items():
        if (shape := variable.shape) and shape.boundary:
            shapes.knots[variable.name] = knots = [shape.boundary[0], *(shape.knots or ()), shape.boundary[1]]
            shapes.curves[variable] = spline_columns(variable, name, knots)
        elif shape:
            shapes.curves[variable] = power_columns(variable, name, 0.0, 1.0)
    shapes.features = {n: FeatureRecord(mean=at, low=at - reach, high=at + reach) for n, (at, reach) in ends.items()}
    layout = plan_terms(analysis, selection, declared, note, shapes)
    cells = replace(cells, selection=selection)
    spans = [
        *(_span(term.name, term.values(cells)) for term in layout.plan.terms),
        _span(target, cells.numbers(target)),
    ]
    centre, scale = np.array(spans).T
    if not analysis.model.intercept:
        centre, scale = 0 * centre, scale + np.abs(centre)
    plan = layout.plan.but(
        centre=centre[:-1], scale=scale[:-1], target_centre=centre[-1], intercept=analysis.model.intercept
    )
    if not plan.width:
        raise InputError("No feature is left, and with --no-intercept there is nothing to fit.")
    return PublicPlan(layout._replace(plan=plan), float(scale[-1]), shapes)
