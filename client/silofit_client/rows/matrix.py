"""The design of a plan over some rows, block by block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeVar, cast

import numpy as np

from silofit_client.interruption import stop_unless_awaited
from silofit_client.rows.by_time import ByTime
from silofit_client.rows.cells import CellsAsIf, RowCells
from silofit_client.rows.coded import Coding
from silofit_client.rows.selected import Rows, too_large_for
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.likelihood import Likelihood

BLOCK_CELLS = 2**18
MOST_KEPT_CELLS = 2**28  # a larger design is built again for each pass over it
COPIES = 2  # of a whole design, that the work on it makes
FEWEST_UNCOPIED_CELLS = 2**21
PASSES_WITHOUT_A_COPY = 2  # over plain columns, as least squares makes. Fresh memory costs more than two such passes
Piece = TypeVar("Piece")


def block_slices(rows: int, width: int) -> Iterator[slice]:
    """Cut the rows into blocks. There is always one, if only an empty one."""
    size = max(BLOCK_CELLS // max(width, 1), 512)
    return (slice(start, start + size) for start in range(0, rows or 1, size))


@dataclass(frozen=True)
class Design:
    """Over the `chosen` rows. If the rows are large, it is over all the training rows, unless `of_the_sample`."""

    rows: Rows
    chosen: Ints
    plan: Plan
    site: str = ""
    of_the_sample: bool = False
    room: int | None = None  # the cells that it may keep in memory

    @property
    def _in_parts(self) -> bool:
        return bool(self.rows.large) and not self.of_the_sample

    @property
    def is_timed(self) -> bool:
        outcome = self.plan.selection.outcome
        return outcome is not None and outcome.is_timed

    def __len__(self) -> int:
        return self.rows.counts[0] if self._in_parts else len(self.chosen)

    @property
    def fits(self) -> bool:
        """Whether `whole` may be used."""
        return not self._in_parts and (self.room is None or len(self) * self.plan.width <= self.room)

    @cached_property
    def _coding(self) -> Coding | None:
        return Coding.of(self.plan)

    @property
    def has_codes(self) -> bool:
        return self._coding is not None

    @property
    def is_whole(self) -> bool:
        """Whether `whole` has been built, as training does."""
        return "whole" in vars(self)

    @cached_property
    def _kept(self) -> list[Block]:
        return []

    @cached_property
    def _passes(self) -> Iterator[int]:
        return count()

    def _pieces(self, width: int, random: np.random.Generator | None = None) -> Iterator[tuple[Rows, Ints]]:
        parts = self.rows.large.parts(random) if self.rows.large and self._in_parts else [self.rows]
        for rows in parts:
            chosen = rows.train if self._in_parts else self.chosen
            pieces = list(block_slices(len(chosen), width))
            for index in random.permutation(len(pieces)) if random else range(len(pieces)):
                yield rows, chosen[pieces[index]]

    def blocks(self, keep: Flags | None = None, hold: bool = True, as_built: bool = False) -> Iterator[Block]:
        """Yield all the rows, or those to `keep`. With `hold`, they stay in memory for the next pass if they fit.

        With `as_built`, a block's z may be a CodedMatrix, or lie column by column. That spares an exact fit
        the copy into `whole`, but is no use between rounds of training, which has that copy.
        """
        width = self.plan.width
        has_whole = self.is_whole
        hold = hold and self.fits and len(self) * width <= MOST_KEPT_CELLS
        if self.is_timed:
            blocks: Iterable[Block] = [self.whole]
        elif as_built and self._coding:  # codes take no more room than the rows do
            blocks = self._as_built(self._coding.dense.width, hold=not self._in_parts)
        elif as_built and len(self) * width > FEWEST_UNCOPIED_CELLS:
            is_worth_keeping = self.plan.is_built or next(self._passes) >= PASSES_WITHOUT_A_COPY
            blocks = self._as_built(width, hold and not has_whole and is_worth_keeping)
        elif has_whole or hold:
            blocks = (self.whole.take(piece) for piece in block_slices(len(self), width))
        else:
            blocks = (self._build(*each) for each in self._pieces(width))
        yield from _only(blocks, keep)

    def piece_by_piece(self, keep: Flags | None = None) -> Iterator[Block]:
        """Yield blocks for a sum over single rows of a time to event, whose `blocks` are otherwise the whole."""
        pieces = (self._build(*each) for each in self._pieces(self.plan.width))
        return _only(pieces if self._in_parts else [self.whole], keep)

    def blocks_for(self, likelihood: Likelihood, parameters: Floats, keep: Flags | None = None) -> Iterator[Block]:
        """Yield the blocks over which its value, its gradient and its Hessian add up."""
        if likelihood.needs_every_row:
            return _only([self.whole], keep)
        if not (self._in_parts and self.is_timed):
            return self.blocks(keep, as_built=True)
        return self._in_time(keep).blocks(parameters) if likelihood.compares_within_sites else self.piece_by_piece(keep)

    def row_blocks(self, keep: Flags | None = None, dense: bool = False) -> Iterator[Block]:
        """Yield blocks for work on each row by itself, in whichever form is at hand. `dense` rules out codes."""
        if self.is_timed:
            return self.piece_by_piece(keep)
        return self.blocks(keep, as_built=not dense and (self.has_codes or not self.is_whole))

    def predictors(
        self, likelihood: Likelihood, parameters: Floats, keep: Flags | None = None, dense: bool = False
    ) -> Iterator[tuple[Block, Floats]]:
        """Yield each of the `row_blocks` with its linear predictor, the baseline hazard included."""
        baseline: Callable[[Block], Floats | float] = partial(likelihood.baseline, parameters=parameters)
        if self._in_parts and likelihood.compares_within_sites and not likelihood.needs_every_row:
            baseline = self._in_time(keep).baseline(parameters)
        coefficients = likelihood.split(parameters)[0]
        blocks = _only([self.whole], keep) if likelihood.needs_every_row else self.row_blocks(keep, dense)
        return ((block, block.eta(coefficients) + baseline(block)) for block in blocks)

    def _in_time(self, keep: Flags | None) -> ByTime:
        return self._by_time if keep is None else ByTime(self.piece_by_piece(keep), self.sample, len(self))

    @cached_property
    def _by_time(self) -> ByTime:
        return ByTime(self.piece_by_piece(), self.sample, len(self))

    @property
    def sample(self) -> Block:
        """The whole, or the sample that stands for a large table."""
        return (replace(self, of_the_sample=True) if self._in_parts else self).whole

    def _as_built(self, width: int, hold: bool) -> Iterable[Block]:
        blocks = (self._build(*each, self._coding) for each in self._pieces(width))
        if hold and not self._kept:
            self._kept.extend(list(blocks))
        return self._kept or blocks

    def as_if(self, feature: str, level: str) -> Iterator[Block]:
        """Yield the blocks that there would be if every row had this level of the feature."""
        for rows, chosen in self._pieces(self.plan.width):
            yield self._with(rows, self.plan.block(CellsAsIf(rows.columns, chosen, feature, level), self.site), chosen)

    def shuffled(self, random: np.random.Generator) -> Iterator[Block]:
        """Yield the blocks in a random order, for training on more than memory holds."""
        for rows, chosen in self._pieces(self.plan.width, random):
            block = self._build(rows, chosen)
            yield replace(block, z=np.ascontiguousarray(block.z))

    @cached_property
    def whole(self) -> Block:
        """For work that needs the rows in any order, as mini-batches do."""
        if self._in_parts:
            if self.room is not None and COPIES * len(self) * (self.plan.width + 3) > self.room:
                raise too_large_for("this part of the job")
            return Block.stacked(list(self.piece_by_piece()))
        self._kept.clear()
        whole = self._with(self.rows, np.empty((len(self), self.plan.width)), self.chosen)
        for piece in block_slices(len(self), self.plan.intercepts + len(self.plan.terms)):
            whole.z[piece] = self.plan.block(RowCells(self.rows.columns, self.chosen[piece]), self.site)
        return whole

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        gram = np.zeros((self.plan.width,) * 2)
        largest = 0.0
        for z in (block.as_plain().z for block in self.blocks()):
            gram = gram + z.T @ z
            largest = max(largest, np.einsum("ij,ij->i", z, z).max(initial=0.0))
        return np.linalg.eigvalsh(gram / len(self))[-1], largest

    def curvature(self, batch_size: int) -> float:
        """Return the top eigenvalue of Z'Z/n, plus what the largest row adds to a mini-batch."""
        top, largest_row = self._extremes
        return top + largest_row / batch_size if 0 < batch_size < len(self) else top

    def _build(self, rows: Rows, chosen: Ints, coding: Coding | None = None) -> Block:
        cells = RowCells(rows.columns, chosen)
        return self._with(
            rows, cast(Floats, coding.matrix(cells, self.site)) if coding else self.plan.block(cells, self.site), chosen
        )

    def _with(self, rows: Rows, z: Floats, chosen: Ints) -> Block:
        blur = rows.blur_of(chosen)
        weights = blur
        if rows.row_weights is not None:
            weights = rows.row_weights[chosen] / self.plan.mean_weight * (1.0 if blur is None else blur)
        return Block(
            z,
            rows.target(chosen) - self.plan.target_centre,
            weights,
            None if rows.offsets is None else rows.offsets[chosen],
            rows.times(chosen),
            rows.person_of(chosen),
            blur,
            rows.clusters[chosen] if rows.selection.clusters_are_correlated else None,
        )


def _only(blocks: Iterable[Block], keep: Flags | None) -> Iterator[Block]:
    start = 0
    for block in blocks:
        stop_unless_awaited()
        yield block if keep is None else block.take(keep[start : (start := start + len(block))])


def added_up(sums_of: Callable[[Piece], Mapping[str, Any]], blocks: Iterable[Piece]) -> dict[str, Any]:
    """Add up what each block gives."""
    parts = map(sums_of, blocks)
    total = dict(next(parts))
    for part in parts:
        total = {name: np.add(each, part[name]) for name, each in total.items()}
    return total


def held_out_blocks(rows: Rows, plan: Plan, site: str, wanted: bool = True) -> Iterator[Block]:
    """Yield the held-out rows whose levels the plan knows. There is always a block, if only an empty one."""
    for part in rows.parts() if wanted and rows.counts[1] else [rows]:
        chosen = part.with_known_levels(plan.levels, part.test if wanted else part.test[:0])
        yield from Design(part, chosen, plan, site, of_the_sample=True).blocks(hold=False)
