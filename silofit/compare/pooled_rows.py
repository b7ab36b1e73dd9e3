"""All the sites' rows in one place, which only a simulation has. It judges a round at no cost to the federation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from silofit_client.rows.matrix import held_out_blocks
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.arrays import Floats
from silofit_common.console import stay_quiet
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.loss import Loss


class Figures(NamedTuple):
    loss: float
    accuracy: float | None
    test_rmse: float | None
    test_accuracy: float | None


@dataclass(frozen=True)
class PooledRows:
    train: Block
    test: Block
    has_classes: bool

    @classmethod
    def of(cls, sources: Mapping[str, Source], plan: Plan) -> "PooledRows":
        train: list[Block] = []
        test: list[Block] = []
        for name, source in sources.items():
            site = Site(name=name, source=source, say=stay_quiet)
            train.append(site.design(plan).whole)
            test += held_out_blocks(site.rows(plan.selection), plan, name)
        whole = Block.stacked(train)
        outcome = plan.selection.outcome
        assert outcome
        is_yes_or_no = outcome.is_yes_or_no and bool(np.isin(whole.y, (0, 1)).all())
        return cls(whole, Block.stacked(test), outcome.is_unordered or is_yes_or_no)

    def figures(self, loss: Loss, coefficients: Floats) -> Figures:
        train, test = self.train, self.test
        eta = train.eta(coefficients)
        mean_loss = float(train.weigh(loss.value(train.y, eta)).mean())
        if self.has_classes:
            held_out = _accuracy(loss, test.y, test.eta(coefficients)) if len(test) else None
            return Figures(mean_loss, _accuracy(loss, train.y, eta), None, held_out)
        errors = loss.link.to_mean(test.eta(coefficients)) - test.y
        return Figures(mean_loss, None, float(np.mean(errors**2) ** 0.5) if len(test) else None, None)


def _accuracy(loss: Loss, y: Floats, eta: Floats) -> float:
    return float(np.mean(loss.misjudgement(y, eta) < 0))
