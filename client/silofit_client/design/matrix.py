"""The design of a plan over some rows, block by block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from silofit_client.design.cells import RowCells
from silofit_client.design.rows import Rows
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.plan import Plan

BLOCK_CELLS = 2**18
MOST_KEPT_CELLS = 2**28  # a larger design is built again for each pass over it
Piece = TypeVar("Piece")


@dataclass(frozen=True)
class Block:
    z: Floats
    y: Floats
    w: Floats | None = None  # each row's weight. Their pooled mean is 1
    offset: Floats | None = None

    def __len__(self) -> int:
        return len(self.y)

    def eta(self, weights: Floats) -> Floats:
        return self.z @ weights if self.offset is None else self.z @ weights + self.offset

    def residuals(self, weights: Floats) -> Floats:
        return self.eta(weights) - self.y

    def weigh(self, values: Floats) -> Floats:
        return values if self.w is None else values * self.w

    def as_plain(self) -> "Block":
        """Rows with no weight or offset that have the same least-squares fit."""
        y = self.y if self.offset is None else self.y - self.offset
        return Block(self.z, y) if self.w is None else Block(self.z * (root := np.sqrt(self.w))[:, None], y * root)

    def take(self, rows: slice | Flags | Ints) -> "Block":
        w, offset = (None if each is None else each[rows] for each in (self.w, self.offset))
        return Block(self.z[rows], self.y[rows], w, offset)


def block_slices(rows: int, width: int) -> Iterator[slice]:
    """There is always one, if only an empty one."""
    size = max(BLOCK_CELLS // max(width, 1), 512)
    return (slice(start, start + size) for start in range(0, rows or 1, size))


@dataclass(frozen=True)
class Design:
    rows: Rows
    chosen: Ints
    plan: Plan
    site: str = ""

    def __len__(self) -> int:
        return len(self.chosen)

    def blocks(self, keep: Flags | None = None, hold: bool = True) -> Iterator[Block]:
        """All the rows, or those to `keep`. With `hold`, they stay in memory for the next pass if they fit."""
        kept = "whole" in vars(self) or (hold and len(self) * self.plan.width <= MOST_KEPT_CELLS)
        for piece in block_slices(len(self), self.plan.width):
            block = self.whole.take(piece) if kept else self._build(piece)
            yield block if keep is None else block.take(keep[piece])

    @cached_property
    def whole(self) -> Block:
        """For work that needs the rows in any order, as mini-batches do."""
        whole = self._with(np.empty((len(self), self.plan.width)), self.chosen)
        for piece in block_slices(len(self), self.plan.intercepts + len(self.plan.terms)):
            whole.z[piece] = self._build(piece).z
        return whole

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        gram, largest = np.zeros((self.plan.width,) * 2), 0.0
        for z in (block.as_plain().z for block in self.blocks()):
            gram, largest = gram + z.T @ z, max(largest, np.einsum("ij,ij->i", z, z).max())
        return np.linalg.eigvalsh(gram / len(self))[-1], largest

    def curvature(self, batch_size: int) -> float:
        """The top eigenvalue of Z'Z/n, plus what the largest row adds to a mini-batch."""
        top, largest_row = self._extremes
        return top + largest_row / batch_size if 0 < batch_size < len(self) else top

    def _build(self, piece: slice) -> Block:
        chosen = self.chosen[piece]
        return self._with(self.plan.block(RowCells(self.rows.columns, chosen), self.site), chosen)

    def _with(self, z: Floats, chosen: Ints) -> Block:
        rows = self.rows
        weights = None if rows.weights is None else rows.weights[chosen] / self.plan.mean_weight
        return Block(
            z, rows.target(chosen) - self.plan.offset, weights, None if rows.offsets is None else rows.offsets[chosen]
        )


def fold(sums_of: Callable[[Piece], Mapping[str, Any]], blocks: Iterable[Piece]) -> dict[str, Any]:
    """Add up what each block gives."""
    parts = map(sums_of, blocks)
    total = dict(next(parts))
    for part in parts:
        total = {name: np.add(each, part[name]) for name, each in total.items()}
    return total
