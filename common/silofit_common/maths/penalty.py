"""The elastic net, with a strength for each coefficient. An intercept has strength 0.

A fit minimises (1/n) Σ loss(y, z·w + b) + l1·‖w‖₁ + l2·‖w‖².
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from silofit_common.arrays import Flags, Floats


def shrink(weight: Any, threshold: Any, factor: Any) -> Any:
    """Soft-threshold, then scale. It takes arrays or single numbers, so that the compiled kernel shares it."""
    return (weight - np.minimum(np.maximum(weight, -threshold), threshold)) * factor


def proximal_terms(l1: Floats, l2: Floats, step: float) -> tuple[Floats, Floats]:
    """The threshold and the factor that make `shrink` the proximal step of this size."""
    return step * l1, 1.0 / (1.0 + 2.0 * step * l2)


@dataclass(frozen=True)
class Penalty:
    """Σ l1ⱼ·|wⱼ| + l2ⱼ·wⱼ²"""

    l1: Floats
    l2: Floats

    @staticmethod
    @lru_cache(maxsize=4)
    def none(width: int) -> "Penalty":
        return Penalty(np.zeros(width), np.zeros(width))

    @cached_property
    def active(self) -> bool:
        return bool(self.l1.any() or self.l2.any())

    def value(self, coefficients: Floats) -> float:
        return float(self.l1 @ np.abs(coefficients) + self.l2 @ (coefficients * coefficients))

    def extended(self, count: int) -> "Penalty":
        """With that many more parameters, which are free."""
        return Penalty(np.pad(self.l1, (0, count)), np.pad(self.l2, (0, count)))

    def only(self, kept: Flags) -> "Penalty":
        return Penalty(self.l1[kept], self.l2[kept])

    def proximal_terms(self, step: float) -> tuple[Floats, Floats]:
        return proximal_terms(self.l1, self.l2, step)

    def proximal(self, coefficients: Floats, step: float) -> Floats:
        return np.asarray(shrink(coefficients, *self.proximal_terms(step)))
