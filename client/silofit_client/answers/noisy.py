"""The clipped sums of a private job. The gate adds their noise."""

import math
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint
from silofit_client.rows.bounded import BoundedCells, bounded_cells
from silofit_client.rows.matrix import added_up
from silofit_client.rows.usable import present
from silofit_client.site import Site
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.selection import Public
from silofit_common.maths.triangles import upper
from silofit_common.names import key
from silofit_common.statistics.noisy import BINS, Noisy, NoisyGradient, NoisyGram, NoisyTally
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.survey import ColumnNames, PrivateHello


@answers(PrivateHello, lambda site, request: Footprint())
def private_hello(site: Site, request: PrivateHello) -> Answer:
    if request.anchor not in (table := site.head()):  # then what looks like a header may be somebody's row
        raise FaultError("input", f"its table has no column '{request.anchor}'")
    site.check_nothing_is_guessed(request.columns)
    for name in (name for name in request.columns if name in table):
        present(table, name)
    return Answer(clear=ColumnNames(names=tuple(table.names)), offer_key=request.secure)


def with_noise(site: Site, request: Noisy) -> Footprint:
    return Footprint(reads=request.plan.selection)


def _clipped(rows: Floats, length: float) -> Floats:
    """Shorten each row to this length at most, whatever it held."""
    rows = np.nan_to_num(np.clip(rows, -1e100, 1e100))
    return np.asarray(rows * (length / np.maximum(np.linalg.norm(rows, axis=1), length))[:, None])


@answers(NoisyGram, with_noise)
def noisy_gram(site: Site, request: NoisyGram) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        rows = _clipped(np.column_stack([block.z, block.as_plain().y]) @ request.mix, math.sqrt(request.clip))
        return {"gram": upper(rows.T @ rows) * request.weighting}

    return Answer(added_up(sums_of, site.bounded(request.plan)))


@answers(NoisyGradient, with_noise)
def noisy_gradient(site: Site, request: NoisyGradient) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        rows = block.z @ request.mix * request.loss.gradient(block.y, block.eta(request.coefficients))[:, None]
        return {
            "gradient": _clipped(rows, request.clip).sum(axis=0),
            "count": len(block) * request.COUNT * request.clip,
        }

    return Answer(added_up(sums_of, site.bounded(request.plan)))


@answers(NoisyTally, with_noise)
def noisy_tally(site: Site, request: NoisyTally) -> Answer:
    plan = request.plan
    layout = request.layout
    bounds = (plan.selection.public or Public()).bounds
    count = len(layout.groups) or 1

    def sums_of(cells: BoundedCells) -> dict[str, Any]:
        groups = cells.codes[plan.selection.by] % count if plan.selection.by else np.zeros(len(cells), np.int64)

        def table(places: Ints, width: int) -> Any:
            return (
                np.bincount((groups * width + places)[places >= 0], minlength=count * width).reshape(count, width) * 1.0
            )

        sums: dict[str, Any] = {"rows": np.bincount(groups, minlength=count)}
        for name in layout.variables:
            if name not in layout.numbers:
                sums[f"of {name}"] = table(cells.codes[name], len(plan.levels[name]))
                continue
            low, high = bounds[key(name)]
            x = np.clip((2 * cells.numbers(name) - low - high) / (high - low), -1, 1)
            bins = np.nan_to_num(np.minimum((x + 1) / 2 * BINS, BINS - 1), nan=-1).astype(np.int64)
            moments = (np.bincount(groups, np.nan_to_num(each), count) for each in (x, 2 * x * x - 1))
            sums[f"of {name}"] = np.column_stack([table(bins, BINS), *moments])
        return sums

    tables = site.noisy_tables(plan.selection.cleaning)
    return Answer(added_up(sums_of, (cells for table in tables for cells in bounded_cells(table, plan))))
