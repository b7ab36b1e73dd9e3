"""Gaussian differential privacy (Dong, Roth and Su 2022). A release's cost is μ², and costs add up.

Gaussian noise of sd σ on a sum of sensitivity Δ costs (Δ/σ)². The conversion to (ε, δ) is exact.
"""

import math
from collections.abc import Callable


def delta_at(epsilon: float, cost: float) -> float:
    mu = math.sqrt(cost)
    above, below = (math.erfc((epsilon / mu + side * mu / 2) / math.sqrt(2)) / 2 for side in (-1, 1))
    return above - (math.exp(epsilon + math.log(below)) if below else 0.0)


def _boundary(holds: Callable[[float], bool], safe: float, unsafe: float) -> float:
    for _ in range(100):
        middle = math.sqrt(safe * unsafe)
        safe, unsafe = (middle, unsafe) if holds(middle) else (safe, middle)
    return safe


def cost_of(epsilon: float, delta: float) -> float:
    """Return the most that (ε, δ) allows."""
    return _boundary(lambda cost: delta_at(epsilon, cost) <= delta, 1e-30, 1e6)


def epsilon_of(cost: float, delta: float) -> float:
    return _boundary(lambda epsilon: delta_at(epsilon, cost) <= delta, 1e3 + cost, 1e-12) if cost else 0.0
