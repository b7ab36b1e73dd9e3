"""Links between the linear predictor η and the mean of the target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Link:
    name: str
    to_eta: Callable[[Any], Any]
    to_mean: Callable[[Any], Any]


IDENTITY = Link("identity", lambda mean: mean, lambda eta: eta)
LOG = Link("log", np.log, np.exp)
LINKS = {link.name: link for link in (IDENTITY, LOG)}
