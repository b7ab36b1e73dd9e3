"""The figures of a report that judge a fit: its path, the sizes of its effects, and its errors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise

from silofit_common.figures import number
from silofit_common.results.model import ModelFile
from silofit_common.results.sections import CrossValidation, Histogram
from silofit_server.report.svg import CHARACTER, COLOURS, WIDTH, Figure, log_marks, shortened, span


def loss_by_round(losses: Sequence[tuple[int, float]]) -> str:
    return _line_chart("The pooled loss after each round", "round", losses, log_x=False)


def loss_by_penalty(validation: CrossValidation) -> str:
    points = sorted((l1 or l2, loss) for l1, l2, loss in validation.path)
    return _line_chart("Held-out loss against the penalty", "penalty", points, log_x=True)


def _line_chart(title: str, across: str, points: Sequence[tuple[float, float]], log_x: bool) -> str:
    xs, ys = map(list, zip(*points, strict=True))
    log_y = min(ys) > 0 and max(ys) > 20 * min(ys)
    xs = [math.log10(x) for x in xs] if log_x else xs
    ys = [math.log10(y) for y in ys] if log_y else ys
    figure = Figure(title, span(xs, 0.0), span(ys), height=240)
    figure.across(f"{across} (log scale)" if log_x else across, _powers_of_ten(figure.x) if log_x else None)
    figure.up("loss (log scale)" if log_y else "loss", _powers_of_ten(figure.y) if log_y else None)
    figure.line(zip(xs, ys, strict=True), COLOURS[0])
    return str(figure)


def _powers_of_ten(ends: tuple[float, float]) -> dict[float, str]:
    """Return the marks of an axis of logarithms."""
    marks = log_marks(*(end * math.log(10) for end in ends))
    return {place / math.log(10): text for place, text in marks.items()}


def effect_sizes(model: ModelFile) -> str | None:
    """Draw each coefficient times its term's sd, with its interval."""
    rows = {}
    for line in model.coefficient_lines():
        if line.term in model.terms:
            ends = (line.estimate if end is None else end for end in (line.low, line.estimate, line.high))
            rows[line.term] = [end * model.terms[line.term].sd for end in ends]
    if not rows:
        return None
    values = {name: middle for name, (_, middle, _) in rows.items()}
    figure = _rows_figure("The effect of one standard deviation", values, [0.0, *chain(*rows.values())])
    figure.across(f"change in {model.target}" if model.link == "identity" else f"change on the {model.link} scale")
    figure.mark(0)
    for y, (low, middle, high) in enumerate(reversed(rows.values())):
        figure.line([(low, y), (high, y)], COLOURS[0], 1.5)
        figure.dot(middle, y, COLOURS[0])
    return str(figure)


def errors_by_site(model: ModelFile) -> str | None:
    errors = {name: site.metrics.rmse for name, site in model.sites.items() if site.metrics}
    if not errors:
        return None
    figure = _rows_figure("Root mean squared error by site", errors, [0.0, *errors.values()])
    figure.across(f"RMSE, in the units of {model.target}")
    for y, rmse in enumerate(reversed(errors.values())):
        figure.box((0, y - 0.35), (rmse, y + 0.35), COLOURS[0])
    return str(figure)


def _rows_figure(title: str, values: Mapping[str, float], reach: Iterable[float]) -> Figure:
    """Return a figure with a row for each name, from the top down, and its value at the right."""
    left = min(CHARACTER * max(map(len, values)) + 14, 200)
    figure = Figure.of_rows(title, span(reach), len(values), left, right=76)
    for y, (name, value) in enumerate(reversed(list(values.items()))):
        height = figure.at(0, y)[1] + 4
        figure.text(4, height, shortened(name, 28), "start")
        figure.text(WIDTH - 4, height, number(value, 4), "end")
    return figure


def residual_histogram(histogram: Histogram) -> str:
    # The outer bins, which have no end, are drawn as wide as the others and in another colour.
    width = histogram.edges[1] - histogram.edges[0]
    edges = [histogram.edges[0] - width, *histogram.edges, histogram.edges[-1] + width]
    figure = Figure("Residuals", span(edges, 0.0), (0, max(*histogram.counts, 1) * 1.04), height=240)
    figure.across("actual − predicted")
    figure.up("rows")
    for place, ((left, right), count) in enumerate(zip(pairwise(edges), histogram.counts, strict=True)):
        colour = COLOURS[1] if place in (0, len(histogram.counts) - 1) else COLOURS[0]
        figure.box((left + width / 25, 0), (right - width / 25, count), colour)
    return str(figure)
