"""The elastic net, with a strength for each weight. An intercept has strength 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from silofit_common.arrays import Floats


def shrink(weight: Any, threshold: Any, factor: Any) -> Any:
    """Soft-threshold, then scale. It takes arrays or single numbers, so that the compiled kernel shares it."""
    return (weight - np.minimum(np.maximum(weight, -threshold), threshold)) * factor


@dataclass(frozen=True)
class Penalty:
    """Σ l1ⱼ·|wⱼ| + l2ⱼ·wⱼ²"""

    l1: Floats
    l2: Floats

    @property
    def active(self) -> bool:
        return bool(self.l1.any() or self.l2.any())

    def value(self, weights: Floats) -> float:
        return float(self.l1 @ np.abs(weights) + self.l2 @ (weights * weights))

    def proximal_terms(self, step: float) -> tuple[Floats, Floats]:
        """The threshold and the factor that make `shrink` the proximal step of this size."""
        return step * self.l1, 1.0 / (1.0 + 2.0 * step * self.l2)

    def proximal(self, weights: Floats, step: float) -> Floats:
        return np.asarray(shrink(weights, *self.proximal_terms(step)))
