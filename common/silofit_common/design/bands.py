"""Bands of follow-up. Each runs from just after one cut up to the next, as in R's survSplit. The last has no end."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Times
from silofit_common.fields import Label
from silofit_common.limits import MAX_BANDS
from silofit_common.packet import Packet


def cuts_among(times: Iterable[float]) -> tuple[float, ...]:
    """Return the times in order, without the 0 at which the first band starts anyway."""
    return tuple(sorted({each for each in times if each > 0}))


class Bands(Packet):
    made_for: Literal["rates", "ratios", "risks"]  # which decides what is summed in each
    cuts: tuple[float, ...] = Field(max_length=MAX_BANDS)
    by: Label | None = None  # the feature whose levels are counted apart

    @property
    def count(self) -> int:
        return len(self.cuts) + 1

    def ending_in(self, times: Times) -> Ints:
        """Return the band in which each row ends."""
        return np.searchsorted(self.cuts, times.stop)

    def lengths_in(self, times: Times) -> Floats:
        """Return each row's time at risk in each band, with a column for each band."""
        edges = np.array([0.0, *self.cuts, np.inf])
        starts = 0.0 if times.start is None else times.start[:, None]
        lengths: Floats = np.minimum(times.stop[:, None], edges[1:]) - np.maximum(starts, edges[:-1])
        return np.maximum(lengths, 0.0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(low < high for low, high in pairwise((0, *self.cuts))):
            raise ValueError("the cuts between the bands do not rise")
        return self
