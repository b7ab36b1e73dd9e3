"""The normal distribution, for a site that has no SciPy."""

import math
from typing import Any

import numpy as np

_erfc = np.frompyfunc(math.erfc, 1, 1)


def normal_cdf(x: Any) -> Any:
    return 0.5 * np.asarray(_erfc(-x * math.sqrt(0.5)), np.float64)


def normal_density(x: Any) -> Any:
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
