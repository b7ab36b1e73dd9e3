"""A comparison as a table and as CSV files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev

from silofit.compare.baselines import as_exact
from silofit.compare.comparison import Cost, Point, Trial
from silofit.compare.figures import SMALLEST_SHOWN, Groups, write_figures
from silofit_common.figures import number
from silofit_common.files import csv_bytes, write_atomically
from silofit_common.text_table import TextTable

CSV_NAME = "results.csv"
OPTIONS = ("strategy", "loss", "fraction", "local_epochs", "batch_size", "mu", "lr", "rounds", "l1", "l2")
LATER_OPTIONS = ("server_lr", "momentum", "aggregate", "sampling", "local", "availability")
Figure = Callable[[Trial], float | None]


def write_results(results: Sequence[Trial], out: Path) -> str:
    """Write the CSV files, the figures and the table, and return the table."""
    groups: Groups = {}
    for result in results:
        groups.setdefault(result.label, []).append(result)
    rows = [_csv_row(result) for result in results]
    table = _table(groups)
    write_atomically(out / CSV_NAME, csv_bytes([list(rows[0]), *(list(row.values()) for row in rows)]))
    heading = (
        "setting",
        "seed",
        "round",
        "excess_loss",
        "coefficient_error",
        "truth_error",
        *Cost._fields,
        *Point._fields[4:],
    )
    rounds = (
        (r.label, r.job.options.seed, n, *point[:3], *point.cost, *point[4:])
        for r in results
        for n, point in enumerate(r.curve, 1)
    )
    write_atomically(out / "rounds.csv", csv_bytes([heading, *rounds]))
    write_atomically(out / "table.txt", f"{table}\n".encode())
    write_figures(groups, out)
    return table


def _csv_row(result: Trial) -> dict[str, object]:
    federated = result.kind == "federated"
    errors = result.errors
    job = result.job
    unused = (job if federated else as_exact(job)).unused
    options = {name: None if name in unused else getattr(job.options, name) for name in (*OPTIONS, *LATER_OPTIONS)}
    return {
        "setting": result.label,
        "kind": result.kind,
        "seed": job.options.seed,
        **{name: options[name] for name in OPTIONS} | {"strategy": result.method.partition(" ")[0]},
        "stragglers": result.stragglers,
        "status": "ok" if errors else "diverged" if federated else "no fit",
        **{name: getattr(errors, name, None) for name in ("rmse", "mae", "test_rmse")},
        "excess_loss": result.excess_loss,
        "coefficient_error": result.coefficient_error,
        **{name: getattr(result.cost, name, None) for name in Cost._fields},
        "truth_error": result.truth_error,
        **{name: options[name] for name in LATER_OPTIONS},
        "rounds_to_target": result.rounds_to_target,
        "rounds_run": len(result.curve) or None,
        **{name: getattr(errors, name, None) for name in ("accuracy", "test_accuracy")},
    }


def _spread(runs: Sequence[Trial], figure: Figure, digits: int, factor: float = 1.0, unit: str = "") -> str:
    if not (
        values := [0.0 if abs(v) < SMALLEST_SHOWN else factor * v for run in runs if (v := figure(run)) is not None]
    ):
        return ""
    sd = stdev(values) if len(values) > 1 else 0.0
    return number(fmean(values), digits) + unit + f" ± {number(sd, 2)}" * (sd > 1e-9 * abs(fmean(values)))


def _missed_its_target(run: Trial) -> bool:
    return bool(run.curve) and run.job.options.target_loss is not None and run.rounds_to_target is None


def _table(groups: Groups) -> str:
    columns: dict[str, tuple[Figure, int, float, str]] = {
        "RMSE": (lambda r: r.errors.rmse if r.errors else None, 5, 1, ""),
        "MAE": (lambda r: r.errors.mae if r.errors else None, 5, 1, ""),
        "held-out RMSE": (lambda r: r.errors.test_rmse if r.errors else None, 5, 1, ""),
        "accuracy": (lambda r: r.errors.accuracy if r.errors else None, 3, 100, "%"),
        "held-out accuracy": (lambda r: r.errors.test_accuracy if r.errors else None, 3, 100, "%"),
        "rounds_to_target": (lambda r: r.rounds_to_target, 4, 1, ""),
        "loss above pooled": (lambda r: r.excess_loss, 3, 100, "%"),
        "slopes off by": (lambda r: r.coefficient_error, 3, 100, "%"),
        "off the truth by": (lambda r: r.truth_error, 3, 100, "%"),
        "exchanges": (lambda r: r.cost.exchanges if r.cost else None, 5, 1, ""),
        "kB up": (lambda r: r.cost.bytes_up // 100 if r.cost else None, 3, 0.1, ""),
        "kB down": (lambda r: r.cost.bytes_down // 100 if r.cost else None, 3, 0.1, ""),
    }
    lines = []
    for label, runs in groups.items():
        failed = sum(run.errors is None for run in runs)
        remark = "" if not failed else f"{failed} of {len(runs)} diverged" if runs[0].kind == "federated" else "no fit"
        if missed := sum(_missed_its_target(run) for run in runs):
            remark = ", ".join(filter(None, [remark, f"{missed} of {len(runs)} missed the target"]))
        lines.append([label, *(_spread(runs, *each) for each in columns.values()), remark])
    table = TextTable(["setting", *columns, "remark"], lines).without_empty_columns().as_text()
    return (
        f"{table}\n\nMean ± sd over the seeds. Every model is judged on all the sites' rows. Up is toward the server."
    )
