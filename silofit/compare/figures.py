"""The figures of a comparison, each as SVG, PNG and PDF. One by round has a panel for each setting."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import numpy as np

from silofit.compare.comparison import Point, Trial
from silofit_common.files import write_atomically
from silofit_server.report.charts import Line, bars, lines_by_round
from silofit_server.report.rendering import rendered
from silofit_server.report.svg import COLOURS, side_by_side, svg_file

SMALLEST_SHOWN = 1e-12
MOST_SITES_PLOTTED = 12
MOST_PANELS = 36
BAR_COLOURS = {"federated": COLOURS[0], "pooled": "#1c2530", "alone": "#b0b8c1"}
Groups = dict[str, list[Trial]]
ValueOf = Callable[[Point], float | None]


def write_figures(groups: Groups, out: Path) -> None:
    federated = [runs for runs in groups.values() if runs[0].kind == "federated"]
    has_classes = any(point.accuracy is not None for runs in federated for run in runs for point in run.curve[:1])
    by_round: dict[str, tuple[str, ValueOf]] = {
        "loss": ("loss above the pooled fit's, %", lambda point: 100 * max(point.excess_loss, SMALLEST_SHOWN)),
        "coefficients": ("slopes off by, %", lambda point: 100 * max(point.coefficient_error, SMALLEST_SHOWN)),
        "held_out": ("held-out RMSE", lambda point: point.test_rmse),
    }
    if has_classes:  # as the papers draw them
        by_round["loss"] = "training loss", lambda point: point.loss
        by_round["held_out"] = "held-out accuracy", lambda point: point.test_accuracy
        by_round["accuracy"] = "training accuracy", lambda point: point.accuracy
    figures = {name: _panels(federated, *each) for name, each in by_round.items()} | {"error": _errors(groups)}
    for name, figure in figures.items():
        for ending in ("svg", "png", "pdf"):
            (out / f"{name}.{ending}").unlink(missing_ok=True)
        if figure:
            write_atomically(out / f"{name}.svg", svg_file(figure))
            write_atomically(out / f"{name}.png", rendered(figure, "png"))
            write_atomically(out / f"{name}.pdf", rendered(figure, "pdf"))


def _panels(federated: list[list[Trial]], label: str, value_of: ValueOf) -> str | None:
    """A method that does not read one of the conditions, as FedSGD does not read E, stands in each of its panels."""
    methods = list(dict.fromkeys(runs[0].method for runs in federated))
    lines = [(set(runs[0].conditions), line) for runs in federated if (line := _line(runs, value_of, methods))]
    if not lines:
        return None
    found = dict.fromkeys(runs[0].conditions for runs in federated)
    settings = [each for each in found if not any(set(each) < set(other) for other in found)][:MOST_PANELS]
    reach = [value for _, line in lines for value in (min(line.low), max(line.high))]
    last = max(line.rounds[-1] for _, line in lines)
    panels = [
        lines_by_round(
            " ".join(setting) or "Mean and range over the seeds",
            label,
            [line for conditions, line in lines if conditions <= set(setting)],
            reach,
            last,
        )
        for setting in settings
    ]
    return side_by_side(f"{label}, by round", panels)


def _line(runs: list[Trial], value_of: ValueOf, methods: list[str]) -> Line | None:
    """Return the mean and the range over the seeds. A run that stopped early stays at its last value."""
    curves = [[*map(value_of, run.curve)] for run in runs if run.curve]
    if not curves or None in curves[0]:
        return None
    length = max(map(len, curves))
    values = np.array([curve + curve[-1:] * (length - len(curve)) for curve in curves], np.float64)
    place = methods.index(runs[0].method)
    return Line(
        runs[0].method,
        range(1, length + 1),
        values.mean(axis=0).tolist(),
        values.min(axis=0).tolist(),
        values.max(axis=0).tolist(),
        COLOURS[place % len(COLOURS)],
        dashed=(place + place // len(COLOURS)) % 2 == 1,  # so a line that lies on another leaves it to be seen
    )


def _errors(groups: Groups) -> str | None:
    errors = {label: [run.errors for run in runs if run.errors] for label, runs in groups.items()}
    has_classes = any(each.rmse is None for own in errors.values() for each in own)
    found = [
        (label, groups[label][0].kind, fmean(each.rmse or 1 - (each.accuracy or 1) for each in own))
        for label, own in errors.items()
        if own
    ]
    if len(alone := [error for _, kind, error in found if kind == "alone"]) > MOST_SITES_PLOTTED:
        found = [bar for bar in found if bar[1] != "alone"]
        found += [
            (f"{word} site alone", "alone", pick(alone))
            for word, pick in (("best", min), ("median", median), ("worst", max))
        ]
    values = {label: error for label, _, error in found}
    label = "share of the rows in the wrong class" if has_classes else "RMSE"
    return str(
        bars("The error on the rows of all the sites", label, values, [BAR_COLOURS[kind] for _, kind, _ in found])
    )
