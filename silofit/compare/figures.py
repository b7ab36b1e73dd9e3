"""The figures of a comparison, each as PNG, SVG and PDF."""

import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import matplotlib
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from silofit.compare.comparison import Point, Trial
from silofit_common.figures import number

SMALLEST_SHOWN = 1e-12
MOST_SITES_PLOTTED = 12
COLOURS = {"federated": "#1f66b0", "pooled": "#1c2530", "alone": "#b0b8c1"}
Groups = dict[str, list[Trial]]


def write_figures(groups: Groups, out: Path) -> None:
    with (
        matplotlib.rc_context(
            {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "pdf.fonttype": 42}
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = {
            "loss": _plot_rounds(
                groups, lambda point: point.excess_loss, "loss above the pooled fit's, as a share of it"
            ),
            "coefficients": _plot_rounds(
                groups, lambda point: point.coefficient_error, "distance from the pooled slopes, as a share of them"
            ),
            "error": _plot_errors(groups),
        }
        for name, figure in figures.items():
            for ending in ("png", "svg", "pdf"):
                figure.savefig(out / f"{name}.{ending}", dpi=120)


def _plot_rounds(groups: Groups, value_of: Callable[[Point], float], name: str) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    curves = {label: [[*map(value_of, run.curve)] for run in runs if run.curve] for label, runs in groups.items()}
    for index, (label, runs) in enumerate(item for item in curves.items() if item[1]):
        length = max(map(len, runs))
        values = np.maximum([run + run[-1:] * (length - len(run)) for run in runs], SMALLEST_SHOWN)
        rounds = np.arange(1, length + 1)
        style = ("-", "-", "--", "-.", ":")[(index + index // 10) % 5]
        [drawn] = axes.plot(rounds, values.mean(axis=0), "o" if length == 1 else style, label=label)
        axes.fill_between(
            rounds, values.min(axis=0), values.max(axis=0), color=drawn.get_color(), alpha=0.15, linewidth=0
        )
    axes.set(xlabel="round", ylabel=name, yscale="log")
    floor = f"; values below {SMALLEST_SHOWN:g} are drawn there" * bool(axes.get_ylim()[0] <= SMALLEST_SHOWN)
    axes.set_title(f"Mean and range over the seeds{floor}", fontsize=9, loc="left")
    axes.grid(alpha=0.25)
    _plain_ticks(axes.yaxis)
    if axes.lines:
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def _plot_errors(groups: Groups) -> Figure:
    errors = {label: [run.errors.rmse for run in runs if run.errors] for label, runs in groups.items()}
    bars = [(label, groups[label][0].kind, fmean(each)) for label, each in errors.items() if each]
    if len(alone := [rmse for _, kind, rmse in bars if kind == "alone"]) > MOST_SITES_PLOTTED:
        bars = [bar for bar in bars if bar[1] != "alone"]
        bars += [
            (f"{word} site alone", "alone", pick(alone))
            for word, pick in (("best", min), ("median", median), ("worst", max))
        ]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    widths = [rmse for _, _, rmse in bars]
    drawn = axes.barh(range(len(bars)), widths, color=[COLOURS[kind] for _, kind, _ in bars])
    axes.bar_label(drawn, [number(width, 4) for width in widths], padding=3, fontsize=9)
    axes.set_yticks(range(len(bars)), [textwrap.shorten(label, 60, placeholder="…") for label, _, _ in bars])
    axes.invert_yaxis()
    axes.set(
        xlabel="RMSE on the rows of all the sites", xscale="log" if max(widths) > 20 * min(widths) > 0 else "linear"
    )
    axes.margins(x=0.12)
    _plain_ticks(axes.xaxis)
    return figure


def _plain_ticks(axis: Axis) -> None:
    """Label a log axis with plain numbers, since formulas are switched off so that names stay text."""
    axis.set_major_formatter("{x:g}")
    low, high = axis.get_view_interval()
    axis.set_minor_formatter("{x:g}" if high < 10 * low else "")
