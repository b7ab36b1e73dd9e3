"""A site's own rule of local training, from --local. docs/comparing.md says how to write one."""

import copy
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from silofit_client.interruption import stop_unless_awaited
from silofit_client.site import Site
from silofit_client.training.descent import Descent
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.outside import error_in_words
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.training import Train


@dataclass(kw_only=True)
class LocalRound:
    """All that a rule is given. It returns the site's new weights."""

    name: str
    round: int
    weights: Floats  # the server's
    lr: float
    mu: float
    rows: int
    state: dict[str, Any] = field(default_factory=dict)  # the rule's own, kept at the site from round to round
    shared: Floats  # a rule may set it. The server keeps its mean over all the sites
    _pooled: Floats | None
    _block: Block
    _descent: Descent
    _epochs: int
    _random: np.random.Generator

    @property
    def pooled(self) -> Floats:
        """The mean of what every site last set as `shared`, weighted by rows."""
        if self._pooled is None:
            raise FaultError("input", "its own rule uses `pooled`, so the job must have --local sites")
        return self._pooled

    def batches(self) -> Iterator[Ints]:
        """Yield the rows of each mini-batch, through all the round's epochs."""
        size = self._descent.batch_size
        for _ in range(self._epochs):
            stop_unless_awaited()
            order = self._descent.order(self.rows, self._random)
            yield from (order[start : start + size] for start in range(0, len(order), size))

    def gradient(self, weights: Floats, batch: Ints | None = None) -> Floats:
        """Return that of the mean loss over these rows, or over all. It includes the job's penalty."""
        block = self._block if batch is None else self._block.take(batch)
        penalty = self._descent.penalty
        of_loss = block.weigh(self._descent.loss.gradient(block.y, block.eta(weights))) @ block.z / len(block)
        return np.asarray(of_loss + 2 * penalty.l2 * weights + penalty.l1 * np.sign(weights))


def train_by_rule(
    site: Site, request: Train, block: Block, descent: Descent, epochs: int, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the new weights, and the change in what the site shares."""
    assert site.rule
    before = _state_before(site, request)
    state, shared = site.rule_states.get(before, ({}, np.zeros(request.shape)))
    this = LocalRound(
        name=site.name,
        round=request.round,
        weights=request.coefficients.copy(),
        lr=descent.step,
        mu=descent.mu,
        rows=len(block),
        state=copy.deepcopy(state),
        shared=shared.copy(),
        _pooled=request.sharing.pooled if request.sharing else None,
        _block=block,
        _descent=descent,
        _epochs=epochs,
        _random=random,
    )
    try:
        weights, now_shared = (
            np.array(each, np.float64).reshape(request.shape) for each in (site.rule(this), this.shared)
        )
    except FaultError:
        raise
    except Exception as error:  # the user's code may raise anything
        where = next((each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__), None)
        cause = f"failed at line {where.lineno} of {where.filename}" if where else "must return an array like `weights`"
        raise FaultError(
            "input", "its own --local rule failed", f"The --local rule {cause} ({error_in_words(error)})."
        ) from None
    site.rule_states = {before: (state, shared), request.round: (this.state, now_shared)}
    return weights, now_shared - shared


def _state_before(site: Site, request: Train) -> int:
    """Return the round whose state the rule goes on from, or 0.

    A round may be asked twice, and the server may not have had the site's last answer. So the site keeps two states.
    """
    if request.sharing is None:
        return max((each for each in site.rule_states if each < request.round), default=0)
    last = request.sharing.last.get(site.name, 0)
    if last and last not in site.rule_states:
        raise FaultError("input", "it has restarted, and so lost the state of its own --local rule")
    return last
