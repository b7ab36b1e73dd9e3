"""Proximal mini-batch descent on F_k(w) + (μ/2)·‖w − anchor‖².

With ψ the loss's gradient, one step on a batch is

    g = Σ z·(ψ(y, z·w) − baseline) / B + drift + μ·(w − anchor)
    w = shrink(w − η·g)

FedSVRG sets `baseline` to each row's ψ at the anchor and `drift` to the pooled gradient; otherwise both are zero.
A short last batch takes a step that is shorter in proportion, so every row weighs the same.
Under guards there is none, since it could be a single row.
"""

import importlib
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from silofit_client.interruption import stop_unless_awaited
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.statistics.request import FaultError

# After about this many batches, a site looks at the clock, and whether its answer is still awaited.
BATCHES_PER_LOOK = 2048


@dataclass(frozen=True, kw_only=True)
class Descent:
    loss: Loss
    step: float
    batch_size: int
    penalty: Penalty
    anchor: Floats
    mu: float = 0.0
    baseline: Floats | None = None
    drift: Floats | None = None
    device: str = "cpu"
    has_equal_batches: bool = False  # so the few rows that are left over sit the epoch out

    def in_equal_batches(self, rows: int) -> "Descent":
        """Return about as many batches, all of one size, whose steps add up to the same."""
        size = max(rows // math.ceil(rows / self.batch_size), min(self.batch_size, rows, 2))
        step = self.step * rows / (rows // size * self.batch_size)
        return replace(self, batch_size=size, step=step, has_equal_batches=True)

    def order(self, rows: int, random: np.random.Generator) -> Ints:
        return random.permutation(rows)[: rows - rows % self.batch_size if self.has_equal_batches else rows]


class Trained(NamedTuple):
    """What a site's round of training gives."""

    rows: int
    loss: float  # the total, at the weights that it was sent
    coefficients: Floats
    ran_out: bool = False  # of time
    control: Floats = np.zeros(0)
    shared: Floats = np.zeros(0)
    metrics: dict[str, Any] | None = None  # what the site's mods add


# Takes the steps of these rows, in this order, and returns the new coefficients.
Stepper = Callable[[Floats, Ints], Floats]


@cache
def _backend(name: str) -> Callable[[Block, Descent], Stepper]:
    try:
        make_stepper: Callable[[Block, Descent], Stepper] = importlib.import_module(
            f"{__package__}.{name}_backend"
        ).make_stepper
    except ImportError as error:
        raise FaultError(
            "input", f"the {name} backend needs the package {error.name} there. Install it, or use --backend numpy"
        ) from None
    return make_stepper


def train(
    backend: str,
    design: Block,
    descent: Descent,
    epochs: int,
    random: np.random.Generator,
    budget: float | None = None,
) -> tuple[Floats, bool]:
    """Return the coefficients after E epochs from the anchor, and whether the time ran out first."""
    deadline = None if budget is None else time.monotonic() + budget
    take_steps = _backend(backend)(design, descent)
    coefficients = descent.anchor
    rows = len(design)
    stride = BATCHES_PER_LOOK * descent.batch_size
    for epoch in range(epochs):
        order = descent.order(rows, random) if descent.batch_size < rows else np.arange(rows)
        for start in range(0, len(order), stride):
            stop_unless_awaited()
            if deadline is not None and (epoch or start) and time.monotonic() > deadline:
                return coefficients, True
            coefficients = take_steps(coefficients, order[start : start + stride])
    return coefficients, False


def train_in_blocks(
    backend: str,
    pieces: Iterable[tuple[Block, Descent]],
    coefficients: Floats,
    random: np.random.Generator,
    budget: float | None,
) -> tuple[Floats, bool]:
    """Train on rows that come a block at a time, each shuffled within itself."""
    deadline = math.inf if budget is None else time.monotonic() + budget
    for index, (block, descent) in enumerate(pieces):
        stop_unless_awaited()
        if index and time.monotonic() > deadline:
            return coefficients, True
        coefficients = _backend(backend)(block, descent)(coefficients, descent.order(len(block), random))
    return coefficients, False


@cache
def is_installed(package: str) -> bool:
    return find_spec(package) is not None
