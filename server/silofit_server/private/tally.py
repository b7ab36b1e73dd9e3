"""A description from one noisy tally. Counts are rounded and never negative, and quartiles come from the histograms."""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.selection import Public
from silofit_common.names import key
from silofit_common.results.description import ALL, Line
from silofit_common.statistics.description import QUARTILES
from silofit_common.statistics.noisy import BINS, NoisyTally
from silofit_common.statistics.request import Sums
from silofit_server.inference.describing import Figures, table_lines


def described_lines(request: NoisyTally, sums: Sums) -> list[Line]:
    layout = request.layout
    bounds = (request.plan.selection.public or Public()).bounds

    def with_all(values: Floats) -> Floats:
        return np.concatenate([values, values.sum(axis=0, keepdims=True)]) if layout.groups else values

    sizes = np.maximum(with_all(sums["rows"]), 0.0)
    cells = []
    numbers = []
    for name in layout.variables:
        found = with_all(sums[f"of {name}"])
        if name not in layout.numbers:
            counts = np.rint(np.maximum(found, 0.0))
            cells.append(np.column_stack([counts, np.zeros(len(counts)), counts.sum(axis=1)]))
            continue
        rows = np.clip(found[:, :BINS].sum(axis=1), 0.0, sizes)
        cells.append(np.rint(rows)[:, None])
        numbers.append(
            [_figures(line, count, *bounds[key(name)]) for line, count in zip(found, rows.tolist(), strict=True)]
        )
    table = np.hstack([*cells, np.rint(sizes)[:, None]])
    figures = np.array(numbers).reshape(len(numbers), len(sizes), 5).transpose(1, 0, 2)
    lines = table_lines(layout, Figures([*layout.groups, ALL], table, np.zeros(table.shape, bool), figures))
    return [
        line._replace(value=max(line.value, 0.0)) if line.statistic == "missing" and line.value else line
        for line in lines
    ]


def _figures(line: Floats, rows: float, low: float, high: float) -> list[float]:
    mean, squares = np.clip(line[BINS:] / max(rows, 1.0), -1, 1).tolist()
    below = np.maximum.accumulate(np.append(0.0, np.cumsum(line[:BINS]))) + 1e-9 * np.arange(BINS + 1)
    quartiles = np.interp(np.array(QUARTILES) * line[:BINS].sum(), below, np.linspace(low, high, BINS + 1))
    reach = (high - low) / 2
    variance = (squares + 1) / 2 - mean**2
    return [low + reach * (mean + 1), reach * math.sqrt(variance) if variance > 0 else math.nan, *quartiles.tolist()]
