"""Whether a site's values lie so far from the others' that its unit or its coding is likely another."""

import math

import numpy as np

from silofit_client.design.rows import Rows
from silofit_common.design.plan import Plan
from silofit_common.protocol.evaluation import Pooled

FEWEST_ROWS = 10
SPREADS_APART = 1.5
SMALLEST_FACTOR = 2.0


def far_columns(rows: Rows, plan: Plan, pooled: Pooled) -> tuple[str, ...]:
    """The others' mean and sd follow from the pooled ones and the site's own."""
    own, others, far = len(rows.train), pooled.rows - len(rows.train), []
    names = [term.name if term.scaled else None for term in plan.terms] + [plan.selection.target]
    for name, mean, sd in zip(names, pooled.mean.tolist(), pooled.sd.tolist(), strict=True):
        if name not in rows.columns or not sd or min(own, others) < FEWEST_ROWS:
            continue
        values = np.concatenate([cells.numbers(name) for cells in rows.cells()]) - mean
        if rows.selection.missing == "mean":
            values[np.isnan(values)] = 0.0
        shift, squares = float(values.mean()), float(values @ values)
        their_shift = -shift * own / others
        spread = math.sqrt(max(squares / own - shift**2, 0.0))
        their_spread = math.sqrt(max((pooled.rows * sd**2 - squares) / others - their_shift**2, 0.0))
        if min(spread, their_spread) < 1e-6 * sd:  # a column may describe the sites themselves
            continue
        factor, apart = spread / their_spread, abs(shift - their_shift) / (spread + their_spread)
        by_means = (mean + shift) / (mean + their_shift or math.inf)
        rescaled = (
            apart > 0.7 and not 1 / SMALLEST_FACTOR < factor < SMALLEST_FACTOR and 2 / 3 < by_means / factor < 1.5
        )
        recoded = apart > 0.7 and len(ends := np.unique(values[:1000])) == 2 and not ends[0] <= their_shift <= ends[1]
        if apart > SPREADS_APART or rescaled or recoded:
            far.append(str(name))
    return tuple(far)
