"""The geometry of the report's charts. Positions are percentages, so that the page can draw them at any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from silofit_common.results.coefficients import coefficients
from silofit_common.results.model import ModelFile
from silofit_server.report.wording import number

MOST_POINTS = 200
MOST_COMPARED_COLUMNS = 8


@dataclass
class Rounds:
    """The history, thinned to a fixed size however long the run was."""

    per_cell: int
    losses: list[tuple[int, float]] = field(default_factory=list)
    cells: dict[str, dict[int, int]] = field(default_factory=dict)  # site -> cell -> rounds taken part in
    left_out: dict[tuple[str, str], int] = field(default_factory=dict)  # site and cause -> rounds

    @classmethod
    def read(cls, history: Iterable[dict[str, Any]], rounds: int) -> "Rounds":
        made = cls(math.ceil(max(rounds, 1) / MOST_POINTS))
        for entry in history:
            cell, offset = divmod(entry["round"] - 1, made.per_cell)
            if entry["loss"] is not None and (offset == 0 or entry["round"] == rounds):
                made.losses.append((entry["round"], entry["loss"]))
            for site in entry["sites"]:
                taken = made.cells.setdefault(site, {})
                taken[cell] = taken.get(cell, 0) + 1
            for absence in entry.get("left_out", {}).items():
                made.left_out[absence] = made.left_out.get(absence, 0) + 1
        return made

    def strip(self, site: str) -> str:
        """An SVG path with a bar for each cell, as tall as the share of its rounds that the site was in."""
        return "".join(
            f"M{cell} 1h1v-{taken / self.per_cell:.2g}h-1z" for cell, taken in self.cells.get(site, {}).items()
        )


def line(points: Sequence[tuple[float, float]], log_x: bool = False) -> dict[str, Any]:
    values = [y for _, y in points]
    log_y = min(values) > 0 and max(values) > 20 * min(values)
    xs = _spread([math.log(x) if log_x else x for x, _ in points])
    ys = _spread([math.log(y) if log_y else y for y in values])
    path = " ".join(f"{x:.2f},{98 - 0.96 * y:.2f}" for x, y in zip(xs, ys, strict=True))
    ends = {"top": number(max(values), 4), "bottom": number(min(values), 4)}
    return ends | {"points": path, "log": log_y, "left": number(points[0][0], 4), "right": number(points[-1][0], 4)}


def _spread(values: Sequence[float]) -> list[float]:
    low, span = min(values), max(values) - min(values)
    return [100 * (value - low) / span if span else 50.0 for value in values]


def effects(model: ModelFile) -> list[dict[str, Any]]:
    """Each coefficient times its term's sd, with its interval, on an axis with zero in the middle."""
    rows = []
    for row in coefficients(model):
        if row.term in model.terms:
            ends = (row.estimate if end is None else end for end in (row.low, row.estimate, row.high))
            rows.append((row.term, [end * model.terms[row.term].sd for end in ends]))
    reach = max((abs(end) for _, ends in rows for end in ends), default=0.0) or 1.0
    return [
        {"term": term, "value": number(ends[1], 3)}
        | {k: round(50 + 48 * end / reach, 2) for k, end in zip(("low", "at", "high"), ends, strict=True)}
        for term, ends in rows
    ]


def site_errors(model: ModelFile) -> list[dict[str, Any]]:
    errors = {name: site.metrics.rmse for name, site in model.sites.items() if site.metrics}
    largest = max(errors.values(), default=0.0) or 1.0
    return [
        {"site": name, "width": round(100 * rmse / largest, 1), "value": number(rmse, 4)}
        for name, rmse in errors.items()
    ]


def differences(model: ModelFile) -> tuple[list[str], dict[str, list[dict[str, Any]]]]:
    """The sites' means in the columns where they differ most, shaded by their distance from the pooled mean."""
    pooled = {
        name: (term.mean, term.sd)
        for name, term in model.terms.items()
        if term.level is None and term.sd and not term.built
    }
    pooled = {model.target: (model.target_mean, model.target_sd or 1.0)} | pooled
    shared = {name: site.means for name, site in model.sites.items() if site.means}
    gaps = {
        column: {site: (means.get(column, mean) - mean) / sd for site, means in shared.items()}
        for column, (mean, sd) in pooled.items()
    }
    columns = sorted(gaps, key=lambda c: (c != model.target, -sum(g * g for g in gaps[c].values())))[
        :MOST_COMPARED_COLUMNS
    ]
    cells = {
        site: [
            {
                "value": number(means.get(c), 4),
                "high": gaps[c][site] > 0,
                "shade": round(min(abs(gaps[c][site]), 1.5) / 3, 2),
            }
            for c in columns
        ]
        for site, means in shared.items()
    }
    return columns, cells
