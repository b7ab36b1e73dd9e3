"""Forest plots: estimates with their intervals, one below the other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from silofit_common.figures import number
from silofit_common.results.estimates import Coefficient
from silofit_common.results.model import ModelFile
from silofit_server.report.model_tables import estimate_text
from silofit_server.report.paper import label_of
from silofit_server.report.svg import CHARACTER, COLOURS, WIDTH, Figure, log_marks, shortened, span

Z = 1.959963984540054


def forest(model: ModelFile, term: str) -> str:
    """Draw one coefficient at each site, its meta-analysis, and the pooled fit without each site."""
    found = model.heterogeneity[term]
    ratio = model.ratio
    pooled = next(row for row in model.coefficient_lines() if row.term == term)
    lines = {site: (value - Z * error, value, value + Z * error) for site, (value, error) in found.sites.items()}
    meta = found.line(term)
    level = model.terms[term].level if term in model.terms else None
    label = f"{label_of(model, model.terms[term].column)} = {level}" if level else label_of(model, term)
    totals = {
        "Meta-analysis": (meta.low or meta.estimate, meta.estimate, meta.high or meta.estimate),
        "Pooled rows": (pooled.low or pooled.estimate, pooled.estimate, pooled.high or pooled.estimate),
    }
    rows = [*lines.items(), *totals.items()]
    title = f"{label}: τ² = {number(found.tau2, 3)}, I² = {found.i2:.0%}, Q = {number(found.q, 3)}"
    left = min(CHARACTER * max(len(name) for name, _ in rows) + 14, 150)
    figure = Figure.of_rows(title, span(end for _, ends in rows for end in ends), len(rows), left, right=170)
    figure.top += 8  # room for the remark
    figure.height += 10
    figure.text(4, 33, "Orange marks the pooled fit with that site left out.", "start", 'font-size="11" fill="#56626f"')
    figure.across(f"{ratio} (log scale)" if ratio else "coefficient", log_marks(*figure.x) if ratio else None)
    if figure.x[0] < 0 < figure.x[1]:
        figure.mark(0)
    heaviest = max((1 / (error**2 + found.tau2) for _, error in found.sites.values()), default=1.0)
    for index, (name, (low, value, high)) in enumerate(rows):
        y = len(rows) - 1 - index
        if index < len(lines):
            figure.line([(low, y), (high, y)], COLOURS[0], 1.5)
            figure.dot(
                value, y, COLOURS[0], 1.5 + 3.5 * (1 / (found.sites[name][1] ** 2 + found.tau2) / heaviest) ** 0.5
            )
            figure.line([(found.without.get(name, math.nan), y + side) for side in (-0.35, 0.35)], COLOURS[1])
        else:
            figure.area([(low, y), (value, y + 0.35), (high, y), (value, y - 0.35)], COLOURS[-1], 1.0)
        height = figure.at(0, y)[1] + 4
        figure.text(4, height, shortened(name, 21), "start")
        figure.text(WIDTH - 4, height, estimate_text(model, Coefficient(name, value, low=low, high=high)), "end")
    return str(figure)


class ForestRow(NamedTuple):
    label: str
    text: str  # at the right
    line: Coefficient | None = None  # on the scale of the axis
    is_total: bool = False


def forest_of(title: str, rows: Sequence[ForestRow], axis: str, mark: float | None, is_log: bool = False) -> str:
    """Draw these rows, with a dashed line at `mark`."""
    ends = [end for row in rows if row.line for end in (row.line.low, row.line.estimate, row.line.high, mark)]
    left = min(CHARACTER * max(len(row.label) for row in rows) + 14, 190)
    right = CHARACTER * max(len(row.text) for row in rows) + 10
    figure = Figure.of_rows(title, span(end for end in ends if end is not None), len(rows), left, right)
    figure.across(f"{axis} (log scale)" if is_log else axis, log_marks(*figure.x) if is_log else None, most=5)
    if mark is not None:
        figure.mark(mark)
    for y, (label, text, line, is_total) in enumerate(reversed(rows)):
        height = figure.at(0, y)[1] + 4
        indent = 10 * label.startswith(" ")
        figure.text(4 + indent, height, shortened(label.strip(), 27), "start", 'font-weight="bold"' * is_total)
        figure.text(WIDTH - 4, height, text, "end")
        if line is None:
            continue
        colour = COLOURS[-1] if is_total else COLOURS[0]
        if line.low is not None and line.high is not None:
            figure.line([(line.low, y), (line.high, y)], colour, 1.5)
        figure.dot(line.estimate, y, colour)
    return str(figure)
