"""FedYogi (Reddi et al. 2021): FedAdam with v ← v − (1 − β₂)·Δ²·sign(v − Δ²), which forgets more slowly."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_server.rounds.fedadam import SECOND_MOMENTUM, FedAdam


class FedYogi(FedAdam):
    def second_moment(self, last: Floats, squares: Floats) -> Floats:
        return np.asarray(last - (1 - SECOND_MOMENTUM) * squares * np.sign(last - squares))
