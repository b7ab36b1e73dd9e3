"""Gaussian noise, from OpenDP's exact sampler and the system's own randomness. No seed reaches it."""

import math
from collections.abc import Callable

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.statistics.request import FaultError

GRID = -30  # values are rounded to multiples of 2^GRID sensitivities


def sampler() -> Callable[[Floats, float, float], Floats]:
    """It takes a sum, its sensitivity and the sd of the noise."""
    try:
        from opendp.domains import atom_domain, vector_domain
        from opendp.measurements import make_gaussian
        from opendp.metrics import l2_distance
        from opendp.mod import enable_features
    except ImportError:
        raise FaultError("input", 'differential privacy needs OpenDP there: pip install "silofit[privacy]"') from None
    enable_features("contrib")

    def with_noise(values: Floats, sensitivity: float, sd: float) -> Floats:
        domain = vector_domain(atom_domain(T=float, nan=False), size=len(values))
        rounding = 1 + math.sqrt(len(values)) * 2.0**GRID  # it adds that much to the sensitivity
        mechanism = make_gaussian(domain, l2_distance(T=float), rounding * sd / sensitivity, k=GRID)
        return np.multiply(np.array(mechanism(values / sensitivity), np.float64), sensitivity)

    return with_noise
