"""A comparison as a table, a CSV file and two plots."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import matplotlib
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from silofit.study.comparison import IGNORED_BY, Result
from silofit_common.files import csv_bytes, write_atomically
from silofit_server.report.summary import table_text
from silofit_server.report.wording import number

CSV_NAME = "results.csv"
OPTIONS = ("strategy", "loss", "fraction", "local_epochs", "batch_size", "mu", "lr", "rounds", "l1", "l2")
SMALLEST_SHOWN = 1e-12
MOST_SITES_PLOTTED = 12
COLOURS = {"federated": "#1f66b0", "pooled": "#1c2530", "alone": "#b0b8c1"}
Groups = dict[str, list[Result]]


def write_results(results: Sequence[Result], out: Path) -> str:
    """Returns the table."""
    groups: Groups = {}
    for result in results:
        groups.setdefault(result.label, []).append(result)
    table = _table(groups)
    heading = [
        "setting",
        "kind",
        "seed",
        *OPTIONS,
        "stragglers",
        "status",
        "rmse",
        "mae",
        "test_rmse",
        "excess_loss",
        "coefficient_error",
        "exchanges",
    ]
    write_atomically(out / CSV_NAME, csv_bytes([heading, *map(_csv_row, results)]))
    write_atomically(out / "table.txt", f"{table}\n".encode())
    with (
        matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _plot_losses(groups).savefig(out / "loss.png", dpi=120)
        _plot_errors(groups).savefig(out / "error.png", dpi=120)
    return table


def _csv_row(result: Result) -> list[object]:
    federated, errors = result.kind == "federated", result.errors
    ignored = IGNORED_BY.get(result.job.strategy, ()) if federated else ("strategy", *IGNORED_BY["exact"])
    options = [None if name in ignored else getattr(result.job, name) for name in OPTIONS]
    status = "ok" if errors else "diverged" if federated else "no fit"
    figures = (errors.rmse, errors.mae, errors.test_rmse) if errors else (None,) * 3
    return [
        result.label,
        result.kind,
        result.seed,
        *options,
        result.stragglers,
        status,
        *figures,
        result.excess_loss,
        result.coefficient_error,
        result.exchanges,
    ]


def _middle(runs: Sequence[Result], figure: Callable[[Result], float | None]) -> float | None:
    values = [value for run in runs if (value := figure(run)) is not None]
    return median(values) if values else None


def _rmse(result: Result) -> float | None:
    return result.errors.rmse if result.errors else None


def _percent(share: float | None) -> str:
    return "" if share is None else "0%" if abs(share) < SMALLEST_SHOWN else f"{number(100 * share, 3)}%"


def _table(groups: Groups) -> str:
    headings = ["setting", "RMSE", "MAE", "held-out RMSE", "loss above pooled", "slopes off by", "exchanges", "remark"]
    lines = []
    for label, runs in groups.items():
        failed = sum(run.errors is None for run in runs)
        remark = "" if not failed else f"{failed} of {len(runs)} diverged" if runs[0].kind == "federated" else "no fit"
        errors = (_rmse, lambda r: r.errors and r.errors.mae, lambda r: r.errors and r.errors.test_rmse)
        shares = (_percent(_middle(runs, each)) for each in (lambda r: r.excess_loss, lambda r: r.coefficient_error))
        lines.append(
            [
                label,
                *(number(_middle(runs, each)) for each in errors),
                *shares,
                number(_middle(runs, lambda r: r.exchanges)),
                remark,
            ]
        )
    used = [index for index in range(len(headings)) if any(line[index] for line in lines)]
    table = table_text([headings[i] for i in used], [[line[i] for i in used] for line in lines])
    return f"{table}\n\nMedians over the seeds. Every model is judged on the rows of all the sites."


def _plot_losses(groups: Groups) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    curves = {label: [run.curve for run in runs if run.curve] for label, runs in groups.items()}
    for index, (label, runs) in enumerate(item for item in curves.items() if item[1]):
        length = max(map(len, runs))
        values = np.maximum([run + run[-1:] * (length - len(run)) for run in runs], SMALLEST_SHOWN)
        rounds, style = np.arange(1, length + 1), ("-", "-", "--", "-.", ":")[(index + index // 10) % 5]
        [drawn] = axes.plot(rounds, np.median(values, axis=0), "o" if length == 1 else style, label=label)
        axes.fill_between(
            rounds, values.min(axis=0), values.max(axis=0), color=drawn.get_color(), alpha=0.15, linewidth=0
        )
    axes.set(xlabel="round", ylabel="loss above the pooled fit's, as a share of it", yscale="log")
    axes.set_title(
        f"Median and range over the seeds; values below {SMALLEST_SHOWN:g} are drawn there", fontsize=9, loc="left"
    )
    axes.grid(alpha=0.25)
    _plain_ticks(axes.yaxis)
    if axes.lines:
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def _plot_errors(groups: Groups) -> Figure:
    bars = [(label, runs[0].kind, rmse) for label, runs in groups.items() if (rmse := _middle(runs, _rmse)) is not None]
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
    """A log axis labels itself with formulas, and those are switched off so that names stay text."""
    axis.set_major_formatter("{x:g}")
    low, high = axis.get_view_interval()
    axis.set_minor_formatter("{x:g}" if high < 10 * low else "")
