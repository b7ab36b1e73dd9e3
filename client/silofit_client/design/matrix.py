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

    def __len__(self) -> int:
        return len(self.y)

    def residuals(self, weights: Floats) -> Floats:
        return self.z @ weights - self.y

    def take(self, rows: slice | Flags) -> "Block":
        return Block(self.z[rows], self.y[rows])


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
        whole = Block(np.empty((len(self), self.plan.width)), np.empty(len(self)))
        for piece in block_slices(len(self), self.plan.intercepts + len(self.plan.terms)):
            block = self._build(piece)
            whole.z[piece], whole.y[piece] = block.z, block.y
        return whole

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        gram = sum(block.z.T @ block.z for block in self.blocks()) / np.float64(len(self))
        return np.linalg.eigvalsh(gram)[-1], max(
            np.einsum("ij,ij->i", block.z, block.z).max() for block in self.blocks()
        )

    def curvature(self, batch_size: int) -> float:
        """The top eigenvalue of Z'Z/n, plus what the largest row adds to a mini-batch."""
        top, largest_row = self._extremes
        return top + largest_row / batch_size if 0 < batch_size < len(self) else top

    def _build(self, piece: slice) -> Block:
        chosen = self.chosen[piece]
        z = self.plan.block(RowCells(self.rows.columns, chosen), self.site)
        return Block(z, self.rows.target(chosen) - self.plan.offset)


def fold(sums_of: Callable[[Piece], Mapping[str, Any]], blocks: Iterable[Piece]) -> dict[str, Any]:
    """Add up what each block gives."""
    parts = map(sums_of, blocks)
    total = dict(next(parts))
    for part in parts:
        total = {name: np.add(each, part[name]) for name, each in total.items()}
    return total
