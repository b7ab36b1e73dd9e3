"""A Cox model in which an exposure has a hazard ratio of its own in each period of the follow-up.

The design's coefficients hold in the first period. The extra parameters are how far the exposure's lie from those, in
each later one. A risk set belongs to the period of its event, so no row needs to be split.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.design.bands import Bands
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.cox import Cox, CoxHazard
from silofit_common.likelihoods.hazard import log_of
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.limits import MAX_EXPOSURE_LEVELS
from silofit_common.maths.newton import Expansion
from silofit_common.packet import Count


def columns_of(plan: Plan, feature: str | None) -> tuple[int, ...]:
    """Return the places in the design of the terms that are just this feature, or a level of it."""
    own = (place for place, term in enumerate(plan.terms) if term.is_plain and term.reads[0][0] == feature)
    return tuple(plan.intercepts + place for place in own)


class CoxByPeriod(Likelihood):
    kind = "periods"
    has_baseline = compares_within_sites = needs_every_row = True

    bands: Bands
    columns: tuple[Count, ...] = Field(default=(), max_length=MAX_EXPOSURE_LEVELS)  # the exposure's, in the design

    @property
    def bands_of_time(self) -> Bands:
        return self.bands

    @property
    def extra(self) -> tuple[str, ...]:
        return tuple(f"{column} after {cut}" for cut in self.bands.cuts for column in self.columns)

    def row_loss(self, **extra: float) -> CoxHazard:
        return CoxHazard()

    def check_fits(self, plan: Plan) -> None:
        if plan.rotation is not None or not set(self.columns) <= set(columns_of(plan, self.bands.by)):
            raise ValueError("only the exposure's terms can differ between periods")

    def to_coefficients(self, width: int, period: int) -> Floats:
        """Return the matrix that turns the parameters into the coefficients of one period."""
        matrix = np.eye(width, self.parameter_count(width))
        if period:
            first = width + (period - 1) * len(self.columns)
            matrix[list(self.columns), first + np.arange(len(self.columns))] = 1.0
        return matrix

    def _periods(self, block: Block) -> Iterator[tuple[Block, Floats]]:
        """Yield the rows with one period's events alone, and that period's matrix."""
        ending_in = self.bands.ending_in(block.at_risk)
        for period in range(self.bands.count):
            yield replace(block, y=block.y * (ending_in == period)), self.to_coefficients(block.z.shape[1], period)

    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        parts = [(Cox().expand(own, matrix @ parameters), matrix) for own, matrix in self._periods(block)]
        return Expansion(
            value=sum(each.value for each, _ in parts),
            gradient=np.sum([each.gradient @ matrix for each, matrix in parts], axis=0),
            hessian=np.sum([matrix.T @ each.hessian @ matrix for each, matrix in parts], axis=0),
        )

    def scores(self, block: Block, parameters: Floats) -> Floats:
        return np.asarray(sum(Cox().scores(own, matrix @ parameters) @ matrix for own, matrix in self._periods(block)))

    def baseline(self, block: Block, parameters: Floats) -> Floats:
        first = block.eta(self.split(parameters)[0])
        return np.asarray(
            log_of(
                sum(
                    np.exp(Cox().baseline(own, matrix @ parameters) + own.eta(matrix @ parameters) - first)
                    for own, matrix in self._periods(block)
                )
            )
        )
