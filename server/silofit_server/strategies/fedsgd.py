"""FedSGD: w ← w − η·Σ (n_k/n)·g_k, then the penalty's proximal step. With every site it is pooled gradient descent."""

from silofit_common.arrays import Floats
from silofit_common.maths.losses import LOSSES
from silofit_common.protocol.request import Sums
from silofit_common.protocol.training import Measure
from silofit_server.strategies.base import SummingStrategy


class FedSGD(SummingStrategy):
    def request(self, server_round: int, weights: Floats) -> Measure:
        return self.measure(weights, gradient=True)

    def update(self, server_round: int, sums: Sums) -> Floats:
        step = self.step(server_round)
        return self.penalty.proximal(self._asked.weights - step * sums["gradient"] / sums["rows"], step)

    @property
    def is_noisy(self) -> bool:
        return self.job.picked(len(self.roster)) < len(self.roster) or not LOSSES[self.job.loss].smooth

    @property
    def local_batch_size(self) -> int:
        return 0
