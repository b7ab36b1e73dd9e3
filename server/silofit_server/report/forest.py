"""A forest plot: one coefficient at each site, its meta-analysis, and the pooled fit without each site."""

import math

from silofit_common.figures import exp, number
from silofit_common.results.model import ModelFile
from silofit_server.report.svg import CHARACTER, COLOURS, WIDTH, Figure, shortened, span, ticks

ROW = 19
Z = 1.959963984540054


def forest(model: ModelFile, term: str) -> str:
    found = model.heterogeneity[term]
    ratio = model.loss.ratio
    pooled = next(row for row in model.coefficient_lines() if row.term == term)
    lines = {site: (value - Z * error, value, value + Z * error) for site, (value, error) in found.sites.items()}
    meta = found.line(term)
    totals = {
        "Meta-analysis": (meta.low or meta.estimate, meta.estimate, meta.high or meta.estimate),
        "Pooled rows": (pooled.low or pooled.estimate, pooled.estimate, pooled.high or pooled.estimate),
    }
    rows = [*lines.items(), *totals.items()]
    figure = Figure(
        f"{term}: τ² = {number(found.tau2, 3)}, I² = {found.i2:.0%}, Q = {number(found.q, 3)}",
        span(end for _, ends in rows for end in ends),
        (-0.7, len(rows) - 0.3),
        height=ROW * len(rows) + 96,
        left=min(CHARACTER * max(len(name) for name, _ in rows) + 14, 150),
        right=170,
        top=42,
    )
    figure.text(4, 33, "Orange marks the pooled fit with that site left out.", "start", 'font-size="11" fill="#56626f"')
    shown = exp if ratio else float
    figure.across(
        f"{ratio} (log scale)" if ratio else "coefficient", {x: number(shown(x), 3) for x in ticks(*figure.x, 4)}
    )
    if figure.x[0] < 0 < figure.x[1]:
        figure.line([(0, figure.y[0]), (0, figure.y[1])], COLOURS[-1], 1, dashed=True)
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
        figure.text(
            WIDTH - 4, height, "{} ({} to {})".format(*(number(shown(v), 3) for v in (value, low, high))), "end"
        )
    return str(figure)
