"""The figures of a report that judge a fit: its path, the sizes of its effects, and its errors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from silofit_common.figures import number
from silofit_common.results.model import ModelFile
from silofit_common.results.sections import CrossValidation, Histogram
from silofit_server.report.svg import CHARACTER, COLOURS, ROW, WIDTH, Figure, log_marks, shortened, span, ticks


def loss_by_round(losses: Sequence[tuple[int, float]], of_the_picked: Sequence[tuple[int, float]] = ()) -> str:
    """Draw the pooled loss, and behind it that of each round's own sites if the pooled one is not known throughout."""
    if not of_the_picked:
        return _line_chart("The pooled loss after each round", "round", losses, log_x=False)
    picked, pooled = (list(zip(*each, strict=True)) for each in (of_the_picked, losses))
    lines = [
        Line("the picked sites, before the round", picked[0], picked[1], colour=COLOURS[-1], width=1),
        Line("all the sites, after the round", pooled[0], pooled[1]),
    ]
    return str(lines_by_round("The loss by round", "loss", lines, [loss for _, loss in (*losses, *of_the_picked)]))


class Line(NamedTuple):
    words: str
    rounds: Sequence[float]
    values: Sequence[float]
    low: Sequence[float] = ()  # of a band about it
    high: Sequence[float] = ()
    colour: str = COLOURS[0]
    width: float = 2
    dashed: bool = False


def lines_by_round(title: str, label: str, lines: Sequence[Line], reach: Sequence[float], last: float = 0) -> Figure:
    """Return a figure of these lines. Its axis holds the values in `reach`, as logarithms if they range widely."""
    is_log = min(reach) > 0 and max(reach) > 20 * min(reach)

    def up(values: Iterable[float]) -> list[float]:
        return [math.log10(max(each, 1e-300)) if is_log else each for each in values]

    last = max([last, 2, *(line.rounds[-1] for line in lines)])
    room = ROW * math.ceil(len(lines) / 2) + 6
    figure = Figure(title, (0, last * 1.01), span(up(reach)), height=300 + room, below=room)
    figure.across("round", {each: f"{each:g}" for each in ticks(0, last) if each % 1 == 0})
    figure.up(label + " (log scale)" * is_log, _powers_of_ten(figure.y) if is_log else None)
    for line in lines:
        if line.low:
            edge = zip([*line.rounds, *line.rounds[::-1]], up([*line.low, *line.high[::-1]]), strict=True)
            figure.area(edge, line.colour)
        figure.line(zip(line.rounds, up(line.values), strict=True), line.colour, line.width, line.dashed)
        if len(line.rounds) == 1:
            figure.dot(line.rounds[0], up(line.values)[0], line.colour)
    figure.key([(line.words, line.colour, line.dashed) for line in lines])
    return figure


def bars(title: str, label: str, values: Mapping[str, float], colours: Sequence[str]) -> Figure:
    figure = _rows_figure(title, values, [0.0, *values.values()], most_left=260)
    figure.across(label, most=4)
    for y, (value, colour) in enumerate(reversed(list(zip(values.values(), colours, strict=True)))):
        figure.box((0, y - 0.35), (value, y + 0.35), colour)
    return figure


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
    label = f"RMSE, in the units of {model.target}"
    return str(bars("Root mean squared error by site", label, errors, [COLOURS[0]] * len(errors)))


def _rows_figure(title: str, values: Mapping[str, float], reach: Iterable[float], most_left: float = 200) -> Figure:
    """Return a figure with a row for each name, from the top down, and its value at the right."""
    left = min(CHARACTER * max(map(len, values)) + 14, most_left)
    figure = Figure.of_rows(title, span(reach), len(values), left, right=76)
    for y, (name, value) in enumerate(reversed(list(values.items()))):
        height = figure.at(0, y)[1] + 4
        figure.text(4, height, shortened(name, int((most_left - 14) / CHARACTER)), "start")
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
