"""The losses. Each function takes arrays or single numbers, so that NumPy and the compiled kernel share it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Elementwise = Callable[[Any, float], Any]

# Huber's δ is this many times median(|r|): 1.345 robust standard deviations, for 95% efficiency on normal errors.
DELTA_PER_MEDIAN = 1.345 / 0.6744897501960817


@dataclass(frozen=True)
class Loss:
    value: Elementwise
    derivative: Elementwise
    curvature: float  # the factor on Z'Z/n that sets a safe step
    smooth: bool = True


def mse(r: Any, delta: float) -> Any:
    return r * r


def mse_derivative(r: Any, delta: float) -> Any:
    return 2.0 * r


def huber(r: Any, delta: float) -> Any:
    inner = np.minimum(np.abs(r), delta)
    return inner * (np.abs(r) - 0.5 * inner)


def huber_derivative(r: Any, delta: float) -> Any:
    return np.minimum(np.maximum(r, -delta), delta)


def mae(r: Any, delta: float) -> Any:
    return np.abs(r)


def mae_derivative(r: Any, delta: float) -> Any:
    return np.sign(r)


LOSSES = {
    "mse": Loss(mse, mse_derivative, curvature=2.0),
    "huber": Loss(huber, huber_derivative, curvature=1.0),
    "mae": Loss(mae, mae_derivative, curvature=1.0, smooth=False),
}
