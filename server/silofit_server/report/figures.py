"""A model's figures: curves and interactions with their bands, forest plots, and a calibration plot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import INTERCEPT
from silofit_common.design.selection import OFFSET
from silofit_common.errors import InputError
from silofit_common.figures import number
from silofit_common.results.fitted import interval, predict, why_no_intervals
from silofit_common.results.model import ModelFile
from silofit_common.results.stored_design import design_at
from silofit_common.results.terms import term_of
from silofit_server.report.forest import forest
from silofit_server.report.model_tables import outcome_in_words
from silofit_server.report.paper import label_of
from silofit_server.report.svg import CHARACTER, COLOURS, WIDTH, Figure, shortened, span

MOST_FIGURES = 12
POINTS = 80
MOST_LEVELS = 12


def figures_of(model: ModelFile) -> dict[str, str]:
    """Return the model's figures as SVG text, by file name."""
    drawn = (_effect(model, *each) for each in _drawn(model)[:MOST_FIGURES])
    found = {f"effect-{number}.svg": each for number, each in enumerate(filter(None, drawn), 1)}
    slopes = [name for name in model.heterogeneity if name != INTERCEPT] or list(model.heterogeneity)
    found |= {f"forest-{number}.svg": forest(model, name) for number, name in enumerate(slopes[:MOST_FIGURES], 1)}
    return found | (
        {"calibration.svg": calibration_figure(model.glm.calibration)} if model.glm and model.glm.calibration else {}
    )


def _drawn(model: ModelFile) -> list[tuple[str, str | None]]:
    """Return the feature along each figure, and the one that has a line for each of its values."""
    pairs: dict[tuple[str, str | None], None] = {}
    for record in (each for each in model.terms.values() if each.built):
        features = dict.fromkeys(column for column, _ in term_of(record).reads)
        along, *others = sorted(features, key=lambda name: len(_values(model, name, POINTS)) < POINTS)
        pairs |= dict.fromkeys((along, by) for by in [*others, None][: len(others) or 1])
    crossed = {along for along, by in pairs if by}
    return [(along, by) for along, by in pairs if by or along not in crossed]


def _values(model: ModelFile, feature: str, points: int) -> list[Any]:
    if feature in model.levels:
        return model.levels[feature][: min(MOST_LEVELS, max(points, len(COLOURS)))]
    low = (ends := model.features[feature]).low
    mean = ends.mean
    high = ends.high
    if (low, high) == (0, 1):
        return [0.0, 1.0]
    return (
        np.linspace(low, high, points).tolist()
        if points > 3
        else [float(f"{v:.3g}") for v in ((low + mean) / 2, mean, (mean + high) / 2)]
    )


def _reference_of(model: ModelFile, along: str, by: str | None) -> dict[str, Any]:
    """Return where the figure is 1, for a model that gives only ratios. A number is at its mean, rounded."""
    if not model.gives_only_ratios:
        return {}

    def usual(feature: str) -> float | str:
        if feature in model.levels:
            return model.reference_levels[feature]
        ends = model.features[feature]
        if (ends.low, ends.high) == (0, 1):
            return 0.0
        return round(ends.mean, 1 - math.floor(math.log10(ends.high - ends.low or 1.0)))

    return {feature: usual(feature) for feature in filter(None, (along, by))}


def _origin(model: ModelFile) -> Floats:
    """Return the row of the design whose ratio is 1."""
    return np.append(model.term_means, [0.0] * (OFFSET in model.derived))


def _with_limits(model: ModelFile, design: Floats) -> tuple[Floats, Floats, Floats]:
    fitted = predict(model, design, None)
    return fitted, *((fitted, fitted) if why_no_intervals(model) else interval(model, design, 0.95, None, "confidence"))


def _effect(model: ModelFile, along: str, by: str | None) -> str | None:
    xs = _values(model, along, POINTS)
    groups = _values(model, by, 3) if by else [""]
    try:
        values = {along: xs * len(groups)} | ({by: [g for g in groups for _ in xs]} if by else {})
        design = design_at(model, values, holds_the_rest=True)
        at = _reference_of(model, along, by)
        reference = design_at(model, {name: [value] for name, value in at.items()}, holds_the_rest=True) if at else None
    except InputError:  # another feature mixes this column with one that has no usual value
        return None
    fitted, *ends = _with_limits(model, design if reference is None else design - reference + _origin(model))
    lines = {}
    for value, middle, low, high in zip(groups, *np.reshape([fitted, *ends], (3, len(groups), -1)), strict=True):
        lines[f"{label_of(model, by or '')} = {value if isinstance(value, str) else number(value, 3)}"] = (
            low.tolist(),
            middle.tolist(),
            high.tolist(),
        )
    as_curve = len(xs) == POINTS
    places = xs if as_curve else list(range(len(xs)))
    figure = Figure(
        f"{outcome_in_words(model)} by {label_of(model, along)}" + (f" and {label_of(model, by)}" if by else ""),
        span(places, 0.0) if as_curve else (-0.5, len(xs) - 0.5),
        span(value for each in lines.values() for part in each for value in part),
        right=min(CHARACTER * max(map(len, lines)) + 30, 190) if by else 16,
        top=48,
    )
    named = (
        f"{label_of(model, name)} = {each if isinstance(each, str) else number(each)}" for name, each in at.items()
    )
    remark = (
        f"Against {', '.join(named)}" if at else "With other numbers at their means, and categories at their references"
    )
    remark += "" if why_no_intervals(model) else ". 95% limits"
    figure.text(4, 33, shortened(f"{remark}.", 100), "start", f'font-size="11" fill="{COLOURS[-1]}"')
    if at:
        figure.line([(figure.x[0], 1.0), (figure.x[1], 1.0)], COLOURS[-1], 1, dashed=True)
    room = int(380 / CHARACTER / len(xs)) + 1
    figure.across(
        label_of(model, along),
        None if as_curve else {p: shortened(x if isinstance(x, str) else number(x), room) for p, x in enumerate(xs)},
    )
    figure.up(str(model.ratio) if at else model.fitted_value)
    for index, ((label, (low_, middle_, high_)), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        if as_curve:
            figure.area([*zip(places, low_, strict=True), *zip(places[::-1], high_[::-1], strict=True)], colour)
            figure.line(zip(places, middle_, strict=True), colour)
        for place, *own_ends, centre in () if as_curve else zip(places, low_, high_, middle_, strict=True):
            place += 0.1 * (index - (len(lines) - 1) / 2)
            figure.line([(place, end) for end in own_ends], colour)
            figure.dot(place, centre, colour)
        if by:
            figure.text(
                WIDTH - figure.right + 10,
                figure.top + 12 + 18 * index,
                shortened(label, 26),
                "start",
                f'fill="{colour}"',
            )
    return str(figure)


def calibration_figure(tenths: Sequence[tuple[float, float, int]]) -> str:
    ends = span([0.0, *(share for each in tenths for share in each[:2])])
    figure = Figure("Calibration, smoothed", ends, ends)
    figure.across("predicted probability")
    figure.up("observed share, smoothed")
    figure.line([(ends[0], ends[0]), (ends[1], ends[1])], COLOURS[-1], 1, dashed=True)
    figure.line([(fitted, observed) for fitted, observed, _ in tenths], COLOURS[0])
    return str(figure)
