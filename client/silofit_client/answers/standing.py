"""Whether a site's values lie so far from the others' that its unit or its coding is likely another."""

import math
from typing import Any

import numpy as np

from silofit_client.rows.cells import RowCells
from silofit_client.rows.matrix import added_up
from silofit_client.rows.selected import Rows
from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.statistics.evaluation import Pooled

FEWEST_ROWS = 10
SPREADS_APART = 1.5
SMALLEST_FACTOR = 2.0


def standing(rows: Rows, plan: Plan, pooled: Pooled | None) -> tuple[dict[str, float], tuple[str, ...]]:
    """Return the site's mean of each number, and the numbers that lie far from the other sites'."""
    names = [term.number for term in plan.terms] + [plan.selection.target]
    centres = {
        name: centre
        for name, centre in zip(
            names, np.append(plan.fill, plan.target_centre) if pooled is None else pooled.mean, strict=True
        )
        if name
    }

    def sums_of(piece: tuple[RowCells, Floats | None]) -> dict[str, Any]:
        cells, blur = piece
        deviations = (cells.numbers(name) - centre for name, centre in centres.items())
        filled = map(np.nan_to_num, deviations) if rows.selection.missing == "mean" else deviations
        sums = {}
        for name, each in zip(centres, filled, strict=True):
            weighed = each if blur is None else blur * each
            sums[name] = weighed.sum(), weighed @ each
        return sums

    own = rows.counts[0]
    sums = added_up(sums_of, rows.blurred_cells())
    means = {name: float(centre + sums[name][0] / own) for name, centre in centres.items()}
    return means, () if pooled is None else _far_columns(rows, names, sums, pooled)


def _far_columns(rows: Rows, names: list[str | None], sums: dict[str, Any], pooled: Pooled) -> tuple[str, ...]:
    own = rows.counts[0]
    others = pooled.rows - rows.counts[0]
    far = []
    for name, mean, sd in zip(names, pooled.mean.tolist(), pooled.sd.tolist(), strict=True):
        if name is None or not sd or min(own, others) < FEWEST_ROWS:
            continue
        shift = float(sums[name][0]) / own
        squares = float(sums[name][1])
        values = rows.columns[name].numbers[rows.train[:1000]] - mean
        their_shift = -shift * own / others
        spread = math.sqrt(max(squares / own - shift**2, 0.0))
        their_spread = math.sqrt(max((pooled.rows * sd**2 - squares) / others - their_shift**2, 0.0))
        if min(spread, their_spread) < 1e-6 * sd:  # a column may describe the sites themselves
            continue
        factor = spread / their_spread
        apart = abs(shift - their_shift) / (spread + their_spread)
        by_means = (mean + shift) / (mean + their_shift or math.inf)
        rescaled = (
            apart > 0.7 and not 1 / SMALLEST_FACTOR < factor < SMALLEST_FACTOR and 2 / 3 < by_means / factor < 1.5
        )
        recoded = (
            apart > 0.7
            and len(ends := np.unique(values[~np.isnan(values)])) == 2
            and not ends[0] <= their_shift <= ends[1]
        )
        if apart > SPREADS_APART or rescaled or recoded:
            far.append(str(name))
    return tuple(far)
